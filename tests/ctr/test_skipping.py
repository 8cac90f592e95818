import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical

IDS = np.random.default_rng(0).integers(0, 40, (4, 16, 3))


def loss(params, ids, scale):
    """It reads the vectors of one field, and all three are shown."""
    table = params["table"]
    vectors = (table.embedding[ids[:, 0]] + 1) @ params["tower"]
    return scale * jnp.sin(table.weight[ids].sum(1) + vectors).sum()


def test_a_whole_chain_around_the_table_skips_a_batch_without_trace():
    ctr = jpd.ctr_optimizer(jax.random.key(0), threshold=1.0, initial_range=0.5)
    plain = optax.chain(
        jpd.freeze_rows({"table": np.arange(99) == 98}),
        jpd.sparse(optax.clip_by_global_norm(1.0)),
        jpd.partition({0: ctr, 1: optax.adam(0.1)}, {"table": 0, "tower": 1}),
        jpd.renorm_rows(0.6),
        jpd.average_weights(0.5),
    )

    def run(tx, batches):
        @jax.jit
        def step(params, state, ids, scale):
            grads, seen = jpd.grad(loss)(params, ids, scale), jnp.ones(len(ids))
            return apply(
                tx, grads, state, params, impressions=jpd.Impressions(ids, seen)
            )

        params = {"table": jpd.FeatureTable.zeros(99, 4), "tower": jnp.ones(4)}
        carry = params, tx.init(params)
        for i, scale in batches:
            carry = step(*carry, IDS[i], scale)
        return carry

    params, state = run(
        optax.apply_if_finite(plain, 2), [(0, 1.0), (1, np.nan), (2, 1.0)]
    )
    expected = run(plain, [(0, 1.0), (2, 1.0)])
    assert_close((params, state.inner_state), expected)
    assert_identical(jpd.feature_stats(state), jpd.feature_stats(expected[1]))
    assert state.total_notfinite == 1
