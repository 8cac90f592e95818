"""Where the CPU kernels run, and that all else still works beside them."""

import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxopt_pd as jpd
from jaxopt_pd._kernels.compiled import derived
from tests.helpers import apply, assert_close, compile_for_a_cpu, temp_bytes
from tests.kernels.headers import change_the_header

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(4000, 16)).astype(np.float32)
IDS = (RNG.zipf(1.2, (128, 12)) % 4001 - 1).astype(np.int32)


@pytest.fixture(autouse=True)
def _kernels_are_on(monkeypatch):
    monkeypatch.setenv("JAXOPT_PD_KERNELS", "1")


def loss(table, ids):
    return jnp.sin(jpd.lookup(table, ids, combiner="sum")).mean()


def step(table, ids, rate=0.1, axis_name=None, rule=jpd.rowwise_adagrad):
    tx, grads = rule(100 * rate), jpd.grad(loss)(table, ids)
    grads = jpd.pmean(grads, axis_name) if axis_name else grads
    return apply(tx, grads, tx.init(table), table)[0]


def has_kernels(function, *arguments):
    return "@jaxopt_pd" in jax.jit(function).lower(*arguments).as_text()


def in_plain_jax(function, *arguments):
    return compile_for_a_cpu(function, *arguments, kernels=False)(*arguments)


def mesh_of(kind):
    return jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))


def test_each_device_of_a_map_runs_them():
    on_device = lambda table, ids: step(table, ids, axis_name="d")
    mesh, expected = mesh_of(jax.sharding.AxisType.Auto), in_plain_jax(step, TABLE, IDS)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    assert has_kernels(mapped, TABLE, IDS)
    assert_close(jax.jit(mapped)(TABLE, IDS), expected)
    mapped, ids = jax.pmap(on_device, "d", in_axes=(None, 0)), IDS.reshape(4, -1, 12)
    assert "@jaxopt_pd" in mapped.lower(TABLE, ids).as_text()
    assert_close(np.asarray(mapped(TABLE, ids))[3], expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_table_has_kernels_only_where_it_is_routed(kind):
    expected = jax.jit(step)(TABLE, IDS)
    with jax.set_mesh(mesh_of(jax.sharding.AxisType[kind])):
        table = jax.device_put(TABLE, P("d"))
        assert has_kernels(step, table, IDS) == (kind == "Explicit")
        assert_close(jax.jit(step)(table, IDS), expected)


def test_an_exported_step_needs_no_kernel():
    jitted = jax.jit(step)
    assert has_kernels(jitted, TABLE, IDS)
    exported = jax.export.export(jitted)(TABLE, IDS)
    assert "@jaxopt_pd" not in exported.mlir_module()
    assert_close(exported.call(TABLE, IDS), jitted(TABLE, IDS))


@pytest.mark.optimized
@pytest.mark.parametrize(
    "function",
    [
        lambda table, ids: jax.vmap(step, (None, 0))(table, ids.reshape(2, -1, 12)),
        lambda table, ids: jax.grad(lambda r: loss(step(table, ids, r), ids))(0.1),
        jax.grad(lambda t, ids: loss(step(t, ids, rule=jpd.elementwise_adagrad), ids)),
        lambda table, ids: step(table.astype(jnp.bfloat16), ids),
    ],
    ids=["vmap", "by the rate", "by the table", "bfloat16"],
)
def test_a_transformed_step(function):
    assert_close(
        jax.jit(function)(TABLE, IDS), in_plain_jax(function, TABLE, IDS), 1e-4
    )


def test_float64_is_not_narrowed():
    with jax.enable_x64():
        table = TABLE.astype(np.float64) / 3
        expected = in_plain_jax(step, table, IDS)
        assert_close(jax.jit(step)(table, IDS), expected, 1e-13)


@pytest.mark.parametrize(
    "rest", [jpd.renorm_rows(1.0), jpd.sparse(optax.clip_by_global_norm(0.1))]
)
def test_what_a_kernel_leaves_blank_reaches_no_result(rest, monkeypatch):
    rule = lambda rate: optax.apply_if_finite(optax.chain(jpd.sparse_adam(), rest), 1)
    function = lambda table, ids: step(table, ids, rule=rule)
    expected, update = in_plain_jax(function, TABLE, IDS), derived.update

    def with_nan(
        *arguments, written, **options
    ):  # Fresh memory is nearly always zeros.
        results = update(*arguments, written=written, **options)
        for i in range(len(written), len(results) - options["lists_ids"]):
            results[i] = jnp.where(results[-1][:, None] < 0, jnp.nan, results[i])
        return results

    monkeypatch.setattr(derived, "update", with_nan)
    assert_close(jax.jit(function)(TABLE, IDS), expected, 1e-4)


def test_a_table_that_stays_in_the_cache_is_left_to_xla():
    grad = jpd.grad(lambda table, ids: jnp.sin(table[ids]).sum())
    assert has_kernels(grad, TABLE, IDS)
    assert not has_kernels(grad, TABLE[:100], IDS)


@pytest.mark.optimized
def test_a_table_that_is_computed_is_not_formed_for_a_kernel():
    grad = jpd.grad(lambda table, ids: jnp.sin(table[ids]).sum())
    table = jax.ShapeDtypeStruct((10**6, 16), jnp.bfloat16)
    widened = lambda table, ids: grad(table.astype(jnp.float32), ids).values
    assert has_kernels(grad, table, IDS)
    assert temp_bytes(widened, table, IDS, donate=()) < 10**6
    for wrap in (jax.jit, jax.checkpoint):
        inner = wrap(lambda *operands: grad(*operands))  # JAX has `grad` in its cache.
        doubled = lambda table, ids, inner=inner: inner(2 * table, ids).values
        assert temp_bytes(doubled, table, IDS, donate=()) < 10**6
    few = lambda table: jpd.lookup(2 * table.astype("f4"), IDS[:4], combiner="sum")
    assert temp_bytes(few, table, donate=()) < 10**6


def test_bags_of_bfloat16_cost_what_they_touch():
    rounding = jpd.round_stochastically(jax.random.key(0))
    rule = lambda rate: optax.chain(jpd.sparse_sgd(rate), rounding)
    table = jax.ShapeDtypeStruct((10**6, 16), jnp.bfloat16)
    assert temp_bytes(lambda t: step(t, IDS, rule=rule), table, donate=0) < 10**7


def test_the_lookup_inside_a_gradient_is_still_a_lookup():
    inner = lambda table: jnp.sin(table[abs(IDS)]).sum()
    penalty = lambda table: (jpd.grad(inner)(table).values ** 2).sum()
    actual = jax.jit(jpd.grad(penalty))(TABLE)
    counts = np.bincount(abs(IDS).ravel(), minlength=len(TABLE))[:, None]
    assert_close(actual.to_dense(), -counts * np.sin(2 * TABLE), 1e-4)


def test_another_word_for_off_is_refused(monkeypatch):
    monkeypatch.setenv("JAXOPT_PD_KERNELS", "false")
    with pytest.raises(ValueError, match=r"JAXOPT_PD_KERNELS must be 0.*'false'"):
        has_kernels(lambda table: loss(table, IDS), TABLE)


PROGRAM = """
import sys, jax, jax.numpy as jnp, jaxopt_pd as jpd
assert "numba" not in sys.modules
{setup}
pool = jax.jit(lambda t: jpd.lookup(t, jnp.ones((4096, 9), int), combiner="sum"))
table = jnp.ones((2, 16))
assert pool(table).min() == 9
print("@jaxopt_pd_pool" in pool.lower(table).as_text())
[pool(table) for _ in range(50)]  # These still run as Python ends.
"""


def in_a_new_process(setup="", **env):
    """Whether the kernel ran, and what was written to stderr."""
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(setup=setup)],
        cwd=pathlib.Path(jpd.__file__).parents[1],
        env=os.environ | {name: str(value) for name, value in env.items()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip() == "True", done.stderr


def test_a_numba_that_fails_gives_a_warning_and_the_plain_path(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('needs an older NumPy')")
    has_run, said = in_a_new_process(PYTHONPATH=tmp_path)
    assert not has_run
    assert re.search(r"UserWarning.*older NumPy.*JAXOPT_PD_KERNELS=0", said)


def test_another_interface_gives_a_warning_and_the_plain_path(tmp_path):
    change_the_header(
        tmp_path, "#define XLA_FFI_API_MAJOR 0", "#define XLA_FFI_API_MAJOR 1"
    )
    has_run, said = in_a_new_process(f"jax.ffi.include_dir = lambda: {str(tmp_path)!r}")
    assert not has_run
    assert re.search(r"UserWarning.*has 1 for API_MAJOR.*JAXOPT_PD_KERNELS=0", said)


@pytest.mark.slow
def test_a_second_process_compiles_only_what_is_damaged(tmp_path):
    def run():
        """When the code of each function was last written."""
        has_run, said = in_a_new_process(
            NUMBA_CACHE_DIR=tmp_path / "numba",
            JAX_COMPILATION_CACHE_DIR=tmp_path / "jax",
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0,
        )
        assert has_run and "UserWarning" not in said
        return {x: x.stat().st_mtime_ns for x in tmp_path.glob("numba/*/*[co]")}

    first = run()
    code = {file for file in first if "pool" in file.name or file.suffix == ".o"}
    for file in code:
        whole = file.read_bytes()
        file.write_bytes(whole[:-512] + bytes(range(256)) + whole[-256:])
    damaged, second = [file.read_bytes() for file in code], run()
    assert len(code) == 2 and not any(file.read_bytes() in damaged for file in code)
    assert {file for file in second if second[file] != first[file]} == code
    assert run() == second
    assert list(tmp_path.glob("jax/*lambda*"))
