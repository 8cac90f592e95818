import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, dense, in_jit

TABLE = jnp.array([[1.0, 10.0], [3.0, 30.0], [8.0, 80.0]])
IDS = np.array([[0, 1, -1], [3, -1, -3]])


def test_padding_reads_zeros_and_trains_nothing():
    assert jpd.lookup(TABLE, IDS)[..., 0].tolist() == [[1, 3, 0], [0, 0, 0]]
    loss = lambda table: jpd.lookup(table, IDS).sum()
    for grads in in_jit(
        lambda t: (jax.grad(loss)(t), jpd.grad(loss)(t).to_dense()), TABLE
    ):
        assert grads[:, 0].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("combiner", "weights", "first"),
    [("sum", None, 4), ("mean", None, 2), ("sum", 3.0, 10), ("mean", 3.0, 2.5)],
)
def test_pooling_leaves_out_padding_and_survives_an_empty_bag(combiner, weights, first):
    weights = weights and np.array([[1, weights, np.nan], [1, 1, 1]])
    pool = lambda table: jpd.lookup(table, IDS, combiner=combiner, weights=weights)
    grad = jpd.grad(lambda table: pool(table).sum())
    pooled, values = in_jit(lambda table: (pool(table), grad(table).values), TABLE)
    assert_close(pooled, np.array([[first, 10 * first], [0, 0]]))
    assert np.isfinite(values).all()


def test_a_long_bag_does_not_stall_in_bfloat16():
    pooled = jpd.lookup(jnp.ones(2, jnp.bfloat16), np.zeros(1000, int), combiner="sum")
    assert (pooled, pooled.dtype) == (1000, jnp.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [0], "combiner": "min"}, "combiner must be None or one of"),
        ({"ids": [0], "offsets": [0]}, "combiner must be given with offsets"),
        ({"ids": [0], "combiner": "max", "weights": [1]}, "takes no weights"),
        ({"ids": [[0]], "combiner": "sum", "offsets": [0]}, "must be flat"),
        ({"ids": [0, 1], "combiner": "sum", "offsets": [1, 1]}, "start at 0"),
        ({"ids": [0, 1], "combiner": "sum", "offsets": [0, 2, 1]}, "never fall"),
        ({"ids": [0, 1], "combiner": "sum", "offsets": [0, 3]}, "within the 2 ids"),
        ({"ids": 0, "combiner": "sum"}, "last axis"),
        ({"ids": [0], "weights": [1.0, 2.0]}, "weights"),
        ({"ids": [0.0]}, "integers"),
        ({"ids": np.array([2**32])}, "hash_ids"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jpd.lookup(TABLE, **arguments)


BAGS = [[], [4, 1, 1, -1, 2], [], [-1], [3], [0, 5, 9, 2], []]
FLAT, LENGTHS = np.concatenate(BAGS).astype(int), np.array(list(map(len, BAGS)))
OFFSETS, IS_ENTRY = LENGTHS.cumsum() - LENGTHS, np.arange(5) < LENGTHS[:, None]


def bag_by_bag(table, weights, combiner):
    results = []
    for start, length in zip(OFFSETS, LENGTHS, strict=True):
        places = [i for i in range(start, start + length) if 0 <= FLAT[i] < len(table)]
        rows, w = table[FLAT[places]], weights[np.array(places, int)]
        if not places:
            results.append(jnp.zeros(table.shape[1:]))
        elif combiner == "max":
            results.append(jnp.take_along_axis(rows, rows.argmax(0)[None], 0)[0])
        else:
            divisors = {"sum": 1, "mean": w.sum(), "sqrtn": jnp.linalg.norm(w)}
            results.append(jnp.tensordot(w, rows, 1) / divisors[combiner])
    return jnp.stack(results)


@pytest.mark.parametrize(
    ("combiner", "shape"),
    [("sum", (6,)), ("mean", (6, 2, 4)), ("sqrtn", (6,)), ("max", (6, 2, 4))],
)
def test_values_and_gradients_are_those_of_each_bag(combiner, shape):
    rng = np.random.default_rng(0)
    table = np.float32(rng.integers(-3, 0, shape))  # Ties, and all below padding.
    params = table, np.float32(rng.uniform(1, 2, len(FLAT)))
    cotangent = np.float32(rng.normal(size=(len(BAGS), *shape[1:])))

    def by_offsets(table, weights, ids, offsets):
        weights = None if combiner == "max" else weights
        return jpd.lookup(
            table, ids, combiner=combiner, weights=weights, offsets=offsets
        )

    def padded(table, weights, ids, offsets):
        pad = lambda x: jnp.full(IS_ENTRY.shape, -1, x.dtype).at[IS_ENTRY].set(x)
        return by_offsets(table, pad(weights), pad(ids), None)

    def results(pool, grad):
        loss = lambda params, *batch: (pool(*params, *batch) * cotangent).sum()
        both = lambda p, *batch: (pool(*p, *batch), dense(grad(loss)(p, *batch)))
        return in_jit(both, params, FLAT, OFFSETS)

    expected = results(lambda t, w, *_: bag_by_bag(t, w, combiner), jax.grad)
    for pool in (by_offsets, padded):
        assert_close(
            results(pool, lambda f: jpd.grad(f, tables=(True, False))), expected
        )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32])
def test_the_max_leaves_out_padding(dtype):
    def both(table):
        padded = jpd.lookup(table, [[-1, 0, 1]], combiner="max")
        return padded, jpd.lookup(table, [-1, 0, 1], combiner="max", offsets=[0])

    for largest in in_jit(both, np.array([[-1, -5], [-3, -2]], dtype)):
        assert (largest.tolist(), largest.dtype) == ([[-1, -2]], dtype)


def test_the_max_of_what_is_not_finite_and_bags_of_no_ids():
    largest = lambda table: jpd.lookup(table, [[-1, 0], [2, 1]], combiner="max")
    table = np.array([-np.inf, np.nan, 1.0])
    np.testing.assert_array_equal(in_jit(largest, table), [-np.inf, np.nan])

    def empty(table):
        return [
            jpd.lookup(table, ids, combiner=combiner, offsets=offsets)
            for combiner in ("sum", "mean", "sqrtn", "max")
            for ids, offsets in (([[], []], None), ([], [0, 0]))
        ]

    assert [x.tolist() for x in in_jit(empty, TABLE)] == [[[0, 0], [0, 0]]] * 8


def test_offsets_that_cannot_be_refused_give_nan():
    pool = jax.jit(lambda x: jpd.lookup(TABLE, [0, 1, 2], combiner="sum", offsets=x))
    assert pool(np.array([0, 2]))[:, 0].tolist() == [4, 8]
    assert np.isnan(pool(np.array([2, 1]))).all()


@pytest.mark.parametrize(("spec", "shape"), [(jax.P(), (3,)), (jax.P("d"), ())])
def test_examples_that_are_split_over_an_explicit_mesh(spec, shape):
    rng = np.random.default_rng(0)
    table, ids = rng.normal(size=(40, 4)).astype("f4"), rng.integers(0, 40, (8, *shape))
    grad = jpd.per_example_grad(lambda t, i: (jpd.lookup(t, i) ** 2).sum() / 2)

    @jax.jit
    def total(table, ids):
        (rows,) = jpd.privacy.clipped_sum(grad(table, ids, mask=None), 1e6).sums
        return rows.to_dense()

    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        actual = total(jax.device_put(table, spec), jax.device_put(ids, jax.P("d")))
    expected = table * np.bincount(ids.ravel(), minlength=40)[:, None]
    np.testing.assert_allclose(actual, expected, 1e-5)


def test_bags_are_exported_for_any_size_of_batch():
    pool = jax.jit(lambda ids: jpd.lookup(TABLE, ids, combiner="sum"))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), np.int32)
    sums = jax.export.export(pool)(batch).call(np.int32([[0, 1], [2, -1]]))
    np.testing.assert_array_equal(sums, [TABLE[0] + TABLE[1], TABLE[2]])


def test_pooling_is_linear_in_the_table():
    pool = lambda table: jpd.lookup(table, [[0, 0], [2, -1]], combiner="sum")
    table = np.ones((3, 2), np.float32)
    (actual,) = jax.linear_transpose(pool, table)(table[:2])
    assert actual.tolist() == [[2, 2], [0, 0], [1, 1]]


def test_a_layer_is_refused_in_place_of_its_table():
    with pytest.raises(TypeError, match="got the layer Embed"):
        jpd.lookup(nn.Embed(3, 2), [0])
