import gzip
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from jaxopt_pd.paddle import _decimals
from tests.helpers import REFERENCE, assert_close, assert_identical, normal, recordings
from tests.paddle.test_loading import KEY, ROWS, TX, load_event


def read(folder):
    """For each part, in the order of their names, the numbers of each key."""
    texts = (
        gzip.decompress(x.read_bytes()) if x.suffix == ".gz" else x.read_bytes()
        for x in sorted(folder.iterdir())
    )
    lines = (map(bytes.split, text.splitlines()) for text in texts)
    return [{int(key): np.array(rest, float) for key, *rest in part} for part in lines]


@pytest.mark.parametrize("name", recordings("table_*"))
@pytest.mark.parametrize("event", ["event22_save0", "event23_save1", "event25_save2"])
def test_a_table_goes_back_as_paddle_wrote_it(name, event, tmp_path):
    r, tx, loaded = load_event(name, event)
    jpd.paddle.save_table(
        tmp_path / "model/000", tx, *loaded, num_shards=r["hp_shard_num"]
    )
    (folder,) = (REFERENCE / name / event).iterdir()
    theirs = read(folder)
    for numbers in (x for part in theirs for x in part.values()):
        numbers[2] = 0  # the delta score
    assert_close(read(tmp_path / "model/000"), theirs, 1e-5, atol=0)
    again = jpd.paddle.load_table(tmp_path, tx, dim=r["hp_dim"], num_rows=ROWS)
    assert_identical(again, loaded)


def trained(rule):
    groups = {"table": jpd.ctr_optimizer(KEY, embedding=rule), "bias": optax.sgd(0.1)}
    tx = optax.chain(
        jpd.sparse(optax.clip(0.5)), jpd.partition(groups, {x: x for x in groups})
    )
    params = {"table": jpd.FeatureTable.zeros(8, 2), "bias": jnp.zeros(())}
    keyed = {"table": jpd.Keyed("id", jax.nn.initializers.normal(1e-20))}
    state = jpd.TrainState.create(params, tx, keyed=keyed)

    @jax.jit
    def step(state, packed):
        rows, state = state.assign({"id": packed})
        table = (jpd.SparseRows(rows["id"], normal(0, 2, *x), 8) for x in ((), (2,)))
        grads = {"table": jpd.FeatureTable(*table), "bias": 1.0}
        return state.apply_gradients(grads, impressions=jpd.Impressions(rows["id"], 1))

    for ids in ([2**64 - 2, 3], [3, 4], [3, 4]):
        state = step(state, jpd.pack_ids(ids))
    return tx, state.params, state.opt_state, state.vocabularies["id"]


def test_a_whole_model_gives_its_table_exactly_with_the_powers_of_its_adam(tmp_path):
    run = trained(jpd.sparse_adam(b1=0.5, b2=0.75))
    jpd.paddle.save_table(tmp_path, *run, num_shards=12)
    parts, table = read(tmp_path), run[1]["table"]
    assert sorted(os.listdir(tmp_path)) == [f"part-000-{i:05}" for i in range(12)]
    assert {i: list(x) for i, x in enumerate(parts) if x} == {
        2: [2**64 - 2],
        3: [3],
        4: [4],
    }
    assert parts[3][3][-2:].tolist() == [0.5**4, 0.75**4]
    assert_identical(
        np.float32(parts[4][4][[5, 7, 8]]),
        np.append(table.weight[2], table.embedding[2]),
    )


def test_any_float32_reads_back_exactly():
    words = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    tens = np.float32(10.0 ** np.arange(-45, 39))
    edges = [
        tens,
        np.nextafter(tens, 0),
        np.nextafter(tens, np.inf),
        [0, -0.0, -np.inf],
    ]
    numbers = np.concatenate([*edges, words.view(np.float32)], dtype=np.float32)
    text = _decimals.as_text(numbers).tobytes().replace(b"\0", b"")
    read, is_nan = np.array(text.split(), np.float32), np.isnan(numbers)
    assert_identical((read[~is_nan], np.isnan(read)), (numbers[~is_nan], is_nan))


def blank(tx=TX):
    table, vocab = jpd.FeatureTable.zeros(4, 2), jpd.Vocabulary.empty(4)
    return tx, table, tx.init(table), vocab.assign(jpd.pack_ids([1, 2]))[1]


def test_a_write_that_fails_leaves_nothing(tmp_path, monkeypatch):
    def fail(descriptor):
        assert not list(tmp_path.rglob("part-*"))
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        jpd.paddle.save_table(tmp_path / "000", *blank(), num_shards=2)
    assert not os.listdir(tmp_path)


def test_refusals(tmp_path):
    def save(*run, num_shards=2):
        jpd.paddle.save_table(tmp_path, *run, num_shards=num_shards)

    for rule in (jpd.ftrl(0.1), jpd.adamw(0.1), jpd.sparse(optax.sgd(0.1))):
        with pytest.raises(ValueError, match="rules that Paddle's table has"):
            save(*blank(jpd.ctr_optimizer(KEY, weight=rule)))
    with pytest.raises(ValueError, match="must be a ctr_optimizer"):
        save(*blank(jpd.sparse_adam()))
    with pytest.raises(ValueError, match=r"vocabulary's 5 rows, got .*\[4\]"):
        save(*blank()[:3], jpd.Vocabulary.empty(5))
    with pytest.raises(ValueError, match="num_shards must be from 1 to 100000"):
        save(*blank(), num_shards=10**5 + 1)
    save(*blank())
    with pytest.raises(FileExistsError, match="new or empty"):
        save(*blank())
