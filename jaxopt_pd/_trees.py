"""Trees that say something of some leaves of the params, matched by name."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath, keystr

Name = tuple[str, ...]


def name_of(path: KeyPath) -> Name:
    keys = (key for key in path if key != GetAttrKey("value"))
    return tuple(keystr((key,), simple=True) for key in keys)


def dotted(path: KeyPath) -> str:
    return ".".join(name_of(path))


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

    def check_names(self, argument: str, params: object) -> None:
        """Refuses a value for a name that `params` lack."""

        def is_empty(node: object) -> bool:  # as is what optax has masked
            return not jax.tree.leaves(node)

        named = jax.tree.leaves_with_path(params, is_empty)
        paths = [path for path, _ in named]
        empty = [name_of(path) for path, node in named if is_empty(node)]
        for path in self.unused(paths):
            if any(name_of(path)[: len(name)] == name for name in empty):
                continue
            raise ValueError(
                f"{argument} must be a tree like params, or a part of one, got an"
                f" entry for {dotted(path)!r}, which is not among"
                f" {list(map(dotted, paths))}. Nest its keys as params does, as in"
                " {'params': {'user': ...}} for 'params.user'."
            )

    def unused(self, paths: Iterable[KeyPath]) -> list[KeyPath]:
        """Where it holds a value, other than None, for none of `paths`."""
        used = set(map(self.above, paths))
        return [at for at, x in self.given if x is not None and name_of(at) not in used]


def _is_flag(x: object) -> bool:
    is_array = isinstance(x, np.generic | np.ndarray | jax.Array)
    return x.shape == () and x.dtype == bool if is_array else isinstance(x, bool)


def choice(
    name: str, value: object, params: object, *, may_be_partial: bool = False
) -> list[bool]:
    """Reads a tree of booleans, or a function giving one, as a flag for each leaf.

    Leaves that a partial tree does not name are not chosen.
    """
    # An Equinox or NNX module of booleans is callable, yet is the tree itself.
    is_tree = all(map(_is_flag, jax.tree.leaves(value)))
    chosen = value(params) if callable(value) and not is_tree else value
    if not all(map(_is_flag, jax.tree.leaves(chosen))):
        raise ValueError(
            f"{name} must be a tree of booleans like params, or a function of params"
            f" that gives one, got {chosen!r}."
        )
    given = Prefixes(chosen, lambda _: False)
    given.check_names(name, params)
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    flags = list(map(given.at, paths))
    left_out = [dotted(path) for path, x in zip(paths, flags, strict=True) if x is None]
    if left_out and not (may_be_partial and any(flags)):
        wanted = "some leaf as True" if may_be_partial else "every leaf"
        raise ValueError(
            f"{name} must name {wanted}, got {chosen!r}, which leaves out {left_out}."
            " Give True or False for those."
        )
    return list(map(bool, flags))
