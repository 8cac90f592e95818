import functools
import gzip
import shutil
import tracemalloc

import jax
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from jaxopt_pd.paddle import _lines
from tests.helpers import (
    REFERENCE,
    apply,
    assert_close,
    assert_identical,
    load,
    recordings,
)
from tests.rules.paddle_rules import paddle_state, table_optimizer

KEY = jax.random.key(0)
ROWS = 40  # Tables of one length share their compiled code.


def stored_rows(r, loaded):
    """Paddle's columns but for the delta score, for each key of the recording."""
    table, state, vocab = loaded
    stats, count = jpd.feature_stats(state), len(table.weight)
    columns = [
        *(stats.slot, state.ledgers.tags[:, 2], stats.show, stats.click, table.weight),
        paddle_state(state.weight, r, "hp_embed_", count),
        table.embedding,
        paddle_state(state.embedding, r, "hp_embedx_", count)
        * np.asarray(stats.has_embedding)[:, None],
    ]
    rows = np.asarray(vocab.find(jpd.pack_ids(r["in_keys"])))
    return np.column_stack(columns)[rows] * (rows >= 0)[:, None], rows


@functools.cache
def load_event(name, event):
    r = load(name)
    tx, folder = table_optimizer(r), REFERENCE / name / event
    return r, tx, jpd.paddle.load_table(folder, tx, dim=r["hp_dim"], num_rows=ROWS)


@pytest.mark.parametrize("name", recordings("table_*"))
def test_a_checkpoint_loads_as_in_paddle(name):
    r, _, loaded = load_event(name, "event22_save0")
    values, rows = stored_rows(r, loaded)
    assert_close(values, np.delete(r["out_reloaded_value"], 2, axis=1), 2e-6)
    lengths = r["out_reloaded_length"]
    count = sum(lengths > 0)
    assert sorted(rows[lengths > 0]) == list(range(count))
    assert (rows[lengths == 0] == -1).all()
    has_vector = np.asarray(jpd.feature_stats(loaded[1]).has_embedding)[rows] & (
        rows >= 0
    )
    np.testing.assert_array_equal(has_vector, lengths == lengths.max())
    assert loaded[2].idle.tolist() == [0] * count + [-1] * (ROWS - count)
    assert not any(np.asarray(x)[count:].any() for x in loaded[0])


@pytest.mark.parametrize("name", recordings("table_*"))
@pytest.mark.parametrize("event", ["event23_save1", "event25_save2"])
def test_other_modes_load_the_rows_that_were_written(name, event):
    r, _, loaded = load_event(name, event)
    (values, rows), t = stored_rows(r, loaded), int(event[5:7])
    np.testing.assert_array_equal(rows >= 0, r["out_saved"][t])
    expected = np.delete(r["out_value"][t], 2, axis=1)
    assert_close(values[rows >= 0, :5], expected[rows >= 0, :5])


def paddle_step(r, prefix, w, state, g, show):
    """Paddle's formulas, on its own layout of state."""
    hp = {k.removeprefix(prefix): v for k, v in r.items() if k.startswith(prefix)}
    rule, lr, u = hp["rule"], hp["learning_rate"], g / show
    if rule == "naive":
        return w - lr * g
    if rule == "adagrad_v2":
        return w - lr * u / (np.sqrt(state + (u**2).mean(1, keepdims=True)) + 1e-8)
    if "adagrad" in rule:
        return w - lr * u * np.sqrt(hp["initial_g2sum"] / (hp["initial_g2sum"] + state))
    (m, v), p1, p2 = np.split(state[:, :-2], 2, 1), state[:, -2:-1], state[:, -1:]
    b1, b2 = hp["beta1_decay_rate"], hp["beta2_decay_rate"]
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    return w - lr * np.sqrt(1 - p2) / (1 - p1) * m / (np.sqrt(v) + hp["ada_epsilon"])


@pytest.mark.parametrize("name", recordings("table_*"))
def test_a_loaded_table_takes_the_step_of_paddles_formulas(name):
    r, tx, (table, state, vocab) = load_event(name, "event22_save0")
    lengths, dim = r["out_reloaded_length"], r["hp_dim"]
    is_long, short = lengths == lengths.max(), lengths[lengths > 0].min()
    old = r["out_reloaded_value"][is_long].astype(np.float64)
    rows = np.asarray(vocab.find(jpd.pack_ids(r["in_keys"])))[is_long]
    g = np.random.default_rng(0).normal(size=(len(rows), 1 + dim)).astype(np.float32)

    @jax.jit
    def step(table, state, rows, g):
        grads = jpd.FeatureTable(
            *(jpd.SparseRows(rows, x, ROWS) for x in (g[:, 0], g[:, 1:]))
        )
        return apply(tx, grads, state, table, impressions=jpd.Impressions(rows, 1, 2))

    table, _ = jax.device_get(step(table, state, rows, g))
    show = 1 if name == "table_ctr_mixed" else 2
    _, w, w_state, v, v_state = np.split(old, [5, 6, short, short + dim], axis=1)
    expected = (
        paddle_step(r, "hp_embed_", w, w_state, g[:, :1], show)[:, 0],
        paddle_step(r, "hp_embedx_", v, v_state, g[:, 1:], show),
    )
    expected = [
        np.clip(x, r[f"hp_{part}_min_bound"], r[f"hp_{part}_max_bound"])
        for x, part in zip(expected, ("embed", "embedx"), strict=True)
    ]
    assert_close((table.weight[rows], table.embedding[rows]), expected, 1e-5)


TX = jpd.ctr_optimizer(KEY)
GOOD = b"5 1 0 0 9 1 0.5 2\n18446744073709551613 1 0 0 9 1 0.5 2 1e-05 -nan 3.25\n"


def from_bytes(folder, data, tx=TX, name="part-000-00000", **options):
    (folder / name).write_bytes(data)
    return jpd.paddle.load_table(folder, tx, **{"dim": 2} | options)


def test_line_ends_blank_lines_and_other_files_do_not_matter(tmp_path):
    expected = from_bytes(tmp_path, GOOD)
    assert jpd.unpack_ids(expected[2].ids).tolist() == [5, 2**64 - 3, 2**64 - 1]
    for name in ("_SUCCESS", ".part-000-00000.crc"):
        (tmp_path / name).write_text("no numbers")
    for data in (
        GOOD.replace(b"\n", b"\r\n\r\n"),
        b"\xef\xbb\xbf\n" + GOOD.replace(b" ", b" \t") + b"  ",
    ):
        assert_identical(from_bytes(tmp_path, data), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"7 1 0 0 9 1 0.5\n", "a key and 7 numbers, or 10 with a vector, got 6"),
        (b"7 1 0 0 9 1 0.5 2.1", "a line break"),
        (b"7 1 0 0 9 1 0,5 2\n", "7 numbers.*0,5"),
        (b"7 1 0 0 9 1 \xff 2\n", "7 numbers"),
        (b"1.2e+19 1 0 0 9 1 0.5 2\n", "decimal digits"),
        (b"18446744073709551616 1 0 0 9 1 0.5 2\n", r"below 2\*\*64"),
        (b"18446744073709551615 1 0 0 9 1 0.5 2\n", "padding"),
        (b"5 1 0 0 9 1 0.5 2\n", "each key once, got 5"),
        (b"7 0.3 0 0 9 1 0.5 2\n", "a whole slot"),
        (b"7 1 -1 0 9 1 0.5 2\n", "a whole number of unseen days"),
        (b"7 1 0 0 -2 1 0.5 2\n", r"shows and clicks .*\[-2.0, 1.0\]"),
        (b"7 1 0 0 nan 1 0.5 2\n", r"shows and clicks .*\[nan, 1.0\]"),
        (b"7 1 0 0 9 1e39 0.5 2\n", r"shows and clicks .*\[9.0, inf\]"),
        (b"7 1 0 0 9 1 0.5 -2\n", "weight's sums of squares"),
        (b"7 1 0 0 9 1 0.5 2 1 1 -3\n", "embedding's sums of squares"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(
        ValueError, match=f"part-000-00000, line 4: expected.*{message}"
    ):
        from_bytes(tmp_path, GOOD + b"\n" + line, num_rows=501)


def test_other_refusals(tmp_path):
    with pytest.raises(FileNotFoundError, match="part-000-00000"):
        jpd.paddle.load_table(tmp_path / "absent", TX, dim=2)
    with pytest.raises(
        ValueError, match=r"line 2: expected .* 11 with a vector.*dim=3"
    ):
        from_bytes(tmp_path, GOOD, dim=3)
    with pytest.raises(ValueError, match=r"at least 3, for the table's 2 ids.*got 2"):
        from_bytes(tmp_path, GOOD, num_rows=2)
    with pytest.raises(ValueError, match=r"accessor must be .*'double'"):
        from_bytes(tmp_path, GOOD, accessor="double")
    with pytest.raises(ValueError, match="must be a ctr_optimizer"):
        from_bytes(tmp_path, GOOD, jpd.sparse_adam())
    with pytest.raises(ValueError, match=r"weight optimizer .*FtrlState"):
        from_bytes(tmp_path, GOOD, jpd.ctr_optimizer(KEY, weight=jpd.ftrl(0.1)))
    with pytest.raises(ValueError, match="one save of one table"):
        jpd.paddle.load_table(REFERENCE / "table_ctr_adagrad", TX, dim=8)
    with pytest.raises(ValueError, match=r"00001.gz, line \d: expected more gzip"):
        from_bytes(tmp_path, gzip.compress(GOOD)[:-12], name="part-000-00001.gz")
    with pytest.raises(ValueError, match=r"one part for each shard.*00000.gz"):
        from_bytes(tmp_path, gzip.compress(GOOD), name="part-000-00000.gz")


@pytest.fixture
def saved(tmp_path):
    """A copy of a recorded save, which has three parts."""
    for file in (REFERENCE / "table_ctr_adagrad/event22_save0/000").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    return tmp_path


def ids_of(loaded):
    return sorted(jpd.unpack_ids(loaded[2].ids)[: int(loaded[2].size)].tolist())


@pytest.mark.parametrize(
    ("lost", "options", "message"),
    [
        ([0], {}, "no part for shard 0"),
        ([1], {}, "no part for shard 1"),
        ([2], {}, "line 1: expected a key of shard 0 of 2, got 489.*last parts"),
        ([1, 2], {}, "ends at shard 0, and its keys fit a table of 3 shards"),
        ([2], {"num_shards": 3}, "no part for shard 2"),
        ([2], {"shards": [0, 2]}, "no part for shard 2"),
        ([], {"num_shards": 2}, "num_shards must be above shard 2, got 2"),
        ([], {"num_shards": 4, "shards": [0]}, "shard 0 of 4, got 489.*shard_num"),
        ([], {"shards": []}, r"shards must list one shard or more, got \[\]"),
    ],
)
def test_a_missing_part_is_an_error(saved, lost, options, message):
    for shard in lost:
        (saved / f"part-000-{shard:05}").unlink()
    with pytest.raises(ValueError, match=message):
        jpd.paddle.load_table(saved, TX, dim=8, num_rows=ROWS, **options)


@pytest.mark.parametrize("name", ["part-000-00002._COPYING_", ".part-000-00002.Ab3x"])
def test_an_unfinished_copy_is_named(saved, name):
    (saved / "part-000-00002").rename(saved / name)
    with pytest.raises(ValueError, match=f"no part for shard 2, only {name}"):
        jpd.paddle.load_table(saved, TX, dim=8, num_rows=ROWS)


@pytest.mark.parametrize("num_shards", [None, 3])
def test_some_shards_load_on_purpose(saved, num_shards):
    (saved / "part-000-00000").unlink()
    options = {"dim": 8, "num_rows": ROWS, "shards": [1], "num_shards": num_shards}
    loaded = jpd.paddle.load_table(saved, TX, **options)
    assert ids_of(loaded) == [43, 808, 11601656963222945101]


def save(folder, keys, num_shards):
    for shard in range(num_shards):
        lines = [f"{k} 1 0 0 9 1 0.5 2\n" for k in keys if k % num_shards == shard]
        (folder / f"part-{shard // 2:03}-{shard:05}").write_text("".join(lines))


def test_the_keys_show_that_a_server_or_the_lines_of_a_part_are_lost(tmp_path):
    keys = np.random.default_rng(0).integers(2**64, size=500, dtype=np.uint64).tolist()
    load = lambda: jpd.paddle.load_table(tmp_path, TX, dim=2, num_rows=501)
    save(tmp_path, keys, 4)
    assert ids_of(load()) == sorted(keys)
    (tmp_path / "part-001-00002").write_text("")
    with pytest.raises(ValueError, match="part-001-00002 is empty"):
        load()
    for file in tmp_path.glob("part-001-*"):
        file.unlink()
    with pytest.raises(ValueError, match="its keys fit a table of 4 shards"):
        load()


@pytest.mark.parametrize("step", [2, 4])
def test_keys_with_a_pattern_load_with_num_shards(tmp_path, step):
    keys = list(range(0, 500 * step, step))
    save(tmp_path, keys, 2)
    with pytest.raises(ValueError, match="If the table is whole, pass num_shards=2"):
        jpd.paddle.load_table(tmp_path, TX, dim=2)
    assert ids_of(jpd.paddle.load_table(tmp_path, TX, dim=2, num_shards=2)) == keys


def test_a_table_has_rows_for_the_shards_that_are_loaded(tmp_path):
    save(tmp_path, [3, 4, 5, 7], 3)
    vocab = jpd.paddle.load_table(tmp_path, TX, dim=2, shards=[1], num_shards=3)[2]
    assert jpd.unpack_ids(vocab.ids).tolist() == [4, 7, 2**64 - 1]


def test_a_small_table_may_have_empty_parts(tmp_path):
    save(tmp_path, [5, 8], 4)
    assert ids_of(jpd.paddle.load_table(tmp_path, TX, dim=2)) == [5, 8]


# Unseen days, delta score, show, click, weight, g2sum and slot; then g2sum and vector.
DOUBLE = b"5 0 0 9 1 0.5 2.5 101\n7 1 3 20 4 0.25 1.5 101 0.5 0.1 0.2\n"


def test_the_layout_is_never_guessed(tmp_path):
    with pytest.raises(ValueError, match=r'CtrDoubleAccessor.*Pass accessor="ctr"'):
        from_bytes(tmp_path, DOUBLE)
    with pytest.raises(ValueError, match=r"line 2: .*Only tables of CtrCommonAccessor"):
        from_bytes(tmp_path, DOUBLE.replace(b"0.25", b"-0.25"), accessor="ctr")
    stated = from_bytes(tmp_path, DOUBLE, accessor="ctr")
    assert stated[0].weight.tolist() == [2.5, 1.5, 0]
    shown = from_bytes(tmp_path, DOUBLE.replace(b"1.5 101", b"1.5 10.1"))
    assert_identical(shown[0], stated[0])


def test_the_gpu_servers_table_loads_as_its_like(tmp_path):
    # Unseen days, delta score, show, click, weight, g2sum, slot, mf_dim; g2sum, vector.
    dymf = b"5 3 7 9 1 0.5 2 101 0\n8 0 1 20 4 0.25 1.5 102 2 3.25 0.1 0.2\n"
    common = b"5 101 3 7 9 1 0.5 2\n8 102 0 1 20 4 0.25 1.5 0.1 0.2 3.25\n"
    expected = from_bytes(tmp_path, common, accessor="ctr")
    tx = jpd.paddle.heter_ps(KEY)
    assert_identical(from_bytes(tmp_path, dymf, tx, accessor="dymf"), expected)
    with pytest.raises(ValueError, match=r'line 1: .*accessor="dymf"'):
        from_bytes(tmp_path, dymf)
    with pytest.raises(ValueError, match=r"line 2: expected an mf_dim of 2.*3.0"):
        from_bytes(tmp_path, dymf.replace(b"102 2", b"102 3"), accessor="dymf")


def test_a_table_without_rows_warns(tmp_path):
    with pytest.warns(UserWarning, match="empty, so no id was loaded"):
        assert from_bytes(tmp_path, b"")[2].size == 0


def test_adams_steps_come_from_its_powers(tmp_path):
    steps = [0, 1, 700, 9000, 10**6]
    powers = np.cumprod(np.full((10**6 + 1, 2), [0.8, 0.995], np.float32), axis=0)
    data = "".join(
        f"{t} 1 0 0 9 1 0.5 0.1 0.2 {powers[t, 0]:g} {powers[t, 1]:g}\n" for t in steps
    ).encode()
    adam = jpd.sparse(optax.chain(optax.clip(1), jpd.sparse_adam(b1=0.8, b2=0.995)))
    tx = optax.chain(jpd.ctr_optimizer(KEY, weight=adam))
    with pytest.raises(ValueError, match=r"line 1: .* the table's b1 and b2"):
        from_bytes(tmp_path, data, tx)
    _, state, _ = from_bytes(tmp_path, data, tx, b1=(0.8, 0.9), b2=0.995)
    found = optax.tree.get(state, "row_count").tolist()
    assert found[:4] == steps[:4]
    assert 0.995 ** found[4] < 1e-30


@pytest.mark.optimized
def test_it_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(_lines, "NUMBERS_AT_ONCE", 5000)
    keys = np.arange(50_001, dtype=np.uint64) * (2**48 + 3)
    lines = [f"{k} 1 0 0 9 1 {i} 2 1 1 3\n".encode() for i, k in enumerate(keys)]
    for shard in range(3):
        (tmp_path / f"part-000-{shard:05}").write_bytes(b"".join(lines[shard::3]))
    jpd.paddle.load_table(tmp_path, TX, dim=2)  # compiles
    tracemalloc.start()
    table, _, vocab = jpd.paddle.load_table(tmp_path, TX, dim=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(map(len, lines)) / 2
    order = np.argsort(keys % 3, kind="stable")
    assert_identical(table.weight[:-1], order.astype(np.float32))
    assert_identical(jpd.unpack_ids(vocab.ids)[:-1], keys[order])


def test_parts_are_never_passed_over(tmp_path):
    folder = REFERENCE / "table_ctr_adagrad/event22_save0/000"
    (tmp_path / "linked").symlink_to(folder)
    tx = jpd.ctr_optimizer(KEY)
    lines = sum(len(file.read_bytes().splitlines()) for file in folder.iterdir())
    assert jpd.paddle.load_table(tmp_path, tx, dim=8, num_rows=ROWS)[2].size == lines
    (tmp_path / "linked").unlink()
    with pytest.raises(ValueError, match=r"line 1: expected more gzip.*no bytes"):
        from_bytes(tmp_path, b"", name="part-000-00000.gz")


def test_a_chain_starts_from_the_loaded_weights_and_a_partition_is_refused():
    folder, ctr = REFERENCE / "table_ctr_adagrad/event22_save0", jpd.ctr_optimizer(KEY)
    tx = optax.chain(ctr, jpd.average_weights(0.9))
    table, state, _ = jpd.paddle.load_table(folder, tx, dim=8, num_rows=ROWS)
    assert_identical(jpd.averaged(table, state), table)
    alone = jpd.paddle.load_table(folder, ctr, dim=8, num_rows=ROWS)
    assert_identical(state[0], alone[1])
    with pytest.raises(ValueError, match="must take a FeatureTable alone"):
        jpd.paddle.load_table(folder, optax.partition({0: ctr}, {"table": 0}), dim=8)
