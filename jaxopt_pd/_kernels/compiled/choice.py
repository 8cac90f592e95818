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
from jaxopt_pd._kernels.compiled import interface
from jaxopt_pd._kernels.compiled.formulas import Loop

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
    return way if _are_on() and _borrowed.is_for_one_cpu_here(context) else plain


def _are_on() -> bool:
    value = os.environ.get("JAXOPT_PD_KERNELS") or "1"
    if value not in ("0", "1"):
        raise ValueError(
            f"JAXOPT_PD_KERNELS must be 0 for plain JAX, or 1 or unset, got {value!r}."
        )
    return value == "1"


@functools.cache
def _fit_xla() -> bool:
    if misfit := interface.misfit():
        _checks.warn(
            f"The CPU kernels are off, and plain JAX runs in their place: {misfit}."
            " Upgrade jaxopt_pd for this jaxlib, or set JAXOPT_PD_KERNELS=0."
        )
    return misfit is None


@functools.cache
def number_of(name: str) -> int | None:
    """Registers a kernel with XLA. None if Numba is not there, or it cannot run."""
    if importlib.util.find_spec("numba") is None or not _fit_xla():
        return None
    try:
        return importlib.import_module(f"{__package__}.loading").register(name)
    except Exception as error:  # No step may fail because of an optional package.
        _checks.warn(
            f"The CPU kernel {name!r} is off, and plain JAX runs in its place, because"
            f" of {error!r}. Run pip install -U numba, or set JAXOPT_PD_KERNELS=0."
        )
        return None


def number_of_loop(kernel: str, loop: Loop) -> int:
    """Compiles a loop for `kernel` to call."""
    if number_of(kernel) is None:
        raise Unavailable
    return importlib.import_module(f"{__package__}.loading").register_loop(loop)
