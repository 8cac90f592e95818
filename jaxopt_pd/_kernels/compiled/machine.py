"""What Numba lacks: raw memory, vector instructions, atomics and calls to C.

An address is an integer. `int32s(address)[i]` reads and writes there, unchecked.
"""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")
_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_WORD = types.int64
LINE = 64
# In a kernel, a Python float would make the arithmetic around it float64.
float32 = cast(Callable[[float], float], types.float32)


class Pointer(Protocol[Item]):
    def __getitem__(self, index: int, /) -> Item: ...
    def __setitem__(self, index: int, value: Item, /) -> None: ...


def inlined(function: Function) -> Function:
    """Lets kernels call `function`."""
    register_jitable(forceinline=True, error_model="numpy")(function)
    return function


def _instruction(
    result: types.Type, *arguments: types.Type
) -> Callable[[Callable[..., ir.Value | None]], Callable[..., Any]]:
    """Makes a function for kernels from `emit(builder, *values)`, which writes IR."""

    def decorate(emit: Callable[..., ir.Value | None]) -> Callable[..., Any]:
        def generate(context: Any, builder: ir.IRBuilder, _: object, given: Any) -> Any:
            value = emit(builder, *given)
            return context.get_dummy_value() if value is None else value

        def typed(*_: object) -> tuple[object, object]:
            return result(*arguments), generate

        # Numba counts the arguments by the signature, and passes one more.
        kind, count = inspect.Parameter.POSITIONAL_OR_KEYWORD, len(arguments) + 1
        names = [inspect.Parameter(f"x{i}", kind) for i in range(count)]
        vars(typed)["__signature__"] = inspect.Signature(names)
        return intrinsic(typed)

    return decorate


def _at(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return cast(ir.Value, builder.inttoptr(address, kind.as_pointer()))


def _address(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return cast(ir.Value, builder.ptrtoint(pointer, _I64))


def _view(item: types.Type, kind: ir.Type) -> Callable[[int], Any]:
    make = _instruction(types.CPointer(item), _WORD)
    return make(lambda builder, address: _at(builder, address, kind))


words: Callable[[int], Pointer[int]] = _view(_WORD, _I64)
int32s: Callable[[int], Pointer[int]] = _view(types.int32, _I32)
floats: Callable[[int], Pointer[float]] = _view(types.float32, _F32)


def _declare(
    builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Type
) -> ir.Function:
    kind = ir.FunctionType(result, arguments)
    return cgutils.get_or_insert_function(builder.module, kind, name)


@_instruction(_WORD, _WORD)
def allocate(builder: ir.IRBuilder, size: ir.Value) -> ir.Value:
    """0 if there is no memory."""
    malloc = _declare(builder, "malloc", _I8.as_pointer(), _I64)
    return _address(builder, builder.call(malloc, [size]))


@_instruction(types.void, _WORD)
def free(builder: ir.IRBuilder, address: ir.Value) -> None:
    function = _declare(builder, "free", ir.VoidType(), _I8.as_pointer())
    builder.call(function, [_at(builder, address, _I8)])


def on_the_stack(size: int) -> Callable[[], int]:
    """A function that gives `size` bytes, which last while its caller runs."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        return _address(builder, cgutils.alloca_once(builder, _I64, size // 8))

    return _instruction(_WORD)(emit)


def symbol(name: str) -> Callable[[], int]:
    """A function that gives the address under `name`, in cached code too."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        return _address(builder, _declare(builder, name, ir.VoidType()))

    return _instruction(_WORD)(emit)


def text(message: str) -> Callable[[], int]:
    """A function that gives the address of `message`, as a string of C."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        value = cgutils.make_bytearray(message.encode() + b"\0")
        return _address(builder, cgutils.global_constant(builder, "text", value))

    return _instruction(_WORD)(emit)


def _caller(count: int) -> Callable[..., int]:
    def emit(builder: ir.IRBuilder, address: ir.Value, *given: ir.Value) -> ir.Value:
        kind = ir.FunctionType(_I64, [_I64] * count)
        return builder.call(_at(builder, address, kind), given)

    return _instruction(_WORD, *[_WORD] * (count + 1))(emit)


# Each calls the function at an address, with one integer or with three.
call, call_with_three = _caller(1), _caller(3)


@_instruction(_WORD, _WORD, _WORD)
def atomic_add(builder: ir.IRBuilder, address: ir.Value, term: ir.Value) -> ir.Value:
    """Adds to the word at `address`, and gives what it was."""
    return builder.atomic_rmw("add", _at(builder, address, _I64), term, "seq_cst")


@_instruction(_WORD, _WORD)
def atomic_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(_at(builder, address, _I64), "acquire", 8)


@_instruction(_WORD, types.boolean, _WORD, _WORD)
def choose(builder: ir.IRBuilder, flag: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """`a if flag else b`, without a branch: which ids repeat cannot be predicted."""
    result = builder.select(flag, a, b)
    result.set_metadata("unpredictable", builder.module.add_metadata([]))
    return result


@_instruction(types.void, _WORD, _WORD, _WORD)
def fill(builder: ir.IRBuilder, to: ir.Value, size: ir.Value, byte: ir.Value) -> None:
    cgutils.memset(builder, _at(builder, to, _I8), size, builder.trunc(byte, _I8))


@_instruction(types.void, _WORD)
def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    arguments = _I8.as_pointer(), _I32, _I32, _I32
    function = _declare(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)
    builder.call(function, [_at(builder, address, _I8), _I32(0), _I32(3), _I32(1)])


@inlined
def prefetch(address: int, size: int) -> None:
    """Asks for the start of a row, after which the processor runs ahead by itself."""
    for offset in range(0, min(size, 8 * LINE), LINE):
        _prefetch(address + offset)
    if size % LINE and size > 4:
        _prefetch(address + size - 1)


def _copier(size: int) -> Callable[[int, int], None]:
    def emit(builder: ir.IRBuilder, to: ir.Value, source: ir.Value) -> None:
        kind = ir.VectorType(_I8, size)
        value = builder.load(_at(builder, source, kind), align=1)
        builder.store(value, _at(builder, to, kind), align=1)

    return _instruction(types.void, _WORD, _WORD)(emit)


def _adder(lanes: int) -> Callable[[int, int, float], None]:
    def emit(
        builder: ir.IRBuilder, to: ir.Value, source: ir.Value, weight: ir.Value
    ) -> None:
        kind = ir.VectorType(_F32, lanes)
        one = builder.insert_element(kind(ir.Undefined), weight, _I32(0))
        weights = builder.shuffle_vector(one, one, ir.VectorType(_I32, lanes)(None))
        old, row = (builder.load(_at(builder, x, kind), align=4) for x in (to, source))
        new = builder.fadd(old, builder.fmul(weights, row))
        builder.store(new, _at(builder, to, kind), align=4)

    return _instruction(types.void, _WORD, _WORD, types.float32)(emit)


# LLVM would leave a row of 16 to the scalar end of a loop that it had vectorized, so
# the vectors are spelled out. It splits them into those that the processor has.
_copy_64, _copy_16, _copy_4, _copy_1 = map(_copier, (64, 16, 4, 1))
_add_64, _add_16, _add_4 = map(_adder, (16, 4, 1))


@inlined
def copy(to: int, source: int, size: int) -> None:
    if size == 4:
        _copy_4(to, source)
        return
    for at in range(0, size & -64, 64):
        _copy_64(to + at, source + at)
    if size & 63:
        for at in range(size & -64, size & -16, 16):
            _copy_16(to + at, source + at)
        for at in range(size & -16, size & -4, 4):
            _copy_4(to + at, source + at)
        for at in range(size & -4, size):
            _copy_1(to + at, source + at)


@inlined
def add_scaled(to: int, source: int, weight: float, size: int) -> None:
    """`to += weight * source`, on `size` bytes of float32."""
    for at in range(0, size & -64, 64):
        _add_64(to + at, source + at, weight)
    if size & 63:
        for at in range(size & -64, size & -16, 16):
            _add_16(to + at, source + at, weight)
        for at in range(size & -16, size, 4):
            _add_4(to + at, source + at, weight)
