"""Leaving a leaf's lookups to JAX, where a row for each id would cost far more.

A lookup may read a few numbers of a long row, or a loop may read a small table many
times. The gradient is then formed whole, and lists each touched row once.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._autodiff.reads import DenseLookup, Lookup, Residuals
from jaxopt_pd._autodiff.uses import Use

# Fewer numbers than these are cheap in any form: in a batch, and in one example.
_SMALL, _SMALL_EXAMPLE = 2**16, 2**8


def dense_if_cheaper(uses: Sequence[Use], *, per_example: bool) -> list[Use]:
    """The reads among the uses of one leaf."""
    plain = [(math.prod(u.loops), u.read) for u in uses if type(u.read) is Lookup]
    table = perturbations = slices = slices_at_once = passes = 0
    for turns, read in plain:
        table = math.prod(read.table.shape)
        perturbations += turns * math.prod(read.perturbation.shape)
        slices += turns * read.terms * math.prod(read.sizes)
        slices_at_once += read.terms * math.prod(read.sizes)
        passes = max(passes, turns)
    small = _SMALL_EXAMPLE if per_example else _SMALL
    saves_memory = perturbations > max(2 * (table + slices_at_once), small)
    # In a loop, JAX passes over the table at every turn.
    is_worth_it = saves_memory and (
        perturbations >= table * passes or perturbations > 16 * slices
    )
    return [
        use._replace(read=DenseLookup(**vars(use.read)))
        if is_worth_it and type(use.read) is Lookup
        else use
        for use in uses
        if use.read
    ]


def as_one_lookup(
    gradient: jax.Array, saved: Sequence[Residuals]
) -> tuple[Lookup, Residuals]:
    """A lookup of each row in turn, with padding for those that no residuals list."""
    shape = gradient.shape
    dimensions = lax.GatherDimensionNumbers(tuple(range(1, len(shape))), (0,), (0,))
    table = jax.ShapeDtypeStruct(shape, gradient.dtype)

    def listed(*each: jax.Array) -> jax.Array:
        ids = _arrays.concatenate([_arrays.replicated(x).ravel() for x in each])
        return _kernels.put(jnp.full(shape[0], -1, jnp.int32), ids, ids)

    residuals = jax.tree.map(listed, *saved)
    return Lookup(table, shape[:1], dimensions, (1, *shape[1:])), residuals
