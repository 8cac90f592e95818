"""Declaring that a function treats each slice along an axis alike, and on its own.

`grad` sees that for itself in plain arithmetic. It cannot in a `custom_vjp`, or where
all slices together choose between two ways to the same result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

row_function_p = core.Primitive("row_function")


class _Options(TypedDict):
    name: str
    function: Callable[..., jax.Array]
    axis: int
    jaxpr: core.ClosedJaxpr  # for those who read what a traced function does


def call_on_rows(
    name: str,
    function: Callable[..., jax.Array],
    axis: int,
    x: jax.Array,
    *shared: jax.Array,
) -> jax.Array:
    """`function(x, *shared)`. It must keep `axis` in place, and take any length."""
    jaxpr = jax.make_jaxpr(function)(x, *shared)
    return row_function_p.bind(
        x, *shared, name=name, function=function, axis=axis, jaxpr=jaxpr
    )


def _call(*operands: jax.Array, **options: Unpack[_Options]) -> jax.Array:
    return options["function"](*operands)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | ad.Zero],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]:
    dense = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(options["function"], list(primals), dense)


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    **options: Unpack[_Options],
) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(_call, **options), tuple(axes))(*operands), 0


row_function_p.def_impl(_call)
row_function_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals[0])
mlir.register_lowering(row_function_p, mlir.lower_fun(_call, multiple_results=False))
batching.primitive_batchers[row_function_p] = _batch
ad.primitive_jvps[row_function_p] = _jvp
