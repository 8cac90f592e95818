"""Which leaves of an optimizer's state hold one entry per row, and of which table."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _trees, _xla
from jaxopt_pd._optim import matching
from jaxopt_pd._types import TreeDef


def shape_of(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an array, a number or a `SparseRows`."""
    x = x if hasattr(x, "shape") else jnp.asarray(x)
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))


def with_rows(x: object, count: int) -> jax.ShapeDtypeStruct:
    x = shape_of(x)
    return jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype)


def _unused_counts(tree: object) -> Iterator[int]:
    """Numbers of rows that no axis in `tree` has."""
    taken = {length for x in jax.tree.leaves(tree) for length in shape_of(x).shape}
    return (count for count in itertools.count(7919) if count not in taken)


def probe(
    init: optax.TransformInitFn,
    tree: TreeDef,
    leaves: Sequence[object],
    chosen: Collection[int],
    state: optax.OptState,
) -> tuple[int, list[jax.ShapeDtypeStruct]]:
    """An odd number of rows, and the leaves of the state if the chosen had so many."""
    count = next(_unused_counts((leaves, state)))
    resized = [with_rows(x, count) if i in chosen else x for i, x in enumerate(leaves)]
    return count, jax.tree.leaves(jax.eval_shape(init, tree.unflatten(resized)))


def not_by_row(path: KeyPath, leaf: object, consequence: str) -> ValueError:
    return ValueError(
        f"state{keystr(path)}, of shape {shape_of(leaf).shape}, is not laid out by the"
        f" rows of params, {consequence}"
    )


def tables_of_state(
    init: optax.TransformInitFn,
    tree: TreeDef,
    tables: Sequence[object],
    state: optax.OptState,
) -> list[int | None]:
    """For each leaf of `state`, the index of the table whose rows it follows, or None.

    `tree.unflatten(tables)` are the params, and a table may be a tree of arrays with
    the same rows. Each table is given a number of rows that nothing else has, and the
    shapes that `init` then produces show where the rows went.
    """
    counts = list(itertools.islice(_unused_counts((tables, state)), len(tables)))
    resized = [
        jax.tree.map(lambda x, count=count: with_rows(x, count), table)
        for table, count in zip(tables, counts, strict=True)
    ]
    probed = jax.eval_shape(init, tree.unflatten(resized))
    if not matching.has_names_of(state, probed):
        matching.check_names(state, jax.eval_shape(init, tree.unflatten(tables)))
        raise ValueError(
            "The optimizer's state must have the same leaves for tables of any length,"
            " got one that does not. If it has a function for a mask or for labels,"
            " pass what that gives for the params, as in mask=function(params)."
        )
    matching.check_names(state, probed)
    probed = jax.tree.leaves(matching.recast(probed, state))
    named = jax.tree.leaves_with_path(state)

    def table_of(path: KeyPath, leaf: jax.Array, probe: tuple[int, ...]) -> int | None:
        shape = shape_of(leaf).shape
        if probe == shape:
            return None
        if probe and probe[0] in counts:
            index = counts.index(probe[0])
            rows = shape_of(jax.tree.leaves(tables[index])[0]).shape[:1]
            if shape == rows + probe[1:]:
                return index
        matching.checked(state, jax.eval_shape(init, tree.unflatten(tables)))
        raise not_by_row(
            path,
            leaf,
            "so the transformation cannot run on some rows alone. Give it dense"
            " gradients, outside sparse(...).",
        )

    return [
        table_of(*item, probe.shape) for item, probe in zip(named, probed, strict=True)
    ]


def init_by_row(init: optax.TransformInitFn, params: optax.Params) -> optax.OptState:
    """`init(params)`, with row state sharded like its table. To be called under jit."""
    state = init(params)
    tables, tree = jax.tree.flatten(params)
    leaves, state_tree = jax.tree.flatten(state)
    return state_tree.unflatten(
        x if i is None else _xla.shard_like(tables[i], x)
        for x, i in zip(leaves, tables_of_state(init, tree, tables, state), strict=True)
    )


def _keeps_time(node: object) -> bool:
    return hasattr(node, "_started_late")


def started_late(fresh: optax.OptState, running: optax.OptState) -> optax.OptState:
    """`fresh`, for rows that start in the middle of a run, having missed nothing."""
    return jax.tree.map(
        lambda new, old: new._started_late(old) if _keeps_time(new) else new,
        fresh,
        running,
        is_leaf=_keeps_time,
    )


def started_now(
    state: optax.OptState, rows: Mapping[_trees.Name, jax.Array]
) -> optax.OptState:
    """`state`, in which some rows of each leaf have missed nothing so far."""
    return jax.tree.map(
        lambda x: x._started_late(x, rows) if _keeps_time(x) else x,
        state,
        is_leaf=_keeps_time,
    )


def named_tuples(state: optax.OptState) -> Iterator[tuple]:
    """Every named tuple within `state`, outermost first."""

    def is_named(node: object) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    for node in jax.tree.leaves(state, is_leaf=is_named):
        if is_named(node):
            yield node
            yield from named_tuples(list(node))
