"""A lookup of a value that is computed row by row from a table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

import jaxopt_pd as jpd
from tests.helpers import (
    apply,
    assert_close,
    dense,
    in_jit,
    is_rows,
    normal,
    temp_bytes,
)

ROWS, WIDTH = 24, 4
TABLE = jnp.asarray(normal(0, ROWS, WIDTH))
OTHER = jnp.asarray(normal(1, WIDTH, WIDTH))
PARAMS, TABLES = {"t": TABLE, "w": OTHER}, {"t": True, "w": False}
IDS = np.int32([[3, 3, 0, 23, -2, 7], [1, 40, -50, 5, 11, 12], [2, 2, 2, 2, 2, 2]])


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, dx: (straight_through(*x), dx[0]))


@jax.custom_jvp
def centred_gradient(x):
    return x


centred_gradient.defjvp(lambda x, dx: (x[0], dx[0] - dx[0].mean(0, keepdims=True)))


def unit(t):
    return t / jnp.linalg.norm(t, axis=1, keepdims=True)


def in_a_scan(t, w, i):
    scaled = jnp.tanh(t) * w[:1]
    return (
        lax.scan(lambda c, j: (c * 0.5 + scaled[j], (2 * t)[j]), scaled[i[0]], i)[1]
        + scaled[i]
    )


def fields(t):
    return t.reshape(2, -1, WIDTH)


READS = {
    "scaled": lambda t, w, i: (t * WIDTH**0.5)[i],
    "by column": lambda t, w, i: (t * w[:1] + w[1][None])[i],
    "by a scalar parameter": lambda t, w, i: (t * w[0, 0])[i],
    "with itself": lambda t, w, i: (t * t - jnp.sin(t))[i],
    "softplus": lambda t, w, i: jax.nn.softplus(t)[i],
    "relu and gelu": lambda t, w, i: jax.nn.gelu(jax.nn.relu(t))[i],
    "own derivative": lambda t, w, i: straight_through(3 * t)[i],
    "unit": lambda t, w, i: unit(t)[i],
    "softmax": lambda t, w, i: jax.nn.log_softmax(t)[i],
    "standardized": lambda t, w, i: jax.nn.standardize(t)[i],
    "sorted": lambda t, w, i: jnp.sort(t).cumsum(1)[:, ::-1][i],
    "renorm": lambda t, w, i: jpd.renorm(t, 2, 0, 1.5)[i],
    "renorm to a parameter": lambda t, w, i: jpd.renorm(t, 1, 0, w[0, 0] ** 2)[i],
    "column": lambda t, w, i: t[:, 0][i],
    "columns": lambda t, w, i: t[:, 1:][i],
    "chosen columns": lambda t, w, i: t[:, np.array([2, 0])][i],
    "a traced column": lambda t, w, i: t[:, i[0] % WIDTH][i],
    "halves": lambda t, w, i: jnp.multiply(*jnp.split(t, 2, axis=1))[i],
    "joined columns": lambda t, w, i: jnp.hstack([t, t**2])[i],
    "stacked": lambda t, w, i: jnp.stack([t, -t])[i % 2, i],
    "tiled": lambda t, w, i: jnp.tile(t, (1, 2))[i],
    "heads": lambda t, w, i: t.reshape(-1, 2, 2)[i],
    "fields": lambda t, w, i: fields(t)[jnp.arange(2), i.reshape(3, 2)],
    "one field": lambda t, w, i: fields(t)[1][i],
    "mapped fields": lambda t, w, i: jax.vmap(lambda f, j: f[j])(
        fields(t), i.reshape(2, 3)
    ),
    "pairs of rows": lambda t, w, i: t.reshape(-1, 2, WIDTH)[i],
    "flat": lambda t, w, i: t.ravel()[i],
    "transposed": lambda t, w, i: t.T[:, i],
    "later rows": lambda t, w, i: t[3:][i],
    "odd rows": lambda t, w, i: t[1::2][i],
    "named": lambda t, w, i: checkpoint_name(t, "table")[i],
    "put": lambda t, w, i: jax.device_put((t, w), jax.devices()[0])[0][i],
    "zero row": lambda t, w, i: t.at[0].set(0)[i],
    "zero rows": lambda t, w, i: t.at[:2].set(0)[i],
    "set rows": lambda t, w, i: t.at[i[:3] + jnp.arange(3)].set(w[:3])[i],
    "set column": lambda t, w, i: t.at[:, 0].set(1.0)[i],
    "set window": lambda t, w, i: lax.dynamic_update_slice(t, w[:, :2], (i[1], i[0]))[
        i
    ],
    "first rows": lambda t, w, i: t[:6] * t[i],
    "rows at an offset": lambda t, w, i: lax.dynamic_slice_in_dim(unit(t), i[1], 5),
    "per-tensor scale": lambda t, w, i: (t / lax.stop_gradient(t)[:9].max())[i],
    "added row": lambda t, w, i: jnp.concatenate([w[:1], t])[i],
    "padded": lambda t, w, i: jnp.pad(t, ((1, 2), (0, 1)))[i],
    "masked": lambda t, w, i: jnp.where(jnp.arange(len(t))[:, None] > 2, t, 0)[i],
    "projected": lambda t, w, i: (t @ w)[i],
    "scores": lambda t, w, i: jnp.einsum("nd,ed->ne", t, w)[i, i % WIDTH],
    "filled": lambda t, w, i: jnp.take(jnp.exp(t), i, axis=0, fill_value=0.5),
    "clipped": lambda t, w, i: jnp.take(jnp.exp(t), i, axis=0, mode="clip"),
    "one id": lambda t, w, i: unit(t)[i[1]],
    "elements": lambda t, w, i: unit(t)[i, i[::-1] - 2],
    "window": lambda t, w, i: jax.vmap(
        lambda j: lax.dynamic_slice(unit(t), (j, j % 3), (1, 2))
    )(i),
    "more ids than rows": lambda t, w, i: (t @ w)[jnp.tile(i, 9)],
    "bags": lambda t, w, i: jpd.lookup(unit(t), i.reshape(2, 3), combiner="mean"),
    "and directly": lambda t, w, i: unit(t)[i] + t[i[::-1]],
    "frozen in part": lambda t, w, i: t[i] * lax.stop_gradient(2 * t)[i + 1],
    "scan": in_a_scan,
    "cond": lambda t, w, i: lax.cond(
        i[0] > 2, lambda u: u[i], lambda u: (u * t)[i - 1], unit(t)
    ),
    "mapped cond": lambda t, w, i: jax.vmap(
        lambda j: lax.cond(j > 2, lambda: t[j], lambda: -t[j + 1])
    )(i),
    "remat around": lambda t, w, i: jax.checkpoint(lambda t: unit(t)[i])(t),
    "remat before": lambda t, w, i: jax.checkpoint(unit)(t)[i],
    "mapped over rows": lambda t, w, i: jax.vmap(lambda r: jnp.tanh(w @ r))(t)[i],
}
MIXING = {
    "reduce_sum": lambda t, w, i: (t - t.mean(0, keepdims=True))[i],
    "cumsum": lambda t, w, i: (2 * t).cumsum(0)[i],
    "dot_general": lambda t, w, i: (t @ t.T)[i],
    "custom_jvp": lambda t, w, i: centred_gradient(t)[i],
    "renorm": lambda t, w, i: jpd.renorm(t, 2, 1, 1.0)[i],
    "reshape": lambda t, w, i: t.reshape(-1, 3)[i],
}


def loss_of(read):
    def loss(params, ids):
        x = read(params["t"], params["w"], ids).ravel()
        return jnp.sin(x + jnp.arange(x.size)).sum()

    return loss


def sized(rows):
    return PARAMS | {"t": jax.ShapeDtypeStruct((rows, WIDTH), jnp.float32)}


@pytest.mark.parametrize("name", READS)
def test_the_gradient_is_exact_and_forms_no_table(name):
    loss = loss_of(READS[name])
    ours, theirs = jpd.value_and_grad(loss, tables=TABLES), jax.value_and_grad(loss)
    both = jax.jit(lambda *xs: (dense(ours(*xs)), theirs(*xs)))
    for ids in IDS:
        assert_close(*both(PARAMS, ids), 1e-4)
    large = jax.jit(jpd.grad(loss)).trace(sized(10**6), IDS[0])
    assert is_rows(large.out_info["t"])
    assert large.lower().compile().memory_analysis().temp_size_in_bytes < 10**5


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["renorm", "projected", "scan", "remat before"])
def test_the_step_needs_no_memory_for_the_table(name):
    tx, params = jpd.sparse_sgd(), sized(10**6)

    def step(params, state, ids):
        return apply(tx, jpd.grad(loss_of(READS[name]))(params, ids), state, params)

    assert temp_bytes(step, params, jax.eval_shape(tx.init, params), IDS[0]) < 10**5


@pytest.mark.parametrize("operation", MIXING)
def test_a_function_that_mixes_rows_is_refused_by_name(operation):
    with pytest.raises(ValueError, match=rf"params\['t'\].*{operation}"):
        jpd.grad(loss_of(MIXING[operation]), tables=TABLES)(PARAMS, IDS[0])


@pytest.mark.parametrize(
    ("name", "is_deferred"),
    [
        *((name, False) for name in ("renorm", "fields", "scan", "cond")),
        *((name, True) for name in ("unit", "added row", "projected")),
    ],
)
def test_per_example(name, is_deferred):
    loss = loss_of(READS[name])
    each = in_jit(jax.vmap(jax.grad(loss), (None, 0)), PARAMS, IDS)
    norms = np.sqrt(sum((np.square(x)).sum((1, 2)) for x in each.values()))
    expected = jax.tree.map(lambda x: np.einsum("b,bij->ij", 0.1 / norms, x), each)
    params = PARAMS
    if is_deferred:
        params = jpd.privacy.defer(PARAMS, TABLES, jax.random.key(0))

    def clipped(params):
        grads = jpd.per_example_grad(loss)(params, IDS, mask=None)
        total = jpd.privacy.clipped_sum(grads, 0.1)
        sums = total.tree.unflatten(total.sums)
        assert is_rows(sums["t"])
        return dense(sums)

    assert_close(in_jit(clipped, params), expected, 1e-4)


@pytest.mark.parametrize("name", ["filled", "added row", "more ids than rows"])
def test_only_rows_that_were_read_are_listed(name):
    ids = np.int32([0, 5, 5, 9, 0, 9 if name != "filled" else 99])
    grad = jpd.grad(loss_of(READS[name]), tables=TABLES)
    listed = in_jit(lambda *xs: grad(*xs)["t"].ids, PARAMS, ids)
    expected = {4, 8} if name == "added row" else {0, 5, 9}
    assert set(listed.tolist()) - {-1} == expected


def test_two_tables_in_one_function():
    params = [TABLE, normal(2, 9, WIDTH), normal(3, ROWS, 2)]

    def loss(params, ids):
        a, b, low_rank = params
        joined = jnp.concatenate([a + low_rank @ OTHER[:2], b])
        return jnp.sin(joined[ids]).sum()

    both = lambda *xs: (dense(jpd.grad(loss, tables=True)(*xs)), jax.grad(loss)(*xs))
    assert_close(*in_jit(both, params, np.int32([1, 25, 32, 1])))


@pytest.mark.parametrize("name", ["softplus", "own derivative", "renorm"])
def test_second_derivatives(name):
    def second(grad):
        def size(params):
            return (dense(grad(params, IDS[0]))["t"] ** 2).sum()

        return jax.jit(jax.grad(size))(PARAMS)

    loss = loss_of(READS[name])
    assert_close(second(jpd.grad(loss, tables=TABLES)), second(jax.grad(loss)), 1e-4)


def test_outside_jit_a_loop_is_compiled_once(caplog):
    gradient = jpd.grad(jax.jit(loss_of(in_a_scan)), tables=TABLES)
    gradient(PARAMS, jnp.asarray(IDS[0]))
    with jax.log_compiles():
        grads = gradient(PARAMS, jnp.asarray(IDS[1]))
    assert "Compiling" not in caplog.text
    assert_close(dense(grads), in_jit(jax.grad(loss_of(in_a_scan)), PARAMS, IDS[1]))


@pytest.mark.parametrize("name", ["softplus", "renorm", "added row", "scan", "column"])
def test_under_shard_map(name):
    loss = loss_of(READS[name])

    def on_device(params, ids):
        return jpd.pmean(jpd.grad(loss, tables=TABLES)(params, ids[0]), "d")

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))
    specs = {"in_specs": (P(), P("d")), "out_specs": P()}
    grads = jax.jit(jax.shard_map(on_device, mesh=mesh, **specs))(PARAMS, IDS[:2])
    mean = lambda params: jax.vmap(loss, (None, 0))(params, IDS[:2]).mean()
    assert_close(dense(grads), in_jit(jax.grad(mean), PARAMS))


@pytest.mark.parametrize(
    ("function", "read"),
    [
        (unit, "at"),
        (jax.nn.softplus, "lookup"),
        (lambda t: t[:, 1:], "lookup"),
        (lambda t: t @ OTHER, "at"),
    ],
)
def test_under_explicit_axes(function, read):
    def loss(table, ids):
        if read == "lookup":
            return (jpd.lookup(function(table), ids) ** 2).sum()
        return (function(table).at[ids].get(out_sharding=P("d")) ** 2).sum()

    ids = np.int32([1, 7, 1, 22])
    expected = in_jit(jax.grad(lambda t: (function(t)[ids] ** 2).sum()), TABLE)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        gradient = jax.jit(jpd.grad(loss, tables=True))
        assert_close(
            gradient(*jax.device_put((TABLE, ids), P("d"))).to_dense(), expected
        )
