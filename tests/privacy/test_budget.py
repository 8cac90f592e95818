import dataclasses
import functools
import pickle

import dp_accounting as dp
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from scipy import stats

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical

KEY, SECRET = jax.random.key(0), np.arange(8, dtype=np.uint32)
PLAN = jpd.privacy.Plan(100, 10, 3, 1.0, 1e-5, 1.5)
IDS, MASK = np.arange(8) % 5, np.arange(8) < 6
NAMES = "privatize", "dpsgd", "lazy_dpsgd"
each_optimizer = pytest.mark.parametrize("name", NAMES)


def loss(params, i):
    return jnp.sin(params["table"][i].sum() + params["bias"])


def make(name, plan=PLAN, key=KEY, **options):
    if name == "privatize":
        return optax.chain(plan.privatize(1.0, key, **options), optax.sgd(0.1))
    options |= {"momentum": 0.9} if name == "dpsgd" else {}
    return getattr(plan, name)(0.1, 1.0, key, **options)


def start(name, tx, key=KEY):
    params = {"table": jnp.ones((9, 2)), "bias": jnp.zeros(())}
    params = jpd.privacy.defer(params, {"table": name == NAMES[2], "bias": False}, key)
    return params, tx.init(params)


def step(tx, params, state, mask=MASK):
    grads = jpd.per_example_grad(loss)(params, IDS, mask=mask)
    return apply(tx, grads, state, params)


def run(tx, carry, steps):
    jitted = jax.jit(functools.partial(step, tx))
    return functools.reduce(lambda carry, _: jitted(*carry), range(steps), carry)


@each_optimizer
def test_it_takes_the_plans_settings(name):
    class Unbound:
        settings = {"noise_multiplier": 1.5, "expected_batch_size": 10}  # noqa: RUF012

        def __getattr__(self, name):
            factory = functools.partial(getattr(jpd, name), **self.settings)
            return lambda *given, **options: factory(
                *given[:-1], key=given[-1], **options
            )

    bound, free = make(name), make(name, Unbound())
    assert_close(*(run(tx, start(name, tx), 3)[0] for tx in (bound, free)))


@each_optimizer
def test_it_stops_at_the_last_step_also_after_a_restore(name, tmp_path):
    tx = make(name)
    blank = start(name, tx)
    end, early = run(tx, blank, 3), run(tx, blank, 2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", early)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", blank)
    late = run(make(name, dataclasses.replace(PLAN)), restored, 18)
    assert (late[0]["bias"] == end[0]["bias"]) & (end[0]["bias"] != early[0]["bias"])
    if name == "lazy_dpsgd":
        assert_identical(tuple(late[0]["table"])[:3], tuple(end[0]["table"])[:3])
    else:
        assert_identical(late[0], end[0])
    with pytest.warns(UserWarning, match="ended after 3 steps.*at step 20"):
        assert PLAN.spent(late[1]) == PLAN.spent(end[1])
    with pytest.warns(UserWarning, match="ended after 3 steps.*at step 4"):
        step(tx, *end)


def gaussians(accountant, *phases):
    for noise, rate, steps in phases:
        event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
        accountant.compose(event, steps)
    return accountant


def test_spent_follows_the_steps_under_pmap_too():
    tx = make("dpsgd")
    carry = start("dpsgd", tx)
    assert PLAN.spent(carry[1]) == 0
    state = run(tx, carry, 2)[1]
    expected = gaussians(dp.pld.PLDAccountant(), (1.5, 0.1, 2)).get_epsilon(1e-5)
    for given in (state, jax.tree.map(lambda x: jnp.stack([x, x]), state)):
        assert PLAN.spent(given) == pytest.approx(expected, 0.01)
    with pytest.raises(ValueError, match="one run, got 2 that differ"):
        PLAN.spent(jax.tree.map(lambda *xs: jnp.stack(xs), state, carry[1]))
    with pytest.raises(ValueError, match="this plan's privatize"):
        PLAN.spent(optax.adam(0.1).init(0.0))


def test_another_plan_or_multiplier_does_not_pass():
    tx, longer = make("dpsgd"), make("dpsgd", dataclasses.replace(PLAN, steps=30))
    carry = pickle.loads(pickle.dumps(run(tx, start("dpsgd", tx), 1)))
    with pytest.raises(
        ValueError, match=r"this plan \(.*steps=30.*got that of .*steps=3,"
    ):
        run(longer, carry, 1)
    with pytest.raises(ValueError, match="steps=30"):
        saved = flax.serialization.to_bytes(carry)
        flax.serialization.from_bytes(start("dpsgd", longer), saved)
    with pytest.raises(ValueError, match="Go on with the plan's"):
        run(
            jpd.dpsgd(0.1, 1.0, 0.1, KEY, expected_batch_size=10, momentum=0.9),
            carry,
            1,
        )
    weaker = dataclasses.replace(PLAN, noise_multiplier=0.5)
    state = run(make("dpsgd", weaker), carry, 1)[1]
    assert PLAN.spent(state) == weaker.spent(state) > 3 * PLAN.spent(carry[1])


@pytest.mark.parametrize("key", [KEY, SECRET], ids=["jax", "secret"])
def test_the_state_resumes_the_batches_where_they_stopped(key):
    plan = dataclasses.replace(PLAN)
    tx = make("privatize", plan, key)
    state = run(tx, start("privatize", tx), 2)[1]
    assert_identical(list(plan.batches(state)), list(plan.batches(key))[2:])
    with pytest.raises(ValueError, match="is at step 2, got 1"):
        plan.batches(state, start=1)


def test_data_is_checked_and_indexed():
    plan, values = dataclasses.replace(PLAN), np.arange(100) * 2
    data = {"jax": jnp.array(values), "pandas": pd.Series(values, values[::-1])}
    both = zip(plan.batches(KEY, data=data), plan.batches(KEY), strict=True)
    for (batch, mask), (index, expected) in both:
        assert batch["jax"].tolist() == batch["pandas"].tolist() == (2 * index).tolist()
        assert_identical(mask, expected)
    with pytest.raises(ValueError, match=r"data\[1\].*each of 100 examples.*\(90,\)"):
        plan.batches(KEY, data=(values, jnp.zeros(90)))


def test_batches_without_their_mask_warn():
    plan = dataclasses.replace(PLAN)
    tx, _ = make("dpsgd", plan), plan.batches(KEY)
    with pytest.warns(UserWarning, match="grads have had no mask"):
        step(tx, *start("dpsgd", tx), mask=None)


@pytest.mark.parametrize("name", ["dpsgd", "lazy_dpsgd"])
def test_a_secret_key_gives_noise_of_the_right_size_and_all_its_words_count(name):
    def noise(key):
        tx = getattr(PLAN, name)(2.0, 1.0, key)
        params = jpd.privacy.defer(jnp.zeros((4000, 3)), name == NAMES[2], key)
        flat, state = jpd.per_example_grad(lambda t, i: 0 * t[i].sum()), tx.init(params)
        jitted = jax.jit(
            lambda p, s: apply(
                tx, flat(p, np.arange(2000), mask=np.ones(2000, bool)), s, p
            )
        )
        for _ in range(3):
            params, state = jitted(params, state)
        return np.asarray(jpd.privacy.release(params)[0]) / (0.3 * np.sqrt(3))

    first, second = noise(SECRET), noise(SECRET + (SECRET == 7))
    for rows in (first[:2000], first[2000:], (first - second) / np.sqrt(2)):
        assert stats.kstest(rows.ravel(), "norm").pvalue > 0.01


def test_kinds_of_key_are_not_mixed_in_silence():
    with pytest.raises(ValueError, match=r"of the kind that privacy\.defer was given"):
        start("lazy_dpsgd", make("lazy_dpsgd", key=SECRET), KEY)
    with pytest.warns(UserWarning, match="state holds a JAX key"):
        step(make("dpsgd", key=SECRET), *start("dpsgd", make("dpsgd")))
    with pytest.raises(TypeError, match=r"secret_key.*got uint32 of shape \(7,\)\.$"):
        make("dpsgd", key=SECRET[:7])


def test_adam_on_the_tower_is_privatize_and_then_a_partition():
    adam, settings = optax.adam(0.05), {"expected_batch_size": 10}
    groups = optax.partition({0: optax.sgd(0.1), 1: adam}, {"table": 0, "bias": 1})

    def both(noise, steps):
        lazy = jpd.lazy_dpsgd(0.1, 1.0, noise, KEY, dense=adam, **settings)
        dense = optax.chain(jpd.privatize(1.0, noise, KEY, **settings), groups)
        pairs = ("lazy_dpsgd", lazy), ("dpsgd", dense)
        return [jpd.privacy.release(run(x, start(n, x), steps)[0])[0] for n, x in pairs]

    assert_close(*both(0.0, 4))
    lazy, dense = both(30.0, 1)  # The tower draws the same noise under both.
    assert_close(lazy["bias"], dense["bias"])
    assert 0.15 < lazy["table"].std() < 0.45
    tx = make("lazy_dpsgd", dense=adam)
    assert len({float(run(tx, start(NAMES[2], tx), n)[0]["bias"]) for n in (3, 5)}) == 1


@pytest.mark.parametrize(
    "phases",
    [
        [(2.0, 0.01, 500), (1.0, 0.01, 500)],
        [(0.8, 0.001, 10_000), (4.0, 0.2, 30), (20.0, 1.0, 1)],
        [(5.0, 1.0, 2), (3.0, 1.0, 1)],
    ],
)
def test_a_run_in_phases(phases):
    noise, rate, steps = zip(*phases, strict=True)
    for name, peer in (
        ("pld", dp.pld.PLDAccountant()),
        ("rdp", dp.rdp.RdpAccountant()),
    ):
        given = {"sampling_rate": rate, "steps": np.array(steps), "accountant": name}
        spent = jpd.privacy.epsilon(list(noise), delta=1e-5, **given)
        assert spent == pytest.approx(gaussians(peer, *phases).get_epsilon(1e-5), 0.01)


def test_a_schedule_of_noise_is_rounded_on_the_safe_side():
    noise, run = np.linspace(2, 1.7, 200), {"sampling_rate": 0.05, "delta": 1e-5}
    peer = dp.rdp.RdpAccountant(np.arange(2, 40))
    exact = gaussians(peer, *((x, 0.05, 1) for x in noise)).get_epsilon(1e-5)
    spent = jpd.privacy.epsilon(noise, steps=1, accountant="rdp", **run)
    assert exact < spent < 1.02 * exact
    assert 0.8 * exact < jpd.privacy.epsilon(noise, steps=1, **run) < exact
    with pytest.raises(ValueError, match="may have 400 phases"):
        jpd.privacy.epsilon(np.geomspace(1, 100, 500), steps=1, **run)
    with pytest.raises(ValueError, match=r"one length, got the lengths \[2, 3\]"):
        jpd.privacy.epsilon([1, 2], steps=[1, 2, 3], **run)
    assert jpd.privacy.epsilon([1, 0], steps=1, **run) == np.inf


def test_an_example_that_is_clipped_twice_warns():
    plan = dataclasses.replace(PLAN)
    tx, (index, mask) = make("dpsgd", plan), next(plan.batches(KEY))
    params, state = start("dpsgd", tx)
    grad = lambda n: jpd.per_example_grad(loss)(
        params, index.repeat(n) % 9, mask=mask.repeat(n)
    )
    once = jpd.privacy.clipped_sum(grad(1), 1.0)
    tx.update(once, state, params)
    for grads in (grad(5), once + once):
        with pytest.warns(UserWarning, match="clipped twice"):
            tx.update(grads, state, params)


@pytest.mark.parametrize("has_table", [False, True])
def test_a_clipped_sum_is_not_summed_over_devices_by_hand(has_table):
    w, axis = jnp.ones(9), None if has_table else "d"
    tx = PLAN.dpsgd(0.1, 1.0, KEY, axis_name=axis)
    grad = jpd.per_example_grad(lambda w, i: w[i] if has_table else (w * i).sum())

    def step(ids):
        total = jpd.privacy.clipped_sum(grad(w, ids, mask=None), 1.0)
        return tx.update(jax.lax.psum(total, "d"), tx.init(w), w)[0]

    mesh = jax.sharding.Mesh(jax.devices(), "d")
    split = jax.shard_map(step, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
    with pytest.raises((TypeError, ValueError), match=r"lax\.psum"):
        split(IDS) if has_table else jax.pmap(step, "d")(IDS.reshape(4, 2))


def test_dense_pieces_add_up_in_a_loop():
    piece = lambda grads: jpd.privacy.clipped_sum(grads, 1.0)
    pieces, tx = jnp.ones((3, 2)), jpd.privatize(1.0, 0.0, KEY, expected_batch_size=1)
    total, _ = jax.lax.scan(lambda a, x: (a + piece(x), None), piece(pieces[0]), pieces)
    assert tx.update(total, tx.init(0.0), 0.0)[0] == 8


@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap])
def test_a_secret_key_is_not_made_a_constant(wrap):
    with pytest.raises(RuntimeError, match="Call it outside"):
        wrap(lambda _: jpd.privacy.secret_key())(np.zeros(2))


def test_a_plan_that_is_changed_warns():
    settings = {"num_examples": 99, "expected_batch_size": 9, "steps": 3}
    plan = jpd.privacy.plan(**settings, epsilon=1, delta=1e-5, accountant="rdp")
    assert dataclasses.replace(plan) == plan
    with pytest.warns(UserWarning, match="changed after its noise was found"):
        dataclasses.replace(plan, steps=30)
