"""Writers that are killed. They run this file."""

import itertools
import random
import signal
import subprocess
import sys
import time

import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_identical
from tests.store.runs import CACHE, train, whole
from tests.test_docs import ROOT
from tests.training import runs

EVERY = 3  # steps, between commits


def write_until_killed(folder):
    with jpd.RowStore(folder) as store:
        state = store.restore(runs.create(num_rows=CACHE))
        for number in itertools.count(int(state.step), EVERY):
            store.commit(state := train(store, state, range(number, number + EVERY)))
            print(state.step, flush=True)


@pytest.mark.slow
def test_a_writer_that_is_killed_at_random_moments_leaves_a_whole_commit(tmp_path):
    resident, rng, cut_short = runs.create(), random.Random(0), 0
    with jpd.RowStore(tmp_path) as store:
        store.commit(runs.create(num_rows=CACHE))
    command = [sys.executable, "-m", "tests.store.test_kills", tmp_path]
    for _ in range(50):
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as writer:
            reported = [writer.stdout.readline() for _ in range(2)]
            time.sleep(rng.uniform(0, 0.05))
            writer.kill()
            last = int([*reported, *writer.stdout][-1])
        assert writer.returncode == -signal.SIGKILL
        cut_short += (tmp_path / "pending.lmdb").exists()
        with jpd.RowStore(tmp_path) as store:
            state = store.restore(runs.create(num_rows=CACHE))
            assert state.step in (last, last + EVERY)
            resident = runs.train(resident, range(resident.step, state.step))
            assert_identical(whole(store, state), runs.by_id(resident))
    assert cut_short > 10


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  for its cache of compiled programs

    write_until_killed(sys.argv[1])
