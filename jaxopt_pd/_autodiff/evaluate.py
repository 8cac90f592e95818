"""Evaluating a traced function again, with a tap on the chosen uses."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxopt_pd import _arrays, _borrowed, _checks, _kernels
from jaxopt_pd._autodiff import jaxprs
from jaxopt_pd._autodiff.calls import Call
from jaxopt_pd._autodiff.jaxprs import Path
from jaxopt_pd._autodiff.reads import Bag, Folded, Lookup, Product, Record
from jaxopt_pd._autodiff.survey import Use
from jaxopt_pd._autodiff.views import Gathered, View

Value = Any  # An array, a View or a Gathered, as the survey has found.
Taps = dict[Path, jax.Array]
Outcome = tuple[list[Value], dict[Path, Record]]

# Outside jit, a call that is built anew would be compiled anew at every call. An entry
# refers weakly to its bodies, so that it goes when JAX forgets them.
_COMPILED: MutableMapping[jaxprs.Body, dict[Hashable, Callable[..., Outcome]]] = (
    weakref.WeakKeyDictionary()
)


def run(
    body: jaxprs.Body,
    inputs: Sequence[Value],
    uses: Mapping[Path, Use],
    taps: Taps,
    at: Path = (),
) -> Outcome:
    """Evaluates `body`. An input that is a `View` needs a tap on each of its reads.

    `uses` has each use under its path, and under that of its gather.
    """
    jaxpr, constants = jaxprs.open_body(body)
    env: dict[core.Var, Value] = dict(zip(jaxpr.constvars, constants, strict=True))
    env.update(zip(jaxpr.invars, inputs, strict=True))
    records: dict[Path, Record] = {}

    for index, eqn in enumerate(jaxpr.eqns):
        operands, path = jaxprs.values_of(eqn.invars, env), (*at, index)
        view = next((x for x in operands if isinstance(x, View | Gathered)), None)
        with jaxprs.as_traced(eqn):
            if path in uses:
                _show_to_checkify(eqn, operands)
            if view is None:
                results = _bind(eqn, operands)
            elif path in taps:
                results, records[path] = _read(eqn, operands, uses[path], taps[path])
            elif path in uses:
                results = [Gathered(operands[0], operands[1], path)]
            elif jaxprs.bodies(eqn):
                results, inner = _call(eqn, operands, uses, taps, path)
                records |= inner
            elif isinstance(view, Gathered):
                results = [view.follow(eqn, operands)]
            elif eqn.primitive.name in _borrowed.RELABELS:
                results = [_relabel(eqn, view)]
            else:
                followed = view.follow(eqn)
                results = [followed] if followed else _bind(eqn, operands)
        if path in taps:  # JAX gathers from an explicit mesh under automatic axes.
            back = functools.partial(_arrays.on_mesh_of, taps[path])
            records[path] = jax.tree.map(back, records[path])
        env.update(zip(eqn.outvars, results, strict=True))
    return jaxprs.values_of(jaxpr.outvars, env), records


def _bind(eqn: core.JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    return jaxprs.bind(eqn, [x.whole() if isinstance(x, View) else x for x in operands])


def _relabel(eqn: core.JaxprEqn, view: View) -> View:
    array, copy = jax.tree.map(lambda x: _bind(eqn, [x])[0], (view.array, view.copy))
    return dataclasses.replace(view, array=array, copy=copy)


def _show_to_checkify(eqn: core.JaxprEqn, operands: Sequence[Value]) -> None:
    """We clip the ids that it would check. So the model's own lookup stays, unused."""
    if eqn.primitive.name in ("gather", "dynamic_slice") and _checks.is_tracing():
        jaxprs.bind(eqn, [operands[0].array, *operands[1:]])


def _read(
    eqn: core.JaxprEqn, operands: Sequence[Value], use: Use, tap: jax.Array
) -> tuple[list[Value], Record]:
    if isinstance(use.read, Product):
        other = operands[1 if use.read.is_left_operand else 0]
        result, record = use.read.apply(_bind(eqn, operands)[0], other, tap)
    else:
        assert use.read is not None
        result, record = _look_up(eqn, operands, use.read, tap)
        wanted = jaxprs.type_of(eqn.outvars[0])
        result = result.astype(wanted.dtype)
        if jax.typeof(result).sharding.spec != wanted.sharding.spec:
            result = jax.sharding.reshard(result, wanted.sharding)
    return [result], {name: _arrays.vary(x, use.axes) for name, x in record.items()}


def _look_up(
    eqn: core.JaxprEqn, operands: Sequence[Value], read: Lookup, tap: jax.Array
) -> tuple[jax.Array, Record]:
    (view, *rest), offsets = operands, ()
    if isinstance(view, Gathered):
        view, starts, weights = view.view, view.starts, view.weights()
    elif eqn.primitive is _kernels.pool_p:
        view = dataclasses.replace(view, casts=view.casts + eqn.params["casts"])
        starts, weights = jnp.expand_dims(rest[0], -1), next(iter(rest[1:]), None)
        offsets = rest[2:]
    elif eqn.primitive.name == "gather":
        starts, weights = rest[0], None
    else:
        starts, weights = jnp.asarray(rest or eqn.params["start_indices"]), None
    if isinstance(read, Folded):
        assert view.copy is not None
        result = jaxprs.bind(eqn, [view.cast(view.copy), *rest])[0]
        return result, read.record(_checks.ids(starts))
    tap = _arrays.on_mesh_of(view.array, tap)
    if isinstance(read, Bag):
        return read.pool(view, starts, weights, tap, *offsets)
    return read.apply(view, starts, tap)


def _call(
    eqn: core.JaxprEqn,
    operands: list[Value],
    uses: Mapping[Path, Use],
    taps: Taps,
    path: Path,
) -> Outcome:
    """Evaluates a call, loop or branch, with taps as inputs and records as outputs."""
    bodies = jaxprs.bodies(eqn)
    if jaxprs.is_inlined(eqn) and _checks.is_tracing():
        return run(bodies[0], operands, uses, taps, (*path, 0))
    taps = {p: tap for p, tap in taps.items() if p[: len(path)] == path}
    inside = tuple(
        (p, use._replace(listed_ids=None))
        for p, use in uses.items()
        if p[: len(path)] == path
    )
    key = Call.of(eqn), tuple(map(weakref.ref, bodies)), inside, path
    known = _COMPILED.setdefault(bodies[0], {})
    if key not in known:
        known[key] = jax.jit(functools.partial(_rebuild, *key))
    return known[key](operands, taps)


def _rebuild(
    call: Call,
    bodies: Sequence[Callable[[], jaxprs.Body | None]],
    inside: Sequence[tuple[Path, Use]],
    path: Path,
    operands: list[Value],
    taps: Taps,
) -> Outcome:
    uses = dict(inside)

    def blank(use: Use, tap: jax.Array) -> Record:
        assert use.read is not None
        record = use.read.blank(tap.shape[: tap.ndim - use.read.tap.ndim])
        return {name: _arrays.vary(x, use.axes) for name, x in record.items()}

    def enter(branch: int, inputs: Sequence[Value], taps: Taps) -> Outcome:
        body = bodies[branch]()
        assert body is not None
        results, records = run(body, inputs, uses, taps, (*path, branch))
        return results, {p: records.get(p) or blank(uses[p], taps[p]) for p in taps}

    is_shared = any(isinstance(x, View) and x.is_shared for x in operands)
    if call.name == "cond" and is_shared and not call.has_effects:
        return _select_branch(enter, call.branches, operands[0], operands[1:], taps)
    return call.rebuild(enter, operands, taps)


def _select_branch(
    enter: Callable[[int, Sequence[Value], Taps], Outcome],
    branches: int,
    index: jax.Array,
    operands: Sequence[Value],
    taps: Taps,
) -> Outcome:
    """Runs every branch, as `vmap` would, but makes no table for each example."""

    def only_for(branch: int, x: Value) -> Value:
        """The NaN of a branch that is not taken must reach no gradient."""
        if isinstance(x, View):
            return dataclasses.replace(x, copy=only_for(branch, x.copy))
        if x is None or not jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact):
            return x
        return jnp.where(index == branch, x, lax.stop_gradient(x))

    each = [
        enter(
            branch,
            [only_for(branch, x) for x in operands],
            {path: only_for(branch, tap) for path, tap in taps.items()},
        )
        for branch in range(branches)
    ]
    return jax.tree.map(lambda *xs: lax.select_n(index, *xs), *each)
