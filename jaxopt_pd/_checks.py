"""Argument checks. A message names the argument, the value and the fix."""

import inspect
import math
import numbers
import traceback
import warnings
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd._types import Integers

# Ids are int32, and the largest int32 is kept free so that it is always padding.
MAX_ROWS = 2**31 - 2


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_tracing() -> bool:
    """Whether operations are being staged, as under `jit`, and not run one by one."""
    return is_traced(jax.lax.iota(np.int32, 0))


def warn(message: str) -> None:
    """Warns at the user's own line, past the frames of the libraries between."""
    libraries = {"jaxopt_pd", "jax", "optax", "flax", "equinox", "contextlib"}
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = (f.f_globals.get("__name__", "").partition(".")[0] for f in frames)
    level = next((n for n, name in enumerate(packages, 1) if name not in libraries), 1)
    warnings.warn(message, stacklevel=level)


def takes(function: Any, count: int) -> bool:
    """Whether it can be called with so many arguments, as far as its signature says."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    finite: bool = True,
) -> None:
    """Refuses all but a real scalar in range. Of a tracer, only the shape is known."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if not (value.shape == () if is_array else isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a single number, got {value!r}.")
    if is_traced(value):
        return
    x = float(value)
    if (
        math.isnan(x)
        or (finite and math.isinf(x))
        or (above is not None and x <= above)
        or (at_least is not None and x < at_least)
        or (below is not None and x >= below)
        or (at_most is not None and x > at_most)
    ):
        limits = {">": above, ">=": at_least, "<": below, "<=": at_most}
        wanted = " and".join(f" {op} {v}" for op, v in limits.items() if v is not None)
        kind = "finite number" if finite else "number"
        raise ValueError(f"{name} must be a {kind}{wanted}, got {value}.")


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    value = int(value)
    if value < low or (high is not None and value > high):
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, got {value}.")
    return value


def full_precision(**settings: object) -> None:
    """Refuses settings that `optax.inject_hyperparams` has rounded to 16 bits."""
    for name, value in settings.items():
        dtype = getattr(value, "dtype", None)
        if dtype in (jnp.bfloat16, jnp.float16):
            raise ValueError(
                f"{name} must be at least float32, got {value} in {dtype}, which rounds"
                " it. Give optax.inject_hyperparams hyperparam_dtype=jnp.float32."
            )


def rate(value: optax.ScalarOrSchedule, name: str = "learning_rate") -> optax.Schedule:
    """Returns a number or a schedule as a schedule."""
    if callable(value):
        return value
    number(name, value, at_least=0)
    return lambda _: value


def bounds(value: Any, name: str = "bounds") -> None:
    if value is None:
        return
    message = f"{name} must be (low, high) with low <= high, got {value!r}."
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(message)
    low, high = value
    number(f"{name}[0]", low, finite=False)
    number(f"{name}[1]", high, finite=False)
    if not (is_traced(low) or is_traced(high)) and float(low) > float(high):
        raise ValueError(message)


def num_rows(value: object, name: str = "num_rows") -> int:
    rows = integer(name, value, 1)
    if rows > MAX_ROWS:
        raise ValueError(
            f"{name} must be at most {MAX_ROWS}, since ids are int32, got {rows}. Split"
            " the table, or map the ids to fewer rows with hash_ids."
        )
    return rows


def fits_int32(name: str, values: jax.Array | np.ndarray) -> None:
    """Refuses concrete integers that JAX would cut to 32 bits."""
    if is_traced(values) or np.can_cast(values.dtype, np.int32) or not values.size:
        return
    values = np.asarray(values)
    for extreme in (int(values.min()), int(values.max())):
        if not -(2**31) <= extreme < 2**31:
            raise ValueError(
                f"{name} must fit in int32, got {extreme}. Map wide values to rows with"
                " hash_ids, before they reach JAX."
            )


def ids(values: Integers, name: str = "ids") -> jax.Array:
    """Returns integer `values` as int32, never wrapped onto another row."""
    if not isinstance(values, jax.Array):
        if any(map(is_traced, jax.tree.leaves(values))):
            return ids(jnp.asarray(values), name)
        values = np.asarray(values)
        values = values if values.size else values.astype(np.int32)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be integers, got {values.dtype}. Cast them, or map strings,"
            " floats and wide values to rows with hash_ids."
        )
    fits_int32(name, values)
    if is_traced(values) and values.dtype.itemsize == 8:
        values = jnp.where((values >= 0) & (values <= MAX_ROWS), values, MAX_ROWS + 1)
    return jnp.asarray(values.astype(np.int32))


def is_for_the_host(value: object) -> bool:
    """Whether `value` is met outside `jit`, and all of it can be read here."""
    if is_traced(value) or is_tracing():
        return False
    return not isinstance(value, jax.Array) or value.is_fully_addressable


def padded(array: ArrayLike, length: int, fill: ArrayLike) -> np.ndarray:
    """Appends rows on the host, since JAX would compile that for each length."""
    array = np.asarray(array)
    more = np.full((length - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, more])


def round_length(length: int) -> int:
    """One of a few lengths, so that calls outside `jit` share their programs."""
    return max(1024, 1 << (length - 1).bit_length())


def rows(value: Integers, num_rows: int) -> jax.Array:
    """Returns a choice of rows as flat int32 indices, or as a boolean for each row.

    Outside `jit`, indices are padded with -1 to one of a few lengths.
    """
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.dtype == np.uint32 and array.ndim > 1 and array.shape[-1] == 2:
        raise TypeError(
            f"rows must be rows of the table, got packed ids of shape {array.shape}."
            " Pass vocabulary.find(packed)."
        )
    if array.dtype != bool:
        if is_for_the_host(array) and (array.dtype.kind in "iu" or not array.size):
            array, length = np.asarray(array).ravel(), round_length(array.size)
            fits_int32("rows", array)
            length = min(length, num_rows) if array.size <= num_rows else length
            array = padded(array.astype(np.int32), length, -1)
        return ids(array, "rows").ravel()
    if array.shape != (num_rows,):
        raise ValueError(
            f"rows must be indices, or one boolean for each of {num_rows} rows, got"
            f" booleans of shape {array.shape}. Pass np.flatnonzero of a shorter mask."
        )
    return jnp.asarray(array)


def real(name: str, tree: object) -> None:
    for leaf in jax.tree.leaves(tree):
        if jnp.iscomplexobj(leaf):
            raise TypeError(
                f"{name} must be real, got {jnp.result_type(leaf)}. Hold the real and"
                " the imaginary part as two leaves."
            )


def params(value: optax.Params | None, needed_by: str) -> None:
    if value is None:
        raise ValueError(
            f"{needed_by} needs params, got None. Call tx.update(grads, state, params)."
        )
