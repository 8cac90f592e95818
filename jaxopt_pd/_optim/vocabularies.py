"""Which tables of the params take their rows from which vocabulary."""

from collections.abc import Collection
from typing import NamedTuple, Protocol, Self, runtime_checkable

import jax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from jaxopt_pd import _trees
from jaxopt_pd._types import TreeDef


@runtime_checkable
class Vocabulary(Protocol):
    @property
    def ids(self) -> jax.Array: ...

    @property
    def is_held(self) -> jax.Array: ...

    def grow(self, num_rows: int) -> Self: ...

    def _after_shrink(
        self, is_evicted: jax.Array, is_shown: jax.Array, steps: ArrayLike
    ) -> Self: ...


class Use(NamedTuple):
    path: KeyPath
    vocabulary: Vocabulary
    tables: list[KeyPath]


def _is_vocabulary(node: object) -> bool:
    return isinstance(node, Vocabulary)


def uses(
    given: object, tables: Collection[KeyPath], kind: str
) -> tuple[list[Use], TreeDef]:
    """Each vocabulary in `given`, a tree like params, with the tables under it."""
    named, tree = jax.tree.flatten_with_path(given, is_leaf=_is_vocabulary)
    found, prefixes = [], _trees.Prefixes(given, _is_vocabulary)
    for path, vocabulary in named:
        under = [x for x in tables if prefixes.above(x) == _trees.name_of(path)]
        if not under or not _is_vocabulary(vocabulary):
            raise ValueError(
                "vocabulary must be a Vocabulary, or a tree like params with one for"
                f" each {kind}, got {type(vocabulary).__name__} at"
                f" vocabulary{keystr(path)}. Pass, say, {{'table': vocabulary}}."
            )
        found.append(Use(path, vocabulary, under))
    return found, tree
