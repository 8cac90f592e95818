"""The norm of each example's gradient, in any form, safe from overflow."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_pd import _arrays, _checks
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
    weighted_sum: Callable[[jax.Array], Any]


def measure(leaf: Any) -> Measured:
    if isinstance(leaf, ExampleFactors):
        return _of_factors(leaf)
    if isinstance(leaf, ExampleRows):
        return _of_rows(leaf)
    scale, unit, square = _split(leaf, kept=1)
    return Measured(scale, square, lambda weight: _weigh(weight, unit).sum(axis=0))


def _split(x: Any, kept: int) -> tuple[jax.Array, jax.Array, jax.Array]:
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
    # Repeats within an example add up before they are squared.
    merged = jax.vmap(lambda i, v: SparseRows(i, v, leaf.num_rows).merge())(
        leaf.ids, leaf.values
    )
    scale, unit, square = _split(merged.values, kept=1)
    return Measured(
        scale,
        square,
        lambda weight: SparseRows(merged.ids, _weigh(weight, unit), leaf.num_rows),
    )


def _gram_error(terms: jax.Array, squares: jax.Array) -> jax.Array:
    """A dot product of n numbers errs by at most n roundings of `|x| * |y|`."""
    roundings = (terms.shape[-1] + 4) * jnp.finfo(terms.dtype).eps / 2
    norms = jnp.sqrt(squares)
    return roundings * norms[:, :, None] * norms[:, None]


def _of_factors(leaf: ExampleFactors) -> Measured:
    # Term by term: a huge input may meet a tiny gradient, and the reverse.
    left_scale, left, left_square = _split(leaf.left, kept=2)
    right_scale, right, right_square = _split(leaf.right, kept=2)
    sizes = left_scale * right_scale
    info = jnp.finfo(sizes.dtype)
    scale = jnp.clip(sizes.max(axis=1), info.tiny**0.5, info.max / 2**20)
    share = sizes / scale[:, None]
    if share.shape[1] == 1:
        square = (share**2 * left_square * right_square)[:, 0]
    else:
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
