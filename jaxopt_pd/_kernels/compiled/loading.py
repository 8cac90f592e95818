"""Compiling a kernel, or finding it on disk, and registering it with XLA."""

import ctypes
import functools
import hashlib
import pathlib
import threading
from collections.abc import Callable

import jax
import llvmlite.binding
import numba
from numba.core.ccallback import CFunc

from jaxopt_pd._kernels.compiled import frames, groups, rows

KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        rows.blank,
        rows.read,
        rows.write,
        rows.pool,
        rows.mean_squares,
        groups.search,
        groups.sum_repeats,
        groups.plan_merge,
    )
}
_LOCK = threading.Lock()


@functools.cache
def _compiled(function: Callable[..., int]) -> CFunc:
    # Numba would miss a change to a file that the function only calls into.
    sources = sorted(pathlib.Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources))
    function.__qualname__ = f"{function.__name__}_{digest.hexdigest()[:12]}"
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compile_it = functools.partial(numba.cfunc, signature, error_model="numpy")
    try:
        return compile_it(cache=True)(function)
    except (RuntimeError, OSError):  # There is no folder to write to.
        return compile_it()(function)


@functools.cache
def _table() -> ctypes.Array[ctypes.c_int64]:
    table = (ctypes.c_int64 * (1 + len(KERNELS)))()
    # A step may still be running while Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
    llvmlite.binding.add_symbol(frames.TABLE, ctypes.addressof(table))
    table[0] = _compiled(frames.help_with).address
    return table


@functools.cache
def _register(name: str) -> int:
    number = 1 + list(KERNELS).index(name)
    table = _table()
    table[number] = _compiled(KERNELS[name]).address
    handler = jax.ffi.pycapsule(_compiled(frames.handle).ctypes)
    jax.ffi.register_ffi_target(f"jaxopt_pd_{name}", handler, platform="cpu")
    return number


def register(name: str) -> int:
    """The number by which a call names this kernel."""
    with _LOCK:
        return _register(name)
