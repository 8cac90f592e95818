"""Which parameters feed a lookup, and by what route.

It is a judgement from sizes. It decides which leaves `grad` tries to make sparse, and
which get a warning. A wrong judgement changes the form of a gradient, never its value.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.core
import jax.numpy as jnp
from jax.extend import core

from jaxopt_pd import _borrowed, _kernels
from jaxopt_pd._autodiff import jaxprs

# A piece of a parameter with so many numbers may be a table itself.
_TABLE_SIZE = 2**13
# A window of rows is a lookup if so many fit into what it is cut from.
WINDOWS = 16
_PRODUCTS = ("dot_general", "conv_general_dilated")
_MAKE_ONE_HOT = ("eq", "convert_element_type", "broadcast_in_dim", "reshape")
# Their jaxprs combine two numbers, and are not called on the operands.
_COMBINERS = ("scatter", "reduce", "select_and")

Operations = tuple[str, ...]


class Route(NamedTuple):
    """From a parameter to a lookup, which reads `slice_size` numbers for each id."""

    operations: Operations
    slice_size: int
    is_constant: bool = False

    @property
    def has_a_product(self) -> bool:
        return any(name in _PRODUCTS for name in self.operations)


class _Flow(NamedTuple):
    """The parameters that a value stands for, or that it is an activation."""

    leaves: Mapping[int, Operations] = {}
    is_activation: bool = False
    is_one_hot: bool = False  # or the range that one is made from


def routes(traced: core.ClosedJaxpr, *, loose: bool = False) -> list[list[Route]]:
    """For each input, the lookups of it or of what stands for it.

    A product with data, or anything computed from looked-up rows, is an activation, and
    a lookup of that is no sign of a table. `loose` misses no function of a row, at the
    price of counting some activations.
    """
    inputs = traced.jaxpr.invars
    search = _Search([jaxprs.type_of(var).shape for var in inputs], loose)
    search.walk(traced.jaxpr, [_Flow({leaf: ()}) for leaf in range(len(inputs))])
    return search.found


class _Search:
    def __init__(self, shapes: Sequence[tuple[int, ...]], loose: bool) -> None:
        self.found: list[list[Route]] = [[] for _ in shapes]
        self._shapes, self._loose = shapes, loose

    def walk(self, jaxpr: core.Jaxpr, inputs: Sequence[_Flow]) -> list[_Flow]:
        env = dict(zip(jaxpr.invars, inputs, strict=True))

        def flows(atoms: Sequence[jaxprs.Atom]) -> list[_Flow]:
            return [
                env.get(a, _Flow()) if isinstance(a, core.Var) else _Flow()
                for a in atoms
            ]

        for eqn in jaxpr.eqns:
            given = flows(eqn.invars)
            if eqn.primitive.name == "iota":
                env[eqn.outvars[0]] = _Flow(is_one_hot=True)
            elif any(flow != _Flow() for flow in given) or jaxprs.is_inlined(eqn):
                results = self._call(eqn, given) or self._visit(eqn, given)
                env.update(zip(eqn.outvars, results, strict=True))
        return flows(jaxpr.outvars)

    def _call(self, eqn: core.JaxprEqn, given: list[_Flow]) -> list[_Flow]:
        """Nothing, unless `eqn` calls functions with its last operands."""
        name, params = _borrowed.operation(eqn)
        if name.startswith(_COMBINERS):
            return []
        if not jaxprs.is_inlined(eqn):
            given = [_through(eqn, flow) for flow in given]
        each = [
            self.walk(called, given[len(given) - len(called.invars) :])
            for called in core.jaxprs_in_params(params)
            if len(called.invars) <= len(given)
            and len(called.outvars) == len(eqn.outvars)
        ]
        return [_join(flows) for flows in zip(*each, strict=True)]

    def _visit(self, eqn: core.JaxprEqn, given: list[_Flow]) -> list[_Flow]:
        name, sizes = eqn.primitive.name, list(map(_size, eqn.invars))
        if not any(flow.leaves or flow.is_activation for flow in given):
            return [_Flow(is_one_hot=name in _MAKE_ONE_HOT)] * len(eqn.outvars)
        if name == "dot_general" and any(flow.is_one_hot for flow in given):
            for leaf, operations in _join(given).leaves.items():
                row_size = math.prod(self._shapes[leaf][1:])
                self.found[leaf].append(Route(operations, row_size))
        if slice_size := _slice_size(eqn, self._loose):
            for leaf, operations in given[0].leaves.items():
                self.found[leaf].append(Route(operations, slice_size, name == "slice"))
            if slice_size < _TABLE_SIZE and not self._loose:
                return [_Flow(is_activation=True)]
        if not self._loose:
            if any(
                x.is_activation and n > 1 for x, n in zip(given, sizes, strict=True)
            ):
                return [_Flow(is_activation=True)] * len(eqn.outvars)
            if name in _PRODUCTS:
                if not all(flow.leaves for flow in given) and not _mixes_rows(eqn):
                    return [_Flow(is_activation=True)]
                pairs = zip(given, sizes, strict=True)
                given = [max(pairs, key=lambda x: (bool(x[0].leaves), x[1]))[0]]
        leaves = _through(eqn, _join(given)).leaves

        def result(var: core.Var) -> _Flow:
            # A result no larger than a row no longer stands for the leaf.
            shapes = {leaf: self._shapes[leaf] for leaf in leaves}
            least = {leaf: min(x) if x[1:] else 1 for leaf, x in shapes.items()}
            fit = [x for x in leaves if self._loose or _size(var) > least[x]]
            is_float = _size(var) and jnp.issubdtype(_dtype(var), jnp.inexact)
            is_kept = is_float or self._loose
            return _Flow({leaf: leaves[leaf] for leaf in fit} if is_kept else {})

        return list(map(result, eqn.outvars))


def _mixes_rows(eqn: core.JaxprEqn) -> bool:
    """Whether it is a square matrix times a tall one, as a graph's layer is."""
    left, right = jaxprs.operand_shapes(eqn)
    return len(right) == 2 and left == (right[0], right[0]) and right[0] > 4 * right[1]


def _size(atom: jaxprs.Atom) -> int:
    return atom.aval.size if isinstance(atom.aval, jax.core.ShapedArray) else 0


def _dtype(var: core.Var) -> jnp.dtype:
    return jaxprs.type_of(var).dtype


def _join(flows: Sequence[_Flow]) -> _Flow:
    leaves = {leaf: x for flow in reversed(flows) for leaf, x in flow.leaves.items()}
    is_one_hot = all(flow.is_one_hot for flow in flows)
    return _Flow(leaves, any(flow.is_activation for flow in flows), is_one_hot)


def _through(eqn: core.JaxprEqn, flow: _Flow) -> _Flow:
    name = jaxprs.describe(eqn)
    leaves = {k: x if name in x else (*x, name) for k, x in flow.leaves.items()}
    return flow._replace(leaves=leaves)


def _slice_size(eqn: core.JaxprEqn, loose: bool) -> int:
    """How many numbers `eqn` reads for each id. Zero if it is no lookup."""
    name = eqn.primitive.name
    if eqn.primitive is _kernels.pool_p:
        return math.prod(jaxprs.operand_shapes(eqn)[0][1:])
    if name not in ("gather", "dynamic_slice") and not (loose and name == "slice"):
        return 0
    shape, result = jaxprs.operand_shapes(eqn)[0], jaxprs.type_of(eqn.outvars[0])
    sizes = eqn.params.get("slice_sizes", result.shape)
    picks_one = any(size == 1 < n for size, n in zip(sizes, shape, strict=True))
    is_window = bool(shape) and sizes[0] * (2 if loose else WINDOWS) <= shape[0]
    return math.prod(sizes) if picks_one or is_window else 0
