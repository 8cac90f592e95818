"""`min_count` on streams that are far longer than the sketch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_pd as jpd

ROWS = 1024


@jax.jit
def stream(vocab, batches):
    """Which ids got a row. All are evicted after each batch, so there is room."""

    def step(vocab, packed):
        rows, vocab = vocab.assign(packed)
        return vocab.remove(jnp.ones(len(vocab.ids), bool)), rows >= 0

    return lax.scan(step, vocab, batches)


def strangers(size, total=64 * ROWS):
    return np.random.default_rng(0).integers(100, 2**62, (total // size, size))


@pytest.mark.parametrize("min_count", [2, 3])
@pytest.mark.parametrize("size", [16, 8 * ROWS])
def test_few_ids_are_admitted_at_first_sight(size, min_count):
    vocab = jpd.Vocabulary.empty(ROWS, min_count=min_count)
    vocab, is_admitted = stream(vocab, jpd.pack_ids(strangers(size)))
    assert is_admitted.reshape(32, -1).mean(1).max() < 0.02
    assert not vocab.refused


@pytest.mark.parametrize("min_count", [2, 3, 20])
def test_an_id_that_recurs_steadily_is_admitted(min_count):
    keys = strangers(16)
    keys[:: ROWS // 32] = np.arange(16)  # twice in every ROWS occurrences
    vocab = jpd.Vocabulary.empty(ROWS, min_count=min_count)
    is_admitted = stream(vocab, jpd.pack_ids(keys))[1][:: ROWS // 32]
    assert is_admitted.any(0).all()


@pytest.mark.parametrize("min_count", [2, 3])
def test_a_full_sketch_recovers(min_count):
    vocab = jpd.Vocabulary.empty(ROWS, min_count=min_count)
    vocab = vocab._replace(sketch=jnp.full_like(vocab.sketch, min_count))
    is_admitted = stream(vocab, jpd.pack_ids(strangers(16)))[1]
    assert is_admitted.reshape(64, -1)[1:].mean(1).max() < 0.02


@pytest.mark.parametrize("min_count", [2, 3])
def test_an_evicted_id_has_to_earn_its_row_again(min_count):
    vocab = jpd.Vocabulary.empty(ROWS, min_count=min_count)
    is_admitted = stream(vocab, jpd.pack_ids([list(range(16))] * 12))[1]
    assert is_admitted.tolist() == [[n % min_count == 0] * 16 for n in range(1, 13)]


def test_all_occurrences_in_the_call_that_admits_an_id_get_its_row():
    keys = jpd.pack_ids([7, *range(100, 400), 7])
    rows, _ = jpd.Vocabulary.empty(ROWS, min_count=2).assign(keys)
    assert rows.tolist() == [0, *[-1] * 300, 0]
