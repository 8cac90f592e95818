import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, dense, in_jit, is_rows, temp_bytes

RNG = np.random.default_rng(0)
SHAPES = {"large": (3000, 8), "weight": (3000,), "small": (6, 8), "tower": (8,)}
PARAMS = {name: np.float32(RNG.normal(size=shape)) for name, shape in SHAPES.items()}
IDS, Y = RNG.integers(-1, 40, (32, 5)), np.float32(RNG.normal(size=32))


def logits(params, ids):
    x = jpd.lookup(params["large"], ids, combiner="mean")
    x += params["small"][ids[:, 0] % 5]
    return jnp.tanh(x) @ params["tower"] + jpd.lookup(params["weight"], ids).sum(1)


def loss(params, ids, y, scale=1.0):
    return scale * ((logits(params, ids) - y) ** 2).mean()


of_the_whole_batch = jax.jit(jax.value_and_grad(loss))


@pytest.mark.parametrize("count", [4, 8])
def test_a_mean_loss_is_that_of_the_whole_batch(count):
    both = jax.jit(jpd.value_and_grad(loss, microbatches=count))
    value, grads = both(PARAMS, IDS, y=Y, scale=np.float32(2))
    assert [is_rows(grads[name]) for name in SHAPES] == [True, True, True, False]
    assert_close((value, dense(grads)), of_the_whole_batch(PARAMS, IDS, Y, 2.0))
    assert set(grads["small"].ids.tolist()) - {-1} == {0, 1, 2, 3, 4}


def test_outside_jit():
    def squares(table, ids, *, scale):
        rows = table[ids]
        return scale * (rows**2).mean(), {"each": rows, "mean": rows.mean()}

    table, ids = PARAMS["weight"], np.array([1, 5, 1, 2])
    both = jpd.value_and_grad(squares, True, microbatches=2)
    results, grads = both(table, ids, scale=np.float32(2))
    assert_close(results, squares(table, ids, scale=2))
    assert_close(grads.to_dense(), table * np.bincount(ids, minlength=len(table)))


def test_pieces_are_runs_of_the_batch_and_may_have_their_own_keys():
    def noisy(params, ids, keys):
        return logits(params, ids).var() * jax.random.normal(keys[0])

    keys = jax.random.split(jax.random.key(0), 2)
    grad = jax.grad(noisy)
    each = [in_jit(grad, PARAMS, IDS[16 * i :][:16], keys[i : i + 1]) for i in (0, 1)]
    grads = jax.jit(jpd.grad(noisy, microbatches=2))(PARAMS, IDS, keys)
    assert_close(dense(grads), jax.tree.map(lambda a, b: (a + b) / 2, *each))


def test_aux_has_the_shapes_of_the_whole_batch():
    def with_aux(params, ids, y):
        z, x = logits(params, ids), params["large"][ids[:, 1]]
        # A piece has 8 examples, and a row 8 numbers.
        aux = {"each": z, "mean": z.mean(), "columns": x.mean(0), "turned": x.T}
        return loss(params, ids, y), aux | {"ids": ids, "constant": 3}

    grad = jpd.grad(with_aux, True, microbatches=4)
    assert_close(*in_jit(lambda *xs: (grad(*xs)[1], with_aux(*xs)[1]), PARAMS, IDS, Y))


def test_dense_gradients_are_summed_in_float32():
    grad = jax.jit(jpd.grad(lambda w, x: (w * x).sum(), microbatches=512))
    result = grad(jnp.bfloat16(1), jnp.ones(512, jnp.bfloat16))
    assert (result, result.dtype) == (1, jnp.bfloat16)


@pytest.mark.optimized
def test_memory_is_that_of_a_piece_at_any_size_of_table():
    tx = jpd.rowwise_adagrad()

    def wide(params, ids):
        x = jpd.lookup(params["table"], ids, combiner="sum")
        return jnp.sin(jnp.sin(x @ params["tower"])).mean()

    def needs(rows, count):
        def step(params, state, ids):
            grads = jpd.grad(wide, microbatches=count)(params, ids)
            return apply(tx, grads, state, params)

        shapes = {"table": (rows, 16), "tower": (16, 4096)}
        params = {k: jax.ShapeDtypeStruct(s, jnp.float32) for k, s in shapes.items()}
        ids = np.zeros((1024, 4), np.int32)
        return temp_bytes(step, params, jax.eval_shape(tx.init, params), ids)

    assert needs(10**7, 8) <= needs(10**5, 8) + 1024 < needs(10**5, 1) / 3


@pytest.mark.optimized
def test_the_memory_of_a_small_table_does_not_grow_with_the_pieces():
    grad = jpd.grad(lambda t, ids: jnp.sin(t[ids]).sum(), microbatches=64)
    table, ids = jnp.zeros((10, 256)), np.zeros(4096, np.int32)
    assert temp_bytes(lambda *xs: grad(*xs).to_dense(), table, ids, donate=()) < 10**6


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_on_a_split_batch(how):
    kind = AxisType.Auto if how == "auto" else AxisType.Explicit
    grad = jpd.grad(loss, microbatches=2)
    if how == "shard_map":
        grad = jax.shard_map(
            lambda *xs, grad=grad: jpd.pmean(grad(*xs), "data"),
            in_specs=(jax.P(), jax.P("data"), jax.P("data")),
            out_specs=jax.P(),
        )
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        batch = jax.device_put((IDS, Y), jax.P("data"))
        params = jax.device_put(PARAMS, jax.P())
        if how == "explicit":  # JAX's own indexing wants to be told its sharding.
            plain = lambda t, ids, y: (jpd.lookup(t, ids).sum((1, 2)) * y).mean()
            grads = jax.jit(jpd.grad(plain, microbatches=2))(params["large"], *batch)
        else:
            grads = jax.jit(grad)(params, *batch)
        grads = dense(grads)
    if how == "explicit":
        assert_close(grads, in_jit(jax.grad(plain), PARAMS["large"], IDS, Y))
    else:
        assert_close(grads, of_the_whole_batch(PARAMS, IDS, Y, 1.0)[1])


def test_bad_input():
    with pytest.raises(ValueError, match="microbatches must be at least 1, got 0"):
        jpd.grad(loss, microbatches=0)
    with pytest.raises(ValueError, match=r"microbatches=5 must divide.*\(32, 5\)"):
        jpd.grad(loss, microbatches=5)(PARAMS, IDS, Y)
    with pytest.raises(ValueError, match="Pass the batch as arguments"):
        jpd.grad(lambda p: loss(p, IDS, Y), microbatches=2)(PARAMS)
    with pytest.raises(ValueError, match="must fit in int32"):
        jpd.grad(loss, microbatches=2)(PARAMS, IDS + 2**40, Y)
    weighted = lambda p, ids, by_class: logits(p, ids).mean() * by_class[0]
    with pytest.raises(ValueError, match=r"as long as the batch.*\(2,\)"):
        jax.eval_shape(jpd.grad(weighted, microbatches=2), PARAMS, IDS, np.ones(2))
    for aux in (lambda y: jnp.outer(y, y), lambda y: jnp.tile(y, 2), jnp.argmax):
        with_aux = lambda w, y, aux=aux: ((w * y).mean(), aux(y))
        with pytest.raises(ValueError, match="floats to average, or have one axis"):
            jax.eval_shape(jpd.grad(with_aux, True, microbatches=2), 1.0, Y)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_each_piece_has_a_key_of_its_own(make):
    noisy = lambda w, x, a, b: (
        w * x.mean() * jax.random.normal(a) + jax.random.normal(b[0])
    )
    one, two = make(0), jax.random.split(make(1))
    value, grads = jpd.value_and_grad(noisy, microbatches=2)(0.0, np.ones(8), one, two)
    expected = [
        jax.vmap(jax.random.normal)(x).mean() for x in (two, jax.random.split(one))
    ]
    assert_close([value, grads], expected)
