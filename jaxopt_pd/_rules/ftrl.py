"""Follow the regularized leader."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks
from jaxopt_pd._rules.rule import SetTo, Stepped, build_rule, per_element

# Paddle adds this to both penalties, which keeps the denominator above zero.
_FLOOR = 1e-10


class FtrlState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    squared: optax.Params  # with a minus sign for a weight that was given
    linear: optax.Params


def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    *,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    lr_power: ArrayLike = -0.5,
    beta: ArrayLike = 0.0,
    initial_accumulator: ArrayLike = 0.0,
    warm_start: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """FTRL-Proximal, which drives weights to exactly zero: Paddle's `ftrl`.

    With `k = -lr_power`:

        new = squared + g**2
        linear += g - (new**k - squared**k) * w / lr
        w = (sign(linear) * l1 - linear) / ((new**k + beta) / lr + 2 * l2)

    and `w = 0` where `|linear| <= l1`. A step at rate 0 changes nothing. `update` needs
    params.

    Args:
        learning_rate: A number or a schedule of the global step. It scales the weights
            that started from zero, not only their change.
        l1: The penalty `l1 * |w|`.
        l2: The penalty `l2 * w**2`.
        lr_power: At most 0. At -0.5 the rate falls as AdaGrad's does.
        beta: Damps the first steps, as in Keras.
        initial_accumulator: The first value of `squared`.
        warm_start: Whether to start from the given weights. Before each step of such a
            weight, `linear` is set so that the last formula gives it. With False, as in
            Paddle, its first step wipes it. From zeros the two agree.

    Returns:
        A transformation that takes dense or `SparseRows` gradients.

    Examples:
        >>> tx, table = jpd.ftrl(1.0, l1=1.0), jnp.zeros(2)
        >>> updates, _ = tx.update(jnp.array([0.5, -2.0]), tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [0.0, 0.5]
    """
    _checks.number("l1", l1, at_least=0)
    _checks.number("l2", l2, at_least=0)
    _checks.number("lr_power", lr_power, at_most=0)
    _checks.number("beta", beta, at_least=0)
    _checks.number("initial_accumulator", initial_accumulator, at_least=0)
    is_root = not _checks.is_traced(lr_power) and bool(lr_power == -0.5)

    def power(x: jax.Array) -> jax.Array:
        return jnp.sqrt(x) if is_root else x ** -jnp.asarray(lr_power, x.dtype)

    def step(
        g: jax.Array, w: jax.Array, lr: jax.Array, squared: jax.Array, linear: jax.Array
    ) -> Stepped:
        a, b, damping = (jnp.asarray(x, g.dtype) for x in (l1, l2, beta))
        paused = lr == 0
        g, lr = jnp.where(paused, 0, g), jnp.where(paused, 1, lr)
        # From zeros, the formulas give no weight but 0 while `linear` is 0.
        was_given = warm_start & (jnp.signbit(squared) | (linear == 0) & (w != 0))
        squared = abs(squared)
        new = squared + g * g
        threshold, denominator = (
            a + _FLOOR,
            (power(new) + damping) / lr + 2 * (b + _FLOOR),
        )
        is_given = was_given & (w != 0)
        pull = w * denominator - g
        linear = jnp.where(
            is_given,
            -pull - jnp.copysign(threshold, w),
            linear + g - (power(new) - power(squared)) / lr * w,
        )
        excess = jnp.clip(linear, -threshold, threshold) - linear
        # Beside the threshold, `linear` would lose the digits of a weak pull.
        stays = is_given & ((pull < 0) == (w < 0))
        target = jnp.where(stays, w, 0) + jnp.where(stays, -g, excess) / denominator
        return (
            SetTo(jnp.where(paused, w, target)),
            jnp.where(was_given, -new, new),
            linear,
        )

    def first_squared(w: jax.Array) -> jax.Array:
        return jnp.full(w.shape, initial_accumulator, w.dtype)

    initial = {"squared": first_squared, "linear": per_element}
    return build_rule(
        "ftrl", step, FtrlState, initial, learning_rate, reads_weights=True
    )
