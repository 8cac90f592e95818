import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxopt_pd as jpd
from tests.ids.test_vocabulary import COLLIDING

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "removed", [[], [0], [0, 1, 2, 17, 18, 30, 39], range(1, 40), range(40)], ids=str
)
def test_held_rows_are_drawn_evenly(removed):
    _, vocab = jpd.Vocabulary.empty(64).assign(jpd.pack_ids(range(100, 140)))
    _, vocab = vocab.remove(list(removed)).assign(jpd.pack_ids([7]))
    held = np.append(np.setdiff1d(range(40), removed), min([*removed, 40]))
    assert np.flatnonzero(vocab.is_held).tolist() == sorted(held)
    rows = jax.jit(lambda vocab: vocab.sample(KEY, (100, 40)))(vocab)
    drawn, counts = np.unique(rows, return_counts=True)
    assert rows.shape == (100, 40)
    assert drawn.tolist() == sorted(held)
    assert len(held) == 1 or stats.chisquare(counts).pvalue > 0.001


def test_an_empty_vocabulary_gives_no_row():
    assert jpd.Vocabulary.empty(8).sample(KEY, 3).tolist() == [-1] * 3


def test_each_device_draws_its_own_rows():
    _, vocab = jpd.Vocabulary.empty(64).assign(jpd.pack_ids(range(40)))
    mesh, keys = jax.make_mesh((4,), ("d",)), jax.random.split(KEY, 4)
    draw = lambda keys: vocab.sample(keys[0], (1, 5))
    with jax.set_mesh(mesh):
        split = jax.device_put(keys, jax.P("d"))
        rows = jax.jit(jax.shard_map(draw, out_specs=jax.P("d")))(split)
    np.testing.assert_array_equal(rows, [vocab.sample(key, 5) for key in keys])


def test_find_is_exported_for_any_batch():
    _, vocab = jpd.Vocabulary.empty(40).assign(jpd.pack_ids(COLLIDING[:30]))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, l, 2"), jnp.uint32)
    find = jax.export.export(jax.jit(jpd.Vocabulary.find))(vocab, batch)
    find = jax.export.deserialize(find.serialize())
    for ids, rows in [
        ([COLLIDING[25:32]], [[25, 26, 27, 28, 29, -1, -1]]),
        ([[COLLIDING[0]], [None]], [[0], [-1]]),
    ]:
        assert find.call(vocab, jpd.pack_ids(ids)).tolist() == rows
