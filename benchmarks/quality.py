"""Test AUC on the flights data: `python -m benchmarks.quality`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_pd as jpd
from jaxopt_pd.demo import _model, _train, auc, load_flights

ROWS = 2**18
(IDS, LATE), _, (TEST_IDS, TEST_LATE) = load_flights(ROWS)


def _six_epochs(run: int) -> np.ndarray:
    rng, size = np.random.default_rng(run), _train.BATCH_SIZE
    order = [rng.permutation(len(LATE))[len(LATE) % size :] for _ in range(6)]
    return np.reshape(order, (-1, size))


def admission(threshold: float) -> str:
    """The demo's model, rule and six epochs, on a show/click table."""
    rule = _train.tuned_rule()
    table = jpd.ctr_optimizer(
        jax.random.key(0),
        weight=rule,
        embedding=rule,
        threshold=threshold,
        initial_range=0.02,
    )
    tx = optax.partition({"table": table, "bias": rule}, ("table", "bias"))

    def as_demo(params: Any) -> _model.Params:
        return params[0]._asdict() | {"bias": params[1]}

    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        params, state = carry
        grads = jpd.grad(lambda p: _model.loss(as_demo(p), *batch))(params)
        seen = jpd.Impressions(*batch)
        updates, state = tx.update(grads, state, params, impressions=seen)
        return (optax.apply_updates(params, updates), state), None

    order, params = _six_epochs(0), (jpd.FeatureTable.zeros(ROWS, 8), 0.0)
    carry, _ = jax.lax.scan(step, (params, tx.init(params)), (IDS[order], LATE[order]))
    stats = jpd.feature_stats(carry[1])[0]
    share = stats.has_embedding.sum() / (stats.show > 0).sum()
    score = auc(TEST_LATE, _model.logits(as_demo(carry[0]), TEST_IDS))
    return f"| {threshold:g} | {share:.1%} | {score:.4f} |"


def precision(dtype: Any, runs: int = 3) -> str:
    """The demo's model, rule and six epochs, with tables of `dtype`."""
    scores = []

    def widened(params: _model.Params) -> _model.Params:
        return optax.tree.cast(params, np.float32)

    @jax.jit
    def train(key: jax.Array, batches: Any) -> _model.Params:
        tx = _train.tuned_rule()

        def step(carry: Any, batch: Any) -> tuple[Any, None]:
            params, state = carry
            grads = jpd.grad(lambda p: _model.loss(widened(p), *batch))(params)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        params = _model.init(key, ROWS)
        params |= {name: params[name].astype(dtype) for name in ("weight", "embedding")}
        return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]

    for run in range(runs):
        order = _six_epochs(run)
        params = train(jax.random.key(run), (IDS[order], LATE[order]))
        scores.append(auc(TEST_LATE, _model.logits(widened(params), TEST_IDS)))
    megabytes = sum(x.nbytes for x in params.values()) / 2**20
    name = np.dtype(dtype).name
    spread = np.std(scores, ddof=1)
    return f"| {name} | {megabytes:.1f} | {np.mean(scores):.4f} | {spread:.4f} |"


def private(name: str, plan: jpd.privacy.Plan, runs: int) -> str:
    def make(key: jax.Array) -> optax.GradientTransformation:
        settings = 2.0, 2.0, plan.noise_multiplier, key
        return getattr(jpd, name)(*settings, expected_batch_size=4096)

    # The key lives in the state, so one compiled step serves every run.
    step, scores = _train.make_step(jpd.per_example_grad, make(jax.random.key(0))), []
    for run in range(runs):
        keys = jax.random.split(jax.random.key(run), 3)
        params = _model.init(keys[0], ROWS)
        tables = {leaf: name == "lazy_dpsgd" and leaf != "bias" for leaf in params}
        params = jpd.privacy.defer(params, tables, keys[1])
        state = make(keys[2]).init(params)
        for rows, mask in plan.batches(jpd.privacy.insecure_key(run)):
            params, state = step(params, state, IDS[rows], LATE[rows], mask=mask)
        model, _ = jpd.privacy.release(params)
        scores.append(auc(TEST_LATE, _model.logits(model, TEST_IDS)))
    spread = np.std(scores, ddof=1)
    return f"| `{name}` | {np.mean(scores):.4f} | {spread:.4f} |"


def main() -> None:
    print("| Threshold | Features with a vector | Test AUC |\n| --: | --: | --: |")
    for threshold in (0, 10, 100, 300, 1000, np.inf):
        print(admission(threshold), flush=True)
    print("\n| Tables | MB | Mean test AUC | Deviation |\n| --- | --: | --: | --: |")
    for dtype in (np.float32, jnp.bfloat16):
        print(precision(dtype), flush=True)
    plan = jpd.privacy.plan(
        num_examples=len(LATE),
        expected_batch_size=4096,
        steps=400,
        epsilon=1,
        delta=1e-6,
    )
    print("\n| Optimizer | Mean test AUC | Deviation over keys |\n| --- | --: | --: |")
    for name in ("dpsgd", "lazy_dpsgd"):
        print(private(name, plan, runs=5), flush=True)


if __name__ == "__main__":
    main()
