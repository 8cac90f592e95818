import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P, lax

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

ROWS = 11
TABLE = jnp.asarray(normal(0, ROWS, 3))


def scanned(t, ids):
    def body(carry, i):
        return carry * 0.5 + t[i], lax.cond(i > 3, lambda: t[i - 1], lambda: carry)

    carry, ys = lax.scan(body, t[ids[0]], ids, reverse=True)
    return ys + carry[None]


def nested_scans(t, ids):
    inner = lambda pair: lax.map(lambda i: t[i], pair)
    return lax.cond(
        ids[0] > 2, lambda: lax.map(inner, ids.reshape(2, 3)).sum(0), lambda: t[ids[:3]]
    )


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

SPARSE = {
    "index": lambda t, i: t[i],
    "matrix of ids": lambda t, i: t[i.reshape(2, 3)],
    "small ids": lambda t, i: t[i.astype(jnp.uint8)],
    "take": lambda t, i: jnp.take(t, i, axis=0, fill_value=0.5),
    "clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "wrap": lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    "lookup": lambda t, i: jpd.lookup(t, i, combiner="mean"),
    "scalar": lambda t, i: t[i[0]],
    "vmap": lambda t, i: jax.vmap(lambda j: t[j], out_axes=1)(i),
    "column": lambda t, i: t[i, 2],
    "columns": lambda t, i: t[i, 1:],
    "elements": lambda t, i: t[i, i[::-1] - 4],
    "filled elements": lambda t, i: t.at[i, i - 4].get(mode="fill", fill_value=0),
    "twice": lambda t, i: t[i] * t[i[::-1]] + t[0][None],
    "jit": lambda t, i: jax.jit(lambda t: jax.jit(lambda t: t)(t)[i])(t),
    "cast": lambda t, i: t.astype(jnp.float16).astype(jnp.float32)[
        jnp.arange(4) + i[0]
    ],
    "scan": scanned,
    "nested": nested_scans,
    "fori": lambda t, i: lax.fori_loop(0, 3, lambda k, c: c + t[i[k]], jnp.ones(3)),
    "switch": lambda t, i: lax.switch(
        i[0], [lambda: t[i], lambda: 2 * t[i + 1], lambda: 0 * i[:, None] + TABLE[:6]]
    ),
    "remat": lambda t, i: jax.checkpoint(lambda t: jnp.tanh(t[i]))(t),
    "custom": lambda t, i: jax.nn.relu(doubled_gradient(t[i])),
    "scaled": lambda t, i: (2 * t)[i],
    "window": lambda t, i: lax.dynamic_slice_in_dim(t, i[0], 2),
    "frozen": lambda t, i: t[i] * lax.stop_gradient(t).mean(),
}
DENSE = {
    "penalty": lambda t, i: t[i] + (t**2).sum(),
    "tied": lambda t, i: t[i] @ t.T,
    "other axis": lambda t, i: t[:, i % 3],
    "constant row": lambda t, i: t[2],
    "custom": lambda t, i: doubled_gradient(t)[i],
    "scanned over": lambda t, i: lax.map(lambda row: row[i[0]], t),
    "carried": lambda t, i: lax.scan(lambda t, j: (t * 0.9, t[j]), t, i)[1],
    "returned": lambda t, i: lax.cond(i[0] > 0, lambda: t, lambda: -t)[i],
    "unused": lambda t, i: jnp.ones(2),
}


@pytest.mark.parametrize(
    ("read", "is_sparse"),
    [(f, True) for f in SPARSE.values()] + [(f, False) for f in DENSE.values()],
    ids=[*SPARSE, *DENSE],
)
def test_it_equals_jax_grad(read, is_sparse):
    def loss(params, ids):
        x = read(params["table"], ids).ravel()
        return jnp.sin(x * params["scale"] + jnp.arange(x.size)).sum()

    @jax.jit
    def both(params, ids):
        ours = jpd.value_and_grad(loss)(params, ids)
        assert is_rows(ours[1]["table"]) == is_sparse
        return dense(ours), jax.value_and_grad(loss)(params, ids)

    @settings(max_examples=15)
    @given(st.lists(st.integers(-2 * ROWS, 2 * ROWS), min_size=6, max_size=6))
    def check(ids):
        assert_close(*both({"table": TABLE, "scale": 0.7}, np.int32(ids)))

    check()


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1), (ROWS, 2, 3)])
def test_tables_of_any_rank(shape):
    grad = jpd.grad(lambda t: (t[np.array([1, 1, -1])] ** 2).sum())
    expected = np.zeros(shape)
    expected[1], expected[-1] = 4, 2
    assert_close(in_jit(lambda t: grad(t).to_dense(), np.ones(shape)), expected)


def in_linen():
    class Linen(nn.Module):
        @nn.compact
        def __call__(self, ids):
            return nn.Dense(2)(nn.Embed(ROWS, 3, dtype=jnp.float32)(ids))

    return jax.jit(Linen().init)(jax.random.key(0), np.arange(2)), Linen().apply


def in_nnx():
    from flax import nnx  # Here, since it may not import with the newest jax.

    rngs = nnx.Rngs(0)
    layers = nnx.Embed(ROWS, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
    return nnx.Sequential(*layers), lambda model, ids: model(ids)


def in_equinox():
    key = jax.random.key(0)
    layers = eqx.nn.Embedding(ROWS, 3, key=key), eqx.nn.Linear(3, 2, key=key)
    return eqx.nn.Sequential(layers), lambda model, ids: jax.vmap(model)(ids)


@pytest.mark.parametrize("build", [in_linen, in_nnx, in_equinox])
def test_unchanged_library_models(build):
    params, call = build()
    loss = lambda params: (call(params, jnp.array([1, 5, 1])) ** 2).sum()
    grads, expected = jax.jit(lambda p: (jpd.grad(loss)(p), jax.grad(loss)(p)))(params)
    assert sum(map(is_rows, jax.tree.leaves(grads, is_leaf=is_rows))) == 1
    assert_close(dense(grads), expected)


def test_aux_keywords_and_static_arguments():
    def loss(table, mode, *, ids):
        rows = table[ids]
        return rows.sum() * len(mode), {"rows": rows, "mode": mode}

    grads, aux = jpd.grad(loss, has_aux=True)(TABLE, "ab", ids=np.array([4]))
    assert aux["mode"] == "ab"
    assert_close((aux["rows"], grads.values), (TABLE[4:5], np.full((1, 3), 2)))


def test_it_can_be_differentiated_again():
    loss = lambda t: jnp.sin(t[np.array([1, 1, 2])]).sum()
    second = lambda grad: jax.grad(lambda t: (dense(grad(loss)(t)) ** 2).sum())
    assert_close(*(in_jit(second(grad), TABLE) for grad in (jpd.grad, jax.grad)))


def test_a_large_table_read_whole_warns_or_fails_by_name():
    params = {"big": np.ones((2**16, 8)), "idle": np.ones(4)}
    loss = lambda p: (p["big"][np.array([1])] @ p["big"].T).sum()
    with pytest.warns(UserWarning, match=r"\['big'\].*dot_general"):
        jax.eval_shape(jpd.grad(loss), params)
    with pytest.raises(ValueError, match=r"\['big'\].*dot_general"):
        jax.eval_shape(jpd.grad(loss, tables={"big": True, "idle": False}), params)
    grads = jax.jit(jpd.grad(loss, tables=lambda p: {k: k == "idle" for k in p}))(
        params
    )
    assert grads["idle"].ids.size == 0
    assert not is_rows(grads["big"])


def test_bad_calls():
    with pytest.raises(TypeError, match="scalar"):
        jpd.grad(lambda t: t)(TABLE)
    with pytest.raises(TypeError, match="floating-point arrays"):
        jpd.grad(lambda t: 1.0)(jnp.arange(3))
    with pytest.raises(TypeError, match="argnums"):
        jpd.grad(jnp.sum, 1)
    with pytest.raises(ValueError, match="tables must be"):
        jpd.grad(jnp.sum, tables={"a": True})(TABLE)
    with pytest.raises(ValueError, match="hash_ids"):
        jpd.grad(lambda t, i: t[i].sum())(TABLE, np.array([2**32 + 1]))


def test_tables_may_name_only_the_tables():
    params = {"params": {"item": {"embedding": TABLE}, "user": TABLE}, "more": [TABLE]}
    loss = lambda p: sum(x[np.arange(2)].sum() for x in jax.tree.leaves(p))

    def chosen(tables):
        grads = jax.eval_shape(jpd.grad(loss, tables=tables), params)
        return list(map(is_rows, jax.tree.leaves(grads, is_rows)))

    assert chosen({"params": {"item": True}}) == [False, True, False]
    assert chosen({"more": {0: True}, "params": {"user": False}}) == [
        True,
        False,
        False,
    ]
    with pytest.raises(ValueError, match=r"'params.itme', which is not among"):
        chosen({"params": {"itme": True}})
    with pytest.raises(ValueError, match="must name some leaf as True"):
        chosen({"params": {"item": False}})


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("name", "linear"),
    [
        *(
            (name, True)
            for name in ("index", "remat", "scan", "vmap", "cast", "column")
        ),
        ("index", False),
    ],
)
def test_the_table_is_not_copied(name, linear):
    tx = jpd.sparse_sgd()

    def step(table, state, ids):
        loss = lambda t: (SPARSE[name](t, ids) ** (1 if linear else 2)).sum()
        value, grads = jpd.value_and_grad(loss)(table)
        return *apply(tx, grads, state, table), value

    table = jax.ShapeDtypeStruct((10**6, 3), jnp.float32)
    assert (
        temp_bytes(step, table, jax.eval_shape(tx.init, table), np.arange(99)) < 10**5
    )


@pytest.mark.parametrize(
    ("name", "averaged"),
    [("index", True), ("switch", False), ("remat", True), ("scan", False)],
)
def test_under_shard_map_each_device_has_its_own_gradient(name, averaged):
    def loss(params, ids):
        return jnp.sin(SPARSE[name](params[0], ids) * params[1]).sum()

    def on_device(params, ids):
        def own(params):
            value = loss(params, ids)
            return lax.pmean(value, "d") if averaged else value

        return jpd.pmean(jpd.grad(own)(params), "d")

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("d", "idle"))
    ids, params = np.arange(12) % 7, (TABLE, np.float32(0.5))
    specs = {"in_specs": (P(), P("d")), "out_specs": P()}
    grads = jax.jit(jax.shard_map(on_device, mesh=mesh, **specs))(params, ids)
    of_each = jax.jit(jax.grad(loss))
    halves = jax.device_get([of_each(params, half) for half in np.split(ids, 2)])
    assert_close(dense(grads), jax.tree.map(lambda a, b: (a + b) / 2, *halves))


def test_a_model_that_names_its_sharding_under_explicit_axes():
    def loss(table, ids):
        return (table.at[ids].get(out_sharding=P("d")) ** 2).sum()

    ids, table = np.array([1, 7, 1, 2]), normal(0, 8, 3)
    expected = 2 * table * np.bincount(ids)[:, None]
    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        grads = jax.jit(jpd.grad(loss))(*jax.device_put((table, ids), P("d")))
        assert_close(grads.to_dense(), expected)


def summed_in_a_scan(rows):
    return lax.scan(lambda total, row: (jnp.sin(total + row.sum()), None), 0.0, rows)[0]


@pytest.mark.parametrize(
    "read",
    [
        *(SPARSE[name] for name in ("scan", "switch", "remat", "lookup")),
        lambda t, i: summed_in_a_scan(t[i]),
    ],
)
def test_outside_jit_a_jitted_loss_is_compiled_once(read, caplog):
    loss = jax.jit(lambda t, ids: read(t, ids).sum())
    first = jpd.grad(loss)(TABLE, jnp.arange(6))
    with jax.log_compiles():
        second = jpd.grad(loss)(TABLE, jnp.arange(6))
    assert "Compiling" not in caplog.text
    expected = in_jit(jax.grad(loss), TABLE, np.arange(6))
    assert_close(dense([first, second]), [expected] * 2)
