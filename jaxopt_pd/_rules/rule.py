"""From a formula on a block of rows to an optax transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _xla
from jaxopt_pd._optim import layout
from jaxopt_pd._optim.block import Infos, leaves_of
from jaxopt_pd._optim.row_step import Change, RowStep, Scale
from jaxopt_pd._rows.parts import Move
from jaxopt_pd._rules.bounds import Bounds, bounded


class SetTo(NamedTuple):
    """For a rule that computes the new weights, and not a step."""

    weights: jax.Array


Outcome = tuple[jax.Array | Scale | SetTo, *tuple[jax.Array, ...]]


def per_element(w: jax.Array) -> jax.Array:
    return jnp.zeros(w.shape, w.dtype)


def per_row(w: jax.Array) -> jax.Array:
    return jnp.zeros(w.shape[:1], w.dtype)


def row_mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=tuple(range(1, x.ndim)), keepdims=True)


def row_rule(
    name: str,
    step: Callable[..., Outcome],
    state_type: Callable[..., optax.OptState],
    initial: dict[str, Callable[[jax.Array], jax.Array]],
    learning_rate: optax.ScalarOrSchedule,
    *,
    bounds: Bounds | None = None,
    divides: bool = False,
    reads_weights: bool = False,
    keep_nan: bool = False,
    only_scales: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Builds an optimizer.

    Args:
        name: For error messages.
        step: `(g, w, lr, *state) -> (change, *new state)`. The change is what to add
            to `w`, a `Scale` of `g`, or `SetTo`. All are at least float32, and state
            with one number per row broadcasts against `g`.
        state_type: A named tuple of `count` and the fields of `initial`.
        initial: For each field, a function from a leaf of weights to its first value,
            which has a row for each of theirs.
        learning_rate: A number or a schedule.
        bounds: Limits on the new weights.
        divides: Whether the gradient is first divided by `grad_divisor`.
        reads_weights: Whether `step` uses `w`, which is otherwise allowed to be None.
        keep_nan: Whether NaN passes through the bounds.
        only_scales: Whether `step` returns a `Scale`, and reads nothing of `g` but
            `row_mean(g * g)`. Then the update of a bag stays one row.
    """
    schedule = _checks.rate(learning_rate)
    _checks.bounds(bounds)

    def first_state(
        params: optax.Params, place: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> optax.OptState:
        _checks.real("params", params)

        def field(make: Callable[[jax.Array], jax.Array]) -> optax.Params:
            return jax.tree.map(lambda w: place(w, make(_arrays.widen(w))), params)

        fields = {name: field(make) for name, make in initial.items()}
        return state_type(count=jnp.zeros((), jnp.int32), **fields)

    init = jax.jit(functools.partial(first_state, place=_xla.shard_like))
    unsharded_init = functools.partial(first_state, place=lambda _, x: x)

    def formula(
        g: jax.Array,
        w: jax.Array | None,
        divisor: jax.Array | None,
        lr: ArrayLike,
        old: list[jax.Array],
    ) -> tuple[Change, list[jax.Array]]:
        divisor = (
            _arrays.over_rows(divisor.astype(g.dtype), g)
            if divides and divisor is not None
            else None
        )
        divided = g if divisor is None else g / divisor
        state = (_arrays.over_rows(x, g) for x in old)
        change, *new = step(divided, w, jnp.asarray(lr, g.dtype), *state)
        new = [x.reshape(was.shape) for x, was in zip(new, old, strict=True)]
        if isinstance(change, Scale) and bounds is None:
            return change if divisor is None else Scale(change.factor / divisor), new
        change = change.factor * divided if isinstance(change, Scale) else change
        if bounds is None and not isinstance(change, SetTo):
            return change, new
        assert w is not None
        move = Move(w, change.weights if isinstance(change, SetTo) else w + change)
        return move if bounds is None else bounded(move, bounds, keep_nan=keep_nan), new

    step_leaf = RowStep(formula, only_scales=only_scales and bounds is None)

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        grad_divisor: object = None,
        blocks: Infos | None = None,
        **_: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        if reads_weights or bounds is not None:
            _checks.params(params, name if reads_weights else f"{name} with bounds")
        leaves, tree = leaves_of(
            updates, params, grad_divisor if divides else None, blocks
        )
        shapes = tree.unflatten(leaf.shape for leaf in leaves)
        layout.check_like(state, jax.eval_shape(unsharded_init, shapes))
        fields = [jax.tree.flatten(getattr(state, field)) for field in initial]
        lr = schedule(state.count)
        results = [
            step_leaf(leaf, lr, [arrays[i] for arrays, _ in fields])
            for i, leaf in enumerate(leaves)
        ]
        new = {
            field: fields[i][1].unflatten(arrays[i] for _, arrays in results)
            for i, field in enumerate(initial)
        }
        steps = tree.unflatten(step for step, _ in results)
        return steps, state_type(count=optax.safe_increment(state.count), **new)

    return optax.GradientTransformationExtraArgs(init, update)
