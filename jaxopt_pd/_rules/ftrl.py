"""Follow the regularized leader."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks
from jaxopt_pd._rules.rule import Outcome, SetTo, build_rule, per_element

# Paddle adds this to both penalties, which keeps the denominator above zero.
_FLOOR = 1e-10


class FtrlState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    squared: optax.Params
    linear: optax.Params


def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    *,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    lr_power: ArrayLike = -0.5,
    beta: ArrayLike = 0.0,
    initial_accumulator: ArrayLike = 0.0,
    warm_start: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """FTRL-Proximal, which drives weights to exactly zero: Paddle's `ftrl`.

    With `k = -lr_power`:

        new = squared + g**2
        linear += g - (new**k - squared**k) * w / lr
        w = (sign(linear) * l1 - linear) / ((new**k + beta) / lr + 2 * l2)

    and `w = 0` where `|linear| <= l1`. A touched row is rebuilt from the accumulators,
    so initial weights are lost unless `warm_start` is set. A step at rate 0 changes
    nothing. `update` needs params.

    Args:
        learning_rate: A number or a schedule of the global step. It scales the weights
            themselves, not only their change.
        l1: The penalty `l1 * |w|`.
        l2: The penalty `l2 * w**2`.
        lr_power: At most 0. At -0.5 the rate falls as AdaGrad's does.
        beta: Damps the first steps, as in Keras.
        initial_accumulator: The first value of `squared`.
        warm_start: Sets `linear` so that the initial weights survive. It needs a
            positive `initial_accumulator` or `beta`, and a first rate above 0.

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
    schedule = _checks.rate(learning_rate)
    if warm_start:
        _check_warm_start(schedule, initial_accumulator, beta)
    is_root = not _checks.is_traced(lr_power) and bool(lr_power == -0.5)

    def power(x: jax.Array) -> jax.Array:
        return jnp.sqrt(x) if is_root else x ** -jnp.asarray(lr_power, x.dtype)

    def penalties(squared: jax.Array, lr: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The threshold on `linear`, and the denominator."""
        a, b, damping = (jnp.asarray(x, squared.dtype) for x in (l1, l2, beta))
        return a + _FLOOR, (power(squared) + damping) / lr + 2 * (b + _FLOOR)

    def step(
        g: jax.Array, w: jax.Array, lr: jax.Array, squared: jax.Array, linear: jax.Array
    ) -> Outcome:
        paused = lr == 0
        g, lr = jnp.where(paused, 0, g), jnp.where(paused, 1, lr)
        new = squared + g * g
        linear = linear + g - (power(new) - power(squared)) / lr * w
        threshold, denominator = penalties(new, lr)
        target = (jnp.clip(linear, -threshold, threshold) - linear) / denominator
        return SetTo(jnp.where(paused, w, target)), new, linear

    def first_squared(w: jax.Array) -> jax.Array:
        return jnp.full(w.shape, initial_accumulator, w.dtype)

    def first_linear(w: jax.Array) -> jax.Array:
        lr = jnp.asarray(schedule(0), w.dtype)
        threshold, denominator = penalties(first_squared(w), lr)
        return -w * denominator - jnp.sign(w) * threshold

    initial = {
        "squared": first_squared,
        "linear": first_linear if warm_start else per_element,
    }
    return build_rule("ftrl", step, FtrlState, initial, schedule, reads_weights=True)


def _check_warm_start(
    schedule: optax.Schedule, accumulator: ArrayLike, beta: ArrayLike
) -> None:
    with jax.ensure_compile_time_eval():
        first, memory = schedule(0), jnp.add(accumulator, beta)
        if not _checks.is_traced(memory) and memory <= 0:
            raise ValueError(
                "warm_start needs a positive initial_accumulator or beta, got 0 for"
                " both: the first gradient would outweigh the initial weights. Try"
                " initial_accumulator=0.1."
            )
        if not _checks.is_traced(first) and float(jnp.asarray(first)) <= 0:
            raise ValueError(
                f"warm_start needs a learning_rate above 0 at the first step, got"
                f" {first}. Start the schedule at its peak."
            )
