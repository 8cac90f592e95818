"""DP-SGD with deferred noise."""

import dataclasses
import functools
from collections.abc import Collection, Hashable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _random
from jaxopt_pd._rows import sparse_rows
from jaxopt_pd.privacy import _deferred, _deferred_update
from jaxopt_pd.privacy._deferred import DeferredTable, is_deferred
from jaxopt_pd.privacy._mechanism import Mechanism, Step

_FIX = "Raise the learning rate, keep the table in float64, or use dpsgd."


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

    Notes:
        A table keeps the running sum of its noise's variance in two float32 words, and
        each row notes where that sum stood when it last got its noise. Noise that
        rounding would lose stays owed until its deviation is 16 times the spacing of
        the row's floats, so rows that were read and rows that were not end with the
        same noise.

        `dpsgd` rounds a step that has its noise, and this rounds one that gets it
        later. So a step's noise must be larger than that spacing, which in float32 is
        1.2e-7 times the largest weight. `init` raises if the learning rate, or the peak
        of a plan's schedule, is too low for that, and `privacy.release` raises if all
        the noise that it has to add is.

    References:
        Lim et al., LazyDP: Co-Designing Algorithm-Software for Scalable Training of
        Differentially Private Recommendation Models, 2024.
    """
    mechanism = Mechanism(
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
        rate = _largest_rate(learning_rate, mechanism.counter.steps)
        for path, leaf in jax.tree.leaves_with_path(params, is_leaf=is_deferred):
            if is_deferred(leaf):
                _check_keys(leaf, state.key)
                noise = _deviation(mechanism, rate)
                _deferred.check_noise_is_kept(path, leaf, noise, "a step adds", _FIX)
        if dense is None:
            return state
        return state, _init_dense(dense.init, _without_tables(params))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        own = state if dense is None else state[0]
        step = mechanism.step(updates, own, params, extra_args, is_last=True)
        lr, new, tree = schedule(own.count), step.next_state, step.total.tree
        means = tree.unflatten(
            optax.MaskedNode() if is_deferred(leaf) else step.private_gradient(i)
            for i, leaf in enumerate(step.params)
        )
        if dense is None:
            others = jax.tree.map(lambda x: -jnp.asarray(lr, x.dtype) * x, means)
        else:
            public = {k: x for k, x in extra_args.items() if k in mechanism.public}
            others, dense_state = optax.with_extra_args_support(dense).update(
                means, state[1], _without_tables(params), **public
            )
            new = new, step.if_taken(dense_state, state[1])
        return tree.unflatten(
            _step_table(step, i, lr) if is_deferred(step.params[i]) else other
            for i, other in enumerate(tree.flatten_up_to(step.if_taken(others)))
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


def _largest_rate(rate: optax.ScalarOrSchedule, steps: int | None) -> ArrayLike:
    """Among some steps of the run. It is 0 for a schedule whose end is not known."""
    if not callable(rate):
        return rate
    if steps is None:
        return 0.0
    counts = jnp.asarray(np.linspace(0, steps - 1, 1024).astype(np.int32))
    return jnp.max(jax.vmap(rate)(counts))


def _deviation(mechanism: Mechanism, lr: ArrayLike) -> jax.Array:
    """Of the noise that one step adds to a weight."""
    return jnp.float32(lr) * mechanism.mean(mechanism.deviation(jnp.float32))


def _check_keys(table: DeferredTable, key: jax.Array) -> None:
    if table.key.size < key.size:
        raise ValueError(
            "key must be of the kind that privacy.defer was given, got a secret key"
            " here and a JAX key there. Leave out the key of privacy.defer."
        )


def _step_table(step: Step, index: int, lr: ArrayLike) -> DeferredTable:
    mechanism, total, table = step.mechanism, step.total, step.params[index]
    if total.draws[index] is None:
        raise ValueError(
            "grads of a deferred table must come from per_example_grad, which adds"
            " the noise of the rows that it reads, got other gradients. Call it on"
            " the params from privacy.defer."
        )
    if _deferred.split_axes(table) & mechanism.batch_axes:
        raise ValueError(
            f"A deferred table is split along axis_name={mechanism.axis_name!r}, which"
            " must split the batch alone. Give the table a mesh axis of its own."
        )
    _check_keys(table, step.state.key)
    # Rows are summed first, since one example's step alone may round to nothing.
    rows = sparse_rows.merge(total.sums[index])
    rows = rows.scaled(lambda x: mechanism.mean(x) * -jnp.asarray(lr, x.dtype))
    rows = dataclasses.replace(rows, ids=step.if_taken(rows.ids, -1))
    # A read of older params must not undo what has been written since.
    is_current = step.if_taken(total.draws[index] == table.draws, False)
    deviation = step.if_taken(_deviation(mechanism, lr))
    update = _deferred_update.of(
        table,
        rows,
        total.noised[index],
        is_current,
        deviation,
        sparse_rows.route_of(total.sums[index]),
    )
    # It is added to the table's key, so that tables that had the same one part ways.
    key = _random.to_store(step.key(_random.Stream.REKEY, index, table.key))
    key, draws = jnp.resize(key, jnp.shape(table.key)), jnp.ones_like(table.draws)
    return update._replace(key=step.if_taken(key, 0), draws=step.if_taken(draws, 0))
