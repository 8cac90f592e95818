"""The code of a loop that runs a formula on one row after another.

A kernel of `groups.py` lists the rows, and the terms to sum for each. The loop is made
for one formula and one width, so a row stays in registers from its sum to its write.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxopt_pd._kernels.compiled import elements, vectors
from jaxopt_pd._kernels.compiled.elements import Builder, Type, Value
from jaxopt_pd._kernels.compiled.formulas import AHEAD, Loop, Port, Role
from jaxopt_pd._kernels.compiled.interface import WORDS

NAME = "loop"
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_LINE = 64


def _pointer(
    builder: Builder, address: Value, index: Any, kind: Type, size: int
) -> Any:
    index = _I64(index) if isinstance(index, int) else index
    address = builder.add(address, builder.mul(index, _I64(size)))
    return builder.inttoptr(address, kind.as_pointer())


def _word(builder: Builder, address: Value, index: int) -> Value:
    return builder.load(_pointer(builder, address, index, _I64, 8))


def _int32(builder: Builder, address: Value, index: Value, offset: int = 0) -> Value:
    index = builder.add(index, _I64(offset))
    return builder.sext(builder.load(_pointer(builder, address, index, _I32, 4)), _I64)


class _Rows:
    """An array of XLA's frame, whose rows are `like` a value of the formula."""

    def __init__(
        self, builder: Builder, frame: Value, group: str, index: int, like: Any
    ) -> None:
        buffers = _word(builder, frame, WORDS[f"CallFrame.{group}.{group}"])
        buffer = _word(builder, buffers, index)
        self._builder, self._dtype = builder, like.dtype
        self._start = _word(builder, buffer, WORDS["Buffer.data"])
        self._size = like.size * like.dtype.itemsize
        # In memory, a boolean takes a byte.
        self._stored = np.dtype("u1") if like.dtype == bool else like.dtype
        self._type = elements.vector_type(like.update(dtype=self._stored))

    def _at(self, row: Value | int) -> Value:
        return _pointer(self._builder, self._start, row, self._type, self._size)

    def load(self, row: Value | int) -> Value:
        x = self._builder.load(self._at(row), align=1)
        return elements.convert(self._builder, x, self._stored, self._dtype)

    def store(self, row: Value, x: Value) -> None:
        x = elements.convert(self._builder, x, self._dtype, self._stored)
        self._builder.store(x, self._at(row), align=1)

    def prefetch(self, row: Value) -> None:
        """It reads nothing, so `row` may be any number."""
        builder = self._builder
        start = builder.ptrtoint(self._at(row), _I64)
        is_aligned = self._size % _LINE == 0 or _LINE % self._size == 0
        offsets = [*range(0, self._size, _LINE), *[self._size - 1] * (not is_aligned)]
        for offset in offsets[:16]:
            address = _pointer(builder, start, offset, _I8, 1)
            options = _I32(0), _I32(3), _I32(1)
            elements.intrinsic(builder, "prefetch.p0", ir.VoidType(), address, *options)


def _sum(
    builder: Builder, loop: Loop, terms: _Rows, lists: Sequence[Value], group: Value
) -> Value:
    assert loop.terms is not None
    (starts, sources, weights), like, single = lists, loop.terms.like, np.dtype("f4")

    def add(i: Value, total: list[Value]) -> list[Value]:
        assert loop.terms is not None
        if loop.terms.are_far:
            terms.prefetch(_int32(builder, sources, i, AHEAD))
        term = terms.load(_int32(builder, sources, i))
        dtypes = like.dtype, *loop.terms.casts, single
        for old, new in itertools.pairwise(dtypes):
            term = elements.convert(builder, term, old, new)
        if loop.terms.are_weighted:
            weight = builder.load(_pointer(builder, weights, i, ir.FloatType(), 4))
            weight = elements.splat(builder, weight, like.size)
            term = elements.apply(builder, "mul", single, term, weight)
        return [elements.apply(builder, "add", single, total[0], term)]

    zeros = ir.VectorType(ir.FloatType(), like.size)(None)
    start, stop = (_int32(builder, starts, group, offset) for offset in (0, 1))
    return elements.fold(builder, start, stop, [zeros], add)[0]


def code_of(loop: Loop) -> str:
    """A function of the frame and of the words that `groups.run_loop` lays out."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_I64, [_I64] * 3), NAME)
    builder, (frame, work, _) = (
        ir.IRBuilder(function.append_basic_block()),
        function.args,
    )
    start, stop, rows, places, *lists = (_word(builder, work, i) for i in range(7))
    inputs = list(zip(loop.inputs, loop.formula.in_avals, strict=True))
    operands = {
        port: _Rows(builder, frame, "args", port.index, like)
        for port, like in inputs
        if port.role not in (Role.ID, Role.SUM)
    }
    results = [
        _Rows(builder, frame, "rets", port.index, like)
        for port, like in zip(loop.outputs, loop.formula.out_avals, strict=True)
    ]
    terms = loop.terms and _Rows(builder, frame, "args", *loop.terms[:2])
    shared = {x: operands[x].load(0) for x in operands if x.role == Role.SHARED}

    def turn(group: Value, _: object) -> list[Value]:
        at = {Role.BY_ROW: group, Role.BY_PLACE: group}
        if loop.is_listed:
            at[Role.BY_ROW] = _int32(builder, rows, group)
            at[Role.BY_PLACE] = _int32(builder, places, group)
            for port, array in operands.items():
                if port.role == Role.BY_ROW:
                    array.prefetch(_int32(builder, rows, group, AHEAD // 2))

        def read(port: Port) -> Value:
            if port.role == Role.SUM:
                assert terms is not None
                return _sum(builder, loop, terms, lists, group)
            if port.role == Role.ID:
                return elements.splat(builder, builder.trunc(at[Role.BY_ROW], _I32), 1)
            return (
                shared[port] if port in shared else operands[port].load(at[port.role])
            )

        values = vectors.translate(builder, loop.formula, list(map(read, loop.inputs)))
        for port, array, value in zip(loop.outputs, results, values, strict=True):
            array.store(at[port.role], value)
        return []

    elements.fold(builder, start, stop, [], turn)
    builder.ret(_I64(1))
    return str(module)
