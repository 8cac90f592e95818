"""Tracing an update on blocks of other lengths, to see what it does with them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxopt_pd._optim import dataflow, layout, refusals
from jaxopt_pd._optim.block import Infos, Leaf
from jaxopt_pd._optim.dataflow import Labels


class Inputs(NamedTuple):
    """The leaves of what `tx` is given. Those that follow a table are its block."""

    grads: list[jax.Array]
    state: list[jax.Array]
    params: list[jax.Array] | None
    blocks: Infos


@dataclasses.dataclass(frozen=True)
class Probe:
    run: Callable[[Inputs], object]
    inputs: Inputs
    leaves: list[Leaf]
    followed: list[int | None]  # for each leaf of the state, that of the params

    def trace(self, lengths: list[int | None]) -> core.ClosedJaxpr:
        """With so many rows in the block of each leaf. None leaves it as it is."""

        def resized(i: int | None, tree: Any) -> Any:
            if i is None or (length := lengths[i]) is None:
                return tree
            return jax.tree.map(lambda x: layout.with_rows(x, length), tree)

        grads, state, params, blocks = self.inputs
        each = range(len(grads))
        inputs = Inputs(
            list(map(resized, each, grads)),
            list(map(resized, self.followed, state)),
            params and list(map(resized, each, params)),
            dict(zip(blocks, map(resized, each, blocks.values()), strict=True)),
        )
        return jax.make_jaxpr(self.run)(inputs)

    def check(self, is_tower: list[bool], before: list[str | None]) -> list[Labels]:
        """Refuses what would be wrong. Gives the findings on the way to each step."""
        grads, _, params, blocks = self.inputs
        whole = [
            x.shape.shape[0] if x.block.ids is not None and x.block.ids.size else None
            for x in self.leaves
        ]
        if any(whole):
            refusals.check_alike(self.trace(whole), self.trace([None] * len(whole)))

        stored = [Labels(() if flag else {dataflow.STORED}) for flag in is_tower]
        labels = (  # as Inputs
            [Labels({dataflow.GRADIENT, stage}) for stage in before],
            [Labels() if i is None else stored[i] for i in self.followed],
            params and [x | {dataflow.WEIGHTS} for x in stored],
            jax.tree.map(lambda _: Labels(), blocks),
        )
        probed = [
            None if flag or not g.ndim else dataflow.PROBED_ROWS
            for g, flag in zip(grads, is_tower, strict=True)
        ]
        found = dataflow.findings(self.trace(probed), jax.tree.leaves(labels))
        for each in found[: len(grads)]:
            refusals.check_findings(each)
        return found[: len(grads)]
