import functools

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxopt_pd as jpd
from jaxopt_pd.privacy import defer, insecure_key, release
from tests.helpers import apply, assert_close, assert_identical, jit_apply, temp_bytes

KEY = jax.random.key(0)


def step(tx, loss, carry, ids):
    grads = jpd.per_example_grad(loss)(carry[0], ids, mask=None)
    return apply(tx, grads, carry[1], carry[0])


jitted = jax.jit(step, static_argnums=(0, 1))


def run(tx, loss, params, batches, state=None):
    carry = params, jax.jit(tx.init)(params) if state is None else state
    return functools.reduce(functools.partial(jitted, tx, loss), batches, carry)


def scan(tx, loss, carry, batches):
    return jax.lax.scan(lambda *xs: (step(tx, loss, *xs), None), carry, batches)[0]


def lazy(rate=1.0, clip=1.0, noise=1.0, factory=jpd.lazy_dpsgd):
    return factory(rate, clip, noise, KEY, expected_batch_size=1)


LAZY = lazy()


def flat(table, ids):
    return 0 * jpd.lookup(table, ids).sum()


def both_flat(tables, ids):
    return flat(tables[0], ids) + flat(tables[1], ids)


# Runs on this table and on these batches share their compiled steps.
ZEROS = jnp.zeros((2000, 4))


def reading(rows, steps):
    """Batches that each read the first so many rows."""
    return np.tile(np.arange(1000) % rows, (steps, 1, 1))


def assert_normal(samples, variance):
    samples = np.ravel(samples) / np.sqrt(variance)
    assert abs(samples.var() - 1) < 4 * np.sqrt(2 / samples.size)
    assert stats.kstest(samples, "norm").pvalue > 1e-3


STEPS = 100_000
SCHEDULES = {
    "constant": lambda step: 0.1 + 0 * step,
    "cosine": optax.warmup_cosine_decay_schedule(0.0, 0.5, 5000, STEPS),
    "exponential": optax.warmup_exponential_decay_schedule(0.0, 1.0, 100, 10_000, 0.3),
}


@jax.jit
def at_rates(rates, carry, batches):
    return scan(lazy(lambda step: rates[step]), flat, carry, batches)


@pytest.mark.optimized
@pytest.mark.parametrize("name", SCHEDULES)
def test_rows_read_always_once_and_never_get_all_their_noise(name):
    rates = np.float32(jax.jit(SCHEDULES[name])(np.arange(STEPS)))
    variances = np.float64(rates) ** 2
    # Row 1 is read always, the next 400 once each, and the last 400 never.
    ids = np.ones((STEPS, 1, 2), np.int32)
    ids[::250, 0, 1] = np.arange(2, 402)
    *early, last = np.split(ids, 10)
    params, cut = defer(jnp.zeros((802, 128)), True, KEY), STEPS * 9 // 10
    state = lazy(SCHEDULES[name]).init(params)
    for batches in early:
        params, state = at_rates(rates, (params, state), batches)
    late = params._replace(unpaid=jnp.zeros((802, 128)))
    model = np.asarray(release(at_rates(rates, (params, state), last)[0])[0])
    for rows in (model[1], model[2:402], model[402:]):
        assert_normal(rows, variances.sum())
    # The last steps are tiny beside the sum of those before, yet their noise is there.
    tail = np.asarray(release(at_rates(rates, (late, state), last)[0])[0])[1]
    assert_normal(tail, variances[cut - 1 :].sum())


@pytest.mark.parametrize("factory", [jpd.lazy_dpsgd, jpd.dpsgd])
def test_a_row_is_read_with_its_noise(factory):
    """A read halves the row, and so the noise that it should hold by then."""
    reads = [[0, 1, 2, 3, 4, 5, 6, 7], [6], []]
    ids = np.array([[[r if t in reads[r] else -1 for r in range(3)]] for t in range(8)])
    loss = lambda table, ids: (jpd.lookup(table, ids) ** 2).sum() / 4
    params = defer(jnp.zeros((3, 20_000)), factory is jpd.lazy_dpsgd, KEY)
    model = release(run(lazy(1.0, 1e4, 1e-4, factory), loss, params, ids)[0])[0]
    for row, steps in zip(np.asarray(model), reads, strict=True):
        variance = 0
        for t in range(8):
            variance = variance * (0.25 if t in steps else 1) + 1
        assert_normal(row, variance)
    assert_close(np.corrcoef(model), np.eye(3), 0, atol=0.03)


def test_without_noise_it_equals_dpsgd():
    model = nn.Sequential([nn.Embed(300, 4), nn.Dense(3)])
    ids = np.random.default_rng(0).integers(0, 20, (6, 5, 3))
    loss, params = (
        lambda p, i: jnp.sin(model.apply(p, i)).sum(),
        jax.jit(model.init)(KEY, ids[0]),
    )
    tables = jax.tree.map(lambda x: len(x) == 300, params)
    rate = optax.linear_schedule(0.3, 0.1, 4)
    ours = run(lazy(rate, noise=0.0), loss, defer(params, tables, KEY), ids)[0]
    theirs = run(lazy(rate, noise=0.0, factory=jpd.dpsgd), loss, params, ids)[0]
    assert_close(release(ours)[0], theirs)


def test_tables_and_other_leaves_get_independent_noise():
    params = defer([ZEROS] * 3, [True, True, False], KEY)
    model = np.hstack(release(run(LAZY, both_flat, params, reading(1000, 3))[0])[0])
    for rows in (model[:1000], model[1000:]):
        assert_close(
            np.cov(np.hstack([rows[1:], rows[:-1]]).T) / 3, np.eye(24), 0, 0.16
        )


def owing():
    return run(LAZY, flat, defer(ZEROS, True, KEY), reading(1, 4))


def test_every_read_in_a_step_sees_the_value_that_is_stored():
    params, state = owing()

    def loss(table, ids):
        rows = jnp.stack([table[ids[0]], *jnp.take(table, ids, axis=0)])
        return 0 * rows.sum(), rows

    ids = np.full((3, 2), 7)
    grads, seen = jax.jit(jpd.per_example_grad(loss, True))(params, ids, mask=None)
    stored = jit_apply(LAZY, grads, state, params)[0].unpaid[7]
    assert stored.all()
    assert_identical(seen, jnp.broadcast_to(stored, seen.shape))


def test_releasing_twice_and_in_mid_run():
    params, state = owing()
    first, params = release(params)
    again, params = release(params)
    assert_identical(again, first)
    ids = reading(1000, 9)
    last = release(run(LAZY, flat, params, ids, state)[0])[0]
    assert_normal(first, 4)
    assert_normal(last - first, 9)
    assert abs(np.corrcoef(first.ravel(), (last - first).ravel())[0, 1]) < 0.05


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        jnp.asarray,
        jnp.sum,
        lambda table: table[0],
        lambda table: jnp.ones(500) @ table,
        lambda table: jpd.lookup(table, [1]),
        lambda table: jnp.take(table, jnp.array([1]), axis=0),
        jax.jit(lambda table: table[jnp.array([1])]),
        jpd.grad(lambda table: table[jnp.array([1])].sum()),
        jax.grad(lambda table: table[jnp.array([1])].sum(), allow_int=True),
        lambda t: nn.Embed(500, 8).apply({"params": {"embedding": t}}, jnp.array([1])),
    ],
)
def test_an_unreleased_table_cannot_be_used(use):
    with pytest.raises(Exception, match="release"):
        use(defer(jnp.zeros((500, 8)), True, KEY))


@pytest.mark.parametrize(
    "after",
    [
        optax.scale(0.5),
        optax.trace(0.9),
        optax.add_decayed_weights(0.1),
        optax.clip_by_global_norm(1.0),
        jpd.sparse(optax.scale(0.5)),
        jpd.renorm_rows(1.0),
    ],
)
def test_a_chain_that_would_miss_the_noise_is_refused(after):
    params = defer(jnp.zeros((5, 2)), True, KEY)
    with pytest.raises((TypeError, ValueError), match="chained after lazy_dpsgd"):
        run(optax.chain(lazy(), after), flat, params, np.zeros((1, 1, 1), int))


def test_an_update_that_is_zeroed_changes_nothing():
    params, tx = owing()[0], optax.chain(lazy(), optax.set_to_zero())
    assert_identical(run(tx, flat, params, reading(9, 2))[0], params)


def test_stale_gradients_do_not_undo_noise():
    params, state = owing()
    grads = jax.jit(jpd.per_example_grad(flat))(params, np.arange(2000), mask=None)
    for _ in range(3):
        params, state = jit_apply(LAZY, grads, state, params)
    assert_normal(release(params)[0], 7)


@pytest.mark.optimized
@pytest.mark.parametrize(("wrap", "power"), [(jax.jit, 1), (jax.checkpoint, 2)])
def test_the_table_is_not_copied(wrap, power):
    grad = jpd.per_example_grad(wrap(lambda table, ids: (table[ids] ** power).sum()))
    step = lambda t, state, ids: apply(LAZY, grad(t, ids, mask=None), state, t)
    params = jax.eval_shape(lambda: defer(jnp.zeros((10**6, 4)), True, KEY))
    assert temp_bytes(step, params, LAZY.init(params), np.ones((9, 3), int)) < 10**5


def test_other_refusals():
    params, ids = defer(jnp.zeros((5, 2)), True, KEY), np.zeros((1, 1, 1), int)
    with pytest.raises(ValueError, match="reads all of it"):
        run(LAZY, lambda t, i: flat(t, i) + (t**2).sum(), params, ids)
    with pytest.raises(ValueError, match="only lazy_dpsgd"):
        run(lazy(factory=jpd.dpsgd), flat, params, ids)
    with pytest.raises(ValueError, match="from per_example_grad"):
        apply(lazy(), jnp.zeros((1, 5, 2)), lazy().init(params), params)
    with pytest.raises(TypeError, match="scaled or cast"):
        release(jax.tree.map(lambda x: x * 0.5, params))
    with pytest.raises(ValueError, match="already deferred"):
        defer(params, True, KEY)
    with pytest.raises(ValueError, match="at least float32"):
        defer(jnp.zeros((5, 2), jnp.bfloat16), True, KEY)


def test_tables_deferred_with_one_key_get_independent_noise():
    params = [*(defer(ZEROS, True, KEY) for _ in range(2)), ZEROS]
    params = run(LAZY, both_flat, params, reading(1000, 3))[0]
    first, second = (np.asarray(release(table)[0]) for table in params[:2])
    for rows in (slice(1000), slice(1000, None)):
        assert_normal((first - second)[rows], 6)


def test_a_second_defer_with_the_old_key_repeats_no_noise():
    model, state, ids = ZEROS, None, reading(1, 2)
    for _ in range(2):
        params, state = run(LAZY, flat, defer(model, True, KEY), ids, state)
        model = release(params)[0]
    assert_normal(model, 4)


def many(rate, noise, factory=jpd.lazy_dpsgd):
    return factory(rate, 1.0, noise, KEY, expected_batch_size=65_536)


def test_steps_that_round_away_alone_are_summed_first():
    loss, ids = lambda table, i: table[i].sum() / 10, np.arange(8192)[None] % 4
    table = jnp.full((100, 4), 1.5)
    ours = release(run(many(0.01, 0.0), loss, defer(table, True, KEY), ids)[0])[0]
    assert_close(
        np.asarray(ours)[:4] - 1.5, np.full((4, 4), -0.01 * 0.1 / 32), 0, atol=1e-7
    )
    assert_identical(ours, run(many(0.01, 0.0, jpd.dpsgd), loss, table, ids)[0])


@jax.jit
def in_large_batches(rate, params, batches):
    tx = many(lambda _: rate, 1.0)
    return scan(tx, flat, (params, tx.init(params)), batches)[0]


@pytest.mark.optimized
@pytest.mark.parametrize("rate", [0.001, 0.005, 0.1])
def test_noise_below_the_rounding_reaches_read_and_unread_rows_alike(rate):
    steps, params = 20_000, defer(jnp.full((64, 128), 1.5), True, KEY)
    ids = np.tile(np.arange(32), (steps, 1, 1))
    model = np.asarray(release(in_large_batches(rate, params, ids))[0])
    for rows in (model[:32], model[32:]):
        assert abs((rows - 1.5).std() / (rate / 65_536) / steps**0.5 - 1) < 0.04


def test_noise_too_small_to_hide_the_rounding_is_refused():
    params = defer(jnp.full((4, 2), 1.5), True)
    with pytest.raises(ValueError, match="noise that a step adds"):
        many(0.001, 1.0).init(params)
    plan = jpd.privacy.Plan(10**6, 65_536, 100, 10.0, 1e-7, 1.0, "rdp")
    peaking = lambda peak: optax.warmup_cosine_decay_schedule(0.0, peak, 10, 100)
    assert plan.spent(plan.lazy_dpsgd(peaking(0.1), 1.0).init(params)) == 0
    with pytest.raises(ValueError, match="noise that a step adds"):
        plan.lazy_dpsgd(peaking(0.001), 1.0).init(params)
    tx, ids = many(lambda _: 0.005, 1.0), np.zeros((4, 1, 1), int)
    params, state = run(tx, flat, defer(ZEROS + 1.5, True, KEY), ids)
    with pytest.raises(ValueError, match="noise that it is owed"):
        release(params)
    assert release(run(tx, flat, params, ids, state)[0])[0].std() > 0


@pytest.mark.parametrize("is_restored", [False, True])
def test_released_params_cannot_be_used_again(is_restored):
    params, state = owing()
    if is_restored:
        saved = flax.serialization.to_bytes(params)
        params = flax.serialization.from_bytes(params, saved)
    grad = lambda t: jpd.per_example_grad(flat)(t, np.ones(1, int), mask=None)
    step = lambda t: run(LAZY, flat, t, reading(2, 1), state)[0]
    step(params)
    model, settled = release(params)
    for use in (release, grad):
        with pytest.raises(ValueError, match="have been released"):
            use(params)
    with pytest.raises((RuntimeError, ValueError), match=r"been (deleted|released)"):
        step(params)
    assert_normal(model - params.unpaid, 4)
    assert_normal(release(step(settled))[0] - model, 1)


def test_a_secret_table_is_released_outside_jit_also_as_a_stack():
    params = defer(jnp.zeros((900, 11)), True)
    params = run(LAZY, flat, params, np.zeros((4, 1, 1), int))[0]
    with pytest.raises(ValueError, match="Call it outside"):
        jax.jit(release)(params)
    stack = jax.pmap(lambda _: params)(np.zeros(4))
    models, settled = release(stack)
    assert_close(models, np.stack([release(params)[0]] * 4))
    assert_identical(release(settled)[0], models)
    with pytest.raises(ValueError, match="have been released"):
        release(stack)


def test_a_table_grown_past_its_debts_is_refused():
    with pytest.raises(ValueError, match=r"9 rows, but .* the noise of 5"):
        release(defer(jnp.zeros(5), True, KEY)._replace(unpaid=jnp.zeros(9)))


def test_an_id_has_one_noise_in_a_long_batch_and_in_a_short_one():
    table = defer(jnp.zeros((900, 11)), True, insecure_key(0))
    table = run(LAZY, flat, table, np.zeros((1, 1, 1), int))[0]
    grad = jpd.per_example_grad(lambda t, i: (0.0, t[i]), has_aux=True)
    read = jax.jit(lambda ids: grad(table, ids, mask=None)[1])
    ids = np.random.default_rng(0).integers(0, 900, (600, 4))
    once = np.concatenate(list(map(read, np.arange(900).reshape(-1, 9))))
    assert_normal(once, 1)
    assert_close(read(ids), once[ids])


def test_adam_on_the_tower_is_privatize_and_then_a_partition():
    adam, settings = optax.adam(0.05), {"expected_batch_size": 10}
    groups = optax.partition({0: optax.sgd(0.1), 1: adam}, [0, 1])
    loss = lambda params, i: jnp.sin(params[0][i].sum() + params[1])

    @jax.jit
    def both(noise, ids):
        ours = jpd.lazy_dpsgd(0.1, 1.0, noise, KEY, dense=adam, **settings)
        theirs = optax.chain(jpd.privatize(1.0, noise, KEY, **settings), groups)
        params = [jnp.ones((9, 2)), jnp.zeros(())]
        deferred = defer(params, [True, False], KEY)
        deferred = scan(ours, loss, (deferred, ours.init(deferred)), ids)[0]
        plain = scan(theirs, loss, (params, theirs.init(params)), ids)[0]
        return release(deferred)[0], plain

    ids = np.arange(32).reshape(4, 8) % 5
    assert_close(*both(0.0, ids))
    ours, theirs = both(3e3, ids)  # The tower draws the same noise, which swamps all.
    assert_close(ours[1], theirs[1], 0, atol=1e-3)
    assert 30 < ours[0].std() < 90
