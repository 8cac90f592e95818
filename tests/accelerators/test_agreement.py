"""Steps agree with the CPU's, and repeat bit for bit.

They run on the accelerator if there is one, and else on the CPU in its manner.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_pd._kernels import tables
from tests.accelerators.steps import ENTRIES, STEPS, Step
from tests.helpers import assert_close, assert_identical, compile_as_on_accelerators

pytestmark = pytest.mark.slow

MORE = {x: Step(ENTRIES[x], 4) for x in ("average_weights", "bounded_chain")}
NAMES = list(STEPS | MORE)
if jax.default_backend() == "cpu":  # There, these differ from others only by formula.
    ALIKE = "rowwise_adagrad", "elementwise_adagrad", "rowwise_adam", "ftrl"
    NAMES = [name for name in NAMES if name not in ALIKE]


def rows_of(step):
    """More than a batch has ids. Noise takes time for each."""
    return 3000 if step.entry.is_private and jax.default_backend() == "cpu" else 30_000


def train(compiled, step, start, device):
    carry = jax.device_put(start, device)
    for number in range(3):
        carry = compiled(carry, *step.batch(number, rows_of(step)))
    return jax.device_get(carry)


def start_of(step):
    rng, shapes = (
        np.random.default_rng(0),
        jax.eval_shape(lambda: step.params(rows_of(step))),
    )
    params = jax.tree.map(lambda x: np.float32(rng.uniform(-0.3, 0.3, x.shape)), shapes)
    if step.entry.kind == "ctr":
        params.embedding[:] = 0
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(step.start)(params))


@pytest.fixture(autouse=True)
def _punish_false_promises(monkeypatch):
    """A scatter that is wrongly told that its ids are unique writes NaN."""
    scatter = tables._scatter

    def checked(table, ids, rows, *, method, is_unique=False):
        if is_unique:
            repeats = (jnp.diff(jnp.sort(ids)) == 0).any()
            rows = jnp.where(repeats, jnp.nan, rows).astype(rows.dtype)
        return scatter(table, ids, rows, method=method, is_unique=is_unique)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(tables, "_scatter", checked)


@pytest.mark.parametrize("name", NAMES)
def test_a_step_agrees_with_the_cpu_and_with_itself(name):
    step = (STEPS | MORE)[name]
    start, device = start_of(step), jax.devices()[0]
    expected = train(jax.jit(step), step, start, jax.devices("cpu")[0])
    compiled = compile_as_on_accelerators(step, start, *step.batch(0, rows_of(step)))
    first, *again = (train(compiled, step, start, device) for _ in range(3))
    assert_close(first, expected, 1e-3, 1e-4)
    assert_identical(again, [first] * 2)


def test_a_step_runs_with_jit_disabled():
    step = STEPS["bags"]
    start, batch = start_of(step), step.batch(0, rows_of(step))
    with jax.disable_jit():
        actual = step(start, *batch)
    assert_close(actual, jax.jit(step)(start, *batch), 1e-3, 1e-4)
