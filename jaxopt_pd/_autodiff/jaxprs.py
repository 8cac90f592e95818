"""Reading the jaxpr of a loss.

`survey` follows each parameter through a traced function and lists its uses. `run`
evaluates the function again with a tap on the chosen uses.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxopt_pd import _arrays, _borrowed, _kernels
from jaxopt_pd._autodiff.reads import Lookup, Product, Record

# The position of an equation: its index, and that of the body, at each level.
Path = tuple[int, ...]
Body = core.Jaxpr | core.ClosedJaxpr
Fetch = Callable[[jax.Array, jax.Array], jax.Array]

_INLINED = ("jit", "closed_call")
_RELABELS = ("copy", "pvary", "reshard", "sharding_constraint")


class Use(NamedTuple):
    """One use of a leaf. `read` is None if the operation may read all of it."""

    leaf: int
    operation: str
    read: Lookup | Product | None = None
    path: Path = ()
    loops: tuple[int, ...] = ()
    axes: frozenset[Any] = frozenset()


@dataclasses.dataclass(frozen=True)
class View:
    """A leaf, with the casts and the transpose that it has been through.

    They wait until the leaf is read, so that only the rows read are cast.
    """

    leaf: int
    array: Any
    casts: tuple[Any, ...] = ()
    transposed: bool = False
    fetch: Fetch = lambda table, ids: _kernels.take(table, ids, mode="clip")

    def cast(self, x: jax.Array) -> jax.Array:
        for dtype in self.casts:
            x = x.astype(dtype)
        return x

    def whole(self) -> jax.Array:
        return self.cast(self.array.T if self.transposed else self.array)


def _follow(eqn: core.JaxprEqn, view: View) -> View | None:
    """The view that `eqn` makes of its operand, if that is all that it does."""
    name = eqn.primitive.name
    if name == "convert_element_type":
        dtype = eqn.params["new_dtype"]
        if jnp.issubdtype(dtype, jnp.floating):
            return dataclasses.replace(view, casts=(*view.casts, dtype))
    if name == "transpose" and tuple(eqn.params["permutation"]) == (1, 0):
        return dataclasses.replace(view, transposed=not view.transposed)
    return view if name in _RELABELS and not view.transposed else None


def _struct(typed: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(typed.shape, typed.dtype)


def _as_lookup(eqn: core.JaxprEqn, view: View) -> Lookup | None:
    name, params, table = eqn.primitive.name, eqn.params, _struct(view.array)
    if view.transposed or not table.ndim or not table.size:
        return None
    if name == "gather":
        numbers, sizes = params["dimension_numbers"], tuple(params["slice_sizes"])
        starts: Any = eqn.invars[1].aval
        if (
            sizes[0] != 1
            or 0 not in numbers.start_index_map
            or numbers.operand_batching_dims
            or params["mode"] == lax.GatherScatterMode.ONE_HOT
        ):
            return None
        mode, fill = params["mode"], params["fill_value"]
        return Lookup(table, starts.shape[:-1], numbers, sizes, mode, fill)
    if name == "dynamic_slice" or (name == "slice" and params["strides"] is None):
        axes, sizes = tuple(range(table.ndim)), _struct(eqn.outvars[0].aval).shape
        if sizes[0] == 1:
            numbers = lax.GatherDimensionNumbers(axes, (), axes)
            return Lookup(table, (), numbers, sizes, is_constant=name == "slice")
    return None


def _as_product(eqn: core.JaxprEqn, view: View, side: int) -> Product | None:
    if eqn.primitive.name != "dot_general" or view.array.ndim != 2:
        return None
    contracted, batched = eqn.params["dimension_numbers"]
    if batched[0] or len(contracted[0]) != 1:
        return None
    return Product(
        other=_struct(eqn.invars[1 - side].aval),
        other_axis=contracted[1 - side][0],
        result=_struct(eqn.outvars[0].aval),
        is_left_operand=side == 0,
        contracts_rows=(contracted[side][0] == 0) != view.transposed,
    )


def open_body(body: Body) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it is closed."""
    if isinstance(body, core.ClosedJaxpr):
        return body.jaxpr, body.consts
    return body, ()


def _bodies(eqn: core.JaxprEqn) -> Sequence[Any]:
    """The functions that `eqn` calls, if we know how to rebuild it around them."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond" and not params.get("branches_platforms"):
        return params["branches"]
    if name in (*_INLINED, "scan", "remat2"):
        return [params.get("jaxpr") or params["call_jaxpr"]]
    return []


def _scan_sizes(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries, from the operands that lose no axis.

    The parameters that say the same differ between versions of JAX.
    """

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(a.aval.shape == b.aval.shape for a, b in pairs)

    body, _ = open_body(eqn.params["jaxpr"])
    carries = unsliced(eqn.outvars, body.outvars)
    return unsliced(eqn.invars, body.invars) - carries, carries


def survey(traced: Any) -> list[Use]:
    """Every use of the inputs of `traced`, the result of `jax.make_jaxpr`."""
    uses: list[Use] = []

    def note_whole(views: Sequence[View | None], operation: str) -> None:
        uses.extend(Use(view.leaf, operation) for view in views if view)

    def walk(
        body: Any, inputs: Sequence[View | None], at: Path, loops: tuple[int, ...]
    ) -> list[View | None]:
        jaxpr, _ = open_body(body)
        env: dict[Any, View | None] = dict(zip(jaxpr.invars, inputs, strict=True))

        def views_of(atoms: Sequence[Any]) -> list[View | None]:
            return [None if isinstance(a, core.Literal) else env.get(a) for a in atoms]

        for index, eqn in enumerate(jaxpr.eqns):
            views, name, path = views_of(eqn.invars), eqn.primitive.name, (*at, index)
            found = [(side, view) for side, view in enumerate(views) if view]
            if not found:
                continue
            side, view = found[0]
            if name in _INLINED:
                outputs = walk(_bodies(eqn)[0], views, (*path, 0), loops)
                env.update(zip(eqn.outvars, outputs, strict=True))
            elif bodies := _bodies(eqn):
                inner = loops
                if name == "cond":
                    views = views[1:]
                if name == "scan":
                    constants, _ = _scan_sizes(eqn)
                    note_whole(views[constants:], name)
                    views[constants:] = [None] * (len(views) - constants)
                    inner = (*loops, eqn.params["length"])
                for branch, called in enumerate(bodies):
                    note_whole(walk(called, views, (*path, branch), inner), name)
            elif followed := _follow(eqn, view):
                env[eqn.outvars[0]] = followed
            elif len(found) == 1 and (
                read := _as_lookup(eqn, view) or _as_product(eqn, view, side)
            ):
                axes = _borrowed.varying_axes(eqn.outvars[0].aval)
                uses.append(Use(view.leaf, name, read, path, loops, axes))
            else:
                note_whole(views, name)
        return views_of(jaxpr.outvars)

    inputs = [View(leaf, aval) for leaf, aval in enumerate(traced.in_avals)]
    note_whole(walk(traced, inputs, (), ()), "the function's output")
    return uses


def _bind(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    operands = [x.whole() if isinstance(x, View) else x for x in operands]
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


Taps = dict[Path, jax.Array]
Outcome = tuple[list[Any], dict[Path, Record]]


def run(
    body: Any,
    inputs: Sequence[Any],
    uses: Mapping[Path, Use],
    taps: Taps,
    at: Path = (),
) -> Outcome:
    """Evaluates `body`. An input that is a `View` needs a tap on each of its reads."""
    jaxpr, constants = open_body(body)
    env: dict[Any, Any] = dict(zip(jaxpr.constvars, constants, strict=True))
    env.update(zip(jaxpr.invars, inputs, strict=True))
    records: dict[Path, Record] = {}

    def values_of(atoms: Sequence[Any]) -> list[Any]:
        return [a.val if isinstance(a, core.Literal) else env[a] for a in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        operands, path = values_of(eqn.invars), (*at, index)
        view = next((x for x in operands if isinstance(x, View)), None)
        with eqn.ctx.manager:
            if view is None:
                results = _bind(eqn, operands)
            elif path in uses:
                results, records[path] = _read(eqn, operands, uses[path], taps[path])
            elif _bodies(eqn):
                below = {p: tap for p, tap in taps.items() if p[: len(path)] == path}
                results, inner = _call(eqn, operands, uses, below, path)
                records |= inner
            elif eqn.primitive.name in _RELABELS:
                results = [dataclasses.replace(view, array=_bind(eqn, [view.array])[0])]
            else:
                followed = _follow(eqn, view)
                results = [followed] if followed else _bind(eqn, operands)
        if path in uses:  # JAX gathers from an explicit mesh under automatic axes.
            back = functools.partial(_arrays.on_mesh_of, taps[path])
            records[path] = jax.tree.map(back, records[path])
        env.update(zip(eqn.outvars, results, strict=True))
    return values_of(jaxpr.outvars), records


def _read(
    eqn: core.JaxprEqn, operands: Sequence[Any], use: Use, tap: jax.Array
) -> tuple[list[Any], Record]:
    if isinstance(use.read, Product):
        other = operands[1 if use.read.is_left_operand else 0]
        result, record = use.read.apply(_bind(eqn, operands)[0], other, tap)
    else:
        assert use.read is not None
        view, *starts = operands
        if use.operation == "gather":
            starts = starts[0]
        else:
            starts = jnp.asarray(starts or eqn.params["start_indices"])
        tap = _arrays.on_mesh_of(view.array, tap)
        rows, record = use.read.apply(
            lambda ids: view.fetch(view.array, ids), starts, tap
        )
        result = view.cast(rows)
        wanted: Any = eqn.outvars[0].aval
        if jax.typeof(result).sharding.spec != wanted.sharding.spec:
            result = jax.sharding.reshard(result, wanted.sharding)
    return [result], {name: _arrays.vary(x, use.axes) for name, x in record.items()}


def _call(
    eqn: core.JaxprEqn,
    operands: list[Any],
    uses: Mapping[Path, Use],
    taps: Taps,
    path: Path,
) -> Outcome:
    """Rebuilds a call, loop or branch, with taps as inputs and records as outputs."""
    name, params, bodies = eqn.primitive.name, eqn.params, _bodies(eqn)

    def enter(inputs: Sequence[Any], taps: Taps, branch: int = 0) -> Outcome:
        return run(bodies[branch], inputs, uses, taps, (*path, branch))

    if name == "remat2":
        return jax.checkpoint(
            lambda taps: enter(operands, taps),
            prevent_cse=bool(np.any(params["prevent_cse"])),
            policy=params["policy"],
        )(taps)

    if name == "scan":
        constants, carries = _scan_sizes(eqn)

        def step(carry: list[Any], sliced: tuple[list[Any], Taps]) -> tuple[Any, Any]:
            xs, taps = sliced
            results, records = enter([*operands[:constants], *carry, *xs], taps)
            return results[:carries], (results[carries:], records)

        carry, (ys, records) = lax.scan(
            step,
            operands[constants : constants + carries],
            (operands[constants + carries :], taps),
            **{option: params[option] for option in ("length", "reverse", "unroll")},
        )
        return [*carry, *ys], records

    if name == "cond":

        def blank(use: Use) -> Record:
            assert use.read is not None
            loops = taps[use.path].shape[: taps[use.path].ndim - use.read.tap.ndim]
            record = use.read.blank(loops)
            return {name: _arrays.vary(x, use.axes) for name, x in record.items()}

        def take(branch: int) -> Outcome:
            results, records = enter(operands[1:], taps, branch)
            return results, {p: records.get(p) or blank(uses[p]) for p in taps}

        return lax.switch(
            operands[0], [lambda i=i: take(i) for i in range(len(bodies))]
        )

    return enter(operands, taps)
