"""The kernels that group ids. They are written as those of `rows.py` are.

`update`, `pool` and `each` then call a loop of `loops.py`, which their first setting
names. They give it rows that are in range, so it checks nothing.
"""

from jaxopt_pd._kernels.compiled import machine
from jaxopt_pd._kernels.compiled.formulas import AHEAD
from jaxopt_pd._kernels.compiled.frames import (
    function_at,
    operand,
    result,
    setting,
    share,
)
from jaxopt_pd._kernels.compiled.machine import choose, float32, inlined, int32s, words

_work = machine.on_the_stack(64)


@inlined
def _slot(row: int, bits: int) -> int:
    """Mixed twice, since ids with a common stride would crowd after one product."""
    mixed = row * 0x9E3779B1 & 0xFFFFFFFF
    return ((mixed ^ mixed >> 15) * 0x2C1B3C6D & 0xFFFFFFFF) >> 32 - bits


@inlined
def _bits_for(length: int) -> int:
    """Four slots for an id make few collisions, but many would leave the cache."""
    bits = 1
    while 1 << bits < min(4 * length, max(2 * length, 2**17)):
        bits += 1
    return bits


def search(frame: int, piece: int, pieces: int) -> int:
    """Keeps the first position of each id in a hash table. 0 if there is no memory."""
    lists = operand(frame, 0)
    length, bits = lists.row_size, _bits_for(lists.row_size)
    memory = machine.allocate(4 << bits)
    if not memory:
        return 0
    board, mask = int32s(memory), (1 << bits) - 1
    for number in range(*share(lists.length, piece, pieces)):
        offset = 4 * number * length
        ids = int32s(lists.start + offset)
        first = int32s(result(frame, 0).start + offset)
        distinct = int32s(result(frame, 1).start + offset)
        machine.fill(memory, 4 << bits, -1)
        for i in range(length):
            machine.prefetch(memory + 4 * _slot(ids[min(i + 16, length - 1)], bits), 4)
            row = ids[i]
            slot = _slot(row, bits)
            holder = choose(board[slot] < 0, i, board[slot])
            while ids[holder] != row:
                slot = slot + 1 & mask
                holder = choose(board[slot] < 0, i, board[slot])
            board[slot] = holder
            first[i] = choose(row < 0, -1, holder)
            distinct[i] = choose((row >= 0) & (holder == i), row, -1)
    machine.free(memory)
    return 1


def sum_repeats(frame: int, piece: int, pieces: int) -> int:
    rows, sums = operand(frame, 0), result(frame, 0)
    first, size = int32s(operand(frame, 1).start), 4 * rows.row_size
    machine.fill(sums.start, sums.length * size, 0)
    for i in range(rows.length):
        is_real = (first[i] >= 0) & (first[i] <= i)
        to = sums.start + choose(is_real, first[i], i) * size
        machine.add_scaled(
            to, choose(is_real, rows.start + i * size, to), float32(1), size
        )
    return 1


@inlined
def run_loop(frame: int, start: int, stop: int, lists: tuple[int, ...]) -> None:
    """`lists` has the addresses of the rows, places, starts, sources and weights."""
    address = _work()
    work = words(address)
    work[0], work[1], work[2], work[3] = start, stop, lists[0], lists[1]
    work[4], work[5], work[6] = lists[2], lists[3], lists[4]
    machine.call_with_three(function_at(setting(frame, 0)), frame, address, 0)


def each(frame: int, piece: int, pieces: int) -> int:
    start, stop = share(setting(frame, 1), piece, pieces)
    run_loop(frame, start, stop, (0, 0, 0, 0, 0))
    return 1


@inlined
def _owner(row: int, pieces: int) -> int:
    """Neighbours stay together, since their state may share a line of the cache."""
    return ((row >> 4) * 0x9E3779B1 & 0xFFFFFFFF) * pieces >> 32


def update(frame: int, piece: int, pieces: int) -> int:
    """Each piece takes the ids of its own rows, and groups them by a counting sort.

    The settings give the number of rows and of vectors, the operands with the sources
    and the weights, and the result for the distinct ids. Each of the last three may be
    -1.
    """
    length, ids = operand(frame, 0).length, int32s(operand(frame, 0).start)
    num_rows, last_vector = setting(frame, 1), setting(frame, 2) - 1
    has_sources, has_weights = setting(frame, 3) >= 0, setting(frame, 4) >= 0
    given_sources = int32s(operand(frame, max(setting(frame, 3), 0)).start)
    given_weights = int32s(operand(frame, max(setting(frame, 4), 0)).start)  # as bits
    size = 4 * (length + AHEAD + 2)
    memory = machine.allocate(7 * size + (4 << _bits_for(length)))
    if not memory:
        return 0
    rows, places = int32s(memory), int32s(memory + size)
    starts, sources = int32s(memory + 2 * size), int32s(memory + 3 * size)
    weights, own = int32s(memory + 4 * size), int32s(memory + 5 * size)
    group_of, board = int32s(memory + 6 * size), int32s(memory + 7 * size)

    count = 0
    for i in range(length):
        row, own[count] = ids[i], i
        count += (row >= 0) & (row < num_rows) & (_owner(row, pieces) == piece)

    bits, groups = _bits_for(count), 0
    machine.fill(memory + 7 * size, 4 << bits, -1)
    machine.fill(memory + 2 * size, 4 * (count + 2), 0)
    for k in range(count):
        row = ids[own[k]]
        rows[groups], places[groups], slot = row, own[k], _slot(row, bits)
        group = choose(board[slot] < 0, groups, board[slot])
        while rows[group] != row:
            slot = slot + 1 & (1 << bits) - 1
            group = choose(board[slot] < 0, groups, board[slot])
        board[slot] = group_of[k] = group
        starts[group + 2] += 1
        groups += group == groups

    # Entry g + 1 moves from the start of group g to its end, where g + 1 starts.
    for group in range(groups):
        starts[group + 2] += starts[group + 1]
    for k in range(count):
        i, at = own[k], starts[group_of[k] + 1]
        starts[group_of[k] + 1] = at + 1
        sources[at] = min(max(given_sources[i] if has_sources else i, 0), last_vector)
        if has_weights:
            weights[at] = given_weights[i]
    lists = memory, memory + size, memory + 2 * size, memory + 3 * size
    run_loop(frame, 0, groups, (*lists, memory + 4 * size))

    if setting(frame, 5) >= 0:
        distinct = int32s(result(frame, setting(frame, 5)).start)
        for i in range(length):
            if _owner(ids[i], pieces) == piece:
                distinct[i] = -1
        for group in range(groups):
            distinct[places[group]] = rows[group]
    machine.free(memory)
    return 1


@inlined
def _start_of(frame: int, bag: int, least: int, most: int) -> int:
    """Offsets that are out of order are held between `least` and `most`."""
    length, bags = operand(frame, 0).length, result(frame, 0).length
    if setting(frame, 3) < 0:
        return bag * (length // bags)
    offsets = int32s(operand(frame, setting(frame, 3)).start)
    return min(max(offsets[bag] if bag < bags else length, least), most)


def pool(frame: int, piece: int, pieces: int) -> int:
    """Lists the ids of some bags, without their padding.

    The settings give the number of rows, and the operands with the weights and the
    offsets, or -1. Without offsets, all bags have one length.
    """
    length, ids = operand(frame, 0).length, int32s(operand(frame, 0).start)
    num_rows, has_weights = setting(frame, 1), setting(frame, 2) >= 0
    given_weights = int32s(operand(frame, max(setting(frame, 2), 0)).start)
    first, last = share(result(frame, 0).length, piece, pieces)
    start = _start_of(frame, first, 0, length)
    end = _start_of(frame, last, start, length)
    size = 4 * (max(end - start, last - first) + AHEAD + 2)
    memory = machine.allocate(3 * size)
    if not memory:
        return 0
    starts, count = int32s(memory - 4 * first), 0
    sources, weights = int32s(memory + size), int32s(memory + 2 * size)
    for bag in range(first, last):
        starts[bag], stop = count, _start_of(frame, bag + 1, start, end)
        for i in range(start, stop):
            sources[count] = ids[i]
            if has_weights:
                weights[count] = given_weights[i]
            count += (ids[i] >= 0) & (ids[i] < num_rows)
        start = stop
    starts[last] = count
    lists = 0, 0, memory - 4 * first, memory + size, memory + 2 * size
    run_loop(frame, first, last, lists)
    machine.free(memory)
    return 1
