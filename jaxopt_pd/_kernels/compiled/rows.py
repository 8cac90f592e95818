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
from jaxopt_pd._kernels.compiled.machine import choose, float32, floats, inlined, int32s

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


@inlined
def _row_or(filler: int, table: Buffer, row: int, size: int, clips: bool) -> int:
    is_real = clips | (row >= 0) & (row < table.length)
    return choose(is_real, _nearest(table, row, size), filler)


def pool(frame: int, piece: int, pieces: int) -> int:
    table, bags, sums = operand(frame, 0), operand(frame, 1), result(frame, 0)
    ids, size, length = int32s(bags.start), 4 * table.row_size, bags.row_size
    filler, clips = operand(frame, 2).start, setting(frame, 0) != 0
    is_weighted = num_operands(frame) > 3
    weights = floats(operand(frame, 3).start if is_weighted else 0)
    start, stop = share(bags.length, piece, pieces)
    last = stop * length - 1
    for bag in range(start, stop):
        to = sums.start + bag * size
        machine.fill(to, size, 0)
        for i in range(bag * length, (bag + 1) * length):
            later = ids[min(i + _AHEAD, last)]
            machine.prefetch(_row_or(filler, table, later, size, clips), size)
            row = _row_or(filler, table, ids[i], size, clips)
            machine.add_scaled(to, row, weights[i] if is_weighted else float32(1), size)
    return 1


def mean_squares(frame: int, piece: int, pieces: int) -> int:
    vectors, means = operand(frame, 0), floats(result(frame, 0).start)
    count, size = int32s(operand(frame, 1).start)[0], 4 * vectors.row_size
    for i in range(*share(vectors.length, piece, pieces)):
        means[i] = 0
        if i < count:
            total = machine.sum_of_squares(vectors.start + i * size, size)
            means[i] = total / float32(vectors.row_size)
    return 1


def blank(frame: int, piece: int, pieces: int) -> int:
    """Leaves its results as they are."""
    return 1
