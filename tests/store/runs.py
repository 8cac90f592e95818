"""The model of `tests.training.runs`, a batch to a pass."""

import jax
import numpy as np

import jaxopt_pd as jpd
from tests.training import runs

IDS = np.arange(40) * (2**33 + 1)  # all that the batches have
CACHE = 20  # rows; a batch has at most 16 ids


def train(store, state, numbers, step=runs.step):
    for number in numbers:
        packed, y = runs.batch(number)
        state = store.fetch(state, {"item": packed})
        store.prefetch(state, {"item": runs.batch(number + 1)[0]})
        state = step(state, packed, y)
    return state


def whole(store, state):
    """What `runs.by_id` gives for a state with all its rows."""
    state = store.fetch(state.grow("item", 128), {"item": jpd.pack_ids(IDS)})
    return runs.by_id(state)


def weights(store):
    found, rows = store.read("item", jpd.pack_ids(IDS))
    return IDS[found], rows["weight"][found], rows["embedding"][found]


def resident_weights(state):
    ids, (weight, embedding, *_) = runs.by_id(state)
    return ids.astype(IDS.dtype), weight, embedding


def copy(state):
    return jax.tree.map(jax.numpy.copy, state)
