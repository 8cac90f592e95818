"""The Gaussian mechanism: a clip, noise, and the count of steps, each on its own."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _checks, _random
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd.privacy import _clipping, _conditions, _deferred
from jaxopt_pd.privacy._clipping import ClippedSum

_Sum = TypeVar("_Sum", jax.Array, SparseRows)


@dataclasses.dataclass(frozen=True)
class Clip:
    """Bounds what one unit of privacy adds to the sum over all devices."""

    l2_norm_clip: ArrayLike
    axis_name: Hashable | None

    def __post_init__(self) -> None:
        _checks.full_precision(l2_norm_clip=self.l2_norm_clip)
        _checks.number("l2_norm_clip", self.l2_norm_clip, above=0)

    @property
    def batch_axes(self) -> frozenset[Hashable]:
        name = () if self.axis_name is None else self.axis_name
        return frozenset(name if isinstance(name, tuple | list) else [name])

    def split_axes(self, params: optax.Params | None) -> frozenset[Hashable]:
        """The `shard_map` axes along which each device holds a part of `params`."""
        return _arrays.axes_of(params) - self.batch_axes

    def sum(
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


@dataclasses.dataclass(frozen=True)
class Noise:
    """Hides a sum that one unit moves by at most `sensitivity`, and takes its mean."""

    sensitivity: ArrayLike
    noise_multiplier: ArrayLike
    expected_batch_size: ArrayLike

    def __post_init__(self) -> None:
        _checks.full_precision(**vars(self))
        _checks.number("noise_multiplier", self.noise_multiplier, at_least=0)
        _checks.number("expected_batch_size", self.expected_batch_size, above=0)

    def deviation(self, dtype: DTypeLike) -> jax.Array:
        """Of the noise on the sum."""
        multiplier = jnp.asarray(self.noise_multiplier, dtype)
        return multiplier * jnp.asarray(self.sensitivity, dtype)

    def mean(self, total: _Sum) -> _Sum:
        return total / jnp.asarray(self.expected_batch_size, total.dtype)

    def noisy_mean(
        self, key: jax.Array, total: jax.Array | SparseRows, like: jax.Array
    ) -> jax.Array:
        noise = _random.normal(key, like)
        return self.mean(self.deviation(noise.dtype) * noise + total)


class Counter(Protocol):
    """Keeps a run's state, which has a `key` and a `count`, and says when it ends."""

    def init(self, key: jax.Array) -> Any: ...

    def check(self, state: Any, total: ClippedSum) -> None: ...

    def goes_on(self, state: Any) -> jax.Array | None:
        """None if the run has no end."""

    def advance(self, state: Any) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Mechanism:
    """What every private optimizer does with a batch."""

    clip: Clip
    noise: Noise
    counter: Counter
    key: jax.Array
    public: Collection[str]

    def __post_init__(self) -> None:
        _random.private_key_data(self.key)
        _conditions.check_public(self.public)

    def init(self, params: optax.Params) -> Any:
        _conditions.check_wrappers()
        _conditions.check_all_params(params)
        return self.counter.init(_random.private_key_data(self.key))

    def clipped_sum(
        self,
        grads: optax.Updates,
        state: Any,
        params: optax.Params | None,
        mask: ArrayLike | None,
    ) -> tuple[ClippedSum, list[Any]]:
        total, leaves = self.clip.sum(grads, params, mask)
        self.counter.check(state, total)
        if _random.is_secret(self.key) and not _random.is_secret(state.key):
            _checks.warn(
                "state holds a JAX key, so its noise is from Threefry, and not from the"
                " secret key. Only a run that starts with tx.init uses that."
            )
        return total, leaves

    def private_gradient(
        self, state: Any, index: int, total: jax.Array | SparseRows, param: jax.Array
    ) -> jax.Array:
        """Of leaf `index`."""
        key = _random.derive(state.key, _random.Stream.NOISE, state.count, index)
        key = _random.for_shard(key, self.clip.split_axes(param))
        return self.until_the_end(state, self.noise.noisy_mean(key, total, param))

    def until_the_end(self, state: Any, x: jax.Array, then: float = 0) -> jax.Array:
        goes_on = self.counter.goes_on(state)
        return x if goes_on is None else jnp.where(goes_on, x, then)
