"""Evaluating a traced function again, with a perturbation on the chosen uses."""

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
from jaxopt_pd._autodiff.reads import BagLookup, DenseLookup, Lookup, Product, Residuals
from jaxopt_pd._autodiff.uses import Use
from jaxopt_pd._autodiff.views import Gathered, View

Value = Any  # An array, a View or a Gathered, as `find_uses` has found.
Perturbations = dict[Path, jax.Array]
Evaluated = tuple[list[Value], dict[Path, Residuals]]

# Outside jit, a call that is built anew would be compiled anew at every call. An entry
# refers weakly to its bodies, so that it goes when JAX forgets them.
_COMPILED: MutableMapping[jaxprs.Body, dict[Hashable, Callable[..., Evaluated]]] = (
    weakref.WeakKeyDictionary()
)


def run(
    body: jaxprs.Body,
    inputs: Sequence[Value],
    uses: Mapping[Path, Use],
    perturbations: Perturbations,
    at: Path = (),
) -> Evaluated:
    """Evaluates `body`. Each read of a `View` among the inputs needs a perturbation.

    `uses` has each use under its path, and under that of its gather.
    """
    jaxpr, constants = jaxprs.open_body(body)
    env: dict[core.Var, Value] = dict(zip(jaxpr.constvars, constants, strict=True))
    env.update(zip(jaxpr.invars, inputs, strict=True))
    saved: dict[Path, Residuals] = {}

    for index, eqn in enumerate(jaxpr.eqns):
        operands, path = jaxprs.values_of(eqn.invars, env), (*at, index)
        view = next((x for x in operands if isinstance(x, View | Gathered)), None)
        with jaxprs.as_traced(eqn):
            if path in uses:
                _show_to_checkify(eqn, operands)
            if view is None:
                results = _bind(eqn, operands)
            elif path in perturbations:
                results, saved[path] = _read(
                    eqn, operands, uses[path], perturbations[path]
                )
            elif path in uses:
                results = [Gathered(operands[0], operands[1], path)]
            elif jaxprs.bodies(eqn):
                results, inner = _call(eqn, operands, uses, perturbations, path)
                saved |= inner
            elif isinstance(view, Gathered):
                results = [view.follow(eqn, operands)]
            elif eqn.primitive.name in _borrowed.RELABELS:
                results = [_relabel(eqn, view)]
            else:
                followed = view.follow(eqn)
                results = [followed] if followed else _bind(eqn, operands)
        if path in perturbations:
            back = functools.partial(_placed_like, perturbations[path])
            saved[path] = jax.tree.map(back, saved[path])
        env.update(zip(eqn.outvars, results, strict=True))
    return jaxprs.values_of(jaxpr.outvars, env), saved


def _placed_like(perturbation: jax.Array, residual: jax.Array) -> jax.Array:
    """JAX gathers from an explicit mesh under automatic axes. This comes back."""
    sharding = _arrays.explicit_sharding(perturbation)
    if sharding and residual.shape[:1] == perturbation.shape[:1]:
        return jax.sharding.reshard(
            residual, sharding.update(spec=jax.P(sharding.spec[0]))
        )
    return _arrays.on_mesh_of(perturbation, residual)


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
    eqn: core.JaxprEqn, operands: Sequence[Value], use: Use, perturbation: jax.Array
) -> tuple[list[Value], Residuals]:
    if isinstance(use.read, Product):
        other = operands[1 if use.read.is_left_operand else 0]
        result, residuals = use.read.apply(_bind(eqn, operands)[0], other, perturbation)
    else:
        assert use.read is not None
        result, residuals = _look_up(eqn, operands, use.read, perturbation)
        wanted = jaxprs.type_of(eqn.outvars[0])
        result = result.astype(wanted.dtype)
        if jax.typeof(result).sharding.spec != wanted.sharding.spec:
            result = jax.sharding.reshard(result, wanted.sharding)
    return [result], {name: _arrays.vary(x, use.axes) for name, x in residuals.items()}


def _look_up(
    eqn: core.JaxprEqn, operands: Sequence[Value], read: Lookup, perturbation: jax.Array
) -> tuple[jax.Array, Residuals]:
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
    if isinstance(read, DenseLookup):
        assert view.copy is not None
        result = jaxprs.bind(eqn, [view.cast(view.copy), *rest])[0]
        return result, read.residuals(_checks.ids(starts))
    perturbation = _arrays.on_mesh_of(view.array, perturbation)
    if isinstance(read, BagLookup):
        return read.pool(view, starts, weights, perturbation, *offsets)
    return read.apply(view, starts, perturbation)


def _call(
    eqn: core.JaxprEqn,
    operands: list[Value],
    uses: Mapping[Path, Use],
    perturbations: Perturbations,
    path: Path,
) -> Evaluated:
    """Evaluates a call, loop or branch. Perturbations go in, residuals come out."""
    bodies = jaxprs.bodies(eqn)
    if jaxprs.is_inlined(eqn) and _checks.is_tracing():
        return run(bodies[0], operands, uses, perturbations, (*path, 0))
    perturbations = {
        p: perturbation
        for p, perturbation in perturbations.items()
        if p[: len(path)] == path
    }
    inside = tuple(
        (p, use._replace(listed_ids=None))
        for p, use in uses.items()
        if p[: len(path)] == path
    )
    key = Call.of(eqn), tuple(map(weakref.ref, bodies)), inside, path
    known = _COMPILED.setdefault(bodies[0], {})
    if key not in known:
        known[key] = jax.jit(functools.partial(_rebuild, *key))
    return known[key](operands, perturbations)


def _rebuild(
    call: Call,
    bodies: Sequence[Callable[[], jaxprs.Body | None]],
    inside: Sequence[tuple[Path, Use]],
    path: Path,
    operands: list[Value],
    perturbations: Perturbations,
) -> Evaluated:
    uses = dict(inside)

    def blank(use: Use, perturbation: jax.Array) -> Residuals:
        assert use.read is not None
        residuals = use.read.blank(
            perturbation.shape[: perturbation.ndim - use.read.perturbation.ndim]
        )
        return {
            name: _placed_like(perturbation, _arrays.vary(x, use.axes))
            for name, x in residuals.items()
        }

    def enter(
        branch: int, inputs: Sequence[Value], perturbations: Perturbations
    ) -> Evaluated:
        body = bodies[branch]()
        assert body is not None
        results, saved = run(body, inputs, uses, perturbations, (*path, branch))
        return results, {
            p: saved.get(p) or blank(uses[p], perturbations[p]) for p in perturbations
        }

    is_shared = any(isinstance(x, View) and x.is_shared for x in operands)
    if call.name == "cond" and is_shared and not call.has_effects:
        return _select_branch(
            enter, call.branches, operands[0], operands[1:], perturbations
        )
    return call.rebuild(enter, operands, perturbations)


def _select_branch(
    enter: Callable[[int, Sequence[Value], Perturbations], Evaluated],
    branches: int,
    index: jax.Array,
    operands: Sequence[Value],
    perturbations: Perturbations,
) -> Evaluated:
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
            {
                path: only_for(branch, perturbation)
                for path, perturbation in perturbations.items()
            },
        )
        for branch in range(branches)
    ]
    return jax.tree.map(lambda *xs: lax.select_n(index, *xs), *each)
