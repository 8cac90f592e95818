import jax
import numpy as np
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, assert_identical, jit_apply, load, recordings
from tests.rules.paddle_rules import paddle_state, rule_from

pytestmark = pytest.mark.optimized


def step(*arguments, **extra):
    return jax.device_get(jit_apply(*arguments, **extra))


@pytest.mark.parametrize("name", recordings("rule_*"))
def test_rule(name):
    r = load(name)
    tx, w = rule_from(r, "hp_"), r["in_w"]
    state, is_sound = jax.device_get(tx.init(w)), np.ones(len(w), bool)
    for t, touched in enumerate(r["in_touched"]):
        # As SparseRows, since in a dense gradient a row of zeros would be untouched.
        ids = np.where(touched, np.arange(len(w)), -1)
        grads = jpd.SparseRows(ids, r["in_grad"][t], len(w))
        before = w, *state[1:]
        w, state = step(tx, grads, state, w, grad_divisor=r["in_scale"][t])
        # Paddle pins a row whose gradient is not finite to a bound. Ours skips it.
        scale = r["in_scale"][t][:, None] if "adagrad" in r["hp_rule"] else 1
        with np.errstate(all="ignore"):
            is_bad = touched & ~np.isfinite(r["in_grad"][t] / scale).all(1)
        assert_identical(*([x[is_bad] for x in xs] for xs in ((w, *state[1:]), before)))
        is_sound &= ~is_bad
        assert_close(w[is_sound], r["out_w"][t][is_sound])
        stored = paddle_state(state, r, "hp_", len(w))
        assert_close(stored[is_sound], r["out_state"][t][is_sound])
    assert is_sound.all() == ("nan" not in name)
    assert is_sound.any()


@pytest.mark.parametrize("name", recordings("ftrl_*"))
def test_ftrl(name):
    r = load(name)
    settings = {key: r[f"hp_{key}"] for key in ("l1", "l2", "lr_power")}
    w = r["in_w"]
    # From zeros, the default gives Paddle's numbers too.
    tx = jpd.ftrl(r["hp_learning_rate"], warm_start=not w.any(), **settings)
    state = tx.init(w)._replace(squared=r["in_squared"], linear=r["in_linear"])
    for t, values in enumerate(r["in_grad"]):
        # Paddle's dense kernel rebuilds rows of zeros too, so every row is listed.
        ids = r["in_rows"][t] if "in_rows" in r else np.arange(len(w))
        w, state = step(tx, jpd.SparseRows(ids, values, len(w)), state, w)
        expected = [r[f"out_{key}"][t] for key in ("w", "squared", "linear")]
        assert_close([w, state.squared, state.linear], expected)
        np.testing.assert_array_equal(w == 0, expected[0] == 0)
