"""Where the compiled kernels run."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import TypeVar

import jax
from jax.interpreters import mlir

from jaxopt_pd import _borrowed, _checks

Result = TypeVar("Result")


class Unavailable(Exception):
    """A kernel does not take these arguments, or cannot be had."""


def first_that_runs(
    context: mlir.LoweringRuleContext,
    compiled: Callable[..., Result],
    plain: Callable[..., Result],
) -> Callable[..., Result]:
    """The way to lower an operation for a CPU."""

    def way(*arrays: jax.Array) -> Result:
        try:
            return compiled(*arrays)
        except Unavailable:
            return plain(*arrays)

    # XLA cannot split a kernel over devices, and another process would not have it.
    is_on = os.environ.get("JAXOPT_PD_KERNELS") != "0"
    return way if is_on and _borrowed.is_for_one_cpu_here(context) else plain


@functools.cache
def number_of(name: str) -> int | None:
    """Registers a kernel with XLA. None if Numba is not there, or fails."""
    if importlib.util.find_spec("numba") is None:
        return None
    try:
        return importlib.import_module(f"{__package__}.loading").register(name)
    except Exception as error:  # No step may fail because of an optional package.
        _checks.warn(
            f"The CPU kernel {name!r} is off, and plain JAX runs in its place, because"
            f" of {error!r}. Run pip install -U 'jaxopt-pd[cpu]', or set"
            " JAXOPT_PD_KERNELS=0."
        )
        return None
