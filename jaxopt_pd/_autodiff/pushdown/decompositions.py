"""Operations that move positions, spelled with the few that picking can follow."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxopt_pd import _arrays, _checks, _kernels
from jaxopt_pd._autodiff import jaxprs

_FEW = 4
Decomposition = Callable[..., object]  # from the operands to the results


def decompose(eqn: core.JaxprEqn) -> Decomposition | None:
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
    if name == "dynamic_update_slice":
        return lambda x, window, *starts: _set_window(x, window, starts, clips=True)
    if name == "scatter" and _sets_few_windows(eqn):
        return lambda *operands: _set_windows(eqn, *operands)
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


def _sets_few_windows(eqn: core.JaxprEqn) -> bool:
    """As `x.at[:2].set(...)` does, or `x.at[few_rows].set(...)`."""
    dimensions = eqn.params["dimension_numbers"]
    _, (*lead, _), updates = jaxprs.operand_shapes(eqn)
    return (
        math.prod(lead) <= _FEW
        and math.prod(updates) > 0
        and tuple(dimensions.update_window_dims)
        == tuple(range(len(lead), len(updates)))
        and not dimensions.operand_batching_dims
    )


def _set_windows(
    eqn: core.JaxprEqn, x: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    dimensions = eqn.params["dimension_numbers"]
    clips = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    for at in np.ndindex(indices.shape[:-1]):
        given = dict(
            zip(dimensions.scatter_dims_to_operand_dims, indices[at], strict=True)
        )
        window = jnp.expand_dims(updates[at], dimensions.inserted_window_dims)
        starts = [given.get(axis, 0) for axis in range(x.ndim)]
        x = _set_window(x, window, starts, clips=clips)
    return x


def _set_window(
    x: jax.Array, window: jax.Array, starts: Sequence[jax.Array | int], *, clips: bool
) -> jax.Array:
    """A window that does not fit is moved inside if `clips`, and otherwise dropped."""
    is_set = jnp.ones(x.shape, bool)
    for axis, (start, length) in enumerate(zip(starts, window.shape, strict=True)):
        start, room = _checks.ids(start), x.shape[axis] - length
        inside = jnp.clip(start, 0, room)
        is_set &= clips | (start == inside)
        if room:
            position = lax.broadcasted_iota(jnp.int32, x.shape, axis)
            is_set &= _arrays.in_range(position - inside, length)
            widths = [
                (room, room, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)
            ]
            padded = _pad(window, jnp.zeros((), window.dtype), tuple(widths))
            window = lax.dynamic_slice_in_dim(
                padded, room - inside, x.shape[axis], axis
            )
    return lax.select(is_set, window, x)
