"""Giving rows a fresh start: those that change hands, and those that are appended."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _arrays, _checks, _kernels, _xla
from jaxopt_pd._optim import layout, matching
from jaxopt_pd._types import Integers, TreeDef

_START_AGAIN = "so its rows cannot be told apart. Start it again with tx.init(params)."
_PIECES = 64


@runtime_checkable
class Wrapped(Protocol):
    """A table that keeps facts of its own about each row."""

    def _stored_rows(self) -> jax.Array: ...

    def _with_rows(self, rows: jax.Array, values: jax.Array) -> Self: ...


def _is_wrapped(node: object) -> bool:
    return isinstance(node, Wrapped)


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
    named, tree = jax.tree.flatten_with_path(params, is_leaf=_is_wrapped)
    leaves = [leaf for _, leaf in named]
    given = _for_each_leaf(values, [path for path, _ in named])
    tables = {
        i: leaf._stored_rows() if isinstance(leaf, Wrapped) else jnp.asarray(leaf)
        for i, leaf in enumerate(leaves)
        if given[i] is not None
    }
    names = {i: keystr(named[i][0]) for i in tables}
    lengths = {table.shape[:1] for table in tables.values()}
    if len(lengths) != 1 or () in lengths:
        shapes = {f"params{names[i]}": table.shape for i, table in tables.items()}
        raise ValueError(
            "values must choose tables that have the same number of rows, got"
            f" {shapes}. Give None for other leaves, and reset tables of other sizes on"
            " their own."
        )
    rows = _checks.rows(rows, *lengths.pop())
    blocks = {i: _block(names[i], given[i], rows, tables[i]) for i in tables}

    plain = {i: block for i, block in blocks.items() if not _is_wrapped(leaves[i])}
    own = matching.checked(state, jax.eval_shape(tx.init, params))
    fresh = _fresh_state(tx.init, tree, leaves, plain, own)
    if rows.dtype != bool:  # The first of repeats wins, in the weights and the state.
        rows = _kernels.find_repeats(rows, len(next(iter(tables.values())))).distinct
    for i, block in blocks.items():
        if isinstance(leaf := leaves[i], Wrapped):
            leaves[i] = leaf._with_rows(rows, block)
        else:
            leaves[i] = set_rows(tables[i], rows, block)
    old, state_tree = jax.tree.flatten(own)
    own = state_tree.unflatten(
        x if new is None else set_rows(x, rows, new)
        for x, new in zip(old, fresh, strict=True)
    )
    return tree.unflatten(leaves), matching.recast(own, state)


def _for_each_leaf(values: object, paths: list[KeyPath]) -> list[object]:
    def is_value(node: object) -> bool:
        return node is None or _is_wrapped(node)

    given = jax.tree.leaves_with_path(values, is_leaf=is_value)
    by_name = {matching.name_of(path): value for path, value in given}
    prefixes = [matching.prefix_among(by_name, path) for path in paths]
    stray = [x for name, x in by_name.items() if name not in prefixes and x is not None]
    if stray or None in prefixes:
        raise ValueError(
            f"values must be a tree like params, {list(map(keystr, paths))}, or a"
            f" prefix of it, got {[keystr(path) for path, _ in given]}. Give None for a"
            " leaf to leave alone, and rows as an array."
        )
    return [by_name[prefix] for prefix in prefixes if prefix is not None]


def _block(name: str, value: Any, rows: jax.Array, table: jax.Array) -> jax.Array:
    """A row of weights for each entry of `rows`."""
    if callable(value):
        raise TypeError(
            f"values{name} must be a scalar or rows, got the function {value!r}. Call"
            f" it for an array of shape {(len(rows), *table.shape[1:])}."
        )
    shape, value = (len(rows), *table.shape[1:]), jnp.asarray(value, table.dtype)
    if value.shape in ((), shape[1:], shape):
        if rows.dtype == bool:
            return jnp.broadcast_to(
                _xla.unknown(value),
                shape,
                out_sharding=_arrays.explicit_sharding(table),
            )
        return jnp.broadcast_to(_arrays.replicated(value), shape)
    if rows.dtype == bool and not _checks.is_traced(rows):
        flags = np.asarray(rows)
        if value.shape == (flags.sum(), *shape[1:]):
            places = jnp.asarray(flags.cumsum() - 1)
            spread = _kernels.take(value, places) if len(value) else 0
            return _block(name, spread, rows, table)
    raise ValueError(
        f"values{name} must be a scalar, or of shape {shape[1:]} or {shape}, got shape"
        f" {value.shape}."
    )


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
            "values must choose all the leaves that share their rows in this optimizer,"
            " such as the weight and the embedding of a FeatureTable."
        ) from error
    follows = [x.shape[:1] == (count,) for x in probed]
    named = jax.tree.leaves_with_path(state)
    for (path, old), other, flag in zip(named, probed, follows, strict=True):
        if not flag and other.shape != jnp.shape(old):
            raise layout.not_by_row(path, old, _START_AGAIN)
    if not any(follows):
        return [None] * len(follows)
    given = [blocks.get(i, leaf) for i, leaf in enumerate(leaves)]
    fresh = _some_of_init(init, tuple(follows), tree.unflatten(given))
    for (path, old), new in zip(named, fresh, strict=True):
        if new is not None and new.shape[1:] != jnp.shape(old)[1:]:
            raise layout.not_by_row(path, old, _START_AGAIN)
    return fresh


@functools.partial(jax.jit, static_argnums=(0, 1))
def _some_of_init(
    init: optax.TransformInitFn, wanted: Sequence[bool], params: optax.Params
) -> list[jax.Array | None]:
    """Under `jit`, so that the state of other tables is never made."""
    pairs = zip(jax.tree.leaves(init(params)), wanted, strict=True)
    return [leaf if flag else None for leaf, flag in pairs]


def grow_state(
    tx: optax.GradientTransformation, params: optax.Params, state: optax.OptState
) -> optax.OptState:
    """The state for tables that have had rows appended.

    Old rows and global counters keep their state. New rows get that of `tx.init`.

    Args:
        tx: The whole optimizer.
        params: The params, with the longer tables.
        state: The state from before they grew.

    Returns:
        The new state, sharded as that of `tx.init(params)` is.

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
        result = _with_start(new, old)
        is_placed = not _checks.is_traced(result) and len(new.devices()) > 1
        return jax.device_put(result, new.sharding) if is_placed else result

    own = matching.checked(state, fresh, may_be_shorter=True)
    return matching.recast(jax.tree.map_with_path(grown, own, fresh), state)


@jax.jit
def _with_start(fresh: jax.Array, start: jax.Array) -> jax.Array:
    """In pieces, since each passes whole through every device of a sharded table."""
    size = -(-len(start) // _PIECES)

    def copy(piece: jax.Array, table: jax.Array) -> jax.Array:
        ids = jnp.minimum(piece * size + _arrays.positions(size), len(start) - 1)
        return _kernels.put(table, ids, _kernels.take(start, ids))

    fresh = _arrays.vary(fresh.astype(start.dtype), _arrays.axes_of(start))
    return lax.fori_loop(jnp.int32(0), jnp.int32(_PIECES), copy, fresh)
