import contextlib
import os
import pathlib
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxopt_pd as jpd
from examples import many_hosts
from tests.helpers import assert_close

ROOT = pathlib.Path(__file__).parent.parent
STEPS, TIME_LIMIT = 40, 150


@contextlib.contextmanager
def cluster(directory, processes, devices):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        coordinator = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [sys.executable, "-m", "examples.many_hosts", directory]
    command += [f"--processes={processes}", f"--cpu-devices={devices}"]
    command += [f"--coordinator={coordinator}", f"--steps={STEPS}"]
    options = {"cwd": ROOT, "env": os.environ | {"JAX_PLATFORMS": "cpu"}, "text": True}
    with contextlib.ExitStack() as stack:
        hosts = []
        for i in range(processes):
            host = subprocess.Popen(
                [*command, f"--process={i}"], stdout=subprocess.PIPE, **options
            )
            hosts.append(stack.enter_context(host))
            limit = threading.Timer(TIME_LIMIT, host.kill)
            limit.start()
            stack.callback(limit.cancel)
            stack.callback(host.kill)
        yield hosts


def finish(directory, processes, devices):
    with cluster(directory, processes, devices) as hosts:
        output = hosts[0].stdout.read()
        assert [host.wait() for host in hosts] == [0] * processes
    blank = {
        "state": {"count": np.zeros((), "i4"), "g2sum": np.zeros(2**14, "f4")},
        "table": np.zeros((2**14, 8), "f4"),
    }
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(directory / str(STEPS) / "default", blank), output


def alone():
    """The same steps in this process, on one device."""
    shape = many_hosts.ROWS, many_hosts.WIDTH
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:1], ("rows",))):
        table = jpd.uniform_rows(0.1)(jax.random.key(0), shape)
        run = {"table": table, "state": many_hosts.tx.init(table)}
        for step in range(1, STEPS + 1):
            run = many_hosts.train(run, *many_hosts.batch(step))
    return run


def test_a_killed_run_goes_on_in_two_processes_and_matches_one_device(tmp_path):
    with cluster(tmp_path, processes=1, devices=2) as (host,):
        assert "from step 0 on 2 devices" in host.stdout.readline()
        assert any("saved step 10" in line for line in host.stdout)
        host.kill()
    run, output = finish(tmp_path, processes=2, devices=2)
    assert "from step 10 on 4 devices" in output or "from step 20 on 4" in output
    assert run["state"]["count"] == STEPS
    assert run["state"]["g2sum"].any()
    assert_close(run, alone())
