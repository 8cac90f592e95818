"""Trains a table of raw ids that is split over several processes, with checkpoints.

Start it once for each process, with the same arguments but for `--process`:

    python examples/many_hosts.py checkpoints --processes 2 --process 0 &
    python examples/many_hosts.py checkpoints --processes 2 --process 1

Started again, on any number of devices, it goes on from the last checkpoint.
"""

import argparse
import contextlib
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxopt_pd as jpd

ROWS, WIDTH, BATCH, FIELDS = 12_000, 8, 96, 4
tx = jpd.rowwise_adagrad(0.05)


def loss(table: jax.Array, rows: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (jpd.lookup(table, rows, combiner="sum") ** 2).sum(1) - 1
    return optax.sigmoid_binary_cross_entropy(logits, labels).sum()


@functools.partial(jax.jit, donate_argnums=0)
def train(
    state: jpd.TrainState, packed: jax.Array, labels: jax.Array
) -> jpd.TrainState:
    """As for one device. The table's type shows its split, so each id is routed."""
    rows, state = state.assign({"id": packed})
    return state.apply_gradients(jpd.grad(loss)(state.params, rows["id"], labels))


def start(table: jax.Array) -> jpd.TrainState:
    return jpd.TrainState.create(
        table, tx, keyed=jpd.Keyed("id", jpd.uniform_rows(0.1))
    )


def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    """A function of the step, so that a restored run sees the same data."""
    ids = np.random.default_rng(step).zipf(1.5, (BATCH, FIELDS))
    return jpd.pack_ids(ids), np.float32(ids[:, 0] % 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=pathlib.Path, help="for checkpoints")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0)
    parser.add_argument("--coordinator", default="127.0.0.1:29400")
    parser.add_argument("--cpu-devices", type=int, default=2, help="per process")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    if options.processes > 1:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            coordinator_bind_address=options.coordinator,
        )
    jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",)))

    # No device ever holds the whole table, or the whole vocabulary.
    num_rows = ROWS - ROWS % jax.device_count()
    state = start(jnp.zeros((num_rows, WIDTH), out_sharding=P("rows")))
    with contextlib.suppress(FileNotFoundError):
        state = state.restore(options.directory)
    print(f"from step {state.step} on {jax.device_count()} devices", flush=True)
    for step in range(int(state.step) + 1, options.steps + 1):
        state = train(state, *jax.device_put(batch(step), P("rows")))
        if step % 10 == 0 or step == options.steps:
            delta, state = state.take_changes()
            state.save(options.directory)
            print(f"saved step {step}, with {len(delta['id'])} changed ids", flush=True)


if __name__ == "__main__":
    main()
