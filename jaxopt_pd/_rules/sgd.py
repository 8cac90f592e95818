"""Plain gradient descent."""

from typing import NamedTuple

import jax
import optax

from jaxopt_pd._rules.bounds import Bounds
from jaxopt_pd._rules.rule import Decay, Stepped, build_rule


class SgdState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]


def sparse_sgd(
    learning_rate: optax.ScalarOrSchedule = 0.05,
    *,
    weight_decay: Decay = None,
    bounds: Bounds | None = None,
    use_divisor: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent on the touched rows: Paddle's `SparseNaiveSGDRule`.

        w -= lr * g

    Args:
        learning_rate: A number or a schedule of the global step.
        weight_decay: Likewise, or None. A touched row also moves by
            `-lr * weight_decay * w`, as in `optax.adamw`, before the bounds. `update`
            then needs params.
        bounds: `(low, high)`. A touched weight ends within them, and a row whose
            gradient is not finite keeps its weights and its state. `update` then needs
            params. Without bounds a NaN spreads, as in optax.
        use_divisor: Whether to divide the gradient by `grad_divisor`, as
            `rowwise_adagrad` does. With a 1 for each id that was read, that is
            PyTorch's `scale_grad_by_freq`.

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

    def step(g: jax.Array, _: object, lr: jax.Array) -> Stepped:
        return (-lr * g,)

    return build_rule(
        "sparse_sgd",
        step,
        SgdState,
        {},
        learning_rate,
        weight_decay=weight_decay,
        bounds=bounds,
        divides=use_divisor,
    )
