"""Small helpers for arrays whose leading axis is rows, and for their devices."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_pd._borrowed import varying_axes


def widen(x: Any) -> jax.Array:
    """At least float32: a bfloat16 sum of ones stops growing at 256."""
    x = jnp.asarray(x)
    return x if is_wide(x.dtype) else x.astype(jnp.float32)


def is_wide(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact) and jnp.dtype(dtype).itemsize >= 4


def over_rows(per_row: Any, like: Any) -> jax.Array:
    """Appends axes to `per_row`, so that it broadcasts over the rows of `like`."""
    return jnp.expand_dims(per_row, range(jnp.ndim(per_row), jnp.ndim(like)))


def where_rows(mask: Any, x: Any, otherwise: Any = None) -> jax.Array:
    """The rows of `x` under `mask`. The others are zero, even if they held NaN."""
    zero = jnp.zeros((), jnp.result_type(x))
    return jnp.where(over_rows(mask, x), x, zero if otherwise is None else otherwise)


def any_in_row(x: Any) -> jax.Array:
    return jnp.any(x != 0, axis=tuple(range(1, jnp.ndim(x))))


def in_range(ids: jax.Array, num_rows: int) -> jax.Array:
    return (ids >= 0) & (ids < num_rows)


def explicit_sharding(x: Any) -> NamedSharding | None:
    """The sharding in the type of `x`, if it is split over explicit mesh axes."""
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


def replicated(x: jax.Array) -> jax.Array:
    """Gathers a batch-sized array over explicit mesh axes."""
    sharding = explicit_sharding(x)
    if sharding is None:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))


def on_mesh_of(other: Any, x: jax.Array) -> jax.Array:
    """Moves `x` between the explicit and the automatic view of a mesh.

    On the way to the explicit one it is replicated, so it had better be small.
    """
    mesh = jax.typeof(other).sharding.mesh
    if mesh.empty or mesh.axis_types == jax.typeof(x).sharding.mesh.axis_types:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def axes_of(tree: Any) -> frozenset[Hashable]:
    """The `shard_map` axes over which any array in `tree` differs."""
    return varying_axes(*map(jax.typeof, jax.tree.leaves(tree)))


def is_tracked(axis: Hashable) -> bool:
    """Whether types tell what differs along `axis`. Under `pmap` they do not."""
    return bool(axes_of(lax.axis_index(axis)))


def vary(x: Any, axes: frozenset[Hashable]) -> Any:
    """Marks `x` as each device's own, so that JAX does not sum its gradient."""
    missing = axes - varying_axes(jax.typeof(x))
    return lax.pcast(x, tuple(missing), to="varying") if missing else x
