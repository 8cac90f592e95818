"""Telling why a large table costs more than the rows that were read, and the fix."""

import math

from jaxopt_pd import _checks
from jaxopt_pd._autodiff.program import LARGE, Program
from jaxopt_pd._autodiff.reads import Lookup

# A gradient for each example is worth a warning from this many numbers in all.
_LARGE_IN_ALL = 2**25
# A row that is so many times what a lookup reads of it is a table of its own.
_STACKED = 256
FIX = (
    "Look its rows up first, and apply that operation to the result. If the operation"
    " needs no gradient, give it lax.stop_gradient(table)."
)


def obstacle(program: Program, leaf: int, *, allow_frozen: bool = True) -> str:
    """Names what reads all of a leaf, and what stands between it and a lookup."""
    program = program.as_written
    whole = program.whole_reads(leaf, allow_frozen=allow_frozen)
    route = max((r.operations for r in program.routes[leaf]), key=len, default=())
    route = [name for name in route if name not in whole]
    return ", and then ".join(", ".join(names) for names in (whole, route) if names)


def _is_large(shape: tuple[int, ...], examples: int) -> bool:
    return math.prod(shape) >= LARGE or math.prod(shape) * examples >= _LARGE_IN_ALL


def _cost(examples: int) -> str:
    return "the whole table" + f" for each of {examples} examples" * (examples > 1)


def _warn_if_stacked(program: Program, leaf: int, name: str, examples: int) -> bool:
    """Whatever the form of the gradient, it has whole rows of the leading axis."""
    shape = program.shape(leaf)
    if not _is_large(shape, examples) or (len(shape) == 2 and shape[0] >= shape[1]):
        return False
    row_size = math.prod(shape[1:])
    routes = program.as_written.routes[leaf]
    least = min((route.slice_size for route in routes), default=row_size)
    if least * _STACKED > row_size:
        return False
    # A lookup may read one row of every field at once.
    after_ids = math.prod(shape[shape.index(max(shape)) + 1 :])
    width = min(least, after_ids) if after_ids > 1 else least
    _checks.warn(
        f"params{name}, of shape {shape}, has rows of {row_size} numbers, of which a"
        f" lookup ({obstacle(program, leaf) or 'gather'}) reads {least}. A gradient"
        f" holds whole rows, so a step costs {_cost(examples)}. Store it with one row"
        f" for each id, in shape {(math.prod(shape) // width, width)}, and read stacked"
        " tables as table[field * rows_per_field + ids]. Or give each its own leaf."
    )
    return True


def warn_if_rows_are_long(
    program: Program, leaf: int, name: str, examples: int = 1
) -> None:
    """For a sparse gradient, which has a whole row for each piece that is read."""
    shape, held, read = program.shape(leaf), 0, 0
    for use in program.lookups(leaf):
        assert isinstance(use.read, Lookup)
        held += math.prod(use.loops) * use.read.terms * math.prod(shape[1:])
        read += math.prod(use.loops) * use.read.terms * math.prod(use.read.sizes)
    if _warn_if_stacked(program, leaf, name, examples):
        return
    if _is_large(shape, examples) and 2 * held >= math.prod(shape) and held >= 2 * read:
        _checks.warn(
            f"params{name}, of shape {shape}, has so many small parts of its rows read"
            f" that a step costs {_cost(examples)}, since a gradient holds a whole row"
            " for each part. Look the rows up first and then index them, as in"
            " table[a][:, b]."
        )


def warn_if_dense(program: Program, leaf: int, name: str, examples: int = 1) -> None:
    """For a leaf with a dense gradient."""
    shape = program.shape(leaf)
    if not _is_large(shape, examples) or _warn_if_stacked(
        program, leaf, name, examples
    ):
        return
    choose = "Choose it with tables=, and its gradient will be sparse."
    if not program.uses[leaf]:
        cause, fix = "is not read by fun", choose
    elif not program.as_written.routes[leaf]:
        return
    elif not program.whole_reads(leaf):
        cause, fix = "is looked up with no gradient", choose
    else:
        cause = f"feeds a lookup, but is read whole by {obstacle(program, leaf)}"
        fix = FIX
    _checks.warn(
        f"params{name}, of shape {shape}, {cause}, so its gradient is dense and a step"
        f" may cost {_cost(examples)}. {fix}"
    )
