"""One model on raw ids, whose two tables share a vocabulary."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_pd as jpd

NORMAL = jax.nn.initializers.normal(0.1)
ADAMW = jpd.adamw(0.05, weight_decay=0.1)
CTR = jpd.ctr_optimizer(jax.random.key(1), threshold=1.0, initial_range=0.1)


def create(tx=ADAMW, num_rows=64, **options):
    init = jax.nn.initializers.zeros if "Ctr" in state_types(tx) else NORMAL
    params, keyed = jpd.FeatureTable.zeros(num_rows, 3), jpd.Keyed("item", init)
    return jpd.TrainState.create(params, tx, keyed=keyed, **options)


def state_types(tx):
    return str(jax.eval_shape(tx.init, jpd.FeatureTable.zeros(2, 3)))


def loss(params, rows, y):
    vectors = jpd.lookup(params.embedding, rows, combiner="sum")
    logits = jpd.lookup(params.weight, rows, combiner="sum") + (vectors**2).sum(-1)
    return ((logits - y) ** 2).sum() / 8


def batch(number, size=8, ids=40):
    """Bags of two, with some padding."""
    rng = np.random.default_rng(number)
    raw = rng.integers(0, ids, (size, 2)) * (2**33 + 1)
    packed = jpd.pack_ids(np.where(rng.random(raw.shape) < 0.1, -1, raw))
    return packed, np.float32(rng.integers(0, 2, size))


def plain_step(state, packed, y, axis_name=None):
    rows, state = state.assign({"item": packed}, axis_name=axis_name)
    grads = jpd.grad(loss)(state.params, rows["item"], y)
    seen = jpd.Impressions(rows["item"], y)
    if axis_name:
        grads, seen = jpd.pmean((grads, seen), axis_name)
        grads = jpd.FeatureTable(*(g * jax.lax.axis_size(axis_name) for g in grads))
    return state.apply_gradients(grads, impressions=seen)


step = jax.jit(plain_step, donate_argnums=0)


def train(state, numbers, **options):
    return functools.reduce(lambda x, n: step(x, *batch(n, **options)), numbers, state)


def by_id(state):
    """The ids in rising order, and their rows of the params and the state."""
    vocab = state.vocabularies["item"]
    ids = jpd.unpack_ids(vocab.ids)
    rows = ids.argsort()[: int(vocab.size)]
    leaves = jax.tree.leaves((state.params, state.opt_state))
    tables = [np.asarray(x)[rows] for x in leaves if jnp.shape(x)[:1] == ids.shape]
    return ids[rows], tables
