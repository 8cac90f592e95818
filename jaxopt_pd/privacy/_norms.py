"""The norm of each example's gradient, in any form, safe from overflow."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_pd import _arrays, _checks, _kernels
from jaxopt_pd._rows import entries, parts, sparse_rows
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd.privacy._forms import ExampleFactors, ExampleRows

# The default on a GPU or TPU rounds to 10 or 7 bits, which would let a norm fall short.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Measured(NamedTuple):
    """A leaf as `scale * unit`, where for each example `unit` is near 1 in size.

    Attributes:
        scale: One per example.
        square: The squared norm of `unit`, never too low. Not finite if the gradient is
            not.
        weighted_sum: From a weight per example to the sum of `weight * unit`. Examples
            of weight 0 add nothing, whatever they hold.
    """

    scale: jax.Array
    square: jax.Array
    weighted_sum: Callable[[jax.Array], jax.Array | SparseRows]


def measure(leaf: jax.Array | ExampleFactors | ExampleRows) -> Measured:
    if isinstance(leaf, ExampleFactors):
        return _of_factors(leaf)
    if isinstance(leaf, ExampleRows):
        return _of_rows(leaf)
    scale, unit, square = _split(leaf, kept=1)
    return Measured(scale, square, lambda weight: _weigh(weight, unit).sum(axis=0))


def _split(x: jax.Array, kept: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`scale`, `x / scale` and its sum of squares, over all but the first axes."""
    _checks.real("grads", x)
    x = _arrays.widen(x)
    info = jnp.finfo(x.dtype)

    def flat(x: jax.Array) -> jax.Array:  # One long axis reduces faster than several.
        return x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))

    # Within these limits neither the scale nor its reciprocal is flushed to zero.
    scale = jnp.clip(abs(flat(x)).max(-1, initial=0), info.tiny**0.5, info.max / 2**20)
    unit = x * _arrays.over_rows(1 / scale, x)
    return scale, unit, (flat(unit) ** 2).sum(-1)


def _weigh(weight: jax.Array, x: jax.Array) -> jax.Array:
    return _arrays.where_rows(
        weight != 0, x * _arrays.over_rows(weight.astype(x.dtype), x)
    )


def _of_rows(leaf: ExampleRows) -> Measured:
    """Repeats within an example add up before they are squared."""
    vectors = sum(math.prod(p.ids.shape[1::2]) for p in leaf.parts)
    if parts.shares_vectors(leaf.parts) and vectors < math.prod(leaf.shape[2:]):
        return _of_bags(leaf)
    ids, values = jax.vmap(lambda i, v: _merged(i, v, leaf.num_rows))(
        leaf.ids, leaf.values
    )
    scale, unit, square = _split(values, kept=1)

    def weighted_sum(weight: jax.Array) -> SparseRows:
        if (route := leaf.route) is None:
            return SparseRows(ids, _weigh(weight, unit), leaf.num_rows)
        part = parts.Add(route.flat(ids, 2), route.flat(_weigh(weight, unit), 2))
        return sparse_rows.from_parts([part], leaf.num_rows, route=route)

    return Measured(scale, square, weighted_sum)


def _merged(ids: jax.Array, values: jax.Array, num_rows: int) -> parts.Add:
    found = _kernels.find_repeats(ids, num_rows)
    return parts.Add(found.distinct, _kernels.sum_repeats(values, found))


def _of_bags(leaf: ExampleRows) -> Measured:
    """An example is a product: the weight of each row in each bag, by the vectors."""

    def factors(
        given: tuple[parts.Add | parts.Bags, ...],
    ) -> tuple[list[parts.Bags], _kernels.Pooled, jax.Array]:
        bags = list(map(parts.as_bags, given))
        pooled, ids = parts.as_pooled(bags), entries.flat_ids(bags)
        shape = len(pooled.vectors), len(ids)
        found = _kernels.find_repeats(ids, leaf.num_rows)
        cells = jnp.where(found.first < 0, -1, pooled.sources * len(ids) + found.first)
        # Weights that cancel do so here, and not later in the rounding of the sum.
        if shape[0] > 1:
            found = _kernels.find_repeats(cells, math.prod(shape))
        assert pooled.weights is not None
        weights = _kernels.sum_repeats(pooled.weights, found)
        left = _kernels.sum_by(weights, cells, math.prod(shape)).reshape(shape)
        return bags, pooled._replace(weights=weights), left

    bags, pooled, left = jax.vmap(factors)(leaf.parts)
    right = pooled.vectors.reshape(*left.shape[:2], math.prod(leaf.shape[2:]))
    product = _OuterSum.of(left, right)

    def weighted_sum(weight: jax.Array) -> SparseRows:
        scales = jnp.take_along_axis(product.left_scale, pooled.sources, axis=1)
        weights = _arrays.where_rows(weight != 0, jnp.asarray(pooled.weights) / scales)
        vectors = _weigh(_weigh(weight, product.share), product.right)
        summed = []
        for part in bags:
            ids, count = part.ids, math.prod(part.ids.shape[1::2])
            length = count * ids.shape[2]
            own = (
                weights[:, :length].reshape(ids.shape),
                vectors[:, :count].reshape(part.vectors.shape),
            )
            summed.append(parts.Bags(*(lax.collapse(x, 0, 2) for x in (ids, *own))))
            weights, vectors = weights[:, length:], vectors[:, count:]
        return sparse_rows.from_parts(summed, leaf.num_rows, route=leaf.route)

    return Measured(product.scale, product.square, weighted_sum)


def _gram_error(terms: jax.Array, squares: jax.Array) -> jax.Array:
    """A dot product of n numbers errs by at most n roundings of `|x| * |y|`."""
    roundings = (terms.shape[-1] + 4) * jnp.finfo(terms.dtype).eps / 2
    norms = jnp.sqrt(squares)
    return roundings * norms[:, :, None] * norms[:, None]


class _OuterSum(NamedTuple):
    """For each example, `scale * sum(share[t] * outer(left[t], right[t]))`.

    Each term has a scale of its own: a huge input may meet a tiny gradient.
    """

    scale: jax.Array
    square: jax.Array
    share: jax.Array
    left: jax.Array
    right: jax.Array
    left_scale: jax.Array

    @classmethod
    def of(cls, left: jax.Array, right: jax.Array) -> "_OuterSum":
        left_scale, left, left_square = _split(left, kept=2)
        right_scale, right, right_square = _split(right, kept=2)
        sizes = left_scale * right_scale
        info = jnp.finfo(sizes.dtype)
        scale = jnp.clip(sizes.max(axis=1), info.tiny**0.5, info.max / 2**20)
        share = sizes / scale[:, None]
        if share.shape[1] == 1:
            square = (share**2 * left_square * right_square)[:, 0]
            return cls(scale, square, share, left, right, left_scale)
        grams = [_einsum("bti,bui->btu", x, x) for x in (left, right)]
        pairs = share[:, :, None] * share[:, None]
        # Terms may cancel, and leave a sum that is all rounding error. The margin is
        # a bound on that error, in whatever order the products were added.
        errors = _gram_error(left, left_square), _gram_error(right, right_square)
        margin = errors[0] * (abs(grams[1]) + errors[1]) + errors[1] * abs(grams[0])
        products = grams[0] * grams[1]
        margin += (8 + share.shape[1]) * info.eps * abs(products)
        square = jnp.maximum((pairs * products).sum(axis=2).sum(axis=1), 0)
        square += (pairs * margin).sum(axis=(1, 2))
        return cls(scale, square, share, left, right, left_scale)


def _of_factors(leaf: ExampleFactors) -> Measured:
    scale, square, share, left, right, _ = _OuterSum.of(leaf.left, leaf.right)

    def weighted_sum(weight: jax.Array) -> jax.Array:
        counted = weight != 0
        sides = _weigh(_weigh(weight, share), left), _arrays.where_rows(counted, right)
        sharding = _arrays.explicit_sharding(left) or _arrays.explicit_sharding(right)
        return _einsum(
            "ti,tj->ij",
            *(lax.collapse(side, 0, 2) for side in sides),
            out_sharding=sharding and sharding.update(spec=jax.P()),
        )

    return Measured(scale, square, weighted_sum)
