"""A run through a small cache, against one with everything resident."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, assert_identical
from tests.routing.test_keyed import create as create_on_mesh
from tests.routing.test_keyed import on
from tests.routing.test_keyed import train as train_on_mesh
from tests.store.runs import CACHE, resident_weights, train, weights, whole
from tests.training import runs
from tests.training.runs import ADAMW, CTR, NORMAL, by_id, create
from tests.training.test_checkpoints import FROZEN_FOLDER

FROZEN = FROZEN_FOLDER / "row_store"
# Each rule lays its state out in its own way, and a chain has all of them at once.
OPTIMIZERS = {
    "adamw": ADAMW,
    "ctr": CTR,
    "adagrads": jpd.partition(
        {0: jpd.elementwise_adagrad(), 1: jpd.rowwise_adagrad()}, jpd.FeatureTable(0, 1)
    ),
    "adams": jpd.partition(
        {0: jpd.sparse_adam(0.1), 1: jpd.rowwise_adam(0.1)}, jpd.FeatureTable(0, 1)
    ),
    "ftrl and sgd": jpd.partition(
        {0: jpd.ftrl(0.1, l1=0.01), 1: jpd.sparse_sgd(0.1)}, jpd.FeatureTable(0, 1)
    ),
    "averaged optax": optax.chain(
        jpd.sparse(optax.sgd(0.1, momentum=0.9)), jpd.average_weights(0.8)
    ),
}


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_id_has_the_weights_and_state_of_a_resident_run(tx, tmp_path):
    with jpd.RowStore(tmp_path) as store:
        store.commit(train(store, create(tx, CACHE), range(6)))
        assert store.last_fetch.read and store.last_fetch.written
        train(store, store.restore(create(tx, CACHE)), range(20, 24))  # is dropped
    with jpd.RowStore(tmp_path) as store:
        state = train(store, store.restore(create(tx, CACHE)), range(6, 12))
        assert_identical(whole(store, state), by_id(runs.train(create(tx), range(12))))


def test_evict_shrink_and_take_changes_cover_stored_ids(tmp_path):
    def run(train, state):
        deltas = []
        for day in range(6):
            state = train(state, range(2 * day, 2 * day + 2))
            state = state.shrink(decay=0.7, delete_threshold=0.1)
            state = state.evict(max_idle=4, keep=24 if day % 2 else None)
            delta, state = state.take_changes(full=day == 3)
            deltas.append(delta["item"])
        return deltas, state

    expected, resident = run(runs.train, create(CTR))
    with jpd.RowStore(tmp_path) as store:
        deltas, state = run(functools.partial(train, store), create(CTR, CACHE))
        assert deltas == expected
        assert sum(sum(x["removed"].to_pylist()) for x in deltas) > 5
        store.commit(state)
        assert_identical(weights(store), resident_weights(resident))
        assert_identical(whole(store, state), by_id(resident))


def test_a_stored_id_does_not_earn_its_row_again(tmp_path):
    """Both sketches have 512 counters."""
    with jpd.RowStore(tmp_path) as store:
        store.commit(train(store, create(num_rows=CACHE, min_count=4), range(4)))
        state = train(store, store.restore(create(num_rows=CACHE)), range(4, 13))
        resident = runs.train(create(num_rows=32, min_count=4), range(13))
        assert resident.vocabularies["item"].size > CACHE + 3
        assert not resident.refused["item"]
        assert_identical(whole(store, state), by_id(resident))


def test_the_longest_idle_leave_and_no_more_than_must(tmp_path):
    with jpd.RowStore(tmp_path) as store:
        state = create(num_rows=CACHE)
        for ids in ([*range(8)], [*range(8, 16)], [0, 1], [*range(16, 25)]):
            packed = jpd.pack_ids(np.resize(ids, (8, 2)))
            state = store.fetch(state, {"item": packed})
            state = runs.step(state, packed, np.ones(8, "f4"))
        assert by_id(state)[0].tolist() == [0, 1, *range(8, 25)]
        assert store.last_fetch == (0, 0, 9, 6)
        store.fetch(state, {"item": jpd.pack_ids([0, 1, 1, 8, 2, 99, None])})
        assert store.last_fetch.hit_rate == 3 / 4


def test_a_resident_run_moves_into_a_store_and_into_a_smaller_cache(tmp_path):
    def start():
        _, state = runs.train(create(CTR), range(3)).take_changes()
        return runs.train(state, [3]).evict(keep=20)

    with jpd.RowStore(tmp_path) as store:
        store.commit(runs.train(create(CTR), range(9)))  # The next replaces it.
        store.commit(start())
        state = train(store, store.restore(create(CTR, CACHE)), [4])
        assert state.take_changes()[0] == runs.train(start(), [4]).take_changes()[0]


def test_two_vocabularies_a_tower_and_the_unknown_rows_are_restored(tmp_path):
    def make(seed):
        params = {
            "user": jnp.full((4, 2, 2), seed, jnp.bfloat16),
            "item": jnp.full(5, seed, float),
            "tower": jnp.full(3, seed, float),
        }
        keyed = {name: jpd.Keyed(name, NORMAL) for name in ("user", "item")}
        tx = optax.chain(optax.add_noise(0.0, 0.5, jax.random.key(seed)), ADAMW)
        return jpd.TrainState.create(params, tx, keyed=keyed, key=jax.random.key(seed))

    packed = {"user": jpd.pack_ids([7, 8, 9]), "item": jpd.pack_ids(["a", "b", "c"])}
    with jpd.RowStore(tmp_path) as store:
        rows, state = store.fetch(make(1), packed).assign(packed)
        store.commit(state)
        restored = store.restore(make(2))
        found, users = store.read("user", jpd.pack_ids([[9, None], [5, 9]]))
    assert_identical(restored.find(packed), rows)
    for name in packed:
        own = np.append(rows[name], -1)
        assert_identical(restored.params[name][own], state.params[name][own])
    assert restored.params["tower"].tolist() == [1, 1, 1]
    assert restored.opt_state[0].rng_key == jax.random.key(1)
    new = {"item": jpd.pack_ids([1, 1, 1])}
    assert_identical(*(x.assign(new)[1].params["item"] for x in (restored, state)))
    assert found.tolist() == [[True, False], [False, True]]
    nine = np.asarray(state.params["user"])[rows["user"][2]]
    assert_identical(
        users["user"], np.where(found[..., None, None], nine, np.zeros_like(nine))
    )


@pytest.mark.slow
def test_split_tables_go_through_a_store_and_onto_other_devices(tmp_path):
    def step(state, packed, y):
        return train_on_mesh(state, [int(state.step)])

    def run(train, state):
        state = train(state, range(6)).shrink(delete_threshold=0.15).evict(keep=22)
        delta, state = train(state, [6]).take_changes()
        return delta["item"].to_pydict(), state

    expected, resident = run(runs.train, create(CTR))
    with jpd.RowStore(tmp_path) as store:
        with on(4):
            state = create_on_mesh(CTR, 32)
            delta, state = run(functools.partial(train, store, step=step), state)
            assert store.last_fetch.read
            store.commit(state)
            assert_close(by_id(store.restore(state)), by_id(state))
        assert_close(delta, expected)
        assert_close(whole(store, store.restore(create(CTR, CACHE))), by_id(resident))


def frozen_run(train, state):
    _, state = train(state, range(4)).take_changes()
    return train(state, [4, 5]).evict(keep=25)


def test_a_frozen_store_goes_on_as_a_resident_run(tmp_path):
    shutil.unpack_archive(f"{FROZEN}.zip", tmp_path)
    expected, resident = runs.train(
        frozen_run(runs.train, create(CTR)), [6]
    ).take_changes()
    with jpd.RowStore(tmp_path) as store:
        delta, state = train(
            store, store.restore(create(CTR, CACHE)), [6]
        ).take_changes()
        assert_close(delta["item"].to_pydict(), expected["item"].to_pydict())
        assert_close(whole(store, state), by_id(resident))
