import contextlib
import os
import pathlib
import re
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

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
    settings = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    options = {"cwd": ROOT, "env": os.environ | settings, "text": True}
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
    return output


def weights(state):
    return state.take_changes(full=True)[0]["id"].to_pydict()


@pytest.mark.slow
def test_a_killed_run_goes_on_in_two_processes_and_matches_one_device(tmp_path):
    with cluster(tmp_path, processes=1, devices=3) as (host,):
        assert "from step 0 on 3 devices" in host.stdout.readline()
        assert any("saved step 10" in line for line in host.stdout)
        host.kill()
    output = finish(tmp_path, processes=2, devices=2)
    assert re.search("from step [123]0 on 4 devices", output)
    alone = many_hosts.start(np.zeros((many_hosts.ROWS, many_hosts.WIDTH), "f4"))
    restored = alone.restore(tmp_path)
    for step in range(1, STEPS + 1):
        alone = many_hosts.train(alone, *many_hosts.batch(step))
    assert restored.step == STEPS
    assert_close(weights(restored), weights(alone))
