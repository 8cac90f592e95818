"""XLA does none of the needless work that the tricks of `_xla` are there to prevent."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxopt_pd as jpd
from jaxopt_pd import _kernels, _xla
from tests.helpers import apply, temp_bytes

pytestmark = pytest.mark.optimized

KEY, IDS = jax.random.key(0), np.zeros((200, 5), np.int32)
TABLE = jax.ShapeDtypeStruct((10**6, 4), jnp.float32)


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text()


def bytes_of_a_step():
    tx = jpd.sparse_sgd()

    def step(table, state, ids):
        value, grads = jpd.value_and_grad(lambda t: t[ids].sum())(table)
        return *apply(tx, grads, state, table), value

    return temp_bytes(step, TABLE, jax.eval_shape(tx.init, TABLE), IDS)


def bytes_of_a_step_that_returns_a_row():
    tx, grad = jpd.sparse_sgd(), jpd.grad(lambda t: (t[IDS].sum(), t[0]), has_aux=True)

    def step(table, state):
        grads, row = grad(table)
        return *apply(tx, grads, state, table), row

    return temp_bytes(step, TABLE, jax.eval_shape(tx.init, TABLE))


def passes_over_an_unread_table():
    tx = jpd.sparse_sgd()

    def step(table, state):
        return apply(tx, jnp.zeros_like(table), state, table)

    text = compiled(step, TABLE, jax.eval_shape(tx.init, TABLE))
    return len(re.findall(r"f32\[1000000,4\]\S* (?:add|fusion)\(", text))


def draws_of_noise():
    grad = jpd.per_example_grad(lambda p, ids: jnp.sin(p[0][ids].ravel() @ p[1]).sum())
    blank = lambda: [jnp.zeros(TABLE.shape), jnp.zeros((20, 30))]
    params = jax.eval_shape(lambda: jpd.privacy.defer(blank(), [True, False], KEY))
    clipped = lambda p, ids: jpd.privacy.clipped_sum(grad(p, ids, mask=None), 1.0)
    return compiled(clipped, params, IDS).count(" xor(")


def slices_of_the_index():
    tx, tables = jpd.sparse_adam(), [TABLE] * 5

    def step(tables, state, ids):
        grads = [jpd.SparseRows(i, jnp.ones((200, 4)), 10**6) for i in ids.T]
        return apply(tx, grads, state, tables)

    text = compiled(step, tables, jax.eval_shape(tx.init, tables), IDS)
    return len(re.findall(r"s32\[1,200\]\S* slice\(", text))


def copies_of_buffers():
    def two_results(ids):
        formula = lambda _, __, rows, ___: (
            [None],
            (jnp.sin(rows[0]), jnp.cos(rows[0])),
        )
        table = jnp.ones((10**5, 16)) * ids[0]
        return _kernels.update_rows(formula, ids, None, [table], num_rows=len(table))

    text = compiled(two_results, jnp.arange(2**15))
    return len(re.findall(r"f32\[32768,16\]\S* copy\(", text))


def reductions_while_compiling():
    tx, table = jpd.ctr_optimizer(KEY), jpd.FeatureTable.zeros(512, 4)
    reset = lambda table, state, rows: jpd.reset_rows(tx, table, state, rows, 0.0)
    text = compiled(reset, table, tx.init(table), jnp.ones(512, bool))
    return "reduce(" not in text


def rows_of_state_on_a_device():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    table = jax.device_put(jnp.ones((400, 4)), jax.NamedSharding(mesh, P("d")))
    return jpd.rowwise_adagrad().init(table).g2sum.addressable_shards[0].data.size


@pytest.mark.parametrize(
    ("cost", "most"),
    [
        (bytes_of_a_step, 10**6),
        (bytes_of_a_step_that_returns_a_row, 10**6),
        (passes_over_an_unread_table, 0),
        (draws_of_noise, 3 * 22),  # Threefry has 22, and one call derives the key.
        (slices_of_the_index, 2 * 5),  # for each table, the positions and the ids
        (copies_of_buffers, 0),
        (reductions_while_compiling, 0),
        (rows_of_state_on_a_device, 400 // 4),
    ],
)
def test_a_cost_stays_low(cost, most, monkeypatch):
    monkeypatch.setenv("JAXOPT_PD_KERNELS", "0")  # XLA does not see into a kernel.
    assert cost() <= most


@pytest.mark.parametrize("count", [0, 1, 4, 5])
def test_a_loop_in_steps_takes_each(count):
    run = jax.jit(lambda x: _xla.in_steps(count, 4, lambda i, x: x + 1 + i, x))
    assert run(0) == sum(1 + i for i in range(0, count, 4))
