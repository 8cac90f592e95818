"""Each kind of step, on a table of any length."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_pd as jpd
from tests.conformance.registry import FIELDS, REGISTRY, Entry
from tests.helpers import apply, is_rows

ENTRIES = {entry.name: entry for entry in REGISTRY}
BATCH = 512


@dataclasses.dataclass(frozen=True)
class Step:
    entry: Entry
    width: int
    length: int = FIELDS  # of a bag

    def tx(self, axis_name=None):
        options = {"axis_name": axis_name} if self.entry.is_private else {}
        return self.entry.make(**options)

    def params(self, rows):
        return self.entry.params(rows, width=self.width)

    def start(self, params):
        params = self.entry.prepare(params)
        return params, self.tx().init(params)

    def batch(self, number, rows):
        """With hot ids, whose sums a GPU would take in any order, and with padding."""
        rng = np.random.default_rng(number)
        ids = rng.zipf(1.2, (BATCH, self.length)) % (rows + 1) - 1
        ids[::7, 0] = -1
        return ids.astype(np.int32), rng.integers(0, 2, BATCH).astype(np.float32)

    def inputs(self, params, ids, y):
        return self.entry.inputs(params, ids, y)

    def __call__(self, carry, ids, y, axis_name=None):
        params, state = carry
        grads, extra = self.inputs(params, ids, y)
        if not self.entry.is_private:
            grads = jax.tree.map(lambda g: g / ids.size, grads, is_leaf=is_rows)
            if axis_name:
                grads, extra = jpd.pmean((grads, extra), axis_name)
        return apply(self.tx(axis_name), grads, state, params, **extra)


class ManyTables(Step):
    """Plain indexing of four tables, bags by offsets, and a table of a few rows."""

    def params(self, rows):
        table = super().params(rows).embedding
        return [table + 0.1 * i for i in range(self.length)] + [table[:12]]

    def inputs(self, params, ids, y):
        def loss(params):
            *tables, short = params
            rows = [table[abs(ids[:, i])] for i, table in enumerate(tables)]
            offsets = np.arange(len(ids)) * self.length
            bags = jpd.lookup(short, ids.ravel() % 12, combiner="mean", offsets=offsets)
            return ((jnp.tanh(sum(rows) + bags).mean(-1) - y) ** 2).sum()

        return jpd.grad(loss)(params), {}


class RawIds(Step):
    def start(self, params):
        return *super().start(params), jpd.Vocabulary.empty(len(params.weight))

    def batch(self, number, rows):
        ids, y = super().batch(number, rows)
        return jpd.pack_ids(ids), y

    def __call__(self, carry, packed, y, axis_name=None):
        ids, vocabulary = carry[2].assign(packed, axis_name=axis_name)
        return *super().__call__(carry[:2], ids, y, axis_name), vocabulary


WIDTHS = {
    "sparse_sgd": 256,
    "rowwise_adagrad": 16,
    "elementwise_adagrad": 32,
    "sparse_adam": 100,
    "rowwise_adam": 128,
    "ftrl": 8,
    "ctr_optimizer": 8,
    "dpsgd": 16,
    "lazy_dpsgd": 64,
}
STEPS = {name: Step(ENTRIES[name], width) for name, width in WIDTHS.items()} | {
    "bags": Step(ENTRIES["rowwise_adagrad_v2"], 64, length=40),
    "many_tables": ManyTables(ENTRIES["rowwise_adagrad_v2"], 16, length=4),
    "vocabulary": RawIds(ENTRIES["sparse_sgd"], 16),
}
