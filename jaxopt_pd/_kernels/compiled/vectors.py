"""Translating a jaxpr on small arrays into LLVM's vector instructions.

Each array is one vector, of its elements in row-major order. LLVM splits that into the
registers that the processor has. What is not known here raises `Unavailable`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from llvmlite import ir

from jaxopt_pd import _borrowed
from jaxopt_pd._kernels.compiled import elements
from jaxopt_pd._kernels.compiled.choice import Unavailable
from jaxopt_pd._kernels.compiled.elements import Builder, Value, shuffle
from jaxopt_pd._kernels.compiled.expansions import EXPANSIONS

Shape = tuple[int, ...]
_CALLS = (*_borrowed.CALLS, _borrowed.CUSTOM_JVP, "custom_vjp_call")
_SAME = (*_borrowed.RELABELS, "squeeze", "stop_gradient", "optimization_barrier")
_REDUCTIONS = {f"reduce_{x}": x for x in ("and", "max", "min", "or")}
_REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}


def translate(
    builder: Builder, body: core.Jaxpr | core.ClosedJaxpr, inputs: Sequence[Value]
) -> list[Value]:
    """Appends what `body` computes, and gives its outputs."""
    jaxpr = body.jaxpr if isinstance(body, core.ClosedJaxpr) else body
    consts = body.consts if isinstance(body, core.ClosedJaxpr) else ()
    env = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        env[var] = elements.constant(builder, const, var.aval)

    def value_of(atom: core.Var | core.Literal) -> Value:
        if isinstance(atom, core.Literal):
            return elements.constant(builder, atom.val, atom.aval)
        return env[atom]

    for eqn in jaxpr.eqns:
        for var in eqn.outvars:
            elements.vector_type(var.aval)
        results = _equation(builder, eqn, list(map(value_of, eqn.invars)))
        env.update(zip(eqn.outvars, results, strict=True))
    return list(map(value_of, jaxpr.outvars))


def _equation(builder: Builder, eqn: core.JaxprEqn, given: list[Value]) -> list[Value]:
    name, params = eqn.primitive.name, eqn.params
    types: list[Any] = [atom.aval for atom in eqn.invars]
    if name in _SAME or (name == "reshape" and params["dimensions"] is None):
        return given
    if name in _CALLS:
        return translate(builder, params.get("jaxpr") or params["call_jaxpr"], given)
    if name == "operation":
        return translate(builder, params["ways"].traced, given)
    if name == "cond" and not params.get("branches_platforms"):
        return _branch(builder, params["branches"], given[0], given[1:])
    if name == "scan":
        return _loop(builder, eqn, given)
    if not eqn.outvars:
        raise Unavailable
    result: Any = eqn.outvars[0].aval
    if name == "iota":
        positions = np.indices(result.shape)[params["dimension"]]
        return [elements.constant(builder, positions, result)]
    if name in _MOVES:
        return _move(builder, eqn, given)
    if name in _REDUCTIONS:
        order = _positions(types[0].shape)
        order = np.moveaxis(order, params["axes"], range(len(params["axes"])))
        terms = shuffle(builder, given[0], order)
        return [_reduce(builder, _REDUCTIONS[name], terms, result)]
    if name == "dot_general" and {x.dtype for x in types} == {result.dtype}:
        return [_product(builder, eqn, given)]
    if name in ("integer_pow", "sign") or (
        name in EXPANSIONS and types[0].dtype == jnp.float32
    ):
        power = [params["y"]] if name == "integer_pow" else []
        return translate(
            builder, _expansion(name, result.size, types[0].dtype, *power), given
        )
    if name not in (*_borrowed.ELEMENTWISE, "bitcast_convert_type"):
        raise Unavailable
    if name == "bitcast_convert_type":
        return [builder.bitcast(given[0], elements.vector_type(result))]
    given = [
        x
        if like.size == result.size
        else shuffle(builder, x, np.broadcast_to(_positions(like.shape), result.shape))
        for x, like in zip(given, types, strict=True)
    ]
    if name == "convert_element_type":
        return [elements.convert(builder, given[0], types[0].dtype, result.dtype)]
    if name == "pow":
        given[1] = elements.convert(builder, given[1], types[1].dtype, result.dtype)
    dtype = types[name == "select_n"].dtype
    return [elements.apply(builder, name, dtype, *given)]


@functools.cache
def _expansion(name: str, size: int, dtype: np.dtype, *static: int) -> core.ClosedJaxpr:
    like = jax.ShapeDtypeStruct((size,), dtype)
    return jax.make_jaxpr(lambda x: EXPANSIONS[name](x, *static))(like)


def _positions(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _broadcast(p: Any, x: np.ndarray) -> np.ndarray:
    new = [a for a in range(len(p["shape"])) if a not in p["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, new), p["shape"])


def _slice(p: Any, x: np.ndarray) -> np.ndarray:
    strides = p["strides"] or [1] * x.ndim
    return x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]


# What these do to the positions of elements, which NumPy follows.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
}


def _move(builder: Builder, eqn: core.JaxprEqn, given: list[Value]) -> list[Value]:
    positions, start = [], 0
    for atom in eqn.invars:
        positions.append(start + _positions(np.shape(atom.aval)))  # pyright: ignore[reportArgumentType, reportCallIssue]
        start += positions[-1].size
    moved = _MOVES[eqn.primitive.name](eqn.params, *positions)
    whole = elements.joined(builder, given)
    each = moved if eqn.primitive.multiple_results else [moved]
    return [shuffle(builder, whole, order) for order in each]


def _reduce(builder: Builder, name: str, terms: Value, result: Any) -> Value:
    """Combines the runs of `result.size` elements, by halves."""
    order = np.arange(terms.type.count).reshape(-1, result.size)
    if len(order) == 1:
        return terms
    first = 1 << (len(order) - 1).bit_length() - 1
    if 2 * first == len(order):
        a, b = (shuffle(builder, terms, x) for x in np.split(order, 2))
        halved = elements.apply(builder, name, result.dtype, a, b)
        return _reduce(builder, name, halved, result)
    parts = (shuffle(builder, terms, x) for x in np.split(order, [first]))
    a, b = (_reduce(builder, name, x, result) for x in parts)
    return elements.apply(builder, name, result.dtype, a, b)


def _product(builder: Builder, eqn: core.JaxprEqn, given: list[Value]) -> Value:
    (contracted, batched), result = eqn.params["dimension_numbers"], eqn.outvars[0].aval
    orders = []
    for side, atom in enumerate(eqn.invars):
        order, axes = _positions(np.shape(atom.aval)), contracted[side]  # pyright: ignore[reportArgumentType, reportCallIssue]
        lengths = [math.prod(order.shape[a] for a in x) for x in (axes, batched[side])]
        axes = *axes, *batched[side]
        order = np.moveaxis(order, axes, range(len(axes))).reshape(*lengths, -1)
        orders.append(np.expand_dims(order, -1 - side))
    a, b = map(functools.partial(shuffle, builder), given, np.broadcast_arrays(*orders))
    terms = elements.apply(builder, "mul", jnp.result_type(result), a, b)
    return _reduce(builder, "add", terms, result)


def _branch(
    builder: Builder,
    bodies: Sequence[core.ClosedJaxpr],
    index: Value,
    given: list[Value],
) -> list[Value]:
    blocks = [builder.append_basic_block() for _ in bodies]
    end, ends = builder.append_basic_block(), []
    switch = builder.switch(elements.scalar(builder, index), blocks[-1])
    for number, (body, block) in enumerate(zip(bodies, blocks, strict=True)):
        switch.add_case(number, block)
        builder.position_at_end(block)
        ends.append((translate(builder, body, given), builder.block))
        builder.branch(end)
    builder.position_at_end(end)
    merged = [builder.phi(x.type) for x in ends[0][0]]
    for results, block in ends:
        for phi, result in zip(merged, results, strict=True):
            phi.add_incoming(result, block)
    return merged


def _loop(builder: Builder, eqn: core.JaxprEqn, given: list[Value]) -> list[Value]:
    """A scan that slices and stacks nothing, as `fori_loop` makes."""
    body: core.ClosedJaxpr = eqn.params["jaxpr"]
    outer = [np.shape(x.aval) for x in (*eqn.invars, *eqn.outvars)]  # pyright: ignore[reportArgumentType, reportCallIssue]
    if outer != [np.shape(x) for x in (*body.in_avals, *body.out_avals)]:  # pyright: ignore[reportArgumentType, reportCallIssue]
        raise Unavailable
    shared = len(given) - len(eqn.outvars)
    start, stop = (ir.IntType(64)(x) for x in (0, eqn.params["length"]))
    return elements.fold(
        builder,
        start,
        stop,
        given[shared:],
        lambda _, carry: translate(builder, body, [*given[:shared], *carry]),
    )
