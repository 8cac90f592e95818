"""`update_rows` in plain JAX, which runs a formula on blocks of rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_pd import _arrays, _xla
from jaxopt_pd._kernels import bag_gradients, chunks, repeats, sums, tables
from jaxopt_pd._kernels.bag_gradients import Pooled
from jaxopt_pd._kernels.repeats import Repeats

# In numbers: the sums of one round, unless there would then be too many rounds.
_ROUND, _MOST_ROUNDS = 2**18, 16


class Plus(NamedTuple):
    """A write that adds to the rows, so that they need not be read."""

    rows: jax.Array


_Carry = tuple[list[Any], Any]  # the written tables, and the results
Write = jax.Array | Plus | None
Formula = Callable[
    [jax.Array, Any, list[jax.Array], list[jax.Array]], tuple[list[Write], Any]
]


class Operands(NamedTuple):
    """The arguments of `update_rows`."""

    ids: jax.Array
    terms: jax.Array | Pooled | None
    per_entry: list[jax.Array]
    repeats: Repeats | None
    tables: list[jax.Array]
    token: jax.Array

    @property
    def vectors(self) -> jax.Array | None:
        return None if self.terms is None else bag_gradients.vectors_of(self.terms)


class Updated(NamedTuple):
    """What `update_rows` gives.

    Attributes:
        ids: Each row once, among -1, in as many entries as were given.
        tables: The new ones, with None for those that were not written.
        results: The formula's, for each of `ids`. Those of padding hold anything.
    """

    ids: jax.Array
    tables: list[Any]
    results: Any


def new_rows(old: jax.Array, change: jax.Array | Plus) -> jax.Array:
    return (old + change.rows if isinstance(change, Plus) else change).astype(old.dtype)


def write_each(given: Operands, ids: jax.Array, writes: list[Write]) -> list[Any]:
    """The new tables, with None for those that are not written."""
    ids = _xla.depend_on(given.token, ids)

    def write(table: jax.Array, change: Write) -> jax.Array | None:
        if isinstance(change, Plus):
            return tables.add_distinct(table, ids, change.rows)
        return None if change is None else tables.put_distinct(table, ids, change)

    return list(map(write, given.tables, writes))


def _on_block(
    formula: Formula,
    given: Operands,
    ids: jax.Array,
    totals: jax.Array | None,
    extras: list[jax.Array],
    is_crossed: bool,
) -> Updated:
    """If it `is_crossed`, each write waits for all outputs, and so for all reads."""
    rows = [tables.read(table, ids) for table in given.tables]
    writes, results = formula(ids, totals, rows, extras)
    ordered = ids
    if is_crossed:
        outputs = jax.tree.leaves((writes, results))
        ordered = _xla.depend_on(_xla.token_of(0.0, *outputs), ids)
    return Updated(ids, write_each(given, ordered, writes), results)


def _on_whole_tables(formula: Formula, given: Operands, num_rows: int) -> Updated:
    """Tables that are no longer than the batch are themselves the block."""
    places = repeats.first_of_each_row(given.ids, num_rows)
    ids, totals = (
        jnp.where(places < len(given.ids), _arrays.positions(num_rows), -1),
        None,
    )
    extras = [tables.gather(x, places) for x in given.per_entry]
    if given.terms is not None and given.vectors is not None:
        zeros = jnp.zeros((num_rows, *given.vectors.shape[1:]), given.vectors.dtype)
        totals = bag_gradients.add_terms(zeros, given.ids, given.terms)
    writes, results = formula(ids, totals, given.tables, extras)
    touched = _xla.depend_on(given.token, ids) >= 0
    new = [
        x if x is None else _arrays.where_rows(touched, new_rows(table, x), table)
        for table, x in zip(given.tables, writes, strict=True)
    ]
    lengthened = functools.partial(_arrays.resize, length=len(given.ids))
    return Updated(lengthened(ids), new, jax.tree.map(lengthened, results))


def _is_whole(given: Operands, num_rows: int) -> bool:
    """Lists whose repeats are known give blocks of one shape, which share code."""
    is_split = any(map(_arrays.explicit_sharding, given.tables))
    return num_rows <= len(given.ids) and given.repeats is None and not is_split


def at_once(
    formula: Formula, given: Operands, num_rows: int, is_crossed: bool = False
) -> Updated:
    """With no loop, as accelerators need."""
    if _is_whole(given, num_rows):
        return _on_whole_tables(formula, given, num_rows)
    found, terms = (
        given.repeats or repeats.find_repeats(given.ids, num_rows),
        given.terms,
    )
    terms = terms.rows() if isinstance(terms, Pooled) else terms
    totals = None if terms is None else sums.sum_repeats(terms, found)
    return _on_block(
        formula, given, found.distinct, totals, given.per_entry, is_crossed
    )


def in_rounds(
    formula: Formula, given: Operands, num_rows: int, is_crossed: bool
) -> Updated:
    """For a CPU, where XLA writes each gather out in full, and large blocks are slow.

    A round takes so many of the distinct ids, and sums all the entries that they have.
    """
    arrays = jax.tree.leaves((given.vectors, given.tables, given.per_entry))
    length, row_size = len(given.ids), max(map(_arrays.row_size, arrays), default=1)
    size = max(_ROUND // max(row_size, 1), -(-length // _MOST_ROUNDS))
    if length <= size or (num_rows <= size and _is_whole(given, num_rows)):
        return at_once(formula, given, num_rows, is_crossed)
    size, chunk = chunks.in_chunks(size, row_size)
    found = given.repeats or repeats.find_repeats(given.ids, num_rows)
    is_first, room = found.distinct >= 0, -(-length // size) * size
    places, count = repeats.compact(is_first, room)
    slots = tables.gather(repeats.running_count(is_first) - 1, found.first, fill=-1)
    distinct = tables.gather(given.ids, places, fill=-1)

    def sums_from(start: jax.Array) -> jax.Array | None:
        terms = given.terms
        return (
            None
            if terms is None
            else bag_gradients.sum_some(terms, slots - start, size)
        )

    @jax.jit
    def on_chunk(start: jax.Array, new: list[Any], totals: jax.Array | None) -> Updated:
        ids, at = (
            lax.dynamic_slice_in_dim(x, start, chunk) for x in (distinct, places)
        )
        if totals is not None:
            totals = lax.dynamic_slice_in_dim(totals, start % size, chunk)
        current = [
            t if x is None else x for t, x in zip(given.tables, new, strict=True)
        ]
        extras = [tables.gather(x, at) for x in given.per_entry]
        return _on_block(
            formula, given._replace(tables=current), ids, totals, extras, is_crossed
        )

    def on_round(first: jax.Array, carry: _Carry) -> _Carry:
        totals = sums_from(first)

        def turn(offset: jax.Array, carry: _Carry) -> _Carry:
            def paste(x: jax.Array, rows: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(x, rows, first + offset, 0)

            _, new, block = on_chunk(first + offset, carry[0], totals)
            return new, jax.tree.map(paste, carry[1], block)

        return _xla.in_steps(jnp.minimum(size, count - first), chunk, turn, carry)

    zero = jnp.int32(0)
    _, like, block = on_chunk.eval_shape(
        zero, given.tables, jax.eval_shape(sums_from, zero)
    )
    new = [
        x if x is None else table for table, x in zip(given.tables, like, strict=True)
    ]
    new, results = _xla.in_steps(
        count, size, on_round, (new, _xla.scratch(block, room))
    )
    return Updated(distinct[:length], new, jax.tree.map(lambda x: x[:length], results))
