"""The demo's training loop. Its settings were chosen on the validation split."""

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


def tuned_rule() -> optax.GradientTransformation:
    return jpd.rowwise_adagrad(0.015, initial_g2sum=300.0)


def make_step(
    grad: Callable[..., Callable[..., optax.Updates]],
    tx: optax.GradientTransformation,
    loss: Callable[..., jax.Array] = _model.loss,
) -> jax.stages.Wrapped:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        params: _model.Params,
        state: optax.OptState,
        *batch: ArrayLike,
        **options: ArrayLike,
    ) -> tuple[optax.Params, optax.OptState]:
        grads = grad(loss)(params, *batch, **options)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(epochs: int, num_rows: int = 2**20) -> None:
    (ids, late), validation, test = load_flights(num_rows)
    print(f"Late flights: {len(late):,} examples, a table of {num_rows:,} rows")
    tx = tuned_rule()
    params = _model.init(jax.random.key(0), num_rows)
    state, step = tx.init(params), make_step(jpd.grad, tx)
    program = step.lower(params, state, ids[:BATCH_SIZE], late[:BATCH_SIZE]).as_text()
    has_kernels = "custom_call @jaxopt_pd" in program
    path = "the CPU kernels" if has_kernels else "plain JAX"
    print(f"Running {path} on {jax.devices()[0].device_kind}")
    rng = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        order = rng.permutation(len(late))[len(late) % BATCH_SIZE :]
        for rows in order.reshape(-1, BATCH_SIZE):
            params, state = step(params, state, ids[rows], late[rows])
        print(f"epoch {epoch}: validation {_model.report(params, validation)}")

    def milliseconds(
        step: jax.stages.Wrapped, tx: optax.GradientTransformation
    ) -> float:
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
