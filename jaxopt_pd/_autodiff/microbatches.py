"""A gradient as the mean of those of pieces of the batch, one piece at a time."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels, _xla
from jaxopt_pd._rows import entries, sparse_rows
from jaxopt_pd._rows.parts import Add, Bags
from jaxopt_pd._rows.sparse_rows import SparseRows

Arguments = tuple[tuple[object, ...], dict[str, object]]  # args and kwargs
Differentiated = tuple[
    jax.Array, object, optax.Updates
]  # the loss, its aux, the gradients


class _Table(NamedTuple):
    """A gradient that is summed in full, since its pieces together would be larger."""

    sums: jax.Array
    listings: jax.Array  # for each row


class _Piece(NamedTuple):
    """By the position of each leaf, gradients to sum, and entries to keep."""

    summed: dict[int, jax.Array | _Table]
    kept: dict[int, tuple[Add | Bags, ...]]
    tokens: list[ArrayLike]
    loss: jax.Array
    aux: list[object]


def mean_of_pieces(
    differentiate: Callable[[Arguments], Differentiated],
    aux_of: Callable[[Arguments], object],
    params: optax.Params,
    batch: Arguments,
    count: int,
) -> Differentiated:
    """`aux_of` is only traced, on the whole batch, to see which axes follow it."""
    stacks, rebuild, size = _stacks_of(batch, count)
    leaves, tree = jax.tree.flatten(params)
    keys: list[Hashable] = [None] * len(leaves)  # equal for leaves that share ids
    routes: dict[int, _kernels.Route | None] = {}
    first_aux: list[object] = []

    def piece(arrays: list[jax.Array]) -> _Piece:
        loss, aux, grads = differentiate(rebuild(arrays))
        first_aux[:] = [aux]
        result = _Piece({}, {}, [], loss, list(filter(_is_array, jax.tree.leaves(aux))))
        for i, gradient in enumerate(tree.flatten_up_to(grads)):
            if not isinstance(gradient, SparseRows):
                result.summed[i] = _arrays.widen(gradient)
                continue
            keys[i] = sparse_rows.key_of_ids(gradient)
            routes[i] = sparse_rows.route_of(gradient)
            each = sparse_rows.parts_of(gradient)
            parts = tuple(x if isinstance(x, Bags) else x.entries() for x in each)
            result.tokens[:] = [sparse_rows.shortcuts_of(gradient).token]
            numbers = sum(entries.sample(part).size for part in parts)
            if count * numbers > 2 * jnp.size(leaves[i]) and not routes[i]:
                result.summed[i] = _in_full(gradient, parts)
            else:
                result.kept[i] = parts
        return result

    total = _run(piece, stacks, count)
    token = _xla.token_of(total.loss.sum(), *map(jnp.asarray, total.tokens))

    def mean(i: int) -> jax.Array | SparseRows:
        if i in total.kept:
            parts = jax.tree.map(functools.partial(_join, routes[i]), total.kept[i])
            return (
                sparse_rows.from_parts(parts, len(leaves[i]), token, routes[i]) / count
            )
        summed, dtype = total.summed[i], jnp.result_type(leaves[i])
        if not isinstance(summed, _Table):
            return (summed / count).astype(dtype)
        ids = jnp.where(summed.listings > 0, _arrays.positions(len(leaves[i])), -1)
        part = Add(ids, summed.sums / count)
        return sparse_rows.from_parts([part], len(ids), token)

    def whole_aux() -> list[object]:
        # From NumPy arguments it may hold NumPy arrays, where a piece has JAX's.
        is_array = map(_is_array, jax.tree.leaves(first_aux[0]))
        return list(itertools.compress(jax.tree.leaves(aux_of(batch)), is_array))

    aux = _joined_aux(first_aux[0], total.aux, whole_aux, size)
    grads = sparse_rows.with_repeats(list(map(mean, range(len(leaves)))), keys)
    return total.loss.mean(), aux, tree.unflatten(grads)


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _stacks_of(
    batch: Arguments, count: int
) -> tuple[list[jax.Array], Callable[[list[jax.Array]], Arguments], int]:
    """Arrays that lead with the pieces, a way to place one, and the batch size."""
    leaves, tree = jax.tree.flatten(batch)
    # A column of pandas, say, is an array too.
    arrays = {i: x for i, x in enumerate(leaves) if getattr(x, "shape", ())}
    keys = {i: x for i, x in enumerate(leaves) if _are_keys(x, ())}
    if any(len(x) != 2 for i, x in arrays.items() if i not in keys):
        arrays = {i: x for i, x in arrays.items() if i not in keys}
    shapes = [x.shape for x in arrays.values()]
    lengths = {len(x) for x in arrays.values() if not _are_keys(x, (count,))}
    if len(lengths) > 1:
        raise ValueError(
            "With microbatches, every array after params must be as long as the batch,"
            f" got shapes {shapes}. Close over whatever the examples share. Flat ids"
            " with offsets cannot be split: pad the bags."
        )
    if not shapes or any(shape[0] % count or not shape[0] for shape in shapes):
        raise ValueError(
            f"microbatches={count} must divide the leading axis of every array after"
            f" params, got shapes {shapes}. Pass the batch as arguments, and close over"
            " whatever its examples share."
        )
    # One legacy key looks like a batch of two, and is taken for one in such a batch.
    stacks = {i: jax.random.split(x, count) for i, x in keys.items() if i not in arrays}
    stacks |= {i: _cut(jnp.asarray(x), count) for i, x in arrays.items()}

    def rebuild(pieces: list[jax.Array]) -> Arguments:
        given = dict(zip(stacks, pieces, strict=True))
        return tree.unflatten(given.get(i, x) for i, x in enumerate(leaves))

    return list(stacks.values()), rebuild, max(lengths, default=count)


def _are_keys(x: object, shape: tuple[int, ...]) -> bool:
    if not isinstance(x, jax.Array | np.ndarray):
        return False
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.shape == shape
    return x.dtype == np.uint32 and x.shape == (*shape, 2)


def _cut(x: jax.Array, count: int) -> jax.Array:
    """Each piece is split over devices as the batch was."""
    sharding = _arrays.explicit_sharding(x)
    sharding = sharding and sharding.update(spec=jax.P(None, *sharding.spec))
    shape = count, len(x) // count, *x.shape[1:]
    return jnp.reshape(x, shape, out_sharding=sharding)


def _join(route: _kernels.Route | None, stack: jax.Array) -> jax.Array:
    if route:  # The entries of each device stay there.
        return route.flat(jnp.swapaxes(stack, 0, 1), 2)
    return lax.collapse(_arrays.replicated(stack), 0, 2)


def _in_full(rows: SparseRows, parts: tuple[Add | Bags, ...]) -> _Table:
    zeros = jnp.zeros(rows.shape, rows.dtype)
    unlisted = jnp.zeros(rows.num_rows, jnp.int32)
    ids = entries.flat_ids(parts)
    listings = _kernels.put(unlisted, ids, jnp.ones_like(ids))
    return _Table(entries.add_to(zeros, parts), listings)


def _run(
    piece: Callable[[list[jax.Array]], _Piece], stacks: list[jax.Array], count: int
) -> _Piece:
    """Adds up what is `summed`, and stacks the rest."""
    add = functools.partial(jax.tree.map, jnp.add)
    if not _checks.is_tracing():  # A loop would be compiled at every call.
        summed, rests = None, []
        for i in range(count):
            result = piece([x[i] for x in stacks])
            summed = result.summed if summed is None else add(summed, result.summed)
            rests.append(result._replace(summed={}))
        return jax.tree.map(lambda *xs: jnp.stack(xs), *rests)._replace(summed=summed)

    traced = jax.jit(piece)

    def turn(summed: object, arrays: list[jax.Array]) -> tuple[Any, _Piece]:
        result = traced(arrays)
        return add(summed, result.summed), result._replace(summed={})

    like = traced.eval_shape([x[0] for x in stacks]).summed
    zeros = jax.tree.map(
        lambda x: _arrays.vary(jnp.zeros_like(x), _arrays.axes_of(x)), like
    )
    summed, rests = lax.scan(turn, zeros, stacks)
    return rests._replace(summed=summed)


def _joined_aux(
    first: object,
    stacks: list[Any],
    whole: Callable[[], list[object]],
    size: int,
) -> object:
    """Gives each array the shape that it has without microbatches."""
    is_plain = all(x.ndim == 1 and jnp.issubdtype(x.dtype, jnp.inexact) for x in stacks)
    shapes = [x[0] for x in stacks] if is_plain else jax.eval_shape(whole)
    remaining = zip(stacks, shapes, strict=True)

    def joined(path: KeyPath, leaf: object) -> object:
        if not _is_array(leaf):
            return leaf
        stack, like = next(remaining)
        if stack.shape[1:] == like.shape and jnp.issubdtype(stack.dtype, jnp.inexact):
            return stack.mean(axis=0)
        for axis in range(like.ndim):
            shape = list(stack.shape[1:])
            shape[axis] *= len(stack)
            if tuple(shape) == like.shape and shape[axis] == size:
                return jnp.moveaxis(_arrays.replicated(stack), 0, axis).reshape(shape)
        raise ValueError(
            f"With microbatches, aux{keystr(path)} must be floats to average, or have"
            f" one axis of the batch's length, got {like.dtype} of shape {like.shape},"
            f" which is {stack.shape[1:]} for a piece. Cast a count to float, stack"
            " what is concatenated, or leave it out of aux."
        )

    return jax.tree.map_with_path(joined, first)
