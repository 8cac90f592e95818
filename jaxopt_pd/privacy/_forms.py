"""Small exact forms of per-example gradients. Every array leads with the examples.

Each form has the `mask` that it was taken with, under which padding is already zero.
"""

import dataclasses

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxopt_pd._kernels import Route
from jaxopt_pd._rows import entries
from jaxopt_pd._rows.guard import Guarded
from jaxopt_pd._rows.parts import Add, Bags
from jaxopt_pd.privacy._array_like import ReadsAsArray
from jaxopt_pd.privacy._deferred import NoisedRows
from jaxopt_pd.privacy._mask import Mask

_ADVICE = (
    "per-example gradients go to jaxopt_pd.privatize, dpsgd or lazy_dpsgd, first in the"
    " chain, since nothing may act on them before the clip"
)
# A map that picks out the floats passes the guard, but changes this leaf with them.
WITNESS = np.float32(1 + 2**-10)


@dataclasses.dataclass(repr=False, eq=False)
class ExampleRows(Guarded, static=("num_rows", "route"), advice=_ADVICE):
    """Example `b` adds `values[b, k]` to row `ids[b, k]`.

    For a deferred table, the entries list every row that was read, and `draws` has the
    table's count of draws when each example read it. `noised` saves drawing the noise
    of those rows again, but is left out for bags, where it would be large.
    """

    parts: tuple[Add | Bags, ...]
    num_rows: int
    draws: jax.Array | None = None
    noised: NoisedRows | None = None
    mask: jax.Array | Mask | None = None
    route: Route | None = None
    witness: ArrayLike = WITNESS

    @property
    def ids(self) -> jax.Array:
        return entries.flat_ids(self.parts)

    @property
    def values(self) -> jax.Array:
        return entries.flat_values(self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        part = self.parts[0]
        row_shape = (
            part.vectors.shape[3:] if isinstance(part, Bags) else part.values.shape[2:]
        )
        return (part.ids.shape[0], self.num_rows, *row_shape)


@dataclasses.dataclass(repr=False, eq=False)
class ExampleFactors(Guarded, advice=_ADVICE):
    """The gradient of example `b` is `left[b].T @ right[b]`."""

    left: jax.Array
    right: jax.Array
    mask: jax.Array | Mask | None = None
    witness: ArrayLike = WITNESS

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.left.shape[0], self.left.shape[-1], self.right.shape[-1])


@dataclasses.dataclass(repr=False, eq=False)
class ExampleDense(ReadsAsArray, Guarded, advice=_ADVICE):
    """The gradient of example `b` is `array[b]`."""

    array: jax.Array
    mask: jax.Array | Mask | None = None
    witness: ArrayLike = WITNESS


Form = ExampleRows | ExampleFactors | ExampleDense
