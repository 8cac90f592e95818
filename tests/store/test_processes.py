"""Two processes with a store each, against one resident run."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import P

import jaxopt_pd as jpd
from jaxopt_pd._store.database import Database
from tests.helpers import assert_close
from tests.store.runs import resident_weights, weights
from tests.test_docs import ROOT
from tests.training import runs

PROGRAM = """
import sys, jax, tests.conftest

folder, address, process, dies = *sys.argv[1:3], *map(int, sys.argv[3:])
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
from tests.store.test_processes import in_one_process

in_one_process(folder, process, dies)
"""
ZEROS = jpd.Keyed("item", jax.nn.initializers.zeros)


def a_day(state, train):
    start = int(state.step)
    state = train(state, range(start, start + 4)).shrink(delete_threshold=0.15)
    delta, state = state.evict(keep=26).take_changes()
    return delta["item"].to_pydict(), state


def in_one_process(folder, process, dies):
    def train(state, numbers):
        for packed, y in map(runs.batch, numbers):
            state = store.fetch(state, {"item": np.split(packed, 2)[process]})
            state = runs.step(state, *jax.device_put((packed, y), P("d")))
        return state

    def die(_):
        with jpd.RowStore(f"{folder}/0") as other:
            while True:
                with contextlib.suppress(FileNotFoundError):
                    weights(other)
                    os._exit(9)

    jax.set_mesh(jax.make_mesh((2,), ("d",)))
    table = jax.jit(lambda: jpd.FeatureTable.zeros(24, 3), out_shardings=P("d"))()
    state = jpd.TrainState.create(table, runs.CTR, keyed=ZEROS)
    with jpd.RowStore(f"{folder}/{process}") as store:
        delta, state = a_day(state if dies else store.restore(state), train)
        if dies and process:  # After the other has committed, and before this one has.
            Database.commit_pending = die
        store.commit(state)
    with open(f"{folder}/delta{process}", "wb") as file:
        pickle.dump(delta, file)


def in_two_processes(folder, dies):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        coordinator = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [sys.executable, "-c", PROGRAM, folder, coordinator]
    settings = {"JAXOPT_PD_DEVICES": "1", "JAXOPT_PD_KERNELS": "0"}
    options = {"cwd": ROOT, "env": os.environ | settings}
    hosts = [subprocess.Popen([*command, str(i), str(dies)], **options) for i in (0, 1)]
    try:
        return [host.wait(200) for host in hosts[dies:]]
    finally:
        for host in hosts:
            host.kill()
            host.wait()


@pytest.mark.slow
def test_a_commit_that_one_process_has_made_is_finished_by_the_other(tmp_path):
    assert in_two_processes(tmp_path, dies=1) == [9]
    assert in_two_processes(tmp_path, dies=0) == [0, 0]
    expected, state = a_day(a_day(runs.create(runs.CTR), runs.train)[1], runs.train)
    parts = []
    for process in (0, 1):
        assert_close(
            pickle.loads((tmp_path / f"delta{process}").read_bytes()), expected
        )
        with jpd.RowStore(tmp_path / str(process)) as store:
            parts.append(weights(store))
            with pytest.raises(ValueError, match=rf"the shards \[{process}\] of 2"):
                store.restore(state)
    joined = [np.concatenate(x) for x in zip(*parts, strict=True)]
    assert_close([x[joined[0].argsort()] for x in joined], resident_weights(state))
