"""Running our own formulas, which never mix rows and declare their state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _checks, _kernels
from jaxopt_pd._optim.block import Block, Leaf, sums_at
from jaxopt_pd._rows import merged, sparse_rows
from jaxopt_pd._rows.entries import Terms
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Move
from jaxopt_pd._rows.sparse_rows import SparseRows

Change = jax.Array | Move
# (g, w, divisor, setting, state) -> (change of w, new state), on a block of rows.
# `w` has the dtype of the table, and `g` at least float32.
Formula = Callable[
    [jax.Array, jax.Array | None, jax.Array | None, Any, list[jax.Array]],
    tuple[Change, list[jax.Array]],
]


class RowStep:
    """A formula as a step on one leaf. Leaves of like shape share its traced code."""

    def __init__(self, formula: Formula) -> None:
        def promoted(g: jax.Array, w: jax.Array | None, *rest: Any) -> Any:
            g = g if w is None else g.astype(jnp.promote_types(w.dtype, jnp.float32))
            return formula(g, w, *rest)

        self._eager = _ways_of(promoted)
        # Tables of other lengths still have rows of one shape.
        on_block, on_rows = _ways_of(jax.jit(promoted))
        self._traced = (
            jax.jit(on_block),
            jax.jit(on_rows, static_argnames=("num_rows", "applies")),
        )

    def __call__(
        self,
        leaf: Leaf,
        setting: object,
        state: Sequence[jax.Array] = (),
        seed: jax.Array | None = None,
    ) -> tuple[jax.Array | SparseRows, list[jax.Array]]:
        """The update, and the new arrays of `state`, which have a row for each row."""
        # Outside jit, an optimizer that is made anew at each step would compile anew.
        is_tracing, rows, table = _checks.is_tracing(), leaf.source, leaf.param
        on_block, on_rows = self._traced if is_tracing else self._eager
        if not isinstance(rows, SparseRows):
            given = leaf.gradient, leaf.block, table, leaf.divisor_of_block()
            change, state = on_block(*given, setting, list(state))
            return leaf.to_update(change, seed), list(state)

        shortcuts, terms = sparse_rows.shortcuts_of(rows), sparse_rows.terms_of(rows)
        divisor, listed = leaf.divisor, None
        if isinstance(divisor, SparseRows):
            ids = terms.ids if terms.repeats is None else terms.repeats.distinct
            divisor, listed = None, sums_at(ids, divisor, terms.route)
        seed = jnp.asarray(shortcuts.seed) if seed is None else seed
        # A gradient that may have been replaced by zeros carries no token to wait for.
        applies = is_tracing and table is not None and shortcuts.is_written is None
        change, state, new = on_rows(
            terms,
            table,
            (divisor, listed),
            setting,
            list(state),
            seed,
            shortcuts.token,
            num_rows=rows.num_rows,
            applies=applies and jnp.issubdtype(jnp.result_type(table), jnp.inexact),
        )
        applied = (
            None if table is None or new is None else sparse_rows.Applied.of(table, new)
        )
        parts = [change.astype(rows.dtype)]
        return sparse_rows.with_parts(rows, parts, seed=seed, applied=applied), list(
            state
        )


def _ways_of(formula: Formula) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return functools.partial(_on_block, formula), functools.partial(_on_rows, formula)


def _on_block(
    formula: Formula,
    g: jax.Array,
    block: Block,
    w: jax.Array | None,
    divisor: jax.Array | None,
    setting: object,
    state: list[jax.Array],
) -> tuple[Change, list[jax.Array]]:
    w = w if w is None else jnp.asarray(w)
    change, new = formula(g, w, divisor, setting, list(map(jnp.asarray, state)))
    return change, list(map(block.scatter, state, new))


def _on_rows(
    formula: Formula,
    terms: Terms,
    table: jax.Array | None,
    divisors: tuple[jax.Array | None, jax.Array | None],
    setting: object,
    state: list[jax.Array],
    seed: jax.Array,
    token: ArrayLike,
    *,
    num_rows: int,
    applies: bool,
) -> tuple[Merged, list[jax.Array], jax.Array | None]:
    """The change, the new state and, if it `applies` the change, the new table.

    Of the `divisors`, the first is a scalar or a table, and the second is by entry.
    """
    divisor, listed = divisors
    by_row = divisor if divisor is not None and divisor.ndim else None
    tables, tree = jax.tree.flatten((state, table, by_row))

    def on_rows(
        ids: jax.Array, g: jax.Array, rows: list[jax.Array], extras: list[jax.Array]
    ) -> tuple[list[_kernels.Write], Change]:
        old, w, own = tree.unflatten(rows)
        if own is None and divisor is not None:
            own = jnp.full(ids.shape, divisor)
        change, new = formula(g, w, extras[0] if extras else own, setting, old)
        writes: list[_kernels.Write] = [*map(jnp.astype, new, (x.dtype for x in old))]
        writes += [merged.write_of(change, w, ids, seed)] if applies else []
        return writes + [None] * (len(rows) - len(writes)), change

    ids, new, change = terms.update(
        on_rows, tables, jax.tree.leaves(listed), num_rows=num_rows, token=token
    )
    return Merged(ids, change), new[: len(state)], new[len(state)] if applies else None
