"""The last row belongs to no id, unless a stored vocabulary has one there."""

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical
from tests.test_frozen import FOLDER, assert_other_formats_hold

TX = jpd.sparse_adam(0.1)


@jax.jit
def train(params, state, rows):
    """Adam's steps on a constant gradient are all of the learning rate."""
    model = nn.Embed(*params["embedding"].shape)
    grads = jpd.grad(lambda p: model.apply({"params": p}, rows).sum())(params)
    return apply(TX, grads, state, params)


def grow(params, state, vocab, count):
    table = jnp.concatenate([params["embedding"], jnp.full((count, 1), 5.0)])
    return jpd.grow_state(TX, {"embedding": table}, state, vocabulary=vocab)


def test_an_unchanged_embed_trains_an_unknown_row_that_no_id_inherits():
    params, vocab = {"embedding": jnp.zeros((3, 1))}, jpd.Vocabulary.empty(3)
    rows, vocab = vocab.assign(jpd.pack_ids(["a", "b", "c", None]))
    assert (rows.tolist(), vocab.size, vocab.refused) == ([0, 1, -1, -1], 2, 1)
    params, state = train(params, TX.init(params), rows[2:3])
    assert_close(params["embedding"][:, 0], np.array([0, 0, -0.1]))
    assert not jpd.lookup(params["embedding"], rows[2:]).any()

    params, state, vocab = grow(params, state, vocab, 2)
    rows, vocab = vocab.assign(jpd.pack_ids(["c", None]))
    assert rows.tolist() == [2, -1]
    params, state = train(params, state, rows)
    assert_close(params["embedding"][:, 0], np.array([0, 0, 4.9, 5, -0.2]))
    assert state.row_count["embedding"].tolist() == [0, 0, 1, 0, 2]


def test_only_the_tables_of_the_vocabulary_trade_rows():
    column, vocab = jnp.arange(4.0), jpd.Vocabulary.empty(2)
    params = {"table": column, "tower": column, "bias": jnp.zeros(())}
    state = TX.init(params | {"table": column[:2]})
    new, _, grown = jpd.grow_state(TX, params, state, vocabulary={"table": vocab})
    assert (new["table"].tolist(), len(grown["table"].ids)) == ([0, 3, 2, 1], 4)
    assert new["tower"] is column
    with pytest.raises(ValueError, match=r"tables of one length.*\{'table': vocab"):
        jpd.grow_state(TX, params, state, vocabulary=vocab)
    with pytest.raises(ValueError, match=r"at vocabulary\['other'\]"):
        jpd.grow_state(TX, params, state, vocabulary={"other": vocab})


def test_shrink_leaves_the_unknown_row():
    tx, table = jpd.ctr_optimizer(jax.random.key(0)), jpd.FeatureTable.zeros(3, 2)
    run = table._replace(weight=jnp.ones(3)), tx.init(table), jpd.Vocabulary.empty(3)
    for _ in range(3):
        run = jpd.shrink(tx, *run[:2], max_unseen=1, vocabulary=run[2])
    assert run[0].weight.tolist() == [0, 0, 1]


def blank():
    return jpd.Vocabulary.empty(64, min_count=2)


def stored():
    """Its rows hold the ids 100 to 163, and every counter of its sketch is full."""
    data = (FOLDER / "full_vocabulary.msgpack").read_bytes()
    return flax.serialization.from_bytes(blank(), data)


def test_a_stored_id_keeps_the_last_row_through_training_and_growth(tmp_path):
    assert_other_formats_hold("full_vocabulary", stored(), blank(), tmp_path)
    rows, vocab = stored().assign(jpd.pack_ids(range(100, 164)))
    assert rows.tolist() == list(range(64))
    params = {"embedding": jnp.zeros((64, 1))}
    params, _, vocab = grow(*train(params, TX.init(params), rows[63:]), vocab, 2)
    assert_close(params["embedding"][62:, 0], np.array([0, -0.1, 5, 5]))
    rows, _ = vocab.assign(jpd.pack_ids([163, 1, 1, 2, 2]))
    assert rows.tolist() == [63, 64, 64, -1, -1]


def test_a_stored_last_row_is_not_given_out_again():
    rows, vocab = stored().remove([5, 63]).assign(jpd.pack_ids([1, 1, 2, 2]))
    assert (rows.tolist(), vocab.size) == ([5, 5, -1, -1], 63)


def test_an_id_that_a_stored_sketch_counts_has_to_earn_its_row_again():
    rows, vocab = stored().remove([5]).assign(jpd.pack_ids([105]))
    assert_identical(rows, np.int32([-1]))
    assert vocab.assign(jpd.pack_ids([105, 105]))[0].tolist() == [5, 5]
