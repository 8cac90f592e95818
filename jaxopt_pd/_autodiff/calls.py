"""Building a call, a loop, a branch or a `remat` again, around other bodies."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxopt_pd import _borrowed
from jaxopt_pd._autodiff import jaxprs

Given = TypeVar("Given")
Found = TypeVar("Found")
Value = Any  # An array. Operands that every turn shares may be anything.


@dataclasses.dataclass(frozen=True)
class Call:
    """All that is needed of such an equation, apart from its bodies."""

    name: str
    options: tuple[tuple[str, Hashable], ...] = ()
    branches: int = 1
    constants: int = 0
    carries: int = 0
    has_effects: bool = False

    @classmethod
    def of(cls, eqn: core.JaxprEqn) -> "Call":
        name, params = _borrowed.operation(eqn)
        if jaxprs.is_inlined(eqn):
            return cls(_borrowed.CALLS[0])
        if name == "cond":
            branches = len(params["branches"])
            return cls(name, branches=branches, has_effects=bool(eqn.effects))
        if name == "scan":
            options = tuple((x, params[x]) for x in ("length", "reverse", "unroll"))
            return cls(name, options, 1, *jaxprs.scan_sizes(eqn))
        # Some versions of JAX leave it out, and always prevent it.
        prevent_cse = bool(np.any(params.get("prevent_cse", True)))
        return cls(name, (("prevent_cse", prevent_cse), ("policy", params["policy"])))

    def shared(self, operands: Sequence[Value]) -> range:
        """The positions of the operands that reach a body as they are."""
        stop = self.constants if self.name == "scan" else len(operands)
        return range(self.name == "cond", stop)

    def rebuild(
        self,
        enter: Callable[[int, Sequence[Value], Given], tuple[list[Value], Found]],
        operands: Sequence[Value],
        given: Given,
    ) -> tuple[list[Value], Found]:
        """The results, and what `enter(branch, inputs, given)` finds beside them.

        A loop slices `given`, and stacks what is found.
        """
        options: dict[str, Any] = dict(self.options)
        if self.name in _borrowed.CALLS:
            return enter(0, operands, given)
        if self.name == "cond":
            each = range(self.branches)
            branches = [functools.partial(enter, i, operands[1:], given) for i in each]
            return lax.switch(operands[0], branches)
        if self.name == _borrowed.REMAT:
            return jax.checkpoint(lambda x: enter(0, operands, x), **options)(given)

        def turn(
            carry: Sequence[Value], sliced: tuple[Sequence[Value], Given]
        ) -> tuple[list[Value], tuple[list[Value], Found]]:
            inputs = [*operands[: self.constants], *carry, *sliced[0]]
            results, found = enter(0, inputs, sliced[1])
            return results[: self.carries], (results[self.carries :], found)

        rest = list(operands[self.constants :])
        carry, (stacked, found) = lax.scan(
            turn, rest[: self.carries], (rest[self.carries :], given), **options
        )
        return [*carry, *stacked], found
