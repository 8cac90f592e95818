import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax import P

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical, temp_bytes

KEY, SECRET = jax.random.key(0), jpd.privacy.insecure_key(0)
RNG = np.random.default_rng(0)
COUNTS = np.append(RNG.integers(1, 6, 39), 12)
OWNER = RNG.permutation(np.arange(40).repeat(COUNTS))


def plan(users=40, batch=10, steps=3000, noise=1.0):
    return jpd.privacy.Plan(users, batch, steps, 500.0, 1e-5, noise, "rdp")


def test_users_are_poisson_and_their_examples_a_fair_sample():
    batches = list(plan().user_batches(SECRET, OWNER, max_examples=4))
    assert len({index.shape for index, _ in batches}) <= 4
    chosen, drawn = [], []
    for index, mask in batches:
        mask = np.asarray(mask)
        assert (index.dtype, index.shape[1], len(index) % 8) == (np.int32, 4, 0)
        assert not index[~mask].any()
        users = OWNER[index[mask[:, 0], 0]]
        assert (OWNER[index[mask]] == users.repeat(COUNTS[users].clip(max=4))).all()
        chosen.append(np.bincount(users, minlength=40))
        drawn.append(np.bincount(index[mask], minlength=len(OWNER)))
    assert np.max(chosen) == np.max(drawn) == 1
    assert_close(np.cov(np.transpose(chosen)), np.eye(40) * 0.1875, 0, atol=0.018)
    chance = 0.25 * np.minimum(4 / COUNTS[OWNER], 1)
    assert_close(np.mean(drawn, 0), chance, 0, atol=0.03)


@pytest.mark.parametrize("size", [2, 100_000])
def test_a_sample_of_most_of_a_users_examples_has_no_repeats_and_no_bias(size):
    count, steps = size * 5 // 2, 1000 if size == 2 else 2
    own = plan(users=1, batch=1, steps=steps, noise=10.0)
    batches = own.user_batches(
        SECRET, np.ones(count, int), max_examples=size, multiple_of=1
    )
    samples = np.sort([index[0] for index, _ in batches])
    assert np.diff(samples).all()
    fifths = np.bincount(samples.ravel() * 5 // count) / samples.size
    assert_close(fifths, np.full(5, 0.2), 0, atol=samples.size**-0.5)


def test_ids_may_be_text_or_wide_and_a_run_resumes():
    for names in (
        OWNER.astype(np.uint64) << 40,
        [f"user {x}" for x in OWNER],
        -OWNER - 2,
    ):
        whole = list(plan(steps=5).user_batches(SECRET, names, max_examples=3))
        for index, mask in whole:
            assert (OWNER[index] == OWNER[index[:, :1]])[mask].all()
        rest = plan(steps=5).user_batches(SECRET, names, max_examples=3, start=3)
        assert_identical(list(rest), whole[3:])


@pytest.mark.parametrize(
    ("users", "message"),
    [
        (OWNER[OWNER > 0], "num_examples, 40, got 39"),
        ([*OWNER.tolist(), None], f"none or -1 for example {len(OWNER)}"),
        (OWNER - 1, "none or -1"),
        (OWNER[:, None], "Pass one column"),
    ],
)
def test_bad_users(users, message):
    with pytest.raises(ValueError, match=message):
        plan().user_batches(SECRET, users, max_examples=2)


class Model(nn.Module):
    rows: int = 50

    @nn.compact
    def __call__(self, ids):
        table = nn.Embed(self.rows, 8)
        x = table(ids[0]) + jpd.lookup(table.embedding, ids[1:], combiner="mean")
        return nn.Dense(1)(jnp.tanh(nn.Dense(64)(nn.Dense(64)(x))))[0]


def loss(params, ids, y, model=Model()):  # noqa: B008
    return (model.apply(params, ids) - y) ** 2


IDS, Y = RNG.integers(0, 9, (8, 3, 5)), np.float32(RNG.normal(size=(8, 3)))
MASK = np.array(
    [[0, 1, 1], [1, 1, 1], [0, 0, 0], *[[1, 0, 0], [1, 0, 1]] * 2, [1, 1, 1]], bool
)
PARAMS = jax.tree.map(
    lambda x: jnp.asarray(np.float32(RNG.normal(size=x.shape) / np.sqrt(len(x)))),
    jax.eval_shape(Model().init, KEY, IDS[0, 0]),
)
TABLES = jax.tree.map(lambda x: x.shape == (50, 8), PARAMS)


@functools.cache
def by_hand(clip):
    each = jax.vmap(jax.vmap(jax.grad(loss), (None, 0, 0)), (None, 0, 0))
    weights = MASK / np.maximum(MASK.sum(1, keepdims=True), 1)
    grads = jax.tree.leaves(jax.jit(each)(PARAMS, IDS, Y))
    means = [np.einsum("ue,ue...->u...", weights, np.float64(x)) for x in grads]
    norms = np.sqrt(sum((x.reshape(len(x), -1) ** 2).sum(1) for x in means))
    assert (norms > clip).any() and (norms[norms > 0] < clip).any()
    totals = (np.tensordot(clip / np.maximum(norms, clip), x, 1) for x in means)
    return [
        np.float64(w) - x for w, x in zip(jax.tree.leaves(PARAMS), totals, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("dpsgd", "pmap"),
        ("lazy_dpsgd", "jit"),
        ("lazy_dpsgd", "shard_map"),
    ],
)
def test_each_users_mean_is_clipped_as_one(name, where):
    axis = None if where == "jit" else "d"
    tx = getattr(jpd, name)(1.0, 5.0, 0.0, KEY, expected_batch_size=1, axis_name=axis)
    params = jpd.privacy.defer(PARAMS, TABLES if name != "dpsgd" else False, KEY)

    def step(params, ids, y, mask):
        grads = jpd.per_user_grad(loss)(params, ids, y, mask=mask)
        return apply(tx, grads, tx.init(params), params)[0]

    batch = IDS, np.where(MASK, Y, np.nan), MASK
    if where == "pmap":
        batch = [x.reshape(4, 2, *x.shape[1:]) for x in batch]
        stack = jax.pmap(step, "d", in_axes=(None, 0, 0, 0))(params, *batch)
        params = jax.tree.map(lambda x: np.asarray(x)[3], stack)
    else:
        mesh, specs = jax.sharding.Mesh(jax.devices(), "d"), (P(), *[P("d")] * 3)
        split = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P())
        params = jax.jit(split if axis else step)(params, *batch)
    assert_close(jpd.privacy.release(params)[0], by_hand(5.0), 1e-3)


def test_a_user_with_500_examples_moves_the_sum_by_the_clip():
    tx = jpd.privatize(0.01, 0.0, KEY, expected_batch_size=1)
    ids, y = RNG.integers(0, 50, (1, 500, 5)), np.full((1, 500), 9, np.float32)

    @jax.jit
    def moved(params, ids, y):
        grads = jpd.per_user_grad(loss)(params, ids, y, mask=None)
        return optax.tree.norm(tx.update(grads, tx.init(params), params)[0])

    assert 0.0099 < float(moved(PARAMS, ids, y)) < 0.01001


@pytest.mark.optimized
def test_a_lazy_step_takes_the_memory_of_the_batch():
    tx = plan().lazy_dpsgd(0.1, 1.0, SECRET, dense=optax.adam(0.1))
    _, mask = next(plan().user_batches(SECRET, OWNER, max_examples=3))

    def needs(rows):
        def step(params, state, mask):
            grad = jpd.per_user_grad(lambda *xs: loss(*xs, Model(rows)))
            return apply(tx, grad(params, IDS, Y, mask=mask), state, params)

        make = lambda: jpd.privacy.defer(
            Model(rows).init(KEY, IDS[0, 0]), TABLES, SECRET
        )
        params = jax.eval_shape(make)
        return temp_bytes(step, params, jax.eval_shape(tx.init, params), mask[:8])

    assert needs(10**7) < 2 * 10**6


def test_aux_and_bad_calls():
    with_aux = jpd.per_user_grad(lambda *xs: (loss(*xs), xs[2]), True)
    aux = jax.jit(lambda *xs: with_aux(*xs, mask=MASK)[1])(PARAMS, IDS, Y)
    assert_identical(np.asarray(aux)[MASK], Y[MASK])
    with pytest.raises(ValueError, match="same users and examples"):
        with_aux(PARAMS, IDS[:, 0], Y[:, 0], mask=None)
    with pytest.raises(ValueError, match=r"per user and example, shape \(8, 3\)"):
        with_aux(PARAMS, IDS, Y, mask=MASK[:, 0])
    with pytest.raises(TypeError, match="scalar loss of one example"):
        jpd.per_user_grad(lambda p, y: y * jnp.ones(2))(PARAMS, Y, mask=None)


def test_a_user_who_is_clipped_in_parts_is_refused():
    own, table = plan(), jnp.zeros(len(OWNER))
    tx = own.dpsgd(0.1, 1.0)
    state = tx.init(table)
    index, mask = next(own.user_batches(state, OWNER, max_examples=4, multiple_of=32))

    def spent(grad, split):
        @jax.jit
        def update(*batch):
            pieces = zip(*map(split, batch), strict=True)
            grads = (grad(lambda t, i: t[i])(table, i, mask=m) for i, m in pieces)
            total = sum(jpd.privacy.clipped_sum(x, 1.0) for x in grads)
            return tx.update(total, state, table)[1]

        return own.spent(update(index, mask))

    assert spent(jpd.per_user_grad, lambda x: x.reshape(2, -1, 4)) > 0
    for grad, split in (
        (jpd.per_example_grad, lambda x: x.reshape(1, -1)),
        (jpd.per_user_grad, lambda x: (x[:, :2], x[:, 2:])),
    ):
        with pytest.raises(ValueError, match="a user's examples together"):
            spent(grad, split)


def test_users_and_data_in_different_orders_are_refused():
    frame = pd.DataFrame({"user": OWNER, "x": OWNER})
    shuffled = frame.sample(frac=1, random_state=0)
    batches = functools.partial(plan().user_batches, SECRET, max_examples=4)
    with pytest.raises(ValueError, match=r"users and data\['x'\] must have the same"):
        batches(frame["user"], data={"x": shuffled["x"]})
    x, mask = next(batches(shuffled["user"], data=shuffled["x"]))
    assert (x == x[:, :1])[np.asarray(mask)].all()
