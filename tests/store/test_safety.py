"""What a store refuses, and that it is as it was afterwards."""

import concurrent.futures
import contextlib
import dataclasses
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import lmdb
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_identical
from tests.store.runs import CACHE, IDS, copy, resident_weights, train, weights
from tests.training import runs
from tests.training.runs import ADAMW, CTR, NORMAL, by_id, create

ONE = {"item": jpd.pack_ids([1])}


@pytest.fixture
def store(tmp_path):
    with jpd.RowStore(tmp_path) as store:
        yield store


@pytest.fixture
def state(store):
    """It is committed, and has rows that were written out since."""
    state = train(store, create(num_rows=CACHE), range(4))
    store.commit(state)
    return train(store, state, range(4, 6))


def assert_at_step(store, step):
    resident = runs.train(create(), range(step))
    assert_identical(weights(store), resident_weights(resident))


def assert_goes_on(store, state):
    store.commit(train(store, state, range(6, 8)))
    assert_at_step(store, 8)


@contextlib.contextmanager
def full_disk(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def stored_ids(state, store):
    return np.setdiff1d(weights(store)[0], by_id(state)[0].astype(int))


@pytest.mark.parametrize("has_room", [True, False])
def test_a_stored_id_that_was_not_fetched_is_an_error(store, state, has_room):
    packed = jpd.pack_ids(np.resize(stored_ids(state, store)[0], (8, 2)))
    state = store.fetch(state, ONE) if has_room else state
    state = runs.step(state, packed, np.ones(8, "f4"))
    for call in (
        store.commit,
        lambda x: store.fetch(x, ONE),
        jpd.TrainState.take_changes,
    ):
        with pytest.raises(ValueError, match="without having been fetched"):
            call(state)
    assert_at_step(store, 4)
    assert_goes_on(store, train(store, store.restore(state), range(4, 6)))


def test_so_is_one_that_is_only_counted(store):
    store.commit(state := train(store, create(num_rows=CACHE, min_count=3), range(7)))
    packed = jpd.pack_ids(np.append(stored_ids(state, store)[0], [-1] * 15))
    state = runs.step(state, packed.reshape(8, 2, 2), np.ones(8, "f4"))
    with pytest.raises(ValueError, match="without having been fetched"):
        store.commit(state)


def test_a_pass_that_cannot_fit(store, state):
    with pytest.raises(ValueError, match=r"40 distinct ids.* room for 19\."):
        store.fetch(state, {"item": jpd.pack_ids(IDS)})
    assert_goes_on(store, state)


def test_a_full_disk(store, state, tmp_path):
    store.commit(copy(state))
    state = store.fetch(train(store, state, [6]), {"item": runs.batch(7)[0]})
    for size in (1, (tmp_path / "rows.lmdb").stat().st_size // 2):
        with full_disk(size), pytest.raises(OSError, match="If the disk is full"):
            store.commit(state)
        assert_at_step(store, 6)
    store.commit(state)
    state = store.fetch(state, {})
    with full_disk(1):  # The rows that leave are written after the call.
        state = store.fetch(state, {"item": jpd.pack_ids(range(100, 119))})
        with pytest.raises(OSError, match="If the disk is full"):
            state.evict(keep=1)
    store.commit(train(store, state, [7]))
    assert_at_step(store, 8)


def test_a_second_writer(store, state, tmp_path):
    code = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), 6)"
    other = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True)
    assert b"BlockingIOError" in other.stderr
    with jpd.RowStore(tmp_path) as second:
        for call in (second.restore, second.commit, lambda x: second.fetch(x, ONE)):
            with pytest.raises(BlockingIOError, match="another writer"):
                call(create())
        assert_at_step(second, 4)
    assert_goes_on(store, state)


def test_a_reader_sees_whole_commits(store, tmp_path):
    expected, resident, seen = [], create(), set()
    for number in range(30):
        resident = runs.train(resident, [number])
        expected.append(resident_weights(resident)[2].tobytes())
    store.commit(state := train(store, create(num_rows=CACHE), [0]))

    def write(state):
        for number in range(1, 30):
            store.commit(state := train(store, state, [number]))

    with (
        jpd.RowStore(tmp_path) as reader,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        job = pool.submit(write, state)
        while not job.done():
            seen.add(weights(reader)[2].tobytes())
        job.result()
    assert len(seen) > 1 and seen <= set(expected)


def test_a_folder_that_is_not_a_store(tmp_path):
    def refused(kind, folder, message):
        before = (tmp_path / "rows.lmdb").read_bytes()
        with pytest.raises(kind, match=message):
            jpd.RowStore(folder)
        assert (tmp_path / "rows.lmdb").read_bytes() == before

    with lmdb.open(str(tmp_path / "rows.lmdb"), subdir=False) as other:
        with other.begin(write=True) as transaction:
            transaction.put(b"key", b"value")
    refused(ValueError, tmp_path, "another program's")
    (tmp_path / "rows.lmdb").write_text("text" * 5000)
    refused(ValueError, tmp_path, "not a store's")
    refused(NotADirectoryError, tmp_path / "rows.lmdb", "must be a folder")
    refused(NotADirectoryError, "gs://bucket/store", "local disk")
    (tmp_path / "data" / "day").mkdir(parents=True)
    refused(ValueError, tmp_path / "data", "not a store and holds 'day'")


def test_a_store_that_was_copied_in_part(store, state, tmp_path):
    data = (tmp_path / "rows.lmdb").read_bytes()
    (cut := tmp_path / "cut").mkdir()
    (cut / "rows.lmdb").write_bytes(data[: 3 * 4096])
    with pytest.raises(ValueError, match="not a store's"):
        jpd.RowStore(cut)


def test_a_store_without_a_commit(tmp_path):
    with jpd.RowStore(tmp_path / "new") as store:
        with pytest.raises(FileNotFoundError, match="holds no commit"):
            store.read("item", ONE["item"])
        assert not list(tmp_path.iterdir())
        train(store, create(num_rows=CACHE), range(3))
    with jpd.RowStore(tmp_path / "new") as store:
        with pytest.raises(FileNotFoundError, match="holds no commit"):
            store.restore(create())
        store.commit(train(store, create(num_rows=CACHE), [0]))
        assert_at_step(store, 1)


@pytest.mark.parametrize(
    ("width", "tx", "name", "message"),
    [
        (4, ADAMW, "item", r"float32\[3\] for each id of 'item' for params.embedding"),
        (3, CTR, "item", "store has float32.* for opt_state.clock"),
        (3, ADAMW, "user", "needs .* each id of 'user'"),
    ],
)
def test_another_model_or_optimizer(store, state, width, tx, name, message):
    params = jpd.FeatureTable.zeros(9, width)
    other = jpd.TrainState.create(params, tx, keyed=jpd.Keyed(name, NORMAL))
    for call in (store.restore, store.commit):
        with pytest.raises(ValueError, match=message):
            call(other)
    assert_goes_on(store, state)


def test_a_state_that_does_not_go_with_the_store(store, state, tmp_path):
    old, state = copy(state), store.fetch(state, ONE)
    for other in (old, create()):
        with pytest.raises(ValueError, match=r"latest.*store\.restore"):
            store.commit(other)
    with pytest.raises(ValueError, match="has moved on"):
        old.evict(keep=1)
    with pytest.raises(ValueError, match=r"store\.commit"):
        state.save(tmp_path / "checkpoint")
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: x.evict(keep=1))(state)
    assert_goes_on(store, state)
    store.close()
    with pytest.raises(ValueError, match="is closed"):
        store.restore(create())
    with jpd.RowStore(tmp_path) as store, pytest.raises(ValueError, match="restore"):
        store.fetch(create(), ONE)


def test_weights_that_were_set_by_hand_are_committed(store, state):
    store.commit(state)
    params = state.params._replace(weight=jnp.full(CACHE, 7.0))
    store.commit(dataclasses.replace(state, params=params))
    assert (weights(store)[1] == 7).sum() == len(by_id(state)[0])


def test_optimizers_that_need_all_rows(store):
    frozen = jpd.freeze_rows(np.arange(64) < 3)
    with pytest.raises(ValueError, match="freeze_rows on weight"):
        store.fetch(create(optax.chain(frozen, ADAMW)), ONE)
    with pytest.raises(ValueError, match="private optimizer"):
        store.fetch(
            create(jpd.dpsgd(0.1, 1.0, 1.0, jax.random.key(0), expected_batch_size=8)),
            ONE,
        )
    state = store.fetch(create(), ONE)
    with pytest.raises(ValueError, match="must be sparse"):
        state.apply_gradients(state.params)


def test_steps_may_be_undone_after_they_were_committed(store):
    batches = [runs.batch(number) for number in range(3)]
    state = store.fetch(
        create(), {"item": [batches[0][0][:3], *(x for x, _ in batches)]}
    )
    kept = runs.step(state, *batches[0])
    store.commit(runs.step(copy(kept), *batches[2]))
    store.commit(kept)
    assert_at_step(store, 1)
    store.commit(runs.step(kept, *batches[1]))
    assert_at_step(store, 2)


def test_restore_takes_a_state_that_is_used_up(store, state):
    runs.step(state, *runs.batch(5))
    assert_goes_on(store, train(store, store.restore(state), range(4, 6)))
