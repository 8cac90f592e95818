"""An operation with one definition, and other ways to compute it on some platforms.

JAX knows the platform only when it lowers a program, so the choice is a primitive. Only
the chosen way is traced.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, mlir

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._kernels import chunks, primitive
from jaxopt_pd._kernels.compiled import calls, choice, derived

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Flat = Callable[..., list[jax.Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Operation(Generic[Arguments, Result]):
    """Positional arguments are trees of arrays, and keywords are static.

    Attributes:
        definition: Plain JAX. It gives the types and the derivatives.
        on_accelerators: The same, up to the rounding of sums.
        compiled: Likewise, by the kernels for CPUs, where `choice` lets them run.
        on_a_cpu: Likewise, where they do not.
    """

    definition: Callable[Arguments, Result]
    on_accelerators: Callable[Arguments, Result] | None = None
    compiled: Callable[Arguments, Result] | None = None
    on_a_cpu: Callable[Arguments, Result] | None = None

    def __call__(self, *trees: Arguments.args, **options: Arguments.kwargs) -> Result:
        # Outside jit, a kernel would save less than it takes to load.
        return _call(self, tuple(options.items()), _checks.is_tracing(), trees)


class RowFunction(NamedTuple):
    """A function that treats each slice along `axis` alike, and on its own.

    `grad` sees that for itself in plain arithmetic. It cannot in a `custom_vjp`, or
    where all slices together choose between two ways to the same result.
    """

    name: str
    function: Callable[..., jax.Array]  # It keeps `axis` in place, at any length.
    axis: int
    may_be_compiled: bool = True

    def _by_kernel(self, x: jax.Array, *shared: jax.Array) -> list[jax.Array]:
        calls.require(
            self.axis == 0 and chunks.is_worth_chunks(len(x), _arrays.row_size(x))
        )
        return derived.each(lambda *given: [self.function(*given)], [x], shared)

    def __call__(self, x: jax.Array, *shared: jax.Array) -> jax.Array:
        traced, compiled = (
            jax.make_jaxpr(self.function)(x, *shared),
            self._by_kernel if self.may_be_compiled else None,
        )
        ways = _Ways(traced, None, compiled, on_rows=self)
        return operation_p.bind(x, *shared, ways=ways)[0]


class _Ways(NamedTuple):
    """An operation on flat arrays of known types."""

    traced: core.ClosedJaxpr
    on_accelerators: Flat | None
    compiled: Flat | None = None
    on_a_cpu: Flat | None = None
    on_rows: RowFunction | None = None

    def definition(self, *arrays: jax.Array) -> list[jax.Array]:
        return list(core.jaxpr_as_fun(self.traced)(*arrays))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call(
    operation: Operation[..., Result],
    options: tuple[tuple[str, object], ...],
    is_staged: bool,
    trees: tuple[object, ...],
) -> Result:
    arrays, tree = jax.tree.flatten(trees)

    def run(way: Callable[..., Result], *arrays: jax.Array) -> Result:
        return way(*tree.unflatten(arrays), **dict(options))

    def flat(way: Callable[..., Result]) -> Flat:
        return lambda *arrays: jax.tree.leaves(run(way, *arrays))

    definition = functools.partial(run, operation.definition)
    traced, shapes = jax.make_jaxpr(definition, return_shape=True)(*arrays)
    ways = _Ways(
        traced,
        operation.on_accelerators and flat(operation.on_accelerators),
        flat(operation.compiled) if is_staged and operation.compiled else None,
        operation.on_a_cpu and flat(operation.on_a_cpu),
    )
    return jax.tree.structure(shapes).unflatten(operation_p.bind(*arrays, ways=ways))


def stand_in_for(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The definition of an operation, if it serves on every platform.

    `grad` reads it in the operation's place, and so sees the lookups inside.
    """
    ways = eqn.params["ways"] if eqn.primitive is operation_p else None
    return ways.traced if ways and not (ways.on_accelerators or ways.on_rows) else None


def row_function_of(eqn: core.JaxprEqn) -> RowFunction | None:
    return eqn.params["ways"].on_rows if eqn.primitive is operation_p else None


def _on_a_cpu(context: mlir.LoweringRuleContext, *, ways: _Ways) -> Flat:
    plain = ways.on_a_cpu or ways.definition
    return (
        choice.first_that_runs(context, ways.compiled, plain)
        if ways.compiled
        else plain
    )


def _on_an_accelerator(context: mlir.LoweringRuleContext, *, ways: _Ways) -> Flat:
    lengths = (n for x in ways.traced.in_avals for n in jnp.shape(x))
    is_open = any(map(jax.export.is_symbolic_dim, lengths))
    return ways.definition if is_open else ways.on_accelerators or ways.definition


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, ways: _Ways
) -> tuple[list[jax.Array], list[int]]:
    traced = jax.make_jaxpr(jax.vmap(ways.definition, tuple(axes)))(*arrays)
    other = ways.on_accelerators and jax.vmap(ways.on_accelerators, tuple(axes))
    results = operation_p.bind(*arrays, ways=_Ways(traced, other))
    return results, [0] * len(results)


def _jvp(
    arrays: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, ways: _Ways
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    results, changes = primitive.jvp(ways.definition, arrays, tangents)
    # A row function has computed its result on the way to its derivative.
    return results if ways.on_rows else operation_p.bind(*arrays, ways=ways), changes


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *arrays: jax.Array, ways: _Ways
) -> list[jax.Array | None]:
    linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    zeros = [ad.zeros_like_aval(ways.traced.in_avals[i]) for i in linear]
    _, pull_back = jax.vjp(
        primitive.function_of(linear, ways.definition, arrays), *zeros
    )
    results = pull_back(list(map(ad.instantiate_zeros, cotangents)))
    found = dict(zip(linear, results, strict=True))
    return [found.get(i) for i in range(len(arrays))]


operation_p = primitive.define(
    "operation",
    multiple_results=True,
    eagerly=lambda *arrays, ways: ways.definition(*arrays),
    result_type=lambda *_, ways: ways.traced.out_avals,
    on_a_cpu=_on_a_cpu,
    elsewhere=_on_an_accelerator,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
