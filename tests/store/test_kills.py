"""Writers that are killed, against AdaGrad in NumPy.

They are forked from a process that has imported this file, so it makes no array.
"""

import contextlib
import functools
import itertools
import multiprocessing
import random
import signal
import time

import jax
import numpy as np
import pytest

import jaxopt_pd as jpd
import tests.conftest  # noqa: F401  for its cache of compiled programs
from tests.helpers import assert_close

IDS, EVERY = 40, 3  # steps, between commits
TX, KEYED = jpd.rowwise_adagrad_v2(1.0), jpd.Keyed("id", jax.nn.initializers.zeros)


def create(num_rows):
    return jpd.TrainState.create(np.zeros(num_rows, "f4"), TX, keyed=KEYED)


def batch(number):
    return np.random.default_rng(number).choice(IDS, 8, replace=False)


@functools.partial(jax.jit, donate_argnums=0)
def step(state, packed):
    rows, state = state.assign(packed)
    return state.apply_gradients(jpd.SparseRows(rows["id"], np.ones(8, "f4"), 12))


def write_until_killed(folder, reports):
    with jpd.RowStore(folder) as store:
        state = store.restore(create(12))
        for number in itertools.count(int(state.step)):
            packed = {"id": jpd.pack_ids(batch(number))}
            state = step(store.fetch(state, packed), packed)
            if (number + 1) % EVERY == 0:
                store.commit(state)
                reports.send(number + 1)


@pytest.mark.slow
def test_a_writer_that_is_killed_at_random_moments_leaves_a_whole_commit(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("JAXOPT_PD_KERNELS", "0")  # Each writer would load Numba.
    context = multiprocessing.get_context("forkserver")
    rng, cut_short = random.Random(0), 0
    context.set_forkserver_preload([__name__])
    with jpd.RowStore(tmp_path) as store:
        store.commit(create(12))
    for _ in range(50):
        reports, sender = context.Pipe(duplex=False)
        writer = context.Process(target=write_until_killed, args=(tmp_path, sender))
        writer.start()
        sender.close()
        last = reports.recv()
        time.sleep(rng.uniform(0, 0.05))
        writer.kill()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        with contextlib.suppress(EOFError):
            while True:
                last = reports.recv()
        cut_short += (tmp_path / "pending.lmdb").exists()
        every = {"id": jpd.pack_ids(range(IDS))}
        with jpd.RowStore(tmp_path) as store:
            state = store.fetch(store.restore(create(64)), every)
        assert state.step in (last, last + EVERY)
        counts = np.bincount(np.ravel([*map(batch, range(state.step))]), minlength=IDS)
        weights = [-(np.arange(1, n + 1) ** -0.5).sum() for n in counts]
        read = (
            jpd.lookup(x, state.find(every)["id"])
            for x in (state.opt_state.g2sum, state.params)
        )
        assert_close(list(read), [counts, np.array(weights)])
    assert cut_short > 10
