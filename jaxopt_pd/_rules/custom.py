"""A user's own rule, from its formula for one row."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxopt_pd import _checks
from jaxopt_pd._rules.bounds import Bounds
from jaxopt_pd._rules.rule import Decay, SetTo, Stepped, build_rule
from jaxopt_pd._types import TreeDef

RowState = TypeVar("RowState")


class RowRuleState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    rows: Any  # like one row's state, with a tree like params for each of its arrays


def row_rule(
    learning_rate: optax.ScalarOrSchedule,
    step: Callable[
        [jax.Array, jax.Array, jax.Array, RowState], tuple[jax.Array, RowState]
    ],
    init: Callable[[jax.Array], RowState] = lambda _: None,
    *,
    sets_weights: bool = False,
    weight_decay: Decay = None,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """An optimizer of your own, from its formula for one row.

    It treats repeats, padding, devices and 16-bit weights as the other rules do. The
    formula sees a row as a flat vector of at least float32, and runs under `jax.vmap`.

    Args:
        learning_rate: A number or a schedule of the global step.
        step: `(g, w, lr, state) -> (change, state)`. `g` is the row's summed gradient,
            and `change` is added to its weights `w`.
        init: From a row's first weights to its state, which is any pytree of arrays.
            Without it, the state is None.
        sets_weights: Whether `step` gives the new weights in place of their change, so
            that a zero, say, is exact.
        weight_decay: As for `sparse_sgd`.
        bounds: As for `sparse_sgd`.

    Returns:
        A transformation that takes dense or `SparseRows` gradients, and needs params.
        Its state has the global `count`, and `rows`, which is like one row's state with
        a tree like params in place of each array.

    Examples:
        >>> def step(g, w, lr, nu):
        ...     nu = 0.75 * nu + 0.25 * jnp.mean(g * g)
        ...     return -lr * g / (jnp.sqrt(nu) + 1e-8), nu
        >>> rmsprop = jpd.row_rule(0.1, step, lambda w: jnp.zeros(()))
        >>> table, grads = jnp.zeros((3, 2)), jpd.SparseRows([1], [[2.0, 2.0]], 3)
        >>> _, state = rmsprop.update(grads, rmsprop.init(table), table)
        >>> state.rows.tolist()
        [0.0, 1.0, 0.0]
    """
    for name, function, takes in ("step", step, "g, w, lr, state"), ("init", init, "w"):
        if not _checks.takes(function, len(takes.split())):
            raise TypeError(
                f"{name} must be a function of {takes}, got {function!r}. Call"
                " row_rule(learning_rate, step, init)."
            )
    options = {"weight_decay": weight_decay, "bounds": bounds}

    @functools.cache
    def for_state(tree: TreeDef) -> optax.GradientTransformationExtraArgs:
        return _build(learning_rate, step, init, tree, sets_weights, **options)

    def for_params(
        params: optax.Params | None,
    ) -> optax.GradientTransformationExtraArgs:
        """`init` shows the form of its state only on a row of the right width."""
        rows = (
            jax.ShapeDtypeStruct((math.prod(jnp.shape(w)[1:]),), jnp.float32)
            for w in jax.tree.leaves(params)
        )
        states = (jax.eval_shape(init, row) for row in rows)
        return for_state(jax.tree.structure(next(states, None)))

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        return for_params(params).update(updates, state, params, **extra_args)

    for_params(None)  # It checks the settings.
    return optax.GradientTransformationExtraArgs(
        lambda params: for_params(params).init(params), update
    )


def _build(
    learning_rate: optax.ScalarOrSchedule,
    step: Callable[..., tuple[jax.Array, Any]],
    init: Callable[[jax.Array], object],
    tree: TreeDef,
    sets_weights: bool,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    def first(index: int, w: jax.Array) -> jax.Array:
        leaf = jax.tree.leaves(jax.vmap(init)(_flat(w)))[index]
        # Its dtype must not be weak, or the first step would change its type.
        return (leaf if w.ndim else leaf[0]).astype(leaf.dtype)

    def on_row(g: jax.Array, w: jax.Array, lr: jax.Array, *old: jax.Array) -> Stepped:
        blank = jax.eval_shape(init, w)
        state = jax.tree.map(
            lambda x, y: x.reshape(y.shape), tree.unflatten(old), blank
        )
        result = step(g, w, lr, state)
        _check_result(result, (w, blank))
        return result[0], *map(jnp.asarray, jax.tree.leaves(result[1]))

    def on_block(g: jax.Array, w: jax.Array, lr: jax.Array, *old: jax.Array) -> Stepped:
        rows = [x if g.ndim else x[None] for x in old]
        axes = 0, 0, None, *[0] * len(old)
        change, *new = jax.vmap(on_row, axes)(_flat(g), _flat(w), lr, *rows)
        change = jnp.asarray(change, g.dtype).reshape(g.shape)
        return SetTo(change) if sets_weights else change, *new

    makers = tree.unflatten(functools.partial(first, i) for i in range(tree.num_leaves))
    return build_rule(
        "row_rule",
        on_block,
        RowRuleState,
        {"rows": makers},
        learning_rate,
        reads_weights=True,
        **options,
    )


def _flat(rows: jax.Array) -> jax.Array:
    rows = jnp.atleast_1d(rows)
    return rows[:, None] if rows.ndim == 1 else jax.lax.collapse(rows, 1)


def _check_result(result: object, wanted: tuple[jax.Array, object]) -> None:
    def shapes(tree: object) -> object:
        return jax.tree.map(lambda x: str(jnp.shape(x)), tree)

    if shapes(result) != shapes(wanted):
        raise ValueError(
            "step must return (change, state), shaped like the row and like the result"
            f" of init, {shapes(wanted)}, got {shapes(result)}."
        )
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(wanted), strict=True)
    for new, old in pairs:
        is_float = jnp.issubdtype(jnp.result_type(new), jnp.inexact)
        if is_float and not jnp.issubdtype(old.dtype, jnp.inexact):
            raise TypeError(
                f"step gives floats for a state that init made {old.dtype}, which"
                " would round them. Have init return a float for it, such as"
                " jnp.zeros(())."
            )
