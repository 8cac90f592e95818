"""PyTorch and Opacus. Each is timed at its best number of threads."""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from benchmarks import workloads as w
from benchmarks.race import Runner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
tensor = functools.partial(torch.tensor, device=DEVICE)
warnings.filterwarnings("ignore", "Full backward hook|Sparse invariant checks")


def runner(step: Callable[[int], Any], tables: Sequence[Any] = ()) -> Runner:
    def blocking(i: int) -> None:
        step(i)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    counts = {1, torch.get_num_threads()}
    variants = tuple(functools.partial(torch.set_num_threads, n) for n in counts)
    return Runner(blocking, lambda: [t.numpy(force=True) for t in tables], variants)


def _optimizer(rule: str, params: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
    options = {"eps": w.ADAM_EPS} if rule == "SparseAdam" else {}
    return getattr(torch.optim, rule)(params, w.RATE, **options)


def table(rule: str, **sizes: Any) -> Runner:
    weights, ids, targets = map(tensor, w.table(**sizes))
    table = nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    optimizer = _optimizer(rule, [table.weight])
    batches = list(ids.long())

    def step(i: int) -> None:
        optimizer.zero_grad()
        rows = table(batches[i])
        rows.backward(rows.detach() - targets)
        optimizer.step()

    return runner(step, [table.weight])


def bags(rule: str, **sizes: Any) -> Runner:
    weights, ids, targets = map(tensor, w.bags(**sizes))
    tables = [
        nn.EmbeddingBag.from_pretrained(weights.clone(), False, mode="sum", sparse=True)
        for _ in targets
    ]
    params = [table.weight for table in tables]
    optimizer = _optimizer(rule, params)
    batches = list(ids.long())

    def step(i: int) -> None:
        optimizer.zero_grad()
        for table, bags, target in zip(tables, batches[i], targets, strict=True):
            pooled = table(bags)
            pooled.backward(pooled.detach() - target)
        optimizer.step()

    return runner(step, params)


def _ghost_clipping(model: nn.Module, loss: nn.Module, xs: Any, y: Any) -> Runner:
    import opacus
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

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

    return runner(step)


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

    return runner(step, [torch.renorm(x, p, 0, limit)])
