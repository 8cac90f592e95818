"""Max-norm rows as an optax transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks
from jaxopt_pd._optim.transform import on_rows
from jaxopt_pd._renorm.function import check_settings, renorm


def renorm_rows(
    max_norm: ArrayLike, *, p: float = 2.0, mask: Any = None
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

    def project(step: Any, w: Any) -> jax.Array:
        w = w.astype(step.dtype)
        target = w + step
        limited = renorm(jnp.atleast_1d(target), p, 0, max_norm).reshape(w.shape)
        return jnp.where(limited == target, step, limited - w)

    on_touched = on_rows(optax.stateless_with_tree_map(project), row_local=True)

    def by_rank(params: Any) -> Any:
        return jax.tree.map(lambda w: jnp.ndim(w) >= 2, params)

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        _checks.params(params, "renorm_rows")
        extra_args.pop("grad_divisor", None)
        flags = _checks.choice("mask", by_rank if mask is None else mask, params)
        chosen = jax.tree.structure(params).unflatten(flags)
        tx = optax.masked(on_touched, lambda _: chosen)
        updates, _ = tx.update(updates, optax.MaskedState(state), params, **extra_args)
        return updates, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
