"""Pytrees that stock transformations cannot compute on by accident.

`jax.tree.map` would scale ids as readily as values. So each node here has a leaf of
random keys, on which JAX refuses all arithmetic. JAX's errors print either the key's
dtype or the node's class, so both are made to spell out the fix.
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
    raise TypeError(
        "This leaf only looks like a random key, and gives no random numbers. Make a"
        " key with jax.random.key."
    )


def refusing_key_type(name: str, advice: str, num_words: int = 1) -> object:
    return jax.extend.random.define_prng_impl(
        key_shape=(num_words,),
        seed=_never_drawn,
        split=_never_drawn,
        random_bits=_never_drawn,
        fold_in=_never_drawn,
        name=name,
        tag=f"{name}: {advice}",
    )


class Refusing(metaclass=Advising):
    """Base of the pytrees that stand for one leaf of the params."""

    # NumPy then leaves `array + node` to the node's __radd__.
    __array_ufunc__ = None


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


class Guarded(Refusing):
    """Its guard is one more leaf, which is empty. Annotated names are the fields."""

    def __init_subclass__(cls, *, advice: str, static: tuple[str, ...] = ()) -> None:
        cls.advice = advice
        cls._key_type = refusing_key_type(cls.__name__, advice)
        fields = [name for name in inspect.get_annotations(cls) if name not in static]
        fields += ["_tripwire", "_guard"]

        def flatten(
            node: Guarded,
        ) -> tuple[list[tuple[Hashable, object]], tuple[Hashable, ...]]:
            wire = _Tripwire.in_place_of(node._tripwire, repr(cls))
            key, values = jax.tree_util.GetAttrKey, vars(node) | {"_tripwire": wire}
            children = [(key(name), values[name]) for name in fields]
            return children, tuple(values[name] for name in static)

        def unflatten(
            constants: tuple[Hashable, ...], children: Iterable[object]
        ) -> Guarded:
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

    def __repr__(self) -> str:
        names = [name for name in inspect.get_annotations(type(self)) if name[0] != "_"]
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields})"


def is_guarded(node: object) -> bool:
    return isinstance(node, Refusing)
