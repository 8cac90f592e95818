"""The AdaGrad rules."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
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


class AdagradState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    g2sum: optax.Params


def paddle_adagrad(
    name: str,
    learning_rate: optax.ScalarOrSchedule,
    initial_g2sum: ArrayLike,
    reduce: Callable[[jax.Array], jax.Array] | None,
    *,
    weight_decay: Decay = None,
    bounds: Bounds | None,
    keep_nan: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Paddle's AdaGrad. `reduce` turns a row's squares into one number."""
    _checks.number("initial_g2sum", initial_g2sum, above=0)

    def step(g: jax.Array, _: object, lr: jax.Array, g2sum: jax.Array) -> Stepped:
        initial = jnp.asarray(initial_g2sum, g.dtype)
        factor = -lr * jnp.sqrt(initial) * lax.rsqrt(initial + g2sum)
        return factor * g, g2sum + (reduce(g * g) if reduce else g * g)

    zeros = {"g2sum": per_row if reduce else per_element}
    return build_rule(
        name,
        step,
        AdagradState,
        zeros,
        learning_rate,
        weight_decay=weight_decay,
        bounds=bounds,
        divides=True,
        keep_nan=keep_nan,
    )


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule = 0.05,
    *,
    initial_g2sum: ArrayLike = 3.0,
    weight_decay: Decay = None,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaGrad with one accumulator per row: Paddle's `SparseAdaGradSGDRule`.

        w -= lr * g * sqrt(initial_g2sum / (initial_g2sum + g2sum))
        g2sum += mean(g**2)

    The step uses the accumulator from before it, so the first is exactly `lr * g`. This
    is not `optax.adagrad`. `update(..., grad_divisor=)` first divides the gradient by a
    scalar, by one number per table row, or by a `SparseRows` of them (1 for a row that
    it does not list); a tree of those serves a tree of tables.

    Args:
        learning_rate: A number or a schedule of the global step.
        initial_g2sum: The sum of squares at which the rate has fallen by `sqrt(2)`.
        weight_decay: As for `sparse_sgd`.
        bounds: As for `sparse_sgd`.

    Returns:
        A transformation that takes dense or `SparseRows` gradients.

    Examples:
        >>> tx = jpd.rowwise_adagrad(0.5)
        >>> state = tx.init(jnp.zeros((1000, 16)))
        >>> state.g2sum.shape
        (1000,)
    """
    return paddle_adagrad(
        "rowwise_adagrad",
        learning_rate,
        initial_g2sum,
        row_mean,
        weight_decay=weight_decay,
        bounds=bounds,
    )


def elementwise_adagrad(
    learning_rate: optax.ScalarOrSchedule = 0.05,
    *,
    initial_g2sum: ArrayLike = 3.0,
    weight_decay: Decay = None,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaGrad with one accumulator per element: Paddle's `StdAdaGradSGDRule`.

        w -= lr * g * sqrt(initial_g2sum / (initial_g2sum + g2sum))
        g2sum += g**2

    The arguments, and `grad_divisor`, are those of `rowwise_adagrad`.
    """
    return paddle_adagrad(
        "elementwise_adagrad",
        learning_rate,
        initial_g2sum,
        None,
        weight_decay=weight_decay,
        bounds=bounds,
    )


def rowwise_adagrad_v2(
    learning_rate: optax.ScalarOrSchedule = 0.05,
    *,
    eps: ArrayLike = 1e-8,
    weight_decay: Decay = None,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Paddle's `SparseAdaGradV2SGDRule`, which is also FBGEMM's row-wise AdaGrad.

        g2sum += mean(g**2)
        w -= lr * g / (sqrt(g2sum) + eps)

    It takes `grad_divisor` as `rowwise_adagrad` does.

    Args:
        learning_rate: A number or a schedule of the global step.
        eps: Added outside the root. Positive, since a listed row may have no gradient.
        weight_decay: As for `sparse_sgd`.
        bounds: As for `sparse_sgd`.

    Returns:
        A transformation that takes dense or `SparseRows` gradients.
    """
    _checks.number("eps", eps, above=0)

    def step(g: jax.Array, _: object, lr: jax.Array, g2sum: jax.Array) -> Stepped:
        g2sum = g2sum + row_mean(g * g)
        return -lr / (jnp.sqrt(g2sum) + jnp.asarray(eps, g.dtype)) * g, g2sum

    return build_rule(
        "rowwise_adagrad_v2",
        step,
        AdagradState,
        {"g2sum": per_row},
        learning_rate,
        weight_decay=weight_decay,
        bounds=bounds,
        divides=True,
    )
