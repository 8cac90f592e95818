"""A moving average of the weights, which each row catches up on when it next moves.

Between its updates a row is constant, so its average nears it by the product of the
decays since. A clock sums their logarithms, and each row notes when it last caught up.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _arrays, _checks, _kernels, _trees, _xla
from jaxopt_pd._optim import layout, matching
from jaxopt_pd._optim.block import Block, check_gradient
from jaxopt_pd._rows import compensated, sparse_rows, stages
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows

_LEAST_DECAY = 1e-30  # in place of 0, which has no logarithm


class AverageState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    clock: jax.Array  # in two words, as `compensated` keeps sums
    average: optax.Params
    row_clock: optax.Params


class _Leaf(NamedTuple):
    average: jax.Array
    row_clock: jax.Array

    def now(self, w: jax.Array, clock: jax.Array) -> jax.Array:
        kept = jnp.exp(compensated.since(clock, self.row_clock))
        w = _arrays.widen(w)
        return w + (self.average - w) * _arrays.over_rows(kept, w)

    def caught_up(self, w: jax.Array, clock: jax.Array) -> "_Leaf":
        now = jnp.zeros_like(self.row_clock) + jnp.expand_dims(
            clock, range(min(w.ndim, 1))
        )
        return _Leaf(_xla.read_once(self.now(w, clock)), now)


def average_weights(
    decay: optax.ScalarOrSchedule,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a moving average of the weights, at the cost of the touched rows.

    It goes last in a chain, passes updates on as they are, and needs params. Read the
    average with `averaged`. Its state is a float32 copy of the params, and 8 bytes for
    each row.

    Args:
        decay: The share of the average that a step keeps, from 0 to 1. A number, or a
            schedule of the global step.

    Returns:
        A transformation that takes dense or `SparseRows` updates.

    Notes:
        The average starts at the initial weights, so it needs no correction of bias.
        `shrink` and `reset_rows` restart a row's average. Weights that you change by
        hand count as having had their new values since their last update.

    Examples:
        >>> tx = optax.chain(jpd.sparse_sgd(1.0), jpd.average_weights(0.75))
        >>> table, grads = jnp.zeros(2), jpd.SparseRows([1], [-4.0], 2)
        >>> updates, state = tx.update(grads, tx.init(table), table)
        >>> jpd.averaged(optax.apply_updates(table, updates), state).round(3).tolist()
        [0.0, 1.0]
    """
    if not callable(decay):
        _checks.full_precision(decay=decay)
        _checks.number("decay", decay, at_least=0, at_most=1)

    def tick(count: jax.Array) -> jax.Array:
        if isinstance(decay, float):  # In float32, 1 - 0.9999 is off by 0.02%.
            return jnp.float32(np.log(max(decay, _LEAST_DECAY)))
        value = decay(count) if callable(decay) else decay
        return jnp.log(jnp.clip(jnp.float32(value), _LEAST_DECAY, 1))

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **_: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        _checks.params(params, "average_weights")
        named, tree = jax.tree.flatten_with_path(updates, is_leaf=is_guarded)
        for path, leaf in named:
            check_gradient(path, leaf, None)
            stages.check_after_a_rule(leaf, "average_weights")
        own = matching.checked(state, jax.eval_shape(_init, params))
        columns = map(tree.flatten_up_to, (params, own.average, own.row_clock))
        results = [
            _catch_up(path, x, jnp.asarray(w), _Leaf(*stored), own.clock)
            for (path, x), w, *stored in zip(named, *columns, strict=True)
        ]
        new = AverageState(
            jnp.asarray(optax.safe_increment(own.count)),
            jnp.stack(compensated.add(own.clock[0], own.clock[1], tick(own.count))),
            *(tree.unflatten(leaf[i] for _, leaf in results) for i in (0, 1)),
        )
        passed = (stages.marked(x, "average_weights") for x, _ in results)
        return tree.unflatten(passed), matching.recast(new, state)

    return optax.GradientTransformationExtraArgs(_init, update)


@jax.jit
def _init(params: optax.Params) -> AverageState:
    _checks.real("params", params)

    def row_clock(w: jax.Array) -> jax.Array:
        return _xla.shard_like(w, jnp.zeros((*w.shape[:1], 2), jnp.float32))

    return AverageState(
        jnp.zeros((), jnp.int32),
        jnp.zeros(2, jnp.float32),
        jax.tree.map(lambda w: jnp.copy(_arrays.widen(w)), params),
        jax.tree.map(row_clock, params),
    )


def _catch_up(
    path: KeyPath,
    update: jax.Array | SparseRows,
    table: jax.Array,
    stored: _Leaf,
    clock: jax.Array,
) -> tuple[jax.Array | SparseRows, _Leaf]:
    """Brings the rows that are about to move up to the step before this one."""
    check_gradient(path, update, table)
    if not isinstance(update, SparseRows):
        scatter = Block(_arrays.any_in_row(update)).scatter
        return jnp.asarray(update), _Leaf(
            *map(scatter, stored, stored.caught_up(table, clock))
        )
    shortcuts, terms = sparse_rows.shortcuts_of(update), sparse_rows.terms_of(update)
    stored, token = _on_rows(
        table, clock, stored, terms.ids, terms.repeats, terms.route
    )
    changes = {"repeats": shortcuts.repeats, "token": token | shortcuts.token}
    return sparse_rows.with_parts(update, shortcuts.parts, **changes), stored


@functools.partial(jax.jit, static_argnames="route")
def _on_rows(
    table: jax.Array,
    clock: jax.Array,
    stored: _Leaf,
    ids: jax.Array,
    repeats: _kernels.Repeats | None,
    route: _kernels.Route | None,
) -> tuple[_Leaf, jax.Array]:
    """Also gives a token that waits for the rows that were read."""

    def formula(
        ids: jax.Array, _: None, rows: list[jax.Array], __: object
    ) -> tuple[list[_kernels.Write], jax.Array]:
        new = _Leaf(*rows[1:]).caught_up(rows[0], clock)
        return [None, *new], jax.vmap(jnp.sum)(new.average)

    _, (_, *new), sums = _kernels.update_rows(
        formula,
        ids,
        None,
        [table, *stored],
        num_rows=len(table),
        repeats=repeats,
        route=route,
    )
    return _Leaf(*new), _xla.token_of(sums.sum())


def averaged(params: optax.Params, state: optax.OptState) -> Any:
    """The moving average that `average_weights` keeps. It costs the whole table.

    It equals `optax.incremental_update(new, average, 1 - decay)` run on every row after
    every step, starting from the initial weights.

    Args:
        params: As they are after the step that gave `state`.
        state: The state of `average_weights`, or of a chain or partition that holds it.

    Returns:
        A tree like params, in their dtypes. A leaf that has no average is as in params.
    """
    states = [x for x in layout.named_tuples(state) if isinstance(x, AverageState)]
    if not states:
        raise ValueError(
            "state must be, or contain, that of average_weights, got"
            f" {type(state).__name__}. Put average_weights last in the chain."
        )
    named, tree = jax.tree.flatten_with_path(params)
    places = {_trees.name_of(path): i for i, (path, _) in enumerate(named)}
    leaves = [w for _, w in named]
    for own in states:
        (clock,) = jax.tree.leaves(own.clock)
        if clock.ndim > 1:
            raise ValueError(
                f"state must be that of one device, got a stack of {len(clock)}. Call"
                " averaged under pmap or vmap, or on one replica."
            )
        averages = jax.tree.leaves_with_path(own.average)
        for (path, x), at in zip(averages, jax.tree.leaves(own.row_clock), strict=True):
            i = places.pop(_trees.name_of(path), None)
            if i is None or jnp.shape(leaves[i]) != x.shape:
                raise ValueError(
                    f"state must hold one average for each leaf of params, got one for"
                    f" params{keystr(path)} of shape {x.shape} that is a second one, or"
                    " fits no leaf. Pass the params that were trained with this state."
                )
            leaves[i] = _averaged(_Leaf(x, at), leaves[i], clock)
    return tree.unflatten(leaves)


@jax.jit
def _averaged(stored: _Leaf, w: jax.Array, clock: jax.Array) -> jax.Array:
    return stored.now(w, clock).astype(w.dtype)
