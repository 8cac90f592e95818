"""`python -m tests.training.test_checkpoints` freezes a checkpoint, if none is."""

import os
import pathlib
import shutil
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, assert_identical
from tests.training.runs import ADAMW, CTR, NORMAL, batch, by_id, create, train

FROZEN_FOLDER = pathlib.Path(__file__).parents[1] / "frozen"
FROZEN = FROZEN_FOLDER / "train_state"


def busy():
    """It has grown, exported, evicted, and assigned a batch that awaits its step."""
    _, state = train(create(CTR, 17), [0]).grow("item", 64).take_changes()
    _, state = train(state, [1, 2]).assign({"item": batch(3)[0]})
    return state.evict(keep=10)


def go_on(state):
    state = train(state, [4, 5])
    delta = state.take_changes()[0]["item"]
    return jax.tree.leaves(
        (by_id(state), [np.array(x.to_pylist()) for x in delta.columns])
    )


def test_a_restored_run_has_the_saved_sizes_and_goes_on_alike(tmp_path):
    state = busy()
    create(CTR).save(tmp_path)
    state.save(tmp_path)
    restored = create(CTR, 17, min_count=3).restore(tmp_path)
    assert_identical(restored, state)
    assert_identical(go_on(restored), go_on(state))
    assert len(list(tmp_path.iterdir())) == 1


def test_a_frozen_checkpoint_goes_on_as_it_did_in_its_release(tmp_path):
    shutil.unpack_archive(f"{FROZEN}.orbax.zip", tmp_path)
    with np.load(f"{FROZEN}.resumed.npz") as recorded:
        assert_close(go_on(create(CTR).restore(tmp_path)), list(recorded.values()))


def test_a_save_that_is_cut_short_leaves_the_last_one_whole(tmp_path, monkeypatch):
    """The folder is copied just before and after each rename, as a kill leaves it."""
    folder, left, rename = tmp_path / "run", [], os.rename

    def copy():
        left.append(shutil.copytree(folder, tmp_path / str(len(left))))

    def watched(*paths, **options):
        copy()
        rename(*paths, **options)
        copy()

    (folder / "7").mkdir(parents=True)  # It is none of ours.
    first, second = create(CTR), busy()
    first.save(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", watched)
        second.save(folder)
    assert_identical(first.restore(left[0]), first)
    assert_identical(first.restore(left[-1]), second)
    second.save(left[0])
    assert_identical(first.restore(left[0]), second)
    assert len(list(left[0].iterdir())) == 2


def test_keys_and_empty_arrays_are_kept(tmp_path):
    def make(seed):
        tx = optax.noisy_sgd(0.1, key=jax.random.key(seed))
        return jpd.TrainState.create(
            {"w": jnp.ones(2, jnp.bfloat16), "none": jnp.ones(0)}, tx
        )

    make(1).save(tmp_path)
    pairs = map(jax.tree.leaves, (make(2).restore(tmp_path), make(1)))
    assert all(
        a.dtype == b.dtype and (a == b).all() for a, b in zip(*pairs, strict=True)
    )


@pytest.mark.parametrize(
    ("params", "tx", "message"),
    [
        (
            jpd.FeatureTable.zeros(9, 4),
            CTR,
            r"\[64, 3\] for params.embedding.*\[64, 4\]",
        ),
        (jpd.FeatureTable.zeros(9, 3, "f2"), CTR, "params.embedding.* needs float16"),
        (jpd.FeatureTable.zeros(9, 3), ADAMW, "has nothing for opt_state.clock"),
    ],
)
def test_another_model_or_optimizer_is_named(tmp_path, params, tx, message):
    create(CTR).save(tmp_path)
    state = jpd.TrainState.create(params, tx, keyed=jpd.Keyed("item", NORMAL))
    with pytest.raises(ValueError, match=message):
        state.restore(tmp_path)


def test_leaves_that_are_keyed_in_another_way_are_named(tmp_path):
    def make(*names):
        keyed = [jpd.Keyed(name, NORMAL) for name in names]
        return jpd.TrainState.create([jnp.zeros(4), jnp.zeros(4)], ADAMW, keyed=keyed)

    make("user", "item").save(tmp_path)
    with pytest.raises(ValueError, match=r"has nothing for keyed\.item\.0"):
        make("item", "user").restore(tmp_path)


@pytest.mark.parametrize("name", ["", "absent"])
def test_a_folder_without_a_checkpoint(tmp_path, name):
    with pytest.raises(FileNotFoundError, match="must hold a checkpoint"):
        create().restore(tmp_path / name)
    assert not list(tmp_path.iterdir())


def freeze(name, state, resume):
    if os.path.exists(f"{name}.orbax.zip"):
        return
    with tempfile.TemporaryDirectory() as place:
        state.save(place)
        for marker in pathlib.Path(place).rglob("commit_success.txt"):
            marker.write_text("")  # It holds a path.
        shutil.make_archive(f"{name}.orbax", "zip", place)
    np.savez_compressed(f"{name}.resumed.npz", *jax.tree.leaves(resume(state)))


if __name__ == "__main__":
    freeze(FROZEN, busy(), go_on)
