"""`evict`, `shrink` and `take_changes` for the ids that are not resident."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._ctr import lifecycle
from jaxopt_pd._store import database, processes
from jaxopt_pd._store import records as recs
from jaxopt_pd._store.cache import Cache
from jaxopt_pd._store.database import View
from jaxopt_pd._store.records import CHANGED, EXPORTED, HELD, NO_ID
from jaxopt_pd._training import checkpoints, shrinking
from jaxopt_pd._training.state import TrainState
from jaxopt_pd._types import TreeDef

Verdict = Callable[[np.ndarray, np.ndarray], np.ndarray]


def absent(view: View, cache: Cache) -> Iterator[np.ndarray]:
    """In blocks, the records of the ids that the devices do not hold."""
    resident = np.sort(cache.ids)
    for records in view.scan(cache.layout):
        yield records[~recs.search(resident, recs.ids_of(records))[0]]


def held(view: View, cache: Cache) -> Iterator[np.ndarray]:
    return (x[recs.has(x, HELD)] for x in absent(view, cache))


def eviction(
    view: View, cache: Cache, state: TrainState, max_idle: int | None, keep: int | None
) -> Verdict:
    """From ids and when they were last seen, which go. Ties go as on the devices."""
    now, is_held = cache.idle(state, np.zeros(1, np.uint32)), cache.ids != NO_ID
    resident = cache.ids[is_held], now - cache.last_seen(state)[is_held]

    def everyone() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if cache.share.is_first:
            yield resident
            yield from (
                (recs.ids_of(x), now - x["last_seen"]) for x in held(view, cache)
            )

    def order(ids: np.ndarray) -> np.ndarray:
        return ids << np.uint64(32) | ids >> np.uint64(32)

    # The first to go is this idle, and has this place in the order of ids.
    idle, first = 2**32 if max_idle is None else max_idle + 1, np.uint64(0)
    if keep is not None:
        times, counts = np.zeros(0, np.uint32), np.zeros(0)
        for _, more in everyone():
            times, counts = _totals(
                np.append(times, more), np.append(counts, np.ones(len(more)))
            )
        times, counts = _totals(processes.gathered(times), processes.gathered(counts))
        fits = counts.cumsum() <= keep
        if not fits.all() and times[fits.sum()] < idle:
            idle = int(times[fits.sum()])
            tied = [order(ids[x == idle]) for ids, x in everyone()]
            tied = processes.gathered(np.concatenate([cache.ids[:0], *tied]))
            first = np.sort(tied)[keep - int(counts[fits].sum())]

    def goes(ids: np.ndarray, last_seen: np.ndarray) -> np.ndarray:
        own = (now - last_seen).astype(np.int64)
        return (own > idle) | ((own == idle) & (order(ids) >= first))

    return goes


def _totals(keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys, places = np.unique(keys, return_inverse=True)
    return keys, np.bincount(places, counts, len(keys))


def evicted(view: View, cache: Cache, goes: Verdict) -> Iterator[np.ndarray]:
    for records in held(view, cache):
        gone = records[goes(recs.ids_of(records), records["last_seen"])]
        yield cache.layout.forgotten(gone["id"], gone["flags"])


def without_rows(state: TrainState, caches: Mapping[str, Cache]) -> list[Any]:
    """The leaves of `(params, opt_state)` on the host, with one row of each table."""
    by_row = {i for cache in caches.values() for i in cache.positions}

    def on_host(i: int, x: jax.Array) -> Any:
        if i in by_row:
            return np.zeros((1, *x.shape[1:]), x.dtype)
        if checkpoints.is_key(x):
            data = _arrays.on_host(jax.random.key_data(x))
            with jax.set_mesh(None):
                impl = jax.random.key_impl(x)
                return jax.random.wrap_key_data(jnp.asarray(data), impl=impl)
        return _arrays.on_host(x).copy()

    leaves = jax.tree.leaves((state.params, state.opt_state))
    return [on_host(*x) for x in enumerate(leaves)]


def shrunk(
    view: View,
    cache: Cache,
    state: TrainState,
    others: list[Any],
    settings: lifecycle.Settings,
) -> Iterator[np.ndarray]:
    """Each block stands in for the tables, so it meets the formula that they do."""
    tree, layout = jax.tree.structure((state.params, state.opt_state)), cache.layout
    tables = tuple(x == cache.name for x in shrinking.vocabulary_of_each(state))
    if not any(tables):
        return
    for records in filter(len, held(view, cache)):
        length = min(
            _checks.round_length(len(records)), 2 * database.block_length(layout)
        )
        leaves = list(others)
        for position, leaf in zip(cache.positions, layout.leaves, strict=True):
            leaves[position] = _checks.padded(records[leaf.name], length, 0)
        with jax.set_mesh(None):
            blocks, verdicts = _shrink(
                state.tx.init, tree, tuple(cache.positions), tables, leaves, settings
            )
        if not verdicts:
            return
        for leaf, block in zip(layout.leaves, blocks, strict=True):
            records[leaf.name] = np.asarray(block)[: len(records)]
        is_evicted = np.array(verdicts)[:, : len(records)]
        records["flags"] |= is_evicted.any(0) * CHANGED
        gone = records[is_gone := is_evicted.all(0)]
        records[is_gone] = layout.forgotten(gone["id"], gone["flags"])
        yield records


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _shrink(
    init: optax.TransformInitFn,
    tree: TreeDef,
    positions: tuple[int, ...],
    tables: tuple[bool, ...],
    leaves: list[jax.Array],
    settings: lifecycle.Settings,
) -> tuple[list[jax.Array], list[jax.Array]]:
    none = jnp.zeros(len(leaves[positions[0]]), bool)
    is_free = [none if is_own else None for is_own in tables]
    *new, verdicts = lifecycle.shrink_tables(
        init, *tree.unflatten(leaves), is_free, settings
    )
    leaves, pairs = jax.tree.leaves(new), zip(tables, verdicts, strict=True)
    evicted = [x.is_evicted for is_own, x in pairs if x and is_own]
    return [leaves[i] for i in positions], evicted


def changed(view: View, cache: Cache, is_full: bool) -> Iterator[np.ndarray]:
    """The records that a delta lists."""
    for records in absent(view, cache):
        yield records[is_full | recs.has(records, CHANGED) | ~recs.has(records, HELD)]


def as_exported(records: np.ndarray) -> np.ndarray:
    records = records.copy()
    records["flags"] = recs.has(records, HELD) * (HELD | EXPORTED)
    return records
