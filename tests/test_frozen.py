"""Checkpoints that a release wrote must open, and train on, in every later one.

For each optimizer, `frozen/` has one checkpoint in three formats, and the values that
the same release reached from it two steps later. Those steps add no noise, so that a
later release may draw its noise in another way.

The files are never rewritten. `python -m tests.test_frozen` adds any that are missing.
"""

import pathlib
import pickle
import shutil
import tempfile

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from scipy import stats

import jaxopt_pd as jpd
from tests.conformance.registry import REGISTRY, SECRET, batch, law_of_each, loss
from tests.helpers import assert_close, assert_identical, jit_apply

FOLDER = pathlib.Path(__file__).parent / "frozen"
ROWS = 16
PLANNED = [entry for entry in REGISTRY if entry.name.startswith("plan_")]
KEYS = [i**7 if i % 2 else f"text {i}" for i in range(290)]


def blank(entry):
    params = entry.prepare(entry.params(ROWS))
    return params, entry.make().init(params)


def train(entry, tx, carry, steps):
    for ids, y in (batch(i, size=3) for i in steps):
        carry = entry.jitted(tx)(*carry, ids // 50 % ROWS, y)
    return carry


def from_msgpack(entry):
    data = (FOLDER / f"{entry.name}.msgpack").read_bytes()
    return flax.serialization.from_bytes(blank(entry), data)


def without_debt(table):
    return table._replace(paid=0 * table.paid, variance=0 * table.variance)


def without_plan(state):
    """The state that the bare optimizer would have."""
    is_planned = lambda node: hasattr(node, "plan")
    bare = jpd.privatize(1.0, 0.0, SECRET, expected_batch_size=1).init(0.0)
    convert = lambda x: bare._replace(key=x.key, count=x.count) if is_planned(x) else x
    return jax.tree.map(convert, state, is_leaf=is_planned)


def resume(entry, params, state):
    """The model and the state after two steps without noise."""
    if entry.kind == "lazy":
        params = jpd.FeatureTable(*map(without_debt, params))
    noise = "sigma" if entry.kind == "kernel" else "noise_multiplier"
    is_noisy = entry.is_private or entry.kind == "kernel"
    tx = entry.make(**{noise: 0.0}) if is_noisy else entry.make()
    params, state = train(entry, tx, (params, without_plan(state)), range(4, 6))
    return jax.tree.leaves((jpd.privacy.release(params)[0], state))


@law_of_each()
def test_a_checkpoint_trains_on_as_it_did_in_its_release(entry):
    with np.load(FOLDER / f"{entry.name}.resumed.npz") as recorded:
        expected = list(recorded.values())
    if entry in PLANNED:  # The last leaf is the least multiplier, which was then 0.
        assert expected.pop() == 0
    assert_close(resume(entry, *from_msgpack(entry)), expected)


@pytest.mark.parametrize("entry", PLANNED, ids=lambda entry: entry.name)
def test_a_plan_takes_up_its_checkpoint(entry):
    """No plan runs without noise, so it is held to the bare optimizer, which does."""
    plan = jpd.privacy.plan(
        num_examples=1000, expected_batch_size=20, steps=50, epsilon=1.0, delta=1e-5
    )
    name, (params, state) = entry.name.removeprefix("plan_"), from_msgpack(entry)
    ids, y = batch(0, size=1000)
    data, mask = next(plan.batches(state, data=(ids // 50 % ROWS, y)))
    grads = jax.jit(jpd.per_example_grad(loss))(params, *data, mask=mask)
    settings = 0.02, 1.0, plan.noise_multiplier, SECRET
    bare = getattr(jpd, name)(*settings, expected_batch_size=20)
    expected, _ = jit_apply(bare, grads, without_plan(state), params)
    params, state = jit_apply(getattr(plan, name)(0.02, 1.0), grads, state, params)
    assert_close(params, expected)
    # The stored steps had less noise than the plan's, and are counted so.
    run = {"sampling_rate": 0.02, "steps": 5, "delta": 1e-5}
    assert plan.spent(state) == pytest.approx(jpd.privacy.epsilon(0.7, **run), 1e-3)


def assert_other_formats_hold(name, expected, target, folder):
    pickled = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    shutil.unpack_archive(FOLDER / f"{name}.orbax.zip", folder)
    with ocp.StandardCheckpointer() as checkpointer:
        from_orbax = checkpointer.restore(folder, target)
    for restored in (pickled, from_orbax):
        assert jax.tree.structure(restored) == jax.tree.structure(expected)
        assert_identical(restored, expected)


@law_of_each()
def test_every_format_opens_whole(entry, tmp_path):
    assert_other_formats_hold(entry.name, from_msgpack(entry), blank(entry), tmp_path)


def blank_vocabulary():
    return jpd.Vocabulary.empty(300, min_count=2)


def frozen_vocabulary():
    """Row i was given to the i-th of KEYS, and every seventh row was then freed."""
    data = (FOLDER / "vocabulary.msgpack").read_bytes()
    return flax.serialization.from_bytes(blank_vocabulary(), data)


def test_a_vocabulary_keeps_its_rows_and_its_counts(tmp_path):
    vocab, rows = frozen_vocabulary(), np.arange(len(KEYS))
    assert_other_formats_hold("vocabulary", vocab, blank_vocabulary(), tmp_path)
    assert vocab.buckets[:, 15].any()
    packed = jpd.pack_ids(KEYS, field="user")
    np.testing.assert_array_equal(vocab.find(packed), np.where(rows % 7, rows, -1))
    assert vocab.idle[:3].tolist() == [-1, 1, 1]
    assert vocab.assign(jpd.pack_ids(["new", "seen once"]))[0].tolist() == [-1, 0]
    assert not vocab.remove(rows).buckets.any()


@pytest.mark.parametrize(
    "entry", [x for x in REGISTRY if x.kind == "lazy"], ids=lambda x: x.name
)
def test_the_noise_that_a_checkpoint_is_owed_is_still_paid(entry):
    table = from_msgpack(entry)[0].embedding
    owed = np.float64(table.variance).sum() - np.float64(table.paid).sum(1)
    noise = (jpd.privacy.release(table)[0] - table.unpaid) / np.sqrt(owed)[:, None]
    assert stats.kstest(np.ravel(noise), "norm").pvalue > 0.01
    assert 0.7 < noise.std() < 1.3


def missing(name, suffix):
    path = FOLDER / f"{name}.{suffix}"
    return [] if path.exists() else [path]


def freeze_other_formats(name, saved):
    saved = jax.tree.map(np.array, saved)
    for path in missing(name, "pickle"):
        path.write_bytes(pickle.dumps(saved))
    for path in missing(name, "orbax.zip"):
        with tempfile.TemporaryDirectory() as place:
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(f"{place}/step", jax.tree.map(jnp.asarray, saved))
            pathlib.Path(place, "step/commit_success.txt").write_text("")  # a path
            shutil.make_archive(path.with_suffix(""), "zip", f"{place}/step")


def freeze(entry):
    for path in missing(entry.name, "msgpack"):
        saved = train(entry, entry.make(), blank(entry), range(4))
        path.write_bytes(flax.serialization.to_bytes(saved))
    freeze_other_formats(entry.name, from_msgpack(entry))
    for path in missing(entry.name, "resumed.npz"):
        np.savez_compressed(path, *resume(entry, *from_msgpack(entry)))


def freeze_vocabulary():
    for path in missing("vocabulary", "msgpack"):
        _, vocab = blank_vocabulary().assign(jpd.pack_ids(KEYS * 2, field="user"))
        _, vocab = vocab.assign(jpd.pack_ids(["seen once"]))
        vocab = vocab.remove(np.arange(0, len(KEYS), 7))
        path.write_bytes(flax.serialization.to_bytes(vocab))
    freeze_other_formats("vocabulary", frozen_vocabulary())


if __name__ == "__main__":
    for entry in REGISTRY:
        freeze(entry)
    freeze_vocabulary()
