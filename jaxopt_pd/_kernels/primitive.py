"""Registering a primitive whose way to compute is chosen when it is lowered."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


def function_of(
    chosen: Sequence[int], definition: Rule, arrays: Sequence[jax.Array]
) -> Rule:
    """`definition`, with all but the chosen arrays held fixed."""

    def function(*given: jax.Array) -> list[jax.Array]:
        new = dict(zip(chosen, given, strict=True))
        return definition(*(new.get(i, x) for i, x in enumerate(arrays)))

    return function


def jvp(
    definition: Rule,
    arrays: Sequence[jax.Array],
    tangents: Sequence[jax.Array | ad.Zero],
    **params: object,
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    """The rule of a primitive with several results, from its definition."""
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    results, changes = jax.jvp(
        function_of(moving, functools.partial(definition, **params), arrays),
        [arrays[i] for i in moving],
        [tangents[i] for i in moving],
    )
    return results, [
        ad.Zero(jax.typeof(x)) if x.dtype == jax.dtypes.float0 else x for x in changes
    ]


def batch(
    definition: Rule,
    arrays: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: object,
) -> tuple[list[jax.Array], list[int]]:
    """Likewise."""
    results = jax.vmap(functools.partial(definition, **params), tuple(axes))(*arrays)
    return results, [0] * len(results)


def lowering(choose: Rule, *, multiple_results: bool) -> Rule:
    """`choose` takes a lowering's context and the params, and gives a JAX function."""

    def lower(
        context: mlir.LoweringRuleContext, *values: mlir.ir.Value, **params: object
    ) -> object:
        way = choose(context, **params)
        return mlir.lower_fun(way, multiple_results)(context, *values)

    return lower


def define(
    name: str,
    *,
    multiple_results: bool,
    eagerly: Rule,
    result_type: Rule,
    on_a_cpu: Rule,
    elsewhere: Rule,
    batch: Rule,
    jvp: Rule,
    transpose: Rule | None = None,
) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(eagerly)
    primitive.def_abstract_eval(result_type)
    for platform, choose in ((None, elsewhere), ("cpu", on_a_cpu)):
        rule = lowering(choose, multiple_results=multiple_results)
        mlir.register_lowering(primitive, rule, platform)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    return primitive
