"""Following each parameter through a traced function, to list its uses."""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import jax
from jax import lax
from jax.extend import core

from jaxopt_pd import _arrays, _borrowed, _kernels
from jaxopt_pd._autodiff import jaxprs
from jaxopt_pd._autodiff.jaxprs import Atom, Path, type_of
from jaxopt_pd._autodiff.numbering import Identities, Identity
from jaxopt_pd._autodiff.reads import BagLookup, Lookup, Product, RaggedLookup
from jaxopt_pd._autodiff.views import Gathered, View

_Mode = lax.GatherScatterMode


class Use(NamedTuple):
    """One use of a leaf.

    Attributes:
        read: None if the operation may read all of the leaf.
        path: Of the equation whose result is perturbed.
        loops: The lengths of the loops around it.
        axes: The `shard_map` axes over which its result differs.
        listed_ids: Equal for lookups whose gradients are sure to list the same ids.
        gather_path: Of the gather, if the result is a later sum of its rows.
        is_read_again: Whether the way back reads the rows too, for their weights.
    """

    leaf: int
    operation: str
    read: Lookup | Product | None = None
    path: Path = ()
    loops: tuple[int, ...] = ()
    axes: _arrays.Axes = frozenset()
    listed_ids: Hashable = None
    gather_path: Path | None = None
    is_read_again: bool = False


class _Value(NamedTuple):
    identity: Identity
    view: View | Gathered | None = None
    is_learned: bool = False  # whether it may be computed from the params


def find_uses(traced: core.ClosedJaxpr) -> list[Use]:
    """Every use of the inputs of `traced`, the result of `jax.make_jaxpr`."""
    found = _Search()
    views = (View(leaf, _stand_in(var)) for leaf, var in enumerate(traced.jaxpr.invars))
    outputs = found.walk(
        traced, [_Value(Identity(), view, True) for view in views], (), ()
    )
    found.note_whole(outputs, "the function's output")
    return [*found.reads.values(), *found.whole]


class _Search:
    def __init__(self) -> None:
        self.reads: dict[Path, Use] = {}
        self.whole: list[Use] = []
        self.identities = Identities()

    def note_whole(self, values: Sequence[_Value], operation: str) -> None:
        views = (value.view for value in values)
        self.whole += [Use(v.leaf, operation) for v in views if isinstance(v, View)]

    def walk(
        self,
        body: jaxprs.Body,
        inputs: Sequence[_Value],
        at: Path,
        loops: tuple[int, ...],
    ) -> list[_Value]:
        jaxpr, _ = jaxprs.open_body(body)
        atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
        readers = collections.Counter(a for a in atoms if isinstance(a, core.Var))
        env = {var: _Value(Identity()) for var in jaxpr.constvars}

        def assign(variables: Sequence[core.Var], values: Sequence[_Value]) -> None:
            for var, value in zip(variables, values, strict=True):
                # Rows that anything else reads too must be formed after all.
                is_shared = isinstance(value.view, Gathered) and readers[var] != 1
                env[var] = value._replace(view=None) if is_shared else value

        def value_of(atom: Atom) -> _Value:
            if isinstance(atom, core.Literal):
                return _Value(self.identities.of_literal(atom))
            return env[atom]

        assign(jaxpr.invars, inputs)
        for index, eqn in enumerate(jaxpr.eqns):
            operands, path = list(map(value_of, eqn.invars)), (*at, index)
            is_followed = any(value.view for value in operands)
            if is_followed and jaxprs.is_inlined(eqn):
                results = self.walk(jaxprs.bodies(eqn)[0], operands, (*path, 0), loops)
            else:
                given = [value.identity for value in operands]
                is_learned = any(value.is_learned for value in operands)
                results = [
                    _Value(x, None, is_learned)
                    for x in self.identities.of_results(eqn, given)
                ]
                if is_followed and (view := self.visit(eqn, operands, path, loops)):
                    results[0] = results[0]._replace(view=view)
            assign(eqn.outvars, results)
        return list(map(value_of, jaxpr.outvars))

    def visit(
        self,
        eqn: core.JaxprEqn,
        operands: list[_Value],
        path: Path,
        loops: tuple[int, ...],
    ) -> View | Gathered | None:
        """Notes the use that `eqn` makes, and gives the view that its result is."""
        name, views = jaxprs.name_of(eqn), [value.view for value in operands]
        found = [(side, v) for side, v in enumerate(views) if isinstance(v, View)]
        if not found:
            rows = next(view for view in views if isinstance(view, Gathered))
            if summed := rows.summed_axes(eqn):
                self.note_bags(eqn, rows, summed, path)
            return rows.follow(eqn, [x.view or x.is_learned for x in operands])
        side, view = found[0]
        if jaxprs.bodies(eqn):
            self.enter(eqn, operands, path, loops)
        elif followed := view.follow(eqn):
            return followed
        elif len(found) == 1 and (read := _as_read(eqn, view, side)):
            axes = _borrowed.varying_axes(eqn.outvars[0].aval)
            listed = _listed_ids(eqn, read, operands) or path
            is_read_again = isinstance(read, BagLookup) and any(
                x.is_learned for x in operands[2:]
            )
            self.reads[path] = Use(
                view.leaf, name, read, path, loops, axes, listed, None, is_read_again
            )
            if name == "gather" and isinstance(read, Lookup) and read.may_be_pooled:
                return Gathered(view, _stand_in(eqn.invars[1]), path)
        else:
            self.note_whole(operands, jaxprs.describe(eqn))
        return None

    def note_bags(
        self, eqn: core.JaxprEqn, rows: Gathered, summed: range, path: Path
    ) -> None:
        use = self.reads[rows.path]
        self.reads[rows.path] = use._replace(
            read=BagLookup(
                **vars(use.read), summed=summed, is_weighted=bool(rows.factors)
            ),
            path=path,
            axes=_borrowed.varying_axes(eqn.outvars[0].aval),
            gather_path=rows.path,
            is_read_again=any(rows.factors),
        )

    def enter(
        self,
        eqn: core.JaxprEqn,
        operands: list[_Value],
        path: Path,
        loops: tuple[int, ...],
    ) -> None:
        """Walks the bodies of a loop, a branch or a `remat`."""
        name = jaxprs.name_of(eqn)
        operands = operands[1:] if name == "cond" else operands
        views = [v.view if isinstance(v.view, View) else None for v in operands]
        if name == "scan":
            constants, _ = jaxprs.scan_sizes(eqn)
            self.note_whole(operands[constants:], name)
            views[constants:] = [None] * (len(views) - constants)
            loops = (*loops, eqn.params["length"])
        outside = self.identities
        for branch, body in enumerate(jaxprs.bodies(eqn)):
            # A body lists its ids once for each turn, or not at all.
            self.identities = Identities()
            inputs = [_Value(Identity(), view, True) for view in views]
            self.note_whole(self.walk(body, inputs, (*path, branch), loops), name)
        self.identities = outside


def _struct(atom: Atom) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(type_of(atom).shape, type_of(atom).dtype)


def _stand_in(atom: Atom) -> jax.Array:
    """`find_uses` asks an array for nothing but its shape and dtype."""
    return cast(jax.Array, _struct(atom))


def _listed_ids(
    eqn: core.JaxprEqn, read: Lookup | Product, operands: list[_Value]
) -> Hashable:
    if not isinstance(read, Lookup) or read.dimensions.start_index_map != (0,):
        return None
    if eqn.primitive.name not in ("gather", _kernels.pool_p.name):
        return None
    return operands[1].identity.elements, read.table.shape[0], read.mode == _Mode.CLIP


def _as_read(eqn: core.JaxprEqn, view: View, side: int) -> Lookup | Product | None:
    if eqn.primitive.name == "dot_general":
        return _as_product(eqn, view, side)
    if side or view.transposed or not view.array.ndim or not view.array.size:
        return None
    return _as_lookup(eqn, jax.ShapeDtypeStruct(view.array.shape, view.array.dtype))


def _as_lookup(eqn: core.JaxprEqn, table: jax.ShapeDtypeStruct) -> Lookup | None:
    name, params = eqn.primitive.name, eqn.params
    if eqn.primitive is _kernels.pool_p:
        bag = BagLookup.of_last_axis(
            table, type_of(eqn.invars[1]).shape, params["fill"], len(eqn.invars) > 2
        )
        if offsets := eqn.invars[3:]:
            return RaggedLookup(**vars(bag), num_bags=type_of(offsets[0]).size)
        return bag
    if name == "gather":
        dimensions, sizes = params["dimension_numbers"], tuple(params["slice_sizes"])
        if (
            sizes[0] != 1
            or 0 not in dimensions.start_index_map
            or dimensions.operand_batching_dims
            or params["mode"] == _Mode.ONE_HOT
        ):
            return None
        ids_shape = type_of(eqn.invars[1]).shape[:-1]
        return Lookup(
            table, ids_shape, dimensions, sizes, params["mode"], params["fill_value"]
        )
    if name == "dynamic_slice" or (name == "slice" and params["strides"] is None):
        axes, sizes = tuple(range(table.ndim)), type_of(eqn.outvars[0]).shape
        if sizes[0] == 1:
            dimensions = lax.GatherDimensionNumbers(axes, (), axes)
            return Lookup(table, (), dimensions, sizes, is_constant=name == "slice")
    return None


def _as_product(eqn: core.JaxprEqn, view: View, side: int) -> Product | None:
    contracted, batched = eqn.params["dimension_numbers"]
    if view.array.ndim != 2 or batched[0] or len(contracted[0]) != 1:
        return None
    return Product(
        other=_struct(eqn.invars[1 - side]),
        other_axis=contracted[1 - side][0],
        result=_struct(eqn.outvars[0]),
        is_left_operand=side == 0,
        contracts_rows=(contracted[side][0] == 0) != view.transposed,
    )
