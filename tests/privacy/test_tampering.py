"""A plan takes no step on gradients that have been altered, or have gone stale."""

import equinox as eqx
import jax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply
from tests.privacy.runs import PLAN, batches, loss, make, run, start


def on_floats(function, tree):
    return jax.tree.map(lambda x: function(x) if eqx.is_inexact_array(x) else x, tree)


def clip(grads):
    return jpd.privacy.clipped_sum(grads, 1.0)


@pytest.mark.parametrize(
    "change",
    [
        lambda grads: on_floats(lambda x: x - x.mean(0, keepdims=True), grads),
        lambda grads: on_floats(lambda x: 4 * x, clip(grads)),
    ],
)
def test_arithmetic_on_the_floats_alone_halts_the_run(change):
    @jax.jit
    def step(params, state, ids, mask):
        grads = change(jpd.per_example_grad(loss)(params, ids, mask=mask))
        return apply(make("dpsgd"), grads, state, params)

    with pytest.raises(ValueError, match=r"halted at step 0.*no arithmetic"):
        PLAN.spent(step(*start("dpsgd"), *batches()[0])[1])


def test_a_read_of_older_deferred_params_halts_the_run():
    first, (ids, mask) = start("lazy_dpsgd"), batches()[1]

    @jax.jit
    def step(old, params, state):
        grads = jpd.per_example_grad(loss)(old, ids, mask=mask)
        return apply(make("lazy_dpsgd"), grads, state, params)

    _, state = step(first[0], *run("lazy_dpsgd", first, batches()[:1]))
    with pytest.raises(ValueError, match=r"halted at step 1.*latest params"):
        PLAN.spent(state)
