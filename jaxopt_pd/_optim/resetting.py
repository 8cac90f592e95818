"""Giving rows a fresh start: those that change hands, and those that are appended."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar, overload, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _arrays, _checks, _kernels, _trees, _xla
from jaxopt_pd._optim import layout, matching, vocabularies
from jaxopt_pd._types import Integers, TreeDef

_START_AGAIN = "so its rows cannot be told apart. Start it again with tx.init(params)."
_PIECES = 64
_Vocabularies = TypeVar("_Vocabularies")


@runtime_checkable
class Wrapped(Protocol):
    """A table that keeps facts of its own about each row."""

    def _stored_rows(self) -> jax.Array: ...

    def _with_rows(self, rows: jax.Array, values: jax.Array) -> Self: ...


def is_wrapped(node: object) -> bool:
    return isinstance(node, Wrapped)


def rows_of(leaf: Any) -> jax.Array:
    return leaf._stored_rows() if isinstance(leaf, Wrapped) else jnp.asarray(leaf)


def reset_rows(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    rows: Integers,
    values: object,
) -> tuple[optax.Params, optax.OptState]:
    """Gives some rows new weights, and the state that `tx.init` would give those.

    They then train as rows that were never seen. Global counters, such as a schedule's,
    go on. Under `jit` with donation it costs the rows; otherwise JAX copies each table.

    Guarantee:
        In a private run, `rows` and `values` must not depend on the private data. A row
        of a deferred table is owed no noise from before its reset.

    Args:
        tx: The whole optimizer.
        params: Its params.
        state: Its state.
        rows: Indices, of which those outside the table are padding. Or one boolean for
            each row, which costs the whole table.
        values: A tree like params, or a prefix of it: None for a leaf to leave alone,
            and otherwise a scalar, one row for all, or one row for each of `rows`.

    Returns:
        The new `(params, state)`.

    Examples:
        >>> tx, params = jpd.sparse_adam(), {"table": jnp.ones(3), "bias": jnp.ones(())}
        >>> values = {"table": 0.0, "bias": None}
        >>> params, state = jpd.reset_rows(tx, params, tx.init(params), [1], values)
        >>> params["table"].tolist()
        [1.0, 0.0, 1.0]
    """
    named = jax.tree.leaves_with_path(params, is_leaf=is_wrapped)
    leaves = [leaf for _, leaf in named]
    given = _for_each_leaf(values, [path for path, _ in named])
    tables = {i: rows_of(x) for i, x in enumerate(leaves) if given[i] is not None}
    names = {i: keystr(named[i][0]) for i in tables}
    lengths = {table.shape[:1] for table in tables.values()}
    if len(lengths) != 1 or () in lengths:
        shapes = {f"params{names[i]}": table.shape for i, table in tables.items()}
        raise ValueError(
            "values must choose tables that have the same number of rows, got"
            f" {shapes}. Give None for other leaves, and reset tables of other sizes on"
            " their own."
        )
    count = rows.size if isinstance(rows, jax.Array) else np.asarray(rows).size
    rows = _checks.rows(rows, *lengths.pop())
    blocks = {i: _block(names[i], given[i], rows, count, tables[i]) for i in tables}

    own = matching.checked(state, jax.eval_shape(tx.init, params))
    if rows.dtype != bool:  # The first of repeats wins, in the weights and the state.
        rows = _kernels.find_repeats(rows, len(next(iter(tables.values())))).distinct
    params, own = reset_distinct(tx.init, params, own, rows, blocks, set_rows)
    return params, matching.recast(own, state)


def reset_distinct(
    init: optax.TransformInitFn,
    params: optax.Params,
    state: optax.OptState,
    rows: jax.Array,
    blocks: Mapping[int, jax.Array],
    put: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
) -> tuple[optax.Params, optax.OptState]:
    """`reset_rows` without checks. `blocks` has new rows by the index of a leaf."""
    leaves, tree = jax.tree.flatten(params, is_wrapped)
    plain = {i: block for i, block in blocks.items() if not is_wrapped(leaves[i])}
    fresh = _fresh_state(init, tree, leaves, plain, state)
    for i, block in blocks.items():
        if isinstance(leaf := leaves[i], Wrapped):
            leaves[i] = leaf._with_rows(rows, block)
        else:
            leaves[i] = put(jnp.asarray(leaf), rows, block)
    old, state_tree = jax.tree.flatten(state)
    return tree.unflatten(leaves), state_tree.unflatten(
        x if new is None else put(x, rows, new)
        for x, new in zip(old, fresh, strict=True)
    )


def _for_each_leaf(values: object, paths: list[KeyPath]) -> list[object]:
    given = _trees.Prefixes(values, is_wrapped)
    if given.unused(paths) or not all(map(given.covers, paths)):
        raise ValueError(
            f"values must be a tree like params, {list(map(keystr, paths))}, or a"
            f" prefix of it, got {[keystr(path) for path, _ in given.given]}. Give None"
            " for a leaf to leave alone, and rows as an array."
        )
    return list(map(given.at, paths))


def _block(
    name: str, value: Any, rows: jax.Array, count: int, table: jax.Array
) -> jax.Array:
    """A row of weights for each entry of `rows`, of which the caller gave `count`."""
    row = table.shape[1:]
    if callable(value):
        raise TypeError(
            f"values{name} must be a scalar or rows, got the function {value!r}. Call"
            f" it for an array of shape {(count, *row)}."
        )
    if np.shape(value) == (count, *row):
        value = _lengthened(value, len(rows))
    elif np.shape(value) not in ((), row):
        is_mask = rows.dtype == bool and not _checks.is_traced(rows)
        if not is_mask or np.shape(value) != ((flags := np.asarray(rows)).sum(), *row):
            raise ValueError(
                f"values{name} must be a scalar, or of shape {row} or {(count, *row)},"
                f" got shape {np.shape(value)}. Give one row for all, or one for each"
                " of rows."
            )
        value = _lengthened(value, min(_checks.round_length(len(value)), count))
        value = _kernels.gather(value, jnp.asarray(flags.cumsum() - 1))
    shape, value = (len(rows), *row), jnp.asarray(value, table.dtype)
    if rows.dtype == bool:
        sharding = _arrays.explicit_sharding(table)
        return jnp.broadcast_to(_xla.unknown(value), shape, out_sharding=sharding)
    return jnp.broadcast_to(_arrays.replicated(value), shape)


def _lengthened(value: Any, length: int) -> jax.Array | np.ndarray:
    if len(value) == length:
        return value
    if _checks.is_for_the_host(value):
        return _checks.padded(value, length, 0)
    return _arrays.resize(value, length)


def set_rows(table: jax.Array, rows: jax.Array, block: jax.Array) -> jax.Array:
    """`block` has a row for each of `rows`, which are indices or booleans."""
    if rows.dtype != bool:
        return _kernels.put(table, rows, block) if len(rows) else table
    if (sharding := _arrays.explicit_sharding(table)) is not None:
        rows = jax.sharding.reshard(rows, sharding.update(spec=jax.P(sharding.spec[0])))
    return _arrays.where_rows(~rows, table, block.astype(table.dtype))


def _fresh_state(
    init: optax.TransformInitFn,
    tree: TreeDef,
    leaves: Sequence[object],
    blocks: dict[int, jax.Array],
    state: optax.OptState,
) -> list[jax.Array | None]:
    """For each leaf of the state its rows for the blocks, or None if it has none."""
    try:
        count, probed = layout.probe(init, tree, leaves, blocks.keys(), state)
    except ValueError as error:
        raise ValueError(
            "values must choose all the leaves that share their rows in this"
            " optimizer, got None for some of them. Give values for both the weight"
            " and the embedding of a FeatureTable."
        ) from error
    follows = [x.shape[:1] == (count,) for x in probed]
    named = jax.tree.leaves_with_path(state)
    for (path, old), other, flag in zip(named, probed, follows, strict=True):
        if not flag and other.shape != jnp.shape(old):
            raise layout.not_by_row(path, old, _START_AGAIN)
    if not any(follows):
        return [None] * len(follows)
    given = [blocks.get(i, leaf) for i, leaf in enumerate(leaves)]
    fresh = _some_of_init(init, tuple(follows), tree.unflatten(given), state)
    for (path, old), new in zip(named, fresh, strict=True):
        if new is not None and new.shape[1:] != jnp.shape(old)[1:]:
            raise layout.not_by_row(path, old, _START_AGAIN)
    return fresh


@functools.partial(jax.jit, static_argnums=(0, 1))
def _some_of_init(
    init: optax.TransformInitFn,
    wanted: Sequence[bool],
    params: optax.Params,
    state: optax.OptState,
) -> list[jax.Array | None]:
    """Under `jit`, so that the state of other tables is never made."""
    fresh = layout.started_late(init(params), state)
    pairs = zip(jax.tree.leaves(fresh), wanted, strict=True)
    return [leaf if flag else None for leaf, flag in pairs]


@overload
def grow_state(
    tx: optax.GradientTransformation, params: optax.Params, state: optax.OptState
) -> optax.OptState: ...
@overload
def grow_state(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    *,
    vocabulary: _Vocabularies,
) -> tuple[optax.Params, optax.OptState, _Vocabularies]: ...
def grow_state(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    *,
    vocabulary: object = None,
) -> Any:
    """The state for tables that have had rows appended.

    Old rows and global counters keep their state. New rows get that of `tx.init`. A
    deferred table takes its new rows between `privacy.release` and `privacy.defer`.

    Args:
        tx: The whole optimizer.
        params: The params, with the longer tables.
        state: The state from before they grew.
        vocabulary: The `Vocabulary` of the tables, from before they grew, to grow it
            too. Where params hold other leaves, a part of their tree, with one in place
            of each table. The old and the new last row trade their weights and state,
            so the "unknown" row trains on, and the id that gets the old one starts
            afresh.

    Returns:
        The new state, sharded as that of `tx.init(params)` is. With a vocabulary,
        `(params, state, vocabulary)`.

    Examples:
        >>> tx, table = jpd.rowwise_adagrad(), jnp.ones((3, 2))
        >>> state = tx.init(table)
        >>> table = jnp.concatenate([table, jnp.zeros((2, 2))])
        >>> jpd.grow_state(tx, table, state).g2sum.shape
        (5,)
    """
    fresh = tx.init(params)
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(params)}

    def grown(path: KeyPath, old: jax.Array, new: jax.Array) -> jax.Array:
        if jnp.shape(old) == jnp.shape(new):
            return old
        if new.shape[:1] not in lengths:
            raise layout.not_by_row(path, old, _START_AGAIN)
        return with_start(new, old)

    own = matching.checked(state, fresh, may_be_shorter=True)
    own = jax.tree.map_with_path(grown, own, layout.started_late(fresh, own))
    if vocabulary is None:
        return matching.recast(own, state)
    params, own, vocabulary = _grow_vocabularies(tx.init, params, own, vocabulary)
    return params, matching.recast(own, state), vocabulary


def _grow_vocabularies(
    init: optax.TransformInitFn,
    params: optax.Params,
    state: optax.OptState,
    vocabulary: object,
) -> tuple[optax.Params, optax.OptState, object]:
    named, tree = jax.tree.flatten_with_path(params, is_leaf=is_wrapped)
    leaves, places = [x for _, x in named], {x: i for i, (x, _) in enumerate(named)}
    uses, vocabulary_tree = vocabularies.uses(vocabulary, places, "table")
    grown = {}  # One vocabulary may stand in place of several tables.
    for path, vocab, _ in {id(use.vocabulary): use for use in uses}.values():
        chosen = [
            places[x] for use in uses if use.vocabulary is vocab for x in use.tables
        ]
        shapes = [rows_of(leaves[i]).shape for i in chosen]
        if len({x[:1] for x in shapes}) != 1 or shapes[0][:1] < (len(vocab.ids),):
            raise ValueError(
                f"vocabulary{keystr(path)} must belong to tables of one length, at"
                f" least its {len(vocab.ids)}, got shapes {shapes}. Give a part of the"
                " tree of params, such as {'table': vocabulary}."
            )
        grown[id(vocab)] = vocab.grow(shapes[0][0])
        # Only `lookup` reads a wrapped table, and it never trains the last row.
        if chosen := [i for i in chosen if not is_wrapped(leaves[i])]:
            # A stored vocabulary may have an id in its last row, which stays there.
            ends = jnp.array([len(vocab.ids), shapes[0][0]], jnp.int32) - 1
            trade = functools.partial(_trade, jnp.where(vocab.is_held[-1], -1, ends))
            count, probed = layout.probe(init, tree, leaves, chosen, state)
            old, state_tree = jax.tree.flatten(state)
            state = state_tree.unflatten(
                trade(x) if like.shape[:1] == (count,) else x
                for x, like in zip(old, probed, strict=True)
            )
            leaves = [trade(x) if i in chosen else x for i, x in enumerate(leaves)]
    each = (grown[id(use.vocabulary)] for use in uses)
    return tree.unflatten(leaves), state, vocabulary_tree.unflatten(each)


def _trade(pair: jax.Array, table: jax.Array) -> jax.Array:
    return _kernels.put(table, pair, _kernels.gather(table, pair[::-1]))


def with_start(fresh: jax.Array, start: jax.Array) -> jax.Array:
    """`fresh`, on its own devices, with its first rows replaced."""
    result = _with_start(fresh, start)
    is_placed = not _checks.is_traced(result) and len(fresh.devices()) > 1
    return jax.device_put(result, fresh.sharding) if is_placed else result


@jax.jit
def _with_start(fresh: jax.Array, start: jax.Array) -> jax.Array:
    """In pieces, since each passes whole through every device of a sharded table."""
    size = -(-len(start) // _PIECES)

    def copy(piece: jax.Array, table: jax.Array) -> jax.Array:
        ids = jnp.minimum(piece * size + _arrays.positions(size), len(start) - 1)
        return _kernels.put(table, ids, _kernels.gather(start, ids))

    fresh = _arrays.vary(fresh.astype(start.dtype), _arrays.axes_of(start))
    return lax.fori_loop(jnp.int32(0), jnp.int32(_PIECES), copy, fresh)
