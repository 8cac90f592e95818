"""The structure of a jaxpr: its calls, loops and branches."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core, source_info_util

from jaxopt_pd import _arrays, _borrowed, _kernels

# The position of an equation: its index, and that of the body, at each level.
Path = tuple[int, ...]
Body = core.Jaxpr | core.ClosedJaxpr
Atom = core.Var | core.Literal


def type_of(atom: Atom) -> jax.core.ShapedArray:
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval


def open_body(body: Body) -> tuple[core.Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and its constants, whether or not it is closed."""
    if isinstance(body, core.ClosedJaxpr):
        return body.jaxpr, body.consts
    return body, ()


def name_of(eqn: core.JaxprEqn) -> str:
    return _borrowed.operation(eqn)[0]


def describe(eqn: core.JaxprEqn) -> str:
    """The operation, as a message names it."""
    name, params = _borrowed.operation(eqn)
    if function := _kernels.row_function_of(eqn):
        return function.name
    own = params.get("name")
    return f"{name} {own}" if isinstance(own, str) else name


def has_plain_arrays(eqn: core.JaxprEqn) -> bool:
    """Whether it has results, and takes and gives nothing but arrays of numbers."""
    return bool(eqn.outvars) and all(
        isinstance(x.aval, jax.core.ShapedArray) and isinstance(x.aval.dtype, np.dtype)
        for x in (*eqn.invars, *eqn.outvars)
    )


def operand_shapes(eqn: core.JaxprEqn) -> list[tuple[int, ...]]:
    return [type_of(atom).shape for atom in eqn.invars]


def values_of(atoms: Sequence[Atom], env: Mapping[core.Var, Any]) -> list[Any]:
    return [a.val if isinstance(a, core.Literal) else env[a] for a in atoms]


def needed_equations(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    needed, kept = {v for v in jaxpr.outvars if isinstance(v, core.Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or needed.intersection(eqn.outvars):
            needed.update(v for v in eqn.invars if isinstance(v, core.Var))
            kept.append(eqn)
    return kept[::-1]


@contextlib.contextmanager
def as_traced(eqn: core.JaxprEqn) -> Iterator[None]:
    """The settings of `eqn`, and its place in the source, for errors and profiles."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with (
        eqn.ctx.manager,
        source_info_util.user_context(source.traceback, name_stack=names),
    ):
        yield


def bind(eqn: core.JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    if eqn.primitive.name == "pvary":  # Our operand may vary already.
        return [_arrays.vary(operands[0], frozenset(eqn.params["axes"]))]
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _stand_in_for(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    is_routed = eqn.primitive is _kernels.routed.fetch_p
    return eqn.params["definition"] if is_routed else _kernels.stand_in_for(eqn)


def is_inlined(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in _borrowed.CALLS or bool(_stand_in_for(eqn))


def bodies(eqn: core.JaxprEqn) -> Sequence[Body]:
    """The functions that `eqn` calls, if we know how to rebuild it around them."""
    name, params = _borrowed.operation(eqn)
    if name == "cond" and not params.get("branches_platforms"):
        return params["branches"]
    if definition := _stand_in_for(eqn):
        return [definition]
    if is_inlined(eqn) or name in ("scan", _borrowed.REMAT):
        return [params.get("jaxpr") or params["call_jaxpr"]]
    return []


def scan_sizes(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many constants and carries there are, from the operands that lose no axis.

    The parameters that say the same differ between versions of JAX.
    """

    def unsliced(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(type_of(a).shape == type_of(b).shape for a, b in pairs)

    body, _ = open_body(eqn.params["jaxpr"])
    carries = unsliced(eqn.outvars, body.outvars)
    return unsliced(eqn.invars, body.invars) - carries, carries


def only_reshapes(eqn: core.JaxprEqn) -> bool:
    """Whether the result has the operand's elements, in their order."""
    if eqn.primitive.name == "reshape":
        return eqn.params["dimensions"] is None
    if eqn.primitive.name not in ("broadcast_in_dim", "squeeze"):
        return False
    return type_of(eqn.outvars[0]).size == type_of(eqn.invars[0]).size
