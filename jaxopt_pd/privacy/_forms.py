"""Small exact forms of per-example gradients. Every array leads with the examples."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxopt_pd import _borrowed
from jaxopt_pd._rows import entries
from jaxopt_pd._rows.guard import Guarded
from jaxopt_pd._rows.parts import Add, Bags
from jaxopt_pd.privacy._deferred import Due

_ADVICE = (
    "per-example gradients go to jaxopt_pd.privatize, dpsgd or lazy_dpsgd, first in the"
    " chain, since nothing may act on them before the clip"
)


class Origin(NamedTuple):
    """How the gradients were taken."""

    is_masked: bool = False
    examples_a_user: int = 0  # 0 if the unit is the example

    @classmethod
    def of_all(cls, origins: Iterable["Origin"]) -> "Origin":
        masked, examples = zip(*origins, strict=True)
        return cls(all(masked), min(examples))


UNKNOWN = Origin()


@dataclasses.dataclass(repr=False, eq=False)
class ExampleRows(Guarded, static=("num_rows", "origin"), advice=_ADVICE):
    """Example `b` adds `values[b, k]` to row `ids[b, k]`.

    For a deferred table, the entries list every row that was read, and `draws` has the
    table's count of draws when each example read it. `due` saves drawing the noise of
    those rows again, but is left out for bags, where it would be large.
    """

    parts: tuple[Add | Bags, ...]
    num_rows: int
    draws: jax.Array | None = None
    due: Due | None = None
    origin: Origin = UNKNOWN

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
class ExampleFactors(Guarded, static=("origin",), advice=_ADVICE):
    """The gradient of example `b` is `left[b].T @ right[b]`."""

    left: jax.Array
    right: jax.Array
    origin: Origin = UNKNOWN

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.left.shape[0], self.left.shape[-1], self.right.shape[-1])


_ON_THE_HOST = np.ndarray | np.generic | float | str | tuple | list
_MOVES = (
    jax.device_put,
    jax.sharding.reshard,
    jax.lax.with_sharding_constraint,
    jax.lax.optimization_barrier,
)


@dataclasses.dataclass(frozen=True)
class _Seal:
    """The static part of an `ExampleArray`, and what it held when it was flattened."""

    origin: Origin
    is_intact: bool
    held: tuple[int, object, object] | None = dataclasses.field(compare=False)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(eq=False)
class ExampleArray:
    """A whole gradient for each example, which reads as that array.

    A guard would stop every `jax.tree.map`, also one that only logs. So this notes
    instead that a map has replaced its array, and the clip then refuses it.
    """

    array: jax.Array
    origin: Origin = UNKNOWN
    is_intact: bool = True

    def tree_flatten(self) -> tuple[tuple[jax.Array], _Seal]:
        held = None
        if isinstance(self.array, jax.Array):
            held = id(self.array), self.array.shape, get_opaque_trace_state()
        return (self.array,), _Seal(self.origin, self.is_intact, held)

    @classmethod
    def tree_unflatten(cls, seal: _Seal, leaves: tuple[Any]) -> object:
        (array,), is_intact = leaves, seal.is_intact
        if seal.held is not None and isinstance(leaves[0], jax.Array | _ON_THE_HOST):
            identity, shape, trace = seal.held
            # Going into or out of jit replaces the array too, but in another trace.
            if id(array) != identity and trace == get_opaque_trace_state():
                if not isinstance(array, jax.Array) or array.shape != shape:
                    return array  # such as a mean or a norm
                is_intact &= _borrowed.is_running(*_MOVES)
        return cls(array, seal.origin, is_intact)

    def intact_array(self) -> jax.Array:
        if not self.is_intact:
            raise TypeError(
                f"grads were changed after per_example_grad, but {_ADVICE}. Move the"
                " change into the loss of one example, or after privatize."
            )
        return self.array

    def __jax_array__(self) -> jax.Array:
        return self.array

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "array":
            raise AttributeError(name)
        return getattr(self.array, name)


def _forward(name: str) -> None:
    def method(self: ExampleArray, *args: object, **kwargs: object) -> object:
        args = tuple(x.array if isinstance(x, ExampleArray) else x for x in args)
        return getattr(self.array, name)(*args, **kwargs)

    setattr(ExampleArray, name, method)


_BINARY = "add sub mul truediv floordiv mod pow matmul".split()
_OTHERS = "array getitem iter len neg pos abs eq ne lt le gt ge bool float".split()
for _name in [*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS]:
    _forward(f"__{_name}__")
