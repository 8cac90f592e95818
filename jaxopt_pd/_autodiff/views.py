"""Values whose computation waits, so that only what is needed of it is done.

`find_uses` and the evaluation follow a leaf by these same rules.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _borrowed, _kernels
from jaxopt_pd._autodiff import jaxprs
from jaxopt_pd._autodiff.jaxprs import type_of

Fetch = jax.tree_util.Partial  # From the stored table and some ids, to their rows.


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["array", "fetch", "copy"],
    meta_fields=["leaf", "casts", "transposed", "is_shared", "route"],
)
@dataclasses.dataclass(frozen=True)
class View:
    """A leaf, with the casts and the transpose that it has been through.

    They wait until the leaf is read, so that only the rows read are cast. `fetch`, if
    given, reads the rows. `copy`, if given, is the leaf as JAX differentiates it.
    `is_shared` tells that a `vmap` over examples is running, and does not map the leaf.
    """

    leaf: int
    array: jax.Array
    casts: tuple[DTypeLike, ...] = ()
    transposed: bool = False
    fetch: Fetch | None = None
    copy: jax.Array | None = None
    is_shared: bool = False
    route: _kernels.Route | None = None

    @staticmethod
    def keeps_rows(eqn: core.JaxprEqn) -> bool:
        """Whether `eqn` only casts or places a view."""
        if eqn.primitive.name == "convert_element_type":
            return jnp.issubdtype(eqn.params["new_dtype"], jnp.floating)
        return eqn.primitive.name in _borrowed.RELABELS

    def read(self, ids: jax.Array) -> jax.Array:
        """Padding reads as anything."""
        if self.fetch is not None:
            return self.fetch(self.array, ids)
        return _kernels.routed.read(self.array, ids, self.route)

    def cast(self, x: jax.Array) -> jax.Array:
        return functools.reduce(jnp.astype, self.casts, x)

    def whole(self) -> jax.Array:
        return self.cast(self.array.T if self.transposed else self.array)

    def every_row(self) -> jax.Array:
        """The leaf as lookups would read it."""
        if self.fetch is None:
            return self.array
        return self.fetch(self.array, _arrays.positions(len(self.array)))

    def follow(self, eqn: core.JaxprEqn) -> "View | None":
        """The view that `eqn` makes of this one, if that is all that it does."""
        name = eqn.primitive.name
        if name == "convert_element_type" and self.keeps_rows(eqn):
            casts = *self.casts, eqn.params["new_dtype"]
            return dataclasses.replace(self, casts=casts)
        if name == "transpose" and tuple(eqn.params["permutation"]) == (1, 0):
            return dataclasses.replace(self, transposed=not self.transposed)
        return self if name in _borrowed.RELABELS and not self.transposed else None


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["view", "starts", "factors"],
    meta_fields=["path"],
)
@dataclasses.dataclass(frozen=True)
class Gathered:
    """Whole rows of a leaf, perhaps on their way to be weighted and summed as bags.

    Attributes:
        view: The leaf, with the casts of the rows too.
        starts: The gather's indices.
        path: The gather's position.
        factors: What the rows have been multiplied by, each with a number for each id.
    """

    view: View
    starts: jax.Array
    path: jaxprs.Path
    factors: tuple[ArrayLike, ...] = ()

    def follow(
        self, eqn: core.JaxprEqn, operands: Sequence[object]
    ) -> "Gathered | None":
        """What `eqn` makes of the rows, if that can wait until they are summed."""
        ids_shape, row_shape = self.starts.shape[:-1], self.view.array.shape[1:]
        if eqn.primitive.name == "convert_element_type" and not self.factors:
            view = self.view.follow(eqn)
            return view and dataclasses.replace(self, view=view)
        rows_shape = ids_shape + row_shape
        if len(eqn.outvars) != 1 or type_of(eqn.outvars[0]).shape != rows_shape:
            return None
        if jaxprs.only_reshapes(eqn):
            return self
        if eqn.primitive.name == "convert_element_type":
            return self if eqn.params["new_dtype"] == jnp.float32 else None
        if eqn.primitive.name == "mul":
            side = 1 if operands[0] is self else 0
            factor, shape = operands[side], type_of(eqn.invars[side]).shape
            is_per_id = set(shape[len(ids_shape) :]) <= {1}
            if is_per_id and not isinstance(factor, View | Gathered):
                return dataclasses.replace(self, factors=(*self.factors, factor))  # pyright: ignore[reportArgumentType]
        return None

    def summed_axes(self, eqn: core.JaxprEqn) -> range | None:
        """The neighbouring axes of ids that `eqn` sums over, if it does just that."""
        if eqn.primitive.name != "reduce_sum" or not eqn.params["axes"]:
            return None
        axes, ids_shape = sorted(eqn.params["axes"]), self.starts.shape[:-1]
        summed = range(axes[0], min(axes[-1] + 1, len(ids_shape)))
        is_whole = type_of(eqn.invars[0]).shape == ids_shape + self.view.array.shape[1:]
        return summed if is_whole and list(summed) == axes else None

    def weights(self) -> jax.Array | None:
        shape = self.starts.shape[:-1]
        each = (jnp.reshape(x, jnp.shape(x)[: len(shape)]) for x in self.factors)
        each = [jnp.broadcast_to(x, shape) for x in each]
        return functools.reduce(jnp.multiply, each) if each else None
