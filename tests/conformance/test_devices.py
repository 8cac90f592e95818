import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxopt_pd as jpd
from tests.conformance.registry import (
    ENTRIES,
    ROWS,
    USED,
    batch,
    law,
    law_among,
    law_of_devices,
    mask_for,
)
from tests.helpers import apply, assert_close, assert_identical, is_rows

pytestmark = pytest.mark.slow

DEVICES = 4


def mesh_of(axis_type):
    devices = jax.devices("cpu")
    return jax.make_mesh((DEVICES,), ("d",), (axis_type,), devices=devices)


def parallel_step(entry):
    tx = entry.make(axis_name="d") if entry.is_private else entry.make()

    def step(params, state, ids, y):
        mask = mask_for(state, y, jax.lax.axis_index("d") == 0)
        grads, extra = entry.inputs(params, ids, y, mask=mask)
        if not entry.is_private:
            grads, extra = jpd.pmean((grads, extra), "d")
            # The loss is a sum, and so is the gradient of the joined batch.
            grads = jax.tree.map(lambda g: g * DEVICES, grads, is_leaf=is_rows)
        return apply(tx, grads, state, params, **extra)

    params = entry.prepare(entry.params())
    return step, (params, tx.init(params))


def table_sized(lines):
    return [line for line in lines if re.search(rf"\[(\d+,)*{ROWS}[,\]]", line)]


@law_among("sparse_adam", "ctr_optimizer", "lazy_dpsgd")
def test_pmap_matches_one_device(entry):
    step, carry = parallel_step(entry)
    step = jax.pmap(step, "d", backend="cpu")
    carry = jax.tree.map(lambda x: np.stack([x] * DEVICES), carry)
    for i in range(3):
        carry = step(*carry, *(x.reshape(DEVICES, -1, *x.shape[1:]) for x in batch(i)))
    replicas = [
        jax.tree.map(lambda x, d=d: np.asarray(x)[d], carry) for d in range(DEVICES)
    ]
    assert_close(replicas[0], entry.baseline())
    assert_identical(replicas[1:], replicas[:1] * (DEVICES - 1))


@law_of_devices()
def test_shard_map_matches_one_device_and_moves_only_rows(entry):
    step, carry = parallel_step(entry)
    mesh, specs = mesh_of(AxisType.Auto), (P(), P(), P("d"), P("d"))
    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P()))
    carry = jax.device_put(carry, NamedSharding(mesh, P()))
    step = step.lower(*carry, *batch(0)).compile()
    for i in range(3):
        carry = step(*carry, *batch(i))
    assert_close(carry, entry.baseline())
    moves = re.findall(r"= (.*?) all-(?:gather|reduce|to-all)\(", step.as_text())
    assert moves
    assert not table_sized(moves)


def assert_split_by_rows(tree):
    tables = [x for x in jax.tree.leaves(tree) if x.shape[:1] == (ROWS,)]
    assert tables
    for x in tables:
        assert x.sharding.shard_shape(x.shape) == (ROWS // DEVICES, *x.shape[1:])


AUTO = "sparse_adam", "average_weights", "dpsgd", "plan_lazy_dpsgd"
EXPLICIT = "sparse_adam", "bounded_chain", "ctr_optimizer", "lazy_dpsgd", "paddle_dpsgd"


def law_of_split_tables(auto=AUTO, explicit=EXPLICIT):
    """Each optimizer runs under one type of axis."""
    cases = [
        pytest.param(ENTRIES[name], axis_type, id=f"{axis_type}-{name}")
        for axis_type, names in ((AxisType.Auto, auto), (AxisType.Explicit, explicit))
        for name in names
    ]
    return pytest.mark.parametrize(("entry", "axis_type"), cases)


@law_of_split_tables()
def test_a_table_split_by_rows(entry, axis_type):
    tx, params, expected = entry.make(), entry.params(), entry.baseline()
    with jax.set_mesh(mesh_of(axis_type)):
        params = entry.prepare(jax.device_put(params, P("d")))
        assert_split_by_rows((params, jax.jit(tx.init)(params)))
        carry = params, tx.init(params)
        assert_split_by_rows(carry)
        step = jax.jit(functools.partial(entry.step, tx))
        batches = [jax.device_put(batch(i), P("d")) for i in range(3)]
        text = step.lower(*carry, *batches[0]).compile().as_text()
        assert not table_sized(
            re.sub(r"(metadata|frontend_attributes)=.*", "", text).splitlines()
        )
        for data in batches:
            carry = step(*carry, *data)
        assert_split_by_rows(carry)
        finished = finish(entry, tx, *carry)
        assert_split_by_rows(finished)
    assert_close(carry, expected)
    assert_close(finished, finish(entry, tx, *expected))


@law_among("adamw", *(name for name in AUTO if name not in EXPLICIT))
def test_the_others_keep_their_split_in_explicit_types(entry):
    tx, params = entry.make(), entry.params()

    def train(params, ids, y):
        params = entry.prepare(params)
        return entry.step(tx, params, tx.init(params), ids, y)

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        given = jax.device_put((params, *batch(0)), P("d"))
        assert_split_by_rows(jax.eval_shape(train, *given))


def finish(entry, tx, params, state):
    if entry.kind == "ctr":
        return jpd.shrink(tx, params, state, delete_threshold=2.5)
    return jpd.privacy.release(jax.tree.map(jnp.copy, params))  # It uses them up.


@law()
def test_it_lowers_for_gpu_and_tpu(entry):
    tx, params = entry.make(), entry.prepare(entry.params())
    leaves, tree = jax.tree.flatten((params, tx.init(params), *batch(0)))

    def step(*leaves):
        return jax.tree.leaves(entry.step(tx, *tree.unflatten(leaves)))

    exported = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(*leaves)
    text = exported.mlir_module()
    assert "callback" not in text
    if "plan" not in entry.name:  # The rounds of ChaCha20 are a loop.
        assert "stablehlo.while" not in text
    # JAX's own generator counts with 64-bit iotas, and attributes are 64-bit too.
    computed = [line for line in text.splitlines() if re.search(r"[<x](f|i)64>", line)]
    assert not [
        line for line in computed if re.search(r"(->|:) tensor<[\dx]*[fi]64> loc", line)
    ]


@law_among("row_rule", "adamw", "average_weights", "ctr_optimizer")
def test_a_split_table_that_is_smaller_than_the_batch(entry):
    tx, small, (ids, y) = entry.make(), entry.params(USED), batch(0)
    expected = entry.train(tx, [(ids // 50, y)], small)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        small, *data = jax.device_put((small, ids // 50, y), P("d"))
        assert_close(entry.train(tx, [data], small), expected)
