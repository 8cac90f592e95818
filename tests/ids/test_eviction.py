"""`shrink` with a vocabulary, wherever it falls among the calls and the steps."""

import collections

import jax
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply

ROWS = 64
COUNTING = jpd.ctr_optimizer(jax.random.key(0), weight=jpd.sparse_sgd(1.0))
RULE = jpd.sparse(optax.sgd(1.0))
NOT_COUNTING = jpd.ctr_optimizer(jax.random.key(0), weight=RULE, embedding=RULE)


@jax.jit(static_argnums=0)
def step(tx, table, state, rows):
    """Adds 1 to a weight for each show. Eight shows score too little to stay."""
    grads = jpd.grad(lambda t: -jpd.lookup(t.weight, rows).sum())(table)
    return apply(tx, grads, state, table, impressions=jpd.Impressions(rows, 0))


class Run:
    def __init__(self, tx=COUNTING):
        self.tx, self.table = tx, jpd.FeatureTable.zeros(ROWS, 2)
        self.state, self.vocab = tx.init(self.table), jpd.Vocabulary.empty(ROWS)

    def assign(self, key):
        """A new id must find its row empty."""
        is_new = self.row(key) < 0
        rows, self.vocab = self.vocab.assign(jpd.pack_ids([key]))
        assert rows[0] >= 0
        assert not (is_new and self.table.weight[rows[0]])
        return rows

    def step(self, rows):
        self.table, self.state = step(self.tx, self.table, self.state, rows)

    def shrink(self, **settings):
        self.table, self.state, self.vocab = jpd.shrink(
            self.tx, self.table, self.state, vocabulary=self.vocab, **settings
        )

    def row(self, key):
        return int(self.vocab.find(jpd.pack_ids(key)))


@pytest.mark.parametrize("tx", [COUNTING, NOT_COUNTING], ids=["counting", "not"])
@pytest.mark.parametrize("steps_before", [0, 1], ids=["new id", "low score"])
def test_a_step_after_shrink_trains_the_id_that_it_was_for(tx, steps_before):
    run = Run(tx)
    for _ in range(steps_before):
        run.step(run.assign("a"))
    rows = run.assign("a")
    run.shrink()
    run.shrink()
    run.step(rows)
    assert (run.assign("b").tolist(), run.row("a")) == ([1], 0)
    assert run.table.weight[:2].tolist() == [1, 0]


@pytest.mark.parametrize(("ahead", "every"), [(1, 1), (3, 1), (3, 5), (25, 30)])
def test_batches_may_be_assigned_ahead(ahead, every):
    run, queue = Run(), collections.deque()
    for number, key in enumerate(
        np.random.default_rng(0).integers(0, 40, 120).tolist()
    ):
        queue.append((key, run.assign(key)))
        if number % every == every - 1:
            run.shrink()
            assert run.vocab.size == len({key for key, _ in queue})
        if len(queue) == ahead:
            key, rows = queue.popleft()
            assert run.row(key) == rows[0]
            run.step(rows)


def test_the_plain_loop_frees_rows_at_once_and_after_growing():
    run = Run()
    run.step(run.assign("a"))
    run.shrink(delete_threshold=0.0)
    run.table = jpd.FeatureTable(*(np.concatenate([x, 0 * x]) for x in run.table))
    run.table, run.state, run.vocab = jpd.grow_state(
        run.tx, run.table, run.state, vocabulary=run.vocab
    )
    run.step(run.assign("b"))
    assert run.vocab.size == 2
    run.shrink()
    assert run.vocab.size == 0


def test_one_call_may_serve_many_steps():
    run = Run()
    rows = run.assign("a")
    for _ in range(5):
        run.step(rows)
    run.assign("b")
    run.shrink()
    assert (run.row("a"), run.row("b")) == (-1, 1)


@pytest.mark.parametrize("delete_threshold", [0.8, 0.0])
def test_rows_are_freed_though_there_are_more_calls_than_steps(delete_threshold):
    run = Run()
    for day in range(6):
        for key in range(20 * day, 20 * day + 20):
            run.assign(key)
        run.shrink(delete_threshold=delete_threshold)
        assert run.vocab.size == 20


def test_shrink_empties_a_free_row_that_was_trained():
    run = Run()
    rows = run.assign("a")
    run.vocab = run.vocab.remove(rows)
    run.step(rows)
    run.shrink(delete_threshold=0.0)
    assert not run.table.weight.any()
