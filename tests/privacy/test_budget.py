"""A plan's optimizers keep to its settings, its batches and its end."""

import dataclasses
import functools
import pickle

import dp_accounting as dp
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxopt_pd as jpd
from jaxopt_pd.privacy import clipped_sum
from tests.helpers import apply, assert_close, assert_identical
from tests.privacy.runs import (
    IDS,
    KEY,
    NAMES,
    PLAN,
    batches,
    loss,
    make,
    run,
    start,
    step,
)

each_optimizer = pytest.mark.parametrize("name", NAMES)
BATCHES = batches()
(INDEX, MASK), GRAD = BATCHES[0], jpd.per_example_grad(loss)
MESH = jax.sharding.Mesh(jax.devices(), "d")


@each_optimizer
def test_it_takes_the_plans_settings(name):
    class Unbound:
        def __getattr__(self, name):
            bare = functools.partial(getattr(jpd, name), expected_batch_size=10)
            return lambda *given, **options: bare(*given[:-1], 1.5, KEY, **options)

    tx = make(name, Unbound())
    free, bare_step = start(name, tx=tx), jax.jit(functools.partial(step, tx))
    for batch in BATCHES:
        free = bare_step(*free, *batch)
    assert_close(run(name, start(name), BATCHES)[0], free[0])


@each_optimizer
def test_it_stops_at_the_last_step_also_after_a_restore(name):
    early, end = (run(name, start(name), BATCHES[:n]) for n in (2, 3))
    saved = flax.serialization.to_bytes(early)
    restored = flax.serialization.from_bytes(start(name, None), saved)
    late = run(name, restored, BATCHES[2:] * 18)
    assert_identical(late[0], end[0])
    assert end[0]["bias"] != early[0]["bias"]
    with pytest.warns(UserWarning, match="ended after 3 steps.*at step 20"):
        assert PLAN.spent(late[1]) == PLAN.spent(end[1])


def test_spent_follows_the_steps_under_pmap_too():
    carry = start("dpsgd")
    assert PLAN.spent(carry[1]) == 0
    state = run("dpsgd", carry, BATCHES[:2])[1]
    event = dp.PoissonSampledDpEvent(0.1, dp.GaussianDpEvent(1.5))
    expected = dp.pld.PLDAccountant().compose(event, 2).get_epsilon(1e-5)
    for given in (state, jax.tree.map(lambda x: jnp.stack([x, x]), state)):
        assert PLAN.spent(given) == pytest.approx(expected, 0.01)
    with pytest.raises(ValueError, match="one run, got 2 that differ"):
        PLAN.spent(jax.tree.map(lambda *xs: jnp.stack(xs), state, carry[1]))
    with pytest.raises(ValueError, match="this plan's privatize"):
        PLAN.spent(optax.adam(0.1).init(0.0))


def test_another_plan_or_multiplier_does_not_pass():
    longer = make("dpsgd", dataclasses.replace(PLAN, steps=30))
    bare = jpd.dpsgd(0.1, 1.0, 0.1, KEY, expected_batch_size=10, momentum=0.9)
    carry = pickle.loads(pickle.dumps(run("dpsgd", start("dpsgd"), BATCHES[:1])))
    for tx, message in (
        (longer, r"this plan \(.*steps=30.*got that of .*steps=3,"),
        (bare, "Go on with plan.dpsgd"),
    ):
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(functools.partial(step, tx), *carry, *BATCHES[1])
    with pytest.raises(ValueError, match="steps=30"):
        saved = flax.serialization.to_bytes(carry)
        flax.serialization.from_bytes(start("dpsgd", tx=longer), saved)
    weaker = dataclasses.replace(PLAN, noise_multiplier=0.625)
    state = jax.jit(step, static_argnums=0)(make("dpsgd", weaker), *carry, *BATCHES[1])[
        1
    ]
    assert PLAN.spent(state) == weaker.spent(state) > 3 * PLAN.spent(carry[1])


def test_the_state_resumes_the_batches_where_they_stopped():
    state = run("dpsgd", start("dpsgd"), BATCHES[:2])[1]
    assert_identical(batches(state), BATCHES[2:])
    with pytest.raises(ValueError, match="is at step 2, got 1"):
        PLAN.batches(state, start=1)


def test_the_batches_of_an_equal_plan_serve():
    twin = pickle.loads(pickle.dumps(dataclasses.replace(PLAN)))
    carry = start("dpsgd", None)
    state = run("dpsgd", carry, batches(carry[1], twin))[1]
    assert PLAN.spent(state) == twin.spent(state) > 0.5


def lines(order):
    return tuple(x[np.array(order)] for x in BATCHES[1])


WRONG = {
    "the last one again": BATCHES[0],
    "the next one": BATCHES[2],
    "another run's": batches(jpd.privacy.insecure_key(1))[1],
    "a larger one": batches(plan=dataclasses.replace(PLAN, expected_batch_size=20))[1],
    "a line twice, in place of padding": lines([*range(31), 0]),
    "half of it twice": lines([*range(16)] * 2),
    "halves of two": jax.tree.map(lambda a, b: np.r_[a[:16], b[16:]], *BATCHES[1:]),
    "ones in its form": (BATCHES[1][0], jax.tree.map(np.ones_like, BATCHES[1][1])),
}


@each_optimizer
def test_under_jit_a_wrong_batch_changes_nothing_and_halts_the_run(name):
    before = run(name, start(name), BATCHES[:1])
    is_own = lambda node: hasattr(node, "plan")
    rest = lambda carry: [x for x in jax.tree.leaves(carry, is_own) if not is_own(x)]
    for batch in WRONG.values():
        after = run(name, before, [batch, *BATCHES[1:]])
        assert_identical(rest(after), rest(before))
        restored = flax.serialization.from_bytes(
            before, flax.serialization.to_bytes(after)
        )
        for ask in (PLAN.spent, PLAN.batches):
            with pytest.raises(ValueError, match="halted at step 1"):
                ask(restored[1])
    shuffled = run(name, before, [lines(range(31, -1, -1))])
    assert_close(shuffled, run(name, before, BATCHES[1:2]))


def test_outside_jit_a_wrong_batch_raises():
    tx, (params, state) = make("dpsgd"), start("dpsgd")
    total = jax.jit(lambda ids, mask: clipped_sum(GRAD(params, ids, mask=mask), 1.0))
    pieces = [
        total(*x) for x in zip(INDEX.reshape(2, -1), MASK.reshape(2, -1), strict=True)
    ]
    for wrong in (pieces[:1], pieces * 2, pieces[:1] * 2, pieces + pieces[1:]):
        with pytest.raises(
            ValueError, match="not those of the plan's batch for step 0"
        ):
            tx.update(sum(wrong), state, params)
    whole = run("dpsgd", (params, state), BATCHES[:1])
    assert_close(apply(tx, sum(pieces), state, params), whole)
    halted, ended = (run("dpsgd", whole, x)[1] for x in (BATCHES, BATCHES[1:]))
    with pytest.raises(ValueError, match="halted at step 1"):
        tx.update(sum(pieces), halted, params)
    with pytest.warns(UserWarning, match="ended after 3 steps.*at step 4"):
        tx.update(sum(pieces), ended, params)


def vmapped(params):
    return jax.vmap(jax.grad(loss), (None, 0))(params, INDEX)


def replaced(params):
    grads = GRAD(params, INDEX, mask=MASK)
    return grads | {"bias": grads["bias"] - grads["bias"].mean()}


@pytest.mark.parametrize(
    ("grads", "extra"),
    [
        (lambda p: GRAD(p, IDS, mask=np.ones(100, bool)), {}),
        (lambda p: GRAD(p, INDEX, mask=None), {}),
        (lambda p: GRAD(p, INDEX, mask=np.asarray(MASK)), {}),
        (lambda p: GRAD(p, INDEX, mask=MASK | True), {}),
        (vmapped, {"mask": MASK}),
        (replaced, {"mask": MASK}),
        (lambda p: clipped_sum(replaced(p), 1.0, mask=MASK), {}),
        (lambda p: clipped_sum(vmapped(p), 1.0), {}),
    ],
)
def test_what_shows_no_batch_is_refused_under_jit_too(grads, extra):
    update = lambda params, state: make("dpsgd").update(
        grads(params), state, params, **extra
    )
    with pytest.raises(ValueError, match=r"with the mask that plan\.batches gave"):
        jax.eval_shape(update, *start("dpsgd"))


def test_the_mask_may_come_later_and_leave_more_out():
    tx, carry = make("dpsgd"), start("dpsgd")

    @jax.jit
    def each_way(params, state):
        unmasked, total = GRAD(params, INDEX, mask=None), vmapped(params)
        return (
            apply(tx, unmasked, state, params, mask=MASK),
            apply(tx, clipped_sum(total, 1.0, mask=MASK), state, params),
        )

    assert_close(each_way(*carry), [run("dpsgd", carry, BATCHES[:1])] * 2)
    empty = [(ids, mask & False) for ids, mask in BATCHES]
    other = [(ids * 0, mask & (ids < 0)) for ids, mask in BATCHES]
    first, second = (run("dpsgd", carry, x) for x in (empty, other))
    assert_identical(first, second)
    assert PLAN.spent(first[1]) > 0.5


def test_leaves_from_lines_in_two_orders_halt_the_run():
    @jax.jit
    def update(params, state):
        ahead, back = (GRAD(params, INDEX[::n], mask=MASK[::n]) for n in (1, -1))
        return make("dpsgd").update(ahead | {"bias": back["bias"]}, state, params)[1]

    with pytest.raises(ValueError, match="halted at step 0"):
        PLAN.spent(update(*start("dpsgd")))


def test_a_scan_over_stacked_batches():
    body = lambda carry, batch: (step(make("dpsgd"), *carry, *batch), None)
    stacked = tuple(map(np.stack, zip(*BATCHES, strict=True)))
    ended = jax.lax.scan(body, start("dpsgd"), stacked)[0]
    assert_close(ended, run("dpsgd", start("dpsgd"), BATCHES))


def on_devices(where, function):
    if where == "shard_map":
        specs = P(), P(), P("d"), P("d")
        split = jax.jit(
            jax.shard_map(function, mesh=MESH, in_specs=specs, out_specs=P())
        )
        return lambda carry, batch: split(
            *carry, *jax.device_put(batch, jax.NamedSharding(MESH, P("d")))
        )
    split = jax.pmap(function, axis_name="d", in_axes=(None, None, 0, 0))
    return lambda carry, batch: jax.tree.map(
        lambda x: np.asarray(x)[3], split(*carry, *(x.reshape(4, -1) for x in batch))
    )


@pytest.mark.parametrize("where", ["shard_map", "pmap"])
def test_a_split_batch_needs_its_axis_name(where):
    named, unnamed = (
        on_devices(where, functools.partial(step, make("dpsgd", axis_name=axis)))
        for axis in ("d", None)
    )
    carry = start("dpsgd")
    assert_close(named(carry, BATCHES[0]), run("dpsgd", carry, BATCHES[:1]))
    with pytest.raises(ValueError, match="halted at step 0"):
        PLAN.spent(named(carry, tuple(np.tile(x[:8], 4) for x in BATCHES[0]))[1])
    with pytest.raises(ValueError, match="axis_name="):
        PLAN.spent(unnamed(carry, BATCHES[0])[1])


def test_a_batch_that_vmap_splits_halts_the_run():
    split = jax.vmap(functools.partial(step, make("dpsgd")), (None, None, 0, 0))
    _, states = jax.jit(split)(*start("dpsgd"), INDEX.reshape(4, 8), MASK.reshape(4, 8))
    with pytest.raises(ValueError, match="halted at step 0"):
        PLAN.spent(states)


def test_data_around_the_noise_is_refused_even_if_it_may_be_unused():
    def update(tx, params, state):
        return tx.update(GRAD(params, INDEX, mask=MASK), state, params, labels=IDS)

    carry, public = start("dpsgd"), make("dpsgd", public=("labels",))
    assert jax.eval_shape(functools.partial(update, public), *carry)[0].keys() == {
        "table",
        "bias",
    }
    with pytest.raises(ValueError, match=r'public=\("labels",\)'):
        jax.eval_shape(functools.partial(update, make("dpsgd")), *carry)
