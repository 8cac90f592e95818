"""The kernels that read and write rows.

Each does one piece of its work, and returns 1. No sum is split between pieces, so
results do not depend on how many there are. Each id is checked where it is used.
"""

from jaxopt_pd._kernels.compiled import machine
from jaxopt_pd._kernels.compiled.frames import (
    Buffer,
    num_operands,
    operand,
    result,
    setting,
    share,
)
from jaxopt_pd._kernels.compiled.machine import float32, floats, inlined, int32s

# In entries: how early a row is asked for, and how many are picked out at a time.
_AHEAD, _QUEUE = 32, 2048
_queue = machine.on_the_stack(4 * _QUEUE)


@inlined
def _nearest(table: Buffer, row: int, size: int) -> int:
    return table.start + min(max(row, 0), table.length - 1) * size


@inlined
def _read(
    table: Buffer,
    ids: machine.Pointer[int],
    rows: Buffer,
    start: int,
    stop: int,
    size: int,
) -> None:
    for i in range(start, stop):
        machine.prefetch(_nearest(table, ids[min(i + _AHEAD, stop - 1)], size), size)
        machine.copy(rows.start + i * size, _nearest(table, ids[i], size), size)


def read(frame: int, piece: int, pieces: int) -> int:
    table, rows = operand(frame, 0), result(frame, 0)
    ids, size = int32s(operand(frame, 1).start), table.row_size * setting(frame, 0)
    start, stop = share(rows.length, piece, pieces)
    if size == 4:
        _read(table, ids, rows, start, stop, 4)  # LLVM drops the loops over a row.
    else:
        _read(table, ids, rows, start, stop, size)
    return 1


@inlined
def _owner(row: int, pieces: int) -> int:
    return (row * 0x9E3779B1 & 0xFFFFFFFF) * pieces >> 32


def write(frame: int, piece: int, pieces: int) -> int:
    """Where ids repeat, each row belongs to one piece, which adds to it in order."""
    table, rows, listed = result(frame, 0), operand(frame, 2), operand(frame, 1)
    ids, size = int32s(listed.start), table.row_size * setting(frame, 0)
    sets, is_pooled = setting(frame, 1) != 0, num_operands(frame) > 3
    sources = int32s(operand(frame, 3).start if is_pooled else 0)
    weights = floats(operand(frame, 4).start if is_pooled else 0)
    start, stop, owner, owners = 0, listed.length, piece, pieces
    if setting(frame, 2):
        (start, stop), owner, owners = share(listed.length, piece, pieces), 0, 1
    queue = int32s(_queue())
    while start < stop:
        # Picking out the entries first leaves the second loop no branch to mispredict.
        count = 0
        while start < stop and count < _QUEUE:
            row, queue[count] = ids[start], start
            count += (row >= 0) & (row < table.length) & (_owner(row, owners) == owner)
            start += 1
        for k in range(-_AHEAD, count):
            if k + _AHEAD < count:
                machine.prefetch(table.start + ids[queue[k + _AHEAD]] * size, size)
            if k < 0:
                continue
            i = queue[k]
            to = table.start + ids[i] * size
            if sets:
                machine.copy(to, rows.start + i * size, size)
            elif is_pooled:
                machine.add_scaled(
                    to, _nearest(rows, sources[i], size), weights[i], size
                )
            else:
                machine.add_scaled(to, rows.start + i * size, float32(1), size)
    return 1
