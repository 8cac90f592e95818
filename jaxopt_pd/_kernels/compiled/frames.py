"""The kernels' side of XLA's foreign function interface, which `interface` lays out.

XLA calls `handle` with a *frame*, which holds the arrays. `handle` splits the work into
pieces, and it and XLA's own threads each claim the next piece until none is left. It
never waits for a thread to start, so kernels cannot hold each other up.
"""

from typing import NamedTuple

from jaxopt_pd._kernels.compiled import machine
from jaxopt_pd._kernels.compiled.interface import CONSTANTS, INT32S, SIZES, WORDS
from jaxopt_pd._kernels.compiled.machine import inlined, int32s, words

# The name of an array with the address of `help_with`, and then that of each kernel and
# of each loop.
TABLE = "jaxopt_pd_kernels"
_table = machine.symbol(TABLE)

# Numba takes these as constants, which it cannot do with the entries of a dict.
_API, _CONTEXT = WORDS["CallFrame.api"], WORDS["CallFrame.ctx"]
_NUM_OPERANDS, _OPERANDS = WORDS["CallFrame.args.size"], WORDS["CallFrame.args.args"]
_RESULTS, _ATTRIBUTES = WORDS["CallFrame.rets.rets"], WORDS["CallFrame.attrs.attrs"]
_DATA, _RANK, _SHAPE = WORDS["Buffer.data"], WORDS["Buffer.rank"], WORDS["Buffer.dims"]
_SETTINGS = WORDS["Array.data"]
# Each of XLA's functions is its place, and the size of its arguments.
_NEW_ERROR = WORDS["Api.Error_Create"], SIZES["Error_Create_Args"]
_FREE_ERROR = WORDS["Api.Error_Destroy"], SIZES["Error_Destroy_Args"]
_SCHEDULE = WORDS["Api.ThreadPool_Schedule"], SIZES["ThreadPool_Schedule_Args"]
_NUM_THREADS = WORDS["Api.ThreadPool_NumThreads"], SIZES["ThreadPool_NumThreads_Args"]
_OUT_OF_MEMORY = CONSTANTS["Error_Code_RESOURCE_EXHAUSTED"]
# At registration, XLA asks for metadata: the handler's version and traits.
_EXTENSION = WORDS["CallFrame.extension_start"]
_EXTENSION_TYPE = INT32S["Metadata_Extension.extension_base.type"]
_ASKS_FOR_METADATA = CONSTANTS["Extension_Metadata"]
_METADATA = WORDS["Metadata_Extension.metadata"]
_VERSION_SIZE = WORDS["Metadata.api_version.struct_size"]
_VERSION_EXTENSION = WORDS["Metadata.api_version.extension_start"]
_MAJOR = INT32S["Metadata.api_version.major_version"]
_MINOR = INT32S["Metadata.api_version.minor_version"]
_TRAITS, _THEIR_MINOR = (
    INT32S["Metadata.traits"],
    INT32S["Api.api_version.minor_version"],
)
_VERSION_BYTES, _OUR_MAJOR = SIZES["Api_Version"], CONSTANTS["API_MAJOR"]
# The words of a job. The last thread to let go of it frees it.
_KERNEL, _FRAME, _PIECES, _CLAIMED, _DONE, _FAILED, _HOLDERS = range(7)
_MOST_THREADS = 32

_arguments = machine.on_the_stack(64)
_message = machine.text("A kernel of jaxopt_pd found no memory for a batch of ids.")


class Buffer(NamedTuple):
    start: int
    length: int
    row_size: int


@inlined
def _buffer(address: int) -> Buffer:
    fields, row_size = words(address), 1
    shape = words(fields[_SHAPE])
    for axis in range(1, fields[_RANK]):
        row_size *= shape[axis]
    return Buffer(fields[_DATA], shape[0] if fields[_RANK] else 1, row_size)


@inlined
def operand(frame: int, index: int) -> Buffer:
    return _buffer(words(words(frame)[_OPERANDS])[index])


@inlined
def result(frame: int, index: int) -> Buffer:
    return _buffer(words(words(frame)[_RESULTS])[index])


@inlined
def num_operands(frame: int) -> int:
    return words(frame)[_NUM_OPERANDS]


@inlined
def setting(frame: int, index: int) -> int:
    """The kernel's own start at 0. Before them are the three that `handle` reads."""
    array = words(words(frame)[_ATTRIBUTES])[0]
    return words(words(array)[_SETTINGS])[index + 3]


@inlined
def function_at(number: int) -> int:
    return words(_table())[number]


@inlined
def share(length: int, piece: int, pieces: int) -> tuple[int, int]:
    return length * piece // pieces, length * (piece + 1) // pieces


@inlined
def _ask(frame: int, function: tuple[int, int], a: int, b: int, c: int) -> int:
    """Calls XLA with up to three arguments. Gives an error, or 0."""
    (place, size), address = function, _arguments()
    fields = words(address)
    fields[0], fields[1], fields[2], fields[3], fields[4] = size, 0, a, b, c
    return machine.call(words(words(frame)[_API])[place], address)


@inlined
def _ask_the_pool(frame: int, function: tuple[int, int], a: int, b: int) -> bool:
    """Whether it succeeded. XLA may run without a pool of threads."""
    error = _ask(frame, function, words(frame)[_CONTEXT], a, b)
    if error:
        _ask(frame, _FREE_ERROR, error, 0, 0)
    return not error


@inlined
def _work(job: int) -> None:
    fields = words(job)
    piece = machine.atomic_add(job + 8 * _CLAIMED, 1)
    while piece < fields[_PIECES]:
        given = fields[_FRAME], piece, fields[_PIECES]
        if not machine.call_with_three(fields[_KERNEL], *given):
            machine.atomic_add(job + 8 * _FAILED, 1)
        machine.atomic_add(job + 8 * _DONE, 1)
        piece = machine.atomic_add(job + 8 * _CLAIMED, 1)


@inlined
def _let_go(job: int) -> None:
    if machine.atomic_add(job + 8 * _HOLDERS, -1) == 1:
        machine.free(job)


def help_with(job: int) -> int:
    """Runs on a thread of XLA's, perhaps after the job has ended."""
    _work(job)
    _let_go(job)
    return 0


@inlined
def _run(frame: int) -> bool:
    kernel, pieces = function_at(setting(frame, -3)), setting(frame, -2)
    answer, threads = _arguments(), 1
    if pieces > 1 and _ask_the_pool(frame, _NUM_THREADS, answer, 0):
        threads = min(words(answer)[0], pieces, _MOST_THREADS)
    job = machine.allocate(64) if threads > 1 else 0
    if not job:
        return machine.call_with_three(kernel, frame, 0, 1) != 0
    machine.fill(job, 64, 0)
    fields, pieces = words(job), min(pieces, threads * setting(frame, -1))
    fields[_KERNEL], fields[_FRAME] = kernel, frame
    fields[_PIECES], fields[_HOLDERS] = pieces, threads
    for _ in range(threads - 1):
        if not _ask_the_pool(frame, _SCHEDULE, function_at(0), job):
            _let_go(job)
    _work(job)
    while machine.atomic_load(job + 8 * _DONE) < pieces:
        pass
    has_failed = fields[_FAILED]
    _let_go(job)
    return not has_failed


def handle(frame: int) -> int:
    """Runs the kernel that the frame names. Gives an error of XLA's, or 0."""
    extension = words(frame)[_EXTENSION]
    if extension and int32s(extension)[_EXTENSION_TYPE] == _ASKS_FOR_METADATA:
        metadata = words(extension)[_METADATA]
        wide, narrow = words(metadata), int32s(metadata)
        wide[_VERSION_SIZE], wide[_VERSION_EXTENSION] = _VERSION_BYTES, 0
        narrow[_MAJOR], narrow[_TRAITS] = _OUR_MAJOR, 0
        # The layout has been checked against the header of this very version.
        narrow[_MINOR] = int32s(words(frame)[_API])[_THEIR_MINOR]
        return 0
    if _run(frame):
        return 0
    return _ask(frame, _NEW_ERROR, _message(), _OUT_OF_MEMORY, 0)
