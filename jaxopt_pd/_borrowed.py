"""Every name of JAX that we use and that is not public.

None is read with a default, so one that is gone raises, and turns no check off.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import jax.core
from jax.extend import core
from jax.interpreters import mlir

# The names of primitives. A test holds each against a jaxpr that JAX makes.
CALLS = ("jit", "closed_call")
REMAT = "remat2"
RELABELS = ("copy", "pvary", "reshard", "sharding_constraint")
PLACEMENTS = (*RELABELS, "device_put")
DRAWS = ("random_bits", "threefry2x32")
_WRITES = ("while", "scan", "scatter", "scatter-add", "update_rows")
CUSTOM_JVP = "custom_jvp_call"
# An operation that is missing here makes a gradient dense, and never wrong.
ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    cbrt ceil clamp complex conj convert_element_type cos cosh digamma div eq erf
    erf_inv erfc exp exp2 expm1 floor fma ge gt igamma igammac imag integer_pow
    is_finite le lgamma log log1p log2 logistic lt max min mul name ne neg nextafter not
    one_minus_square or polygamma pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor zeta
    """.split()
)
# Each with the parameter that names the axes along which it works, or that it removes.
ALONG_AXES = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    "rev": "dimensions",
    "sort": "dimension",
    "top_k": "axis",
}
REDUCTIONS = {
    **{f"reduce_{x}": "axes" for x in ("and", "max", "min", "or", "prod", "sum")},
    "argmax": "axes",
    "argmin": "axes",
    "squeeze": "dimensions",
}

# Under jax_remat3, these operations are objects that one primitive calls.
_CALLED_OBJECTS = {"RematTraced": REMAT, "CheckpointName": "name"}


def operation(eqn: core.JaxprEqn) -> tuple[str, Mapping[str, Any]]:
    """The name and the parameters of what `eqn` does."""
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name, eqn.params
    called = eqn.params["_prim"]
    name = type(called).__name__
    return _CALLED_OBJECTS.get(name, name), called.params


def varying_axes(*types: jax.core.AbstractValue) -> frozenset[Hashable]:
    """The `shard_map` axes over which any of these types of arrays differs."""
    arrays = (t for t in types if isinstance(t, jax.core.ShapedArray))
    return frozenset().union(*(t.manual_axis_type.varying for t in arrays))


def _is_written_out(eqn: Any, position: int) -> bool:
    """Whether XLA holds all of this result in memory, whatever reads it."""
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in _WRITES
    body = eqn.params["jaxpr"].jaxpr
    result = body.outvars[position]
    makers = (x for x in body.eqns if any(var is result for var in x.outvars))
    return any(_is_written_out(x, x.outvars.index(result)) for x in makers)


def may_be_computed(x: Any) -> bool:
    """Whether XLA may compute only the rows of `x` that are read.

    It does not for an argument of the function that is being staged, or for a table
    into which rows have been written. It inlines an inner `jit` or `checkpoint`.
    """
    if type(x).__name__ != "DynamicJaxprTracer":
        return True
    if x.parent is not None:
        return not _is_written_out(x.parent, x.parent.outvars.index(x.val))
    trace = x._trace
    calls = "jit", "checkpoint", "remat"
    is_call = trace.frame.debug_info.traced_for.startswith(calls)
    return is_call and type(trace.parent_trace).__name__ not in (
        "EvalTrace",
        "NoneType",
    )


def is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """Whether XLA may split what is being lowered over devices."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(
            n > 1 and x not in axes.manual_axes for x, n in axes.mesh.shape.items()
        )
    return axes.num_devices > 1


def is_for_one_cpu_here(context: mlir.LoweringRuleContext) -> bool:
    """Whether what is being lowered runs in this process, whole on each device."""
    module = context.module_context
    is_here = not module.lowering_parameters.for_export
    return (
        is_here and tuple(module.platforms) == ("cpu",) and not is_partitioned(context)
    )
