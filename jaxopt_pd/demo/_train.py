"""The demo's training loops. Their settings were chosen on the validation split."""

import functools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

import jaxopt_pd as jpd
from jaxopt_pd.demo import _model
from jaxopt_pd.demo._flights import load_flights

BATCH_SIZE = 256
Step = Callable[..., tuple[_model.Params, optax.OptState]]


def tuned_rule() -> optax.GradientTransformation:
    return jpd.rowwise_adagrad(0.015, initial_g2sum=300.0)


def make_step(
    grad: Callable[..., Callable[..., optax.Updates]], tx: optax.GradientTransformation
) -> Step:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        params: _model.Params,
        state: optax.OptState,
        *batch: ArrayLike,
        **options: ArrayLike,
    ) -> tuple[optax.Params, optax.OptState]:
        grads = grad(_model.loss)(params, *batch, **options)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(epochs: int, num_rows: int = 2**20) -> None:
    (ids, late), validation, test = load_flights(num_rows)
    print(f"Late flights: {len(late):,} examples, a table of {num_rows:,} rows")
    tx = tuned_rule()
    params = _model.init(jax.random.key(0), num_rows)
    state, step = tx.init(params), make_step(jpd.grad, tx)
    rng = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        order = rng.permutation(len(late))[len(late) % BATCH_SIZE :]
        for rows in order.reshape(-1, BATCH_SIZE):
            params, state = step(params, state, ids[rows], late[rows])
        print(f"epoch {epoch}: validation {_model.report(params, validation)}")

    def milliseconds(step: Step, tx: optax.GradientTransformation) -> float:
        params = _model.init(jax.random.key(0), num_rows)
        state, times = tx.init(params), []
        for rows in rng.choice(len(late), (30, BATCH_SIZE)):
            start = time.perf_counter()
            params, state = step(params, state, ids[rows], late[rows])
            jax.block_until_ready(params)
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    stock = optax.adagrad(0.05)
    ours, theirs = (
        milliseconds(step, tx),
        milliseconds(make_step(jax.grad, stock), stock),
    )
    print(
        f"step time: {ours:.2f} ms; {theirs:.1f} ms with jax.grad and optax.adagrad"
        f" ({theirs / ours:.0f} times as long)"
    )
    print(f"test {_model.report(params, test)}")


def train_privately(epsilon: float, num_rows: int = 2**18) -> None:
    """DP-Adam, which noises the whole table at every step: hence a smaller one."""
    (ids, late), validation, test = load_flights(num_rows)
    plan = jpd.privacy.plan(
        num_examples=len(late),
        expected_batch_size=4096,
        steps=400,
        epsilon=epsilon,
        delta=1e-5,
    )
    print(
        f"Late flights at epsilon {epsilon:g}, delta {plan.delta:g}: noise multiplier"
        f" {plan.noise_multiplier:.3f}. The keys are fixed so that the run repeats; a"
        " real run needs secret ones."
    )
    init_key, noise_key, sampling_key = jax.random.split(jax.random.key(0), 3)
    private = jpd.privatize(
        4.0, plan.noise_multiplier, noise_key, expected_batch_size=4096
    )
    tx = optax.chain(private, optax.adam(0.006))
    params = _model.init(init_key, num_rows)
    state, step = tx.init(params), make_step(jpd.per_example_grad, tx)
    for done, (rows, mask) in enumerate(plan.batches(sampling_key), 1):
        params, state = step(params, state, ids[rows], late[rows], mask=mask)
        if done % 50 == 0:
            print(f"step {done}: validation {_model.report(params, validation)}")
    print(f"test {_model.report(params, test)}")
