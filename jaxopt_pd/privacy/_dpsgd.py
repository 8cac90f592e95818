"""DP-SGD: the clipped sum, with noise."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _checks, _random
from jaxopt_pd._optim import layout
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd.privacy import _clipping, _conditions, _deferred
from jaxopt_pd.privacy._clipping import ClippedSum

_Sum = TypeVar("_Sum", jax.Array, SparseRows)


class PrivateState(NamedTuple):
    key: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]


@dataclasses.dataclass(frozen=True)
class Mechanism:
    """The Gaussian mechanism on a batch, in the parts that `lazy_dpsgd` shares."""

    l2_norm_clip: ArrayLike
    noise_multiplier: ArrayLike
    key: jax.Array
    expected_batch_size: ArrayLike
    axis_name: Hashable | None
    public: Collection[str]

    def __post_init__(self) -> None:
        _random.check_key(self.key)
        _checks.full_precision(**vars(self))
        _checks.number("l2_norm_clip", self.l2_norm_clip, above=0)
        _checks.number("noise_multiplier", self.noise_multiplier, at_least=0)
        _checks.number("expected_batch_size", self.expected_batch_size, above=0)
        _conditions.check_public(self.public)

    @property
    def batch_axes(self) -> frozenset[Hashable]:
        name = () if self.axis_name is None else self.axis_name
        return frozenset(name if isinstance(name, tuple | list) else [name])

    def split_axes(self, params: optax.Params | None) -> frozenset[Hashable]:
        """The `shard_map` axes along which each device holds a part of `params`."""
        return _arrays.axes_of(params) - self.batch_axes

    def init(self, params: optax.Params) -> PrivateState:
        _conditions.check_wrappers()
        _conditions.check_all_params(params)
        return PrivateState(_random.key_data(self.key), jnp.zeros((), jnp.int32))

    def clipped_sum(
        self, grads: optax.Updates, params: optax.Params | None, mask: ArrayLike | None
    ) -> tuple[ClippedSum, list[Any]]:
        """The sum over all devices, and the leaf of params for each of its leaves."""
        _checks.params(params, "A private optimizer")
        _conditions.check_wrappers()
        tables, tree = jax.tree.flatten(params, is_leaf=_deferred.is_deferred)
        shapes = [
            jnp.shape(x.unpaid if _deferred.is_deferred(x) else x) for x in tables
        ]
        leaves = jax.tree.leaves(grads, is_leaf=_clipping.is_form)
        arrays = [x for x in leaves if not is_guarded(x)]
        split_axes = self.split_axes(params)
        if isinstance(grads, ClippedSum):
            grads.check_clip(self.l2_norm_clip)
            grads.check_is_final(mask, split_axes)
            total = grads
        else:
            total = _clipping.clip_and_sum(grads, self.l2_norm_clip, mask, split_axes)
        if total.tree != tree or [x.shape for x in total.sums] != shapes:
            given = [np.shape(x) for x in arrays]
            raise _clipping.not_per_example(f"shapes {given} for params of {shapes}")
        if not all(map(_clipping.is_form, leaves)):
            # vmap(jaxopt_pd.grad) gives plain arrays beside SparseRows.
            is_marked = (
                _clipping.is_form(x) and not isinstance(x, SparseRows) for x in leaves
            )
            _conditions.warn_of_plain_arrays(is_beside_others=any(is_marked))
        _conditions.check_axes(self.batch_axes, tables, total.sums)
        if self.axis_name is None:
            return total, tables

        axes = _arrays.axes_of(jax.lax.axis_index(self.axis_name))
        sums = [x.values if isinstance(x, SparseRows) else x for x in total.sums]
        if any(x.size and not axes <= _arrays.axes_of(x) for x in sums):
            raise ValueError(
                f"grads are the same along {self.axis_name!r}: the batch is not split"
                " over it, or shard_map has summed the examples of different devices"
                " before the clip. Use jaxopt_pd.per_example_grad on a split batch."
            )
        return total.psum(self.axis_name), tables

    def deviation(self, dtype: DTypeLike) -> jax.Array:
        """Of the noise on the sum."""
        return jnp.asarray(self.noise_multiplier, dtype) * jnp.asarray(
            self.l2_norm_clip, dtype
        )

    def mean(self, total: _Sum) -> _Sum:
        return total / jnp.asarray(self.expected_batch_size, total.dtype)

    def noisy_mean(
        self,
        state: PrivateState,
        index: int,
        total: jax.Array | SparseRows,
        param: jax.Array,
    ) -> jax.Array:
        """The private gradient of leaf `index`."""
        key = _random.derive(state.key, _random.Stream.NOISE, state.count, index)
        noise = _random.normal(_random.for_shard(key, self.split_axes(param)), param)
        return self.mean(self.deviation(noise.dtype) * noise + total)


def advance(state: PrivateState) -> PrivateState:
    # A count that saturated, as optax's do, would repeat its noise; this one wraps.
    return PrivateState(state.key, state.count + 1)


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
        batch, not one person. It is void if the key is known, or if noise repeats:
        after a second `init`, or in two runs from one checkpoint. The state holds the
        key, so checkpoints are secret. JAX's generator is not cryptographic, and
        floating-point noise is not hardened against attacks on its last bits.

    Args:
        l2_norm_clip: The largest norm of one example's gradient.
        noise_multiplier: From `privacy.plan`.
        key: Secret. Under `optax.inject_hyperparams`, list it in `static_args`, or it
            will be among the values that are logged.
        expected_batch_size: The divisor, over all devices. Never the realized size.
        axis_name: The axis of `pmap` or `shard_map`. The sum is taken over it, and
            noise is added once, after that.
        public: The extra arguments of `update`, such as `"impressions"`, that come
            from public data alone. They reach later transformations without noise, so
            others are refused.

    Returns:
        A transformation whose updates are dense, and at least float32.

    References:
        Abadi et al., Deep Learning with Differential Privacy, 2016.
    """
    mechanism = Mechanism(
        l2_norm_clip, noise_multiplier, key, expected_batch_size, axis_name, public
    )
    return _privatize(mechanism, is_last=False)


def _privatize(
    mechanism: Mechanism, *, is_last: bool
) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        mask: ArrayLike | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, PrivateState]:
        _conditions.check_extra_args(extra_args, mechanism.public, is_last=is_last)
        total, leaves = mechanism.clipped_sum(updates, params, mask)
        if any(map(_deferred.is_deferred, leaves)):
            raise ValueError(
                "params hold a deferred table, which only lazy_dpsgd can train. Call"
                " privacy.release for plain arrays."
            )
        means = [
            mechanism.noisy_mean(state, index, *pair)
            for index, pair in enumerate(zip(total.sums, leaves, strict=True))
        ]
        return total.tree.unflatten(means), advance(state)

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
        and all checkpoints stay secret. JAX's generator is not cryptographic.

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
    _checks.rate(learning_rate)
    if momentum is not None:
        _checks.number("momentum", momentum, at_least=0, below=1)
    mechanism = Mechanism(
        l2_norm_clip, noise_multiplier, key, expected_batch_size, axis_name, public
    )
    private = _privatize(mechanism, is_last=True)
    descent = optax.sgd(learning_rate, momentum)

    @jax.jit
    def init_descent(params: optax.Params) -> optax.OptState:
        # The momentum has the dtype of the private gradient, not that of the weights.
        return layout.init_by_row(descent.init, jax.tree.map(_arrays.widen, params))

    def init(params: optax.Params) -> optax.OptState:
        return private.init(params), init_descent(params)

    return optax.GradientTransformationExtraArgs(
        init, optax.chain(private, descent).update
    )
