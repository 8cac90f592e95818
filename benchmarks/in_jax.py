"""Our contenders, and the peers that run in JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_pd as jpd
from benchmarks import workloads as w
from benchmarks.race import Runner


def _train(tx: Any, grad: Callable[..., Any]) -> Any:
    """`grad(params, *batch)` gives the gradients and the extra arguments of update."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        grads, extra = grad(params, *batch)
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return train


def _runner(
    tx: Any, params: Any, grad: Callable[..., Any], batches: list[tuple[Any, ...]]
) -> Runner:
    train, carry = _train(tx, grad), [params, tx.init(params)]

    def step(i: int) -> None:
        carry[:] = train(*carry, batches[i % len(batches)])
        jax.tree.leaves(carry[0])[0].block_until_ready()

    return Runner(
        step,
        lambda: carry[0],
        compiled=lambda: train.lower(*carry, batches[0]).compile(),
    )


def _private_key(name: str) -> jax.Array:
    return jpd.privacy.secret_key() if "secret_key" in name else jax.random.key(1)


def _adagrad_of_a_row(
    g: jax.Array, _: jax.Array, lr: jax.Array, total: jax.Array
) -> tuple[jax.Array, jax.Array]:
    total += jnp.mean(g * g)
    return -lr * g / (jnp.sqrt(total) + 1e-8), total


def _optimizer(name: str) -> tuple[Any, Any]:
    """A transformation, and the kind of gradient that it takes."""
    key = jax.random.key(0)
    if name.startswith("optax."):
        return getattr(optax, name.removeprefix("optax."))(w.RATE), jax.grad
    if name.startswith("chain"):
        clip = optax.clip_by_global_norm(1.0)
        rest = jpd.rowwise_adagrad_v2(w.RATE), jpd.renorm_rows(1.0)
        if name.endswith("in one sparse"):
            return jpd.sparse(optax.chain(clip, *rest)), jpd.grad
        return optax.chain(jpd.sparse(clip), *rest), jpd.grad
    if name == "row_rule":
        return jpd.row_rule(
            w.RATE, _adagrad_of_a_row, lambda _: jnp.zeros(())
        ), jpd.grad
    if name == "sparse_adam":
        return jpd.sparse_adam(w.RATE, eps=w.ADAM_EPS), jpd.grad
    if name == "ftrl":
        return jpd.ftrl(
            w.RATE, l1=w.L1, l2=w.L2, initial_accumulator=0.1, warm_start=False
        ), jpd.grad
    if name == "ctr_optimizer":
        groups = {"table": jpd.ctr_optimizer(key), "tower": jpd.rowwise_adagrad()}
        return optax.partition(groups, {"table": "table", "tower": "tower"}), jpd.grad
    if "dpsgd" in name:
        name, key = name.partition(",")[0], _private_key(name)
        tx = getattr(jpd, name)(w.RATE, 1.0, 1.0, key, expected_batch_size=w.EXAMPLES)
        return tx, lambda loss: functools.partial(jpd.per_example_grad(loss), mask=None)
    return getattr(jpd, name)(w.RATE), jpd.grad


def table(rule: str, tables: int = 1, dtype: str = "float32", **sizes: Any) -> Runner:
    """A squared loss on the rows read. Several tables share the batch between them."""
    weights, ids, targets = w.table(**sizes)
    params = [jnp.array(weights, dtype) for _ in range(tables)]
    tx, grad = _optimizer(rule)

    def loss(params: Any, ids: jax.Array, targets: jax.Array) -> jax.Array:
        parts = params, jnp.split(ids, tables), jnp.split(targets, tables)
        return sum(((t[i] - y) ** 2).sum() for t, i, y in zip(*parts, strict=True)) / 2

    targets = jnp.asarray(targets)
    batches = [(jnp.asarray(batch), targets) for batch in ids]
    return _runner(tx, params, lambda *args: (grad(loss)(*args), {}), batches)


def loop(extra: str, **sizes: Any) -> Runner:
    """`table` under `rowwise_adagrad_v2`, with one more part of a training loop."""
    weights, ids, targets = w.table(**sizes)
    rule = jpd.rowwise_adagrad_v2(w.RATE, weight_decay=0.01 * (extra == "weight_decay"))
    frozen = np.arange(len(weights)) % 10 == 9
    tx = {
        "freeze_rows": optax.chain(jpd.freeze_rows(frozen), rule),
        "average_weights": optax.chain(rule, jpd.average_weights(0.99)),
        "apply_if_finite": optax.apply_if_finite(rule, 3),
    }.get(extra, rule)

    def loss(table: jax.Array, ids: jax.Array, targets: jax.Array) -> jax.Array:
        return ((table[ids] - targets) ** 2).sum() / 2

    gradient = jpd.grad(loss, microbatches=4 if extra == "microbatches=4" else 1)

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, inner = tx.update(grads, state[0], params)
        return updates, (inner, jpd.global_norm(grads))

    logging = optax.GradientTransformation(
        lambda p: (tx.init(p), np.float32(0)), update
    )
    batches = [(jnp.asarray(batch), jnp.asarray(targets)) for batch in ids]
    return _runner(
        logging if extra == "global_norm" else tx,
        jnp.array(weights),
        lambda *args: (gradient(*args), {}),
        batches,
    )


def bags(rule: str, by_indexing: bool = False, **sizes: Any) -> Runner:
    """A squared loss on the sum of each bag, taken by `lookup` or by plain indexing."""
    weights, ids, targets = w.bags(**sizes)
    params = [jnp.array(weights) for _ in targets]
    tx, grad = _optimizer(rule)

    def pool(table: jax.Array, ids: jax.Array) -> jax.Array:
        if by_indexing:
            return table[ids].sum(1)
        return jpd.lookup(table, ids, combiner="sum")

    def loss(params: Any, ids: jax.Array, targets: jax.Array) -> jax.Array:
        parts = zip(params, ids, targets, strict=True)
        return sum(((pool(t, i) - y) ** 2).sum() for t, i, y in parts) / 2

    targets = jnp.asarray(targets)
    batches = [(jnp.asarray(batch), targets) for batch in ids]
    return _runner(tx, params, lambda *args: (grad(loss)(*args), {}), batches)


def dlrm_tables(by_offsets: bool = False, **sizes: Any) -> Runner:
    """The DLRM's bags under a squared loss. Flat ids are padded to one length."""
    data, targets = w.dlrm(**sizes), jnp.asarray(w.dlrm_targets(**sizes))
    batches = w.by_offsets(data.ids) if by_offsets else [(x, None) for x in data.ids]

    def loss(
        tables: Any, ids: jax.Array, offsets: Any, targets: jax.Array
    ) -> jax.Array:
        def error(i: int) -> jax.Array:
            starts = None if offsets is None else offsets[i]
            sums = jpd.lookup(tables[i], ids[i], combiner="sum", offsets=starts)
            return ((sums - targets[i]) ** 2).sum() / 2

        return sum(map(error, range(len(tables))))

    return _runner(
        jpd.rowwise_adagrad_v2(w.RATE),
        [jnp.array(data.table) for _ in targets],
        lambda *args: (jpd.grad(loss)(*args), {}),
        [(*jax.device_put(batch), targets) for batch in batches],
    )


def dlrm(has_tables: bool = True, **sizes: Any) -> Runner:
    """Without tables, the bags' sums are given, and their gradient is taken."""
    data = w.dlrm(**sizes)
    start = data.table if has_tables else data.table[: len(data.labels)]
    params = {
        "tables": [jnp.array(start) for _ in data.ids[0]],
        "towers": [
            [(jnp.array(x), jnp.zeros(x.shape[1])) for x in matrices]
            for matrices in (data.bottom, data.top)
        ],
    }
    rule = jpd.rowwise_adagrad_v2(w.RATE) if has_tables else optax.sgd(w.RATE)
    groups = {"tables": rule, "towers": optax.sgd(w.RATE)}
    tx = optax.partition(groups, {name: name for name in groups})

    def tower(layers: Any, x: jax.Array) -> jax.Array:
        for matrix, bias in layers[:-1]:
            x = nn.relu(x @ matrix + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def loss(params: Any, ids: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        x = nn.relu(tower(params["towers"][0], x))
        sums = params["tables"]
        if has_tables:
            sums = [jpd.lookup(*p, combiner="sum") for p in zip(sums, ids, strict=True)]
        stack = jnp.stack([x, *sums], 1)
        left, right = np.triu_indices(stack.shape[1], 1)
        products = (stack @ stack.mT)[:, left, right]
        logits = tower(params["towers"][1], jnp.concatenate([x, products], 1))[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    rest = jnp.asarray(data.numbers), jnp.asarray(data.labels)
    batches = [(jnp.asarray(batch), *rest) for batch in data.ids]
    runner = _runner(tx, params, lambda *args: (jpd.grad(loss)(*args), {}), batches)
    trained = runner.weights
    return dataclasses.replace(runner, weights=lambda: trained()["tables"])


class Tower(nn.Module):
    @nn.compact
    def __call__(self, vectors: jax.Array) -> jax.Array:
        x = vectors.reshape(*vectors.shape[:-2], -1)
        return nn.Dense(1)(nn.relu(nn.Dense(w.HIDDEN)(x)))[..., 0]


def _clicks(rows: int) -> list[tuple[jax.Array, jax.Array]]:
    ids, labels = w.clicks(rows)
    return [(jnp.asarray(batch), jnp.asarray(labels)) for batch in ids]


def click_model(rule: str, rows: int) -> Runner:
    """A stock Flax model: an embedding, and one hidden layer."""
    model, batches = nn.Sequential([nn.Embed(rows, w.WIDTH), Tower()]), _clicks(rows)
    params = jax.jit(model.init)(jax.random.key(0), batches[0][0])
    if rule.startswith("lazy_dpsgd"):
        chosen = jax.tree.map_with_path(lambda p, _: p[-1].key == "embedding", params)
        params = jpd.privacy.defer(params, chosen, _private_key(rule))
    tx, grad = _optimizer(rule)

    def loss(params: Any, ids: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model.apply(params, ids)
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    return _runner(tx, params, lambda *args: (grad(loss)(*args), {}), batches)


def feature_model(rule: str, rows: int) -> Runner:
    """The click model on a `FeatureTable`, whose weights are added to the logit."""
    params = {
        "table": jpd.FeatureTable.zeros(rows, w.WIDTH),
        "tower": Tower().init(jax.random.key(0), jnp.zeros((w.FIELDS, w.WIDTH))),
    }

    def loss(params: Any, ids: jax.Array, labels: jax.Array) -> jax.Array:
        weight, embedding = params["table"]
        logits = Tower().apply(params["tower"], embedding[ids]) + weight[ids].sum(-1)
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    def grad(params: Any, ids: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
        seen = jpd.Impressions(ids, labels, slots=jnp.arange(w.FIELDS))
        return jpd.grad(loss)(params, ids, labels), {"impressions": seen}

    return _runner(_optimizer(rule)[0], params, grad, _clicks(rows))


def compiling(rule: str, tables: int) -> Runner:
    """Traces, lowers and compiles a step. Tables have from 100 to a million rows."""
    jax.config.update("jax_enable_compilation_cache", False)
    tx, grad = _optimizer(rule)

    def arguments() -> tuple[Any, ...]:
        lengths = np.geomspace(100, 10**6, tables).astype(int)
        params = {
            "tables": [jnp.zeros((rows, w.WIDTH)) for rows in lengths],
            "tower": Tower().init(jax.random.key(0), jnp.zeros((tables, w.WIDTH))),
        }
        batch = jnp.zeros((w.EXAMPLES, tables), jnp.int32), jnp.zeros(w.EXAMPLES)
        return params, tx.init(params), batch

    def loss(params: Any, ids: jax.Array, labels: jax.Array) -> jax.Array:
        vectors = [table[ids[:, i]] for i, table in enumerate(params["tables"])]
        logits = Tower().apply(params["tower"], jnp.stack(vectors, 1))
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    train = _train(tx, lambda *args: (grad(loss)(*args), {}))
    shapes = jax.eval_shape(arguments)

    def build(*_: Any) -> Any:
        return train.lower(*shapes).compile()

    return Runner(build, compiled=build, prepare=jax.clear_caches)


def private_mlp(library: str) -> Runner:
    layers = [layer for n in w.MLP_SIZES[1:] for layer in (nn.Dense(n), nn.relu)]
    model, batch = nn.Sequential(layers[:-1]), tuple(map(jnp.asarray, w.images()))
    key = jax.random.key(0)

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = model.apply(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    if library == "optax":
        tx = optax.contrib.dpsgd(w.RATE, 1.0, 1.0, 0)
        grad = jax.vmap(jax.grad(loss), (None, 0, 0))
    elif library == "jax_privacy":
        import jax_privacy

        noise = jax_privacy.noise_addition.gaussian_privatizer(stddev=1, prng_key=key)
        tx = optax.chain(noise, optax.sgd(w.RATE / w.MLP_BATCH))
        grad = jax_privacy.clipped_grad(loss, l2_clip_norm=1.0, batch_argnums=(1, 2))
    else:
        tx = jpd.dpsgd(w.RATE, 1.0, 1.0, key, expected_batch_size=w.MLP_BATCH)
        grad = functools.partial(jpd.per_example_grad(loss), mask=None)
    params = model.init(key, batch[0])
    return _runner(tx, params, lambda *args: (grad(*args), {}), [batch])


def hashing(strings: bool, count: int = 10**6) -> Runner:
    values = w.ids(2**31 - 1, (count // w.BATCHES + 1,), "uniform").ravel()[:count]
    values = [f"user_{x}" for x in values] if strings else values.astype("int64")
    return Runner(lambda _: jpd.hash_ids(values, 10**6))


def renorm(p: float, backward: bool, plain: bool = False, rows: int = 4096) -> Runner:
    x = jnp.asarray(w.normal(rows, 1024))
    dy, limit = x[::-1], float(jnp.median(jnp.linalg.norm(x, p, axis=1)))

    def forward(x: jax.Array) -> jax.Array:
        if not plain:
            return jpd.renorm(x, p, 0, limit)
        norm = (abs(x) ** p).sum(1, keepdims=True) ** (1 / p)
        return x * jnp.minimum(1, limit / norm)

    @jax.jit
    def run(x: jax.Array, dy: jax.Array) -> Any:
        if not backward:
            return forward(x)
        y, pull_back = jax.vjp(forward, x)
        return y, pull_back(dy)

    return Runner(
        lambda _: jax.block_until_ready(run(x, dy)),
        lambda: [forward(x)],
        compiled=lambda: run.lower(x, dy).compile(),
    )
