"""No two runs of a plan share their noise, and no program holds its key."""

import dataclasses
import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from scipy import stats

import jaxopt_pd as jpd
from jaxopt_pd.privacy import defer, insecure_key, release, secret_key
from tests.helpers import apply, assert_identical
from tests.privacy.runs import KEY, NAMES, PLAN, batches, make, run, start

JAX_KEY = jax.random.key(0)


def key_in(state):
    return np.asarray(optax.tree.get(state, "key"))


def test_a_secret_key_is_256_bits_from_the_system(monkeypatch):
    assert len({secret_key().tobytes() for _ in range(9)}) == 9
    monkeypatch.setattr("secrets.token_bytes", lambda size: bytes(range(size)))
    assert secret_key().tobytes() == bytes(range(32))


@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap])
def test_a_secret_key_is_not_made_a_constant(wrap):
    with pytest.raises(RuntimeError, match="Call it outside"):
        wrap(lambda _: secret_key())(np.zeros(2))


@pytest.mark.parametrize("name", NAMES)
def test_each_init_has_a_fresh_secret_and_an_insecure_key_repeats(name):
    def trained(key, tx=None):
        carry = start(name, key, tx)
        return release(run(name, carry, batches(carry[1]))[0])[0]["table"]

    tx = make(name, key=None)
    assert (trained(None, tx) != trained(None, tx)).all()
    assert_identical(trained(insecure_key(5)), trained(insecure_key(5)))
    assert (trained(insecure_key(5)) != trained(insecure_key(5 + 2**32))).all()


def test_all_hosts_take_the_secret_of_the_first(monkeypatch):
    first = np.arange(8, dtype=np.uint32)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    broadcast = "jax.experimental.multihost_utils.broadcast_one_to_all"
    monkeypatch.setattr(broadcast, lambda _: first)
    assert_identical(key_in(PLAN.dpsgd(0.1, 1.0).init(0.0)), first)
    assert_identical(*(defer(jnp.zeros(3), True, key) for key in (None, first)))


@pytest.mark.parametrize("make_key", [lambda: None, secret_key])
def test_a_traced_init_gives_shapes_and_no_secret_and_no_run(make_key):
    programs = set()
    for _ in range(2):
        key = make_key()
        begin = jax.jit(functools.partial(start, "lazy_dpsgd", key))
        programs.add(begin.lower().as_text())
    assert len(programs) == 1
    blank, real = begin(), start("lazy_dpsgd", key)
    assert jax.tree.map(jnp.shape, blank) == jax.tree.map(jnp.shape, real)
    after = run("lazy_dpsgd", blank, batches(real[1]))
    assert_identical(after[0], blank[0])
    for ask, state in ((PLAN.batches, blank[1]), (PLAN.spent, after[1])):
        with pytest.raises(ValueError, match=r"Call tx\.init outside"):
            ask(state)


def test_a_trace_keeps_a_key_that_is_insecure_or_an_argument():
    init = lambda key: PLAN.privatize(1.0, key).init(0.0)
    assert_identical(key_in(jax.jit(lambda: init(KEY))()), KEY)
    assert_identical(key_in(jax.jit(init)(key := secret_key())), key)


def test_tables_deferred_in_a_trace_take_their_secret_from_the_optimizer():
    def noise():
        params = jax.jit(lambda: start("lazy_dpsgd", None)[0])()
        state = make("lazy_dpsgd", key=None).init(params)
        nothing = [(ids * 0, mask & False) for ids, mask in batches(state)]
        return release(run("lazy_dpsgd", (params, state), nothing)[0])[0]["table"]

    assert (noise() != noise()).all()


def test_one_secret_key_serves_one_run():
    key = secret_key()
    carry = start("dpsgd", key)
    assert_identical(batches(carry[1]), batches(key))
    saved = flax.serialization.to_bytes(run("dpsgd", carry, batches(key)[:1]))
    target = jax.eval_shape(lambda: start("dpsgd", key))
    assert len(batches(flax.serialization.from_bytes(target, saved)[1])) == 2
    with pytest.raises(ValueError, match="has served another run"):
        start("dpsgd", key)


@pytest.mark.parametrize("key", [JAX_KEY, jax.random.PRNGKey(0), KEY[:7], 0])
def test_a_plan_refuses_other_keys(key):
    uses = [functools.partial(make, name, PLAN) for name in NAMES]
    uses += [PLAN.batches, lambda k: PLAN.user_batches(k, range(100), max_examples=1)]
    for use in uses:
        with pytest.raises(
            TypeError, match=r"insecure_key\(seed\).*of shape \(\d?,?\)\. A plan"
        ):
            use(key)


def test_other_bad_keys():
    with pytest.raises(ValueError, match=r"Leave out the key of privacy\.defer"):
        start("lazy_dpsgd", JAX_KEY, make("lazy_dpsgd"))
    with pytest.raises(TypeError, match="key must be"):
        jpd.dpsgd(0.1, 1.0, 1.0, None, expected_batch_size=1)
    with pytest.raises(ValueError, match="seed must be"):
        insecure_key(-1)


def test_a_run_that_was_stored_with_a_jax_key_trains_on(tmp_path):
    def with_jax_keys(tree):
        is_key = lambda x: (x.shape, x.dtype) == ((8,), np.uint32)
        return jax.tree.map(lambda x: x[:2] if is_key(x) else x, tree)

    old = with_jax_keys(run("lazy_dpsgd", start("lazy_dpsgd"), batches()[:1]))
    blank = start("lazy_dpsgd", None)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", old)
        checkpointer.wait_until_finished()
        assert_identical(
            checkpointer.restore(tmp_path / "step", with_jax_keys(blank)), old
        )
    carry = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(old))
    with pytest.warns(UserWarning, match="state holds a JAX key"):
        params, state = run("lazy_dpsgd", carry, batches(carry[1]))
    assert params["bias"] != old[0]["bias"]
    assert PLAN.spent(state) == jpd.privacy.epsilon(
        1.5, sampling_rate=0.1, steps=3, delta=1e-5
    )


@pytest.mark.parametrize("name", ["dpsgd", "lazy_dpsgd"])
def test_a_long_key_gives_noise_of_the_right_size_and_all_its_words_count(name):
    make = lambda key: getattr(jpd, name)(2.0, 1.0, 1.5, key, expected_batch_size=10)
    flat = jpd.per_example_grad(lambda t, i: 0 * t[i].sum())
    step = jax.jit(
        lambda p, s: apply(make(KEY), flat(p, np.arange(2000), mask=None), s, p)
    )

    def noise(key):
        params = defer(jnp.zeros((4000, 3)), name == "lazy_dpsgd", key)
        state = make(key).init(params)
        for _ in range(3):
            params, state = step(params, state)
        return np.asarray(release(params)[0]) / (0.3 * np.sqrt(3))

    first, second = noise(KEY), noise(insecure_key(2**32))
    for rows in (first[:2000], first[2000:], (first - second) / np.sqrt(2)):
        assert stats.kstest(rows.ravel(), "norm").pvalue > 0.01


def test_a_second_run_of_one_plan_warns_and_a_resumed_one_does_not():
    plan, params = dataclasses.replace(PLAN), jnp.zeros(())
    tx = plan.dpsgd(0.1, 1.0)
    first = tx.init(params)
    plan.batches(first)
    plan.batches(jax.device_get(first))
    with pytest.warns(UserWarning, match="spends the whole budget again"):
        plan.batches(tx.init(params))
    with pytest.warns(UserWarning, match="A plan has no epochs"):
        assert not list(plan.batches(KEY, start=plan.steps))


def test_printing_a_state_does_not_show_its_key():
    bare = jpd.dpsgd(0.1, 1.0, 1.0, secret_key(), expected_batch_size=1)
    for tx in bare, PLAN.dpsgd(0.1, 1.0):
        state = tx.init(jnp.zeros(()))
        assert "count=0" in str(state) and str(key_in(state).max()) not in str(state)
