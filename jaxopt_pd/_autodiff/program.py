"""A traced function, and what is known of how it uses each input."""

import functools
import math
from collections.abc import Collection, Iterable

from jax.extend import core

from jaxopt_pd._autodiff import jaxprs, routes
from jaxopt_pd._autodiff.pushdown.hoist import hoist_lookups
from jaxopt_pd._autodiff.reads import Lookup
from jaxopt_pd._autodiff.routes import Route
from jaxopt_pd._autodiff.uses import Use, find_uses

# From this many numbers up, a pass over a leaf is a cost.
LARGE = 2**18


class Program:
    """`as_written` is the program that this one was rewritten from, or itself."""

    def __init__(
        self, traced: core.ClosedJaxpr, as_written: "Program | None" = None
    ) -> None:
        self.traced, self.as_written = traced, as_written or self
        self.uses: list[list[Use]] = [[] for _ in traced.in_avals]
        for use in find_uses(traced):
            self.uses[use.leaf].append(use)

    @functools.cached_property
    def routes(self) -> list[list[Route]]:
        return routes.routes(self.traced)

    @functools.cached_property
    def _loose_routes(self) -> list[list[Route]]:
        return routes.routes(self.traced, loose=True)

    @functools.cached_property
    def _may_be_hoisted(self) -> set[int]:
        def is_in_the_way(use: Use) -> bool:
            return not isinstance(use.read, Lookup)

        found = enumerate(self._loose_routes)
        return {
            leaf
            for leaf, each in found
            if each and self.shape(leaf) and any(map(is_in_the_way, self.uses[leaf]))
        }

    def shape(self, leaf: int) -> tuple[int, ...]:
        return jaxprs.type_of(self.traced.jaxpr.invars[leaf]).shape

    def is_likely_a_table(self, leaf: int) -> bool:
        """Whether to try for a sparse gradient of a leaf that a function reads first.

        A layer's weights may reach a lookup too, as its bias does in `logits[labels]`.
        They stay dense, for the stock optimizer that is likely to train them.
        """
        shape, found = self.shape(leaf), self._loose_routes[leaf]
        direct = [route for route in found if not route.has_a_product]
        if math.prod(shape) >= LARGE:
            read = sum(route.slice_size for route in direct)
            is_cut = 0 < routes.WINDOWS * read <= math.prod(shape)
            return is_cut or not all(route.is_constant for route in found)
        is_tall = len(shape) > 1 and shape[0] > math.prod(shape[1:])
        is_looked_up = not all(route.is_constant for route in direct)
        return bool(self.routes[leaf]) or (is_tall and is_looked_up)

    def lookups(self, leaf: int) -> list[Use]:
        """The lookups of a leaf. Indexing by constants alone does not make a table."""
        found = [(u, u.read) for u in self.uses[leaf] if isinstance(u.read, Lookup)]
        is_table = not all(read.is_constant for _, read in found)
        return [use for use, _ in found if is_table]

    def whole_reads(self, leaf: int, *, allow_frozen: bool = True) -> list[str]:
        """Names the operations, other than lookups, that read a leaf."""
        names = {u.operation for u in self.uses[leaf] if not isinstance(u.read, Lookup)}
        return sorted(names - {"stop_gradient"} if allow_frozen else names)

    def looked_up_alone(self, leaves: Iterable[int]) -> set[int]:
        """Those of `leaves` whose gradient comes through lookups, and only so."""
        return {i for i in leaves if self.lookups(i) and not self.whole_reads(i)}

    def hoisted(self, tables: Collection[int]) -> "Program":
        """An equal program, in which functions of their rows follow the lookups."""
        tables = [i for i in tables if self.whole_reads(i, allow_frozen=False)]
        if not tables or not (tables := self._may_be_hoisted.intersection(tables)):
            return self
        return Program(hoist_lookups(self.traced, tables), self)

    def hoisted_where_it_helps(self, leaves: Collection[int]) -> "Program":
        """`hoisted`, for those that nothing then reads whole."""
        while (program := self.hoisted(leaves)) is not self:
            tried = self._may_be_hoisted.intersection(leaves)
            leaves = {leaf for leaf in tried if not program.whole_reads(leaf)}
            if leaves == tried:
                break
        return program
