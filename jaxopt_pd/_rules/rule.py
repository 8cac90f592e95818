"""From a formula on a block of rows to an optax transformation."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _xla
from jaxopt_pd._optim import matching
from jaxopt_pd._optim.block import Infos, leaves_of
from jaxopt_pd._optim.row_step import Change, RowStep
from jaxopt_pd._rows import stages
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.parts import Move
from jaxopt_pd._rules.bounds import Bounds, bounded, without_bad_rows


class SetTo(NamedTuple):
    """For a rule that computes the new weights, and not a step."""

    weights: jax.Array


Stepped = tuple[jax.Array | SetTo, *tuple[jax.Array, ...]]
Decay = optax.ScalarOrSchedule | None


def per_element(w: jax.Array) -> jax.Array:
    return jnp.zeros(w.shape, w.dtype)


def per_row(w: jax.Array) -> jax.Array:
    return jnp.zeros(w.shape[:1], w.dtype)


def row_mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=tuple(range(1, x.ndim)), keepdims=True)


def build_rule(
    name: str,
    step: Callable[..., Stepped],
    state_type: Callable[..., optax.OptState],
    initial: Mapping[str, object],
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: Decay = None,
    bounds: Bounds | None = None,
    divides: bool = False,
    reads_weights: bool = False,
    keep_nan: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Builds an optimizer.

    Args:
        name: For error messages.
        step: `(g, w, lr, *state) -> (change, *new state)`. The change is what to add
            to `w`, or `SetTo`. All are at least float32, and state
            with one number per row broadcasts against `g`.
        state_type: A named tuple of `count` and the fields of `initial`.
        initial: For each field, a function from a leaf of weights to its first value,
            which has a row for each of theirs. Or a tree of such functions.
        learning_rate: A number or a schedule.
        weight_decay: Likewise.
        bounds: Limits on the new weights.
        divides: Whether the gradient is first divided by `grad_divisor`.
        reads_weights: Whether `step` uses `w`, which is otherwise allowed to be None.
        keep_nan: Whether a row takes a step that is not finite, despite bounds.
    """
    schedule = _checks.rate(learning_rate)
    weight_decay = 0.0 if weight_decay is None else weight_decay
    decay_schedule = _checks.rate(weight_decay, "weight_decay")
    _checks.bounds(bounds)
    is_known = not (callable(weight_decay) or _checks.is_traced(weight_decay))
    decays = not is_known or bool(np.asarray(weight_decay))
    is_plain = bounds is None and not decays
    makers, field_tree = jax.tree.flatten(list(initial.values()))

    def pack(count: ArrayLike, trees: Iterable[object]) -> Any:
        fields = zip(initial, field_tree.unflatten(trees), strict=True)
        return state_type(count=count, **dict(fields))

    def first_state(
        params: optax.Params, place: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> optax.OptState:
        _checks.real("params", params)

        def field(make: Callable[[jax.Array], jax.Array]) -> optax.Params:
            return jax.tree.map(lambda w: place(w, make(_arrays.widen(w))), params)

        return pack(jnp.zeros((), jnp.int32), map(field, makers))

    init = jax.jit(functools.partial(first_state, place=_xla.shard_like))
    unsharded_init = functools.partial(first_state, place=lambda _, x: x)

    def formula(
        g: jax.Array,
        w: jax.Array | None,
        divisor: jax.Array | None,
        settings: tuple[ArrayLike, ArrayLike],
        old: list[jax.Array],
    ) -> tuple[Change, list[jax.Array]]:
        dtype, w = (g.dtype, None) if w is None else (w.dtype, _arrays.widen(w))
        if divides and divisor is not None:
            divisor = _arrays.over_rows(divisor.astype(g.dtype), g)
        else:
            divisor = None
        divided = g if divisor is None else g / divisor
        state = (_arrays.over_rows(x, g) for x in old)
        lr, decay = (jnp.asarray(x, g.dtype) for x in settings)
        change, *new = step(divided, w, lr, *state)
        new = [x.reshape(was.shape) for x, was in zip(new, old, strict=True)]
        if is_plain and not isinstance(change, SetTo):
            return change, new
        assert w is not None
        if isinstance(change, SetTo):
            target = change.weights - lr * decay * w if decays else change.weights
        else:
            change = change - lr * decay * w if decays else change
            if bounds is None:
                return change, new
            target = w + change
        if bounds is None:
            return Move(w, target), new
        move = bounded(Move(w, target), bounds, dtype)
        return (move, new) if keep_nan else without_bad_rows(divided, move, old, new)

    step_leaf = RowStep(formula)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        grad_divisor: object = None,
        blocks: Infos | None = None,
        **_: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        if reads_weights or not is_plain:
            cause = "weight_decay" if bounds is None else "bounds"
            _checks.params(params, name if reads_weights else f"{name} with {cause}")
        for gradient in jax.tree.leaves(updates, is_guarded):
            stages.check_before_a_rule(gradient)
        leaves, tree = leaves_of(
            updates, params, grad_divisor if divides else None, blocks
        )
        shapes = tree.unflatten(leaf.shape for leaf in leaves)
        own = matching.checked(state, jax.eval_shape(unsharded_init, shapes))
        trees = field_tree.flatten_up_to([getattr(own, field) for field in initial])
        fields = list(map(jax.tree.leaves, trees))
        settings = schedule(own.count), decay_schedule(own.count)
        results = [
            step_leaf(leaf, settings, [x[i] for x in fields], leaf.seed(own.count))
            for i, leaf in enumerate(leaves)
        ]
        new = pack(
            optax.safe_increment(own.count),
            (tree.unflatten(x[i] for _, x in results) for i in range(len(fields))),
        )
        steps = (stages.marked(step, stages.STEP) for step, _ in results)
        return tree.unflatten(steps), matching.recast(new, state)

    return optax.GradientTransformationExtraArgs(init, update)
