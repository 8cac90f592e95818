"""The demo's private run. Its settings were chosen on the validation split."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_pd as jpd
from jaxopt_pd.demo import _model, _train
from jaxopt_pd.demo._flights import load_flights

# Ids that nearly every batch holds need little of the clip, so they are scaled down.
_COMMON, _COMMON_SCALE = 1500, 0.3


def train(epsilon: float) -> None:
    """DP-Adam on the ids that a private histogram finds frequent."""
    (ids, late), validation, test = load_flights(2**31 - 2)  # No two share an id.
    plan = jpd.privacy.plan(
        num_examples=len(late),
        expected_batch_size=8192,
        steps=800,
        epsilon=epsilon,
        delta=1e-6,
        selection=0.15,
    )
    print(
        f"Late flights at epsilon {epsilon:g}, delta {plan.delta:g}: noise multiplier"
        f" {plan.noise_multiplier:.3f}. The key is fixed so that the run repeats; a"
        " real run leaves it out."
    )
    key = jpd.privacy.insecure_key(0)
    vocabulary, counts = plan.select_ids(key, jpd.pack_ids(ids), min_count=350)
    print(f"{vocabulary.size} ids were chosen")
    # The last row, which is scaled by 0, serves the ids that were not.
    scales = jnp.where(counts > _COMMON, _COMMON_SCALE, 1).at[-1].set(0)

    def rows_of(ids: np.ndarray) -> np.ndarray:
        return np.asarray(vocabulary.find(jpd.pack_ids(ids))) % len(scales)

    def scaled(params: _model.Params) -> _model.Params:
        weight, embedding = params["weight"], params["embedding"]
        return params | {
            "weight": weight * scales,
            "embedding": embedding * scales[:, None],
        }

    def loss(params: _model.Params, rows: jax.Array, late: jax.Array) -> jax.Array:
        return _model.loss(scaled(params), rows, late)

    tx = optax.chain(
        plan.privatize(1.0, key), optax.adam(0.025), jpd.average_weights(0.99)
    )
    params = _model.init(jax.random.key(1), len(scales), initial_range=0.1)
    state, step = tx.init(params), _train.make_step(jpd.per_example_grad, tx, loss)
    validation, test = ((rows_of(x), y) for x, y in (validation, test))
    batches = plan.batches(state, data=(rows_of(ids), late))
    for done, (batch, mask) in enumerate(batches, 1):
        params, state = step(params, state, *batch, mask=mask)
        if done % 200 == 0:
            score = _model.report(scaled(jpd.averaged(params, state)), validation)
            print(f"step {done}, epsilon {plan.spent(state):.2f}: validation {score}")
    print(f"test {_model.report(scaled(jpd.averaged(params, state)), test)}")
