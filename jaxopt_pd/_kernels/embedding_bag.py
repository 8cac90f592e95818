"""Summing bags of rows, without an array of all the rows.

It is a primitive, so that `grad` sees one read of the table, under `vmap` too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, cast

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, mlir
from jax.typing import DTypeLike

from jaxopt_pd import _arrays
from jaxopt_pd._kernels import bag_gradients, chunks, primitive, sums, tables
from jaxopt_pd._kernels.compiled import calls, choice, derived
from jaxopt_pd._kernels.routing import operations as routed
from jaxopt_pd._kernels.routing.route import Route

Read = Callable[[jax.Array], jax.Array]


class _Options(TypedDict):
    fill: float | None
    casts: tuple[DTypeLike, ...]


def pool(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None = None,
    offsets: jax.Array | None = None,
    *,
    fill: float | None = 0.0,
    casts: tuple[DTypeLike, ...] = (),
) -> jax.Array:
    """The weighted sum of rows over the last axis of `ids`, in at least float32.

    Padding reads as for `gather`, and each row goes through `casts` as it is read. With
    `offsets`, the ids are flat, and each bag starts at one of those.
    """
    if offsets is not None and weights is None:
        weights = jnp.ones_like(ids, jnp.float32)
    operands = [x for x in (table, ids, weights, offsets) if x is not None]
    operands = [_arrays.vary(x, _arrays.axes_of(operands)) for x in operands]
    return pool_p.bind(*operands, fill=fill, casts=casts)


def bag_of_each(offsets: jax.Array, length: int) -> jax.Array:
    """For each of so many flat ids, the number of its bag."""
    blank = jnp.zeros(length, jnp.int32)
    return jnp.cumsum(tables.add(blank, offsets, jnp.ones_like(offsets))) - 1


def pool_from(
    read: Read,
    ids: jax.Array,
    weights: jax.Array | None,
    offsets: jax.Array | None = None,
    *,
    by_column: bool,
) -> jax.Array:
    """`pool` for any function from ids to rows. `by_column` loops over the bag."""

    def terms(ids: jax.Array, weights: jax.Array | None) -> jax.Array:
        rows = _arrays.widen(read(ids))
        if weights is None:
            return rows
        return rows * _arrays.over_rows(weights.astype(rows.dtype), rows)

    if offsets is not None:
        bags, order = bag_of_each(offsets, len(ids)), _arrays.positions(len(ids))
        return sums.sum_by(terms(ids, weights), bags, len(offsets), order)
    if not by_column or ids.shape[-1] < 2:
        return terms(ids, weights).sum(axis=ids.ndim - 1)
    columns = jax.tree.map(_columns, (ids, weights))
    first, rest = (
        jax.tree.map(lambda x, s=s: x[s], columns) for s in (0, slice(1, None))
    )
    return lax.scan(lambda total, x: (total + terms(*x), None), terms(*first), rest)[0]


def _columns(x: jax.Array) -> jax.Array:
    x = _arrays.replicated(x) if jax.typeof(x).sharding.spec[-1] else x
    return jnp.moveaxis(x, -1, 0)


def _reader(table: jax.Array, fill: float | None, casts: tuple[DTypeLike, ...]) -> Read:
    def read(ids: jax.Array) -> jax.Array:
        rows = routed.fetch(table, ids, Route.of(table), fill=fill)
        return functools.reduce(jnp.astype, casts, rows)

    return read


def pool_at_once(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None = None,
    offsets: jax.Array | None = None,
    **options: Unpack[_Options],
) -> jax.Array:
    return pool_from(_reader(table, **options), ids, weights, offsets, by_column=False)


def _in_pieces(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None = None,
    offsets: jax.Array | None = None,
    **options: Unpack[_Options],
) -> jax.Array:
    if offsets is None or options["casts"] or options["fill"] != 0:
        return pool_from(
            _reader(table, **options), ids, weights, offsets, by_column=True
        )
    bags = jnp.where(
        _arrays.in_range(ids, len(table)), bag_of_each(offsets, len(ids)), -1
    )
    zeros = _arrays.widen(jnp.zeros((len(offsets), *table.shape[1:]), table.dtype))
    return bag_gradients.add_terms(
        zeros, bags, bag_gradients.Pooled(ids, weights, table)
    )


def _by_kernel(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None = None,
    offsets: jax.Array | None = None,
    **options: Unpack[_Options],
) -> jax.Array:
    fill, shape = options["fill"], ids.shape[:-1] if offsets is None else offsets.shape
    calls.require(offsets is None or fill == 0)
    flat = (ids if fill is not None else ids.clip(0, len(table) - 1)).ravel()
    factors = None if weights is None else weights.astype(jnp.float32).ravel()
    result = derived.pool(
        table, flat, factors, offsets, num_bags=math.prod(shape), casts=options["casts"]
    ).reshape(shape + table.shape[1:])
    if not fill:
        return result
    # The kernel leaves padding out.
    filled = jnp.asarray(fill, table.dtype) * (1 if weights is None else weights)
    filled = jnp.where(_arrays.in_range(ids, len(table)), 0, filled).astype(
        result.dtype
    )
    return result + _arrays.over_rows(filled.sum(-1), result)


def _on_a_cpu(
    context: mlir.LoweringRuleContext, **options: Unpack[_Options]
) -> Callable[..., jax.Array]:
    table, ids = (cast(jax.core.ShapedArray, x) for x in context.avals_in[:2])
    row_size = math.prod(table.shape[1:])
    way = functools.partial(pool_at_once, **options)
    # For a loop or a kernel, XLA would compute all of a table that is itself computed.
    is_long = chunks.is_worth_chunks(ids.size, row_size) and ids.shape[-1] > 1
    if is_long and not Route.of(table):
        ways = (functools.partial(x, **options) for x in (_by_kernel, _in_pieces))
        way = choice.first_that_runs(context, *ways)
    return way


@functools.partial(jax.jit, static_argnames=("fill", "casts"))
def _jitted(*operands: jax.Array, **options: Unpack[_Options]) -> jax.Array:
    return pool_p.bind(*operands, **options)


def _eagerly(*operands: jax.Array, **options: Unpack[_Options]) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted(*operands, **options)


def _result_type(
    *types: jax.core.ShapedArray, **options: Unpack[_Options]
) -> jax.core.AbstractValue:
    traced = jax.make_jaxpr(functools.partial(pool_at_once, **options))(*types)
    return traced.out_avals[0]


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    **options: Unpack[_Options],
) -> tuple[jax.Array, int]:
    if axes[0] is not None or len(operands) > 3:  # A stack of tables, or offsets.
        each = functools.partial(pool_at_once, **options)
        return jax.vmap(each, tuple(axes))(*operands), 0
    leading = jax.vmap(lambda *xs: xs, tuple(axes[1:]))(*operands[1:])
    return pool_p.bind(operands[0], *leading, **options), 0


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | ad.Zero],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]:
    (table, ids, *weights), terms = primals, []
    if not isinstance(tangents[0], ad.Zero):
        fill = None if options["fill"] is None else 0.0
        linear = _Options(fill=fill, casts=options["casts"])
        terms.append(pool_at_once(tangents[0], ids, *weights, **linear))
    if weights and not isinstance(tangents[2], ad.Zero):
        terms.append(pool_p.bind(table, ids, tangents[2], *weights[1:], **options))
    return pool_p.bind(*primals, **options), functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: jax.Array, *operands: Any, **options: Unpack[_Options]
) -> list[jax.Array | None]:
    (table, ids, *weights), cotangent = operands, ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(table):
        zeros = ad.zeros_like_aval(table.aval)
        _, pull_back = jax.vjp(
            lambda x: pool_at_once(x, ids, *weights, **options), zeros
        )
        return [*pull_back(cotangent), *[None] * len(operands[1:])]
    read = _reader(table, **options)

    def products(ids: jax.Array, vectors: jax.Array) -> jax.Array:
        terms = _arrays.widen(read(ids)) * vectors
        return terms.sum(axis=tuple(range(ids.ndim, terms.ndim)))

    if offsets := weights[1:]:
        vectors = tables.gather(cotangent, bag_of_each(offsets[0], len(ids)))
        return [None, None, products(ids, vectors).astype(weights[0].aval.dtype), None]
    if Route.of(table):
        each = products(ids, jnp.expand_dims(cotangent, ids.ndim - 1))
        return [None, None, each.astype(weights[0].aval.dtype)]
    columns = lax.map(lambda column: products(column, cotangent), _columns(ids))
    return [None, None, jnp.moveaxis(columns, 0, -1).astype(weights[0].aval.dtype)]


pool_p = primitive.define(
    "pool",
    multiple_results=False,
    eagerly=_eagerly,
    result_type=_result_type,
    on_a_cpu=_on_a_cpu,
    elsewhere=lambda _, **options: functools.partial(pool_at_once, **options),
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
