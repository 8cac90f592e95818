"""PyTorch, FBGEMM and Opacus. Each is timed at its best number of threads."""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import opacus
import torch
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from benchmarks import fbgemm_penalty
from benchmarks import workloads as w
from benchmarks.race import Runner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
tensor = functools.partial(torch.tensor, device=DEVICE)
warnings.filterwarnings("ignore", "Full backward hook")


def _runner(step: Callable[[int], Any], tables: Sequence[Any] = ()) -> Runner:
    def blocking(i: int) -> None:
        step(i)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    counts = {1, torch.get_num_threads()}
    variants = tuple(functools.partial(torch.set_num_threads, n) for n in counts)
    return Runner(blocking, lambda: [t.numpy(force=True) for t in tables], variants)


def fbgemm(rule: str, lifted: bool = False, **sizes: Any) -> Runner:
    weights, ids, targets = w.table(**sizes)
    return _fbgemm(rule, lifted, weights, ids[:, None, :, None], targets[None])


def fbgemm_bags(rule: str, lifted: bool, **sizes: Any) -> Runner:
    return _fbgemm(rule, lifted, *w.bags(**sizes))


def _fbgemm(rule: str, lifted: bool, weights: Any, ids: Any, targets: Any) -> Runner:
    """One fused CPU module for all tables, without bounds checks or rounding noise."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*weights.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)]
        * len(targets),
        optimizer=ops.OptimType[rule],
        learning_rate=w.RATE,
        eps=1e-8,
        stochastic_rounding=False,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )
    weights, ids, targets = map(torch.from_numpy, (weights, ids, targets))
    tables = [table.copy_(weights) for table in module.split_embedding_weights()]
    batches, targets = list(ids.long().flatten(1)), torch.hstack(list(targets))
    offsets = torch.arange(0, len(batches[0]) + 1, ids.shape[-1])
    must_lift = lifted

    def step(i: int) -> None:
        nonlocal must_lift
        rows = module(batches[i], offsets)
        rows.backward(rows.detach() - targets)
        # The kernel exists only once a step has generated it.
        if must_lift and not fbgemm_penalty.lift():
            warnings.warn(
                "No penalty was lifted: FBGEMM runs as shipped.", stacklevel=1
            )
        must_lift = False

    return _runner(step, tables)


def sparse_adam(**sizes: Any) -> Runner:
    weights, ids, targets = map(tensor, w.table(**sizes))
    table = nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), w.RATE, eps=w.ADAM_EPS)
    batches = list(ids.long())

    def step(i: int) -> None:
        optimizer.zero_grad()
        rows = table(batches[i])
        rows.backward(rows.detach() - targets)
        optimizer.step()

    return _runner(step, [table.weight])


def sparse_adam_bags(**sizes: Any) -> Runner:
    weights, ids, targets = map(tensor, w.bags(**sizes))
    tables = [
        nn.EmbeddingBag.from_pretrained(weights.clone(), False, mode="sum", sparse=True)
        for _ in targets
    ]
    params = [table.weight for table in tables]
    optimizer = torch.optim.SparseAdam(params, w.RATE, eps=w.ADAM_EPS)
    batches = list(ids.long())

    def step(i: int) -> None:
        optimizer.zero_grad()
        for table, bags, target in zip(tables, batches[i], targets, strict=True):
            pooled = table(bags)
            pooled.backward(pooled.detach() - target)
        optimizer.step()

    return _runner(step, params)


def _ghost_clipping(model: nn.Module, loss: nn.Module, xs: Any, y: Any) -> Runner:
    model = opacus.grad_sample.GradSampleModuleFastGradientClipping(model.to(DEVICE))
    optimizer = opacus.optimizers.DPOptimizerFastGradientClipping(
        torch.optim.SGD(model.parameters(), w.RATE),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        expected_batch_size=len(y),
    )
    criterion = DPLossFastGradientClipping(model, optimizer, loss)

    def step(i: int) -> None:
        optimizer.zero_grad()
        criterion(model(xs[i % len(xs)]).squeeze(-1), y).backward()
        optimizer.step()

    return _runner(step)


def private_click_model(rows: int) -> Runner:
    ids, labels = map(tensor, w.clicks(rows))
    model = nn.Sequential(
        nn.Embedding(rows, w.WIDTH),
        nn.Flatten(),
        nn.Linear(w.FIELDS * w.WIDTH, w.HIDDEN),
        nn.ReLU(),
        nn.Linear(w.HIDDEN, 1),
    )
    return _ghost_clipping(model, nn.BCEWithLogitsLoss(), ids.long(), labels)


def private_mlp() -> Runner:
    x, y = map(tensor, w.images())
    pairs = itertools.pairwise(w.MLP_SIZES)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    return _ghost_clipping(nn.Sequential(*layers[:-1]), nn.CrossEntropyLoss(), [x], y)


def renorm(p: float, backward: bool, rows: int = 4096) -> Runner:
    x = tensor(w.normal(rows, 1024))
    dy, limit = x.flip(0), float(x.norm(p, dim=1).quantile(0.5))
    x.requires_grad_(backward)

    def step(_: int) -> None:
        y = torch.renorm(x, p, 0, limit)
        if backward:
            torch.autograd.grad(y, x, dy)

    return _runner(step, [torch.renorm(x, p, 0, limit)])
