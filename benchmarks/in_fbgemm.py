"""FBGEMM's fused kernels for the CPU."""

import warnings
from typing import Any

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

from benchmarks import fbgemm_penalty
from benchmarks import workloads as w
from benchmarks.in_torch import runner
from benchmarks.race import Runner


def table(rule: str, lifted: bool = False, **sizes: Any) -> Runner:
    weights, ids, targets = w.table(**sizes)
    return _fbgemm(rule, lifted, weights, ids[:, None, :, None], targets[None])


def bags(rule: str, lifted: bool, **sizes: Any) -> Runner:
    return _fbgemm(rule, lifted, *w.bags(**sizes))


def _fbgemm(rule: str, lifted: bool, weights: Any, ids: Any, targets: Any) -> Runner:
    """One fused CPU module for all tables, without bounds checks or rounding noise."""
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

    return runner(step, tables)
