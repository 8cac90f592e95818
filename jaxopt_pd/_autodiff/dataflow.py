"""Which equations of a traced loss its gradient flows through."""

from collections.abc import Sequence

import jax.core
import jax.numpy as jnp
from jax.extend import core

from jaxopt_pd._autodiff import jaxprs
from jaxopt_pd._autodiff.jaxprs import Body, Path, open_body


def reached_by_gradient(traced: core.ClosedJaxpr) -> set[Path]:
    """The equations to which the gradient of the first output may flow."""
    found: set[Path] = set()

    def walk(body: Body, outputs: Sequence[bool], at: Path) -> list[bool]:
        jaxpr, _ = open_body(body)
        live: set[core.Var] = set()

        def mark(atoms: Sequence[jaxprs.Atom], flags: Sequence[bool]) -> None:
            pairs = zip(atoms, flags, strict=True)
            live.update(
                x for x, flag in pairs if flag and isinstance(x, core.Var) and _moves(x)
            )

        mark(jaxpr.outvars, outputs)
        for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
            wanted = [var in live for var in eqn.outvars]
            if (any(wanted) or eqn.effects) and eqn.primitive.name != "stop_gradient":
                found.add((*at, index))
                mark(eqn.invars, through(eqn, wanted, (*at, index)))
        return [var in live for var in jaxpr.invars]

    def through(eqn: core.JaxprEqn, wanted: list[bool], path: Path) -> list[bool]:
        if not (bodies := jaxprs.bodies(eqn)):
            return [True] * len(eqn.invars)
        each = [walk(body, wanted, (*path, i)) for i, body in enumerate(bodies)]
        inputs = list(map(any, zip(*each, strict=True)))
        if eqn.primitive.name == "scan":
            constants, carries = jaxprs.scan_sizes(eqn)
            carried = inputs[constants : constants + carries]
            more = [*map(max, wanted, carried), *wanted[carries:]]
            if more != wanted:
                return through(eqn, more, path)
            if not eqn.params["length"]:
                inputs[constants : constants + carries] = wanted[:carries]
        return [False] * (len(eqn.invars) - len(inputs)) + inputs

    walk(traced, [i == 0 for i in range(len(traced.out_avals))], ())
    return found


def _moves(var: core.Var) -> bool:
    """Whether it may have a gradient. Anything but an array may hold one."""
    is_array = isinstance(var.aval, jax.core.ShapedArray)
    return not is_array or jnp.issubdtype(jaxprs.type_of(var).dtype, jnp.inexact)
