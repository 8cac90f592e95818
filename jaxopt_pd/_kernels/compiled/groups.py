"""The kernels that group ids. They are written as those of `rows.py` are."""

from jaxopt_pd._kernels.compiled import machine
from jaxopt_pd._kernels.compiled.frames import operand, result, share
from jaxopt_pd._kernels.compiled.machine import choose, float32, inlined, int32s

_BITS_OF_ONE = 0x3F800000


@inlined
def _slot(row: int, bits: int) -> int:
    """Mixed twice, since ids with a common stride would crowd after one product."""
    mixed = row * 0x9E3779B1 & 0xFFFFFFFF
    return ((mixed ^ mixed >> 15) * 0x2C1B3C6D & 0xFFFFFFFF) >> 32 - bits


def search(frame: int, piece: int, pieces: int) -> int:
    """Keeps the first position of each id in a hash table. 0 if there is no memory."""
    lists, bits = operand(frame, 0), 1
    length = lists.row_size
    # Four slots for an id make few collisions, but a long list would leave the cache.
    while 1 << bits < min(4 * length, max(2 * length, 2**17)):
        bits += 1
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


def plan_merge(frame: int, piece: int, pieces: int) -> int:
    """Lists the distinct ids, and gives each one that repeats a vector of zeros.

    `targets` says to which vector each entry must then be added, or -1.
    """
    length, vectors = operand(frame, 0).length, operand(frame, 4)
    ids, first = int32s(operand(frame, 0).start), int32s(operand(frame, 1).start)
    sources, weights = int32s(operand(frame, 2).start), int32s(operand(frame, 3).start)
    new_ids = int32s(result(frame, 0).start)
    new_sources = int32s(result(frame, 1).start)
    new_weights = int32s(result(frame, 2).start)  # as bits, which `choose` takes
    sums, targets = result(frame, 3), int32s(result(frame, 4).start)

    for i in range(length):  # Marks the first entry of each id that repeats.
        is_repeat = (first[i] >= 0) & (first[i] < i)
        targets[choose(is_repeat, first[i], i)] = 0
        targets[i] = -1
    count, in_use = 0, vectors.length
    for i in range(length):
        is_repeat, is_marked = (first[i] >= 0) & (first[i] < i), targets[i] == 0
        new_ids[count] = ids[i]
        new_sources[count] = choose(is_marked, in_use, sources[i])
        new_weights[count] = choose(is_marked, _BITS_OF_ONE, weights[i])
        earlier = targets[choose(is_repeat, first[i], i)]
        targets[i] = choose(is_marked, in_use, earlier)
        count += first[i] == i
        in_use += is_marked
    for i in range(count, result(frame, 0).length):
        new_ids[i], new_sources[i], new_weights[i] = -1, 0, 0
    int32s(result(frame, 5).start)[0] = count

    size = 4 * vectors.row_size
    given = vectors.length * size
    machine.copy(sums.start, vectors.start, given)
    machine.fill(sums.start + given, min(in_use, sums.length) * size - given, 0)
    return 1
