"""What the results of a traced function are computed from."""

from collections.abc import Callable, Iterator, Sequence

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt_pd._autodiff import jaxprs
from jaxopt_pd._autodiff.jaxprs import Body, Path, open_body

Labels = frozenset[str]
Rule = Callable[[core.JaxprEqn, list[Labels]], Labels]


def propagate(body: Body, inputs: Sequence[Labels], rule: Rule) -> list[Labels]:
    """The labels of the outputs. `rule` gives those of one operation's results."""
    jaxpr, _ = open_body(body)
    env = dict(zip(jaxpr.invars, inputs, strict=True))

    def labels_of(atoms: Sequence[core.Var | core.Literal]) -> list[Labels]:
        return [
            env.get(a, Labels()) if isinstance(a, core.Var) else Labels() for a in atoms
        ]

    for eqn in jaxpr.eqns:
        given = labels_of(eqn.invars)
        results = [rule(eqn, given)] * len(eqn.outvars)
        if calls := list(core.jaxprs_in_params(eqn.params)):
            given = given[1:] if eqn.primitive.name == "cond" else given
            sizes = {(len(call.invars), len(call.outvars)) for call in calls}
            if sizes == {(len(given), len(results))}:
                each = (propagate(call, given, rule) for call in calls)
                results = [Labels().union(*xs) for xs in zip(*each, strict=True)]
        env.update(zip(eqn.outvars, results, strict=True))
    return labels_of(jaxpr.outvars)


def reduced_lengths(eqn: core.JaxprEqn) -> list[int]:
    """The lengths of the axes that `eqn` sums, maximizes or contracts over."""
    if eqn.primitive.name == "dot_general":
        (axes, _), _ = eqn.params["dimension_numbers"]
    elif eqn.primitive.name in ("reduce_sum", "reduce_max"):
        axes = eqn.params["axes"]
    else:
        return []
    return [operand_shape(eqn)[axis] for axis in axes]


def operand_shape(eqn: core.JaxprEqn) -> tuple[int, ...]:
    aval = eqn.invars[0].aval
    return aval.shape if isinstance(aval, jax.core.ShapedArray) else ()


def literals(body: Body) -> Iterator[float]:
    """The floating-point constants written into a jaxpr and those that it calls."""
    for eqn in open_body(body)[0].eqns:
        for atom in eqn.invars:
            if isinstance(atom, core.Literal) and not np.ndim(atom.val):
                if jnp.issubdtype(jnp.result_type(atom.val), jnp.floating):
                    yield float(atom.val)
        for called in core.jaxprs_in_params(eqn.params):
            yield from literals(called)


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
