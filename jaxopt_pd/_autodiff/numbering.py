"""Telling when two values, or two traced functions, are computed in the same way."""

from collections.abc import Hashable, Sequence

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt_pd._autodiff.jaxprs import Atom, only_reshapes


class Identity:
    """Stands for a value. Ids that are computed in the same way get the same one."""

    def __init__(self) -> None:
        self.elements = self  # The identity of its elements, whatever their shape.


class Identities:
    def __init__(self) -> None:
        self._known: dict[Hashable, list[Identity]] = {}

    def of_literal(self, literal: core.Literal) -> Identity:
        value = np.asarray(literal.val)
        return self._known.setdefault((literal.aval, value.tobytes()), [Identity()])[0]

    def of_results(
        self, eqn: core.JaxprEqn, operands: list[Identity]
    ) -> list[Identity]:
        results = [Identity() for _ in eqn.outvars]
        types = [
            v.aval for v in eqn.outvars if isinstance(v.aval, jax.core.ShapedArray)
        ]
        if eqn.effects or all(jnp.issubdtype(t.dtype, jnp.inexact) for t in types):
            return results
        if only_reshapes(eqn):
            results[0].elements = operands[0].elements
        key = eqn.primitive, tuple(eqn.params.items()), tuple(operands)
        return self._known.setdefault(key, results) if _is_hashable(key) else results


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:  # JAX asks for hashable parameters, but does not insist.
        return False
    return True


class ByStructure:
    """A jaxpr as the key of a cache. Those that it calls are told apart by identity."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.jaxpr = jaxpr
        numbers: dict[core.Var, int] = {}

        def keys(atoms: Sequence[Atom]) -> Hashable:
            return tuple(
                (a.aval, np.asarray(a.val).tobytes())
                if isinstance(a, core.Literal)
                else (a.aval, numbers.setdefault(a, len(numbers)))
                for a in atoms
            )

        head = keys(jaxpr.constvars), keys(jaxpr.invars)
        body = (
            (e.primitive, *e.params.items(), keys(e.invars), keys(e.outvars))
            for e in jaxpr.eqns
        )
        key = *head, *body, keys(jaxpr.outvars)
        self._key = key if _is_hashable(key) else object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByStructure) and self._key == other._key
