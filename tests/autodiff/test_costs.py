"""No program costs much more than under jax.grad, or a table without a warning."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.experimental import checkify

import jaxopt_pd as jpd
from tests.helpers import (
    apply,
    assert_close,
    assert_identical,
    dense,
    first_step,
    in_jit,
    is_rows,
    jit_first_step,
    normal,
    temp_bytes,
)

RNG = np.random.default_rng(0)
ONES = np.ones((9, 4), np.float32)


def struct(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def in_a_long_loop(t, ids):
    def turn(total, shift):
        return total + t[(ids + shift) % len(t)].sum(), None

    return lax.scan(turn, 0.0, jnp.arange(300))[0]


# The shapes of a leaf and of ids, how many ids there are, and the lookup.
LONG_ROWS = {
    "stacked": ((6, 500, 4), (40, 6), 500, lambda t, i: t[jnp.arange(5), i[:, 1:]]),
    "bias": ((4, 300), (30, 30), 300, lambda t, i: t[jnp.arange(3)[:, None, None], i]),
    "column": ((50, 2000), (200,), 40, lambda t, i: t[i, 3]),
    "filled": (
        (50, 2000),
        (200,),
        70,
        lambda t, i: t.at[i, i].get(mode="fill", fill_value=0),
    ),
    "with a bag": (
        (50, 2000),
        (50, 4),
        40,
        lambda t, i: t[i, 3].sum() + jpd.lookup(t, i[:1], combiner="mean"),
    ),
    "loop": ((20, 8), (200,), 20, lambda t, i: in_a_long_loop(t, i) / 1000),
}


def long_rows(name):
    shape, ids_shape, count, read = LONG_ROWS[name]
    table = RNG.normal(size=shape).astype(np.float32)
    ids = RNG.integers(0, count, ids_shape, np.int32)
    return (lambda t, i: jnp.sin(read(t, i)).sum()), table, ids


@pytest.mark.parametrize("name", LONG_ROWS)
def test_long_rows_are_listed_once(name):
    loss, table, ids = long_rows(name)

    def both(table, ids):
        grads = jpd.grad(loss)(table, ids)
        return grads.ids, grads.to_dense(), jax.grad(loss)(table, ids)

    listed, actual, expected = in_jit(both, table, ids)
    assert_close(actual, expected, 1e-4)
    assert len(listed) <= len(table) + 4
    touched = np.flatnonzero(np.any(expected, tuple(range(1, table.ndim))))
    assert set(listed.tolist()) - {-1} == set(touched)


@pytest.mark.parametrize(
    ("name", "is_deferred"), [("stacked", False), ("column", True)]
)
def test_long_rows_in_a_private_step(name, is_deferred):
    loss, table, ids = long_rows(name)
    batch, key = np.stack([ids, ids[::-1] // 2]), jax.random.key(0)
    each = in_jit(jax.vmap(jax.grad(loss), (None, 0)), table, batch)
    expected = table - sum(g / np.linalg.norm(g.ravel()) for g in each) / 2
    build = jpd.lazy_dpsgd if is_deferred else jpd.dpsgd
    tx = build(1.0, 1.0, 0.0, key, expected_batch_size=2)
    params = jpd.privacy.defer(table, True, key) if is_deferred else table

    @jax.jit
    def step(params):
        grads = jpd.per_example_grad(loss)(params, batch, mask=None)
        return apply(tx, grads, tx.init(params), params)[0]

    assert_close(jpd.privacy.release(step(params))[0], expected)


def test_a_deferred_table_with_long_rows_is_read_with_its_noise():
    key, ids = jax.random.key(0), np.zeros((1, 400), np.int32)
    tx = jpd.lazy_dpsgd(1.0, 1.0, 1.0, key, expected_batch_size=1)
    params = jpd.privacy.defer(np.zeros((3, 500), np.float32), True, key)

    def read(params, index):
        loss = lambda t, i: (0 * index(t, i).sum(), index(t, i))
        return jpd.per_example_grad(loss, has_aux=True)(params, ids, mask=None)

    step = lambda p: first_step(tx, read(p, lambda t, i: t[1])[0], p)[0]
    ways = lambda t, i: t[i, 7], lambda t, i: t[i[0]]
    folded, plain = in_jit(
        lambda p: [read(p, x)[1] for x in ways], jax.jit(step)(params)
    )
    assert plain[0, 7] != 0
    assert_close(folded, np.full((1, 400), plain[0, 7]))


def test_long_rows_under_shard_map():
    loss, table, ids = long_rows("column")
    on_device = lambda t, i: jpd.pmean(jpd.grad(loss)(t, i[0]), "d")
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    expected = in_jit(jax.grad(lambda t: (loss(t, ids) + loss(t, ids // 3)) / 2), table)
    assert_close(jax.jit(mapped)(table, np.stack([ids, ids // 3])).to_dense(), expected)


@pytest.mark.optimized
def test_memory_stays_near_that_of_jax_grad():
    def total(grad, table, ids):
        sizes = jax.jit(grad).lower(table, ids).compile().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    stacked = lambda t, i: jnp.sin(t[jnp.arange(26), i]).sum()
    arguments = struct(26, 100_000, 16), np.zeros((256, 26), np.int32)
    with pytest.warns(UserWarning, match=r"in shape \(2600000, 16\)"):
        ours = total(jpd.grad(stacked), *arguments)
    assert ours < 2.1 * total(jax.grad(stacked), *arguments)

    bias = lambda b, i: jnp.sin(b[jnp.arange(12)[:, None, None], i]).sum()
    arguments = struct(12, 1023), np.zeros((512, 512), np.int32)
    assert total(jpd.grad(bias), *arguments) < 2 * total(jax.grad(bias), *arguments)

    arguments = struct(12, 1023), np.zeros((8, 128, 128), np.int32)
    each = lambda b, i: jpd.per_example_grad(bias)(b, i, mask=None)
    theirs = jax.vmap(jax.grad(bias), (None, 0))
    assert total(each, *arguments) < 2 * total(theirs, *arguments)


def test_a_branch_that_an_example_does_not_take_gives_it_no_nan():
    def loss(params, i):
        t, w = params
        root = lambda: jnp.sqrt((i - 2.0) * t[i] * w).sum()
        return lax.cond(i > 2, root, lambda: (t[i + 1] * w).sum())

    def total(params, ids):
        grads = jpd.per_example_grad(loss)(params, ids, mask=None)
        return dense(jpd.privacy.clipped_sum(grads, 100.0).sums)

    by_row = np.array([0, 1, 1, 1 + 1 / 2, 2**0.5 / 2, 0, 0, 0, 0])
    expected = np.outer(by_row, ONES[0]), np.full(4, by_row.sum())
    assert_close(in_jit(total, (ONES, ONES[0]), np.arange(5)), expected)


@pytest.mark.optimized
def test_a_cond_on_each_example_needs_no_memory_for_the_table():
    def loss(t, i):
        looped = lambda: lax.map(lambda j: t[j], i + jnp.arange(3)).sum()
        return lax.cond(i > 3, looped, lambda: (t[i + 1] ** 2).sum())

    def clipped(t, ids):
        return jpd.privacy.clipped_sum(jpd.per_example_grad(loss)(t, ids, mask=None), 1)

    assert temp_bytes(clipped, struct(10**6, 4), np.arange(8), donate=()) < 10**5


@jax.custom_vjp
def own_gather(t, i):
    return t[i]


own_gather.defvjp(
    lambda t, i: (t[i], (t, i)),
    lambda saved, g: (jnp.zeros_like(saved[0]).at[saved[1]].add(g), None),
)

N = 2**16
WARNED = {
    "pieces": ((N, 4), lambda t, i: t[jnp.tile(i, N)[:, None], i[None]], "small parts"),
    "one hot": ((N, 4), lambda t, i: jax.nn.one_hot(i, N) @ t, "dot_general"),
    "as many ids": ((N, 4), lambda t, i: (t - t.mean())[jnp.resize(i, N)], "reduce"),
    "transposed": ((4, N), lambda t, i: t.T[i], r"transpose.*\(65536, 4\)"),
    "columns": ((4, N), lambda t, i: t[:, i], r"\(65536, 4\)"),
    "mapped": ((2, N, 4), lambda t, i: jax.vmap(lambda x: x[i])(t), r"\(131072, 4\)"),
    "scanned": ((2, N, 4), lambda t, i: lax.map(lambda x: x[i], t), r"scan.*\(131072"),
    "a field": ((2, N, 4), lambda t, i: t[1][i], r"\(131072, 4\)"),
    "custom_vjp": ((N, 4), own_gather, "custom_vjp"),
    "windows": (
        (N, 4),
        lambda t, i: jax.vmap(lambda j: lax.dynamic_slice_in_dim(t, j, 16))(i),
        "gather",
    ),
    "adjacency": ((N, 4), lambda t, i: (jnp.eye(N) @ t)[i], "dot_general"),
    "one column": ((4 * N,), lambda t, i: (t - t.mean())[i], "reduce_sum"),
    "centred": ((N, 4), lambda t, i: (t - t.mean(0)[None])[i], "reduce_sum"),
    "carried": (
        (N, 4),
        lambda t, i: lax.scan(lambda t, j: (t * 0.9, t[j]), t, i)[1],
        "scan",
    ),
    "graph": ((N, 4), lambda t, i: t.at[i].add(t[i + 1])[i], "scatter"),
    "frozen": (
        (N, 4),
        lambda t, i: lax.stop_gradient(t)[::-1][i],
        "no gradient.*tables=",
    ),
    "unread": ((N, 4), lambda t, i: 1.0 * i, "not read.*tables="),
}


@pytest.mark.parametrize("name", WARNED)
def test_a_large_table_that_costs_all_of_itself_warns_once(name):
    shape, read, expected = WARNED[name]
    loss = lambda params, ids: read(params["table"], ids).sum()
    params = {"table": struct(*shape)}
    with pytest.warns(UserWarning, match=rf"params\['table'\].*{expected}") as caught:
        jax.eval_shape(jpd.grad(loss), params, np.arange(3))
    assert [warning.filename for warning in caught] == [__file__]
    jax.eval_shape(jpd.grad(loss, tables=False), params, np.arange(3))


def test_the_large_matrices_of_a_classifier_are_no_tables():
    class Classifier(nn.Module):
        @nn.compact
        def __call__(self, ids, numbers):
            x = nn.Embed(N, 512)(ids) + nn.Dense(512)(numbers)
            x = x + self.param("places", nn.initializers.zeros, (600, 512))[:1].sum(0)
            return nn.Dense(1000)(nn.relu(nn.Dense(512)(x)))

    def loss(params, ids, numbers):
        logits = Classifier().apply(params, ids, numbers)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()

    batch = np.arange(2000), np.ones((2000, 600), np.float32)
    with (
        warnings.catch_warnings(record=True) as caught,
        jax.numpy_rank_promotion("allow"),
    ):
        warnings.simplefilter("always")
        params = jax.eval_shape(Classifier().init, jax.random.key(0), *batch)
        jax.eval_shape(jpd.grad(loss), params, *batch)
        each = lambda *xs: jpd.per_example_grad(loss)(*xs, mask=None)
        jax.eval_shape(each, params, *batch)
    assert not caught


def test_small_tables_are_sparse_after_a_function_and_layers_stay_dense():
    def loss(p, ids, x):
        logits = (x @ p["kernel"] + p["bias"][None])[jnp.arange(3), ids]
        gates = p["large"] @ jnp.ones(512)
        halves = p["large"][:512].sum() * (gates[:512] * gates[512:]).sum()
        logits += jax.vmap(lambda x, i: (p["head"] @ x)[i])(x, ids)
        rows = (p["table"] @ p["projection"])[ids].sum() + jnp.exp(p["weight"])[ids]
        return (logits + rows).sum() + halves + p["places"][:4].sum()

    shapes = {"table": (100, 4), "weight": (100,), "projection": (4, 4), "bias": (9,)}
    shapes |= {
        "kernel": (5, 9),
        "large": (1024, 512),
        "places": (100, 4),
        "head": (32, 5),
    }
    params = {name: struct(*shape) for name, shape in shapes.items()}
    grads = jax.eval_shape(jpd.grad(loss), params, np.arange(3), struct(3, 5))
    assert {name for name in shapes if is_rows(grads[name])} == {"table", "weight"}


def test_a_layer_whose_output_is_indexed_keeps_its_factors():
    def clipped(params, x, y):
        loss = lambda params, x, y: (x @ params[0] + params[1])[y]
        grads = jpd.per_example_grad(loss)(params, x, y, mask=None)
        return jpd.privacy.clipped_sum(grads, 1.0)

    arguments = (struct(512, 1000), struct(1000)), struct(256, 512), np.arange(256)
    assert temp_bytes(clipped, *arguments, donate=()) < 10**7


def test_a_small_stacked_table_warns_if_many_examples_each_cost_it():
    each = jpd.per_example_grad(lambda t, i: t[jnp.arange(26), i].sum())
    ids = np.zeros((1024, 26), np.int32)
    with pytest.warns(UserWarning, match=r"each of 1024 examples.*\(26000, 8\)"):
        jax.eval_shape(lambda t: each(t, ids, mask=None), struct(26, 1000, 8))


RULE, FROZEN = jpd.rowwise_adagrad(0.1), {"a": True, "b": False}
FTRL = jpd.ftrl(0.1)
LABELS = {"a": "frozen", "b": "trained"}
FREEZERS = {
    "freeze": lambda tx: optax.chain(tx, optax.freeze(FROZEN)),
    "freeze first": lambda tx: optax.chain(optax.freeze(FROZEN), tx),
    "selective": lambda tx: optax.selective_transform(tx, freeze_mask=FROZEN),
    "partition": lambda tx: optax.partition(
        {"frozen": optax.set_to_zero(), "trained": tx}, LABELS
    ),
}


def product(params, ids):
    return (params["a"][ids] * params["b"][ids]).sum(), None


def step_bytes(loss, tx, **options):
    def step(params, state, ids):
        grads, aux = jpd.grad(loss, has_aux=True, **options)(params, ids)
        return *apply(tx, grads, state, params), aux

    params = {"a": struct(10**6, 16), "b": struct(10**6, 16)}
    shapes = params, jax.eval_shape(tx.init, params), np.arange(64)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*shapes).compile()
    assert "f32[1000000,16]{1,0} copy(" not in compiled.as_text()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.optimized
@pytest.mark.parametrize("name", FREEZERS)
def test_a_frozen_table_is_not_copied(name):
    assert step_bytes(product, FREEZERS[name](RULE)) < 10**6


@pytest.mark.parametrize(
    ("name", "may_skip"), [*((name, True) for name in FREEZERS), ("freeze", False)]
)
def test_a_frozen_table_keeps_every_row(name, may_skip):
    tx = FREEZERS[name](FTRL)
    tx = optax.apply_if_finite(tx, 1) if may_skip else tx
    grad = jpd.grad(product, has_aux=True)
    step = lambda params, ids: first_step(tx, grad(params, ids)[0], params)[0]
    new = in_jit(step, {"a": ONES, "b": ONES}, np.arange(1, 4))
    assert_identical(new["a"], ONES)
    assert np.flatnonzero(new["b"][:, 0] != 1).tolist() == [1, 2, 3]


def stopped(params, ids):
    return (lax.stop_gradient(params["a"])[ids] * params["b"][ids]).sum(), None


def with_a_metric(params, ids):
    return product(params, ids)[0], (params["a"][ids + 100] > 0).sum()


def with_a_stopped_metric(params, ids):
    return product(params, ids)[0], lax.stop_gradient(params["a"])[ids + 100].std()


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("loss", "tables"),
    [
        (stopped, None),
        (stopped, True),
        (with_a_metric, None),
        (with_a_stopped_metric, True),
    ],
)
def test_a_table_read_without_a_gradient_is_not_copied(loss, tables):
    assert step_bytes(loss, RULE, tables=tables) < 10**6


def in_a_carry(t, ids):
    def turn(carry, i):
        return (carry[0] + t[i].sum(), carry[1] + t[i + 4].sum()), None

    return lax.scan(turn, (0.0, 0.0), ids)[0]


UNREACHED = {
    "aux": lambda t, i: (t[i].sum(), t[i + 4].sum()),
    "stopped": lambda t, i: ((t[i] * lax.stop_gradient(t[i + 4])).sum(), None),
    "compared": lambda t, i: (jnp.where(t[i + 4] > 0, t[i], 0).sum(), None),
    "bag": lambda t, i: (t[i].sum(), jpd.lookup(t, i[None] + 4, combiner="sum")),
    "jit": lambda t, i: jax.jit(lambda t: (t[i].sum(), t[i + 4].sum()))(t),
    "scan": in_a_carry,
}


@pytest.mark.parametrize("name", UNREACHED)
def test_a_lookup_that_no_gradient_reaches_touches_no_row(name):
    def both(table, ids):
        ours, theirs = (
            grad(UNREACHED[name], has_aux=True)(table, ids)[0]
            for grad in (jpd.grad, jax.grad)
        )
        return first_step(FTRL, ours, table), theirs

    ours, grads = in_jit(both, ONES, np.arange(3))
    assert_close(ours, jit_first_step(FTRL, grads, ONES))
    assert_identical(ours[0][3:], ONES[3:])


def test_a_gradient_reaches_through_a_carry_that_the_loss_never_sees():
    def loss(t, ids):
        turn = lambda c, i: ((c[0] + c[1] ** 2, c[2], t[i].sum()), None)
        return lax.scan(turn, (0.0, t[8].sum(), t[ids[0] + 7].sum()), ids)[0][0]

    both = lambda *xs: (dense(jpd.grad(loss)(*xs)), jax.grad(loss)(*xs))
    assert_close(*in_jit(both, ONES, np.arange(5)))


@pytest.mark.parametrize(
    "read",
    [
        lambda t, i: t[i],
        lambda t, i: t[i[1]],
        lambda t, i: t[i[None]].sum(1),
        lambda t, i: (2 * t)[i],
    ],
)
def test_checkify_finds_a_stray_id_as_under_jax_grad(read):
    gradient = jpd.grad(lambda t, i: jnp.sin(read(t, i)).sum(), tables=True)
    checked = jax.jit(checkify.checkify(gradient, errors=checkify.index_checks))
    assert checked(ONES, np.array([1, 8, 1]))[0].get() is None
    assert "24" in checked(ONES, np.array([1, 24, 1]))[0].get()


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_debug_nans_passes_a_healthy_flax_embed(wrap):
    params = {"params": {"embedding": jnp.asarray(normal(0, 9, 4))}}
    loss = lambda params: (nn.Embed(9, 4).apply(params, np.array([1, 2, 1])) ** 2).sum()
    step = lambda params, grad=jpd.grad: first_step(RULE, grad(loss)(params), params)
    with jax.debug_nans():
        result = wrap(step)(params)
    assert_close(result, in_jit(lambda params: step(params, jax.grad), params))


def test_a_position_bias_costs_each_example_no_row_for_each_offset():
    loss = lambda bias, offsets: jnp.sin(bias[jnp.arange(4)[:, None], offsets]).sum()

    def clipped(bias, offsets):
        grads = jpd.per_example_grad(loss)(bias, offsets, mask=None)
        return jpd.privacy.clipped_sum(grads, 1.0)

    bias, offsets = np.ones((4, 64), np.float32), np.ones((256, 200), np.int32)
    assert (
        temp_bytes(clipped, bias, offsets, donate=()) < offsets.size * bias.nbytes / 4
    )
