"""The Gaussian mechanism: what every private optimizer does with a batch."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _checks, _random
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd.privacy import _clipping, _conditions, _noise
from jaxopt_pd.privacy._clipped_sum import ClippedSum
from jaxopt_pd.privacy._counter import Counter
from jaxopt_pd.privacy._deferred import is_deferred
from jaxopt_pd.privacy._forms import Form


@dataclasses.dataclass(frozen=True)
class Mechanism:
    """The arguments of `privatize`, and the counter that keeps its state."""

    l2_norm_clip: ArrayLike
    noise_multiplier: ArrayLike
    key: chex.PRNGKey | None
    expected_batch_size: ArrayLike
    axis_name: Hashable | None
    public: Collection[str]
    counter: Counter = dataclasses.field(default_factory=Counter)

    def __post_init__(self) -> None:
        names = "l2_norm_clip", "noise_multiplier", "expected_batch_size"
        _checks.full_precision(**{name: getattr(self, name) for name in names})
        _checks.number("l2_norm_clip", self.l2_norm_clip, above=0)
        _checks.number("noise_multiplier", self.noise_multiplier, at_least=0)
        _checks.number("expected_batch_size", self.expected_batch_size, above=0)
        self.counter.check_key(self.key)
        _conditions.check_public(self.public)

    @property
    def batch_axes(self) -> frozenset[Hashable]:
        name = () if self.axis_name is None else self.axis_name
        return frozenset(name if isinstance(name, tuple | list) else [name])

    def split_axes(self, params: optax.Params | None) -> frozenset[Hashable]:
        """The `shard_map` axes along which each device holds a part of `params`."""
        return _arrays.axes_of(params) - self.batch_axes

    def deviation(self, dtype: DTypeLike) -> jax.Array:
        """Of the noise on the sum."""
        multiplier = jnp.asarray(self.noise_multiplier, dtype)
        return multiplier * jnp.asarray(self.l2_norm_clip, dtype)

    def mean(self, total: jax.Array) -> jax.Array:
        return total / jnp.asarray(self.expected_batch_size, total.dtype)

    def init(self, params: optax.Params) -> Any:
        _conditions.check_wrappers()
        _conditions.check_all_params(params)
        return self.counter.init(self.key)

    def step(
        self,
        grads: optax.Updates,
        state: Any,
        params: optax.Params | None,
        extra_args: Mapping[str, Any],
        *,
        is_last: bool,
    ) -> "Step":
        """Checks the call, clips, sums over all devices, and counts."""
        object_to, extra_args = self.counter.object_to, dict(extra_args)
        mask = extra_args.pop("mask", None)
        _conditions.check_extra_args(
            extra_args, self.public, object_to, is_last=is_last
        )
        _checks.params(params, "A private optimizer")
        _conditions.check_wrappers()
        given = jax.tree.leaves(grads, is_leaf=is_guarded)
        leaves, total = self._clipped_sum(grads, params, mask)
        # Plain arrays do not show what has acted on them, so they are no plan's batch.
        is_ours = all(isinstance(x, Form | ClippedSum) for x in given)
        self.counter.check(state, total.tag if is_ours else None)
        if _clipping.has_a_replaced_leaf(given):
            object_to(
                "A leaf of grads was replaced. If that mixes examples, as a mean or a"
                " norm does, the guarantee is void. Move it after privatize."
            )
        _conditions.check_axes(self.batch_axes, leaves, total.sums, object_to)
        if total.tag is not None:  # With another tag, a plan does not take the step.
            is_fit = total.is_unchanged()
            for table, draws in zip(leaves, total.draws, strict=True):
                # A read of older params has drawn noise that cannot be stored.
                is_fit &= True if draws is None else draws == table.draws
            total = dataclasses.replace(total, tag=total.tag + jnp.uint32(~is_fit))
        if self.axis_name is not None:
            total = self._over_devices(total, self.axis_name)
        is_secret = self.key is None or _random.is_secret(self.key)
        if is_secret and not _random.is_secret(state.key):
            _checks.warn(
                "state holds a JAX key, which is short enough to be guessed. Only a run"
                " that starts with tx.init has a secret one."
            )
        return Step(self, total, leaves, state, *self.counter.advance(state, total.tag))

    def _clipped_sum(
        self, grads: optax.Updates, params: optax.Params | None, mask: ArrayLike | None
    ) -> tuple[list[Any], ClippedSum]:
        """The leaves of params, and this device's sum for each."""
        leaves, tree = jax.tree.flatten(params, is_leaf=is_deferred)
        shapes = [jnp.shape(x.unpaid if is_deferred(x) else x) for x in leaves]
        split_axes = self.split_axes(params)
        if isinstance(grads, ClippedSum):
            grads.check_clip(self.l2_norm_clip)
            grads.check_is_final(mask, split_axes)
            total = grads
        else:
            total = _clipping.clip_and_sum(grads, self.l2_norm_clip, mask, split_axes)
        found = [np.shape(x) for x in total.sums]
        if total.tree != tree or found != shapes:
            raise _clipping.not_per_example(
                f"examples of shapes {found} for params of {shapes}"
            )
        return leaves, total

    def _over_devices(self, total: ClippedSum, axis_name: Hashable) -> ClippedSum:
        axes = _arrays.axes_of(jax.lax.axis_index(axis_name))
        sums = [x.values if isinstance(x, SparseRows) else x for x in total.sums]
        if any(x.size and not axes <= _arrays.axes_of(x) for x in sums):
            raise ValueError(
                f"grads are the same along {axis_name!r}: the batch is not split over"
                " it, or shard_map has summed the examples of different devices before"
                " the clip. Use jaxopt_pd.per_example_grad on a split batch."
            )
        return total.psum(axis_name)


@dataclasses.dataclass(frozen=True)
class Step:
    """A clipped sum, to which an optimizer has yet to add the noise."""

    mechanism: Mechanism
    total: ClippedSum
    params: list[Any]  # the leaf for each of the total's
    state: Any
    is_taken: jax.Array | None  # None if every step is
    next_state: Any

    def key(self, stream: _random.Stream, index: int, like: jax.Array) -> jax.Array:
        """For leaf `index` at this step, and another for each shard of `like`."""
        key = _random.derive(self.state.key, stream, self.state.count, index)
        return _random.for_shard(key, self.mechanism.split_axes(like))

    def private_gradient(self, index: int) -> jax.Array:
        """Of leaf `index`. What is made of it must pass through `if_taken`."""
        if is_deferred(param := self.params[index]):
            raise ValueError(
                "params hold a deferred table, which only lazy_dpsgd can train. Call"
                " privacy.release for plain arrays."
            )
        key = self.key(_random.Stream.NOISE, index, param)
        deviation = self.mechanism.deviation(
            jnp.promote_types(jnp.result_type(param), "f4")
        )
        noise = _noise.normal(key, param, scale=deviation)
        return self.mechanism.mean(noise + self.total.sums[index])

    def private_gradients(self) -> optax.Updates:
        leaves = map(self.private_gradient, range(len(self.params)))
        return self.total.tree.unflatten(leaves)

    def if_taken(self, tree: Any, otherwise: Any = -0.0) -> Any:
        """`otherwise` is a tree like it, or one number. Minus zero changes no bit."""
        if (is_taken := self.is_taken) is None:
            return tree
        others = jax.tree.broadcast(otherwise, tree)
        return jax.tree.map(lambda *xs: jnp.where(is_taken, *xs), tree, others)
