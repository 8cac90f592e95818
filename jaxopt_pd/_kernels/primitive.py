"""Registering a primitive whose way to compute is chosen when it is lowered."""

from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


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
    transpose: Rule,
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
    ad.primitive_transposes[primitive] = transpose
    return primitive
