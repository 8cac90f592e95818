"""The mask of a plan's batch, by which an update knows that batch.

Each step of a run has a 32-bit tag, which follows from the run's key. The sampler deals
it out in random shares, one for each line of the batch, padding included. The shares
travel with the mask, through pieces and devices, and are added up with the gradients.
They come to the tag again only if each line of that very batch was clipped once.

No share depends on the data, or on which lines are padding.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd.privacy._array_like import ReadsAsArray, plain

# These only move entries, so the shares move with them.
_METHODS = "copy flatten ravel repeat reshape squeeze swapaxes take transpose".split()
_FUNCTIONS = {
    *_METHODS,
    *"array_split concatenate expand_dims hsplit pad split stack tile vsplit".split(),
}


class Mask(ReadsAsArray):
    """Booleans that are False for padding, each with its share of the step's tag."""

    shares: Any

    def __getitem__(self, index: object) -> Any:
        index = tuple(map(plain, index)) if isinstance(index, tuple) else plain(index)
        part = self.array[index]
        return of(part, self.shares[index]) if part.ndim else part

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self.array)))

    def __and__(self, other: Any) -> Any:
        """Leaving more examples out is harmless, so the result is still the batch's."""
        both = self.array & plain(other)
        return of(both, self.shares) if both.shape == self.array.shape else both

    def __reduce__(self) -> tuple[Any, ...]:
        return of, (self.array, self.shares)

    def __repr__(self) -> str:
        return f"Mask({self.array!r})"


class _HostMask(Mask, np.ndarray):  # pyright: ignore[reportIncompatibleMethodOverride]
    """JAX and pandas take no other pytree than an `ndarray` as an index."""

    def __array_finalize__(self, _: object) -> None:
        # Whatever else NumPy derives from a mask has no shares, and is a plain array.
        self.array, self.shares = self.view(np.ndarray), None

    def __getitem__(self, index: object) -> Any:
        return self.array[index] if self.shares is None else super().__getitem__(index)

    def __array_function__(
        self, function: Callable[..., Any], _: object, args: Any, kwargs: Any
    ) -> Any:
        def call_on(field: str) -> object:
            given, options = jax.tree.map(
                lambda x: getattr(x, field) if isinstance(x, Mask) else x,
                (args, kwargs),
                is_leaf=lambda x: isinstance(x, Mask),
            )
            return function(*given, **options)

        moved = jax.tree.leaves(args[:1], is_leaf=lambda x: isinstance(x, Mask))
        if function.__name__ in _FUNCTIONS and all(map(_has_shares, moved)):
            return jax.tree.map(of, call_on("array"), call_on("shares"))
        return call_on("array")


def of(array: Any, shares: Any, kind: type[Mask] = Mask) -> Any:
    """Leaves that are no arrays, such as shardings, keep the `kind` of their tree."""
    if shares is None:
        return array
    if isinstance(array, np.ndarray):
        mask = array.view(_HostMask)
    elif kind is Mask or isinstance(array, jax.Array | np.generic):
        mask = Mask()
    else:
        mask = np.empty(0, object).view(_HostMask)
    mask.array, mask.shares = array, shares
    return mask


def _moving(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: jax.tree.map(
        lambda x: getattr(x, name)(*args, **kwargs), self
    )


for _name in _METHODS:
    setattr(Mask, _name, _moving(_name))
for _kind in (Mask, _HostMask):
    jax.tree_util.register_pytree_node(
        _kind,
        lambda mask: ((mask.array, mask.shares), None),
        lambda _, leaves, kind=_kind: of(*leaves, kind=kind),
    )


def _has_shares(node: object) -> bool:
    return isinstance(node, Mask) and node.shares is not None


def dealt(is_real: np.ndarray, tag: np.ndarray) -> Mask:
    """A mask whose lines' shares add up to `tag`.

    A user's share is the exclusive or along the line. That is no sum, so examples that
    are clipped apart do not add up to it.
    """
    words = np.random.PCG64(int(tag)).random_raw(is_real.size).astype(np.uint32)
    shares = words.reshape(len(is_real), -1)
    lines = np.bitwise_xor.reduce(shares, axis=1)
    shares[:1, 0] ^= lines[:1] ^ (tag - lines[1:].sum(keepdims=True, dtype=np.uint32))
    is_real.flags.writeable = False
    return of(is_real, shares.reshape(is_real.shape))


def checked(mask: Any, shape: tuple[int, ...]) -> Any:
    """`mask`, of JAX arrays. `shape` is that of the examples, or users and examples."""
    array = jnp.asarray(plain(mask))
    if array.dtype != bool or array.shape != shape:
        unit = "example" if len(shape) == 1 else "user and example"
        raise ValueError(
            f"mask must be None or one boolean per {unit}, shape {shape}, got"
            f" {array.dtype} of shape {array.shape}. Pass the mask that came with this"
            " batch."
        )
    return of(array, jnp.asarray(mask.shares)) if _has_shares(mask) else array


def of_users(mask: jax.Array | Mask) -> jax.Array | Mask:
    """One entry for each line of examples."""
    if isinstance(mask, Mask):
        return of(mask.array.any(1), jax.lax.reduce_xor(mask.shares, (1,)))
    return mask.any(1)


def tag_of(masks: list[Any]) -> jax.Array | None:
    """The sum of the shares, on which all must agree. None unless all are a plan's."""
    if not all(map(_has_shares, masks)):
        return None
    shares, *others = (jnp.asarray(mask.shares) for mask in masks)
    for other in others:
        shares = jnp.where(other == shares, shares, 0)
    return shares.sum(dtype=jnp.uint32)
