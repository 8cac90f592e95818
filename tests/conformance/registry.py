"""Every optimizer, on one model. An entry inherits the laws that it declares."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from jaxopt_pd.privacy import _mask, _sampling
from tests.helpers import apply

ROWS, WIDTH, BATCH, FIELDS = 2000, 4, 24, 3
USED = 40  # Batches draw on this many rows, so ids repeat within and across them.

EVERY = frozenset({"dense", "untouched", "idle", "chain", "groups", "half", "memory"})
# Noise moves every row, also on an empty batch, and the clip needs the whole tree.
NOISY = frozenset({"dense", "chain", "half"})


def loss(params, ids, y):
    """Summed over a batch, or of one example."""
    weight = jpd.lookup(params.weight, ids, combiner="sum")
    vector = jpd.lookup(params.embedding, ids, combiner="sum")
    error = weight + (vector * (vector + jnp.ones_like(vector))).sum(-1) / 4 - y
    return (error.astype(jnp.float32) ** 2).sum() / 2


def batch(step, size=BATCH):
    rng = np.random.default_rng(step)
    ids = rng.integers(0, USED, (size, FIELDS)) * (ROWS // USED)
    return ids.astype(np.int32), rng.integers(0, 2, size).astype(np.float32)


SECRET = jpd.privacy.insecure_key(7)


def key():
    return jax.random.key(7)


def mask_for(state, y, is_first_piece=True):
    """The laws choose their own batches, so under a plan this passes one off as its."""
    nodes = jax.tree.leaves(state, lambda node: hasattr(node, "plan"))
    if not (planned := [node for node in nodes if hasattr(node, "plan")]):
        return None
    ((own_key, count, (name,)),) = planned
    tag = _sampling.tags(_sampling.key_of(own_key), name, count)
    is_first = (np.arange(len(y)) == 0) & is_first_piece
    is_real = jnp.ones_like(y, bool)  # and sharded as the batch is
    return _mask.of(is_real, jnp.where(is_real & is_first, tag, 0))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _first_table(rows, width, dtype):
    draw = jpd.uniform_rows(0.3)
    return jpd.FeatureTable(
        draw(jax.random.key(0), (rows,), dtype),
        draw(jax.random.key(1), (rows, width), dtype),
    )


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    factory: Callable  # takes learning_rate first
    kind: str = "rule"
    laws: frozenset = EVERY

    @functools.cache  # noqa: B019
    def make(self, rate=0.02, **options):
        with jax.ensure_compile_time_eval():  # It outlives any trace that asks for it.
            return self.factory(rate, **options)

    def params(self, rows=ROWS, dtype=jnp.float32, width=WIDTH):
        table = _first_table(rows, width, dtype)
        if self.kind == "ctr":
            return table._replace(embedding=jnp.zeros_like(table.embedding))
        return table

    def prepare(self, params):
        if self.kind != "lazy":
            return params
        return jpd.privacy.defer(params, True, SECRET if "plan" in self.name else key())

    @property
    def is_private(self):
        return self.kind in ("private", "lazy")

    def inputs(self, params, ids, y, dense=False, mask=None):
        """The gradients, and the extra arguments of update."""
        if self.is_private:
            if dense:
                return jax.vmap(jax.grad(loss), (None, 0, 0))(params, ids, y), {}
            return jpd.per_example_grad(loss)(params, ids, y, mask=mask), {}
        grads = (jax.grad if dense else jpd.grad)(loss)(params, ids, y)
        if self.kind != "ctr":
            return grads, {}
        return grads, {"impressions": jpd.Impressions(ids, y, slots=np.arange(FIELDS))}

    def step(self, tx, params, state, ids, y, dense=False):
        grads, extra = self.inputs(params, ids, y, dense, mask_for(state, y))
        return apply(tx, grads, state, params, **extra)

    @functools.cache  # noqa: B019
    def jitted(self, tx, **options):
        return jax.jit(functools.partial(self.step, tx, **options))

    def train(self, tx, batches=None, params=None, **options):
        params = self.prepare(self.params()) if params is None else params
        carry = params, tx.init(params)
        step = self.jitted(tx, **options)
        for data in map(batch, range(3)) if batches is None else batches:
            carry = step(*carry, *data)
        return carry

    @functools.cache  # noqa: B019
    def baseline(self):
        """Three plain steps on one device."""
        return self.train(self.make())


def _bounded_chain(learning_rate):
    rule = jpd.rowwise_adagrad(learning_rate, bounds=(-0.25, 0.25))
    return jpd.sparse(optax.chain(optax.clip_by_global_norm(3.0), rule))


def _adamw(learning_rate):
    return jpd.sparse(optax.adamw(learning_rate, mu_dtype=jnp.float32))


def _max_norm(learning_rate, max_norm=0.3):
    return optax.chain(jpd.sparse_sgd(learning_rate), jpd.renorm_rows(max_norm))


def _own_rule(learning_rate):
    def step(g, w, lr, state):
        mu, nu = 0.5 * state["mu"] + g, state["nu"] + (g * g).mean()
        return -lr * mu / jnp.sqrt(nu), {"mu": mu, "nu": nu}

    init = lambda w: {"mu": jnp.zeros_like(w), "nu": 1.0}
    return jpd.row_rule(learning_rate, step, init, weight_decay=0.1)


def _partition(learning_rate):
    groups = {1: jpd.sparse_sgd(learning_rate), 2: jpd.sparse_adam(learning_rate)}
    return jpd.partition(groups, lambda params: jax.tree.map(jnp.ndim, params))


def _averaging(learning_rate):
    return optax.chain(jpd.rowwise_adagrad(learning_rate), jpd.average_weights(0.8))


def _rounding(learning_rate):
    return optax.chain(jpd.sparse_sgd(learning_rate), jpd.round_stochastically(key()))


def _freezing(learning_rate):
    """Its masks are made for each size of table."""

    def update(grads, state, params, **extra):
        mask = lambda w: np.arange(len(w)) == 0
        tx = optax.chain(jpd.freeze_rows(jax.tree.map(mask, params)), rule)
        return tx.update(grads, state, params, **extra)

    rule = jpd.sparse_adam(learning_rate, weight_decay=0.1)
    init = optax.chain(jpd.freeze_rows(None), rule).init
    return optax.GradientTransformationExtraArgs(init, update)


def _ctr(learning_rate, threshold=1.45):
    return jpd.ctr_optimizer(
        key(),
        weight=jpd.ftrl(learning_rate, l1=0.1, beta=1.0),
        embedding=jpd.rowwise_adagrad(learning_rate),
        threshold=threshold,
        initial_range=0.1,
        scale_by_show=True,
    )


def _heter(learning_rate):
    return jpd.paddle.heter_ps(
        key(), learning_rate=learning_rate, mf_create_thresholds=1.45
    )


def _private(factory):
    def make(learning_rate, l2_norm_clip=1.0, noise_multiplier=0.7, axis_name=None):
        settings = learning_rate, l2_norm_clip, noise_multiplier, key()
        return factory(*settings, expected_batch_size=20, axis_name=axis_name)

    return make


def _planned(name):
    def make(learning_rate, l2_norm_clip=1.0, noise_multiplier=None, axis_name=None):
        if noise_multiplier == 0:  # No plan allows that, so its mechanism stands in.
            settings = learning_rate, l2_norm_clip, 0.0, SECRET
            return getattr(jpd, name)(*settings, expected_batch_size=20)
        plan = jpd.privacy.Plan(1000, 20, 50, 1.0, 1e-5, 1.3, "rdp")
        settings = learning_rate, l2_norm_clip, SECRET
        return getattr(plan, name)(*settings, axis_name=axis_name)

    return make


def _kernel(learning_rate, sigma=1.0):
    return jpd.paddle.dpsgd(learning_rate, key(), sigma=sigma)


REGISTRY = [
    Entry("sparse_sgd", jpd.sparse_sgd),
    Entry("rowwise_adagrad", jpd.rowwise_adagrad),
    Entry("elementwise_adagrad", jpd.elementwise_adagrad),
    Entry("rowwise_adagrad_v2", jpd.rowwise_adagrad_v2),
    Entry("sparse_adam", jpd.sparse_adam),
    Entry("rowwise_adam", jpd.rowwise_adam),
    # A dense gradient touches every row, as in optax.
    Entry(
        "adamw", functools.partial(jpd.adamw, weight_decay=0.5), laws=EVERY - {"dense"}
    ),
    Entry("ftrl", functools.partial(jpd.ftrl, l1=0.1, beta=1.0, warm_start=True)),
    Entry("bounded_chain", _bounded_chain),
    Entry("sparse_adamw", _adamw),
    Entry("renorm_rows", _max_norm),
    Entry("row_rule", _own_rule),
    Entry("partition", _partition),
    Entry("average_weights", _averaging),
    Entry("round_stochastically", _rounding),
    Entry("freeze_rows", _freezing),
    Entry("ctr_optimizer", _ctr, "ctr"),
    Entry("heter_ps", _heter, "ctr"),
    Entry(
        "dpsgd", _private(functools.partial(jpd.dpsgd, momentum=0.9)), "private", NOISY
    ),
    Entry("lazy_dpsgd", _private(jpd.lazy_dpsgd), "lazy", frozenset({"memory"})),
    Entry("plan_dpsgd", _planned("dpsgd"), "private", frozenset({"chain"})),
    Entry("plan_lazy_dpsgd", _planned("lazy_dpsgd"), "lazy", frozenset({"memory"})),
    Entry("paddle_dpsgd", _kernel, "kernel", NOISY | {"groups"}),
]
ENTRIES = {entry.name: entry for entry in REGISTRY}


# Shared plumbing sees no formula, so its laws need one optimizer of each kind.
OF_EACH_KIND = (
    "sparse_adam",
    "bounded_chain",
    "average_weights",
    "ctr_optimizer",
    "dpsgd",
    "lazy_dpsgd",
)


def law(name=None, among=OF_EACH_KIND):
    """Runs a test on one optimizer of each kind, if that declares the law."""
    entries = [x for x in REGISTRY if x.name in among and name in (None, *x.laws)]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def law_of_each(name=None):
    """For what a formula or its state could break."""
    return law(name, [entry.name for entry in REGISTRY])


def law_among(*names):
    """For what other optimizers share with these."""
    assert set(names) <= set(ENTRIES)
    return law(among=names)


def law_of_devices():
    return law(among=(*OF_EACH_KIND, "plan_lazy_dpsgd", "paddle_dpsgd"))
