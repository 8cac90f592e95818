"""The forms in which a `SparseRows` holds its entries.

Every array leads with entries or bags, so that parts can be stacked, split and joined
leaf by leaf. A stack, as from `vmap`, has more axes in front.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._rows import half

# Narrower rows take less room than an entry's weight and source.
LEAST_WIDTH = 4


class Add(NamedTuple):
    """`values[i]` adds to row `ids[i]`."""

    ids: jax.Array
    values: jax.Array

    def flat_ids(self) -> jax.Array:
        return self.ids

    def entries(self) -> "Add":
        return self


class Bags(NamedTuple):
    """`weights[a, l, c] * vectors[a, c]` adds to row `ids[a, l, c]`.

    Axis `l` runs over a bag. It keeps the place that it had in the model's ids. Weights
    that only mark padding are booleans.
    """

    ids: jax.Array
    weights: jax.Array
    vectors: jax.Array

    def flat_ids(self) -> jax.Array:
        return jax.lax.collapse(self.ids, self.ids.ndim - 3)

    def used_vectors(self) -> jax.Array:
        """Nothing flows back through padding, not even an empty bag's NaN."""
        is_used = ((self.ids >= 0) | (self.weights != 0)).any(axis=-2)
        return _arrays.where_rows(is_used, self.vectors)

    def entries(self) -> Add:
        start = self.ids.ndim - 3
        vectors = jnp.expand_dims(_arrays.widen(self.used_vectors()), start + 1)
        values = (
            _arrays.over_rows(self.weights.astype(vectors.dtype), vectors) * vectors
        )
        values = jax.lax.collapse(values, start, start + 3)
        return Add(self.flat_ids(), values)


class Ragged(NamedTuple):
    """`weights[i] * vectors[sources[i]]` adds to row `ids[i]`. It is never stacked."""

    ids: jax.Array
    sources: jax.Array
    weights: jax.Array
    vectors: jax.Array

    def flat_ids(self) -> jax.Array:
        return self.ids

    def entries(self) -> Add:
        rows = _arrays.where_rows(self.ids >= 0, as_pooled([self]).rows())
        return Add(self.ids, rows)


class Move(NamedTuple):
    """Rows that go from `old` to `new`, which lies within the bounds, if any."""

    old: jax.Array
    new: jax.Array
    low: jax.Array | None = None  # one for each row
    high: jax.Array | None = None

    def difference(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The step, for where only a step will do. `old + step` stays in bounds."""
        dtype, step = jnp.dtype(dtype or self.new.dtype), self.new - self.old
        if self.low is None or self.high is None:
            return step.astype(dtype)
        # Rounding can take old + (high - old) past high. One unit less is enough.
        low, high = (_arrays.over_rows(x, step) for x in (self.low, self.high))
        rounded = half.neighbours(step, dtype)[0] if dtype.itemsize == 2 else step
        landed, step, far = self.old + rounded, step.astype(dtype), jnp.finfo(dtype).max
        inward = jnp.where(landed > high, -far, jnp.where(landed < low, far, step))
        return jnp.nextafter(step, inward)

    def applied_to(self, rows: jax.Array) -> jax.Array:
        """Exactly `new` for the rows that it was made for. Others take the step."""
        return jnp.where(rows == self.old, self.new, rows + (self.new - self.old))


def as_bags(part: Add | Bags) -> Bags:
    if isinstance(part, Bags):
        return part
    ids = part.ids[:, None, None]
    weights = jnp.ones_like(ids, _arrays.widen(part.values).dtype)
    return Bags(ids, weights, part.values[:, None])


def as_pooled(parts: Sequence[Bags | Ragged]) -> _kernels.Pooled:
    """The entries of all `parts`, in one list."""
    sources, vectors = [], []
    for part in parts:
        start, own = sum(map(len, vectors)), _arrays.replicated(part.vectors)
        if isinstance(part, Ragged):
            sources.append(start + part.sources)
        else:
            before, _, after = part.ids.shape
            bags = start + _arrays.positions(before * after).reshape(before, 1, after)
            sources.append(jnp.broadcast_to(bags, part.ids.shape).ravel())
        vectors.append(own if isinstance(part, Ragged) else jax.lax.collapse(own, 0, 2))
    weights = [
        _arrays.widen(_arrays.replicated(part.weights)).ravel() for part in parts
    ]
    sources, weights, vectors = map(_arrays.concatenate, (sources, weights, vectors))
    vectors = _arrays.widen(vectors)
    return _kernels.Pooled(sources, weights.astype(vectors.dtype), vectors)


def shares_vectors(parts: Sequence[object]) -> bool:
    """Whether bags are long and wide enough to be worth keeping as bags."""
    bags = [part for part in parts if isinstance(part, Bags | Ragged)]
    lists = [part for part in parts if isinstance(part, Add)]
    if not bags or len(bags) + len(lists) < len(parts):
        return False
    row_size = math.prod(bags[0].vectors.shape[max(bags[0].ids.ndim - 1, 1) :])
    entries = sum(part.ids.size for part in (*bags, *lists))
    vectors = sum(part.vectors.size for part in bags)
    vectors += sum(part.values.size for part in lists)
    return row_size >= LEAST_WIDTH and 0 < 3 * vectors <= entries * row_size
