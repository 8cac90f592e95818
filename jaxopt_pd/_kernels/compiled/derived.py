"""The kernels that are derived from a JAX function of one row.

Such a function takes and gives arrays with one row. Where it cannot be derived, these
raise `Unavailable`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from jax.typing import DTypeLike

from jaxopt_pd._kernels.compiled import calls, choice
from jaxopt_pd._kernels.compiled.calls import Shape, require
from jaxopt_pd._kernels.compiled.formulas import Loop, Port, Role, Terms

OnRow = Callable[..., Sequence[jax.Array]]
_CACHE_BYTES = 2**19


class Input(NamedTuple):
    role: Role
    array: jax.Array  # for an id or a sum, those of which it is made
    size: int = 1  # rows at a time


def _one_row(role: Role, array: jax.Array, size: int = 1) -> Any:
    kind: Any = jax.typeof(array)
    if role == Role.SHARED:
        return kind
    dtype = jnp.float32 if role == Role.SUM else kind.dtype
    return kind.update(shape=(size, *kind.shape[1:]), dtype=np.dtype(dtype))


def _place(operands: list[jax.Array], array: jax.Array | None) -> int:
    """Makes `array` an operand, and gives its position, or -1 for None."""
    if array is None:
        return -1
    if not any(x is array for x in operands):
        operands.append(array)
    return next(i for i, x in enumerate(operands) if x is array)


def _derive(
    function: OnRow, inputs: Sequence[Input], operands: list[jax.Array]
) -> tuple[core.ClosedJaxpr, tuple[Port, ...]]:
    """The formula and its inputs. Only the arrays that it needs become operands."""
    traced = jax.make_jaxpr(function)(*(_one_row(*x) for x in inputs))
    jaxpr, used = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    require(not jaxpr.effects)
    ports = tuple(
        Port(role, -1 if role == Role.ID else _place(operands, array))
        for (role, array, _), is_used in zip(inputs, used, strict=True)
        if is_used
    )
    return core.ClosedJaxpr(jaxpr, traced.consts), ports


def _terms(
    vectors: jax.Array | None,
    operands: list[jax.Array],
    weights: jax.Array | None,
    casts: Sequence[DTypeLike] = (),
) -> Terms | None:
    if vectors is None or not any(x is vectors for x in operands):
        return None
    dtypes = tuple(np.dtype(x) for x in (vectors.dtype, *casts))
    require(all(jnp.issubdtype(x, jnp.floating) and x.itemsize <= 4 for x in dtypes))
    require(weights is None or calls.is_float32(weights))
    return Terms(
        _place(operands, vectors),
        _one_row(Role.BY_ROW, vectors),
        dtypes[1:],
        are_weighted=weights is not None,
        are_far=vectors.size * vectors.dtype.itemsize > _CACHE_BYTES,
    )


def _stacked(length: int, rows: Sequence[Any]) -> list[Shape]:
    return [Shape((length, *x.shape[1:]), x.dtype) for x in rows]


def update(
    function: OnRow,
    inputs: Sequence[Input],
    ids: jax.Array,
    sources: jax.Array | None,
    weights: jax.Array | None,
    token: jax.Array,
    *,
    num_rows: int,
    written: Sequence[jax.Array],
    lists_ids: bool,
) -> list[jax.Array]:
    """Runs `function` once for each row among `ids`, after `token` is known.

    Its first outputs replace the rows of the `written` tables. The others are listed at
    the first position of each id, and so are the ids themselves if it `lists_ids`.
    """
    require(calls.is_list(ids, *[sources] * (sources is not None)))  # pyright: ignore[reportArgumentType]
    operands = [ids, token]
    formula, ports = _derive(function, inputs, operands)
    vectors = next((array for role, array, _ in inputs if role == Role.SUM), None)
    if (terms := _terms(vectors, operands, weights)) is None:
        sources = weights = None
    in_place = {_place(operands, table): i for i, table in enumerate(written)}
    require(len(in_place) == len(written))
    results = [Shape(x.shape, x.dtype) for x in written]
    results += _stacked(len(ids), formula.out_avals[len(written) :])
    outputs = tuple(
        Port(Role.BY_ROW if i < len(written) else Role.BY_PLACE, i)
        for i in range(len(results))
    )
    loop = Loop(formula, ports, outputs, terms, is_listed=True)
    settings = (
        choice.number_of_loop("update", loop),
        num_rows,
        1 if vectors is None else len(vectors),
        _place(operands, sources),
        _place(operands, weights),
        len(results) if lists_ids else -1,
    )
    pieces = max(calls.count_pieces(len(ids), x) for x in operands if x.ndim)
    results += [Shape(ids.shape, ids.dtype)] * lists_ids
    return list(
        calls.call(
            "update",
            operands,
            results,
            *settings,
            pieces=pieces,
            is_shared_by_row=True,
            in_place=in_place,
        )
    )


def pool(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    offsets: jax.Array | None,
    *,
    num_bags: int,
    casts: Sequence[DTypeLike],
) -> jax.Array:
    """The weighted sum of each bag's rows, without padding. The ids are flat."""
    require(calls.is_list(ids) and ids.size < 2**31)
    require(offsets is None or calls.is_list(offsets))
    operands = [ids]
    formula, ports = _derive(lambda x: [x], [Input(Role.SUM, table)], operands)
    terms = _terms(table, operands, weights, casts)
    loop = Loop(formula, ports, (Port(Role.BY_PLACE, 0),), terms, is_listed=False)
    settings = (
        choice.number_of_loop("pool", loop),
        len(table),
        _place(operands, weights),
        _place(operands, offsets),
    )
    sums, pieces = (
        _stacked(num_bags, formula.out_avals),
        calls.count_pieces(ids.size, table),
    )
    return calls.call("pool", operands, sums, *settings, pieces=max(pieces // 8, 1))[0]


def each(
    function: OnRow,
    by_row: Sequence[jax.Array],
    shared: Sequence[jax.Array],
    size: int = 1,
) -> list[jax.Array]:
    """`function(*rows, *shared)`, on `size` rows at a time. That must divide them."""
    inputs = [Input(Role.BY_ROW, x, size) for x in by_row]
    inputs += [Input(Role.SHARED, x) for x in shared]
    operands: list[jax.Array] = []
    formula, ports = _derive(function, inputs, operands)
    results = _stacked(len(by_row[0]), formula.out_avals)
    outputs = tuple(Port(Role.BY_ROW, i) for i in range(len(results)))
    number = choice.number_of_loop("each", Loop(formula, ports, outputs, None, False))
    pieces = calls.count_pieces(len(by_row[0]), results[0])
    return list(
        calls.call(
            "each", operands, results, number, len(by_row[0]) // size, pieces=pieces
        )
    )
