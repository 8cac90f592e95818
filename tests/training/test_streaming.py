"""The DeepFM example, killed and restored, and the manual's server on its deltas."""

import pathlib
import signal
import subprocess
import sys

import jax
import pyarrow.parquet as pq
import pytest

from examples import deepfm
from tests.helpers import assert_close, assert_identical
from tests.test_docs import BLOCK, ROOT

KILLED = """
import os, signal, sys
from examples import deepfm

rename, saves = os.rename, []

def rename_or_die(*paths):  # The third checkpoint is written, and not yet in place.
    saves.extend(x for x in paths[1:] if "train_state" in str(x))
    if len(saves) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    rename(*paths)

os.rename = rename_or_die
deepfm.main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.optimized
def test_a_killed_run_ends_as_an_unbroken_one_and_is_served(tmp_path):
    days, out = tmp_path / "days", tmp_path / "broken"
    command = [sys.executable, "-c", KILLED, f"--days={days}", f"--out={out}"]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    files = sorted(days.iterdir())[:5]
    with jax.numpy_rank_promotion("allow"):
        restored, unbroken = (deepfm.train(files, x) for x in (out, tmp_path / "whole"))
        rows = restored.find({"feature": deepfm.read_day(files[-1])[0][:1]})
        expected = deepfm.logits(restored.params, rows["feature"])[0]
    assert len(unbroken.params["table"].weight) > deepfm.FIRST_ROWS
    assert_identical(restored, unbroken)

    (server,) = BLOCK.findall(pathlib.Path(ROOT, "docs/serving.md").read_text())
    request = pq.read_table(files[-1]).drop("late").to_pylist()[0]
    pairs = (f"{name}={value}" for name, value in request.items())
    printed = subprocess.check_output(
        [sys.executable, "-c", server, out / "deltas", *pairs]
    )
    assert_close(float(printed), expected)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_run_through_a_store_writes_the_same_deltas(tmp_path, capsys, monkeypatch):
    def deltas(out, *options):
        with jax.numpy_rank_promotion("allow"):
            deepfm.main(
                [f"--days={tmp_path}/days", f"--out={tmp_path / out}", *options]
            )
        return [pq.read_table(x) for x in sorted(tmp_path.glob(f"{out}/*/*.parquet"))]

    deltas("stored", "--store", "--first=4")
    stored = deltas("stored", "--store", "--first=7")
    monkeypatch.setattr(deepfm, "FIRST_ROWS", 8192)  # so that no id is turned away
    assert stored == deltas("resident", "--first=7")
    assert "hit_rate=0." in capsys.readouterr().err
