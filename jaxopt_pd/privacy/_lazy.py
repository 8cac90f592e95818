"""DP-SGD with deferred noise."""

import dataclasses
import functools
from collections.abc import Collection, Hashable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _random
from jaxopt_pd._rows import sparse_rows
from jaxopt_pd.privacy import _conditions, _deferred, _payment
from jaxopt_pd.privacy._clipping import ClippedSum
from jaxopt_pd.privacy._deferred import DeferredTable, is_deferred
from jaxopt_pd.privacy._dpsgd import mechanism_of
from jaxopt_pd.privacy._mechanism import Mechanism


def lazy_dpsgd(
    learning_rate: optax.ScalarOrSchedule,
    l2_norm_clip: ArrayLike,
    noise_multiplier: ArrayLike,
    key: chex.PRNGKey,
    *,
    expected_batch_size: ArrayLike,
    axis_name: Hashable | None = None,
    public: Collection[str] = (),
    dense: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`dpsgd` at the cost of the touched rows, for params from `privacy.defer`.

    A row of a deferred table gets all the noise that it is owed when it is next read,
    and `privacy.release` pays the rest. Other leaves get theirs at every step. Nothing
    may be chained before or after it. The arguments are those of `dpsgd`, and `dense`:
    an optimizer, such as `optax.adam(1e-3)`, to take the private gradients of those
    other leaves in place of SGD.

    Guarantee:
        The model from `privacy.release` has the distribution that `dpsgd` gives,
        and so the guarantee of `privatize`: one example is protected, on Poisson
        batches. Nothing else does. Params, updates and checkpoints hold keys and rows
        without noise, and are secret.

    References:
        Lim et al., LazyDP: Co-Designing Algorithm-Software for Scalable Training of
        Differentially Private Recommendation Models, 2024.
    """
    mechanism = mechanism_of(
        l2_norm_clip, noise_multiplier, key, expected_batch_size, axis_name, public
    )
    return build_lazy_dpsgd(mechanism, learning_rate, dense)


def build_lazy_dpsgd(
    mechanism: Mechanism,
    learning_rate: optax.ScalarOrSchedule,
    dense: optax.GradientTransformation | None,
) -> optax.GradientTransformationExtraArgs:
    schedule = _checks.rate(learning_rate)
    if not isinstance(dense, optax.GradientTransformation | None):
        raise TypeError(
            f"dense must be an optimizer like optax.adam(1e-3), got {dense!r}."
        )

    def init(params: optax.Params) -> optax.OptState:
        state = mechanism.init(params)
        for path, leaf in jax.tree.leaves_with_path(params, is_leaf=is_deferred):
            if is_deferred(leaf):
                _check_keys(leaf, state.key)
            if is_deferred(leaf) and not callable(learning_rate):
                noise = _deviation(mechanism, learning_rate)
                _deferred.warn_if_noise_is_lost(path, leaf, noise, "a step adds")
        if dense is None:
            return state
        return state, _init_dense(dense.init, _without_tables(params))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        mask: ArrayLike | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        _conditions.check_extra_args(extra_args, mechanism.public, is_last=True)
        own = state if dense is None else state[0]
        total, leaves = mechanism.clipped_sum(updates, own, params, mask)
        lr, new = schedule(own.count), mechanism.counter.advance(own)
        means = total.tree.unflatten(
            optax.MaskedNode()
            if is_deferred(leaf)
            else mechanism.private_gradient(own, i, total.sums[i], leaf)
            for i, leaf in enumerate(leaves)
        )
        if dense is None:
            steps = jax.tree.map(lambda x: -jnp.asarray(lr, x.dtype) * x, means)
        else:
            public = {k: x for k, x in extra_args.items() if k in mechanism.public}
            steps, dense_state = optax.with_extra_args_support(dense).update(
                means, state[1], _without_tables(params), **public
            )
            steps = jax.tree.map(lambda x: mechanism.until_the_end(own, x), steps)
            new = new, dense_state
        pairs = enumerate(zip(leaves, total.tree.flatten_up_to(steps), strict=True))
        return total.tree.unflatten(
            _step_table(mechanism, own, total, i, leaf, lr)
            if is_deferred(leaf)
            else step
            for i, (leaf, step) in pairs
        ), new

    return optax.GradientTransformationExtraArgs(init, update)


def _without_tables(params: optax.Params | None) -> optax.Params:
    return jax.tree.map(
        lambda x: optax.MaskedNode() if is_deferred(x) else x,
        params,
        is_leaf=is_deferred,
    )


@functools.partial(jax.jit, static_argnums=0)
def _init_dense(init: optax.TransformInitFn, params: optax.Params) -> optax.OptState:
    """Its moments have the dtype of the private gradient, not that of the weights."""
    return init(jax.tree.map(_arrays.widen, params))


def _deviation(mechanism: Mechanism, lr: ArrayLike) -> jax.Array:
    """Of the noise that one step adds to a weight."""
    noise = mechanism.noise
    return jnp.float32(lr) * noise.mean(noise.deviation(jnp.float32))


def _check_keys(table: DeferredTable, key: jax.Array) -> None:
    if jnp.shape(table.key) != jnp.shape(key):
        raise ValueError(
            "key must be of the kind that privacy.defer was given, got a secret key for"
            " one and a JAX key for the other. Give both privacy.secret_key()."
        )


def _step_table(
    mechanism: Mechanism,
    state: Any,
    total: ClippedSum,
    index: int,
    table: DeferredTable,
    lr: ArrayLike,
) -> DeferredTable:
    clip, draws = mechanism.clip, total.draws[index]
    if draws is None:
        raise ValueError(
            "grads of a deferred table must come from per_example_grad on the deferred"
            " params, which pays the noise of the rows that it reads."
        )
    if _deferred.split_axes(table) & clip.batch_axes:
        raise ValueError(
            f"A deferred table is split along axis_name={clip.axis_name!r}, which must"
            " split the batch alone. Give the table a mesh axis of its own."
        )
    _check_keys(table, state.key)
    # Rows are summed first, since one example's step alone may round to nothing.
    step = sparse_rows.merge(total.sums[index])
    step = step.scaled(lambda x: mechanism.noise.mean(x) * -jnp.asarray(lr, x.dtype))
    step = dataclasses.replace(step, ids=mechanism.until_the_end(state, step.ids, -1))
    # A read of older params must not undo what has been written since.
    is_current = mechanism.until_the_end(state, draws == table.draws, False)
    deviation = mechanism.until_the_end(state, _deviation(mechanism, lr))
    key = _random.derive(state.key, _random.Stream.REKEY, state.count, index)
    key = _random.to_store(_random.for_shard(key, clip.split_axes(table.key)))
    return _payment.update_of(table, step, total.due[index], is_current, deviation, key)
