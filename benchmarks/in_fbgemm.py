"""FBGEMM's fused kernels for the CPU."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
from torch import nn

from benchmarks import fbgemm_penalty
from benchmarks import workloads as w
from benchmarks.in_torch import runner
from benchmarks.race import Runner


def table(rule: str, lifted: bool = False, tables: int = 1, **sizes: Any) -> Runner:
    weights, ids, targets = w.table(**sizes)
    targets = targets.reshape(tables, -1, targets.shape[1])
    return _squared_loss(rule, lifted, weights, ids[..., None], targets)


def bags(rule: str, lifted: bool = False, **sizes: Any) -> Runner:
    return _squared_loss(rule, lifted, *w.bags(**sizes))


def _module(rule: str, weights: np.ndarray, count: int) -> tuple[nn.Module, list[Any]]:
    """One fused CPU module for all tables, without bounds checks or rounding noise."""
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*weights.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)] * count,
        optimizer=ops.OptimType[rule],
        learning_rate=w.RATE,
        eps=1e-8,
        stochastic_rounding=False,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )
    start = torch.from_numpy(weights)
    return module, [table.copy_(start) for table in module.split_embedding_weights()]


def _runner(step: Callable[[int], None], tables: list[Any], must_lift: bool) -> Runner:
    def step_and_lift(i: int) -> None:
        nonlocal must_lift
        step(i)
        # The kernel exists only once a step has generated it.
        if must_lift and not fbgemm_penalty.lift():
            warnings.warn(
                "No penalty was lifted: FBGEMM runs as shipped.", stacklevel=1
            )
        must_lift = False

    return runner(step_and_lift, tables)


def _squared_loss(
    rule: str, lifted: bool, weights: Any, ids: Any, targets: Any
) -> Runner:
    module, tables = _module(rule, weights, len(targets))
    ids, targets = map(torch.from_numpy, (ids, targets))
    batches, targets = list(ids.long().flatten(1)), torch.hstack(list(targets))
    offsets = torch.arange(0, len(batches[0]) + 1, ids.shape[-1])

    def step(i: int) -> None:
        rows = module(batches[i], offsets)
        rows.backward(rows.detach() - targets)

    return _runner(step, tables, lifted)


def _tower(matrices: list[np.ndarray]) -> nn.Sequential:
    layers = []
    for matrix in matrices:
        layer = nn.Linear(*matrix.shape)
        layer.weight.data.copy_(torch.from_numpy(matrix).T)
        layer.bias.data.zero_()
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _by_offsets(data: w.Dlrm) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [
        (ids[ids >= 0], nn.functional.pad((ids >= 0).sum(-1).ravel().cumsum(0), (1, 0)))
        for ids in torch.from_numpy(data.ids).long()
    ]


def dlrm_tables(rule: str, lifted: bool, **sizes: Any) -> Runner:
    data = w.dlrm(**sizes)
    module, tables = _module(rule, data.table, sizes["tables"])
    batches = _by_offsets(data)
    targets = torch.hstack(list(torch.from_numpy(w.dlrm_targets(**sizes))))

    def step(i: int) -> None:
        rows = module(*batches[i % len(batches)])
        rows.backward(rows.detach() - targets)

    return _runner(step, tables, lifted)


def dlrm(rule: str, lifted: bool, **sizes: Any) -> Runner:
    """Its bags come without padding, by offsets that are made beforehand."""
    data, count = w.dlrm(**sizes), sizes["tables"]
    module, tables = _module(rule, data.table, count)
    bottom, top = _tower(data.bottom), _tower(data.top)
    optimizer = torch.optim.SGD([*bottom.parameters(), *top.parameters()], w.RATE)
    numbers, labels = map(torch.from_numpy, (data.numbers, data.labels))
    batches = _by_offsets(data)
    left, right = torch.triu_indices(count + 1, count + 1, 1)

    def step(i: int) -> None:
        optimizer.zero_grad()
        x = bottom(numbers).relu()
        stack = torch.cat([x, module(*batches[i % len(batches)])], 1)
        stack = stack.view(len(x), count + 1, -1)
        logits = top(torch.cat([x, (stack @ stack.mT)[:, left, right]], 1))[:, 0]
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()

    return _runner(step, tables, lifted)
