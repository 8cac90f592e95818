"""DP-SGD: the clipped sum, with noise."""

from collections.abc import Collection, Hashable
from typing import Any

import chex
import jax
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._optim import layout
from jaxopt_pd.privacy._counter import PrivateState as PrivateState  # for pickles
from jaxopt_pd.privacy._mechanism import Mechanism


def privatize(
    l2_norm_clip: ArrayLike,
    noise_multiplier: ArrayLike,
    key: chex.PRNGKey,
    *,
    expected_batch_size: ArrayLike,
    axis_name: Hashable | None = None,
    public: Collection[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Turns per-example gradients into one private gradient. It goes first in a chain.

        (sum(g_i * min(1, l2_norm_clip / |g_i|)) + noise) / expected_batch_size

    The norm covers the whole tree, and an example that is not finite counts as zero.
    The noise is independent in every coordinate, with deviation
    `noise_multiplier * l2_norm_clip`. `update` needs params, and takes the output of
    `per_example_grad`, of `vmap(grad)` or of `privacy.clipped_sum`. With `vmap(grad)`,
    give it the batch's mask: `update(grads, state, params, mask=mask)`.

    Guarantee:
        On Poisson batches, all updates together have the (epsilon, delta) that
        `privacy.epsilon` gives, for adding or removing one example: one entry of the
        batch, which under `per_user_grad` is a user. It is void if the key is known, or
        if noise repeats: after a second `init`, or in two runs from one checkpoint. The
        state holds the key, so checkpoints are secret. Floating-point noise is not
        hardened against attacks on its last bits. Nothing here checks the key, the
        batches or the number of steps; `Plan.privatize` does.

    Args:
        l2_norm_clip: The largest norm of one example's gradient.
        noise_multiplier: From `privacy.plan`.
        key: From `privacy.secret_key`. A JAX key serves tests, but is too short to be
            secret. Under `optax.inject_hyperparams`, list it in `static_args`, or it
            will be among the values that are logged.
        expected_batch_size: The divisor, over all devices. Never the realized size.
        axis_name: The axis of `pmap` or `shard_map`. The sum is taken over it, and
            noise is added once, after that.
        public: The extra arguments of `update`, such as `"impressions"`, that come
            from public data alone. They reach later transformations without noise, so
            others are refused.

    Returns:
        A transformation whose updates are dense, and at least float32.

    Notes:
        `partition`, `masked`, `MultiSteps`, `sam` and `apply_if_finite` go after it,
        and are refused around it, since the clip must see the whole tree and every
        step.

        Norms and sums are taken in at least float32 at the highest matrix precision, so
        the clip holds where products default to TF32 or bfloat16. The norm of a matrix
        that an example uses more than once has a margin for rounding, which clips it by
        about `width * 3e-8` more, and by much more if the uses cancel.

        A draw of noise ends at 9.08 deviations. That adds about `steps * P(Z > 9.08 - 1
        / noise_multiplier)` to delta, for a standard normal Z, which is under 1e-12 a
        step at a multiplier of 0.5.

        Params that `shard_map` splits along an axis other than `axis_name` count as
        shards of one model: an example is clipped once over all of them, and each shard
        draws its own noise. That needs `check_vma=True`, and `privacy.clipped_sum` is
        refused there. One axis cannot split both the batch and the params.

    References:
        Abadi et al., Deep Learning with Differential Privacy, 2016.
    """
    mechanism = Mechanism(
        l2_norm_clip, noise_multiplier, key, expected_batch_size, axis_name, public
    )
    return build_privatize(mechanism)


def build_privatize(mechanism: Mechanism) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        step = mechanism.step(updates, state, params, extra_args, is_last=False)
        return step.if_taken(step.private_gradients()), step.next_state

    return optax.GradientTransformationExtraArgs(mechanism.init, update)


def dpsgd(
    learning_rate: optax.ScalarOrSchedule,
    l2_norm_clip: ArrayLike,
    noise_multiplier: ArrayLike,
    key: chex.PRNGKey,
    *,
    expected_batch_size: ArrayLike,
    momentum: float | None = None,
    axis_name: Hashable | None = None,
    public: Collection[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Differentially private SGD: `privatize`, then `optax.sgd`.

    Guarantee:
        That of `privatize`: one example is protected, on Poisson batches, while the key
        and all checkpoints stay secret.

    Args:
        learning_rate: A number or a schedule.
        l2_norm_clip: As for `privatize`.
        noise_multiplier: As for `privatize`.
        key: As for `privatize`.
        expected_batch_size: As for `privatize`.
        momentum: The decay of the momentum, or None for none.
        axis_name: As for `privatize`.
        public: As for `privatize`.

    Returns:
        A transformation that takes per-example gradients.
    """
    mechanism = Mechanism(
        l2_norm_clip, noise_multiplier, key, expected_batch_size, axis_name, public
    )
    return build_dpsgd(mechanism, learning_rate, momentum)


def build_dpsgd(
    mechanism: Mechanism, learning_rate: optax.ScalarOrSchedule, momentum: float | None
) -> optax.GradientTransformationExtraArgs:
    _checks.rate(learning_rate)
    if momentum is not None:
        _checks.number("momentum", momentum, at_least=0, below=1)
    descent = optax.sgd(learning_rate, momentum)

    @jax.jit
    def init_descent(params: optax.Params) -> optax.OptState:
        # The momentum has the dtype of the private gradient, not that of the weights.
        return layout.init_by_row(descent.init, jax.tree.map(_arrays.widen, params))

    def init(params: optax.Params) -> optax.OptState:
        return mechanism.init(params), init_descent(params)

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        own, momenta = state
        step = mechanism.step(updates, own, params, extra_args, is_last=True)
        steps, new = descent.update(step.private_gradients(), momenta, params)
        return step.if_taken(steps), (step.next_state, step.if_taken(new, momenta))

    return optax.GradientTransformationExtraArgs(init, update)
