"""Runs the tables of docs/porting.md against the peers: `python -m benchmarks.porting`.

Optimizers are built from the page's own expressions, and a row with no check fails.
"""

import functools
import pathlib
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import opacus
import optax
import tensorflow as tf
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
from torch import nn
from torchrec import JaggedTensor
from torchrec.modules import mc_modules

import jaxopt_pd as jpd

Steps = list[tuple[np.ndarray, np.ndarray]]  # Ids, and the gradient of each.

# Each row's gradients keep one size, so that large ones cannot hide an error in small.
SCALES = np.tile([*np.logspace(-8, 0, 9), 0], 3)
ROWS, WIDTH, RATE, TOLERANCE = len(SCALES), 8, 0.3, 2e-5
RNG = np.random.default_rng(0)
ZEROS = np.zeros((ROWS, WIDTH), np.float32)
TABLE = RNG.normal(size=ZEROS.shape).astype(np.float32)


def _step(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ids, np.float32(RNG.normal(size=(len(ids), WIDTH)) * SCALES[ids, None])


def _idle(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ids, ZEROS[ids]


# Ids repeat and skip steps. Ten rows come late, and the last ten never.
STEPS = [_step(RNG.integers(0, n, 2 * n)) for n in (10, 10, 10, 20, 20, 20)]
STEPS += [_idle(np.arange(20)), _step(np.arange(20))]
EVERY_ROW = [_step(np.arange(ROWS).repeat(2)) for _ in range(6)]


TEXT = (pathlib.Path(__file__).parent.parent / "docs/porting.md").read_text()


def _tables() -> dict[str, list[str]]:
    """The other cells of each row after Paddle's, by the first code in its first."""
    bodies = re.findall(r"^\| ---.*\n((?:\|.*\n)+)", TEXT.split("## Keras")[1], re.M)
    rows = [line.split("|")[1:-1] for line in "".join(bodies).splitlines()]
    return {first.split("`")[1]: rest for first, *rest in rows}


PAGE = _tables()
CHECKS: dict[str, Callable[[str], None]] = {}


def checks(*rows: str) -> Callable[[Callable[[str], None]], None]:
    return lambda check: CHECKS.update(dict.fromkeys(rows, check))


def _gap(ours: Any, theirs: Any) -> float:
    """The largest difference within a row, over the size of that row."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    size = np.maximum(abs(theirs).max(-1, keepdims=True), 1e-30)
    return (abs(ours - theirs) / size).max()


def agree(ours: Any, theirs: Any) -> None:
    assert (gap := _gap(ours, theirs)) < TOLERANCE, f"They differ by {gap:.2g}."


def differ(ours: Any, theirs: Any) -> None:
    assert (gap := _gap(ours, theirs)) > 100 * TOLERANCE, f"The gap is {gap:.2g}."


def _evaluate(code: str, eps: float) -> Any:
    return eval(code, vars(jpd) | {"optax": optax, "lr": RATE, "eps": eps})


def mapped(row: str, eps: float = 1e-8) -> Any:
    """The optimizer that the page gives for a row."""
    code = PAGE[row][0].split("`")[1]
    return mapped(code, eps) if code in PAGE else _evaluate(code, eps)


def run_ours(tx: Any, steps: Steps = STEPS, start: Any = ZEROS) -> np.ndarray:
    """The table after each step, as from the other `run_` functions."""
    table, history = jnp.asarray(start), []
    state, update = tx.init(table), jax.jit(tx.update)
    for ids, values in steps:
        updates, state = update(jpd.SparseRows(ids, values, ROWS), state, table)
        history.append(table := optax.apply_updates(table, updates))
    return np.array(history)


def run_keras(
    steps: Steps = STEPS, start: Any = ZEROS, dense: bool = True, **settings: Any
) -> np.ndarray:
    layer = keras.layers.Embedding(ROWS, WIDTH, weights=[start])
    optimizer, history = keras.optimizers.Ftrl(**settings), []
    for ids, values in steps:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ids) * values)
        grad = tape.gradient(loss, layer.embeddings)
        optimizer.apply([tf.convert_to_tensor(grad) if dense else grad], layer.weights)
        history.append(layer.embeddings.numpy())
    return np.array(history)


def _embedding(start: Any, kind: Any = nn.Embedding, **settings: Any) -> Any:
    return kind.from_pretrained(torch.tensor(start), freeze=False, **settings)


def run_torch(
    kind: Any, steps: Steps = STEPS, start: Any = ZEROS, **settings: Any
) -> np.ndarray:
    layer = _embedding(start, sparse=True, **settings)
    optimizer, history = kind(layer.parameters(), RATE), []
    for ids, values in steps:
        optimizer.zero_grad()
        layer(torch.tensor(ids)).backward(torch.tensor(values))
        optimizer.step()
        history.append(layer.weight.numpy(force=True).copy())
    return np.array(history)


def _fbgemm(rule: str, **settings: Any) -> Any:
    table = ROWS, WIDTH, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [table], optimizer=ops.OptimType[rule], **settings
    )


def run_fbgemm(
    rule: str, steps: Steps = STEPS, start: Any = ZEROS, **settings: Any
) -> np.ndarray:
    module, history = _fbgemm(rule, **settings), []
    table = module.split_embedding_weights()[0].copy_(torch.tensor(start))
    for ids, values in steps:
        rows = module(torch.tensor(ids), torch.arange(len(ids) + 1))
        rows.backward(torch.tensor(values))
        history.append(table.numpy().copy())
    return np.array(history)


def _ftrl(learning_rate: float = RATE, **settings: Any) -> Any:
    return jpd.ftrl(
        learning_rate, **{"initial_accumulator": 0.1, "warm_start": False} | settings
    )


def _keras_ftrl(*args: Any, l1: float = 0, l2: float = 0, **settings: Any) -> Any:
    penalties = {
        "l1_regularization_strength": l1 + 1e-10,
        "l2_regularization_strength": l2 + 1e-10,
    }
    return run_keras(*args, **{"learning_rate": RATE} | penalties | settings)


@checks("learning_rate=0.001")
def _(row: str) -> None:
    agree(run_ours(_ftrl(0.001)), run_keras(l1_regularization_strength=1e-10))
    # An update is added to the old weights, so it is rounded at their size.
    ours, theirs = run_ours(_ftrl(), EVERY_ROW, TABLE), _keras_ftrl(EVERY_ROW, TABLE)
    agree(ours - TABLE, theirs - TABLE)
    agree(run_ours(_ftrl(), STEPS, TABLE)[:, 20:], TABLE[20:])
    agree(_keras_ftrl(STEPS, TABLE)[:, 20:], ZEROS[20:])
    differ(run_ours(_ftrl()), _keras_ftrl(dense=False))
    ids, values = STEPS[0]
    total, squares = (jpd.SparseRows(ids, values**n, ROWS).to_dense() for n in (1, 2))
    first = -RATE * total / np.sqrt(0.1 + squares)
    agree(first, run_keras(dense=False, learning_rate=RATE)[0])


@checks("learning_rate_power")
def _(row: str) -> None:
    ours = run_ours(_ftrl(lr_power=-0.3, beta=0.7))
    agree(ours, _keras_ftrl(learning_rate_power=-0.3, beta=0.7))


@checks("l1_regularization_strength")
def _(row: str) -> None:
    for penalties in ({}, {"l1": 1e-3, "l2": 0.2}):
        agree(run_ours(_ftrl(**penalties)), _keras_ftrl(**penalties))
    differ(run_ours(_ftrl()), run_keras(learning_rate=RATE))


@checks("initial_accumulator_value=0.1")
def _(row: str) -> None:
    differ(run_ours(jpd.ftrl(RATE)), _keras_ftrl())
    agree(run_ours(jpd.ftrl(RATE)), _keras_ftrl(initial_accumulator_value=0.0))


@checks("l2_shrinkage_regularization_strength")
def _(row: str) -> None:
    penalized = optax.chain(jpd.sparse(optax.add_decayed_weights(2 * 0.1)), _ftrl())
    theirs = _keras_ftrl(EVERY_ROW, TABLE, **{row: 0.1})
    differ(run_ours(penalized, EVERY_ROW, TABLE) - TABLE, theirs - TABLE)


def _same_lookup(read: Any, layer: Any, *args: Any) -> None:
    """`read(table)` and `layer(*args)` give the same rows and the same gradient."""
    theirs = layer(*(torch.tensor(x) for x in args))
    table = jnp.asarray(layer.weight.detach().numpy())
    agree(read(table), theirs.detach())
    dy = np.float32(RNG.normal(size=theirs.shape) * np.resize(SCALES, (len(theirs), 1)))
    theirs.backward(torch.tensor(dy))
    ours = jpd.grad(lambda table: (read(table) * dy).sum())(table)
    agree(ours.to_dense(), layer.weight.grad.to_dense())


@checks("nn.Embedding(sparse=True)")
def _(row: str) -> None:
    ids = STEPS[3][0]
    for read in (jpd.lookup, lambda t, i: t[i], lambda t, i: jnp.take(t, i, 0)):
        layer = _embedding(TABLE, sparse=True)
        _same_lookup(lambda table, read=read: read(table, ids), layer, ids)


@checks("nn.EmbeddingBag")
def _(row: str) -> None:
    lengths = np.arange(20) % 5
    real, offsets = np.arange(4) < lengths[:, None], lengths.cumsum() - lengths
    ids = np.where(real, RNG.integers(0, 20, real.shape), -1)
    factors = RNG.random(ids.shape, np.float32)
    for mode, weights in ("sum", None), ("mean", None), ("max", None), ("sum", factors):
        extra = [] if weights is None else [weights[real]]
        flat = {
            "ids": ids[real],
            "offsets": offsets,
            "weights": next(iter(extra), None),
        }
        for bags in ({"ids": ids, "weights": weights}, flat):
            read = functools.partial(jpd.lookup, combiner=mode, **bags)
            layer = _embedding(TABLE.round(), nn.EmbeddingBag, mode=mode)  # with ties
            _same_lookup(read, layer, ids[real], offsets, *extra)


@checks("tf.nn.embedding_lookup_sparse")
def _(row: str) -> None:
    real = np.arange(4) < 1 + np.arange(20)[:, None] % 4
    ids = np.where(real, RNG.integers(0, 20, real.shape), -1)
    factors = RNG.random(ids.shape, np.float32)
    dy = np.float32(RNG.normal(size=(len(ids), WIDTH)))

    def sparse(values: Any) -> Any:
        return tf.SparseTensor(np.argwhere(real), values[real], real.shape)

    for mode in ("sum", "mean", "sqrtn"):
        table = tf.Variable(TABLE)
        with tf.GradientTape() as tape:
            given = table, sparse(ids), sparse(factors)
            theirs = tf.nn.embedding_lookup_sparse(*given, combiner=mode)
        read = functools.partial(jpd.lookup, ids=ids, combiner=mode, weights=factors)
        agree(read(TABLE), theirs)
        ours = jpd.grad(lambda t, read=read: (read(t) * dy).sum())(jnp.asarray(TABLE))
        gradient = tape.gradient(theirs, table, tf.constant(dy))
        agree(ours.to_dense(), tf.convert_to_tensor(gradient))


@checks("scale_grad_by_freq")
def _(row: str) -> None:
    (ids, values), tx = STEPS[3], mapped(row)
    layer = _embedding(ZEROS, scale_grad_by_freq=True)
    layer(torch.tensor(ids)).backward(torch.tensor(values))
    grads, ones = (jpd.SparseRows(ids, x, ROWS) for x in (values, np.ones(len(ids))))
    updates, _ = tx.update(grads, tx.init(ZEROS), grad_divisor=ones)
    agree(updates.to_dense(), -RATE * layer.weight.grad)


@checks("padding_idx")
def _(row: str) -> None:
    ids, zeroed = np.arange(40) % 7, np.vstack([ZEROS[:1], TABLE[1:]])
    for outside in (-1, ROWS):
        read = functools.partial(jpd.lookup, ids=np.where(ids == 0, outside, ids))
        _same_lookup(read, _embedding(zeroed, padding_idx=0, sparse=True), ids)
    differ(read(TABLE), _embedding(TABLE, padding_idx=0)(torch.tensor(ids)).detach())


@checks("max_norm")
def _(row: str) -> None:
    tx = optax.chain(jpd.sparse_sgd(RATE), jpd.renorm_rows(2.5))
    theirs = run_torch(torch.optim.SGD, STEPS, TABLE, max_norm=2.5)
    read = [_embedding(t, max_norm=2.5)(torch.arange(ROWS)).detach() for t in theirs]
    ours = run_ours(tx, STEPS, jpd.renorm(TABLE, 2, 0, 2.5))
    agree(ours, read)
    differ(ours[:, :10], theirs[:, :10])
    differ(run_ours(tx, STEPS, TABLE), read)


@checks("optim.SGD")
def _(row: str) -> None:
    agree(run_ours(mapped(row)), run_torch(torch.optim.SGD))


@checks("optim.Adagrad")
def _(row: str) -> None:
    agree(run_ours(mapped(row, 1e-10)), run_torch(torch.optim.Adagrad))


@checks(*(row for row in PAGE if row.startswith("optax.")))
def _(row: str) -> None:
    for size, cell in zip((1e-8, 1e-5, 1), PAGE[row], strict=True):
        first = [(np.arange(ROWS), ZEROS + size)]
        peers = {
            1e-10: run_torch(torch.optim.Adagrad, first),
            1e-8: run_fbgemm("EXACT_ADAGRAD", first, learning_rate=RATE),
        }
        ratios = ", ".join(
            f"{(run_ours(jpd.sparse(_evaluate(row, eps)), first) / theirs).mean():.3f}"
            for eps, theirs in peers.items()
        )
        assert ratios == cell.strip(), f"At {size} the ratios are {ratios}."


@checks("optim.SparseAdam")
def _(row: str) -> None:
    def correction(t: Any) -> Any:
        return np.sqrt(1 - 0.999**t) / (1 - 0.9**t)

    tx, kind = mapped(row), torch.optim.SparseAdam
    agree(run_ours(tx, EVERY_ROW), run_torch(kind, EVERY_ROW))
    ours, theirs = run_ours(tx), run_torch(kind)
    differ(ours, theirs)
    visits = np.cumsum([np.isin(range(ROWS), ids) for ids, _ in STEPS], 0).clip(1)
    ratios = correction(np.arange(len(STEPS))[:, None] + 1) / correction(visits)
    agree((np.diff(ours, axis=0, prepend=0) * ratios[..., None]).cumsum(0), theirs)
    # The ratio is least in the first steps, and greatest in the limit.
    late = [_idle(np.array([0]))] * 8000
    for i, step in enumerate([*range(ROWS - 2), -1], 1):
        late[step] = np.array([i]), ZEROS[:1] + 1
    ratios = run_torch(kind, late)[-1, 1:, 0] / run_ours(tx, late[:1])[0, 1, 0]
    span = f"{ratios.min():.2g} to {ratios.max():.2g} times"
    assert span in PAGE[row][1], f"The first step is {span} as long."


@checks("torch.renorm")
def _(row: str) -> None:
    def both(x: Any, p: float, limit: float) -> tuple[Any, Any]:
        """Ours and theirs, each as the result and the gradient."""
        dy, leaf = STEPS[3][1][:ROWS], torch.tensor(x, requires_grad=True)
        y, pull_back = jax.vjp(lambda x: jpd.renorm(x, p, 0, limit), x)
        theirs = torch.renorm(leaf, p, 0, limit)
        theirs.backward(torch.tensor(dy))
        return np.array([y, *pull_back(dy)]), np.array([theirs.detach(), leaf.grad])

    for p in (1, 2, 2.5, np.inf):
        agree(*both(TABLE, p, float(np.median(np.linalg.norm(TABLE, p, 1)))))
    small = 1e-6 * TABLE
    (ours, _), (theirs, _) = both(small, 2, 1e-7)
    differ(ours, theirs)
    agree(ours / (1 + 1e-7 / np.linalg.norm(small, axis=1, keepdims=True)), theirs)
    (_, below), (ours, theirs), (_, above) = (
        both(np.hstack([ZEROS[:, :1] + x, TABLE[:, 1:]]), 1, 1)
        for x in (-1e-9, 0, 1e-9)
    )
    differ(ours, theirs)
    agree(ours, above)
    agree(theirs, (below + above) / 2)


def _private(steps: Steps, clip: float, noise: float) -> tuple[Any, Any]:
    """Our tables and Opacus's, where each id is an example."""
    tx = jpd.dpsgd(RATE, clip, noise, jax.random.key(0), expected_batch_size=25)
    grad = jpd.per_example_grad(lambda table, i, value: table[i] @ value)
    table, ours, theirs = jnp.asarray(ZEROS), [], []
    state, model = tx.init(table), opacus.GradSampleModule(_embedding(ZEROS))
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(model.parameters(), RATE),
        noise_multiplier=noise,
        max_grad_norm=clip,
        expected_batch_size=25,
        generator=torch.Generator().manual_seed(0),
    )
    for ids, values in steps:
        updates, state = tx.update(grad(table, ids, values, mask=None), state, table)
        ours.append(table := optax.apply_updates(table, updates))
        optimizer.zero_grad()
        (model(torch.tensor(ids)) * torch.tensor(values)).sum(1).mean().backward()
        optimizer.step()
        theirs.append(next(model.parameters()).numpy(force=True).copy())
    return np.array(ours), np.array(theirs)


@checks("max_grad_norm")
def _(row: str) -> None:
    agree(*_private(STEPS, 0.2, 0))
    values = 1e-5 * TABLE
    ours, theirs = _private([(np.arange(ROWS), values)], 1e-6, 0)
    differ(ours, theirs)
    agree(ours / (1 + 1e-6 / np.linalg.norm(values, axis=1, keepdims=True)), theirs)
    # 24,000 draws give each deviation to half a percent.
    tables = _private([_idle(np.arange(20))] * 100, 0.2, 3)
    np.testing.assert_allclose(*(np.diff(t, axis=0).std() for t in tables), rtol=0.03)


@checks("EXACT_SGD", "EXACT_ROWWISE_ADAGRAD", "EXACT_ADAGRAD")
def _(row: str) -> None:
    theirs = run_fbgemm(row, learning_rate=RATE)
    agree(run_ours(mapped(row)), theirs)
    agree(theirs * 0.01 / RATE, run_fbgemm(row))
    if row == "EXACT_ADAGRAD":
        differ(run_ours(jpd.elementwise_adagrad(RATE)), theirs)
    # Stochastic rounding would move a fifth of these weights.
    half = {"weights_precision": ops.SparseType.FP16, "learning_rate": 1e-4}
    assert _fbgemm(row, **half).stochastic_rounding
    agree(run_fbgemm(row, [(np.arange(ROWS), ZEROS + 1)], ZEROS + 1, **half), ZEROS + 1)


@checks("ADAM", "PARTIAL_ROWWISE_ADAM")
def _(row: str) -> None:
    assert "not run" in PAGE[row][1]
    with np.testing.assert_raises_regex(AssertionError, "not supported in CPU mode"):
        _fbgemm(row)


@checks("MCHManagedCollisionModule", "LRU_EvictionPolicy", "LFU_EvictionPolicy")
def _(row: str) -> None:
    def run(interval: int, batches: list[list[int]]) -> list[list[int]]:
        policy = getattr(mc_modules, row if "Policy" in row else "LRU_EvictionPolicy")
        module = mc_modules.MCHManagedCollisionModule(
            3, torch.device("cpu"), policy(), interval
        )
        each = [
            {"ids": JaggedTensor(torch.tensor(b), lengths=torch.tensor([len(b)]))}
            for b in batches
        ]
        return [module.remap(module.profile(x))["ids"].values().tolist() for x in each]

    waiting, admitted = run(2, [[2**40, 7]] * 2)
    assert (waiting, sorted(admitted)) == ([2, 2], [0, 1])
    rows, vocab = jpd.Vocabulary.empty(2).assign(jpd.pack_ids([2**40, 7]))
    assert rows.tolist() == [0, 1]
    assert run(1, [[2**40, 7], [9, 9, 9]])[1][0] < 2
    assert vocab.assign(jpd.pack_ids([9, 9, 9]))[0].tolist() == [-1] * 3


def check_moments() -> None:
    """The page's recipe, and its remark on FBGEMM."""
    page: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", TEXT, re.S)[-1], page)
    layer = nn.Embedding.from_pretrained(torch.zeros(ROWS, WIDTH), False, sparse=True)
    adam, tx = torch.optim.SparseAdam(layer.parameters(), RATE), jpd.sparse_adam(RATE)
    module = _fbgemm("EXACT_ROWWISE_ADAGRAD")
    rowwise = jpd.rowwise_adagrad_v2()
    squares = rowwise.init(ZEROS)
    for i, (ids, values) in enumerate(STEPS):
        grads, expected = jpd.SparseRows(ids, values, ROWS), None
        if i:
            saved = {
                k: np.asarray(x).copy() for k, x in adam.state[layer.weight].items()
            }
            table, state = page["from_sparse_adam"](
                tx, layer.weight.detach().numpy(), saved
            )
            expected = jax.block_until_ready(table + tx.update(grads, state)[0])
        adam.zero_grad()
        layer(torch.tensor(ids)).backward(torch.tensor(values))
        adam.step()
        if expected is not None:
            agree(expected, layer.weight.detach())
        module(torch.tensor(ids), torch.arange(len(ids) + 1)).backward(
            torch.tensor(values)
        )
        squares = rowwise.update(grads, squares)[1]
    agree(squares.g2sum[:, None], module.split_optimizer_states()[0][0][:, None])


def main() -> None:
    warnings.filterwarnings("ignore", "Full backward hook|Sparse invariant checks")
    if unmatched := PAGE.keys() ^ CHECKS.keys():
        sys.exit(f"These are a row or a check, but not both: {sorted(unmatched)}")
    check_moments()
    failures = 0
    for row, cells in PAGE.items():
        try:
            CHECKS[row](row)
            verdict = "not run" if "not run" in cells[-1] else "holds"
        except AssertionError:
            traceback.print_exc()
            verdict, failures = "FAILS", failures + 1
        print(f"{verdict:8}{row}", flush=True)
    sys.exit(f"{failures} rows fail." if failures else 0)


if __name__ == "__main__":
    main()
