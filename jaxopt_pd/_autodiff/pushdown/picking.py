"""Computing only some positions of a value, from the values that it came from."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._autodiff import jaxprs
from jaxopt_pd._autodiff.pushdown import rowwise

# Past these, values are computed whole. Picking recurses, and may branch at each step.
_DEEPEST, _MOST_BLOCKS = 100, 2000


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A traced value, and how it was computed.

    Attributes:
        row_axes: The axes along which picking leads to fewer rows of a table.
        is_table: Whether it is a table itself, but for its dtype and placement.
        output: Which result of `eqn` it is.
    """

    value: jax.Array
    row_axes: frozenset[int] = frozenset()
    is_table: bool = False
    eqn: core.JaxprEqn | None = None
    operands: Sequence["Node"] = ()
    output: int = 0
    depth: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.shape(self.value)


def nodes_of(
    eqn: core.JaxprEqn, operands: Sequence[Node], values: Sequence[jax.Array]
) -> list[Node]:
    """The results of `eqn`."""
    depth = 1 + max((operand.depth for operand in operands), default=0)
    if depth > _DEEPEST or not jaxprs.has_plain_arrays(eqn):
        return list(map(Node, values))
    rows = _row_axes(eqn, operands) if any(x.row_axes for x in operands) else ()
    return [
        Node(value, frozenset(rows), False, eqn, operands, output, depth)
        for output, value in enumerate(values)
    ]


def _row_axes(eqn: core.JaxprEqn, operands: Sequence[Node]) -> Collection[int]:
    name, axes = eqn.primitive.name, range(jaxprs.type_of(eqn.outvars[0]).ndim)
    if name in ("slice", "dynamic_slice", "concatenate"):
        return [axis for operand in operands for axis in operand.row_axes]
    if name == "reshape":
        rows = operands[0].row_axes
        return [a for old, new in _groups(eqn) if rows.intersection(old) for a in new]

    def has_rows(axis: int) -> bool:
        pairs = zip(rowwise.origins(eqn, axis) or (), operands, strict=False)
        return any(origin in operand.row_axes for origin, operand in pairs)

    return list(filter(has_rows, axes))


def _groups(eqn: core.JaxprEqn) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, before and after a reshape, with the same elements."""
    old, new = jaxprs.operand_shapes(eqn)[0], jaxprs.type_of(eqn.outvars[0]).shape
    if not jaxprs.only_reshapes(eqn) or not math.prod(old):
        return []
    ends = [[math.prod(s[: axis + 1]) for axis in range(len(s))] for s in (old, new)]

    def between(side: int, low: int, high: int) -> list[int]:
        pairs = enumerate(zip(ends[side], (old, new)[side], strict=True))
        return [axis for axis, (end, n) in pairs if n > 1 and low < end <= high]

    cuts = sorted({1, *set(ends[0]).intersection(ends[1])})
    return [(between(0, *x), between(1, *x)) for x in itertools.pairwise(cuts)]


class Picks(NamedTuple):
    """Some positions of an array.

    Attributes:
        number: How many.
        ids: For each picked axis, that many indices. A stray one reads the nearest.
        live: Which of them are needed, if not all. No gradient flows to the others.
    """

    number: int
    ids: Mapping[int, jax.Array]
    live: jax.Array | None = None

    def at(self, ids: Mapping[int, jax.Array]) -> "Picks":
        return self._replace(ids=ids)

    def clipped(self, shape: Sequence[int]) -> dict[int, jax.Array]:
        return {a: jnp.clip(x, 0, shape[a] - 1) for a, x in sorted(self.ids.items())}

    def block_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.number, *(1 if a in self.ids else n for a, n in enumerate(shape))


class Picker:
    """Gives *blocks*: one array for each pick, with length 1 along the picked axes."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Picks, jax.Array]] = {}

    def pick(self, node: Node, picks: Picks) -> jax.Array:
        key = node, picks.number, id(picks.live)
        key += tuple(sorted((axis, id(ids)) for axis, ids in picks.ids.items()))
        if key not in self._known:
            # JAX gathers from an explicit mesh under automatic axes.
            mesh = jax.typeof(node.value).sharding.mesh
            outer = jax.sharding.get_abstract_mesh()
            with jax.sharding.use_abstract_mesh(outer if mesh.empty else mesh):
                block = self._compute(node, picks)
            self._known[key] = picks, block  # Holding the picks keeps their id().
        return _arrays.on_this_mesh(self._known[key][1])

    def _compute(self, node: Node, picks: Picks) -> jax.Array:
        picks = picks._replace(
            ids={axis: _arrays.on_this_mesh(ids) for axis, ids in picks.ids.items()},
            live=None if picks.live is None else _arrays.on_this_mesh(picks.live),
        )
        passing = _passing(node, picks) if len(self._known) < _MOST_BLOCKS else {}
        if not passing or node.eqn is None:
            return _take(node, picks)
        if rest := {a: ids for a, ids in picks.ids.items() if a not in passing}:
            block = self.pick(node, picks.at(passing))
            return cut(block, rest, picks.block_shape(node.shape)[1:])
        if picks.number > math.prod(node.shape[axis] for axis in picks.ids):
            return self._each_once(node, picks)
        move = _MOVES.get(node.eqn.primitive.name, _through_rowwise)
        return move(self, node, node.eqn, picks)

    def _each_once(self, node: Node, picks: Picks) -> jax.Array:
        """With more picks than positions, it is cheaper to compute each position."""
        ids = picks.clipped(node.shape)
        lengths = [node.shape[axis] for axis in ids]
        flat, total = _ravel(list(ids.values()), lengths), math.prod(lengths)
        needed = flat if picks.live is None else jnp.where(picks.live, flat, total)
        live = jnp.zeros(total, bool).at[needed].set(True, mode="drop")
        every = dict(zip(ids, _unravel(_arrays.positions(total), lengths), strict=True))
        return self.pick(node, Picks(total, every, live))[flat]


def _passing(node: Node, picks: Picks) -> dict[int, jax.Array]:
    """The picks that can be handed on to the operands."""
    if node.eqn is None or not math.prod(node.shape):
        return {}
    if node.eqn.primitive.name == "dot_general" and not node.row_axes:
        # A layer's output is cheap whole, and its matrix must stay a product's operand.
        if math.prod(node.shape) <= max(math.prod(x.shape) for x in node.operands):
            return {}
    axes = set(picks.ids)
    if node.eqn.primitive.name not in _MOVES:
        axes = {a for a in axes if rowwise.origins(node.eqn, a) is not None}
    elif node.eqn.primitive.name == "reshape":
        axes &= set(range(len(node.shape)) if jaxprs.only_reshapes(node.eqn) else ())
        for old, new in _groups(node.eqn):
            splits_rows = len(old) == 1 and old[0] in node.operands[0].row_axes
            is_too_long = math.prod(node.shape[a] for a in new) > _checks.MAX_ROWS
            if is_too_long or not (axes.issuperset(new) or splits_rows):
                axes -= set(new)
    return {axis: picks.ids[axis] for axis in sorted(axes)}


def _take(node: Node, picks: Picks) -> jax.Array:
    """Picks from the whole value."""
    shape, ids = picks.block_shape(node.shape), dict(sorted(picks.ids.items()))
    if not ids or not math.prod(shape):
        return jnp.broadcast_to(_whole(node), shape) if not ids else _zeros(node, shape)
    if not node.is_table or 0 not in ids:
        ids = picks.clipped(node.shape)
    elif picks.live is not None:
        ids[0] = jnp.where(picks.live, ids[0], -1)  # So that the row is not listed.

    gather: Callable[..., Any] = functools.partial(
        lax.gather,
        dimension_numbers=lax.GatherDimensionNumbers(
            tuple(range(1, len(shape))), (), tuple(ids)
        ),
        slice_sizes=shape[1:],
        mode=lax.GatherScatterMode.PROMISE_IN_BOUNDS,
    )
    if _arrays.explicit_sharding(node.value) is not None:
        gather = jax.sharding.auto_axes(gather, out_sharding=jax.P())
    block = gather(jnp.asarray(node.value), jnp.stack(list(ids.values()), -1))
    return block if picks.live is None else stop_gradient_unless(picks.live, block)


def _whole(node: Node) -> jax.Array:
    return _arrays.replicated(node.value)


def _zeros(node: Node, shape: Sequence[int]) -> jax.Array:
    return jnp.zeros(shape, jax.typeof(node.value).dtype)


def stop_gradient_unless(flags: jax.Array, block: jax.Array) -> jax.Array:
    return _arrays.where_rows(flags, block, lax.stop_gradient(block))


def cut(
    block: jax.Array, starts: Mapping[int, jax.Array], sizes: Sequence[int]
) -> jax.Array:
    """A window of each array of a block. It starts at 0 along the other axes."""

    def window(x: jax.Array, starts: dict[int, jax.Array]) -> jax.Array:
        corner = [
            jnp.clip(starts[a], 0, x.shape[a] - size) if a in starts else jnp.int32(0)
            for a, size in enumerate(sizes)
        ]
        return lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)

    is_whole = block.shape[1:] == tuple(sizes)
    return block if is_whole else jax.vmap(window)(block, dict(starts))


def _ravel(ids: Sequence[jax.Array], lengths: Sequence[int]) -> jax.Array:
    terms = [x * math.prod(lengths[i + 1 :]) for i, x in enumerate(ids)]
    return sum(terms[1:], terms[0])


def _unravel(flat: jax.Array, lengths: Sequence[int]) -> list[jax.Array]:
    return [flat // math.prod(lengths[i + 1 :]) % n for i, n in enumerate(lengths)]


def _through_rowwise(
    picker: Picker, node: Node, eqn: core.JaxprEqn, picks: Picks
) -> jax.Array:
    origins = {axis: rowwise.origins(eqn, axis) or [] for axis in picks.ids}
    operands, mapped = [], []
    for i, operand in enumerate(node.operands):
        ids = {o: picks.ids[a] for a, x in origins.items() if (o := x[i]) is not None}
        operands.append(picker.pick(operand, picks.at(ids)) if ids else _whole(operand))
        mapped.append(0 if ids else None)

    def one(*operands: jax.Array) -> jax.Array:
        return rowwise.on_one_position(eqn, list(origins), operands)[node.output]

    return jax.vmap(one, tuple(mapped), axis_size=picks.number)(*operands)


def _through_slice(
    picker: Picker, node: Node, eqn: core.JaxprEqn, picks: Picks
) -> jax.Array:
    (source, *given), shape = node.operands, node.shape
    steps = eqn.params.get("strides") or [1] * len(shape)
    starts = eqn.params.get("start_indices") or [
        jnp.clip(_checks.ids(start.value), 0, source.shape[axis] - shape[axis])
        for axis, start in enumerate(given)
    ]
    ids = dict(picks.ids)
    for axis, clipped in picks.clipped(shape).items():
        if shape[axis] != source.shape[axis]:
            ids[axis] = starts[axis] + steps[axis] * clipped
    for axis in range(max(picks.ids)):  # as the field is in `stacked[field][ids]`
        if axis not in ids and shape[axis] == 1 < source.shape[axis]:
            ids[axis] = jnp.full(picks.number, starts[axis], jnp.int32)
    block = picker.pick(source, picks.at(ids))
    for axis, n in enumerate(shape):
        if axis not in ids and n != source.shape[axis]:
            span = (n - 1) * steps[axis] + 1
            block = lax.dynamic_slice_in_dim(block, starts[axis], span, axis + 1)
            block = lax.slice_in_dim(block, 0, span, steps[axis], axis + 1)
    return block


def _through_concatenate(
    picker: Picker, node: Node, eqn: core.JaxprEqn, picks: Picks
) -> jax.Array:
    axis = eqn.params["dimension"]
    pieces = [piece for piece in node.operands if piece.shape[axis]]
    if axis not in picks.ids:
        return jnp.concatenate([picker.pick(x, picks) for x in pieces], axis + 1)
    ids, block = picks.clipped(node.shape)[axis], None
    for piece in pieces:
        inside = _arrays.in_range(ids, piece.shape[axis])
        live = inside if picks.live is None else inside & picks.live
        own = picker.pick(piece, Picks(picks.number, {**picks.ids, axis: ids}, live))
        block = own if block is None else _arrays.where_rows(inside, own, block)
        ids -= piece.shape[axis]
    assert block is not None
    return block


def _through_reshape(
    picker: Picker, node: Node, eqn: core.JaxprEqn, picks: Picks
) -> jax.Array:
    source, clipped, ids = node.operands[0], picks.clipped(node.shape), {}
    for old, new in _groups(eqn):
        missing = [axis for axis in new if axis not in picks.ids]
        if 0 < len(missing) < len(new):
            return _with_all_of(missing[0], picker, node, picks)
        if not missing and len(old) == len(new) == 1:
            ids[old[0]] = picks.ids[new[0]]
        elif not missing:
            flat = _ravel([clipped[a] for a in new], [node.shape[a] for a in new])
            each = _unravel(flat, [source.shape[a] for a in old])
            ids.update(zip(old, each, strict=True))
    return picker.pick(source, picks.at(ids)).reshape(picks.block_shape(node.shape))


def _with_all_of(axis: int, picker: Picker, node: Node, picks: Picks) -> jax.Array:
    """The block, from picks of every position along one more axis."""
    n = node.shape[axis]
    ids, live = jax.tree.map(lambda x: jnp.repeat(x, n), (dict(picks.ids), picks.live))
    ids[axis] = jnp.tile(_arrays.positions(n), picks.number)
    block = picker.pick(node, Picks(picks.number * n, ids, live))
    block = block.reshape(picks.number, n, *block.shape[1:])
    return jnp.swapaxes(block, 1, axis + 2)[:, 0]


def _through_iota(
    picker: Picker, node: Node, eqn: core.JaxprEqn, picks: Picks
) -> jax.Array:
    axis, shape = eqn.params["dimension"], picks.block_shape(node.shape)
    if axis not in picks.ids:
        return lax.broadcasted_iota(node.value.dtype, shape, axis + 1)
    ids = picks.clipped(node.shape)[axis].astype(node.value.dtype)
    return lax.broadcast_in_dim(ids, shape, (0,))


# Operations that give a position another index.
_MOVES: dict[str, Callable[[Picker, Node, core.JaxprEqn, Picks], jax.Array]] = {
    "slice": _through_slice,
    "dynamic_slice": _through_slice,
    "concatenate": _through_concatenate,
    "reshape": _through_reshape,
    "iota": _through_iota,
}
