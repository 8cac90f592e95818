"""Working through entries a chunk at a time.

On a CPU, XLA writes each gather out in full before anything uses it, and memory that
large is slow to map. A chunk stays in the cache, and a loop can stop at the last entry
in use. Accelerators fuse these steps, so there the one chunk is everything.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import lax
from jax.extend import core

from jaxopt_pd import _arrays, _checks, _xla
from jaxopt_pd._kernels.compiled import calls
from jaxopt_pd._kernels.operation import Operation

Carry = TypeVar("Carry")
Entries = TypeVar("Entries")
Results = TypeVar("Results")
# In numbers: the most in a chunk, and the fewest that are worth a loop.
_CHUNK, _FEW = 2**16, 2**14
_scratch = Operation(
    lambda after, *, shapes: _xla.scratch(shapes), compiled=calls.blank
)


def _chunk_length(length: int, row_size: int) -> int:
    """A power of two, and at most an eighth of the entries."""
    most = min(_CHUNK // max(row_size, 1), length // 8)
    return 1 << max(most.bit_length() - 1, 0)


def in_whole_chunks(length: int, row_size: int) -> int:
    size = _chunk_length(length, row_size)
    return -(-length // size) * size


def is_worth_chunks(length: int, row_size: int) -> bool:
    if jax.export.is_symbolic_dim(length * row_size):
        return False
    return length >= 16 and length * row_size >= _FEW


def in_chunks(
    step: Callable[[Carry, Entries], tuple[Carry, Results]],
    carry: Carry,
    entries: Entries,
    count: jax.Array | int | None,
    row_size: int,
) -> tuple[Carry, Results]:
    """`step(carry, entries)`, for a step that gives the same for entries in pieces.

    Args:
        step: Gives the new carry, and results with a row for each entry.
        carry: Such as a table to write to.
        entries: Arrays with a row for each entry, and a length from
            `in_whole_chunks`.
        count: Entries from this one on are padding, and their results hold anything.
            None asks for one piece.
        row_size: The numbers that `step` handles for each entry.
    """
    length = len(jax.tree.leaves(entries)[0])
    # Outside jit, a loop would be compiled at every call.
    if count is None or not _checks.is_tracing():
        return step(carry, entries)
    size = math.gcd(length, _chunk_length(length, row_size))
    traced_step = jax.jit(step)

    def on_chunk(carry: Carry, start: jax.Array | int) -> tuple[Carry, Results]:
        def cut(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(_arrays.replicated(x), start, size)

        return traced_step(carry, jax.tree.map(cut, entries))

    def body(i: jax.Array, state: tuple[Carry, Results]) -> tuple[Carry, Results]:
        def paste(whole: jax.Array, chunk: jax.Array) -> jax.Array:
            chunk = _arrays.replicated(chunk)
            return lax.dynamic_update_slice_in_dim(whole, chunk, i * size, 0)

        carry, results = on_chunk(state[0], i * size)
        return carry, jax.tree.map(paste, state[1], results)

    def loop() -> tuple[Carry, Results]:
        shapes = jax.eval_shape(on_chunk, carry, 0)
        axes = _arrays.axes_of((shapes, count))
        each, tree = jax.tree.flatten(shapes[1])
        whole = [jax.ShapeDtypeStruct((length, *x.shape[1:]), x.dtype) for x in each]
        after = jax.tree.leaves((entries, count))
        results = tree.unflatten(whole and _scratch(after, shapes=tuple(whole)))
        start = jax.tree.map(lambda x: _arrays.vary(x, axes), (carry, results))
        return lax.fori_loop(0, (count + size - 1) // size, body, start)

    def at_once() -> tuple[Carry, Results]:
        new, results = step(carry, entries)
        outcome = new, jax.tree.map(_arrays.replicated, results)
        axes = _arrays.axes_of((outcome, count))
        return jax.tree.map(lambda x: _arrays.vary(x, axes), outcome)

    return _on_a_cpu(loop, at_once)


def _on_a_cpu(loop: Callable[[], Results], otherwise: Callable[[], Results]) -> Results:
    """`otherwise` also gives the derivative, which a loop of unknown length lacks."""
    first, shapes = jax.make_jaxpr(loop, return_shape=True)()
    second = jax.make_jaxpr(otherwise)()

    def evaluator(
        jaxpr: core.Jaxpr,
    ) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
        return lambda consts: core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, consts))()

    run_first, run_second = evaluator(first.jaxpr), evaluator(second.jaxpr)

    @jax.custom_jvp
    def run(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        return lax.platform_dependent(
            cpu=lambda: run_first(a), default=lambda: run_second(b)
        )

    run.defjvp(lambda given, tangents: jax.jvp(run_second, given[1:], tangents[1:]))
    return jax.tree.structure(shapes).unflatten(run(first.consts, second.consts))
