"""Plain gradient descent."""

from typing import NamedTuple

import jax
import optax

from jaxopt_pd._rules.bounds import Bounds
from jaxopt_pd._rules.rule import Outcome, Scale, row_rule


class SgdState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]


def sparse_sgd(
    learning_rate: optax.ScalarOrSchedule = 0.05, *, bounds: Bounds | None = None
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent on the touched rows: Paddle's `SparseNaiveSGDRule`.

        w -= lr * g

    Args:
        learning_rate: A number or a schedule of the global step.
        bounds: `(low, high)`. With the rule last in its chain, a touched float32 weight
            ends within them, and a NaN step lands on `low`. `update` then needs params.

    Returns:
        A transformation that takes dense or `SparseRows` gradients.

    Examples:
        >>> tx = jpd.sparse_sgd(1.0, bounds=(-2.0, 2.0))
        >>> table = jnp.zeros(3)
        >>> grads = jpd.SparseRows([0, 2], jnp.array([1.0, -5.0]), 3)
        >>> updates, state = tx.update(grads, tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [-1.0, 0.0, 2.0]
    """

    def step(g: jax.Array, _: object, lr: jax.Array) -> Outcome:
        return (Scale(-lr),)

    return row_rule(
        "sparse_sgd", step, SgdState, {}, learning_rate, bounds=bounds, only_scales=True
    )
