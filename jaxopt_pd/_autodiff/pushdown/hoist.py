"""Rewriting `f(table)[ids]` as `f(table[ids])`, wherever `f` works row by row.

The function is traced again, and each value remembers how it was computed. A lookup of
a computed value picks through that history. What is then unused is dropped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxopt_pd import _arrays, _borrowed, _checks, _kernels
from jaxopt_pd._autodiff import jaxprs
from jaxopt_pd._autodiff.calls import Call
from jaxopt_pd._autodiff.numbering import ByStructure
from jaxopt_pd._autodiff.pushdown import decompositions, picking
from jaxopt_pd._autodiff.pushdown.picking import Node, Picker, Picks
from jaxopt_pd._autodiff.views import View

_Mode = lax.GatherScatterMode


def hoist_lookups(
    traced: core.ClosedJaxpr, tables: Collection[int]
) -> core.ClosedJaxpr:
    """A function that equals `traced`, and looks up these inputs as early as it can."""
    # Outside jit, loops that are traced anew would be compiled anew at every call.
    rewrite = _rewrite if _checks.is_tracing() else _remembered
    types = tuple(map(jax.typeof, traced.consts))
    body = rewrite(ByStructure(traced.jaxpr), types, frozenset(tables))
    call = functools.partial(jax.core.eval_jaxpr, body.jaxpr, body.consts)
    return jax.make_jaxpr(lambda *xs: call(*traced.consts, *xs))(*traced.in_avals)


def _rewrite(
    function: ByStructure,
    constant_types: Sequence[jax.core.AbstractValue],
    tables: Collection[int],
) -> core.ClosedJaxpr:
    jaxpr = function.jaxpr

    def rewritten(constants: list[jax.Array], inputs: list[jax.Array]) -> object:
        nodes = [
            Node(x, frozenset({0}), is_table=True) if i in tables else Node(x)
            for i, x in enumerate(inputs)
        ]
        return _pruned(lambda: _values(_walk(jaxpr, constants, nodes)))

    return jax.make_jaxpr(rewritten)(constant_types, [v.aval for v in jaxpr.invars])


_remembered = functools.lru_cache(maxsize=16)(_rewrite)


def _pruned(compute: Callable[[], Sequence[jax.Array]]) -> list[jax.Array]:
    """Does only as much of `compute` as its results need."""
    traced = jax.make_jaxpr(compute)()
    needed = traced.jaxpr.replace(eqns=jaxprs.needed_equations(traced.jaxpr))
    return jax.core.eval_jaxpr(needed, traced.consts)


def _values(nodes: Sequence[Node]) -> list[jax.Array]:
    return [node.value for node in nodes]


def _enter(body: jaxprs.Body, inputs: Sequence[Node]) -> list[Node]:
    return _walk(*jaxprs.open_body(body), inputs)


def _walk(
    jaxpr: core.Jaxpr, constants: Sequence[jax.Array], inputs: Sequence[Node]
) -> list[Node]:
    env = dict(zip(jaxpr.constvars, map(Node, constants), strict=True))
    env.update(zip(jaxpr.invars, inputs, strict=True))

    def nodes(atoms: Sequence[jaxprs.Atom]) -> list[Node]:
        return [Node(a.val) if isinstance(a, core.Literal) else env[a] for a in atoms]

    for eqn in jaxpr.eqns:
        with jaxprs.as_traced(eqn):
            env.update(zip(eqn.outvars, _visit(eqn, nodes(eqn.invars)), strict=True))
    return nodes(jaxpr.outvars)


def _visit(eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
    has_rows = any(operand.row_axes for operand in operands)
    if has_rows and jaxprs.is_inlined(eqn):
        return _enter(jaxprs.bodies(eqn)[0], operands)
    if has_rows and jaxprs.bodies(eqn):
        return _call(eqn, operands)
    values = jaxprs.bind(eqn, _values(operands))
    results = picking.nodes_of(eqn, operands, values)
    if not has_rows:
        return results
    source, name = operands[0], eqn.primitive.name
    if source.is_table and View.keeps_rows(eqn):
        return [dataclasses.replace(results[0], is_table=True)]
    if name == "gather" and _picks_rows(eqn, source):
        return [Node(_gather(eqn, source, operands[1].value))]
    if name in ("slice", "dynamic_slice"):
        return [_slice(results[0], source)]
    if eqn.primitive is _kernels.pool_p and (
        source.is_table or 0 not in source.row_axes
    ):
        return results
    if decomposed := decompositions.decompose(eqn):
        nodes = _enter(jax.make_jaxpr(decomposed)(*_values(operands)), operands)
        return nodes if eqn.primitive is _kernels.pool_p else _valued(nodes, values)
    return results


def _valued(nodes: Sequence[Node], values: Sequence[jax.Array]) -> list[Node]:
    """The history of `nodes`, for equal values that were computed in another way."""
    pairs = zip(nodes, values, strict=True)
    return [
        node if node.is_table else dataclasses.replace(node, value=value)
        for node, value in pairs
    ]


def _call(eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
    call, bodies = Call.of(eqn), jaxprs.bodies(eqn)
    shared = call.shared(operands)
    gives_rows = False

    def enter(
        branch: int, inputs: Sequence[Node | jax.Array], _: None
    ) -> tuple[list[jax.Array], None]:
        def compute() -> list[jax.Array]:
            nonlocal gives_rows
            nodes = [x if isinstance(x, Node) else Node(x) for x in inputs]
            results = _enter(bodies[branch], nodes)
            gives_rows |= any(result.row_axes for result in results)
            return _values(results)

        return _pruned(compute), None

    given = [x if i in shared else x.value for i, x in enumerate(operands)]
    values, _ = call.rebuild(enter, given, None)
    if call.name == _borrowed.REMAT and gives_rows and not eqn.effects:
        return _valued(_enter(bodies[0], operands), values)
    return list(map(Node, values))


def _slice(result: Node, source: Node) -> Node:
    """One position along an axis of rows is a lookup too, and so is a short window."""
    cut = [a for a in source.row_axes if 0 < 2 * result.shape[a] <= source.shape[a]]
    single = [axis for axis in cut if result.shape[axis] == 1]
    if not cut or not math.prod(result.shape) or (single and source.is_table):
        return result
    if single:
        picks = Picks(1, dict.fromkeys(single, jnp.zeros(1, jnp.int32)))
        value = Picker().pick(result, picks)[0]
    else:
        axis, length = min(cut), result.shape[min(cut)]
        block = Picker().pick(result, Picks(length, {axis: _arrays.positions(length)}))
        value = jnp.swapaxes(block, 0, axis + 1)[0]
    return dataclasses.replace(result, value=_typed(jax.typeof(result.value), value))


def _picks_rows(eqn: core.JaxprEqn, source: Node) -> bool:
    """Whether a gather is a lookup, other than one that `grad` follows as it is."""
    dimensions, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    indexed = {*dimensions.start_index_map, *dimensions.operand_batching_dims}
    return (
        any(sizes[axis] == 1 for axis in indexed & source.row_axes)
        and (not source.is_table or bool(dimensions.operand_batching_dims))
        and eqn.params["mode"] != _Mode.ONE_HOT
        and math.prod(source.shape) > 0
        and jaxprs.type_of(eqn.outvars[0]).size > 0
    )


def _gather(eqn: core.JaxprEqn, source: Node, starts: jax.Array) -> jax.Array:
    dimensions, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    mode, wanted = eqn.params["mode"], jaxprs.type_of(eqn.outvars[0])
    starts = _arrays.replicated(_checks.ids(starts))
    ids_shape = starts.shape[:-1]
    ids = {a: starts[..., i].ravel() for i, a in enumerate(dimensions.start_index_map)}
    lasts = {axis: source.shape[axis] - sizes[axis] for axis in ids}
    if mode == _Mode.CLIP:
        ids = {axis: jnp.clip(x, 0, lasts[axis]) for axis, x in ids.items()}
    inside = jnp.ones(math.prod(ids_shape), bool)
    for axis, x in ids.items():
        inside &= _arrays.in_range(x, lasts[axis] + 1)
    for axis, along in zip(
        dimensions.operand_batching_dims,
        dimensions.start_indices_batching_dims,
        strict=True,
    ):
        ids[axis] = lax.broadcasted_iota(jnp.int32, ids_shape, along).ravel()

    single = {axis: x for axis, x in ids.items() if sizes[axis] == 1}
    live = inside if mode == _Mode.FILL_OR_DROP else None
    block = Picker().pick(source, Picks(len(inside), single, live))
    block = picking.cut(block, {a: ids[a] for a in ids if a not in single}, sizes)
    if mode == _Mode.FILL_OR_DROP:
        fill = np.asarray(eqn.params["fill_value"], block.dtype)
        block = _arrays.where_rows(inside, block, fill)
    elif mode != _Mode.CLIP:  # JAX clamps a stray id, and drops it on the way back.
        block = picking.stop_gradient_unless(inside, block)

    gone = [*dimensions.collapsed_slice_dims, *dimensions.operand_batching_dims]
    kept = tuple(n for axis, n in enumerate(sizes) if axis not in gone)
    result = block.reshape(ids_shape + kept)
    result = jnp.moveaxis(result, range(-len(kept), 0), dimensions.offset_dims)
    return _typed(wanted, result)


def _typed(wanted: jax.core.ShapedArray, x: jax.Array) -> jax.Array:
    if jax.typeof(x).sharding.spec != wanted.sharding.spec:
        x = jax.sharding.reshard(x, wanted.sharding)
    return _arrays.vary(x, _borrowed.varying_axes(wanted))
