import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxopt_pd as jpd
from tests.conformance.registry import (
    BATCH,
    ENTRIES,
    ROWS,
    USED,
    batch,
    law,
    law_among,
    law_of_each,
    loss,
)
from tests.helpers import (
    apply,
    assert_close,
    assert_identical,
    is_rows,
    temp_bytes,
)


def by_row(tree):
    return [np.asarray(x) for x in jax.tree.leaves(tree) if np.shape(x)[:1] == (ROWS,)]


@law_of_each()
def test_it_learns(entry):
    params, _ = entry.train(entry.make(), [batch(0)] * 20)
    model = jpd.privacy.release(params)[0]
    assert loss(model, *batch(0)) < 0.95 * loss(entry.params(), *batch(0))


@law_of_each("dense")
def test_dense_and_sparse_gradients_agree(entry):
    assert_close(entry.train(entry.make(), dense=True), entry.baseline())


@law()
def test_order_and_padding_do_not_matter(entry):
    def disturbed(ids, y):
        order = np.random.default_rng(0).permutation(len(y) + 2)
        padding = np.array([[-1, ROWS, -ROWS], [2**31 - 1, -(2**31), -1]], np.int32)
        return np.concatenate([ids, padding])[order], np.append(y, y[:2])[order]

    if entry.kind == "lazy":  # Padding pays the noise of an edge row early.
        make = functools.partial(entry.make, noise_multiplier=0.0)
        expected = entry.train(make())[0]
        actual = entry.train(make(), [disturbed(*batch(i)) for i in range(3)])[0]
    else:
        expected = entry.baseline()
        actual = entry.train(entry.make(), [disturbed(*batch(i)) for i in range(3)])
    assert_close(actual, expected)


@law("groups")
def test_splitting_an_entry_does_not_matter(entry):
    tx, (params, state) = entry.make(), entry.baseline()

    @jax.jit
    def step(params, state, ids, y):
        grads, extra = entry.inputs(params, ids, y)
        split = jax.tree.map(lambda g: g * 0.25 + g * 0.75, grads, is_leaf=is_rows)
        return apply(tx, split, state, params, **extra)

    expected = entry.jitted(tx)(params, state, *batch(5))
    assert_close(step(params, state, *batch(5)), expected)


@law_of_each("untouched")
@pytest.mark.parametrize("dense", [False, True])
def test_untouched_rows_stay_bit_identical(entry, dense):
    dense &= "dense" in entry.laws
    params, state = entry.baseline()
    before = (
        params._replace(weight=params.weight.at[1].set(-0.0).at[2].set(99.0)),
        state,
    )
    ids, y = batch(5)
    step = (
        entry.jitted(entry.make(), dense=True) if dense else entry.jitted(entry.make())
    )
    after = step(*before, ids, y)
    rest = np.setdiff1d(np.arange(ROWS), ids)
    assert_identical(
        [x[rest] for x in by_row(after)], [x[rest] for x in by_row(before)]
    )
    assert not np.array_equal(after[0].weight, before[0].weight)


@law_of_each("idle")
def test_a_padded_batch_moves_only_counters(entry):
    check_idle(entry, BATCH)


@law("idle")
def test_so_does_an_empty_one(entry):
    check_idle(entry, 0)


def check_idle(entry, size):
    before = entry.baseline()
    ids, y = batch(0, size)
    step = entry.jitted(entry.make())
    after = step(*before, np.full_like(ids, -1), y)
    assert_identical(by_row(after), by_row(before))
    counts = [int(x) for x in jax.tree.leaves(after[1]) if x.ndim == 0]
    assert set(counts) == {4}


@functools.cache
def injected(entry):
    return optax.inject_hyperparams(entry.factory)(learning_rate=0.02)


@law_of_each()
def test_inject_hyperparams(entry):
    assert_close(entry.train(injected(entry))[0], entry.baseline()[0])


@law()
def test_a_schedule_follows_the_global_step(entry):
    tx = entry.make(lambda step: jnp.where(step < 3, 0.02, 0.005))
    params, _ = entry.train(tx, map(batch, range(4)))
    start, state = entry.train(injected(entry))
    state = state._replace(
        hyperparams=state.hyperparams | {"learning_rate": np.float32(0.005)}
    )
    assert_close(params, entry.jitted(injected(entry))(start, state, *batch(3))[0])


@law("chain")
def test_chain(entry):
    half = optax.scale(0.5) if entry.is_private else jpd.sparse(optax.scale(0.5))
    tx = optax.chain(entry.make(), half, optax.identity())
    start = entry.params()
    halved = entry.train(tx, [batch(0)])[0]
    whole = entry.train(entry.make(), [batch(0)])[0]
    assert_close(halved, jax.tree.map(lambda a, b: (a + b) / 2, start, whole))


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        ("sparse_adam", "partition"),
        ("bounded_chain", "masked"),
        ("average_weights", "masked"),
        ("ctr_optimizer", "partition"),
    ],
)
def test_beside_a_dense_tower(name, wrapper):
    entry = ENTRIES[name]
    if wrapper == "partition":
        groups = {"table": entry.make(), "tower": optax.sgd(1.0)}
        tx = optax.partition(groups, {"table": "table", "tower": "tower"})
    else:
        tables = optax.masked(entry.make(), {"table": True, "tower": False})
        tower = optax.masked(optax.sgd(1.0), {"table": False, "tower": True})
        tx = optax.chain(tables, tower)

    @jax.jit
    def step(params, ids, y):
        grads, extra = entry.inputs(params["table"], ids, y)
        grads = {"table": grads, "tower": jnp.ones(3)}
        return apply(tx, grads, tx.init(params), params, **extra)[0]

    params = step({"table": entry.params(), "tower": jnp.ones(3)}, *batch(0))
    alone = entry.train(entry.make(), [batch(0)])[0]
    assert_close(params["tower"], np.zeros(3))
    assert_close(params["table"].weight, alone.weight)
    if entry.kind == "ctr":  # New vectors are drawn by the table's name.
        assert_identical(params["table"].embedding != 0, alone.embedding != 0)
    else:
        assert_close(params["table"].embedding, alone.embedding)


@law()
def test_scan_and_vmap(entry):
    tx, params = entry.make(), entry.prepare(entry.params())

    def run(batches):
        def body(carry, data):
            return entry.step(tx, *carry, *data), None

        return jax.lax.scan(body, (params, tx.init(params)), batches)[0]

    runs = [[batch(start + i) for i in range(3)] for start in (4, 0)]
    stacked = tuple(np.array([[b[i] for b in r] for r in runs]) for i in (0, 1))
    both = jax.jit(jax.vmap(run))(stacked)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[1], both), entry.baseline())


def check_stable(entry, dtype):
    tx, params = entry.make(), entry.prepare(entry.params(dtype=dtype))
    carry, traces = (params, tx.init(params)), []
    types = jax.tree.map(jax.typeof, carry)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(*args):
        traces.append(1)
        return entry.step(tx, *args)

    for i in range(3):
        carry = step(*carry, *batch(i))
    assert jax.tree.map(jax.typeof, carry) == types
    assert len(traces) == 1
    tx.init(entry.prepare(entry.params()))  # Donation has spared the key.
    return carry


@law()
def test_types_are_stable_under_donation(entry):
    assert_close(check_stable(entry, jnp.float32), entry.baseline())


@law("half")
def test_bfloat16_weights(entry):
    params, state = check_stable(entry, jnp.bfloat16)
    start, exact = entry.params(dtype=jnp.bfloat16), entry.baseline()[0]
    for ours, first, theirs, its_first in zip(
        params, start, exact, entry.params(), strict=True
    ):
        moved, expected = np.float32(ours) - np.float32(first), theirs - its_first
        assert np.linalg.norm(moved - expected) < 0.3 * np.linalg.norm(expected)
    assert all(x.dtype.itemsize >= 4 for x in jax.tree.leaves(state))


@law_of_each()
def test_a_restored_run_goes_on_bit_for_bit(entry, tmp_path):
    tx, saved = entry.make(), entry.baseline()
    params = entry.prepare(entry.params())
    blank = params, tx.init(params)
    from_flax = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(saved))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "step", blank)
    step = entry.jitted(tx)
    # Arrays that are committed to a device would compile the step again.
    for restored in (from_flax, jax.device_get(from_orbax)):
        assert_identical(step(*restored, *batch(3)), step(*saved, *batch(3)))


@pytest.mark.optimized
@law("memory")
def test_temporary_memory_does_not_grow_with_the_table(entry):
    check_memory(entry, entry.make())


@pytest.mark.optimized
@law_among("ftrl", "adamw", "sparse_adamw", "average_weights", "ctr_optimizer")
def test_nor_does_memory_inside_apply_if_finite(entry):
    check_memory(entry, optax.apply_if_finite(entry.make(), 3))


def check_memory(entry, tx):
    def needs(rows):
        params = jax.eval_shape(lambda: entry.prepare(entry.params(rows)))
        state = jax.eval_shape(tx.init, params)
        return temp_bytes(functools.partial(entry.step, tx), params, state, *batch(0))

    assert needs(10**7) <= needs(10**5) + 1024 < 200_000


@law("idle")
def test_a_table_smaller_than_the_batch(entry):
    spacing = ROWS // USED
    tx, small = entry.make(), jax.tree.map(lambda x: x[::spacing], entry.params())
    ids, y = batch(0)
    actual = entry.train(tx, [(ids // spacing, y)], small)[0]
    expected = entry.train(tx, [(ids, y)])[0]
    assert_close(actual.weight, expected.weight[::spacing])
    if entry.kind != "ctr":  # New vectors are drawn by id.
        assert_close(actual.embedding, expected.embedding[::spacing])


@law("idle")
def test_a_step_that_apply_if_finite_skips_leaves_no_trace(entry):
    tx, (ids, y) = optax.apply_if_finite(entry.make(), 3), batch(1)
    params, state = entry.train(tx, [batch(0)])
    params = params._replace(weight=params.weight.at[0].set(-0.0))
    skipped, after = entry.jitted(tx)(params, state, ids, y * np.nan)
    assert_identical((skipped, after.inner_state), (params, state.inner_state))
    params, state = entry.train(tx, [batch(0), (ids, y * np.nan), batch(1), batch(2)])
    assert_close((params, state.inner_state), entry.baseline())
