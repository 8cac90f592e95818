"""Operations that move positions, spelled with the few that picking can follow."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxopt_pd import _kernels
from jaxopt_pd._autodiff import jaxprs

Spelling = Callable[..., object]  # from the operands to the results


def spell(eqn: core.JaxprEqn) -> Spelling | None:
    """A function that equals `eqn`, if we know one."""
    name, params = eqn.primitive.name, eqn.params
    shape = jaxprs.type_of(eqn.outvars[0]).shape if jaxprs.has_plain_arrays(eqn) else ()
    if eqn.primitive is _kernels.pool_p:
        return lambda *operands: _kernels.pool_at_once(*operands, **params)
    if name == "split":
        cuts = list(itertools.pairwise([0, *itertools.accumulate(params["sizes"])]))
        return lambda x: [lax.slice_in_dim(x, *c, axis=params["axis"]) for c in cuts]
    if name == "unstack":
        each = range(len(eqn.outvars))
        return lambda x: [lax.index_in_dim(x, i, params["axis"], False) for i in each]
    if name == "stack":
        axis = params["axis"]
        return lambda *xs: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis)
    if name == "device_put" and len(eqn.invars) > 1:
        return lambda *xs: [_put_one(eqn, i, x) for i, x in enumerate(xs)]
    if name == "squeeze":
        return lambda x: x.reshape(shape)
    if name == "tile":
        return lambda x: _tile(x, params["reps"]).reshape(shape)
    if name == "pad" and all(min(c) >= 0 == c[2] for c in params["padding_config"]):
        return lambda x, fill: _pad(x, fill, params["padding_config"])
    if name == "scatter" and _sets_one_row(eqn):
        return lambda *operands: _set_row(*operands, mode=params["mode"])
    return None


def _put_one(eqn: core.JaxprEqn, index: int, x: jax.Array) -> jax.Array:
    own = {name: each[index : index + 1] for name, each in eqn.params.items()}
    return jaxprs.bind(eqn.replace(params=own), [x])[0]


def _tile(x: jax.Array, repeats: tuple[int, ...]) -> jax.Array:
    shape = [n for pair in zip(repeats, x.shape, strict=True) for n in pair]
    return lax.broadcast_in_dim(x, shape, range(1, len(shape), 2))


def _pad(
    x: jax.Array, fill: jax.Array, widths: tuple[tuple[int, int, int], ...]
) -> jax.Array:
    for axis, (before, after, _) in enumerate(widths):
        if before or after:
            first, last = (
                jnp.broadcast_to(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :]))
                for n in (before, after)
            )
            x = lax.concatenate([first, x, last], axis)
    return x


def _sets_one_row(eqn: core.JaxprEqn) -> bool:
    dimensions = eqn.params["dimension_numbers"]
    table, index, row = jaxprs.operand_shapes(eqn)
    return (
        (index, row) == ((1,), table[1:])
        and tuple(dimensions.scatter_dims_to_operand_dims) == (0,)
        and tuple(dimensions.inserted_window_dims) == (0,)
    )


def _set_row(
    table: jax.Array, index: jax.Array, row: jax.Array, *, mode: lax.GatherScatterMode
) -> jax.Array:
    at = index[0].astype(jnp.int32)
    if mode == lax.GatherScatterMode.CLIP:
        at = jnp.clip(at, 0, len(table) - 1)
    is_set = lax.broadcasted_iota(jnp.int32, table.shape, 0) == at
    return lax.select(is_set, jnp.broadcast_to(row, table.shape), table)
