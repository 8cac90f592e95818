"""Every trick against XLA's optimizer. Each has a test that fails without it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks

Carry = TypeVar("Carry")


def token_of(x: ArrayLike, *others: jax.Array) -> jax.Array:
    """A boolean that cannot be known before these are, to give to `depend_on`."""
    tokens = (jnp.any(other == 1) for other in others)
    return functools.reduce(jnp.logical_or, tokens, jnp.isnan(x))


def depend_on(token: ArrayLike, ids: jax.Array) -> jax.Array:
    """Returns `ids`, made to depend on `token`, whatever its value.

    XLA copies a table unless every read of it is ordered before the scatter into it,
    and only a true dependency orders them. No id of a row reaches either limit.
    """
    limit = jnp.where(token, _checks.MAX_ROWS, _checks.MAX_ROWS + 1)
    return jnp.minimum(ids, limit.astype(jnp.int32))


def only_if(
    is_needed: jax.Array, write: Callable[[jax.Array], jax.Array], table: jax.Array
) -> jax.Array:
    """Returns `write(table)`, which changes nothing unless it `is_needed`.

    A write of ids that are all padding waits for no read, so XLA would copy the table
    for it. It does drop a branch that is never taken.
    """
    return lax.cond(is_needed, write, lambda table: table, table)


@custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """For `only_if`. A condition that `vmap` maps would choose between whole tables."""
    return flags.any()


any_in_batch.def_vmap(lambda size, is_mapped, flags: (any_in_batch(flags), False))


def compute_once(x: jax.Array, other: jax.Array) -> jax.Array:
    """Returns `x`, divided by a 1 that depends on `other`, or NaN where `other` is.

    XLA computes a cheap-looking `x` again for each use, but never repeats a division.
    """
    return x / jnp.where(jnp.isnan(other), other, 1)


def compute_ids_once(ids: jax.Array, other: jax.Array) -> jax.Array:
    """`compute_once` for ids. `other` is any id, or -1."""
    return lax.div(ids, jnp.where(other < -1, other, 1))


def read_once(x: jax.Array) -> jax.Array:
    """Returns the floats `x`, each divided by a 1 that depends on it.

    XLA would read a table again for each use of a few of its numbers, and a read that
    no token waits for makes it copy the table.
    """
    return x / depend_on(jnp.isnan(x), jnp.int32(1)).astype(x.dtype)


def rows_or_minus_zero(touched: jax.Array, step: jax.Array) -> jax.Array:
    """Adding minus zero changes no bit of any weight; plus zero would change -0.0.

    If no row can be touched, XLA sees through this select, and leaves the table alone.
    It does not see through the broadcast inside `jnp.where`.
    """
    mask = jnp.broadcast_to(_arrays.over_rows(touched, step), step.shape)
    return lax.select(mask, step, jnp.full_like(step, -0.0))


def scratch(blocks: Any, length: int) -> Any:
    """Arrays of so many rows like those of `blocks`, to be overwritten.

    XLA would make equal ones once, and then copy them.
    """
    each, tree = jax.tree.flatten(blocks)
    return tree.unflatten(
        jnp.full((length, *x.shape[1:]), n, x.dtype) for n, x in enumerate(each, 1)
    )


def unknown(x: jax.Array) -> jax.Array:
    """Returns `x`. From a constant that fills a table, XLA computes as it compiles."""
    return lax.optimization_barrier(x)


def shard_like(table: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `x`, which has a row for each of `table`, split over devices as it is.

    Under automatic mesh axes a sharding cannot be read, only inherited. The compiler
    spreads it through this select, whose first branch is never taken. With a known fill
    equal to `x`, that of the TPU would drop the select before it had done so.
    """
    source = table != 0 if jnp.shape(table) == x.shape else _arrays.any_in_row(table)
    never, fill = unknown(jnp.zeros((), bool)), unknown(jnp.zeros((), x.dtype))
    return jnp.where(_arrays.over_rows(never & source, x), fill, x)


def in_steps(
    count: ArrayLike, size: int, turn: Callable[[jax.Array, Carry], Carry], carry: Carry
) -> Carry:
    """Runs `turn(start, carry)` for each `start` in `range(0, count, size)`.

    It counts turns by ones. XLA drops a loop from 0 to a known 1 in longer strides.
    """
    turns = (jnp.asarray(count) + size - 1) // size
    return _arrays.while_loop(
        lambda x: x[0] < turns,
        lambda x: (x[0] + 1, turn(x[0] * size, x[1])),
        (jnp.int32(0), carry),
    )[1]
