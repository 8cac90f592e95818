"""Steps on tables that are split by rows, against the same steps on one device."""

import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxopt_pd as jpd
from tests.conformance import registry
from tests.helpers import apply, assert_close, dense, normal

pytestmark = pytest.mark.slow

ROWS, WIDTH, SHAPE = 4096, 4, (64, 6)
RNG = np.random.default_rng(0)
BATCHES = {
    "uniform": RNG.integers(0, ROWS, SHAPE),
    "zipf": RNG.zipf(1.1, SHAPE) * 2_654_435_761 % ROWS,
    "one id": np.full(SHAPE, 3000),
    "one owner": RNG.integers(0, 200, SHAPE),
    "padding": np.full(SHAPE, -1),
    "stray": RNG.integers(-ROWS // 2, 2 * ROWS, SHAPE),
}
BATCHES = [np.int32(x) for x in BATCHES.values()]
LAYOUTS = {
    "explicit": (AxisType.Explicit, {"d": 4}),
    "auto": (AxisType.Auto, {"d": 4}),
    "explicit on 16": (AxisType.Explicit, {"d": 16}),
    "explicit with data": (AxisType.Explicit, {"data": 2, "d": 2}),
    "auto with data": (AxisType.Auto, {"d": 2, "data": 2}),
}


def mesh_of(layout):
    kind, sizes = LAYOUTS[layout]
    shape, kinds = tuple(sizes.values()), (kind,) * len(sizes)
    return jax.make_mesh(
        shape, tuple(sizes), kinds, devices=jax.devices("cpu")[: np.prod(shape)]
    )


def train(tx, loss, layout=None, dtype=jnp.float32, **options):
    """One step on each of the batches. Also gives the compiled step's text."""
    if layout and "auto" in layout:
        options["row_axis"] = "d"

    def step(table, state, ids):
        return apply(tx, jpd.grad(loss, **options)(table, ids), state, table)

    def run(place_table, place_ids):
        table = place_table(normal(0, ROWS, WIDTH).astype(dtype))
        carry, jitted = (table, tx.init(table)), jax.jit(step)
        text = jitted.lower(*carry, place_ids(BATCHES[0])).as_text()
        for ids in BATCHES:
            carry = jitted(*carry, place_ids(ids))
        return carry, text

    if layout is None:
        return run(jnp.asarray, jnp.asarray)[0]
    with jax.set_mesh(mesh := mesh_of(layout)):
        carry, text = run(
            lambda x: jax.device_put(x, P("d")),
            lambda x: jax.device_put(x, P(mesh.axis_names)),
        )
    assert "all_to_all" in text
    assert carry[0].sharding.spec[0] == "d"
    return carry


def single(table, ids):
    return jnp.sin(jpd.lookup(table, ids)).sum() / 8


def bags(table, ids):
    return jnp.sin(jpd.lookup(table, ids, combiner="mean")).sum() / 8


def two_lookups(table, ids):
    return (jpd.lookup(table, ids[:, 0]) * jpd.lookup(table, ids, combiner="sum")).sum()


CLIPPED = jpd.sparse(
    optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1, eps=0.01))
)
CHAIN = optax.chain(
    jpd.freeze_rows(np.arange(ROWS) % 7 == 0),
    jpd.rowwise_adagrad(0.1, bounds=(-1.0, 1.0)),
    jpd.renorm_rows(1.5),
    jpd.average_weights(0.9),
)


@pytest.mark.parametrize(
    ("tx", "loss", "layout"),
    [
        (jpd.adamw(0.1, eps=0.01), single, "explicit"),
        (jpd.ftrl(0.1, l1=0.01), bags, "auto"),
        (jpd.rowwise_adagrad(0.1), two_lookups, "explicit with data"),
        (CLIPPED, bags, "explicit"),
        (CLIPPED, single, "auto with data"),
        (CHAIN, single, "explicit with data"),
        (optax.apply_if_finite(jpd.elementwise_adagrad(0.1), 3), bags, "explicit"),
    ],
    ids=["adamw", "ftrl", "two lookups", "clip", "clip with data", "chain", "cond"],
)
def test_a_routed_run_equals_one_on_one_device(tx, loss, layout):
    assert_close(train(tx, loss, layout), train(tx, loss))


@pytest.mark.parametrize("layout", ["explicit", "auto"])
def test_a_models_own_lookup_is_routed(layout):
    def loss(table, ids):
        is_explicit = jax.typeof(table).sharding.mesh.explicit_axes
        rows = table.at[ids].get(out_sharding=P("d")) if is_explicit else table[ids]
        return jnp.sin(rows.sum(1)).sum()

    tx = jpd.sparse_sgd(0.01)
    assert_close(train(tx, loss, layout), train(tx, loss))


def test_microbatches_and_the_rounding_of_16_bits():
    tx, options = jpd.sparse_sgd(0.01), {"dtype": jnp.bfloat16, "microbatches": 2}
    loss = lambda table, ids: jpd.lookup(table, ids).astype("f4").sum()
    assert_close(train(tx, loss, "explicit", **options), train(tx, loss, **options), 0)


@pytest.mark.parametrize("combiner", [None, "sum", "mean", "sqrtn", "max", "offsets"])
def test_lookup_and_its_gradients(combiner):
    def results(table, ids, weights):
        def loss(table, weights):
            options = {
                "combiner": combiner,
                "weights": None if combiner == "max" else weights,
            }
            if combiner == "offsets":
                options = {"combiner": "sum", "offsets": np.array([0, 5, 5, 100])}
                return jnp.sin(jpd.lookup(table, ids.ravel(), **options)).sum()
            return jnp.sin(jpd.lookup(table, ids, **options)).sum()

        sparse = jpd.grad(loss)(table, weights)
        return (
            jax.value_and_grad(loss, (0, 1))(table, weights),
            dense(sparse),
            jpd.global_norm(sparse),
        )

    given = normal(0, ROWS, WIDTH), BATCHES[-1], abs(normal(1, *SHAPE))
    expected = jax.jit(results)(*given)
    with jax.set_mesh(mesh_of("explicit")):
        assert_close(jax.jit(results)(*jax.device_put(given, P("d"))), expected)


def test_a_batch_that_the_devices_do_not_divide():
    table, ids = normal(0, ROWS, WIDTH), BATCHES[0][:3, :3]
    tx = jpd.sparse_adam(0.1)

    def step(table):
        return apply(tx, jpd.grad(two_lookups)(table, ids), tx.init(table), table)

    expected = jax.jit(step)(table)
    with jax.set_mesh(mesh_of("explicit")):
        assert_close(jax.jit(step)(jax.device_put(table, P("d"))), expected)


def test_row_axis_must_be_an_axis_of_the_mesh():
    with pytest.raises(ValueError, match=r"row_axis must be among .*got 'd'"):
        jpd.grad(single, row_axis="d")(jnp.ones((8, 2)), jnp.arange(2))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("ctr_optimizer", "explicit with data"),
        ("heter_ps", "auto"),
        ("lazy_dpsgd", "explicit"),
        ("plan_lazy_dpsgd", "auto with data"),
    ],
)
def test_the_show_click_table_and_deferred_noise(name, layout):
    entry, mesh = registry.ENTRIES[name], mesh_of(layout)
    tx, params, expected = entry.make(), entry.params(), entry.baseline()

    @jax.jit
    def step(params, state, ids, y):
        if entry.is_private:
            grad = jpd.per_example_grad(registry.loss, row_axis="d")
            return apply(
                tx,
                grad(params, ids, y, mask=registry.mask_for(state, y)),
                state,
                params,
            )
        grads = jpd.grad(registry.loss, row_axis="d")(params, ids, y)
        seen = jpd.Impressions(ids, y, slots=np.arange(registry.FIELDS))
        return apply(tx, grads, state, params, impressions=seen)

    with jax.set_mesh(mesh):
        params = entry.prepare(jax.device_put(params, P("d")))
        carry = params, tx.init(params)
        for i in range(3):
            carry = step(*carry, *jax.device_put(registry.batch(i), P(mesh.axis_names)))
    assert_close(carry, expected)


def test_on_16_devices():
    file = pathlib.Path(__file__).with_name("on_16_devices.py")
    settings = {"JAXOPT_PD_DEVICES": "16", "JAXOPT_PD_OPTIMIZED": "1"}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", file],
        env=os.environ | settings,
        check=True,
    )


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize(("rows", "batch"), [(24, 32), (2**15, 2**14)])
def test_each_change_returns_to_an_entry_of_its_row(rows, batch, kernels, monkeypatch):
    """An owner may have fewer rows than it gets ids, or more ids than one block."""
    monkeypatch.setenv("JAXOPT_PD_KERNELS", kernels)
    ids = np.random.default_rng(0).integers(rows, size=batch, dtype=np.int32)
    tx = jpd.row_rule(1.0, lambda g, w, lr, state: (g * g + w, state))

    @jax.jit
    def update(table, ids):
        grads = jpd.grad(lambda table: jpd.lookup(table, ids).sum())(table)
        return tx.update(grads, tx.init(table), table)[0]

    table = np.arange(rows, dtype="f4")[:, None].repeat(128, 1)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices()[:2])):
        changes = update(*jax.device_put((table, ids), P("d")))
    listed, counts = np.asarray(changes.ids), np.bincount(ids, minlength=rows)
    is_listed = (listed >= 0) & (listed < rows)
    assert sorted(listed[is_listed]) == np.flatnonzero(counts).tolist()
    expected = (counts[:, None] ** 2 + table)[listed[is_listed]]
    assert_close(np.asarray(changes.values)[is_listed], expected)
