"""Compiling a kernel, or finding it on disk, and registering it with XLA."""

import ctypes
import functools
import hashlib
import inspect
import itertools
import pathlib
import threading
from collections.abc import Callable, Iterable

import jax
import llvmlite.binding
import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from jaxopt_pd._kernels.compiled import frames, groups, linking, loops, rows
from jaxopt_pd._kernels.compiled.choice import Unavailable
from jaxopt_pd._kernels.compiled.formulas import Loop

KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        rows.read,
        rows.write,
        groups.search,
        groups.sum_repeats,
        groups.update,
        groups.pool,
        groups.each,
    )
}
_LOCK = threading.Lock()
_MOST_LOOPS = 2**16
_NUMBERS = itertools.count(1 + len(KERNELS))


def _digest(files: Iterable[pathlib.Path]) -> str:
    return hashlib.sha256(b"".join(x.read_bytes() for x in sorted(files))).hexdigest()


def _compile_or_load(function: CFunc) -> None:
    """Numba would run damaged code from its cache, so a digest is kept beside it."""
    name = function.__qualname__
    folder = pathlib.Path(FunctionCache(inspect.unwrap(function)).cache_path)
    seal, pattern = folder / f"{name}.sha256", f"*.{name}-*.nb[ic]"
    if not seal.exists() or seal.read_bytes() != _digest(folder.glob(pattern)).encode():
        for file in folder.glob(pattern):
            file.unlink(missing_ok=True)
    function.enable_caching()
    function.compile()
    if not function.cache_hits:
        seal.write_text(_digest(folder.glob(pattern)))


@functools.cache
def _compiled(function: Callable[..., int]) -> CFunc:
    # Numba would miss a change to a file that the function only calls into.
    sources = pathlib.Path(__file__).parent.glob("*.py")
    function.__qualname__ = f"{function.__name__}_{_digest(sources)[:12]}"
    signature = (numba.int64,) * function.__code__.co_argcount, numba.int64
    new = functools.partial(CFunc, function, signature, {}, {"error_model": "numpy"})
    try:
        _compile_or_load(result := new())
    except (RuntimeError, OSError):  # There is no folder to write to.
        (result := new()).compile()
    return result


@functools.cache
def _table() -> ctypes.Array[ctypes.c_int64]:
    table = (ctypes.c_int64 * (1 + len(KERNELS) + _MOST_LOOPS))()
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


@functools.cache
def _register_code(code: str) -> int:
    if (number := next(_NUMBERS)) >= len(_table()):
        raise Unavailable
    _table()[number] = linking.address_of(code, loops.NAME)
    return number


def register_loop(loop: Loop) -> int:
    """The number by which a kernel finds this loop."""
    code = loops.code_of(loop)
    with _LOCK:
        return _register_code(code)
