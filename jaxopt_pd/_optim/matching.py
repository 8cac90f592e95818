"""Holding a state against the one that was expected, by the names of its leaves.

Containers do not count. A restored tuple may be a list, and Flax NNX puts arrays in
variables, and turns a named tuple within a variable into a sorted dict.
"""

from typing import TypeVar

import jax
import numpy as np
import optax
from jax.tree_util import keystr

from jaxopt_pd._trees import Name, name_of

Tree = TypeVar("Tree")
_REINIT = "Call tx.init(params), or restore the state that was saved with these params."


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
