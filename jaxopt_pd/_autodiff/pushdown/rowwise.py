"""Operations that treat each position along an axis alike, and on its own.

For those, a position of the result needs only that position of the operands. `origins`
tells where that holds, and `on_one_position` computes it.
"""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
from jax.extend import core

from jaxopt_pd import _arrays, _borrowed, _kernels
from jaxopt_pd._autodiff import jaxprs
from jaxopt_pd._autodiff.jaxprs import Body, type_of

# For each operand, its axis that runs along an axis of the result. None if it has none,
# so that all positions share it.
Origins = Sequence[int | None]


def origins(eqn: core.JaxprEqn, axis: int, *, in_rule: bool = False) -> Origins | None:
    """None if positions along this axis of the results mix, or may.

    A rule for a derivative may call its own function, so `in_rule` no further rule is
    read. Those are checked if they come to be used.
    """
    name, params = _borrowed.operation(eqn)
    if eqn.effects or not jaxprs.has_plain_arrays(eqn):
        return None
    shape, shapes = type_of(eqn.outvars[0]).shape, jaxprs.operand_shapes(eqn)
    if any(type_of(var).shape != shape for var in eqn.outvars):
        return None

    if name in _borrowed.ELEMENTWISE or (
        name in _borrowed.PLACEMENTS and not shapes[1:]
    ):
        return [axis if s and s[axis] == shape[axis] else None for s in shapes]
    if name in _borrowed.ALONG_AXES:
        along = params[_borrowed.ALONG_AXES[name]]
        is_along = axis == along if isinstance(along, int) else axis in along
        return None if is_along else [axis] * len(shapes)
    if name in _borrowed.REDUCTIONS:
        gone = params[_borrowed.REDUCTIONS[name]]
        return [_others(len(shapes[0]), gone)[axis]]
    if name == "transpose":
        return [params["permutation"][axis]]
    if name == "broadcast_in_dim":
        kept = list(params["broadcast_dimensions"])
        is_kept = axis in kept and shapes[0][kept.index(axis)] == shape[axis]
        return [kept.index(axis) if is_kept else None]
    if name == "dot_general":
        return _of_product(params["dimension_numbers"], shapes)[axis]
    if name == "gather":
        return _of_gather(params, shapes[0], axis)
    if function := _kernels.row_function_of(eqn):
        return [axis, *[None] * len(shapes[1:])] if axis == function.axis else None
    if jaxprs.is_inlined(eqn):
        return _of_body(jaxprs.bodies(eqn)[0], axis, in_rule)
    if name == _borrowed.CUSTOM_JVP:
        found = _of_body(params["call_jaxpr"], axis, in_rule)
        return found if in_rule or (found and _rule_agrees(eqn, axis, found)) else None
    return None


def _others(rank: int, taken: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in taken]


def _of_product(dimensions: Any, shapes: Sequence[tuple[int, ...]]) -> list[Origins]:
    contracted, batched = dimensions
    left, right = (
        _others(len(shapes[side]), [*contracted[side], *batched[side]])
        for side in (0, 1)
    )
    return [
        *([a, b] for a, b in zip(*batched, strict=True)),
        *([a, None] for a in left),
        *([None, b] for b in right),
    ]


def _of_gather(params: Any, shape: tuple[int, ...], axis: int) -> Origins | None:
    """Only an axis that it takes whole, as when it chooses columns."""
    dimensions = params["dimension_numbers"]
    if axis not in dimensions.offset_dims:
        return None
    gone = [*dimensions.collapsed_slice_dims, *dimensions.operand_batching_dims]
    source = _others(len(shape), gone)[dimensions.offset_dims.index(axis)]
    is_whole = params["slice_sizes"][source] == shape[source]
    is_indexed = source in dimensions.start_index_map
    return [source, None] if is_whole and not is_indexed else None


def _axes_within(
    body: Body, axis: int, in_rule: bool
) -> dict[core.Var, int | None] | None:
    """The axis of each needed variable that runs along `axis` of all the outputs."""
    jaxpr, _ = jaxprs.open_body(body)
    found: dict[core.Var, int | None] = dict.fromkeys(jaxpr.constvars)

    def agrees(atoms: Sequence[jaxprs.Atom], axes: Origins | None) -> bool:
        return axes is not None and all(
            (found.setdefault(x, a) if isinstance(x, core.Var) else None) == a
            for x, a in zip(atoms, axes, strict=True)
        )

    if jaxpr.effects or not agrees(jaxpr.outvars, [axis] * len(jaxpr.outvars)):
        return None
    for eqn in reversed(jaxpr.eqns):
        for along in {found[var] for var in eqn.outvars if var in found}:
            shared: Origins = [None] * len(eqn.invars)
            axes = shared if along is None else origins(eqn, along, in_rule=in_rule)
            if not agrees(eqn.outvars, [along] * len(eqn.outvars)):
                return None
            if not agrees(eqn.invars, axes):
                return None
    return found


def _of_body(body: Body, axis: int, in_rule: bool) -> Origins | None:
    found = _axes_within(body, axis, in_rule)
    inputs = jaxprs.open_body(body)[0].invars
    return None if found is None else [found.get(var) for var in inputs]


def _is_inexact(atom: jaxprs.Atom) -> bool:
    return jnp.issubdtype(type_of(atom).dtype, jnp.inexact)


def _derivative(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """From the operands and the tangents of inexact ones, to results and tangents."""
    moving = [i for i, atom in enumerate(eqn.invars) if _is_inexact(atom)]

    def both(operands: list[jax.Array], tangents: list[jax.Array]) -> object:
        def call(*xs: jax.Array) -> list[jax.Array]:
            given = dict(enumerate(operands)) | dict(zip(moving, xs, strict=True))
            return jaxprs.bind(eqn, list(given.values()))

        return jax.jvp(call, [operands[i] for i in moving], tangents)

    types = [atom.aval for atom in eqn.invars]
    return jax.make_jaxpr(both)(types, [types[i] for i in moving])


def _rule_agrees(eqn: core.JaxprEqn, axis: int, found: Origins) -> bool:
    """Whether a custom derivative treats the axis as its function does."""
    # The rule is the user's code, and may raise if it was never meant to be run.
    with contextlib.suppress(Exception):
        pairs = zip(eqn.invars, found, strict=True)
        expected = [*found, *(along for atom, along in pairs if _is_inexact(atom))]
        rule = _derivative(eqn)
        axes = _axes_within(rule, axis, in_rule=True)
        return (
            axes is not None
            and all(map(_is_inexact, eqn.outvars))
            and all(
                axes.get(var, along) == along
                for var, along in zip(rule.jaxpr.invars, expected, strict=True)
            )
        )
    return False


def on_one_position(
    eqn: core.JaxprEqn, axes: Collection[int], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """The results, with length 1 along `axes`, from operands cut at their origins."""
    name, params = _borrowed.operation(eqn)
    varying = _arrays.axes_of(operands)
    operands = [_arrays.vary(x, varying) for x in operands]
    if name in _borrowed.PLACEMENTS:  # They say where the whole array should be.
        return [_arrays.vary(operands[0], _borrowed.varying_axes(eqn.outvars[0].aval))]
    if name == "name":
        # That of jax_remat3 cannot be mapped. Without it, rows are only computed again.
        if eqn.primitive.name != name:
            return operands
        return [jax.ad_checkpoint.checkpoint_name(operands[0], params["name"])]
    if function := _kernels.row_function_of(eqn):
        return [function(*operands)]
    if jaxprs.is_inlined(eqn):
        return _run(jaxprs.bodies(eqn)[0], axes, *operands)
    if name == _borrowed.CUSTOM_JVP:
        return _with_its_rule(eqn, axes, operands)

    def shrink(shape: Sequence[int], axes: Collection[int | None]) -> tuple[int, ...]:
        return tuple(1 if axis in axes else n for axis, n in enumerate(shape))

    changes: dict[str, object] = {x: None for x in params if x.endswith("sharding")}
    if name == "broadcast_in_dim":
        changes["shape"] = shrink(params["shape"], axes)
    if name == "gather":
        sources = [(origins(eqn, axis) or [None])[0] for axis in axes]
        changes["slice_sizes"] = shrink(params["slice_sizes"], sources)
    return jaxprs.bind(eqn.replace(params={**params, **changes}), operands)


def _run(body: Body, axes: Collection[int], *inputs: jax.Array) -> list[jax.Array]:
    jaxpr, constants = jaxprs.open_body(body)
    each = [found for a in axes if (found := _axes_within(body, a, True)) is not None]
    if len(each) < len(axes):
        raise ValueError(
            "fun looks up rows of the result of a custom_jvp function, whose higher"
            " derivatives mix rows. Apply it to the rows that were looked up."
        )
    variables = [*jaxpr.constvars, *jaxpr.invars]
    env = dict(zip(variables, [*constants, *inputs], strict=True))
    for eqn in jaxprs.needed_equations(jaxpr):
        along = {a for found in each if (a := found[eqn.outvars[0]]) is not None}
        operands = jaxprs.values_of(eqn.invars, env)
        if along:
            results = on_one_position(eqn, along, operands)
        else:
            varying = _arrays.axes_of(operands)
            results = jaxprs.bind(eqn, [_arrays.vary(x, varying) for x in operands])
        env.update(zip(eqn.outvars, results, strict=True))
    return jaxprs.values_of(jaxpr.outvars, env)


def _with_its_rule(
    eqn: core.JaxprEqn, axes: Collection[int], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    def rule(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        pairs = zip(eqn.invars, tangents, strict=True)
        moving = [tangent for atom, tangent in pairs if _is_inexact(atom)]
        results = _run(_derivative(eqn), axes, *primals, *moving)
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    body = functools.partial(_run, eqn.params["call_jaxpr"], axes)
    function = jax.custom_jvp(lambda *operands: body(*operands))
    function.defjvp(rule)
    return function(*operands)
