"""Random programs: functions of a table, then a lookup, nested in transformations."""

import warnings

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, dense, is_rows, temp_bytes

WIDTH, LARGE = 4, 2**18
TABLE = jax.random.normal(jax.random.key(0), (12, WIDTH))
PARAMS = {"t": TABLE, "w": jax.random.normal(jax.random.key(1), (WIDTH, WIDTH)) / 2}
TABLES = {"t": True, "w": False}
IDS = np.int32([[3, 3, 0, 11], [1, 7, -2, 5], [9, 2, 30, 2]])

# Each keeps the width, so that any may follow any.
OF_A_ROW = {
    "scale": lambda t, w: t * 1.5,
    "by column": lambda t, w: t * w[:1] + w[1:2],
    "with itself": lambda t, w: t * jnp.cos(t),
    "softplus": lambda t, w: jax.nn.softplus(t),
    "unit": lambda t, w: t / jnp.sqrt((t**2).sum(1, keepdims=True) + 1),
    "renorm": lambda t, w: jpd.renorm(t, 2, 0, 1.3),
    "columns": lambda t, w: jnp.hstack([t[:, 1:], t[:, 0][:, None]]),
    "heads": lambda t, w: t.reshape(-1, 2, 2)[:, ::-1].reshape(-1, WIDTH),
    "name": lambda t, w: checkpoint_name(t, "table"),
    "put": lambda t, w: jax.device_put(t),
    "zero row": lambda t, w: t.at[0].set(0),
    "added row": lambda t, w: jnp.concatenate([w[:1], t[1:]]),
    "project": lambda t, w: t @ w,
    "half frozen": lambda t, w: t + lax.stop_gradient(t),
    "jit": lambda t, w: jax.jit(jnp.tanh)(t),
    "remat": lambda t, w: jax.checkpoint(jnp.sin)(t),
    "vmap": lambda t, w: jax.vmap(lambda row: w @ row)(t),
}
# These may cost the table, with a warning.
OF_THE_TABLE = {
    "centre": lambda t, w: t - t.mean(0, keepdims=True),
    "roll": lambda t, w: jnp.roll(t, 1, 0),
    "cond": lambda t, w: lax.cond(w[0, 0] > 0, jnp.sin, jnp.cos, t),
    "scan": lambda t, w: lax.scan(lambda t, x: (t * x, None), t, w[0, :2])[0],
}
FUNCTIONS = OF_A_ROW | OF_THE_TABLE
LOOKUPS = {
    "index": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "lookup": jpd.lookup,
    "bag": lambda t, i: jpd.lookup(t, i[None], combiner="mean"),
    "own bag": lambda t, i: t[i].sum(0),
    "one": lambda t, i: t[i[0]],
    "column": lambda t, i: t[:, 0][i],
    "fields": lambda t, i: t.reshape(2, -1, WIDTH)[jnp.arange(len(i)) % 2, i],
}
NESTS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap": lambda f: (
        lambda t, w, i: jax.vmap(f, (None, None, 0))(t, w, jnp.stack([i, i // 2])).sum()
    ),
    "scan": lambda f: (
        lambda t, w, i: lax.scan(
            lambda c, j: (c / 2 + f(t, w, j), None), 0.0, jnp.stack([i, i // 3])
        )[0]
    ),
    "cond": lambda f: (
        lambda t, w, i: lax.cond(i[0] > 2, f, lambda t, w, i: t[i[1]] @ w[0], t, w, i)
    ),
    "twice": lambda f: lambda t, w, i: f(t, w, i) * jnp.cos(t[i[::-1]]).mean(),
}


def programs(functions):
    names = st.sampled_from(list(functions)).map(lambda name: ("function", name))
    nests = st.sampled_from(list(NESTS)).map(lambda name: ("nest", name))
    layers = st.lists(names | nests, min_size=2, max_size=5)
    return st.tuples(st.sampled_from(list(LOOKUPS)), layers)


def build(program):
    def innermost(t, w, i):
        x = LOOKUPS[program[0]](t, i).ravel()
        return jnp.sin(x + jnp.arange(x.size)).sum()

    def wrap(inner, kind, name):
        if kind == "nest":
            return NESTS[name](inner)
        return lambda t, w, i: inner(FUNCTIONS[name](t, w), w, i)

    function = innermost
    for layer in program[1]:
        function = wrap(function, *layer)
    return lambda params, ids: function(params["t"], params["w"], ids)


def is_cheap_or_warned(step):
    params = PARAMS | {"t": jax.ShapeDtypeStruct((LARGE, WIDTH), jnp.float32)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        size = temp_bytes(step, params, donate=0)
    warned = sum("params['t']" in str(warning.message) for warning in caught)
    assert warned <= 1
    return size < LARGE, warned


def sgd_step(gradient):
    tx = jpd.sparse_sgd()
    return lambda params: apply(tx, gradient(params, IDS[0]), tx.init(params), params)


@hypothesis.settings(max_examples=12)
@hypothesis.given(programs(OF_A_ROW))
def test_functions_of_rows_are_sparse_and_exact(program):
    loss = build(program)
    gradient = jpd.grad(loss, tables=TABLES)
    ours, theirs = jax.jit(gradient), jax.jit(jax.grad(loss))
    for ids in IDS:
        assert_close(dense(ours(PARAMS, ids)), theirs(PARAMS, ids), 2e-4)
    assert is_cheap_or_warned(sgd_step(gradient)) == (True, 0)


@hypothesis.settings(max_examples=12)
@hypothesis.given(programs(FUNCTIONS))
def test_any_program_is_exact_and_sparse_or_says_why_not(program):
    loss = build(program)
    grads = jax.jit(jpd.grad(loss))(PARAMS, IDS[0])
    assert_close(dense(grads), jax.jit(jax.grad(loss))(PARAMS, IDS[0]), 2e-4)
    is_cheap, warned = is_cheap_or_warned(sgd_step(jpd.grad(loss)))
    assert (is_cheap and not warned) if is_rows(grads["t"]) else warned


@hypothesis.settings(max_examples=12)
@hypothesis.given(programs(FUNCTIONS))
def test_examples_are_clipped_by_their_true_norms(program):
    loss = build(program)
    each = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(PARAMS, IDS)
    norms = np.sqrt(sum(np.square(x).sum((1, 2)) for x in each.values()))
    factors = 0.01 / np.maximum(norms, 0.01)
    expected = jax.tree.map(lambda x: np.einsum("b,bij->ij", factors, x), each)

    def clipped(params):
        grads = jpd.per_example_grad(loss)(params, IDS, mask=None)
        total = jpd.privacy.clipped_sum(grads, 0.01)
        return total.tree.unflatten(total.sums)

    sums = jax.jit(clipped)(PARAMS)
    assert_close(dense(sums), expected, 1e-3, atol=1e-6)
    is_cheap, warned = is_cheap_or_warned(sgd_step(lambda params, _: clipped(params)))
    assert (is_cheap and not warned) if is_rows(sums["t"]) else warned
    assert is_rows(sums["t"]) or not OF_THE_TABLE.keys().isdisjoint(
        name for kind, name in program[1] if kind == "function"
    )
