import ast
import functools
import inspect
import re

import jax
import numpy as np
import pytest

from examples import dlrm
from tests.helpers import assert_identical

ROWS = 20_000
load = functools.cache(dlrm.load)


@pytest.fixture(autouse=True)
def _as_users_run_it():
    with jax.numpy_rank_promotion("allow"):
        yield


class Stopped(Exception):
    pass


@pytest.mark.slow
@pytest.mark.optimized
def test_it_learns_skips_a_bad_batch_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    batch_at, stops = dlrm.batch_at, [250]

    def troubled(data, number):
        if number in stops:
            raise Stopped(stops.pop())
        batch = batch_at(data, number)
        batch["numbers"][0] *= np.nan if number == 70 else 1
        return batch

    monkeypatch.setattr(dlrm, "batch_at", troubled)
    monkeypatch.setattr(dlrm, "load", load)
    model, (data, _) = dlrm.DLRM(ROWS), load(ROWS)
    with pytest.raises(Stopped):
        dlrm.train(model, data, 400, tmp_path / "broken")
    resumed = dlrm.train(model, data, 400, tmp_path / "broken")
    assert_identical(resumed, dlrm.train(model, data, 400, tmp_path / "whole"))
    assert resumed.state.total_notfinite == 1
    dlrm.main([f"--checkpoints={tmp_path}/whole", f"--rows={ROWS}", "--steps=400"])
    scores = re.findall(r"weights: (\S+)", capsys.readouterr().out)
    assert [float(score) > 0.75 for score in scores] == [True, True]


@pytest.mark.slow
@pytest.mark.optimized
def test_its_temporary_memory_does_not_depend_on_the_rows():
    batch, tx = dlrm.batch_at(load(ROWS)[0], 0), dlrm.make_optimizer(100)

    def needs(rows):
        model = dlrm.DLRM(rows)
        run = jax.eval_shape(lambda: dlrm.start(model, tx, batch))
        compiled = dlrm.make_step(model, tx).lower(run, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert needs(10**7) == needs(10**5)


def test_it_uses_public_names_alone():
    source = inspect.getsource(dlrm)
    nodes = list(ast.walk(ast.parse(source)))
    names = [x.attr for x in nodes if isinstance(x, ast.Attribute)]
    names += [x.module for x in nodes if isinstance(x, ast.ImportFrom)]
    assert not [name for name in names if name.startswith("_") or "._" in name]
    assert "is_leaf" not in source
