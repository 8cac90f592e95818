import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, jit_apply, load, recordings
from tests.rules.paddle_rules import paddle_state, rule_from


@pytest.mark.parametrize("name", recordings("rule_*"))
def test_rule(name):
    r = load(name)
    # Paddle's "no bounds" is the largest float32, and we pass it as bounds: with
    # bounds=None a NaN would propagate, as in optax, and not land on the low bound.
    tx, w = rule_from(r, "hp_"), jnp.asarray(r["in_w"])
    state = tx.init(w)
    for t, touched in enumerate(r["in_touched"]):
        # As SparseRows, since in a dense gradient a row of zeros would be untouched.
        ids = np.where(touched, np.arange(len(w)), -1)
        grads = jpd.SparseRows(ids, r["in_grad"][t], len(w))
        w, state = jit_apply(tx, grads, state, w, grad_divisor=r["in_scale"][t])
        assert_close(w, r["out_w"][t])
        stored = paddle_state(state, r, "hp_", len(w))
        assert_close(stored, r["out_state"][t], equal_nan="nan" in name)


@pytest.mark.parametrize("name", recordings("ftrl_*"))
def test_ftrl(name):
    r = load(name)
    settings = {key: r[f"hp_{key}"] for key in ("l1", "l2", "lr_power")}
    tx, w = jpd.ftrl(r["hp_learning_rate"], **settings), jnp.asarray(r["in_w"])
    state = tx.init(w)._replace(squared=r["in_squared"], linear=r["in_linear"])
    for t, values in enumerate(r["in_grad"]):
        # Paddle's dense kernel rebuilds rows of zeros too, so every row is listed.
        ids = r["in_rows"][t] if "in_rows" in r else np.arange(len(w))
        w, state = jit_apply(tx, jpd.SparseRows(ids, values, len(w)), state, w)
        expected = [r[f"out_{key}"][t] for key in ("w", "squared", "linear")]
        assert_close([w, state.squared, state.linear], expected)
        np.testing.assert_array_equal(w == 0, expected[0] == 0)
