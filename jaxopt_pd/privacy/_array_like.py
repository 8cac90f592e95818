"""A base for pytrees that users may treat as the one array that they hold."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _checks


class ReadsAsArray:
    """Every operator and attribute is that of `array`, and gives a plain array."""

    array: Any
    __hash__ = None  # pyright: ignore[reportAssignmentType]

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.array)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object
    ) -> object:
        args = tuple(map(plain, args))
        options = {name: plain(x) for name, x in kwargs.items()}
        if method == "__call__" and any(map(_checks.is_traced, args)):
            return getattr(jnp, ufunc.__name__)(*args, **options)  # array * self
        return getattr(ufunc, method)(*args, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "array":
            raise AttributeError(name)
        return getattr(self.array, name)


def plain(x: Any) -> Any:
    return x.array if isinstance(x, ReadsAsArray) else x


def _forward(name: str) -> None:
    def method(self: ReadsAsArray, *args: object, **kwargs: object) -> object:
        return getattr(self.array, name)(*map(plain, args), **kwargs)

    setattr(ReadsAsArray, name, method)


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_OTHERS = "array getitem iter len neg pos abs invert eq ne lt le gt ge bool int float"
for _name in [*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS.split()]:
    _forward(f"__{_name}__")
