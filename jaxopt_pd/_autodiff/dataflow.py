"""What the results of a traced function are computed from."""

from collections.abc import Callable, Iterator, Sequence

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt_pd._autodiff.jaxprs import Body, open_body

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
