"""A DLRM that predicts late flights, with all that a real training loop has.

    python examples/dlrm.py --checkpoints checkpoints

Stop it and run it again, and it goes on from its last checkpoint. It needs Flax, Orbax
and tqdm.
"""

import argparse
import collections
import functools
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tqdm

import jaxopt_pd as jpd
from jaxopt_pd.demo import auc, load_days

LARGE = {"tail_number": 8, "flight": 16, "destination": 8, "history": 8}  # widths
SMALL = {"carrier": 4, "origin": 4, "date": 16, "hour": 8}
SMALL_ROWS, HISTORY, WIDTH = 4096, 6, 16
BATCH_SIZE, MICROBATCHES, SAVE_EVERY = 512, 2, 200

Batch = dict[str, np.ndarray]


def load(num_rows: int) -> tuple[Batch, Batch]:
    """Of each ten flights, eight to train on and two to test."""
    days = load_days()
    raw = {name: np.concatenate([day[name] for day, _ in days]) for name in days[0][0]}
    # The bag: where each aircraft flew last, most recent first.
    flown, history = collections.defaultdict(list), []
    for tail, to in zip(raw["tail_number"], raw["destination"].tolist(), strict=True):
        history.append(flown[tail])
        flown[tail] = [to, *flown[tail][: HISTORY - 1]]
    data = {
        name: jpd.hash_ids(column, num_rows if name in LARGE else SMALL_ROWS)
        for name, column in raw.items()
    }
    data["history"] = jpd.hash_ids(history, num_rows, length=HISTORY)
    data["numbers"] = np.stack([raw["hour"] / 24, raw["date"] / 365], 1).astype("f4")
    data["late"] = np.concatenate([late for _, late in days])
    is_test = np.arange(len(history)) % 10 > 7
    train, test = (
        {k: x[rows] for k, x in data.items()} for rows in (~is_test, is_test)
    )
    return train, test


class DLRM(nn.Module):
    num_rows: int

    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        bottom = nn.Dense(WIDTH)(nn.relu(nn.Dense(32)(batch["numbers"])))
        vectors = [bottom]
        for name, width in (LARGE | SMALL).items():
            shape = self.num_rows if name in LARGE else SMALL_ROWS, width
            table = self.param(f"table_{name}", jpd.uniform_rows(0.05), shape)
            combiner = "mean" if name == "history" else None
            rows = jpd.lookup(table, batch[name], combiner=combiner)
            vectors.append(nn.Dense(WIDTH, use_bias=False)(rows))
        stack = jnp.stack(vectors, 1)
        left, right = np.triu_indices(len(vectors), 1)
        pairs = jnp.einsum("bfd,bgd->bfg", stack, stack)[:, left, right]
        top = nn.relu(nn.Dense(64)(jnp.concatenate([*vectors, pairs], 1)))
        return nn.Dense(1)(top)[:, 0]


def make_optimizer(steps: int) -> optax.GradientTransformation:
    def rate(peak: float) -> optax.Schedule:
        return optax.warmup_cosine_decay_schedule(0, peak, steps // 10, steps, peak / 4)

    def label(path: jax.tree_util.KeyPath, _: jax.Array) -> str:
        return "table" if "table_" in jax.tree_util.keystr(path) else "tower"

    groups = {
        "table": jpd.rowwise_adagrad_v2(rate(0.05), weight_decay=0.01),
        "tower": optax.adamw(rate(3e-3), weight_decay=0.01),
    }
    step = optax.chain(
        jpd.sparse(optax.clip_by_global_norm(1.0)),
        jpd.partition(groups, functools.partial(jax.tree.map_with_path, label)),
        jpd.average_weights(0.99),
    )
    return optax.apply_if_finite(step, max_consecutive_errors=10)


class Run(NamedTuple):
    params: optax.Params
    state: optax.OptState


def start(model: DLRM, tx: optax.GradientTransformation, batch: Batch) -> Run:
    params = jax.jit(model.init)(jax.random.key(0), batch)
    return Run(params, tx.init(params))


def make_step(
    model: DLRM, tx: optax.GradientTransformation
) -> Callable[[Run, Batch], tuple[Run, dict[str, jax.Array]]]:
    def loss(params: optax.Params, batch: Batch) -> jax.Array:
        logits = model.apply(params, batch)
        return optax.sigmoid_binary_cross_entropy(logits, batch["late"]).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(run: Run, batch: Batch) -> tuple[Run, dict[str, jax.Array]]:
        both = jpd.value_and_grad(loss, microbatches=MICROBATCHES)
        value, grads = both(run.params, batch)
        updates, state = tx.update(grads, run.state, run.params)
        run = Run(optax.apply_updates(run.params, updates), state)
        norm, skipped = jpd.global_norm(grads), state.total_notfinite
        return run, {"loss": value, "norm": norm, "skipped": skipped}

    return step


def batch_at(data: Batch, number: int) -> Batch:
    """It depends on the step's number alone, so a resumed run reads the same."""
    rng = np.random.default_rng(number)
    rows = rng.choice(len(data["late"]), BATCH_SIZE, replace=False)
    return {name: column[rows] for name, column in data.items()}


def train(model: DLRM, data: Batch, steps: int, folder: pathlib.Path) -> Run:
    tx = make_optimizer(steps)
    run, step = start(model, tx, batch_at(data, 0)), make_step(model, tx)
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(folder.absolute(), options=options) as manager:
        if done := manager.latest_step() or 0:
            run = manager.restore(done, args=ocp.args.StandardRestore(run))
        bar = tqdm.trange(done + 1, steps + 1, initial=done, total=steps)
        for number in bar:
            run, logged = step(run, batch_at(data, number))
            if number % 50 == 0:
                bar.set_postfix({name: float(x) for name, x in logged.items()})
            if number % SAVE_EVERY == 0 or number == steps:
                manager.save(number, args=ocp.args.StandardSave(run))
                manager.wait_until_finished()  # The next step donates these arrays.
    return run


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Trains a DLRM on late flights.")
    parser.add_argument("--checkpoints", type=pathlib.Path, required=True)
    parser.add_argument("--rows", type=int, default=200_000, help="of each large table")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args(arguments)
    model, (data, test) = DLRM(options.rows), load(options.rows)
    run = train(model, data, options.steps, options.checkpoints)
    weights = {"last": run.params, "averaged": jpd.averaged(run.params, run.state)}
    for name, params in weights.items():
        score = auc(test["late"], jax.jit(model.apply)(params, test))
        print(f"test AUC of the {name} weights: {score:.4f}")


if __name__ == "__main__":
    main()
