"""JAX's dtypes and element-wise operations, as LLVM's vectors and instructions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import llvmlite.binding
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from llvmlite import ir

from jaxopt_pd._kernels.compiled.choice import Unavailable

# llvmlite has no annotations.
Builder: TypeAlias = Any
Value: TypeAlias = Any
Type: TypeAlias = Any
# The code of a formula grows with its vectors, and so does the time to compile it.
LONGEST = 1024
_I32 = ir.IntType(32)
_FLOATS = {np.dtype("f4"): ir.FloatType(), np.dtype("f8"): ir.DoubleType()}
_HALVES = np.dtype(jnp.bfloat16), np.dtype("f2")  # They are only held, as their bits.
_ARITHMETIC = {"add": "add", "add_any": "add", "sub": "sub", "mul": "mul"}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor", "not": "not_"}
_SHIFTS = {
    "shift_left": "shl",
    "shift_right_logical": "lshr",
    "shift_right_arithmetic": "ashr",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = {x: x for x in ("sqrt", "floor", "ceil", "pow")} | {"abs": "fabs"}


def _element_type(dtype: DTypeLike) -> Type:
    if not isinstance(dtype, np.dtype):  # such as that of a random key
        raise Unavailable
    if dtype.kind in "iu" or dtype in _HALVES:
        return ir.IntType(8 * dtype.itemsize)
    if dtype not in (bool, *_FLOATS):
        raise Unavailable
    return _FLOATS.get(dtype) or ir.IntType(1)


def vector_type(like: Any) -> Type:
    if not 0 < getattr(like, "size", 0) <= LONGEST:
        raise Unavailable
    return ir.VectorType(_element_type(like.dtype), like.size)


def splat(builder: Builder, x: Value, count: int) -> Value:
    one = builder.insert_element(ir.VectorType(x.type, 1)(ir.Undefined), x, _I32(0))
    return shuffle(builder, one, np.zeros(count, int))


def scalar(builder: Builder, x: Value) -> Value:
    return builder.extract_element(x, _I32(0))


def constant(builder: Builder, value: ArrayLike, like: Any) -> Value:
    kind, flat = vector_type(like), np.asarray(value).astype(like.dtype).ravel()
    numbers = (flat.view(np.uint16) if like.dtype in _HALVES else flat).tolist()
    return kind([kind.element(int(x) if x in (False, True) else x) for x in numbers])


def _filled(builder: Builder, like: Value, number: float) -> Value:
    return splat(builder, like.type.element(number), like.type.count)


def shuffle(
    builder: Builder, x: Value, order: np.ndarray, other: Value | None = None
) -> Value:
    """The elements of `x`, and then of `other`, at these positions."""
    order = np.ravel(order)
    if np.array_equal(order, np.arange(x.type.count)):
        return x
    if len(order) > LONGEST:
        raise Unavailable
    mask = ir.VectorType(_I32, len(order))(order.tolist() if order.any() else None)
    return builder.shuffle_vector(x, x if other is None else other, mask)


def joined(builder: Builder, vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    a, b = joined(builder, vectors[:half]), joined(builder, vectors[half:])
    lengths = a.type.count, b.type.count
    a, b = (shuffle(builder, x, np.arange(max(lengths)) % x.type.count) for x in (a, b))
    return shuffle(
        builder, a, np.r_[: lengths[0], max(lengths) + np.r_[: lengths[1]]], b
    )


def intrinsic(builder: Builder, name: str, result: Type, *given: Value) -> Value:
    """`name` ends with the types that tell its variants apart."""
    kind, module = ir.FunctionType(result, [x.type for x in given]), builder.module
    name = f"llvm.{name}"
    function = module.globals.get(name) or ir.Function(module, kind, name)
    return builder.call(function, given)


def _suffix(kind: Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def convert(builder: Builder, x: Value, old: np.dtype, new: np.dtype) -> Value:
    if old == new:
        return x
    single = np.dtype("f4")
    if old in _HALVES:
        return convert(builder, _from_half(builder, x, old), single, new)
    if new in _HALVES:
        return _to_half(builder, convert(builder, x, old, single), new)
    if new.kind == "b":
        return apply(builder, "ne", old, x, x.type(None))
    kind = ir.VectorType(_element_type(new), x.type.count)
    is_wider = old.kind == "b" or new.itemsize > old.itemsize
    if old.kind == new.kind == "f":
        return (builder.fpext if is_wider else builder.fptrunc)(x, kind)
    if new.kind == "f":
        return (builder.sitofp if old.kind == "i" else builder.uitofp)(x, kind)
    if old.kind == "f":
        sign = "s" if new.kind == "i" else "u"
        name = f"fpto{sign}i.sat.{_suffix(kind)}.{_suffix(x.type)}"
        return intrinsic(builder, name, kind, x)
    if is_wider:
        return (builder.sext if old.kind == "i" else builder.zext)(x, kind)
    return x if x.type == kind else builder.trunc(x, kind)


def _float16s(count: int) -> Type:
    if not llvmlite.binding.get_host_cpu_features().get("f16c", True):
        raise Unavailable  # LLVM would call a library that may not be there.
    return ir.VectorType(ir.HalfType(), count)


def _from_half(builder: Builder, x: Value, dtype: np.dtype) -> Value:
    singles = ir.VectorType(ir.FloatType(), x.type.count)
    if dtype == np.float16:
        return builder.fpext(builder.bitcast(x, _float16s(x.type.count)), singles)
    bits = builder.zext(x, ir.VectorType(_I32, x.type.count))
    return builder.bitcast(builder.shl(bits, _filled(builder, bits, 16)), singles)


def _to_half(builder: Builder, x: Value, dtype: np.dtype) -> Value:
    """To the nearest, and of two the even one."""
    halves = ir.VectorType(ir.IntType(16), x.type.count)
    if dtype == np.float16:
        return builder.bitcast(builder.fptrunc(x, _float16s(x.type.count)), halves)
    bits = builder.bitcast(x, ir.VectorType(_I32, x.type.count))
    filled = functools.partial(_filled, builder, bits)
    is_odd = builder.and_(builder.lshr(bits, filled(16)), filled(1))
    bits = builder.add(bits, builder.add(is_odd, filled(0x7FFF)))
    bits = builder.select(builder.fcmp_unordered("uno", x, x), filled(0x7FC00000), bits)
    return builder.trunc(builder.lshr(bits, filled(16)), halves)


def apply(builder: Builder, name: str, dtype: np.dtype, *given: Value) -> Value:
    """The primitive `name`, on vectors of one length."""
    x, is_float = given[0], dtype.kind == "f"
    again = functools.partial(apply, builder)
    if name == "select_n" and x.type.element.width == 1:
        return builder.select(x, given[2], given[1])
    if name == "select_n":
        result = given[1]
        for number, case in enumerate(given[2:], 1):
            is_chosen = builder.icmp_signed("==", x, _filled(builder, x, number))
            result = builder.select(is_chosen, case, result)
        return result
    if dtype in _HALVES:
        raise Unavailable
    if name in _COMPARISONS:
        if is_float:
            compare = builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered
        else:
            compare = (
                builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned
            )
        return compare(_COMPARISONS[name], *given)
    if name in ("max", "min"):  # A NaN wins.
        wins = again("gt" if name == "max" else "lt", dtype, *given)
        return builder.select(builder.or_(wins, again("ne", dtype, x, x)), *given)
    if name == "clamp":
        return again("min", dtype, again("max", dtype, x, given[1]), given[2])
    if name == "square":
        return again("mul", dtype, x, x)
    if (
        name in _ARITHMETIC and is_float
    ):  # As XLA does, it may fuse a product and a sum.
        return getattr(builder, f"f{_ARITHMETIC[name]}")(*given, flags=["contract"])
    if name in _ARITHMETIC or name in _BITWISE:
        return getattr(builder, (_ARITHMETIC | _BITWISE)[name])(*given)
    if name == "neg":
        return builder.fneg(x) if is_float else builder.sub(x.type(None), x)
    if name == "abs" and not is_float:
        return again("max", dtype, x, again("neg", dtype, x))
    if name == "div" and is_float:
        return builder.fdiv(*given)
    if name in _FUNCTIONS and is_float:
        name = f"{_FUNCTIONS[name]}.{_suffix(x.type)}"
        return intrinsic(builder, name, x.type, *given)
    if name in _SHIFTS:
        shift, most = getattr(builder, _SHIFTS[name]), 8 * dtype.itemsize - 1
        fits = builder.icmp_unsigned("<=", given[1], _filled(builder, x, most))
        # LLVM leaves a longer shift undefined, where XLA shifts all bits out.
        emptied = shift(shift(x, _filled(builder, x, most)), _filled(builder, x, 1))
        return builder.select(fits, shift(*given), emptied)
    raise Unavailable


def fold(
    builder: Builder,
    start: Value,
    stop: Value,
    carry: Sequence[Value],
    turn: Callable[[Value, list[Value]], Sequence[Value]],
) -> list[Value]:
    """As `lax.fori_loop`, on a list of values."""
    before = builder.block
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    index, *current = phis = [builder.phi(x.type) for x in (start, *carry)]
    builder.cbranch(builder.icmp_signed("<", index, stop), body, end)
    builder.position_at_end(body)
    following = *turn(index, current), builder.add(index, index.type(1))
    for phi, first, later in zip(
        [*phis[1:], index], (*carry, start), following, strict=True
    ):
        phi.add_incoming(first, before)
        phi.add_incoming(later, builder.block)
    builder.branch(head)
    builder.position_at_end(end)
    return current
