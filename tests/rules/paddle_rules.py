"""Between the recordings' rules and ours."""

import jax
import numpy as np

import jaxopt_pd as jpd

ADAGRAD = {"initial_g2sum": "initial_g2sum"}
ADAM = {"b1": "beta1_decay_rate", "b2": "beta2_decay_rate", "eps": "ada_epsilon"}
RULES = {
    "naive": (jpd.sparse_sgd, {}),
    "adagrad": (jpd.rowwise_adagrad, ADAGRAD),
    "std_adagrad": (jpd.elementwise_adagrad, ADAGRAD),
    "adagrad_v2": (jpd.rowwise_adagrad_v2, {}),
    "adam": (jpd.sparse_adam, ADAM),
    "shared_adam": (jpd.rowwise_adam, ADAM),
}


def rule_from(recording, prefix):
    factory, names = RULES[recording[prefix + "rule"]]
    settings = {ours: recording[prefix + theirs] for ours, theirs in names.items()}
    bounds = recording[prefix + "min_bound"], recording[prefix + "max_bound"]
    return factory(recording[prefix + "learning_rate"], bounds=bounds, **settings)


def paddle_state(state, recording, prefix, rows):
    """Our state in Paddle's layout, which has powers of b1 and b2 for row counts."""
    columns = [np.asarray(x).reshape(rows, -1) for x in state[1:]]
    if "adam" in recording[prefix + "rule"]:
        steps = columns.pop()
        columns += [recording[prefix + ADAM[b]] ** (steps + 1) for b in ("b1", "b2")]
    return np.concatenate([np.zeros((rows, 0)), *columns], axis=1)


def table_optimizer(r):
    # Paddle takes the flag where no rule divides by the shows, and we refuse it there.
    divides = "adagrad" in r["hp_embed_rule"] + r["hp_embedx_rule"]
    is_asked = r["hp_show_scale"] or r["hp_accessor"] == "SparseAccessor"
    return jpd.ctr_optimizer(
        jax.random.key(0),
        weight=rule_from(r, "hp_embed_"),
        embedding=rule_from(r, "hp_embedx_"),
        threshold=r["hp_embedx_threshold"],
        nonclick_coeff=r["hp_nonclk_coeff"],
        click_coeff=r["hp_click_coeff"],
        scale_by_show=is_asked and divides,
    )
