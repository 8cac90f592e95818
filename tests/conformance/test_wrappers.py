"""A `SparseRows` is an ordinary pytree, so no wrapper changes a step."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_pd as jpd
from tests.conformance.registry import ENTRIES, ROWS, batch
from tests.helpers import apply, assert_close, assert_identical, is_rows, temp_bytes

zeros_like = functools.partial(jax.tree.map, jnp.zeros_like)


def blank(function, *inputs):
    return zeros_like(jax.eval_shape(function, *inputs))


def in_cond(function, flag, is_first):
    def wrapped(*inputs):
        branches = lambda: function(*inputs), lambda: blank(function, *inputs)
        return lax.cond(
            flag if is_first else ~flag, *branches[:: 1 if is_first else -1]
        )

    return wrapped


def in_scan(function, _):
    def wrapped(*inputs):
        stacked = jax.tree.map(lambda x: x[None], inputs)
        _, results = lax.scan(lambda _, xs: (None, function(*xs)), None, stacked)
        return jax.tree.map(lambda x: x[0], results)

    return wrapped


def in_while_loop(function, flag):
    def wrapped(*inputs):
        turn = lambda carry: (~carry[0], carry[1], function(*carry[1]))
        start = flag, inputs, blank(function, *inputs)
        return lax.while_loop(lambda carry: carry[0], turn, start)[2]

    return wrapped


def between(change):
    return lambda function, _: lambda *inputs: change(function(*change(inputs)))


# Each takes a function and a True that is not known, and gives an equal function.
WRAPPERS = {
    "jit": lambda function, _: jax.jit(function),
    "cond": functools.partial(in_cond, is_first=True),
    "cond, second": functools.partial(in_cond, is_first=False),
    "scan": in_scan,
    "while_loop": in_while_loop,
    "checkpoint": lambda function, _: jax.checkpoint(function),
    "tree.map": between(functools.partial(jax.tree.map, jnp.copy)),
    "device_put": between(jax.device_put),
}
KINDS = "ftrl", "bounded_chain", "average_weights", "ctr_optimizer", "dpsgd"
KINDS += ("lazy_dpsgd",)


def nestings(seed):
    """For each kind, deals all wrappers out at random to two steps."""
    rng = np.random.default_rng(seed)
    for name in KINDS:
        hands = rng.permutation(sorted(WRAPPERS)).reshape(2, -1).tolist()
        for hand, may_skip in zip(hands, (False, True), strict=True):
            places = hand[:1], hand[1:3], hand[3:]
            yield pytest.param(name, *places, may_skip, id="-".join([name, *hand]))


@pytest.mark.parametrize(
    ("name", "of_grad", "of_update", "of_both", "may_skip"), list(nestings(0))
)
def test_no_nesting_changes_a_step(name, of_grad, of_update, of_both, may_skip):
    entry = ENTRIES[name]
    tx, (params, state) = entry.make(), entry.baseline()

    def step(params, state, ids, y, flag):
        def wrap(function, names):
            return functools.reduce(lambda f, x: WRAPPERS[x](f, flag), names, function)

        def update(grads, extra):
            inner = wrap(lambda g, s, p, x: tx.update(g, s, p, **x), of_update)
            if not may_skip or entry.is_private:
                return inner(grads, state, params, extra)
            skipping = optax.apply_if_finite(
                optax.GradientTransformation(tx.init, lambda *xs: inner(*xs, extra)), 1
            )
            outer = skipping.init(params)._replace(inner_state=state)
            updates, outer = skipping.update(grads, outer, params)
            return updates, outer.inner_state

        inputs = wrap(entry.inputs, of_grad)
        both = wrap(lambda ids, y: update(*inputs(params, ids, y)), of_both)
        updates, new = both(ids, y)
        return optax.apply_updates(params, updates), new

    ids, y = batch(5)
    with jax.checking_leaks():
        after = jax.jit(step)(params, state, ids, y, True)
    assert_close(after, entry.jitted(tx)(params, state, ids, y))
    if "untouched" in entry.laws:
        rest = np.setdiff1d(np.arange(ROWS), ids)
        tables = jax.device_get((after[0], params))
        assert_identical(*([x[rest] for x in table] for table in tables))


TABLE, BAGS = jnp.ones((500, 32)), np.random.default_rng(0).integers(1, 99, (64, 10))


def loss(table, bags):
    return jnp.sin(jpd.lookup(table, bags, combiner="sum")).sum()


@pytest.mark.parametrize(
    "zeroed",
    [
        lambda g: optax.tree.zeros_like(g) + g,
        lambda g: lax.cond(g.values.sum() != 0, lambda: zeros_like(g), lambda: g),
        lambda g: jax.tree.map(lambda x: jnp.where(True, jnp.zeros_like(x), x), g),
    ],
)
def test_zeros_list_no_row(zeroed):
    tx = jpd.ftrl(0.1, warm_start=False)
    step = lambda t: apply(tx, zeroed(jpd.grad(loss)(t, BAGS)), tx.init(t), t)[0]
    assert_identical(jax.jit(step)(TABLE)[0], TABLE[0])


def test_a_gradient_and_its_update_have_one_form_that_takes_shardings():
    tx, table = jpd.rowwise_adagrad(bounds=(-1.0, 1.0)), TABLE.astype(jnp.bfloat16)
    grads = jax.jit(jpd.grad(loss))(table, BAGS)
    updates, _ = jax.jit(tx.update)(grads, tx.init(table), table)
    assert jax.tree.map(jax.typeof, grads).tree_flatten() == (
        jax.tree.map(jax.typeof, updates).tree_flatten()
    )
    assert [x.shape for x in jax.tree.leaves(grads)] == [(640,), (640, 32)]
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    split = jax.tree.map(lambda _: jax.NamedSharding(mesh, jax.P("d")), grads)
    to_dense = jax.jit(jpd.SparseRows.to_dense, in_shardings=(split,))
    assert_close(
        to_dense(jax.device_put(grads, split)),
        jax.jit(jpd.SparseRows.to_dense)(grads),
        1e-4,
    )


@pytest.mark.parametrize("is_skip_first", [False, True])
def test_either_branch_may_skip_a_step_of_the_show_click_table(is_skip_first):
    entry = ENTRIES["ctr_optimizer"]
    tx, (params, state) = entry.make(), entry.baseline()

    def step(is_bad):
        grads, extra = entry.inputs(params, *batch(5))
        update = lambda: jax.jit(tx.update)(grads, state, params, **extra)
        skip = lambda: (zeros_like(grads), state)
        branches = (is_bad, skip, update) if is_skip_first else (~is_bad, update, skip)
        updates, new = lax.cond(*branches)
        return optax.apply_updates(params, updates), new

    step = jax.jit(step)
    assert_identical(step(True), (params, state))
    assert_close(step(False), entry.jitted(tx)(params, state, *batch(5)))


def test_a_step_that_closes_over_a_gradient_leaks_no_tracer():
    tx, grads = jpd.sparse_adam(), jpd.grad(loss)(TABLE, BAGS)
    with jax.checking_leaks():
        for _ in range(2):
            new, _ = jax.jit(lambda t: apply(tx, grads, tx.init(t), t))(TABLE)
    densely = jax.jit(lambda t: apply(tx, jax.grad(loss)(t, BAGS), tx.init(t), t))
    assert_close(new, densely(TABLE)[0])


LARGE = jax.ShapeDtypeStruct((10**6, 128), jnp.float32)
MANY, RULE = np.zeros((2048, 40), np.int32), jpd.rowwise_adagrad_v2()
SMALL = 32e6  # A row for each id takes 42e6 bytes.


def bag_step(tx, table, state, bags):
    grads = jpd.grad(lambda tables: loss(tables[0], bags))([table])
    assert is_rows(grads[0])
    (table,), state = apply(tx, grads, state, [table])
    return table, state


@pytest.mark.parametrize("name", ["scan", "filter_jit", "chain", "partition"])
def test_a_step_on_bags_stays_small(name):
    tx = {
        "chain": optax.chain(optax.identity(), RULE, optax.identity()),
        "partition": optax.partition({0: RULE, 1: optax.adam(0.1)}, [0]),
    }.get(name, RULE)
    plain = functools.partial(bag_step, tx)
    step = {
        "scan": lambda table, state, bags: lax.scan(
            lambda carry, bags: (plain(*carry, bags), None),
            (table, state),
            jnp.stack([bags, bags + 1]),
        )[0],
        "filter_jit": eqx.filter_jit(plain),
    }.get(name, plain)
    assert temp_bytes(step, LARGE, jax.eval_shape(tx.init, [LARGE]), MANY) < SMALL
