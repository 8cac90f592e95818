"""Gradients across the devices of `pmap` and `shard_map`."""

import functools
from collections.abc import Hashable
from typing import Protocol, Self, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxopt_pd import _checks, _xla
from jaxopt_pd._rows import sparse_rows
from jaxopt_pd._rows.guard import Guarded, Refusing
from jaxopt_pd._rows.parts import Bags, Ragged
from jaxopt_pd._rows.sparse_rows import SparseRows

Tree = TypeVar("Tree")


@runtime_checkable
class Joinable(Protocol):
    """Facts about the batch, which are joined across devices and not averaged."""

    def _join_devices(self, axis_name: Hashable) -> Self: ...


def all_gather(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Every device's `x`, end to end, typed as the same on all of them."""
    return lax.all_gather(x, axis_name, tiled=True, to="invarying")


def _piece(index: int, count: int, x: jax.Array) -> jax.Array:
    length = len(x) // count
    return x[index * length : (index + 1) * length]


def psum(x: jax.Array | SparseRows, axis_name: Hashable) -> jax.Array | SparseRows:
    """Sums over devices. Of a `SparseRows` only rows travel, and one for each bag."""
    if not isinstance(x, SparseRows):
        return lax.psum(x, axis_name)
    shortcuts, gathered = sparse_rows.shortcuts_of(x), []
    for part in shortcuts.parts:
        if isinstance(part, Ragged) and len(shortcuts.parts) == 1:
            start = lax.axis_index(axis_name) * len(part.vectors)
            part = part._replace(sources=start + part.sources)
        elif not isinstance(part, Bags):
            part = part.entries()
        part = part._replace(ids=_xla.depend_on(shortcuts.token, part.ids))
        gathered.append(jax.tree.map(lambda x: all_gather(x, axis_name), part))
    if len(gathered) > 1:  # The entries of one device stay together.
        count = lax.axis_size(axis_name)
        gathered = [
            jax.tree.map(functools.partial(_piece, device, count), part)
            for device in range(count)
            for part in gathered
        ]
    is_written = shortcuts.is_written
    return sparse_rows.with_parts(
        x,
        gathered,
        length=len(x.values) * lax.axis_size(axis_name),
        token=False,
        is_written=is_written
        if is_written is None
        else _largest(is_written, axis_name),
        seed=_largest(shortcuts.seed, axis_name),
        frozen_ids=None,
    )


def _largest(x: ArrayLike, axis_name: Hashable) -> ArrayLike:
    """Of a scalar over devices. A constant is the same on all of them."""
    if not _checks.is_traced(x):
        return x
    return all_gather(jnp.expand_dims(x, 0), axis_name).max()


def pmean(tree: Tree, axis_name: Hashable) -> Tree:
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

    def mean(x: object) -> object:
        if isinstance(x, Joinable):
            return x._join_devices(axis_name)
        if isinstance(x, SparseRows):
            return psum(x, axis_name) / lax.axis_size(axis_name)
        if isinstance(x, Guarded):
            raise TypeError(
                f"tree holds {type(x).__name__}, which must not be averaged before it"
                " is clipped. Give the private optimizer axis_name= and leave out"
                " pmean."
            )
        return lax.pmean(x, axis_name)

    leaves, structure = jax.tree.flatten(
        tree, is_leaf=lambda x: isinstance(x, Refusing | Joinable)
    )
    keys = list(map(sparse_rows.key_of_ids, leaves))  # Equal ids are still equal.
    return structure.unflatten(sparse_rows.with_repeats(list(map(mean, leaves)), keys))
