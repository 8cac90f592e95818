"""Tables that are split by rows: `python -m benchmarks.routing`.

A step is routed, or has no `row_axis`, so that XLA gathers the batch on every device.
"""

import functools
import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxopt_pd as jpd
from benchmarks import traffic
from benchmarks import workloads as w

ROWS, BATCH, FIELDS, ROUNDS, MB = 2**22, 4096, 16, 7, 2**20


def on_devices(count: int) -> Any:
    kinds, devices = (jax.sharding.AxisType.Auto,), jax.devices()[:count]
    return jax.set_mesh(jax.make_mesh((count,), ("d",), kinds, devices=devices))


def loss(params: Any, ids: jax.Array) -> jax.Array:
    x = params["table"][ids].reshape(len(ids), -1)
    for matrix in params["tower"]:
        x = jnp.tanh(x @ matrix)
    return ((x - 1) ** 2).mean()


def make_step(tx: Any, row_axis: str | None) -> Any:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, ids: jax.Array) -> tuple[Any, Any]:
        grads = jpd.grad(loss, row_axis=row_axis)(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def start(
    distribution: str,
    row_axis: str | None,
    batch: int = BATCH,
    layers: tuple[int, ...] = (),
) -> tuple[Callable[[], float], Any, int]:
    """A timer of one step, the compiled step, and its rounds."""
    sizes = itertools.pairwise((FIELDS * w.WIDTH, *layers))
    params = {
        "table": jax.jit(
            lambda: jnp.full((ROWS, w.WIDTH), 0.1), out_shardings=P("d")
        )(),
        "tower": [jax.device_put(w.normal(*size) / 16, P()) for size in sizes],
    }
    tx = jpd.rowwise_adagrad_v2(w.RATE)
    batches = [
        jax.device_put(x, P("d")) for x in w.ids(ROWS, (batch, FIELDS), distribution, 4)
    ]
    is_routed = row_axis and len(params["table"].devices()) > 1
    rounds = (
        max(traffic.count_rounds(params["table"], x) for x in batches)
        if is_routed
        else 1
    )
    carry, step = [params, tx.init(params)], make_step(tx, row_axis)
    carry[:] = step(*carry, batches[0])

    def milliseconds() -> float:
        began = time.perf_counter()
        for ids in batches:
            carry[:] = jax.block_until_ready(step(*carry, ids))
        return (time.perf_counter() - began) / len(batches) * 1000

    return milliseconds, step.lower(*carry, batches[0]).compile(), rounds


def host_devices() -> None:
    jax.config.update("jax_num_cpu_devices", 16)
    print(
        "| Devices | Ids | Way | Rounds | Received (MB) | Temporary (MB) | Step (ms) |"
    )
    print("| --: | --- | --- | --: | --: | --: | --: |")
    for count, distribution in itertools.product((4, 16), ("uniform", "zipf")):
        with on_devices(count):
            ways = {
                "routed": start(distribution, "d"),
                "gathered": start(distribution, None),
            }
            times = np.median(
                [[x[0]() for x in ways.values()] for _ in range(ROUNDS)], 0
            )
        for (name, (_, compiled, rounds)), took in zip(
            ways.items(), times, strict=True
        ):
            received = rounds * traffic.received_bytes(compiled) / MB
            temporary = compiled.memory_analysis().temp_size_in_bytes / MB
            figures = f"{rounds} | {received:.2f} | {temporary:.2f} | {took:.1f}"
            print(f"| {count} | {distribution} | {name} | {figures} |", flush=True)


def on_paper() -> None:
    """A billion rows, and 8,192 examples of 26 ids. Nothing is run."""
    jax.config.update("jax_num_cpu_devices", 256)
    print("\n| Devices | Rule | Stored (GB) | Received (MB) | Temporary (MB) |")
    print("| --: | --- | --: | --: | --: |")
    for count, rule in itertools.product(
        (16, 64, 256), ("rowwise_adagrad_v2", "sparse_adam")
    ):
        with on_devices(count):

            def placed(x: Any) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(
                    x.shape, x.dtype, sharding=P(*["d"][: x.ndim])
                )

            tx, table = getattr(jpd, rule)(0.1), jax.ShapeDtypeStruct((10**9, 16), "f4")
            params = {"table": table, "tower": []}
            given = params, jax.eval_shape(tx.init, params), np.zeros((8192, 26), "i4")
            compiled = make_step(tx, "d").lower(*jax.tree.map(placed, given)).compile()
        memory = compiled.memory_analysis()
        sizes = (
            memory.argument_size_in_bytes / 1024,
            traffic.received_bytes(compiled),
            memory.temp_size_in_bytes,
        )
        print(
            f"| {count} | `{rule}` | {' | '.join(f'{x / MB:.2f}' for x in sizes)} |",
            flush=True,
        )


def work(coordinator: str, processes: int, process: int, *layers: int) -> None:
    """Keeps to one core, and takes a turn for each line that it reads."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[process]})
    if processes > 1:
        jax.distributed.initialize(
            coordinator, processes, process, coordinator_bind_address=coordinator
        )
    with on_devices(processes):
        milliseconds, *_ = start("uniform", "d", 4 * BATCH, layers)
        for _ in sys.stdin:
            print("took", milliseconds(), flush=True)


def two_processes() -> None:
    print(
        "\n| Tower | One process (ms) | Two (ms) | Speed |\n| --- | --: | --: | --: |"
    )
    for layers in ((), (512, 256)):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                f"127.0.0.1:{unused.getsockname()[1]}",
            ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        groups = [
            [
                subprocess.Popen([*command, *map(str, (n, i, *layers))], **pipes)
                for i in range(n)
            ]
            for n in (1, 2)
        ]

        def turn(group: list[Any]) -> float:
            for worker in group:
                print(file=worker.stdin, flush=True)
            lines = (next(x for x in worker.stdout if "took" in x) for worker in group)
            return max(float(line.split()[-1]) for line in lines)

        one, two = np.transpose(
            [list(map(turn, groups)) for _ in range(1 + ROUNDS)][1:]
        )
        for worker in itertools.chain(*groups):
            worker.stdin.close()
        figures = (
            f"{np.median(one):.1f} | {np.median(two):.1f} | {np.median(one / two):.2f}"
        )
        print(f"| {layers or 'none'} | {figures} |", flush=True)


if __name__ == "__main__":
    parts = {f.__name__: f for f in (two_processes, host_devices, on_paper)}
    if not sys.argv[1:]:  # Each has its own number of devices.
        for part in parts:
            subprocess.run([sys.executable, "-m", __spec__.name, part], check=True)
    elif sys.argv[1] in parts:
        parts[sys.argv[1]]()
    else:
        work(sys.argv[1], *map(int, sys.argv[2:]))
