import jax
import numpy as np
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, jit_apply, load, recordings
from tests.rules.paddle_rules import paddle_state, table_optimizer

pytestmark = pytest.mark.optimized

KEY = jax.random.key(0)


def stats_of(state):
    return jax.device_get(jpd.feature_stats(state))


def push(tx, table, state, seen, weight, embedding, first_values):
    """One step. Paddle's draws cannot be matched, so new vectors are as recorded."""
    rows = len(table.weight)
    grads = jpd.FeatureTable(
        *(jpd.SparseRows(seen.ids, g, rows) for g in (weight, embedding))
    )
    had = stats_of(state).has_embedding
    table, state = jit_apply(tx, grads, state, table, impressions=seen)
    is_new = stats_of(state).has_embedding & ~had
    embedding = np.where(is_new[:, None], first_values, table.embedding)
    return table._replace(embedding=embedding), state


def heter_optimizer(name, r):
    hp = {key[3:]: value for key, value in r.items() if key.startswith("hp_")}
    if "lastg2" in name:
        del hp["dim"], hp["mf_g2sum_mode"]
        return jpd.paddle.heter_ps(KEY, **hp)

    def rule(mf):
        # Paddle's clamp lets NaN through, where our bounds would stop it.
        bounds = None if "nan" in name else (hp[mf + "min_bound"], hp[mf + "max_bound"])
        rate, g2sum = hp[mf + "learning_rate"], hp[mf + "initial_g2sum"]
        return jpd.rowwise_adagrad(rate, initial_g2sum=g2sum, bounds=bounds)

    return jpd.ctr_optimizer(
        KEY,
        weight=rule(""),
        embedding=rule("mf_"),
        threshold=hp["mf_create_thresholds"],
        nonclick_coeff=hp["nonclk_coeff"],
        click_coeff=hp["clk_coeff"],
    )


@pytest.mark.parametrize("name", recordings("heter_*"))
def test_heter_ps(name):
    r = load(name)
    tx = heter_optimizer(name, r)
    table = jpd.FeatureTable(r["in_w"], np.zeros(r["in_uniform"].shape, np.float32))
    state = tx.init(table)
    for t, ids in enumerate(r["in_rows"]):
        seen = jpd.Impressions(ids, r["in_click"][t], r["in_show"][t], r["in_slot"][t])
        grads = -r["in_grad"][t], -r["in_mf_grad"][t]
        table, state = push(tx, table, state, seen, *grads, r["out_mf_w"][t])
        stats = stats_of(state)
        actual = *table, *stats[:3], state.weight.g2sum, state.embedding.g2sum
        keys = "w", "mf_w", "show", "click", "slot", "g2sum", "mf_g2sum"
        assert_close(
            actual, [r[f"out_{key}"][t] for key in keys], equal_nan="nan" in name
        )
        np.testing.assert_array_equal(stats.has_embedding, r["out_mf_size"][t] > 0)


@pytest.mark.parametrize("name", recordings("table_*"))
def test_life_cycle(name):
    r = load(name)
    tx = table_optimizer(r)
    rows, dim, full = len(r["in_keys"]), r["hp_dim"], r["out_value"].shape[-1]
    table = jpd.FeatureTable.zeros(rows, dim)
    state = tx.init(table)
    vector_at = 6 + paddle_state(state.weight, r, "hp_embed_", rows).shape[1]
    for t, event in enumerate(r["in_event"]):
        value, length, given = r["out_value"][t], r["out_length"][t], r["in_push"][t]
        if event == "push":
            slots, shows, clicks, weight = given[:, :4].T
            seen = jpd.Impressions(r["in_rows"][t], clicks, shows, slots.astype(int))
            first = value[:, vector_at : vector_at + dim]
            table, state = push(tx, table, state, seen, weight, given[:, 4:], first)
        elif event == "shrink":
            # Paddle ages rows in a daily save, and none comes before event 21.
            max_unseen = 3 if (name, t) == ("table_ctr_mixed", 21) else 2
            settings = r["hp_show_click_decay_rate"], r["hp_delete_threshold"]
            table, state = jpd.shrink(tx, table, state, *settings, max_unseen)
        stats = stats_of(state)
        scalar_state = paddle_state(state.weight, r, "hp_embed_", rows)
        vector_state = paddle_state(state.embedding, r, "hp_embedx_", rows)
        stored = np.column_stack(
            [
                *(stats.slot, stats.show, stats.click, table.weight),
                scalar_state * (length > 0)[:, None],
                table.embedding,
                vector_state * (length == full)[:, None],
            ]
        )
        assert_close(stored, np.delete(value, [1, 2], axis=1))
        np.testing.assert_array_equal(stats.has_embedding, length == full)
