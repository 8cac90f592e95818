import os
import pathlib
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from jax.interpreters import mlir

import jaxopt_pd as jpd
from jaxopt_pd._kernels import operation, primitive, row_update

REFERENCE = pathlib.Path(__file__).parent / "reference"
# A mark overrides the filters of pyproject.toml, so it repeats their one exception.
without_warnings = pytest.mark.filterwarnings(
    "error", "ignore:Error reading persistent compilation cache entry"
)


def recordings(pattern):
    names = sorted(path.stem for path in REFERENCE.glob(f"{pattern}.npz"))
    assert names
    return names


def load(name):
    with np.load(REFERENCE / f"{name}.npz") as file:
        return {k: v.item() if v.ndim == 0 else v for k, v in file.items()}


def apply(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def first_step(tx, grads, params, **extra):
    return apply(tx, grads, tx.init(params), params, **extra)


jit_apply = jax.jit(apply, static_argnums=0)
jit_first_step = jax.jit(first_step, static_argnums=0)


def in_jit(function, *arguments):
    """The results in NumPy. Outside jit, each operation is compiled on its own."""
    return jax.device_get(jax.jit(function)(*arguments))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def is_rows(x):
    return isinstance(x, jpd.SparseRows)


def dense(tree):
    return jax.tree.map(
        lambda x: x.to_dense() if is_rows(x) else x, tree, is_leaf=is_rows
    )


def _pairs(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        yield np.asarray(a), np.asarray(b)


def assert_close(actual, expected, tol=2e-5, atol=None, equal_nan=False):
    for a, b in _pairs(actual, expected):
        a, b = a.astype(np.float64), b.astype(np.float64)
        np.testing.assert_allclose(a, b, tol, tol if atol is None else atol, equal_nan)


def assert_identical(actual, expected):
    for a, b in _pairs(actual, expected):
        assert a.dtype == b.dtype
        assert a.tobytes() == b.tobytes(), f"{a} != {b}"


def temp_bytes(function, *shapes, donate=(0, 1)):
    compiled = jax.jit(function, donate_argnums=donate).lower(*shapes).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def draw_ids(seed, size, num_rows):
    rng = np.random.default_rng(seed)
    pool = rng.integers(0, num_rows, rng.integers(1, 4 * size + 2))
    return rng.choice(np.append(pool, [-1, num_rows - 1, 0]), size).astype(np.int32)


def compile_as_on_accelerators(function, *arguments, donate=()):
    """For the CPU, but with the sorts and the sums of accelerators."""
    rules = tuple(
        (p, primitive.lowering(module._on_an_accelerator, multiple_results=True))
        for p, module in (
            (operation.operation_p, operation),
            (row_update.update_p, row_update),
        )
    )
    options = mlir.LoweringParameters(override_lowering_rules=rules)
    traced = jax.jit(function, donate_argnums=donate).trace(*arguments)
    return traced.lower(_private_parameters=options).compile()


def compile_for_a_cpu(function, *arguments, kernels, donate=()):
    """With the CPU kernels or without. A new function is lowered anew."""
    with mock.patch.dict(os.environ, JAXOPT_PD_KERNELS=str(int(kernels))):
        jitted = jax.jit(lambda *given: function(*given), donate_argnums=donate)
        return jitted.lower(*arguments).compile()
