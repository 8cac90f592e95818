"""Keeping some rows of a table as they are."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._optim import layout, matching
from jaxopt_pd._rows import sparse_rows
from jaxopt_pd._rows.entries import Part
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.index import Index
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.sparse_rows import SparseRows


class FreezeRowsState(NamedTuple):
    """Empty. By its name `sparse` knows to refuse it."""


def freeze_rows(masks: object) -> optax.GradientTransformationExtraArgs:
    """Takes frozen rows out of the gradient. It goes first in a chain.

    A frozen row counts as not listed, so no rule of ours, and nothing inside `sparse`,
    moves it or its state. In a dense gradient it becomes zeros, which a stock optimizer
    outside `sparse` may still decay. A show/click table goes by its `Impressions`: give
    a frozen row the id -1 there, or it may earn a vector. `shrink` may still evict it.

    Args:
        masks: A tree like params, or a prefix of it, with None for a leaf that trains,
            or one boolean for each row, True where it is frozen.

    Returns:
        A transformation whose state is empty.

    Examples:
        >>> tx = optax.chain(jpd.freeze_rows([True, False]), jpd.sparse_sgd(1.0))
        >>> table, grads = jnp.zeros(2), jpd.SparseRows([0, 1], [1.0, 1.0], 2)
        >>> updates, _ = tx.update(grads, tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [0.0, -1.0]
    """
    given = jax.tree.leaves_with_path(masks, is_leaf=_is_list_of_flags)
    by_name = {matching.name_of(path): _checked(path, mask) for path, mask in given}

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **_: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        def is_leaf(node: object) -> bool:
            return is_guarded(node) or isinstance(node, optax.MaskedNode)

        named, tree = jax.tree.flatten_with_path(updates, is_leaf=is_leaf)
        paths, leaves = [path for path, _ in named], [leaf for _, leaf in named]
        indexes: dict[Hashable, Index] = collections.defaultdict(Index)
        for prefix, mask in by_name.items():
            chosen = [i for i, at in enumerate(paths) if matching.is_under(prefix, at)]
            if not chosen:
                known = [".".join(matching.name_of(path)) for path in paths]
                raise ValueError(
                    "masks must be a tree like params, got a mask for"
                    f" {'.'.join(prefix)}, which is not among {known}."
                )
            for i in chosen:
                leaves[i] = _without(paths[i], leaves[i], mask, indexes)
        return tree.unflatten(leaves), state

    return optax.GradientTransformationExtraArgs(
        lambda params: FreezeRowsState(), update
    )


def _is_list_of_flags(node: object) -> bool:
    return isinstance(node, list) and bool(node) and all(map(np.isscalar, node))


def _checked(path: KeyPath, mask: object) -> jax.Array | np.ndarray:
    array = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if array.dtype != bool or array.ndim != 1:
        raise TypeError(
            f"masks{keystr(path)} must be None or one boolean for each row, got"
            f" {array.dtype} of shape {array.shape}. Make it from ids with"
            " np.isin(np.arange(num_rows), ids). optax.freeze takes whole leaves."
        )
    return array


def _without(
    path: KeyPath,
    gradient: jax.Array | SparseRows | optax.MaskedNode,
    mask: jax.Array | np.ndarray,
    indexes: dict[Hashable, Index],
) -> object:
    if isinstance(gradient, optax.MaskedNode):
        return gradient
    if is_guarded(gradient) and not isinstance(gradient, SparseRows):
        raise TypeError(
            f"grads{keystr(path)} is {type(gradient)}. Noise moves frozen rows, so in a"
            " private run chain freeze_rows after privatize."
        )
    if (shape := layout.shape_of(gradient).shape)[:1] != mask.shape:
        raise ValueError(
            f"masks must have one boolean for each row of grads{keystr(path)}, of shape"
            f" {shape}, got {len(mask)}."
        )
    if not isinstance(gradient, SparseRows):
        return _arrays.where_rows(~mask, gradient)

    def unlisted(part: Part) -> Part:
        ids = jnp.where(_kernels.take(mask, part.ids), -1, part.ids)
        if isinstance(part, Merged):
            return dataclasses.replace(part, ids=ids)
        return part._replace(ids=ids)

    # Leaves that had the same ids, and have the same mask, still have.
    index = indexes[sparse_rows.index_of(gradient), id(mask)]
    parts = list(map(unlisted, sparse_rows.parts_of(gradient)))
    return sparse_rows.with_parts(gradient, parts, index)
