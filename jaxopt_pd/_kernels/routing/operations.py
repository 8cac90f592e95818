"""Reading, writing and summing by id, for a table that may have a route."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad

from jaxopt_pd._kernels import primitive, repeats, sums, tables
from jaxopt_pd._kernels.routing import rounds
from jaxopt_pd._kernels.routing.route import Route


def fetch(
    table: jax.Array, ids: jax.Array, route: Route | None, *, fill: float | None = None
) -> jax.Array:
    """`gather`, in which each device asks the owners for its own distinct ids."""
    if route is None or not ids.size:
        return tables.gather(table, ids, fill=fill)
    traced = jax.make_jaxpr(functools.partial(tables.gather, fill=fill))(table, ids)
    return fetch_p.bind(table, ids, route=route, fill=fill, definition=traced)


def read(table: jax.Array, ids: jax.Array, route: Route | None) -> jax.Array:
    """`fetch`, where padding may read as anything."""
    return fetch(table, ids, route, fill=0) if route else tables.read(table, ids)


def _fetch(
    table: jax.Array,
    ids: jax.Array,
    *,
    route: Route,
    fill: float | None,
    definition: core.ClosedJaxpr,
) -> jax.Array:
    def on_device(part: jax.Array, ids: jax.Array) -> tuple[None, jax.Array]:
        found = repeats.find_repeats(ids, len(table))

        def serve(_: None, rows: jax.Array, __: None) -> tuple[None, jax.Array]:
            return None, tables.read(part, rows)

        _, rows = rounds.exchange(
            route, found.distinct, len(part), None, serve, None, to_replicas=False
        )
        return None, tables.gather(rows, found.first, fill=fill)

    flat = route.flat(
        ids if fill is not None else ids.clip(0, len(table) - 1), ids.ndim
    )
    wanted: Any = definition.out_avals[0]
    return route.unflat(route.run(on_device, table, flat)[1], wanted)


def _batch(
    arrays: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    route: Route,
    fill: float | None,
    **_: object,
) -> tuple[jax.Array, int]:
    if axes[0] is not None or axes[1] is None:  # a stack of tables
        return jax.vmap(functools.partial(tables.gather, fill=fill), tuple(axes))(
            *arrays
        ), 0
    return fetch(arrays[0], jnp.moveaxis(arrays[1], axes[1], 0), route, fill=fill), 0


def _jvp(
    arrays: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    route: Route,
    fill: float | None,
    **_: object,
) -> tuple[jax.Array, jax.Array]:
    change = fetch(tangents[0], arrays[1], route, fill=None if fill is None else 0)
    return fetch(arrays[0], arrays[1], route, fill=fill), change


def _transpose(
    cotangent: jax.Array,
    table: Any,
    ids: jax.Array,
    *,
    route: Route,
    fill: float | None,
    **_: object,
) -> list[jax.Array | None]:
    zeros = ad.zeros_like_aval(table.aval)
    ids = ids if fill is not None else ids.clip(0, len(zeros) - 1)
    rows = route.flat(ad.instantiate_zeros(cotangent), ids.ndim)
    return [add(zeros, route.flat(ids, ids.ndim), rows, route), None]


fetch_p = primitive.define(
    "fetch",
    multiple_results=False,
    eagerly=lambda *arrays, definition, **_: core.jaxpr_as_fun(definition)(*arrays)[0],
    result_type=lambda *_, definition, **__: definition.out_avals[0],
    on_a_cpu=lambda _, **params: functools.partial(_fetch, **params),
    elsewhere=lambda _, **params: functools.partial(_fetch, **params),
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)


def add(
    table: jax.Array, ids: jax.Array, rows: jax.Array, route: Route | None
) -> jax.Array:
    """Adds to the rows of flat `ids`."""
    if route is None:
        return tables.add(table, ids, rows)

    def on_device(
        part: jax.Array, entries: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        found = repeats.find_repeats(entries[0], len(table))
        totals = sums.sum_repeats(entries[1], found)
        return rounds.exchange(
            route,
            found.distinct,
            len(part),
            totals,
            lambda *xs: (tables.add(*xs), None),
            part,
        )

    return route.run(on_device, table, (ids, rows))[0]


def put(
    table: Any,
    ids: jax.Array,
    rows: Any,
    route: Route | None,
    *,
    is_distinct: bool = False,
) -> Any:
    """Overwrites rows `ids` in a tree of tables. Repeats must carry equal rows."""

    put_rows = tables.put_distinct if is_distinct else tables.put_many

    def write(table: Any, ids: jax.Array, rows: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda x, new: put_rows(x, ids, new), table, rows), None

    if route is None:
        return write(table, ids, rows)[0]
    num_rows = len(jax.tree.leaves(table)[0])

    def on_device(part: Any, entries: tuple[jax.Array, Any]) -> tuple[Any, None]:
        distinct = repeats.find_repeats(entries[0], num_rows).distinct
        return rounds.exchange(
            route, distinct, num_rows // route.owners, entries[1], write, part
        )

    return route.run(on_device, table, (ids, rows))[0]


def by_id(
    ids: jax.Array,
    summed: jax.Array,
    largest: jax.Array | None,
    num_rows: int,
    route: Route,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Each id once among -1, and for every entry the sum and the maximum of its id."""

    def reduced(
        found: repeats.Repeats, summed: jax.Array, largest: jax.Array | None
    ) -> Any:
        most = (
            None if largest is None else sums.max_by(largest, found.first, len(largest))
        )
        return sums.sum_repeats(summed, found), most

    def for_each(found: repeats.Repeats, values: Any) -> Any:
        return jax.tree.map(lambda x: tables.gather(x, found.first, fill=0), values)

    def serve(_: None, rows: jax.Array, values: Any) -> tuple[None, Any]:
        found = repeats.find_repeats(rows, num_rows // route.owners)
        return None, (found.distinct >= 0, for_each(found, reduced(found, *values)))

    def on_device(entries: Any) -> Any:
        found = repeats.find_repeats(entries[0], num_rows)
        own = reduced(found, *entries[1:])
        _, (is_first, values) = rounds.exchange(
            route, found.distinct, num_rows // route.owners, own, serve, None
        )
        return jnp.where(is_first, found.distinct, -1), *for_each(found, values)

    return route.locally(on_device, (ids, summed, largest))
