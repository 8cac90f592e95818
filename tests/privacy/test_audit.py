"""Lower bounds on epsilon, from guessing which planted units were in the data.

Each has ids of its own, and joins by the toss of a coin. Under epsilon-privacy a guess
is right with a chance of at most 1 / (1 + exp(-epsilon)).
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxopt_pd as jpd
from tests.helpers import apply

KEY, SECRET = jax.random.key(0), jpd.privacy.insecure_key(0)
PLANTED, GUESSES = 2000, 200
JOINED = np.random.default_rng(0).random(PLANTED) < 0.5


def audited_epsilon(scores):
    """At 99% confidence. A higher score is a guess that the unit has joined."""
    ranked = JOINED[np.argsort(scores)]
    right = (~ranked[: GUESSES // 2]).sum() + ranked[-GUESSES // 2 :].sum()
    chance = stats.beta.ppf(0.01, right, GUESSES - right + 1)
    return np.log(chance / (1 - chance))


def loss(w, i):
    return -5 * w[i]


def trained(tx, grad, batches, w=None):
    w = jnp.zeros(PLANTED) if w is None else w
    step = jax.jit(lambda w, state, *batch: apply(tx, grad(w, *batch), state, w))
    state = tx.init(w)
    for batch in batches:
        w, state = step(w, state, *batch)
    return jpd.privacy.release(w)[0]


def by_user(w, ids, mask):
    return jpd.per_user_grad(loss)(w, ids, mask=mask)


def by_example(w, ids, mask):
    return jpd.per_example_grad(loss)(w, ids.ravel(), mask=mask.ravel())


def test_it_passes_dpsgd_and_catches_less_noise_and_paddles_kernel():
    claimed = jpd.privacy.epsilon(8.0, sampling_rate=1.0, steps=4, delta=1e-5)
    make = lambda noise: jpd.dpsgd(0.1, 1.0, noise, KEY, expected_batch_size=1000)
    steps = [(np.arange(PLANTED), JOINED)] * 4
    assert audited_epsilon(trained(make(8.0), by_example, steps)) < claimed
    assert audited_epsilon(trained(make(0.8), by_example, steps)) > claimed
    kernel = jpd.paddle.dpsgd(0.1, KEY, clip=1.0, sigma=8.0)
    summed = lambda w, ids, mask: -5.0 * mask
    assert audited_epsilon(trained(kernel, summed, steps)) > 3 * claimed


@pytest.mark.parametrize("name", ["dpsgd", "lazy_dpsgd"])
def test_it_passes_a_run_by_user_and_catches_one_that_clips_by_example(name):
    users, count = np.flatnonzero(JOINED).repeat(30), int(JOINED.sum())
    settings = {"num_examples": count, "expected_batch_size": count / 2, "steps": 6}
    plan = jpd.privacy.plan(**settings, epsilon=1.0, delta=1e-5, accountant="rdp")

    def audit(grad, tx):
        batches = plan.user_batches(
            SECRET, users, max_examples=16, multiple_of=1024, data=users
        )
        w = jpd.privacy.defer(jnp.zeros(PLANTED), name == "lazy_dpsgd", SECRET)
        return audited_epsilon(trained(tx, grad, batches, w))

    planned = getattr(plan, name)(0.1, 1.0, SECRET)
    settings = 0.1, 1.0, plan.noise_multiplier, SECRET
    bare = getattr(jpd, name)(*settings, expected_batch_size=count / 2)
    assert audit(by_user, planned) < plan.epsilon < audit(by_example, bare) / 2


def test_it_passes_the_choice_of_ids_and_catches_one_by_true_counts():
    """Each planted unit brings an id that is one short of `min_count` past it."""
    lines = np.append(np.arange(PLANTED).repeat(100), np.flatnonzero(JOINED))
    plan = jpd.privacy.Plan(len(lines), 1, 1, 2.0, 1e-6, 50.0, "rdp", selection=0.5)
    vocab, counts = plan.select_ids(SECRET, jpd.pack_ids(lines), min_count=100)
    rows = vocab.find(jpd.pack_ids(np.arange(PLANTED)))
    assert 0.3 < (rows >= 0).mean() < 0.7
    assert audited_epsilon(jpd.lookup(counts, rows)) < 1.0
    by_true_counts = np.where(np.bincount(lines) > 100, 100 + counts[rows], 0)
    assert audited_epsilon(by_true_counts) > plan.epsilon
