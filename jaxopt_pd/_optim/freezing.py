"""Keeping some rows of a table as they are."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jaxopt_pd import _arrays, _kernels, _trees
from jaxopt_pd._optim import layout
from jaxopt_pd._rows import sparse_rows, stages
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows

Mask = jax.Array | np.ndarray


class _NoFields(NamedTuple):
    pass


class FreezeRowsState(_NoFields):
    """Empty. By its name `sparse` knows to refuse it.

    As `init` returns it, it also holds the masks, for `shrink`.
    """

    masks: _trees.Prefixes | None = None

    def __getstate__(self) -> None:
        return None


def freeze_rows(masks: object) -> optax.GradientTransformationExtraArgs:
    """Takes frozen rows out of the gradient. It goes first in a chain.

    A frozen row counts as not listed, so no rule of ours, and nothing inside `sparse`,
    moves it or its state. In a dense gradient it becomes zeros, which `adamw` or a
    stock optimizer outside `sparse` may still decay. When you thaw rows under `adamw`,
    pass them to `reset_rows` with their weights, or they catch up on the decay of that
    time. In a show/click table it is still counted, but it earns no vector, and
    `shrink` never evicts it.

    Args:
        masks: A tree like params, or a prefix of it, with None for a leaf that trains,
            or one boolean for each row, True where it is frozen.

    Returns:
        A transformation whose state is empty.

    Notes:
        The masks name rows and not ids, so use them only with a vocabulary that neither
        evicts nor grows.

    Examples:
        >>> tx = optax.chain(jpd.freeze_rows([True, False]), jpd.sparse_sgd(1.0))
        >>> table, grads = jnp.zeros(2), jpd.SparseRows([0, 1], [1.0, 1.0], 2)
        >>> updates, _ = tx.update(grads, tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [0.0, -1.0]
    """
    checked = jax.tree.map_with_path(_checked, masks, is_leaf=_is_list_of_flags)
    given = _trees.Prefixes(checked, lambda _: False)

    def init(params: optax.Params) -> FreezeRowsState:
        state = FreezeRowsState()
        state.masks = given
        return state

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        impressions: object = None,
        **_: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        def is_leaf(node: object) -> bool:
            return is_guarded(node) or isinstance(node, optax.MaskedNode)

        named, tree = jax.tree.flatten_with_path(updates, is_leaf=is_leaf)
        given.check_names("masks", tree.unflatten([0] * len(named)))
        shown = _shown_ids(updates, impressions)
        return tree.unflatten(
            _without(path, leaf, given.at(path), shown.get(path))
            for path, leaf in named
        ), state

    return optax.GradientTransformationExtraArgs(init, update)


def frozen_rows(first_state: optax.OptState, path: KeyPath) -> list[Mask]:
    """The masks for one leaf of the params, from what `tx.init` has just returned."""
    found = []
    for part in layout.named_tuples(first_state):
        if isinstance(part, FreezeRowsState):
            if part.masks is None:
                raise ValueError(
                    "tx.init must return the state of freeze_rows as that makes it, got"
                    " a copy, as from jax.jit. Pass the chain itself as tx."
                )
            found.append(part.masks.at(path))
    return [mask for mask in found if mask is not None]


def _shown_ids(updates: optax.Updates, impressions: object) -> dict[KeyPath, jax.Array]:
    """By the path of each show/click table's vectors, the ids of its `Impressions`."""

    def is_table(node: object) -> bool:
        return getattr(node, "_fields", None) == ("weight", "embedding")

    seen = _trees.Prefixes(impressions, lambda node: hasattr(node, "clicks"))
    nodes = jax.tree.leaves_with_path(updates, lambda x: is_table(x) or is_guarded(x))
    return {
        (*path, GetAttrKey("embedding")): _arrays.replicated(seen.at(path).ids).ravel()
        for path, node in nodes
        if is_table(node) and hasattr(seen.at(path), "clicks")
    }


def _is_list_of_flags(node: object) -> bool:
    return isinstance(node, list) and bool(node) and all(map(np.isscalar, node))


def _checked(path: KeyPath, mask: object) -> Mask:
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
    mask: Mask | None,
    shown: jax.Array | None,
) -> object:
    if mask is None or isinstance(gradient, optax.MaskedNode):
        return gradient
    if is_guarded(gradient) and not isinstance(gradient, SparseRows):
        raise TypeError(
            f"grads{keystr(path)} must be an array or a SparseRows, got"
            f" {type(gradient)}. Noise moves frozen rows, so in a private run chain"
            " freeze_rows after privatize."
        )
    if (shape := layout.shape_of(gradient).shape)[:1] != mask.shape:
        raise ValueError(
            f"masks must have one boolean for each row of grads{keystr(path)}, of"
            f" shape {shape}, got {len(mask)}. Make the mask as long as the table."
        )
    if not isinstance(gradient, SparseRows):
        if shown is None:
            return stages.marked(_arrays.where_rows(~mask, gradient), stages.FROZEN)
        # Zeros would not tell the table which rows may earn no vector.
        every = jnp.where(
            _arrays.any_in_row(gradient), _arrays.positions(len(mask)), -1
        )
        gradient = SparseRows(every, gradient, len(mask))

    before, changes = sparse_rows.shortcuts_of(gradient), dict[str, Any]()
    if shown is not None:
        frozen = jnp.where(_kernels.gather(mask, shown), shown, -1)
        if before.frozen_ids is not None:
            frozen = jnp.maximum(frozen, _arrays.resize(before.frozen_ids, len(shown)))
        changes["frozen_ids"] = frozen
        changes["length"] = max(len(shown), len(gradient.values))
    return sparse_rows.without(
        gradient, functools.partial(_kernels.gather, mask), **changes
    )
