"""Random programs: functions of a table, then a lookup, nested in transformations."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxopt_pd as jpd
from tests.helpers import (
    assert_close,
    dense,
    first_step,
    in_jit,
    is_rows,
    normal,
    temp_bytes,
)

WIDTH, LARGE = 4, 2**18
PARAMS = {"t": normal(0, 12, WIDTH), "w": normal(1, WIDTH, WIDTH) / 2}
SGD = jpd.sparse_sgd()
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


def deal(seed, functions, count):
    """Programs among which each of the functions comes once, and nests take turns."""
    rng = np.random.default_rng(seed)
    shuffled = lambda names: rng.permutation(list(names)).tolist()
    functions, nests, lookups = map(shuffled, (functions, NESTS, LOOKUPS))
    for i in range(count):
        layers = [("function", name) for name in functions[i::count]]
        layers.insert(rng.integers(len(layers) + 1), ("nest", nests[i % len(nests)]))
        yield lookups[i], layers


OF_ROWS = list(deal(0, OF_A_ROW, len(LOOKUPS)))
MIXED = list(deal(1, [*OF_THE_TABLE, "unit", "name", "project", "remat"], 4))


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
    return lambda params: first_step(SGD, gradient(params, IDS[0]), params)


def checked_gradient(gradient, loss):
    both = jax.jit(lambda *xs: (gradient(*xs), jax.grad(loss)(*xs)))
    for ids in IDS:
        ours, theirs = both(PARAMS, ids)
        assert_close(dense(ours), theirs, 2e-4)
    return ours["t"]


@pytest.mark.parametrize("program", OF_ROWS)
def test_functions_of_rows_are_sparse_and_exact(program):
    loss = build(program)
    gradient = jpd.grad(loss, tables=TABLES)
    assert is_rows(checked_gradient(gradient, loss))
    assert is_cheap_or_warned(sgd_step(gradient)) == (True, 0)


@pytest.mark.parametrize("program", [*MIXED, OF_ROWS[1]])
def test_any_program_is_exact_and_sparse_or_says_why_not(program):
    loss = build(program)
    is_sparse = is_rows(checked_gradient(jpd.grad(loss), loss))
    is_cheap, warned = is_cheap_or_warned(sgd_step(jpd.grad(loss)))
    assert (is_cheap and not warned) if is_sparse else warned


@pytest.mark.parametrize("program", [*OF_ROWS[::3], MIXED[0]])
def test_examples_are_clipped_by_their_true_norms(program):
    loss = build(program)
    each = in_jit(jax.vmap(jax.grad(loss), (None, 0)), PARAMS, IDS)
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
