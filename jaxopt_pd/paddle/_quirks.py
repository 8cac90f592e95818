"""Paddle's `heter_ps` and `dpsgd` kernels, whose quirks must not be defaults."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks, _random
from jaxopt_pd._arrays import widen
from jaxopt_pd._ctr.optimizer import table_optimizer
from jaxopt_pd._ctr.table import FeatureTable
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd._rules.adagrad import paddle_adagrad
from jaxopt_pd._rules.rule import row_mean
from jaxopt_pd.privacy import _noise
from jaxopt_pd.privacy._counter import Counter, PrivateState


def heter_ps(
    key: chex.PRNGKey,
    *,
    learning_rate: optax.ScalarOrSchedule = 0.05,
    initial_g2sum: ArrayLike = 3.0,
    min_bound: ArrayLike = -10.0,
    max_bound: ArrayLike = 10.0,
    mf_learning_rate: optax.ScalarOrSchedule = 0.05,
    mf_initial_g2sum: ArrayLike = 3.0,
    mf_min_bound: ArrayLike = -10.0,
    mf_max_bound: ArrayLike = 10.0,
    mf_initial_range: ArrayLike = 1e-4,
    mf_create_thresholds: ArrayLike = 10.0,
    nonclk_coeff: ArrayLike = 0.1,
    clk_coeff: ArrayLike = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """The early `heter_ps` GPU optimizer, used as `ctr_optimizer` is.

    It differs from `ctr_optimizer` in three ways. A vector's accumulator grows by
    `g[-1]**2 / dim`, the last component alone; later Paddle sums them all. New vectors
    lie in `(0, mf_initial_range]`. The bounds let NaN through.

    The settings have Paddle's names; `mf_` marks those of the vectors. It takes loss
    gradients, where Paddle's kernel is pushed their negative.
    """
    _checks.rate(mf_learning_rate, "mf_learning_rate")
    _checks.bounds((min_bound, max_bound), "(min_bound, max_bound)")
    _checks.bounds((mf_min_bound, mf_max_bound), "(mf_min_bound, mf_max_bound)")
    _checks.number("mf_initial_g2sum", mf_initial_g2sum, above=0)
    _checks.number("mf_initial_range", mf_initial_range, at_least=0)
    _checks.number("mf_create_thresholds", mf_create_thresholds, finite=False)
    _checks.number("nonclk_coeff", nonclk_coeff)
    _checks.number("clk_coeff", clk_coeff)

    def rule(
        rate: optax.ScalarOrSchedule,
        g2sum: ArrayLike,
        reduce: Callable[[jax.Array], jax.Array],
        low: ArrayLike,
        high: ArrayLike,
    ) -> optax.GradientTransformationExtraArgs:
        return paddle_adagrad(
            "heter_ps", rate, g2sum, reduce, bounds=(low, high), keep_nan=True
        )

    def last(squares: jax.Array) -> jax.Array:
        return squares[:, -1:] / squares.shape[1]

    rules = FeatureTable(
        rule(learning_rate, initial_g2sum, row_mean, min_bound, max_bound),
        rule(mf_learning_rate, mf_initial_g2sum, last, mf_min_bound, mf_max_bound),
    )
    return table_optimizer(
        key,
        rules,
        mf_create_thresholds,
        (nonclk_coeff, clk_coeff),
        lambda draw: (draw + 1) / 2 * jnp.asarray(mf_initial_range, draw.dtype),
    )


def dpsgd(
    learning_rate: optax.ScalarOrSchedule,
    key: chex.PRNGKey,
    *,
    clip: ArrayLike = 10.0,
    batch_size: ArrayLike = 16.0,
    sigma: ArrayLike = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """The formula of Paddle's `dpsgd` kernel. **It gives no privacy.**

        w -= lr * (g / max(1, |g| / clip) + sigma * x / batch_size)

    Guarantee:
        None. It clips the gradient of the whole batch, tensor by tensor, and `x` is one
        normal number for a whole tensor, so differences between coordinates carry no
        noise at all. For privacy use `jaxopt_pd.dpsgd`.

    Args:
        learning_rate: A number or a schedule.
        key: Gives a fresh `x` for each tensor and step, where Paddle repeats one.
        clip: The largest norm of each tensor's gradient.
        batch_size: Divides the noise, and not the gradient.
        sigma: The deviation of the noise, which does not grow with `clip`.

    Returns:
        A transformation that takes batch gradients, and gives dense updates.
    """
    schedule = _checks.rate(learning_rate)
    _random.check_key(key)
    _checks.number("clip", clip, above=0)
    _checks.number("batch_size", batch_size, above=0)
    _checks.number("sigma", sigma, at_least=0)

    def init(params: optax.Params) -> PrivateState:
        del params
        return Counter().init(key)

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **_: object,
    ) -> tuple[optax.Updates, PrivateState]:
        def step(index: int, g: Any, w: jax.Array | None) -> jax.Array:
            if isinstance(g, SparseRows):  # With params, the table keeps its sharding.
                g = g.to_dense() if w is None else jnp.zeros_like(widen(w)) + g
            g = widen(g)
            lr, limit, size, deviation = (
                jnp.asarray(x, g.dtype)
                for x in (schedule(state.count), clip, batch_size, sigma)
            )
            key = _random.derive(state.key, _random.Stream.NOISE, state.count, index)
            noise = deviation * _noise.normal(key, lr)
            return -lr * (g / jnp.maximum(1, optax.tree.norm(g) / limit) + noise / size)

        leaves, tree = jax.tree.flatten(updates, is_leaf=is_guarded)
        weights = [None] * len(leaves) if params is None else tree.flatten_up_to(params)
        steps = map(step, range(len(leaves)), leaves, weights)
        return tree.unflatten(steps), Counter().advance(state)[1]

    return optax.GradientTransformationExtraArgs(init, update)
