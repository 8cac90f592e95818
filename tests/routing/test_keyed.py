"""A TrainState on split tables, against one on a single device."""

import contextlib
import functools
import shutil

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxopt_pd as jpd
from tests.helpers import assert_close, assert_identical
from tests.ids import formats
from tests.paddle.test_saving import read
from tests.routing.test_rows import mesh_of
from tests.training import runs
from tests.training.runs import ADAMW, CTR, NORMAL, batch, by_id
from tests.training.test_checkpoints import FROZEN_FOLDER, freeze

pytestmark = pytest.mark.slow

FROZEN = FROZEN_FOLDER / "sharded_train_state"


def create(tx, num_rows, **options):
    params = jpd.FeatureTable.zeros(num_rows, 3)
    if not jax.sharding.get_abstract_mesh().empty:
        params = jax.device_put(params, P("d"))
    keyed = jpd.Keyed("item", jax.nn.initializers.zeros if tx is CTR else NORMAL)
    return jpd.TrainState.create(params, tx, keyed=keyed, **options)


@functools.partial(jax.jit, donate_argnums=0)
def step(state, packed, y):
    rows, state = state.assign({"item": packed})
    axis = None if jax.sharding.get_abstract_mesh().empty else "d"
    grads = jpd.grad(runs.loss, row_axis=axis)(state.params, rows["item"], y)
    return state.apply_gradients(grads, impressions=jpd.Impressions(rows["item"], y))


def train(state, numbers):
    for data in map(batch, numbers):
        mesh = jax.sharding.get_abstract_mesh()
        state = step(
            state, *(data if mesh.empty else jax.device_put(data, P(mesh.axis_names)))
        )
    return state


@pytest.mark.parametrize(
    ("tx", "layout", "min_count"),
    [(CTR, "explicit with data", 1), (ADAMW, "auto", 2)],
    ids=["ctr", "adamw"],
)
def test_a_sharded_run_equals_one_on_one_device(tx, layout, min_count):
    def run():
        state = create(tx, 64, min_count=min_count).grow("item", 128)
        first, state = train(state, range(3)).take_changes()
        state = train(state.evict(keep=12), range(3, 6))
        state = state.shrink(delete_threshold=0.5) if tx is CTR else state
        second, state = state.evict(max_idle=2).grow("item", 192).take_changes()
        return [x["item"].to_pydict() for x in (first, second)], state

    deltas, expected = run()
    with jax.set_mesh(mesh := mesh_of(layout)):
        ours, state = run()
        vocab = state.vocabularies["item"]
        drawn = np.unique(vocab.sample(jax.random.key(0), 500))
        assert_close((ours, by_id(state)), (deltas, by_id(expected)))
        held, ids = np.flatnonzero(vocab.is_held), jpd.unpack_ids(vocab.ids)
    assert any(deltas[1]["removed"])
    assert drawn.tolist() == held.tolist()
    owners = [formats.hash_of(x, 4) % mesh.shape["d"] for x in ids[held].tolist()]
    assert (held // (192 // mesh.shape["d"])).tolist() == owners
    for x in jax.tree.leaves(state):
        assert (
            x.size < 64
            or x.sharding.shard_shape(x.shape)[0] == len(x) // mesh.shape["d"]
        )


def on(devices):
    if devices == 1:
        return contextlib.nullcontext()
    kind = AxisType.Explicit if devices == 4 else AxisType.Auto
    return jax.set_mesh(
        jax.make_mesh((devices,), ("d",), (kind,), devices=jax.devices("cpu")[:devices])
    )


def test_a_checkpoint_restores_on_any_number_of_devices(tmp_path):
    """Its 21 rows are full, and 4 devices do not divide them."""
    _, state = train(create(CTR, 21), range(3)).take_changes()
    state = train(state.evict(keep=15), [3])
    state.save(tmp_path)
    expected, delta = by_id(state), state.take_changes()[0]
    refused = state.refused
    assert refused["item"]
    for devices in (4, 3, 1):
        with on(devices):
            state = create(CTR, 24).restore(tmp_path)
            assert_identical(by_id(state), expected)
            assert (state.take_changes()[0], state.refused) == (delta, refused)
            state.save(tmp_path)
            assert_identical(create(CTR, 24).restore(tmp_path), state)


@pytest.mark.parametrize("layout", ["explicit", "auto"])
def test_it_needs_no_mesh_in_force(layout):
    split = jax.NamedSharding(mesh_of(layout), P("d"))
    table, tx = jax.device_put(np.zeros((64, 2), "f4"), split), jpd.sparse_sgd(1.0)
    state = jpd.TrainState.create(
        table, tx, keyed=jpd.Keyed("id", jax.nn.initializers.ones)
    )
    rows, state = state.assign({"id": jpd.pack_ids([5, 5, 6])})
    grad = jpd.grad(lambda x, rows: jpd.lookup(x, rows).sum(), row_axis="d")
    grads = jax.jit(grad)(state.params, rows["id"])
    state = state.apply_gradients(grads)
    options = {"keyed": jpd.Keyed("id", NORMAL), "vocabularies": state.vocabularies}
    state = jpd.TrainState.create(state.params, ADAMW, **options)  # another optimizer
    with pytest.warns(UserWarning, match="assigned ahead"):
        state = state.assign({"id": jpd.pack_ids([5, 5, 6])})[1].grow("id", 64)
    delta, _ = state.take_changes()
    assert delta["id"]["params"].to_pylist() == [[-1, -1], [0, 0]]


def test_a_split_table_is_saved_for_paddle_as_a_whole_one_is(tmp_path):
    for devices in (4, 1):
        with on(devices):
            state = train(create(CTR, 96), range(3))
            run = CTR, state.params, state.opt_state, state.vocabularies["item"]
            jpd.paddle.save_table(tmp_path / str(devices), *run, num_shards=2)
    assert_close(read(tmp_path / "4"), read(tmp_path / "1"))


def test_a_given_vocabulary_stays_whole_beside_split_tables():
    def run():
        given = {"item": jpd.Vocabulary.empty(24)}
        state = create(CTR, 24, vocabularies=given).grow("item", 64)
        return train(state, range(2)).shrink(delete_threshold=0.5).take_changes()

    delta, expected = run()
    with on(4):
        ours, state = run()
    assert_close(
        (ours["item"].to_pydict(), state), (delta["item"].to_pydict(), expected)
    )
    assert state.params.embedding.sharding.spec[0] == "d"


def frozen_run():
    return train(train(create(CTR, 96), range(3)).take_changes()[1].evict(keep=20), [3])


def test_a_frozen_sharded_checkpoint_finds_its_ids_and_goes_on(tmp_path):
    shutil.unpack_archive(f"{FROZEN}.orbax.zip", tmp_path)
    with on(4), np.load(f"{FROZEN}.resumed.npz") as recorded:
        state = train(create(CTR, 8).restore(tmp_path), [4, 5])
        assert_close(by_id(state), list(recorded.values()))


def test_ids_that_all_go_to_one_owner_or_share_a_key_keep_their_own_rows():
    span, keys = (2**31 - 2) // 4, {}
    for x in range(400_000):
        if formats.hash_of(x, 4) % 4 == 0:
            keys.setdefault(formats.hash_of(x, 5) % span, []).append(x)
    twins = next(x for x in keys.values() if len(x) > 1)
    ids = np.array([*twins * 2, *(x[0] for x in list(keys.values())[:252])])
    with on(4):
        rows, state = create(ADAMW, 1200).assign({"item": jpd.pack_ids(ids)})
        held = jpd.unpack_ids(state.vocabularies["item"].ids)
        assert held[np.asarray(rows["item"])].tolist() == ids.tolist()
        assert state.vocabularies["item"].size == len(set(ids))


if __name__ == "__main__":  # with JAX_NUM_CPU_DEVICES=4
    with on(4):
        freeze(FROZEN, frozen_run(), lambda state: by_id(train(state, [4, 5])))
