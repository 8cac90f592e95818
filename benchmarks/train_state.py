"""A step on raw ids with `TrainState` and by hand, and the work between steps."""

import dataclasses
import functools
import itertools
import mmap
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_pd as jpd
from benchmarks import workloads as w
from benchmarks.race import Runner

CHANGED = 100_000


def _filled(rows: int, known: np.ndarray, rule: str) -> jpd.TrainState:
    if rule == "ctr_optimizer":
        params, tx = (
            jpd.FeatureTable.zeros(rows + 1, w.WIDTH),
            jpd.ctr_optimizer(jax.random.key(0)),
        )
    else:
        params, tx = jnp.zeros((rows + 1, w.WIDTH)), getattr(jpd, rule)(w.RATE)
    init = jax.nn.initializers.normal(0 if rule == "ctr_optimizer" else 0.01)
    state = jpd.TrainState.create(params, tx, keyed=jpd.Keyed("id", init))
    for ids in np.split(known, range(CHANGED, len(known), CHANGED)):
        state = _step(state, jpd.pack_ids(ids))
    return state


def _gradient(params: Any, rows: jax.Array) -> tuple[Any, dict[str, Any]]:
    def loss(params: Any) -> jax.Array:
        return sum(((x[rows] - 1) ** 2).sum() for x in jax.tree.leaves(params)) / 2

    return jpd.grad(loss)(params), {"impressions": jpd.Impressions(rows, 1)}


@functools.partial(jax.jit, donate_argnums=0)
def _step(state: jpd.TrainState, packed: jax.Array) -> jpd.TrainState:
    rows, state = state.assign({"id": packed})
    grads, extra = _gradient(state.params, rows["id"])
    return state.apply_gradients(grads, **extra)


@functools.partial(jax.jit, donate_argnums=0)
def _step_by_hand(state: jpd.TrainState, packed: jax.Array) -> jpd.TrainState:
    """The state only carries the three parts. New rows stay as they are."""
    rows, vocab = state.vocabularies["id"].assign(packed)
    grads, extra = _gradient(state.params, rows)
    updates, opt_state = state.tx.update(grads, state.opt_state, state.params, **extra)
    params = optax.apply_updates(state.params, updates)
    return dataclasses.replace(
        state, params=params, opt_state=opt_state, vocabularies={"id": vocab}
    )


def step(rows: int, rule: str, by_hand: bool = False) -> Runner:
    """The batches of `assign`'s benchmark. Their new ids are removed, untimed."""
    known, batches = w.raw_ids(rows)
    state, batches = (
        _filled(rows, known, rule),
        list(jax.device_put(jpd.pack_ids(batches))),
    )
    train, numbers = (
        _step_by_hand if by_hand else _step,
        itertools.cycle(range(len(batches))),
    )
    number = 0

    def prepare() -> None:
        nonlocal state, number
        if not (number := next(numbers)):
            vocab = state.vocabularies["id"].remove(np.arange(len(known), rows))
            state = jax.block_until_ready(
                dataclasses.replace(state, vocabularies={"id": vocab})
            )

    def run(_: int) -> None:
        nonlocal state
        state = jax.block_until_ready(train(state, batches[number]))

    return Runner(
        run, prepare=prepare, compiled=lambda: train.lower(state, batches[0]).compile()
    )


def between_steps(rows: int, method: str) -> Runner:
    """After a step on 100,000 ids. `evict` forgets as many, which steps bring back."""
    known = w.raw_ids(rows)[0]
    state, days = (
        _filled(rows, known, "ctr_optimizer").take_changes()[1],
        itertools.count(),
    )

    def prepare() -> None:
        nonlocal state
        ids = known[next(days) * CHANGED % (len(known) - CHANGED) :][:CHANGED]
        state = jax.block_until_ready(_step(state, jpd.pack_ids(ids)))

    def run(_: int) -> None:
        nonlocal state
        if method == "take_changes":
            state = state.take_changes()[1]
        elif method == "evict":
            state = state.evict(keep=len(known) - CHANGED)
        else:
            state = state.shrink(delete_threshold=0.0, max_unseen=10**6)
        jax.block_until_ready(state)

    return Runner(run, prepare=prepare)


def memory(calls: int = 1000) -> None:
    """Prints the resident memory over calls that evict and export varying counts."""
    rng = np.random.default_rng(0)
    state = _filled(50_000, np.arange(40_000), "ctr_optimizer")
    for call in range(calls + 1):
        ids = np.where(
            np.arange(8192) < rng.integers(8192), rng.integers(10**6, size=8192), -1
        )
        state = _step(state, jpd.pack_ids(ids)).evict(
            keep=int(rng.integers(20_000, 40_000))
        )
        state = state.shrink(decay=rng.uniform(0.9, 1)).take_changes()[1]
        if call % (calls // 5) == 0:
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            print(f"after {call} calls: {pages * mmap.PAGESIZE / 2**20:.0f} MB")


if __name__ == "__main__":
    memory()
