import collections
import functools
import pickle

import flax.serialization
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from jax import P, lax
from jax.sharding import AxisType

import jaxopt_pd as jpd
from tests.helpers import assert_identical, temp_bytes
from tests.ids import formats

PADDING = 2**64 - 1
# They all start at the last bucket of the small vocabularies, and go round the end.
COLLIDING = [x for x in range(60_000) if formats.hash_of(x, 0) % 1140 == 1139]
POOL = [0, 1, 2**32 - 1, 2**32, 2**64 - 2**32, 2**63, PADDING, *COLLIDING]
BATCHES = st.lists(st.sampled_from(POOL), min_size=12, max_size=12)


class Model:
    """What a vocabulary does, with a dict."""

    def __init__(self, num_rows):
        self.num_rows, self.rows, self.idle, self.refused = num_rows, {}, {}, 0

    def find(self, keys):
        return [self.rows.get(key, -1) for key in keys]

    def assign(self, keys):
        free = iter(sorted(set(range(self.num_rows - 1)) - set(self.rows.values())))
        self.idle = {key: n + 1 for key, n in self.idle.items()}
        for key in (key for key in keys if key != PADDING):
            if key not in self.rows and (row := next(free, None)) is not None:
                self.rows[key] = row
            self.idle[key] = 0
            self.refused += key not in self.rows
        return self.find(keys)

    def remove(self, rows):
        self.rows = {key: row for key, row in self.rows.items() if row not in rows}

    def check(self, vocab):
        keys = {row: key for key, row in self.rows.items()}
        keys = [keys.get(row, PADDING) for row in range(self.num_rows)]
        assert jpd.unpack_ids(vocab.ids).tolist() == keys
        assert vocab.idle.tolist() == [self.idle.get(key, -1) for key in keys]
        assert (vocab.size, vocab.refused) == (len(self.rows), self.refused)


class AgainstADict(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.vocab, self.model = jpd.Vocabulary.empty(8), Model(8)

    @stateful.rule(keys=BATCHES)
    def assign(self, keys):
        rows, self.vocab = self.vocab.assign(jpd.pack_ids(keys))
        assert rows.tolist() == self.model.assign(keys)

    @stateful.rule(rows=st.lists(st.integers(-1, 41), min_size=6, max_size=6))
    def remove_indices(self, rows):
        self.vocab = self.vocab.remove(rows)
        self.model.remove(rows)

    @stateful.rule(calls=st.integers(0, 3))
    def remove_idle(self, calls):
        is_stale = self.vocab.idle >= calls
        self.vocab = self.vocab.remove(is_stale)
        self.model.remove(np.flatnonzero(is_stale))

    @stateful.rule()
    def grow(self):
        self.model.num_rows = {8: 21}.get(self.model.num_rows, 40)
        self.vocab = self.vocab.grow(self.model.num_rows)

    @stateful.rule(by_pickle=st.booleans())
    def save_and_restore(self, by_pickle):
        if by_pickle:
            self.vocab = pickle.loads(pickle.dumps(self.vocab))
        else:
            target = jpd.Vocabulary.empty(self.model.num_rows)
            data = flax.serialization.to_bytes(self.vocab)
            self.vocab = flax.serialization.from_bytes(target, data)

    @stateful.invariant()
    def they_agree(self):
        self.model.check(self.vocab)
        expected, buckets = self.model.find(POOL), self.vocab.buckets.tolist()
        assert self.vocab.find(jpd.pack_ids(POOL)).tolist() == expected
        assert [formats.row_in(buckets, key) for key in POOL] == expected
        assert self.model.rows or not np.any(buckets)


TestAgainstADict = AgainstADict.TestCase
TestAgainstADict.settings = hypothesis.settings(stateful_step_count=30)

N = 3000
PATTERNS = {
    "multiples of 2**32": [i << 32 for i in range(N + 9)],
    "multiples of 4096": [i << 12 for i in range(N + 9)],
    "consecutive": list(range(N + 9)),
    "equal words": [i << 32 | i for i in range(N + 9)],
    "all equal": [7] * (N + 9),
    "zipf": np.random.default_rng(0).zipf(1.1, N + 9).tolist(),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_no_id_is_turned_away_while_a_row_is_free(name):
    vocab, model, keys = jpd.Vocabulary.empty(N), Model(N), PATTERNS[name]
    for _ in range(2):
        rows, vocab = vocab.assign(jpd.pack_ids(keys))
        assert rows.tolist() == model.assign(keys)
        model.check(vocab)
        assert (vocab.buckets[:, 15] > 0).mean() < 0.1  # The hash spreads them.
        vocab, keys = vocab.remove(np.arange(0, N, 3)), keys[::-1]
        model.remove(range(0, N, 3))
        assert vocab.find(jpd.pack_ids(keys)).tolist() == model.find(keys)


@pytest.mark.parametrize("min_count", [3, 300])
def test_an_id_is_admitted_when_it_has_occurred_so_often(min_count):
    vocab, seen = jpd.Vocabulary.empty(2000, min_count=min_count), collections.Counter()
    for i, keys in enumerate(np.random.default_rng(0).zipf(1.3, (6, 700)).tolist()):
        vocab = vocab.grow(5000) if i == 3 else vocab
        rows, vocab = vocab.assign(jpd.pack_ids(keys))
        seen.update(keys)
        assert (rows >= 0).tolist() == [seen[key] >= min_count for key in keys]
    assert vocab.size
    assert not vocab.refused
    blank = jpd.Vocabulary.empty(5000, min_count=min_count)
    assert jax.tree.map(jnp.shape, vocab) == jax.tree.map(jnp.shape, blank)


def test_the_sketch_has_its_stored_format():
    keys = [2**63 + 5, 7, 7, 2**40, 7, 2**40]
    sketch = jpd.Vocabulary.empty(64, min_count=5).assign(jpd.pack_ids(keys))[1].sketch
    counts = [formats.count_in(sketch.tolist(), key) for key in (*keys, 8)]
    assert counts == [1, 3, 3, 2, 3, 2, 0]


CPUS = jax.devices("cpu")
BATCH = jpd.pack_ids(np.random.default_rng(0).zipf(1.2, (3, 200, 2)))


@functools.partial(jax.jit, static_argnums=0)
def in_one_piece(min_count):
    def step(vocab, packed):
        return vocab.assign(packed)[::-1]

    return lax.scan(step, jpd.Vocabulary.empty(150, min_count=min_count), BATCH)


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("d",), (axis_type,), devices=CPUS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "min_count"),
    [("pmap", 1), ("shard_map", 2), ("unnamed", 1), ("auto", 1), ("explicit", 2)],
)
def test_any_number_of_devices_gives_the_same_rows(way, min_count):
    def run(vocab, batches):
        axis_name = "d" if "map" in way else None
        step = lambda vocab, packed: vocab.assign(packed, axis_name=axis_name)[::-1]
        vocab, rows = lax.scan(step, vocab, batches)
        return vocab, rows, vocab.find(batches)

    vocab = jpd.Vocabulary.empty(150, min_count=min_count)
    if way == "pmap":
        pieces = BATCH.reshape(3, 4, -1, 2, 2)
        mapped = jax.pmap(run, "d", in_axes=(None, 1), backend="cpu")
        vocab, *rows = jax.tree.map(np.asarray, mapped(vocab, pieces))
        assert all((x == x[:1]).all() for x in vocab)
        vocab = jax.tree.map(lambda x: x[0], vocab)
        rows = [np.concatenate(x, axis=1) for x in rows]
    else:
        split = P(None, "d")
        if way in ("shard_map", "unnamed"):
            specs = {"in_specs": (P(), split), "out_specs": (P(), split, split)}
            run = jax.shard_map(run, **specs)
        with jax.set_mesh(
            mesh_of(AxisType.Auto if way == "auto" else AxisType.Explicit)
        ):
            vocab, *rows = jax.jit(run)(*jax.device_put((vocab, BATCH), (P(), split)))
    expected, expected_rows = in_one_piece(min_count)
    assert_identical((vocab, rows), (expected, expected_rows, expected.find(BATCH)))


def test_each_device_may_keep_a_vocabulary_of_its_own():
    def on_device(packed):
        return jpd.Vocabulary.empty(99).assign(packed, local_axes="d")[0]

    specs = {"in_specs": P("d"), "out_specs": P("d")}
    mapped = jax.jit(jax.shard_map(on_device, mesh=mesh_of(AxisType.Auto), **specs))
    pieces = BATCH[0].reshape(4, -1, 2)
    assert_identical(mapped(BATCH[0]).reshape(4, -1), jax.vmap(on_device)(pieces))


def on_two_axes(split, check_vma, **names):
    """The rows of a batch, and the ids that each of four devices then holds."""

    def on_device(vocab, packed):
        rows, vocab = vocab.assign(packed, **names)
        return rows, vocab.ids[None]

    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2, devices=CPUS)
    specs = {"in_specs": (P(), P(split)), "out_specs": (P(split), P(("a", "b")))}
    mapped = jax.shard_map(on_device, mesh=mesh, check_vma=check_vma, **specs)
    return jax.jit(mapped)(jpd.Vocabulary.empty(150, min_count=2), BATCH[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "check_vma", "names"),
    [
        (("a", "b"), True, {"axis_name": "b"}),
        ("b", True, {}),
        ("b", True, {"axis_name": ("a", "b")}),
        (("a", "b"), False, {"axis_name": ("a", "b")}),
        ("a", False, {"axis_name": "a", "local_axes": "b"}),
    ],
)
def test_a_mesh_of_two_axes_gives_the_rows_of_one_device(split, check_vma, names):
    rows, vocab = jpd.Vocabulary.empty(150, min_count=2).assign(BATCH[0])
    expected = rows, np.stack([vocab.ids] * 4)
    assert_identical(on_two_axes(split, check_vma, **names), expected)


def test_devices_that_might_disagree_are_refused():
    vocab, pieces = jpd.Vocabulary.empty(9), BATCH[0].reshape(4, -1, 2)
    with pytest.raises(ValueError, match="axis_name must name every axis"):
        jax.pmap(vocab.assign, backend="cpu")(pieces)
    with pytest.raises(ValueError, match="got 'a', and the devices along 'b'"):
        on_two_axes(("a", "b"), False, axis_name="a")
    with pytest.raises(ValueError, match="axis_name and local_axes must differ"):
        on_two_axes("a", False, axis_name="a", local_axes=("a", "b"))

    def with_a_replica(replicas, packed):
        return jax.tree.map(lambda x: x[0], replicas).assign(packed)[0]

    specs = {"in_specs": P("d"), "out_specs": P("d")}
    mapped = jax.shard_map(with_a_replica, mesh=mesh_of(AxisType.Auto), **specs)
    with pytest.raises(ValueError, match="got None, and the devices along 'd'"):
        jax.jit(mapped)(jax.tree.map(lambda x: np.stack([x] * 4), vocab), pieces)


@pytest.mark.optimized
@pytest.mark.parametrize("min_count", [1, 3])
def test_the_memory_of_a_step_is_that_of_the_batch(min_count):
    vocab = jax.eval_shape(lambda: jpd.Vocabulary.empty(10**6, min_count=min_count))
    held = sum(x.size * x.dtype.itemsize for x in vocab._replace(sketch=vocab.size))
    assert held <= 48 * 10**6

    def step(vocab, table, packed):
        first, vocab = vocab.assign(packed)
        second, vocab = vocab.assign(packed + 1)
        return vocab, table.at[first].add(second + vocab.find(packed + 2))

    table = jax.ShapeDtypeStruct((10**6,), jnp.int32)
    assert temp_bytes(lambda v, p: v.assign(p), vocab, BATCH, donate=0) < 500_000
    assert temp_bytes(step, vocab, table, BATCH) < 500_000


def test_it_lowers_for_gpu_and_tpu_in_32_bits():
    def step(*leaves):
        rows, vocab = jpd.Vocabulary(*leaves).assign(BATCH)
        return rows, *vocab.remove(rows).grow(300)

    vocab = jpd.Vocabulary.empty(150, min_count=2)
    text = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(
        *vocab
    ).mlir_module()
    assert "custom_call" not in text
    assert "ui64" not in text


def test_64_bit_mode_changes_nothing():
    with jax.enable_x64():
        vocab, rows = in_one_piece(2)
        found = rows, vocab.remove([3]).grow(200), vocab.idle, vocab.find(BATCH)
    vocab, rows = in_one_piece(2)
    expected = rows, vocab.remove([3]).grow(200), vocab.idle, vocab.find(BATCH)
    assert_identical(found, expected)


def test_counters_survive_a_long_run():
    vocab = jpd.Vocabulary.empty(2)
    vocab = vocab._replace(calls=jnp.uint32(2**32 - 2), refused=jnp.int32(2**31 - 2))
    _, vocab = vocab.assign(jpd.pack_ids([1, 2, 3, 4]))
    for _ in range(3):
        _, vocab = vocab.assign(jpd.pack_ids([]))
    assert (vocab.idle.tolist(), vocab.refused) == ([3, -1], 2**31 - 1)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
@pytest.mark.parametrize("raw", [np.int64([[2**40, 5]]), np.uint32([1, 2, 3]), [1, 2]])
def test_raw_ids_are_refused(wrap, raw):
    vocab = jpd.Vocabulary.empty(4)
    for method in (vocab.assign, vocab.find):
        with pytest.raises(TypeError, match="pack_ids"):
            wrap(lambda x, method=method: method(x))(np.asarray(raw))


def test_other_bad_arguments():
    vocab = jpd.Vocabulary.empty(4)
    with pytest.raises(ValueError, match="at least the present 4, got 3"):
        vocab.grow(3)
    with pytest.raises(ValueError, match=r"each of 4 rows, got .* \(2,\)"):
        vocab.remove([True, False])
    with pytest.raises(ValueError, match="min_count must be from 1"):
        jpd.Vocabulary.empty(4, min_count=0)
    with pytest.raises(ValueError, match="one replica"):
        jax.tree.map(lambda x: x[None], vocab).find(BATCH)
