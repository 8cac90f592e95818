"""Which leaves of an optimizer's state hold one entry per row, and of which table."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _xla
from jaxopt_pd._types import TreeDef


def shape_of(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an array, a number or a `SparseRows`."""
    x = x if hasattr(x, "shape") else jnp.asarray(x)
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))


def with_rows(x: object, count: int) -> jax.ShapeDtypeStruct:
    x = shape_of(x)
    return jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype)


_REINIT = "Call tx.init(params), or restore the state that was saved with these params."


def _check_names(state: optax.OptState, expected: optax.OptState) -> None:
    """Not containers, since a tuple may be a list, or an array an NNX variable."""
    if isinstance(state, dict | list) and hasattr(expected, "_fields"):
        raise TypeError(
            f"state must be a {type(expected).__name__}, got a {type(state).__name__}."
            " Restore a checkpoint into a target, such as tx.init(params)."
        )

    def names(tree: optax.OptState) -> list[str]:
        paths = (path for path, _ in jax.tree.leaves_with_path(tree))
        whole = (keystr(path, simple=True, separator=".") for path in paths)
        return [name.removesuffix(".value") for name in whole]

    given, wanted = names(state), names(expected)
    if given != wanted:
        extra = [name for name in given if name not in wanted]
        lacking = [name for name in wanted if name not in given]
        raise ValueError(
            "state was made for other params, or by another optimizer: it has"
            + (
                f" {extra} and lacks {lacking}."
                if extra or lacking
                else f" {given}, where these params need {wanted}."
            )
            + f" {_REINIT}"
        )


def check_like(
    state: optax.OptState, expected: optax.OptState, *, may_be_shorter: bool = False
) -> None:
    """Refuses a state whose leaves have other names or shapes."""
    _check_names(state, expected)
    named = jax.tree.leaves_with_path(state)
    for (path, leaf), other in zip(named, jax.tree.leaves(expected), strict=True):
        shape, wanted = shape_of(leaf).shape, shape_of(other).shape
        is_shorter = () < shape < wanted and shape[1:] == wanted[1:]
        if shape != wanted and not (is_shorter and may_be_shorter):
            grow = " If the table has grown, call grow_state(tx, params, state)."
            raise ValueError(
                f"state{keystr(path)} has shape {shape}, where these params need"
                f" {wanted}. {_REINIT}{grow if is_shorter else ''}"
            )


def _unused_counts(tree: object) -> Iterator[int]:
    """Numbers of rows that no axis in `tree` has."""
    taken = {length for x in jax.tree.leaves(tree) for length in shape_of(x).shape}
    return (count for count in itertools.count(7919) if count not in taken)


def state_that_follows(
    init: optax.TransformInitFn,
    tree: TreeDef,
    leaves: Sequence[object],
    chosen: Collection[int],
    state: optax.OptState,
) -> list[bool]:
    """For each leaf of `state`, whether it has a row for each of the chosen leaves'."""
    count = next(_unused_counts((leaves, state)))
    resized = [with_rows(x, count) if i in chosen else x for i, x in enumerate(leaves)]
    probed = jax.tree.leaves(jax.eval_shape(init, tree.unflatten(resized)))
    return [probe.shape[:1] == (count,) for probe in probed]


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
    _check_names(state, probed)
    probed, named = jax.tree.leaves(probed), jax.tree.leaves_with_path(state)

    def table_of(path: KeyPath, leaf: jax.Array, probe: tuple[int, ...]) -> int | None:
        shape = shape_of(leaf).shape
        if probe == shape:
            return None
        if probe and probe[0] in counts:
            index = counts.index(probe[0])
            if (
                shape
                == shape_of(jax.tree.leaves(tables[index])[0]).shape[:1] + probe[1:]
            ):
                return index
        check_like(state, jax.eval_shape(init, tree.unflatten(tables)))
        raise ValueError(
            f"state{keystr(path)}, of shape {shape}, is not laid out by the rows of"
            " params, so the transformation cannot run on some rows alone. Give it"
            " dense gradients, outside sparse(...)."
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


def named_tuples(state: optax.OptState) -> Iterator[tuple]:
    """Every named tuple within `state`, outermost first."""

    def is_named(node: object) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    for node in jax.tree.leaves(state, is_leaf=is_named):
        if is_named(node):
            yield node
            yield from named_tuples(list(node))
