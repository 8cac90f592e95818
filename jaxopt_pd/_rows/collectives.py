"""Gradients across the devices of `pmap` and `shard_map`."""

from collections.abc import Hashable
from typing import Any, Protocol, runtime_checkable

import jax
from jax import lax

from jaxopt_pd._rows.guard import Opaque
from jaxopt_pd._rows.sparse_rows import SparseRows, ids_to_write


@runtime_checkable
class Joinable(Protocol):
    """A record of the batch, which is joined across devices and not averaged."""

    def _join_devices(self, axis_name: Hashable) -> Any: ...


def all_gather(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Every device's `x`, end to end, typed as the same on all of them."""
    return lax.all_gather(x, axis_name, tiled=True, to="invarying")


def psum(x: Any, axis_name: Hashable) -> Any:
    """Sums an array or `SparseRows` over devices. Of the latter only rows travel."""
    if not isinstance(x, SparseRows):
        return lax.psum(x, axis_name)
    ids, values = (all_gather(part, axis_name) for part in (ids_to_write(x), x.values))
    return SparseRows(ids, values, x.num_rows)


def pmean(tree: Any, axis_name: Hashable) -> Any:
    """`jax.lax.pmean` for trees that hold `SparseRows` or `Impressions`.

    `SparseRows` are joined and then divided by the number of devices, so only rows
    travel. `Impressions` are joined. The result is the same on every device, and
    `shard_map` knows it to be.

    Args:
        tree: Gradients, impressions, a loss, or any pytree of them.
        axis_name: The axis of `pmap` or `shard_map`, or a tuple of axes.

    Returns:
        A tree of the same structure.
    """

    def mean(x: Any) -> Any:
        if isinstance(x, Joinable):
            return x._join_devices(axis_name)
        if isinstance(x, SparseRows):
            return psum(x, axis_name) / lax.axis_size(axis_name)
        if isinstance(x, Opaque):
            raise TypeError(
                f"tree holds {type(x).__name__}, which must not be averaged. Give the"
                " private optimizer axis_name= and leave out pmean."
            )
        return lax.pmean(x, axis_name)

    return jax.tree.map(mean, tree, is_leaf=lambda x: isinstance(x, Opaque | Joinable))
