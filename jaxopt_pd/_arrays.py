"""Small helpers for arrays whose leading axis is rows, and for their devices."""

import math
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd._borrowed import varying_axes

Axes = frozenset[Hashable]
Carry = TypeVar("Carry")


def widen(x: ArrayLike) -> jax.Array:
    """At least float32: a bfloat16 sum of ones stops growing at 256."""
    x = jnp.asarray(x)
    return x if has_full_precision(x.dtype) else x.astype(jnp.float32)


def has_full_precision(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact) and jnp.dtype(dtype).itemsize >= 4


def lowest(dtype: DTypeLike) -> float:
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return -math.inf if is_float else int(jnp.iinfo(dtype).min)


def row_size(x: jax.Array | jax.ShapeDtypeStruct) -> int:
    return math.prod(x.shape[1:])


def over_rows(per_row: ArrayLike, like: ArrayLike) -> jax.Array:
    """Appends axes to `per_row`, so that it broadcasts over the rows of `like`."""
    return jnp.expand_dims(per_row, range(jnp.ndim(per_row), jnp.ndim(like)))


def where_rows(
    mask: ArrayLike, x: ArrayLike, otherwise: ArrayLike | None = None
) -> jax.Array:
    """The rows of `x` under `mask`. The others are zero, even if they held NaN."""
    zero = jnp.zeros((), jnp.result_type(x))
    return jnp.where(over_rows(mask, x), x, zero if otherwise is None else otherwise)


def any_in_row(x: ArrayLike) -> jax.Array:
    return jnp.any(jnp.not_equal(x, 0), axis=tuple(range(1, jnp.ndim(x))))


def in_range(ids: jax.Array, num_rows: ArrayLike) -> jax.Array:
    return (ids >= 0) & (ids < num_rows)


def positions(length: int) -> jax.Array:
    return jnp.arange(length, dtype=jnp.int32)


def histogram(bins: jax.Array, length: int) -> jax.Array:
    """Other values count nothing. Each device counts its own part of `bins`."""
    sharding = explicit_sharding(bins)
    return (
        jnp.zeros(length, jnp.int32)
        .at[bins]
        .add(
            1,
            mode="drop",
            wrap_negative_indices=False,
            out_sharding=sharding and sharding.update(spec=PartitionSpec()),
        )
    )


def resize(x: jax.Array, length: int) -> jax.Array:
    """Cuts or pads the rows. Integers are ids or positions, so are padded with -1."""
    if len(x) >= length:
        return x if len(x) == length else replicated(x)[:length]
    widths = [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1)
    fill = -1 if jnp.issubdtype(x.dtype, jnp.integer) else 0
    return jnp.pad(replicated(x), widths, constant_values=fill)


def concatenate(arrays: list[jax.Array], axis: int = 0) -> jax.Array:
    if len(arrays) == 1:
        return arrays[0]
    return jnp.concatenate([replicated(x) for x in arrays], axis)


def explicit_sharding(x: ArrayLike) -> NamedSharding | None:
    """The sharding in the type of `x`, if it is split over explicit mesh axes."""
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


def replicated(x: jax.Array) -> jax.Array:
    """Gathers a batch-sized array over explicit mesh axes."""
    sharding = explicit_sharding(x)
    if sharding is None:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))


def on_host(x: ArrayLike) -> np.ndarray:
    """All of `x`. If it is split over processes, they must all call this."""
    if not isinstance(x, jax.Array) or x.is_fully_addressable:
        return np.asarray(x)
    return np.asarray(multihost_utils.process_allgather(x, tiled=True))


def split_only_first(x: jax.Array) -> jax.Array:
    """`replicated`, but for the first axis."""
    if (sharding := explicit_sharding(x)) is None:
        return x
    return jax.sharding.reshard(
        x, sharding.update(spec=PartitionSpec(sharding.spec[0]))
    )


def on_mesh_of(other: jax.Array, x: jax.Array) -> jax.Array:
    """Moves `x` between the explicit and the automatic view of a mesh.

    On the way to the explicit one it is replicated, so it had better be small.
    """
    return _on_mesh(jax.typeof(other).sharding.mesh, x)


def on_this_mesh(x: jax.Array) -> jax.Array:
    """`on_mesh_of`, for the mesh that is in force."""
    return _on_mesh(jax.sharding.get_abstract_mesh(), x)


def _on_mesh(mesh: jax.sharding.AbstractMesh, x: jax.Array) -> jax.Array:
    if mesh.empty or mesh.axis_types == jax.typeof(x).sharding.mesh.axis_types:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def axis_names(given: Hashable | None) -> tuple[Hashable, ...]:
    """From a user's one name, several, or None."""
    if given is None:
        return ()
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def axes_of(tree: object) -> Axes:
    """The `shard_map` axes over which any array in `tree` differs."""
    return varying_axes(*map(jax.typeof, jax.tree.leaves(tree)))


def is_tracked(axis: Hashable) -> bool:
    """Whether types tell what differs along `axis`. Under `pmap` they do not."""
    return bool(axes_of(lax.axis_index(axis)))


def vary(x: jax.Array, axes: Axes) -> jax.Array:
    """Marks `x` as each device's own, so that JAX does not sum its gradient."""
    missing = axes - axes_of(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def while_loop(
    goes_on: Callable[[Carry], jax.Array], turn: Callable[[Carry], Carry], start: Carry
) -> Carry:
    """`lax.while_loop`, whose carry may come to differ between devices."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        traced = jax.make_jaxpr(lambda x: (goes_on(x), turn(x)))(start)
        axes = varying_axes(*traced.in_avals, *traced.out_avals)
        start = jax.tree.map(lambda x: vary(x, axes), start)
    return lax.while_loop(goes_on, turn, start)
