"""Running our own formulas, which never mix rows and declare their state."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._kernels import Pooled
from jaxopt_pd._optim.block import Block, Leaf
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Move
from jaxopt_pd._rows.sparse_rows import SparseRows


class Scale(NamedTuple):
    """The step `factor * g`. With one factor a row, a bag's gradient stays a bag."""

    factor: jax.Array


Change = jax.Array | Scale | Move
# (g, w, divisor, setting, state) -> (change of w, new state), on a block of rows
Formula = Callable[
    [jax.Array, jax.Array | None, jax.Array | None, ArrayLike, list[jax.Array]],
    tuple[Change, list[jax.Array]],
]


class RowStep:
    """A formula as a step on one leaf. Leaves of like shape share its traced code."""

    def __init__(self, formula: Formula) -> None:
        self._eager = functools.partial(_step, formula)
        # Tables of other lengths still have blocks of one shape.
        self._traced = jax.jit(functools.partial(_step, jax.jit(formula)))

    def __call__(
        self, leaf: Leaf, setting: ArrayLike, state: Sequence[jax.Array] = ()
    ) -> tuple[jax.Array | SparseRows, list[jax.Array]]:
        """The update, and the new arrays of `state`, which have a row for each row."""
        # Outside jit, an optimizer that is made anew at each step would compile anew.
        step = self._traced if _checks.is_tracing() else self._eager
        given = leaf.gradient, leaf.block, leaf.param, leaf.divisor
        change, state = step(*given, setting, list(state))
        return leaf.to_update(change), state


def _step(
    formula: Formula,
    gradient: jax.Array | Merged,
    block: Block,
    table: jax.Array | None,
    divisor: jax.Array | None,
    setting: ArrayLike,
    state: list[jax.Array],
) -> tuple[jax.Array | Merged, list[jax.Array]]:
    def on_block(
        block: Block,
        g: jax.Array,
        divisor: jax.Array | None,
        state: list[jax.Array],
    ) -> tuple[Change, list[jax.Array]]:
        w = None if table is None else _arrays.widen(block.gather(table))
        g = g if w is None else g.astype(w.dtype)
        change, rows = formula(g, w, divisor, setting, list(map(block.gather, state)))
        is_pooled = isinstance(gradient, Merged) and isinstance(gradient.values, Pooled)
        if isinstance(change, Scale) and not (
            is_pooled and _arrays.row_size(change.factor) == 1
        ):
            change = change.factor * g
        return change, list(map(block.scatter, state, rows))

    if not isinstance(gradient, Merged):
        change, state = on_block(block, gradient, divisor, state)
        assert not isinstance(change, Scale)
        return change.difference() if isinstance(change, Move) else change, state

    def on_chunk(
        state: list[jax.Array], chunk: Merged, divisor: jax.Array | None
    ) -> tuple[list[jax.Array], Change]:
        change, state = on_block(Block.of(chunk), chunk.rows(), divisor, state)
        if isinstance(change, Scale):
            change = Scale(jnp.broadcast_to(change.factor.ravel(), chunk.ids.shape))
        return state, change

    state, change = gradient.in_chunks(on_chunk, state, divisor)
    if isinstance(change, Scale):
        pooled = gradient.values
        assert isinstance(pooled, Pooled)
        weights = pooled.weights * change.factor.astype(pooled.weights.dtype)
        return gradient.with_values(pooled._replace(weights=weights)), state
    return gradient.with_values(change), state
