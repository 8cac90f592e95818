"""From a formula on a block of rows to an optax transformation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_pd import _checks
from jaxopt_pd._arrays import over_rows, widen
from jaxopt_pd._optim.transform import BlockInfo, on_rows
from jaxopt_pd._rules.bounds import Bounds, bounded_step


def per_element(w: jax.Array) -> jax.Array:
    return jnp.zeros(w.shape, w.dtype)


def per_row(w: jax.Array) -> jax.Array:
    return jnp.zeros(w.shape[:1], w.dtype)


def row_mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=tuple(range(1, x.ndim)), keepdims=True)


def row_rule(
    name: str,
    step: Callable[..., tuple[jax.Array, ...]],
    state_type: Any,
    initial: dict[str, Callable[[jax.Array], jax.Array]],
    learning_rate: optax.ScalarOrSchedule,
    *,
    bounds: Bounds | None = None,
    divides: bool = False,
    reads_weights: bool = False,
    keep_nan: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Builds an optimizer.

    Args:
        name: For error messages.
        step: `(g, w, lr, *state) -> (change of w, *new state)`. All are at least
            float32, and state with one number per row broadcasts against `g`.
        state_type: A named tuple of `count` and the fields of `initial`.
        initial: For each field, a function from a leaf of weights to its first value.
        learning_rate: A number or a schedule.
        bounds: Limits on the new weights.
        divides: Whether the gradient is first divided by `grad_divisor`.
        reads_weights: Whether `step` uses `w`, which is otherwise allowed to be None.
        keep_nan: Whether NaN passes through the bounds.
    """
    schedule = _checks.rate(learning_rate)
    _checks.bounds(bounds)

    def init(params: optax.Params) -> Any:
        _checks.real("params", params)
        params = jax.tree.map(widen, params)
        fields = {field: jax.tree.map(make, params) for field, make in initial.items()}
        return state_type(count=jnp.zeros((), jnp.int32), **fields)

    def step_leaf(info: BlockInfo, lr: Any, g: Any, w: Any, *old: Any) -> list[Any]:
        w = None if w is None else widen(w)
        g = g if w is None else g.astype(w.dtype)
        if divides and info.divisor is not None:
            g = g / over_rows(info.divisor.astype(g.dtype), g)
        lr = jnp.asarray(lr, g.dtype)
        change, *new = step(g, w, lr, *(over_rows(x, g) for x in old))
        if bounds is not None and w is not None:
            change = bounded_step(w, change, bounds, keep_nan=keep_nan)
        return [
            change,
            *(x.reshape(was.shape) for x, was in zip(new, old, strict=True)),
        ]

    def update(
        grads: Any, state: Any, params: Any, *, blocks: dict[str, BlockInfo], **_: Any
    ) -> tuple[optax.Updates, Any]:
        named, tree = jax.tree.flatten_with_path(grads)
        weights = [None] * len(named) if params is None else jax.tree.leaves(params)
        fields = [jax.tree.leaves(getattr(state, field)) for field in initial]
        lr = schedule(state.count)
        results = [
            step_leaf(blocks[jax.tree_util.keystr(path)], lr, g, *rest)
            for (path, g), *rest in zip(named, weights, *fields, strict=True)
        ]
        new = {
            field: jax.tree.structure(getattr(state, field)).unflatten(
                result[i] for result in results
            )
            for i, field in enumerate(initial, 1)
        }
        changes = tree.unflatten(result[0] for result in results)
        return changes, state_type(count=optax.safe_increment(state.count), **new)

    dense: Any = update
    tx = on_rows(optax.GradientTransformationExtraArgs(init, dense), row_local=True)

    def checked_update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if reads_weights or bounds is not None:
            _checks.params(params, name if reads_weights else f"{name} with bounds")
        if not divides:
            extra_args.pop("grad_divisor", None)
        return tx.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(tx.init, checked_update)
