"""Pytrees that stock transformations cannot compute on by accident.

`jax.tree.map` would scale ids as readily as values. So each node here carries a guard,
an empty array of random keys: it passes through `jit`, `vmap` and `scan` at no
cost, and JAX refuses all arithmetic on it. JAX's errors print either the key's dtype or
the node's class, so both are made to spell out the fix.
"""

import inspect
from collections.abc import Hashable, Iterable
from typing import Any, NoReturn

import jax
import jax.extend.random
import numpy as np

from jaxopt_pd import _checks


class Advising(type):
    """A metaclass whose classes print with their `advice`."""

    advice: str = ""

    def __repr__(cls) -> str:
        return f"<{cls.__name__}: {cls.advice}>"


def _never_drawn(*_: object) -> NoReturn:
    raise TypeError("This key guards a pytree and gives no random numbers.")


class _Tripwire(np.ndarray):
    """An empty leaf before the guard, for optax's norms outside `jit`.

    They ask each leaf for `.real`, which a key refuses without printing its dtype.
    """

    advice: str = ""

    @property
    def real(self) -> NoReturn:  # pyright: ignore[reportIncompatibleMethodOverride]
        raise TypeError(self.advice)

    @classmethod
    def in_place_of(cls, leaf: object, advice: str) -> object:
        if not isinstance(leaf, jax.Array | np.ndarray) or _checks.is_traced(leaf):
            return leaf
        wire = np.zeros(leaf.shape, leaf.dtype).view(cls)
        wire.advice = advice
        return wire


class Guarded(metaclass=Advising):
    """Base of guarded pytrees. Annotated names are the fields."""

    # NumPy then leaves `array + node` to the node's __radd__.
    __array_ufunc__ = None

    def __init_subclass__(cls, *, advice: str, static: tuple[str, ...] = ()) -> None:
        cls.advice = advice
        cls._key_type = jax.extend.random.define_prng_impl(
            key_shape=(1,),
            seed=_never_drawn,
            split=_never_drawn,
            random_bits=_never_drawn,
            fold_in=_never_drawn,
            name=cls.__name__,
            tag=f"{cls.__name__}: {advice}",
        )
        fields = [name for name in inspect.get_annotations(cls) if name not in static]
        fields += ["_tripwire", "_guard"]

        def flatten(
            node: Guarded,
        ) -> tuple[list[tuple[Hashable, object]], tuple[Hashable, ...]]:
            if (stand_in := node._in_place_of_a_map()) is not None:
                return [], (stand_in,)
            wire = _Tripwire.in_place_of(node._tripwire, repr(cls))
            key, values = jax.tree_util.GetAttrKey, vars(node) | node._children()
            values["_tripwire"] = wire
            children = [(key(name), values[name]) for name in fields]
            return children, tuple(values[name] for name in static)

        def unflatten(
            constants: tuple[Hashable, ...], children: Iterable[object]
        ) -> Guarded:
            if constants and isinstance(constants[0], cls):
                return constants[0]
            node = object.__new__(cls)
            vars(node).update(zip(static, constants, strict=True))
            vars(node).update(zip(fields, children, strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        # One per node: a shared guard would be deleted with the first donated node.
        key_type: Any = self._key_type
        empty: Any = np.zeros((0, 1), np.uint32)
        self._guard = jax.random.wrap_key_data(empty, impl=key_type)
        self._tripwire = np.zeros(0, np.float32)

    def _in_place_of_a_map(self) -> "Guarded | None":
        """The result of the map that is running, if its leaves must not be mapped."""
        return None

    def _children(self) -> dict[str, object]:
        """The fields that are flattened in another form than they are held."""
        return {}

    def __repr__(self) -> str:
        names = [name for name in inspect.get_annotations(type(self)) if name[0] != "_"]
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields})"


def is_guarded(node: object) -> bool:
    return isinstance(node, Guarded)
