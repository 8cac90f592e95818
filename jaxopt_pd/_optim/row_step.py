"""Running our own formulas, which never mix rows and declare their state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._kernels import Pooled
from jaxopt_pd._optim.block import Block, Leaf
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Move
from jaxopt_pd._rows.sparse_rows import SparseRows


class Scale(NamedTuple):
    """The step `factor * g`."""

    factor: jax.Array


Change = jax.Array | Scale | Move
# (g, w, divisor, setting, state) -> (change of w, new state), on a block of rows.
# `w` has the dtype of the table, and `g` at least float32.
Formula = Callable[
    [jax.Array, jax.Array | None, jax.Array | None, Any, list[jax.Array]],
    tuple[Change, list[jax.Array]],
]


class RowStep:
    """A formula as a step on one leaf. Leaves of like shape share its traced code.

    A formula that `only_scales` returns a `Scale`, and reads nothing of `g` but the
    mean of its squares. For bags it then gets rows of one number, with that mean.
    """

    def __init__(self, formula: Formula, *, only_scales: bool = False) -> None:
        self._eager = functools.partial(_step, formula, only_scales)
        # Tables of other lengths still have blocks of one shape.
        self._traced = jax.jit(functools.partial(_step, jax.jit(formula), only_scales))

    def __call__(
        self,
        leaf: Leaf,
        setting: object,
        state: Sequence[jax.Array] = (),
        seed: jax.Array | None = None,
    ) -> tuple[jax.Array | SparseRows, list[jax.Array]]:
        """The update, and the new arrays of `state`, which have a row for each row."""
        # Outside jit, an optimizer that is made anew at each step would compile anew.
        step = self._traced if _checks.is_tracing() else self._eager
        given = leaf.gradient, leaf.block, leaf.param, leaf.divisor
        change, state = step(*given, setting, list(state))
        return leaf.to_update(change, seed), state


def _step(
    formula: Formula,
    only_scales: bool,
    gradient: jax.Array | Merged,
    block: Block,
    table: jax.Array | None,
    divisor: jax.Array | None,
    setting: object,
    state: list[jax.Array],
) -> tuple[jax.Array | Move | Merged, list[jax.Array]]:
    def on_block(
        block: Block, g: jax.Array, divisor: jax.Array | None, state: list[jax.Array]
    ) -> tuple[Change, list[jax.Array]]:
        w = None if table is None else block.gather(table)
        g = g if w is None else g.astype(jnp.promote_types(w.dtype, jnp.float32))
        change, rows = formula(g, w, divisor, setting, list(map(block.gather, state)))
        return change, list(map(block.scatter, state, rows))

    def on_chunk(
        state: list[jax.Array], chunk: Merged, divisor: jax.Array | None
    ) -> tuple[list[jax.Array], jax.Array | Move]:
        g = chunk.rows()
        change, state = on_block(Block.of(chunk), g, divisor, state)
        return state, _multiplied(change, g)

    if not isinstance(gradient, Merged):
        change, state = on_block(block, gradient, divisor, state)
        return _multiplied(change, gradient), state
    if only_scales and isinstance(gradient.values, Pooled):
        sizes = _arrays.over_rows(gradient.values.root_mean_squares(), gradient.sample)
        change, state = on_block(block, sizes, divisor, state)
        assert isinstance(change, Scale)
        factor = change.factor.ravel()
        scaled = gradient.scaled(lambda x: x * factor.astype(x.dtype))
        return scaled, state
    state, change = gradient.in_chunks(on_chunk, state, divisor)
    return gradient.with_values(change), state


def _multiplied(change: Change, g: jax.Array) -> jax.Array | Move:
    return change.factor * g if isinstance(change, Scale) else change
