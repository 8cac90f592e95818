"""Holding a state against the one that was expected, by the names of its leaves.

Containers do not count. A restored tuple may be a list, and Flax NNX puts arrays in
variables, and turns a named tuple within a variable into a sorted dict.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath, keystr

Tree = TypeVar("Tree")
Name = tuple[str, ...]
_REINIT = "Call tx.init(params), or restore the state that was saved with these params."


def name_of(path: KeyPath) -> Name:
    keys = (key for key in path if key != GetAttrKey("value"))
    return tuple(keystr((key,), simple=True) for key in keys)


class Prefixes:
    """A tree like params, or a prefix of it. None is a value like any other."""

    def __init__(self, tree: object, is_leaf: Callable[[object], bool]) -> None:
        self.given = jax.tree.leaves_with_path(tree, lambda x: x is None or is_leaf(x))
        self._by_name = {name_of(path): value for path, value in self.given}

    def above(self, path: KeyPath) -> Name | None:
        name = name_of(path)
        prefixes = (name[:n] for n in range(len(name) + 1))
        return next((prefix for prefix in prefixes if prefix in self._by_name), None)

    def covers(self, path: KeyPath) -> bool:
        return self.above(path) is not None

    def at(self, path: KeyPath) -> Any:
        """The value at or above `path`, or None if there is none."""
        prefix = self.above(path)
        return None if prefix is None else self._by_name[prefix]

    def unused(self, paths: Iterable[KeyPath]) -> list[KeyPath]:
        """Where it holds a value, other than None, for none of `paths`."""
        used = set(map(self.above, paths))
        return [at for at, x in self.given if x is not None and name_of(at) not in used]


def _names(tree: object) -> list[Name]:
    return [name_of(path) for path, _ in jax.tree.leaves_with_path(tree)]


def has_names_of(tree: object, other: object) -> bool:
    return sorted(_names(tree)) == sorted(_names(other))


def check_names(state: optax.OptState, expected: object) -> None:
    if isinstance(state, dict | list) and hasattr(expected, "_fields"):
        raise TypeError(
            f"state must be a {type(expected).__name__}, got a {type(state).__name__}."
            " Restore a checkpoint into a target, such as tx.init(params)."
        )
    given, wanted = _names(state), _names(expected)
    if sorted(given) != sorted(wanted):
        extra = [".".join(name) for name in given if name not in wanted]
        lacking = [".".join(name) for name in wanted if name not in given]
        raise ValueError(
            "state was made for other params, or by another optimizer: it has"
            f" {extra} and lacks {lacking}. {_REINIT}"
        )


def recast(tree: object, like: Tree) -> Tree:
    """The leaves of `tree` in the containers of `like`, which has the same names."""
    given, wanted, leaves = _names(tree), _names(like), jax.tree.leaves(tree)
    if given != wanted:
        by_name = dict(zip(given, leaves, strict=True))
        leaves = [by_name[name] for name in wanted]
    return jax.tree.structure(like).unflatten(leaves)


def checked(
    state: optax.OptState, expected: Tree, *, may_be_shorter: bool = False
) -> Tree:
    """`recast`, for a state whose leaves must have the shapes of `expected`."""
    check_names(state, expected)
    result = recast(state, expected)
    named = jax.tree.leaves_with_path(result)
    for (path, leaf), other in zip(named, jax.tree.leaves(expected), strict=True):
        shape, wanted = np.shape(leaf), np.shape(other)
        is_shorter = () < shape < wanted and shape[1:] == wanted[1:]
        if shape != wanted and not (is_shorter and may_be_shorter):
            grow = " If the table has grown, call grow_state(tx, params, state)."
            raise ValueError(
                f"state{keystr(path)} has shape {shape}, where these params need"
                f" {wanted}. {_REINIT}{grow if is_shorter else ''}"
            )
    return result
