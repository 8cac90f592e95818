"""Summing the entries of each row, running a formula on it, and writing it back.

It is one primitive, so that a kernel can do all three while the row is at hand. JAX
tells it which of its results are used, and the others are never written.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir, partial_eval
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _borrowed, _checks, _xla
from jaxopt_pd._kernels import blocks, primitive, sums
from jaxopt_pd._kernels.bag_gradients import Pooled
from jaxopt_pd._kernels.blocks import Formula, Operands, Plus, Updated
from jaxopt_pd._kernels.compiled import choice, derived
from jaxopt_pd._kernels.compiled.derived import Input
from jaxopt_pd._kernels.compiled.formulas import Role
from jaxopt_pd._kernels.repeats import Repeats, find_repeats
from jaxopt_pd._kernels.routing import retracing, rounds
from jaxopt_pd._kernels.routing.route import Route
from jaxopt_pd._types import TreeDef


def update_rows(
    formula: Formula,
    ids: jax.Array,
    terms: jax.Array | Pooled | None,
    tables: Sequence[jax.Array],
    per_entry: Sequence[jax.Array] = (),
    *,
    num_rows: int,
    repeats: Repeats | None = None,
    token: ArrayLike = np.False_,
    route: Route | None = None,
) -> Updated:
    """Runs `formula` once for each row that `ids` lists.

    Args:
        formula: `(ids, sums, rows, extras) -> (writes, results)`, on a block of rows
            that it does not mix. A write is new rows, a `Plus`, or None.
        ids: Flat. They may repeat, and those outside the tables are padding.
        terms: A row for each entry, to be summed by id.
        tables: They give `rows`, and take `writes`.
        per_entry: They give `extras`, from the first entry of each id.
        num_rows: Of each table.
        repeats: Those of the ids, if they have been found.
        token: No row is written before it is known.
        route: With one, each row's owner runs `formula` on its own rows.
    """
    tables = [jnp.asarray(table) for table in tables]
    given = Operands(ids, terms, list(per_entry), repeats, tables, jnp.asarray(token))
    if route is not None:
        return _on_each_owner(formula, given, num_rows // route.owners, route)
    given = jax.tree.map(_arrays.replicated, given._replace(tables=[]))._replace(
        tables=tables
    )
    # Outside jit, a formula that is made anew at each step would be compiled anew.
    if not _checks.is_tracing() or not ids.size:
        return blocks.at_once(formula, given, num_rows)
    return _bind(formula, given, num_rows)


def _on_each_owner(
    formula: Formula, given: Operands, rows_each: int, route: Route
) -> Updated:
    traced, outputs = _trace(formula, given)

    def on_device(
        tables: list[jax.Array], entries: Any, consts: list[jax.Array]
    ) -> tuple[list[Any], Any]:
        first_row = jax.lax.axis_index(route.rows) * rows_each

        def on_own_rows(rows: jax.Array, *rest: object) -> Any:
            row = jax.tree.leaves((first_row + rows, rest))
            return outputs.unflatten(retracing.run(traced.jaxpr, consts, *row))

        own = entries._replace(tables=tables, token=jnp.bool_(False))
        ids, new, results = _bind(on_own_rows, own, rows_each, route)
        return new, (ids, results)

    ids = _xla.depend_on(given.token, given.ids)
    entries = given._replace(ids=ids, repeats=None, tables=[], token=None)
    new, (ids, results) = route.run(
        on_device, given.tables, entries, list(traced.consts)
    )
    return Updated(ids, new, results)


def _bind(
    formula: Formula, given: Operands, num_rows: int, route: Route | None = None
) -> Updated:
    traced, outputs = _trace(formula, given)
    if axes := _arrays.axes_of((given, traced.consts)):
        given = jax.tree.map(lambda x: _arrays.vary(x, axes), given)
        traced, outputs = _trace(formula, given)
    arrays, inputs = jax.tree.flatten((given, traced.consts))
    wanted = (True,) * (1 + outputs.num_leaves)
    update = _Update(
        _without_constants(traced), inputs, outputs, num_rows, wanted, route
    )
    distinct, *rest = update_p.bind(*arrays, update=update)
    writes, results = outputs.unflatten(rest)
    new = [x.rows if isinstance(x, Plus) else x for x in writes]
    return Updated(distinct, new, results)


def _block_like(ids: Any, length: int, x: Any) -> jax.core.ShapedArray:
    """The type of so many rows of `x`, on the devices that `ids` are on."""
    whole = ids.sharding.update(spec=jax.P())
    return ids.update(shape=(length, *x.shape[1:]), dtype=x.dtype, sharding=whole)


def _trace(formula: Formula, given: Operands) -> tuple[core.ClosedJaxpr, TreeDef]:
    one_row = functools.partial(_block_like, jax.typeof(given.ids), 1)
    arguments = given.ids, given.vectors, given.tables, given.per_entry
    traced, shapes = jax.make_jaxpr(formula, return_shape=True)(
        *jax.tree.map(one_row, arguments)
    )
    return traced, jax.tree.structure(shapes)


def _without_constants(traced: core.ClosedJaxpr) -> core.Jaxpr:
    """They become its first inputs, since JAX's caches must hold no tracer."""
    types = list(map(jax.typeof, traced.consts))
    run = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    return jax.make_jaxpr(run)(types, *traced.in_avals).jaxpr


@dataclasses.dataclass(frozen=True)
class _Update:
    """The static side of a call.

    Attributes:
        jaxpr: The formula, on one row.
        inputs: Of the operands and the constants of the formula.
        outputs: Of the formula.
        num_rows: Of each table.
        wanted: For the distinct ids, and for each output of the formula.
        route: If given, the ids are of the whole table, and the tables one device's.
        is_pruned: Whether JAX has said what is wanted. In a loop it may not.
        keeps_places: Whether each row's results must stay at an entry that lists it.
    """

    jaxpr: core.Jaxpr
    inputs: TreeDef
    outputs: TreeDef
    num_rows: int
    wanted: tuple[bool, ...]
    route: Route | None
    is_pruned: bool = False
    keeps_places: bool = False

    def kept(self, outputs: Sequence[Any]) -> tuple[list[Any], Any]:
        """The writes and the results, with None for those that are not wanted."""
        pairs = zip(outputs, self.wanted[1:], strict=True)
        writes, results = self.outputs.unflatten(x if w else None for x, w in pairs)
        return [x if jax.tree.leaves(x) else None for x in writes], results

    def on_row(
        self, consts: Sequence[jax.Array], *row: object
    ) -> tuple[list[Any], Any]:
        return self.kept(
            jax.core.eval_jaxpr(self.jaxpr, [], *consts, *jax.tree.leaves(row))
        )

    def is_crossed(self, given: Operands) -> bool:
        """Whether a table is read only for other outputs than its own write.

        Nothing would then order that read before the write, and XLA would copy it.
        """

        def needs(outputs: Sequence[bool]) -> list[bool]:
            used = partial_eval.dce_jaxpr(self.jaxpr, list(outputs))[1]
            return used[len(used) - len(given.tables) - len(given.per_entry) :]

        each = range(self.outputs.num_leaves)
        is_read, (writes, _) = needs(self.wanted[1:]), self.kept(each)
        return any(
            is_read[i] and not needs([n in own for n in each])[i]
            for i, own in enumerate(map(jax.tree.leaves, writes))
            if own
        )

    def flat(self, updated: Updated) -> list[Any]:
        return jax.tree.leaves(updated if self.wanted[0] else updated[1:])


def _in_blocks(
    way: Callable[[Formula, Operands, int, bool], Updated],
    *arrays: jax.Array,
    update: _Update,
) -> list[jax.Array]:
    given, consts = update.inputs.unflatten(arrays)
    if update.keeps_places:  # The other ways put the rows in an order of their own.
        found = find_repeats(given.ids, update.num_rows)
        way, given = blocks.at_once, given._replace(repeats=found)

    def on_block(*block: object) -> tuple[list[Any], Any]:
        on_row = functools.partial(update.on_row, consts)
        outputs = jax.vmap(on_row)(*jax.tree.map(lambda x: x[:, None], block))
        return jax.tree.map(lambda x: x[:, 0], outputs)

    return update.flat(way(on_block, given, update.num_rows, update.is_crossed(given)))


def _by_kernel(*arrays: jax.Array, update: _Update) -> list[jax.Array]:
    given, consts = update.inputs.unflatten(arrays)
    inputs, tree = jax.tree.flatten(
        (
            [Input(Role.SHARED, x) for x in consts],
            Input(Role.ID, given.ids),
            given.vectors if given.terms is None else Input(Role.SUM, given.vectors),
            [Input(Role.BY_ROW, x) for x in given.tables],
            [Input(Role.BY_PLACE, x) for x in given.per_entry],
        ),
        is_leaf=lambda x: isinstance(x, Input),
    )
    # XLA can drop a write that nothing reads only if it is a call of its own.
    in_place = update.is_pruned
    like = update.kept(range(update.outputs.num_leaves))
    written = [i for i, x in enumerate(like[0]) if x is not None and in_place]

    def on_row(*row: jax.Array) -> list[jax.Array]:
        consts, ids, sums, rows, extras = tree.unflatten(row)
        writes, results = update.on_row(consts, ids, sums, rows, extras)
        for i in written:
            writes[i] = blocks.new_rows(rows[i], writes[i])
        return jax.tree.leaves((writes, results))

    terms, lists_ids = given.terms, update.wanted[0] or not in_place
    sources, weights = terms[:2] if isinstance(terms, Pooled) else (None, None)
    outputs = derived.update(
        on_row,
        inputs,
        given.ids,
        sources,
        weights,
        given.token,
        num_rows=update.num_rows,
        written=[given.tables[i] for i in written],
        lists_ids=lists_ids,
    )
    distinct = outputs.pop() if lists_ids else given.ids
    writes, results = jax.tree.structure(like).unflatten(outputs)
    if not in_place:
        writes = blocks.write_each(given, distinct, writes)
    return update.flat(Updated(distinct, writes, results))


def _routed(*arrays: jax.Array, update: _Update) -> list[jax.Array]:
    """The rounds are made only now, since JAX would prune nothing inside their loop."""
    (given, consts), route = update.inputs.unflatten(arrays), update.route
    assert route is not None
    writes, results = update.kept(range(update.outputs.num_leaves))
    is_answered = update.wanted[0] or bool(jax.tree.leaves(results))
    at_owner = dataclasses.replace(update, route=None, keeps_places=is_answered)
    new = [x if x is None else t for t, x in zip(given.tables, writes, strict=True)]
    outputs = jax.tree.structure((0 if update.wanted[0] else None, new, results))

    def serve(new: list[Any], ids: jax.Array, sent: Any) -> tuple[list[Any], Any]:
        now = [t if x is None else x for t, x in zip(given.tables, new, strict=True)]
        operands = Operands(ids, sent[0], sent[1], None, now, given.token)
        flat = update_p.bind(*jax.tree.leaves((operands, consts)), update=at_owner)
        ids, new, results = outputs.unflatten(flat)
        return new, (None if ids is None else ids >= 0, results)

    found = find_repeats(given.ids, update.num_rows * route.owners)
    totals = None if given.terms is None else sums.sum_repeats(given.terms, found)
    new, (is_first, results) = rounds.exchange(
        route, found.distinct, update.num_rows, (totals, given.per_entry), serve, new
    )
    ids = given.ids if is_first is None else jnp.where(is_first, given.ids, -1)
    return update.flat(Updated(ids, new, results))


def _on_a_cpu(
    context: mlir.LoweringRuleContext, *, update: _Update
) -> Callable[..., list[jax.Array]]:
    # On a split table, each turn of a loop would wait for all devices.
    if update.route or _borrowed.is_partitioned(context):
        return functools.partial(_definition, update=update)
    plain = functools.partial(_in_blocks, blocks.in_rounds, update=update)
    compiled = functools.partial(_by_kernel, update=update)
    return choice.first_that_runs(context, compiled, plain)


def _on_an_accelerator(
    context: mlir.LoweringRuleContext, *, update: _Update
) -> Callable[..., list[jax.Array]]:
    return functools.partial(_definition, update=update)


def _definition(*arrays: jax.Array, update: _Update) -> list[jax.Array]:
    if update.route:
        return _routed(*arrays, update=update)
    return _in_blocks(blocks.at_once, *arrays, update=update)


def _result_types(*types: Any, update: _Update) -> list[jax.core.ShapedArray]:
    given, _ = update.inputs.unflatten(types)
    writes, results = update.kept([var.aval for var in update.jaxpr.outvars])
    new = [
        x if x is None else table for table, x in zip(given.tables, writes, strict=True)
    ]
    listed = functools.partial(_block_like, given.ids, given.ids.size)
    return update.flat(Updated(given.ids, new, jax.tree.map(listed, results)))


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    eqn: core.JaxprEqn = rest[-1]  # Newer versions of JAX pass more before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    update, remaining = eqn.params["update"], iter(used)
    wanted = tuple(flag and next(remaining) for flag in update.wanted)
    update = dataclasses.replace(update, wanted=wanted, is_pruned=True)
    outvars = [var for var, flag in zip(eqn.outvars, used, strict=True) if flag]
    return [True] * len(eqn.invars), eqn.replace(
        outvars=outvars, params={"update": update}
    )


update_p = primitive.define(
    "update_rows",
    multiple_results=True,
    eagerly=_definition,
    result_type=_result_types,
    on_a_cpu=_on_a_cpu,
    elsewhere=_on_an_accelerator,
    batch=functools.partial(primitive.batch, _definition),
    jvp=functools.partial(primitive.jvp, _definition),
)
partial_eval.dce_rules[update_p] = _prune
