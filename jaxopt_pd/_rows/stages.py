"""How far along a chain an update has come, to refuse a chain in the wrong order.

optax tells a transformation nothing of its neighbours, so ours mark the leaves that
they return. A mark is lost with its leaf, as when a stock transformation replaces it.
Only refusals rest on marks.
"""

import copy
import weakref
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

Leaf = TypeVar("Leaf")
GRADIENT, STEP = "jaxopt_pd.grad", "jaxopt_pd's rule"
FROZEN = "freeze_rows"  # a dense gradient, in which zeros stand for frozen rows
# These act on the step that a rule has made, so each marks a leaf with its name.
AFTER_A_RULE = "average_weights", "renorm_rows", "round_stochastically"
_STAGES = GRADIENT, FROZEN, STEP, *AFTER_A_RULE
_MARKED: weakref.WeakValueDictionary[tuple[int, str], object] = (
    weakref.WeakValueDictionary()
)


def marked(leaf: Leaf, stage: str) -> Leaf:
    """A copy of an array or a `SparseRows`, since the caller may use `leaf` again."""
    with jax.named_scope(stage):
        result = jnp.copy(leaf) if isinstance(leaf, jax.Array) else copy.copy(leaf)
    _MARKED[id(result), stage] = result
    return result  # pyright: ignore[reportReturnType]


def stage_of(leaf: object) -> str | None:
    return next((x for x in _STAGES if _MARKED.get((id(leaf), x)) is leaf), None)


def stage_set_by(eqn: core.JaxprEqn) -> str | None:
    """In a trace a mark is not lost: it is a copy under the name of its stage."""
    scopes = str(eqn.source_info.name_stack) if eqn.primitive.name == "copy" else ""
    return next((stage for stage in _STAGES if scopes.endswith(stage)), None)


def comes_too_early(name: str) -> ValueError:
    return ValueError(
        f"{name} must come after the optimizer in a chain, got it before, where it acts"
        f" on the gradient and not on the step. Write optax.chain(optimizer,"
        f" jaxopt_pd.{name}(...))."
    )


def check_before_a_rule(leaf: object) -> None:
    if (stage := stage_of(leaf)) in AFTER_A_RULE:
        raise comes_too_early(stage)


def check_after_a_rule(leaf: object, name: str) -> None:
    if stage_of(leaf) in (GRADIENT, FROZEN):
        raise comes_too_early(name)
