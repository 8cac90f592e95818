"""One small run under a plan, whose compiled steps the tests share."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_pd as jpd
from tests.helpers import apply

KEY = jpd.privacy.insecure_key(0)
PLAN = jpd.privacy.Plan(100, 10, 3, 10.0, 1e-5, 1.5)
NAMES = "privatize", "dpsgd", "lazy_dpsgd"
IDS = np.arange(100) % 9


def loss(params, i):
    return jnp.sin(params["table"][i].sum() + params["bias"])


def make(name, plan=PLAN, key=KEY, **options):
    if name == "privatize":
        return optax.chain(plan.privatize(1.0, key, **options), optax.sgd(0.1))
    options |= {"momentum": 0.9} if name == "dpsgd" else {"dense": optax.adam(0.1)}
    return getattr(plan, name)(0.1, 1.0, key, **options)


def start(name, key=KEY, tx=None):
    params = {"table": jnp.ones((9, 2)), "bias": jnp.zeros(())}
    params = jpd.privacy.defer(params, {"table": name == NAMES[2], "bias": False}, key)
    return params, (tx or make(name, key=key)).init(params)


def batches(key=KEY, plan=PLAN):
    """All of one length, so that a step compiles once. Each run has its own plan."""
    return list(dataclasses.replace(plan).batches(key, multiple_of=32, data=IDS))


def step(tx, params, state, ids, mask):
    return apply(tx, jpd.per_example_grad(loss)(params, ids, mask=mask), state, params)


@functools.cache
def jitted(name):
    """The state holds the key, so this serves every run."""
    return jax.jit(functools.partial(step, make(name, key=None)))


def run(name, carry, batches):
    return functools.reduce(lambda c, batch: jitted(name)(*c, *batch), batches, carry)
