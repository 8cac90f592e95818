"""Laws of reset_rows and grow_state, for every optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxopt_pd as jpd
from tests.conformance.registry import ROWS, WIDTH, batch, law
from tests.conformance.test_devices import (
    assert_split_by_rows,
    law_of_split_tables,
    mesh_of,
)
from tests.helpers import assert_close, assert_identical, temp_bytes

CHOSEN = np.arange(0, ROWS, 100)  # Batches use them.
IS_CHOSEN = np.isin(np.arange(ROWS), CHOSEN)


def first_values(entry):
    return jax.tree.map(lambda x: np.asarray(x)[CHOSEN], entry.params())


def with_fresh_rows(entry, carry):
    """Chosen rows from the start of training, and all else from `carry`."""
    params = entry.prepare(entry.params())

    def merge(fresh, old):
        if np.shape(old)[:1] != (ROWS,):
            return old
        return np.where(IS_CHOSEN.reshape(-1, *[1] * (old.ndim - 1)), fresh, old)

    params, state = jax.tree.map(merge, (params, entry.make().init(params)), carry)
    if entry.kind == "lazy":  # Nothing is owed for the steps before.
        owed = lambda t: np.where(IS_CHOSEN[:, None], t.variance[None], t.paid)
        params = jpd.FeatureTable(
            *(t._replace(paid=owed(t), draws=t.draws + 1) for t in params)
        )
    return params, state


@law()
@pytest.mark.parametrize("rows", [CHOSEN, IS_CHOSEN], ids=["indices", "booleans"])
def test_a_reset_row_is_as_it_was_at_the_start_and_trains_alike(entry, rows):
    tx, carry = entry.make(), entry.baseline()
    reset = jpd.reset_rows(tx, *carry, rows, first_values(entry))
    expected = with_fresh_rows(entry, carry)
    assert_identical(reset, expected)
    step = entry.jitted(tx)
    assert_identical(step(*reset, *batch(7)), step(*expected, *batch(7)))


@pytest.mark.optimized
@law()
def test_a_reset_needs_no_memory_for_the_table(entry):
    tx = entry.make()
    params = jax.eval_shape(lambda: entry.prepare(entry.params(10**6)))
    reset = lambda params, state, rows: jpd.reset_rows(tx, params, state, rows, 0.5)
    assert temp_bytes(reset, params, jax.eval_shape(tx.init, params), CHOSEN) < 10**5


def first_half(tree):
    cut = lambda x: x[: ROWS // 2] if np.shape(x)[:1] == (ROWS,) else x
    return jax.tree.map(cut, tree)


def early_batches(steps):
    return [(ids // 2, y) for ids, y in map(batch, steps)]


@law()
def test_a_grown_table_trains_as_one_that_always_had_its_rows(entry):
    is_noisy = entry.is_private or entry.kind == "kernel"
    noise = "sigma" if entry.kind == "kernel" else "noise_multiplier"
    tx = entry.make(**{noise: 0.0}) if is_noisy else entry.make()
    params, expected = entry.train(tx, early_batches(range(2)))
    small = first_half(entry.prepare(entry.params()))
    _, state = entry.train(tx, early_batches(range(2)), small)
    grown = jpd.grow_state(tx, params, state)
    assert_close(grown, expected)
    step = entry.jitted(tx)
    assert_close(step(params, grown, *batch(7)), step(params, expected, *batch(7)))
    has_rows = jax.tree.map(np.shape, state) != jax.tree.map(np.shape, grown)
    if has_rows and not entry.is_private:  # The momentum of dpsgd is optax's own.
        with pytest.raises(ValueError, match="grow_state"):
            step(params, state, *batch(7))


@pytest.mark.slow
@law_of_split_tables()
def test_tables_that_are_split_by_rows_stay_so(entry, axis_type):
    tx, carry, values = entry.make(), entry.baseline(), first_values(entry)
    expected = with_fresh_rows(entry, carry)
    expected_state = jpd.grow_state(tx, carry[0], first_half(carry[1]))

    def split(tree):
        spec = lambda x: P("d") if x.shape[:1] in [(ROWS,), (ROWS // 2,)] else P()
        return jax.tree.map(lambda x: jax.device_put(np.asarray(x), spec(x)), tree)

    small = first_half(carry[1])
    with jax.set_mesh(mesh_of(axis_type)):
        carry, small, values = split((carry, small, values))
        for rows in (CHOSEN, IS_CHOSEN):
            reset = jpd.reset_rows(tx, *carry, rows, values)
            assert_split_by_rows(reset)
            assert_identical(reset, expected)
        for wrap in (jax.jit, lambda f: f):
            grown = wrap(lambda p, s: jpd.grow_state(tx, p, s))(carry[0], small)
            assert_split_by_rows((carry[0], grown))
            assert_identical(grown, expected_state)


def model():
    """The tower has as many rows as the table, so no shape tells them apart."""
    params = {name: jnp.ones((5, WIDTH)) for name in ("table", "other", "tower")}
    groups = {"rows": jpd.sparse(optax.adagrad(0.1)), "dense": optax.adam(0.1)}
    tx = optax.chain(
        jpd.sparse(optax.clip_by_global_norm(1.0)),
        optax.partition(groups, {"table": "rows", "other": "rows", "tower": "dense"}),
    )
    return tx, params, tx.update(params, tx.init(params), params)[1]


def test_only_the_chosen_leaf_and_its_state_are_reset():
    tx, params, state = model()
    values = {"table": jnp.arange(4.0)[:, None] + jnp.zeros((1, WIDTH))}
    values |= {"other": None, "tower": None}
    new = jpd.reset_rows(tx, params, state, [3, -1, 3, 1], values)
    assert new[0]["table"][:, 0].tolist() == [1, 3, 1, 0, 1]
    pairs = zip(
        jax.tree.leaves_with_path(new), jax.tree.leaves((params, state)), strict=True
    )
    changed = [path[-1].key for (path, x), old in pairs if x is not old]
    assert changed == ["table", "table"]
    squares = optax.tree.get(new[1], "sum_of_squares")["table"][:, 0]
    assert (squares == 0.1).tolist() == [False, True, False, True, False]
    assert_identical(jpd.reset_rows(tx, params, state, [], 0.0), (params, state))


def test_bad_arguments():
    tx, params, state = model()
    with pytest.raises(ValueError, match="values must be a tree like params"):
        jpd.reset_rows(tx, params, state, [1], {"table": 0.0})
    with pytest.raises(ValueError, match=r"values\['other'\] .* got shape \(3,\)"):
        jpd.reset_rows(tx, params, state, [1], jnp.zeros(3))
    longer = params | {"table": jnp.ones((7, WIDTH))}
    with pytest.raises(ValueError, match="the same number of rows"):
        jpd.reset_rows(tx, longer, state, [1], 0.0)
    with pytest.raises(ValueError, match="grow_state"):
        tx.update(longer, state, longer)
    with pytest.raises(
        ValueError, match=r"has shape \(7, 4\), where these params need"
    ):
        jpd.grow_state(tx, params, tx.init(longer))
    tx, table = jpd.ctr_optimizer(jax.random.key(0)), jpd.FeatureTable.zeros(5, 2)
    with pytest.raises(ValueError, match="the weight and the embedding"):
        jpd.reset_rows(tx, table, tx.init(table), [1], jpd.FeatureTable(None, 0.0))


@pytest.mark.parametrize(
    "tx",
    [
        optax.flatten(optax.sgd(0.1, momentum=0.9)),
        optax.scale_by_lbfgs(),
        optax.adafactor(min_dim_size_to_factor=2),
    ],
    ids=["flatten", "lbfgs", "adafactor"],
)
def test_state_that_is_not_by_row_is_refused(tx):
    params = {"table": jnp.ones((3, 4)), "tower": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"not laid out by the rows.*tx\.init"):
        jpd.reset_rows(tx, params, tx.init(params), [1], {"table": 0.0, "tower": None})
    with pytest.raises(ValueError, match=r"tx\.init"):
        jpd.grow_state(tx, params | {"table": jnp.ones((6, 4))}, tx.init(params))


def test_packed_ids_are_not_rows_and_an_initializer_is_not_values():
    tx, table, packed = jpd.sparse_adam(), jnp.ones((3, 4)), jpd.pack_ids([2])
    with pytest.raises(TypeError, match=r"packed ids.*find"):
        jpd.reset_rows(tx, table, tx.init(table), packed, 0.0)
    with pytest.raises(TypeError, match=r"packed ids.*find"):
        jpd.Vocabulary.empty(3).remove(packed)
    with pytest.raises(TypeError, match=r"Call it for an array of shape \(1, 4\)"):
        jpd.reset_rows(tx, table, tx.init(table), [1], jpd.uniform_rows(0.1))


@law()
def test_the_last_row_of_a_vocabulary_trades_places_with_a_fresh_one(entry):
    tx, (params, state) = entry.make(), entry.baseline()
    state, vocab = first_half(state), jpd.Vocabulary.empty(ROWS // 2)
    order = np.arange(ROWS)
    if entry.kind != "lazy":  # Only lookup reads a deferred table.
        order[[ROWS // 2 - 1, -1]] = ROWS - 1, ROWS // 2 - 1
    trade = lambda x: np.asarray(x)[order] if np.shape(x)[:1] == (ROWS,) else x
    expected = jax.tree.map(trade, (params, jpd.grow_state(tx, params, state)))
    grown = jpd.grow_state(tx, params, state, vocabulary=vocab)
    assert_identical(grown, (*expected, jpd.Vocabulary.empty(ROWS)))


@pytest.mark.optimized
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_growing_needs_the_memory_of_no_whole_table_on_a_device(axis_type):
    tx = jpd.elementwise_adagrad()
    with jax.set_mesh(mesh_of(axis_type)):
        old, new = (
            jax.device_put(np.ones((n, 16), "f4"), P("d")) for n in (4096, 8192)
        )
        grow = lambda params, state: jpd.grow_state(tx, params, state)
        assert temp_bytes(grow, new, tx.init(old), donate=()) < old.nbytes * 0.7


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_vocabulary_stays_whole_when_a_split_table_shrinks_and_grows(axis_type):
    tx, vocab = jpd.ctr_optimizer(jax.random.key(0)), jpd.Vocabulary.empty(ROWS // 2)
    with jax.set_mesh(mesh_of(axis_type)):
        table, longer = (
            jax.device_put(jpd.FeatureTable.zeros(n, 2), P("d"))
            for n in (ROWS // 2, ROWS)
        )
        _, state, vocab = jpd.shrink(tx, table, tx.init(table), vocabulary=vocab)
        *carry, grown = jpd.grow_state(tx, longer, state, vocabulary=vocab)
    assert_split_by_rows(carry)
    assert all(x.is_fully_replicated for x in (*vocab, *grown))
