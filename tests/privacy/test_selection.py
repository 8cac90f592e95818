import dataclasses

import dp_accounting as dp
import jax
import numpy as np
import pytest
from scipy import stats

import jaxopt_pd as jpd
from tests.helpers import assert_identical

KEY = jpd.privacy.insecure_key(0)


def plan(units, delta=1e-6, epsilon=2.0, accountant="rdp"):
    return jpd.privacy.Plan(units, 1, 1, epsilon, delta, 50.0, accountant, 0.5)


def chosen(lines, key=KEY, **options):
    own = plan(len(lines), **options.pop("settings", {}))
    vocab, counts = own.select_ids(key, jpd.pack_ids(lines), **options)
    ids, counts = jpd.unpack_ids(vocab.ids).tolist(), counts.tolist()
    assert (ids.pop(), counts.pop()) == (2**64 - 1, 0)  # The last row has no id.
    return dict(zip(ids, counts, strict=True))


def test_the_histogram_and_the_run_share_the_budget():
    settings = {"num_examples": 10_000, "expected_batch_size": 200, "steps": 100}
    own = jpd.privacy.plan(**settings, epsilon=1.0, delta=1e-6, selection=0.2)
    multiplier = own.selection_multiplier
    assert dp.get_epsilon_gaussian(multiplier, 1e-6) == pytest.approx(0.2, 0.002)
    peer = dp.pld.PLDAccountant().compose(dp.GaussianDpEvent(multiplier))
    state = own.privatize(1.0, KEY).init(0.0)
    assert own.spent(state) == pytest.approx(peer.get_epsilon(0.8e-6), 0.01)
    step = dp.PoissonSampledDpEvent(0.02, dp.GaussianDpEvent(own.noise_multiplier))
    assert 0.99 < peer.compose(step, 100).get_epsilon(0.8e-6) < 1.001
    assert 0.99 < own.spent(state._replace(count=np.int32(100))) <= 1


def test_counts_have_the_noise_that_a_line_needs():
    lines = np.arange(200_000)[:, None] % 1000 + 1000 * np.arange(4)
    noise = np.array(list(chosen(lines).values())) - 200
    deviation = 2 * dp.get_sigma_gaussian(1.0, 1e-6)
    assert len(noise) == 4000
    assert (noise == noise.round()).all()
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, 4000)
    assert stats.kstest((noise + jitter) / deviation, "norm").pvalue > 0.01


def test_an_id_of_one_unit_passes_with_its_share_of_delta():
    own = plan(2, delta=0.4, accountant="pld")
    packed = jpd.pack_ids(np.arange(400).reshape(2, -1) << 33)
    with pytest.warns(UserWarning, match="vocabulary is empty"):
        sizes = [
            dataclasses.replace(own).select_ids(key, packed)[0].size
            for key in map(jpd.privacy.insecure_key, range(1000))
        ]
    assert abs(np.mean(sizes) / 2 - 0.08) < 0.02


def test_a_repeat_counts_once_and_a_line_is_bounded():
    plain = chosen([[1, 2]] * 300)
    assert chosen([[1, 1, None, 2, 1, 3, 4]] * 300, max_ids=2) == plain
    assert chosen([[[1], [2]]] * 300) == plain
    assert plain.keys() == {1, 2}


def test_the_result_depends_on_the_noisy_counts_alone():
    lines = np.random.default_rng(0).zipf(1.3, (20_000, 3))
    select = lambda lines: plan(len(lines)).select_ids(KEY, jpd.pack_ids(lines))
    vocab, counts = select(lines)
    ids = jpd.unpack_ids(vocab.ids)[:-1]
    assert (np.diff(ids.astype(int)) > 0).all()
    assert vocab.find(vocab.ids).tolist() == [*range(len(ids)), -1]
    others = np.where(lines > 10**4, lines + 10**9, lines)[::-1, ::-1]
    assert_identical(select(others), (vocab, counts))
    assert chosen(lines, min_count=500) == {
        k: x for k, x in chosen(lines).items() if x > 500
    }


def test_bad_calls_spend_nothing():
    packed, own = jpd.pack_ids([7] * 300), plan(300)
    with pytest.raises(ValueError, match="selection=0"):
        dataclasses.replace(own, selection=0).select_ids(KEY, packed)
    with pytest.raises(ValueError, match="all of a user's ids in one row"):
        own.select_ids(KEY, packed[:99])
    with pytest.raises(TypeError, match="Call pack_ids"):
        own.select_ids(KEY, np.arange(300))
    with pytest.raises(TypeError, match="insecure_key"):
        own.select_ids(jax.random.key(0), packed)
    with pytest.raises(TypeError, match="packed must be given"):
        own.select_ids(packed)
    with pytest.raises(RuntimeError, match="Call it outside"):
        jax.vmap(lambda _: own.select_ids(packed=packed))(np.zeros(2))
    assert own.select_ids(packed=packed)[0].find(packed[:1]).tolist() == [0]


def test_a_second_choice_is_refused_and_the_same_one_is_not():
    packed, own, key = jpd.pack_ids([7] * 300), plan(300), jpd.privacy.secret_key()
    assert_identical(*(x.select_ids(key, packed) for x in (own, plan(300))))
    with pytest.warns(UserWarning, match="vocabulary is empty"):
        vocab, counts = own.select_ids(key, packed, min_count=999)
    assert (vocab.size, len(vocab.ids), counts.tolist()) == (0, 1, [0])
    for second in (
        lambda: own.select_ids(None, packed),
        lambda: own.select_ids(key, packed + 1),
        lambda: own.select_ids(key, packed, max_ids=2),
        lambda: plan(300).select_ids(key, packed + 1),
        lambda: plan(300, epsilon=3.0).select_ids(key, packed),
    ):
        with pytest.raises(ValueError, match="covers one choice"):
            second()


def test_each_choice_has_a_fresh_secret():
    lines = np.arange(100_000) % 500
    assert chosen(lines, None) != chosen(lines, None)


def test_one_key_draws_apart_for_other_settings():
    lines = np.arange(100_000) % 500
    noises = (list(chosen(lines, settings={"epsilon": x}).values()) for x in (1, 2))
    assert abs(np.corrcoef(*noises)[0, 1]) < 0.15
