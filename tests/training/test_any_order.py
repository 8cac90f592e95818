"""All methods of TrainState in any order, against a dict of rows by id."""

import functools
import tempfile

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import stateful
from hypothesis import strategies as st

import jaxopt_pd as jpd
from tests.helpers import assert_close
from tests.training.runs import NORMAL, by_id

POOL = [0, 1, 2, 3, 5, 2**32, 2**32 + 1, 2**40, 2**63, 2**64 - 2]
BATCHES = st.lists(st.sampled_from(POOL), min_size=3, max_size=3)
SIZES = 7, 16
TX = jpd.ctr_optimizer(
    jax.random.key(0),
    weight=jpd.elementwise_adagrad(0.5, initial_g2sum=1.0),
    threshold=np.inf,
)
TX = jpd.partition(
    {"table": TX, "vector": jpd.elementwise_adagrad(0.5, initial_g2sum=1.0)},
    {"table": "table", "vector": "vector"},
)


def create(num_rows):
    params = {
        "table": jpd.FeatureTable.zeros(num_rows, 1),
        "vector": jnp.zeros((num_rows, 2)),
    }
    zeros = jax.nn.initializers.zeros
    keyed = {"table": jpd.Keyed("item", zeros), "vector": jpd.Keyed("item", NORMAL)}
    return jpd.TrainState.create(params, TX, keyed=keyed)


@functools.partial(jax.jit, donate_argnums=0)
def assign(state, packed):
    rows, state = state.assign({"item": packed})
    return rows["item"], state


@functools.partial(jax.jit, donate_argnums=0)
def apply(state, rows, slopes):
    def loss(params):
        tables = (*params["table"], params["vector"])
        return sum(
            (jpd.lookup(x, rows).reshape(3, -1).T @ slopes).sum() for x in tables
        )

    seen = {"table": jpd.Impressions(rows, 0)}
    return state.apply_gradients(jpd.grad(loss)(state.params), impressions=seen)


@functools.cache
def first_vector(key):
    """That of a state which has seen no other id."""
    (row, *_), state = assign(create(SIZES[0]), jpd.pack_ids([key] * 3))
    return np.asarray(state.params["vector"])[row]


class Row:
    def __init__(self, key):
        self.weights = np.append(0.0, first_vector(key))
        self.squares = self.shows = self.seen = 0


class AnyOrder(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.state, self.rows, self.steps = create(SIZES[0]), {}, 0
        self.awaiting, self.changed, self.copy = [], set(), {}

    @stateful.precondition(lambda self: len(self.awaiting) < 3)
    @stateful.rule(keys=BATCHES)
    def assign(self, keys):
        refused = self.state.refused["item"]
        rows, self.state = assign(self.state, jpd.pack_ids(keys))
        assert self.state.refused["item"] == refused + (np.asarray(rows) < 0).sum()
        for key, row in zip(keys, rows.tolist(), strict=True):
            if row < 0:  # Each row has an id, or the gradient of one is still to come.
                in_use = {x for given, _ in self.awaiting for x in given.tolist()}
                assert key not in self.rows
                assert in_use or len(self.rows) == len(self.state.params["vector"]) - 1
                continue
            if key not in self.rows:
                self.rows[key] = Row(key)
                self.changed.add(key)
            self.rows[key].seen = self.steps
        self.awaiting.append((rows, [(key, self.rows.get(key)) for key in keys]))

    @stateful.precondition(lambda self: self.awaiting)
    @stateful.rule()
    def apply_gradients(self):
        rows, given = self.awaiting.pop(0)
        slopes = np.float32([1, -2, 4]) + self.steps
        self.state, self.steps = apply(self.state, rows, slopes), self.steps + 1
        for key, row in set(given):
            if row is not None and self.rows.get(key) is row:
                is_own = np.array([x is row for _, x in given])
                g = slopes[is_own].sum()
                row.weights -= 0.5 * g / np.sqrt(1 + row.squares)
                row.squares, row.shows = row.squares + g**2, row.shows + is_own.sum()
                self.changed.add(key)

    @stateful.rule(keys=BATCHES)
    def step(self, keys):
        if len(self.awaiting) < 3:
            self.assign(keys)
        self.apply_gradients()

    @stateful.rule(max_idle=st.integers(0, 4), keep=st.integers(0, 6))
    def evict(self, max_idle, keep):
        self.state = self.state.evict(max_idle=max_idle, keep=keep)
        order = sorted(self.rows, key=lambda k: (-self.rows[k].seen, k % 2**32, k))
        stay = [k for k in order if self.steps - self.rows[k].seen <= max_idle]
        self.rows = {key: self.rows[key] for key in stay[:keep]}

    @stateful.precondition(lambda self: not self.awaiting)
    @stateful.rule()
    def shrink(self):
        self.state = self.state.shrink(decay=0.5, delete_threshold=0.07, max_unseen=99)
        for row in self.rows.values():
            row.shows /= 2
        self.rows = {key: row for key, row in self.rows.items() if row.shows >= 0.7}

    @stateful.precondition(lambda self: len(self.state.params["vector"]) == SIZES[0])
    @stateful.rule()
    def grow(self):
        self.state = self.state.grow("item", SIZES[1])
        assert self.state.refused == {"item": 0}

    @stateful.rule(full=st.booleans())
    def take_changes(self, full):
        delta, self.state = self.state.take_changes(full=full)
        changed = set(self.rows) & (set(self.rows) if full else self.changed)
        expected = changed | (set(self.copy) - set(self.rows))
        assert delta["item"]["id"].to_pylist() == sorted(expected)
        for entry in delta["item"].to_pylist():
            if entry["removed"]:
                del self.copy[entry["id"]]
            else:
                self.copy[entry["id"]] = [entry["table/weight"], *entry["vector"]]
        assert self.copy.keys() == self.rows.keys()
        for key, weights in self.copy.items():
            assert_close(np.array(weights), self.rows[key].weights)
        self.changed = set()

    @stateful.precondition(lambda self: self.steps == 2)
    @stateful.rule()
    def save_and_restore(self):
        with tempfile.TemporaryDirectory() as folder:
            self.state.save(folder)
            restored = jax.device_get(create(SIZES[0]).restore(folder))
        self.state = jax.tree.map(jnp.array, restored)  # on no device in particular

    def check_resident_rows(self):
        ids, (weight, _, vector, counts, _, squares, _, more) = by_id(self.state)
        for i, row in enumerate(map(self.rows.get, ids.tolist())):
            assert_close(np.append(weight[i], vector[i]), row.weights)
            assert_close(np.append(squares[i], more[i]), np.full(3, row.squares))
            assert_close(counts[i, 0], row.shows)
        return ids.tolist()

    @stateful.invariant()
    def agrees(self):
        assert self.check_resident_rows() == sorted(self.rows)
        found = self.state.find({"item": jpd.pack_ids(POOL)})["item"]
        assert (np.asarray(found) >= 0).tolist() == [key in self.rows for key in POOL]
        vocab = self.state.vocabularies["item"]
        drawn = set(vocab.sample(jax.random.key(0), 200).tolist())
        assert drawn == (set(found.tolist()) - {-1} or {-1})


class ThroughAStore(AnyOrder):
    """Six of the ten ids fit, until it grows."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store = jpd.RowStore(self.folder.name)

    def teardown(self):
        self.store.close()
        self.folder.cleanup()

    @stateful.precondition(lambda self: len(self.awaiting) < 3)
    @stateful.rule(keys=BATCHES)
    def assign(self, keys):
        try:
            self.state = self.store.fetch(self.state, {"item": jpd.pack_ids(keys)})
        except ValueError as error:
            assert self.awaiting and "await a step" in str(error)
        else:
            super().assign(keys)
            assert self.state.refused == {"item": 0}

    @stateful.rule(keys=BATCHES)
    def prefetch(self, keys):
        self.store.prefetch(self.state, {"item": jpd.pack_ids(keys)})

    @stateful.precondition(lambda self: not self.awaiting)
    @stateful.rule(other=BATCHES)
    def save_and_restore(self, other):
        self.store.commit(self.state)
        self.store.fetch(self.state, {"item": jpd.pack_ids(other)}).evict(keep=1)
        self.state = self.store.restore(create(SIZES[0]))

    @stateful.rule()
    def commit_and_read(self):
        self.store.commit(self.state)
        found, rows = self.store.read("item", jpd.pack_ids(POOL))
        assert found.tolist() == [key in self.rows for key in POOL]
        for key, *weights in zip(
            POOL, rows["table/weight"], rows["vector"], strict=True
        ):
            if key in self.rows:
                assert_close(np.append(*weights), self.rows[key].weights)

    @stateful.invariant()
    def agrees(self):
        assert set(self.check_resident_rows()) <= set(self.rows)


TestThroughAStore = ThroughAStore.TestCase
TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = TestThroughAStore.settings = hypothesis.settings(
    max_examples=25, stateful_step_count=40
)
