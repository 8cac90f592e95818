import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close

TABLE = jnp.array([[1.0, 10.0], [3.0, 30.0], [8.0, 80.0]])
IDS = np.array([[0, 1, -1], [3, -1, -3]])


def test_padding_reads_zeros_and_trains_nothing():
    assert jpd.lookup(TABLE, IDS)[..., 0].tolist() == [[1, 3, 0], [0, 0, 0]]
    loss = lambda table: jpd.lookup(table, IDS).sum()
    for grads in (jax.grad(loss)(TABLE), jpd.grad(loss)(TABLE).to_dense()):
        assert grads[:, 0].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("combiner", "weights", "first"),
    [("sum", None, 4), ("mean", None, 2), ("sum", 3.0, 10), ("mean", 3.0, 2.5)],
)
def test_pooling_leaves_out_padding_and_survives_an_empty_bag(combiner, weights, first):
    weights = weights and np.array([[1, weights, np.nan], [1, 1, 1]])
    pool = lambda table: jpd.lookup(table, IDS, combiner=combiner, weights=weights)
    assert_close(pool(TABLE), np.array([[first, 10 * first], [0, 0]]))
    assert np.isfinite(jpd.grad(lambda t: pool(t).sum())(TABLE).values).all()


def test_a_long_bag_does_not_stall_in_bfloat16():
    pooled = jpd.lookup(jnp.ones(2, jnp.bfloat16), np.zeros(1000, int), combiner="sum")
    assert (pooled, pooled.dtype) == (1000, jnp.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [0], "combiner": "max"}, "combiner"),
        ({"ids": 0, "combiner": "sum"}, "last axis"),
        ({"ids": [0], "weights": [1.0, 2.0]}, "weights"),
        ({"ids": [0.0]}, "integers"),
        ({"ids": np.array([2**32])}, "hash_ids"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jpd.lookup(TABLE, **arguments)
