"""Giving all ids new rows, in a vocabulary of another length or on other devices."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_pd import _arrays, _checks, _kernels
from jaxopt_pd._ids import packing, sharded
from jaxopt_pd._ids.sharded import AnyVocabulary, ShardedVocabulary
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd._kernels import Route
from jaxopt_pd._optim import resetting
from jaxopt_pd._training import keyed
from jaxopt_pd._training.changes import Changes
from jaxopt_pd._training.eviction import Backlog

if TYPE_CHECKING:
    from jaxopt_pd._training.state import TrainState

_AT_ONCE = 2**14  # rows from each owner


class Keyspace(NamedTuple):
    """A vocabulary with all that has a row for each of its rows."""

    vocabulary: AnyVocabulary
    changes: Changes
    arrays: list[jax.Array]


def empty(table: jax.Array, route: Route | None, min_count: int) -> AnyVocabulary:
    if route is None:
        return Vocabulary.empty(len(table), min_count=min_count)
    return ShardedVocabulary.empty(table, route, min_count)


def zeros_like(x: jax.Array, num_rows: int) -> jax.Array:
    """With so many rows, on the same devices."""
    is_placed = not _checks.is_traced(x) and len(x.devices()) > 1
    return jnp.zeros(
        (num_rows, *x.shape[1:]), x.dtype, device=x.sharding if is_placed else None
    )


def with_length(changes: Changes, vocab: AnyVocabulary) -> Changes:
    """For a longer vocabulary. An exported id need not be beside its row."""
    return Changes(
        *map(resetting.with_start, Changes.before_any_export(vocab), changes)
    )


def moved(
    given: "TrainState",
    name: str,
    old: Vocabulary,
    length: int,
    num_rows: int,
    route: Route | None,
) -> "TrainState":
    """The ids of `old`, which has so many rows, in new rows of all their leaves."""
    if given._backlogs[name].batches:
        _checks.warn(
            f"The ids of {name!r} get new rows, and batches that were assigned ahead"
            " may hold their old ones. Assign those again."
        )
    tables = dict(given._keyed)[name]
    chosen = keyed.by_row(given.tx.init, given.params, given.opt_state, tables)
    leaves, tree = jax.tree.flatten(
        (given.params, given.opt_state), resetting.is_wrapped
    )
    new = _moved(
        old,
        given._changes[name],
        [leaves[i] for i in chosen],
        length,
        num_rows,
        route,
    )
    arrays = dict(zip(chosen, new.arrays, strict=True))
    params, opt_state = tree.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
    state = dataclasses.replace(given, params=params, opt_state=opt_state)
    return state._with(name, new.vocabulary, new.changes, Backlog.empty())


def _moved(
    old: Vocabulary,
    changes: Changes,
    arrays: list[jax.Array],
    length: int,
    num_rows: int,
    route: Route | None,
) -> Keyspace:
    """Every id with its rows, in at least `num_rows` rows. The sketch starts again.

    Args:
        old: A vocabulary, or the parts of one.
        changes: Its changes.
        arrays: Its tables and their state, which lie as the new ones will.
        length: Its rows. What the arrays have beyond them is padding.
        num_rows: It is raised if an owner would be too full.
        route: Of the new tables.
    """
    owners = route.owners if route else 1
    ids, exported, fullest = _listed(old.ids, changes.exported, length, owners)
    num_rows = owners * max(-(-max(num_rows, len(ids)) // owners), int(fullest) + 1)
    given = [*arrays, changes.is_written, old.last_seen]
    vocab = empty(zeros_like(arrays[0], num_rows), route, 1)
    fresh = Changes.before_any_export(vocab)
    new = [
        *(zeros_like(x, num_rows) for x in arrays),
        fresh.is_written,
        jnp.copy(sharded.parts_of(vocab).last_seen),
    ]
    for start in range(0, len(ids) // owners, _AT_ONCE):
        vocab, new = _move_some(vocab, new, ids, given, start, route)
    *new, is_written, last_seen = new
    new = _with_unknown_row(new, arrays, length)
    blank = sharded.parts_of(empty(new[0], route, int(old.min_count.max())))
    refused = min(_arrays.on_host(old.refused).sum(dtype=int), _checks.MAX_ROWS)
    shares = np.int32((refused + np.arange(owners)) // owners)
    vocab = sharded.replace(
        vocab,
        last_seen=last_seen,
        calls=blank.calls + old.calls.max(),
        refused=blank.refused + shares.reshape(blank.refused.shape),
        sketch=blank.sketch,
        min_count=blank.min_count,
    )
    return Keyspace(
        vocab, Changes(is_written, resetting.with_start(fresh.exported, exported)), new
    )


@functools.partial(jax.jit, static_argnames="owners")
def _listed(
    ids: jax.Array, exported: jax.Array, length: int, owners: int
) -> tuple[jax.Array, ...]:
    """The ids, the exported ones, and the most that an owner will get."""
    is_row = _arrays.positions(len(ids)) < length
    ids, exported = (
        _arrays.where_rows(is_row, x, packing.PADDING) for x in (ids, exported)
    )
    return ids, exported, _arrays.histogram(sharded.owner_of(ids, owners), owners).max()


@functools.partial(jax.jit, static_argnames="route", donate_argnums=(0, 1))
def _move_some(
    vocab: AnyVocabulary,
    new: list[jax.Array],
    ids: jax.Array,
    old: list[jax.Array],
    start: int,
    route: Route | None,
) -> tuple[AnyVocabulary, list[jax.Array]]:
    """The last piece may overlap the one before, which changes nothing."""

    def piece(arrays: Any, _: None, start: jax.Array) -> tuple[Any, None]:
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, min(_AT_ONCE, len(x))), arrays
        ), None

    given = (ids, old), None, jnp.asarray(start)
    (ids, old), _ = route.run(piece, *given) if route else piece(*given)
    rows, vocab = sharded.assign(vocab, ids)
    return vocab, _kernels.routed.put(new, rows, old, route)


@functools.partial(jax.jit, donate_argnums=0)
def _with_unknown_row(
    new: list[jax.Array], old: list[jax.Array], length: int
) -> list[jax.Array]:
    source, target = jnp.array([length - 1]), jnp.array([len(new[0]) - 1])
    return [
        _kernels.put(x, target, _kernels.gather(y, source))
        for x, y in zip(new, old, strict=True)
    ]
