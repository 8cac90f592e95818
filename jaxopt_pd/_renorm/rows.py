"""Max-norm rows as an optax transformation."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _trees
from jaxopt_pd._optim.block import Infos, leaves_of
from jaxopt_pd._optim.row_step import RowStep
from jaxopt_pd._renorm.function import check_settings, renorm
from jaxopt_pd._rows import stages
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.parts import Move


def renorm_rows(
    max_norm: ArrayLike, *, p: float = 2.0, mask: object = None
) -> optax.GradientTransformationExtraArgs:
    """Keeps each touched row within a norm. It goes last in a chain, and needs params.

    A row is touched if a `SparseRows` update lists it, or if a dense update is not zero
    in it. Other rows are left as they are, even above the limit.

    Args:
        max_norm: The largest norm that a row may have after `optax.apply_updates`.
        p: The order of the norm. Under `optax.inject_hyperparams`, put it in
            `static_args`.
        mask: A tree of booleans, or a function of the params that gives one, to choose
            the leaves. By default, those with two or more axes.

    Returns:
        A transformation without state.

    Examples:
        >>> tx = optax.chain(jpd.sparse_sgd(1.0), jpd.renorm_rows(5.0))
        >>> table = jnp.zeros((2, 2))
        >>> grads = jpd.SparseRows([1], jnp.array([[-6.0, -8.0]]), 2)
        >>> updates, _ = tx.update(grads, tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [[0.0, 0.0], [3.0, 4.0]]
    """
    check_settings(p, max_norm)

    def project(
        step: jax.Array, w: jax.Array | None, *_: object
    ) -> tuple[Move, list[jax.Array]]:
        assert w is not None
        w = _arrays.widen(w)
        limited = renorm(jnp.atleast_1d(w + step), p, 0, max_norm)
        return Move(w, limited.reshape(w.shape)), []

    step_leaf = RowStep(project)

    def by_rank(params: optax.Params) -> optax.Params:
        return jax.tree.map(lambda w: jnp.ndim(w) >= 2, params)

    def on_chosen(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Infos | None,
    ) -> tuple[optax.Updates, optax.OptState]:
        for leaf in jax.tree.leaves(updates, is_guarded):
            stages.check_after_a_rule(leaf, "renorm_rows")
        leaves, tree = leaves_of(updates, params, blocks=extra_args["blocks"])
        steps = (stages.marked(step_leaf(leaf, 0)[0], "renorm_rows") for leaf in leaves)
        return tree.unflatten(steps), state

    inner = optax.GradientTransformationExtraArgs(optax.init_empty_state, on_chosen)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        blocks: Infos | None = None,
        **unused: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        _checks.params(params, "renorm_rows")
        flags = _trees.choice("mask", by_rank if mask is None else mask, params)
        chosen = jax.tree.structure(params).unflatten(flags)
        tx = optax.masked(inner, lambda _: chosen)
        updates, _ = tx.update(updates, optax.MaskedState(state), params, blocks=blocks)
        return updates, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
