"""Imported rows and counts, and eviction with a vocabulary."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply, assert_identical

TX = jpd.ctr_optimizer(jax.random.key(0))
PRETRAINED = jpd.FeatureTable(jnp.ones(4), jnp.ones((4, 2)))


@jax.jit
def show(table, state, rows, clicks):
    grads = jpd.grad(lambda t: jpd.lookup(t.weight, rows).sum())(table)
    seen = jpd.Impressions(rows, clicks, jnp.maximum(clicks, 1))
    return apply(TX, grads, state, table, impressions=seen)


def test_pretrained_rows_have_max_unseen_calls_in_which_to_be_seen():
    table = PRETRAINED._replace(embedding=PRETRAINED.embedding.at[3].set(0))
    table, state = show(
        table, TX.init(table), np.array([1, -1, -1]), np.array([0, 0, 0])
    )
    for call in range(3):
        table, state = jpd.shrink(TX, table, state, max_unseen=3)
        assert table.weight.all()
        assert table.embedding[:3].all()
        table, state = show(table, state, np.array([1, 2, -1]), np.array([0, call, 0]))
    table, state = jpd.shrink(TX, table, state, max_unseen=3)
    assert (table.weight != 0).tolist() == [False, False, True, False]
    assert jpd.feature_stats(state).has_embedding.tolist() == [
        False,
        False,
        True,
        False,
    ]


def test_imported_counts_are_judged_at_once():
    state = jpd.with_feature_stats(TX.init(PRETRAINED), show=[50, 1, 0, 1])
    state = jpd.with_feature_stats(state, click=jnp.array([5, 0, 0, 1]))
    stats = jpd.feature_stats(state)
    assert (stats.show.tolist(), stats.click.tolist()) == ([50, 1, 0, 1], [5, 0, 0, 1])
    assert jpd.shrink(TX, PRETRAINED, state)[0].weight.tolist() == [1, 0, 1, 1]


@functools.cache
def two_tables():
    params = {"a": jpd.FeatureTable.zeros(3, 2), "b": jpd.FeatureTable.zeros(3, 2)}
    params["bias"] = jnp.zeros(())
    labels = {"a": "tables", "b": "tables", "bias": "bias"}
    tx = optax.partition({"tables": TX, "bias": optax.sgd(0.1)}, labels)
    shows = {"a": [50, 0, 0], "b": jnp.array([0, 50, 0]), "bias": None}
    return tx, params, jpd.with_feature_stats(tx.init(params), show=shows)


def test_counts_of_a_tree_of_tables():
    state = two_tables()[2]
    stats = jpd.feature_stats(state)
    assert [stats[name].show.argmax() for name in "ab"] == [0, 1]
    assert_identical(jpd.with_feature_stats(state, show={"b": stats["b"].show}), state)
    with pytest.raises(ValueError, match=r"only for params\['a'\], params\['b'\]"):
        jpd.with_feature_stats(state, show=jnp.ones(3))
    with pytest.raises(
        ValueError, match=r"click\['a'\] must have a number for each row"
    ):
        jpd.with_feature_stats(state, click={"a": jnp.ones(4)})
    with pytest.raises(ValueError, match=r"show\['a'\] must be a finite number >= 0"):
        jpd.with_feature_stats(state, show={"a": [1, -1, 1]})


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_an_evicted_feature_frees_its_row(wrap):
    rows, vocab = jpd.Vocabulary.empty(4).assign(jpd.pack_ids(["a", "b", "c"]))
    table = jpd.FeatureTable.zeros(4, 2)
    table, state = show(table, TX.init(table), rows, np.array([1, 0, 1]))
    shrink = wrap(lambda *xs: jpd.shrink(TX, *xs[:2], vocabulary=xs[2]))
    table, state, vocab = shrink(table, state, vocab)
    assert vocab.assign(jpd.pack_ids(["d", "c", "b"]))[0].tolist() == [1, 2, -1]
    assert table.weight[1] == 0 == state.weight.g2sum[1]


def test_tables_have_a_vocabulary_each_or_share_one():
    _, vocab = jpd.Vocabulary.empty(3).assign(jpd.pack_ids([7, 8]))
    vocab = vocab._replace(
        calls=0 * vocab.calls, last_seen=0 * vocab.last_seen
    )  # loaded
    assert jpd.shrink(*two_tables(), vocabulary=vocab)[2].idle.tolist() == [0, 0, -1]
    each = jpd.shrink(*two_tables(), vocabulary={"a": vocab, "b": vocab})[2]
    assert [each[name].idle.tolist() for name in "ab"] == [[0, -1, -1], [-1, 0, -1]]
    with pytest.raises(ValueError, match=r"has 4 rows, and its tables \[3\]"):
        jpd.shrink(*two_tables(), vocabulary=vocab.grow(4))
    with pytest.raises(ValueError, match=r"at vocabulary\['bias'\]"):
        jpd.shrink(*two_tables(), vocabulary={"bias": vocab})
