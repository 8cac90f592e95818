"""The Adam rules."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks
from jaxopt_pd._rules.bounds import Bounds
from jaxopt_pd._rules.rule import (
    Decay,
    Stepped,
    build_rule,
    per_element,
    per_row,
    row_mean,
)


class AdamState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: optax.Params
    nu: optax.Params
    row_count: optax.Params


def check_betas(b1: ArrayLike, b2: ArrayLike) -> None:
    _checks.full_precision(b1=b1, b2=b2)
    _checks.number("b1", b1, at_least=0, below=1)
    _checks.number("b2", b2, at_least=0, below=1)


def _adam(
    name: str,
    learning_rate: optax.ScalarOrSchedule,
    settings: tuple[ArrayLike, ArrayLike, ArrayLike],
    weight_decay: Decay,
    bounds: Bounds | None,
    *,
    shared: bool,
) -> optax.GradientTransformationExtraArgs:
    b1, b2, eps = settings
    check_betas(b1, b2)
    _checks.number("eps", eps, above=0)

    def step(
        g: jax.Array,
        _: object,
        lr: jax.Array,
        mu: jax.Array,
        nu: jax.Array,
        count: jax.Array,
    ) -> Stepped:
        b1, b2, eps = (jnp.asarray(x, g.dtype) for x in settings)
        count = jnp.asarray(optax.safe_increment(count))
        # 1 - b**t, without losing its digits where b is near 1.
        fix1, fix2 = (-jnp.expm1(count.astype(g.dtype) * jnp.log(b)) for b in (b1, b2))
        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g * g
        change = -lr * jnp.sqrt(fix2) / fix1 * mu / (jnp.sqrt(nu) + eps)
        return change, *(map(row_mean, (mu, nu)) if shared else (mu, nu)), count

    moment = per_row if shared else per_element
    zeros = {"mu": moment, "nu": moment, "row_count": lambda w: per_row(w).astype("i4")}
    return build_rule(
        name,
        step,
        AdamState,
        zeros,
        learning_rate,
        weight_decay=weight_decay,
        bounds=bounds,
    )


def sparse_adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: Decay = None,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam in which each row keeps its own time: Paddle's `SparseAdamSGDRule`.

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        w -= lr * sqrt(1 - b2**t) / (1 - b1**t) * mu / (sqrt(nu) + eps)

    `t` counts the steps that touched the row, so a row first seen late takes a proper
    first step. `eps` is added before the bias correction, unlike in `optax.adam`.

    Args:
        learning_rate: A number or a schedule of the global step.
        b1: Decay of the first moment.
        b2: Decay of the second moment.
        eps: Added outside the root. Positive, since a listed row may have no gradient.
        weight_decay: As for `sparse_sgd`.
        bounds: As for `sparse_sgd`.

    Returns:
        A transformation that takes dense or `SparseRows` gradients.

    Examples:
        >>> tx, table = jpd.sparse_adam(), jnp.zeros((3, 2))
        >>> grads = jpd.SparseRows([1], jnp.ones((1, 2)), 3)
        >>> tx.update(grads, tx.init(table), table)[1].row_count.tolist()
        [0, 1, 0]
    """
    return _adam(
        "sparse_adam", learning_rate, (b1, b2, eps), weight_decay, bounds, shared=False
    )


def rowwise_adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: Decay = None,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with two moments per row: Paddle's `SparseSharedAdamSGDRule`.

    The step is that of `sparse_adam`, with the same arguments. Afterwards only the mean
    of `mu` and of `nu` over each row is kept. That destroys the direction of the
    momentum, so use this only to port from Paddle. To save memory, write a `row_rule`
    that shares only the second moment.
    """
    return _adam(
        "rowwise_adam", learning_rate, (b1, b2, eps), weight_decay, bounds, shared=True
    )
