"""Looking at the table's counts, and evicting stale rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._ctr import counts
from jaxopt_pd._ctr.optimizer import CtrState
from jaxopt_pd._ctr.table import FeatureTable, is_table
from jaxopt_pd._optim import layout


class FeatureStats(NamedTuple):
    show: jax.Array
    click: jax.Array
    slot: jax.Array
    has_embedding: jax.Array


def _is_ledger(node: object) -> bool:
    return isinstance(node, counts.Ledger)


def _is_ctr(node: object) -> bool:
    return isinstance(node, CtrState)


def _ctr_states(state: optax.OptState) -> list[CtrState]:
    found = [x for x in layout.named_tuples(state) if isinstance(x, CtrState)]
    if not found:
        raise ValueError(
            "state must be, or contain, that of ctr_optimizer or paddle.heter_ps, got"
            f" {type(state).__name__}."
        )
    return found


def feature_stats(state: optax.OptState) -> Any:
    """What the show/click table knows of each row.

    Args:
        state: The state of `ctr_optimizer`, also within a chain or a partition.

    Returns:
        A named tuple of the arrays `show`, `click`, `slot` and `has_embedding`. For a
        tree of params, a tree like it, with None in place of what is not a table.
    """

    def stats(*nodes: object) -> FeatureStats | None:
        ledger = next((x for x in nodes if isinstance(x, counts.Ledger)), None)
        if ledger is None:
            return None
        tags, totals = counts.Tags.unpack(ledger.tags), jnp.asarray(ledger.counts)
        return FeatureStats(
            totals[..., 0], totals[..., 1], tags.slot, tags.has_embedding != 0
        )

    def is_end(node: object) -> bool:
        return _is_ledger(node) or isinstance(node, optax.MaskedNode | FeatureTable)

    trees = [ctr.ledgers for ctr in _ctr_states(state)]
    return jax.tree.map(stats, *trees, is_leaf=is_end)


def shrink(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    decay: ArrayLike = 0.98,
    delete_threshold: ArrayLike = 0.8,
    max_unseen: ArrayLike = 30,
) -> tuple[optax.Params, optax.OptState]:
    """Decays the counts and evicts stale rows. It costs the whole table.

    An evicted row is as if never seen: its weights are zero and all its optimizer state
    is fresh. If it earns a vector again, that is a new draw. A row whose weights or
    state are not finite is evicted too. Each call also ages the rows, which Paddle does
    in its daily save.

    Args:
        tx: The whole optimizer: `ctr_optimizer`, or a chain or partition that holds it.
        params: Its params. Leaves that are not its tables are left as they are.
        state: Its state.
        decay: Multiplies shows and clicks.
        delete_threshold: A row whose score is below it after the decay is evicted.
        max_unseen: So is a row that was not shown during the last so many calls.

    Returns:
        The new `(params, state)`.
    """
    _checks.number("decay", decay, at_least=0, at_most=1)
    _checks.number("delete_threshold", delete_threshold, finite=False)
    _checks.number("max_unseen", max_unseen, at_least=1, finite=False)
    _ctr_states(state)
    return _shrink(tx.init, params, state, (decay, delete_threshold, max_unseen))


@functools.partial(jax.jit, static_argnums=0)
def _shrink(
    init: optax.TransformInitFn,
    params: optax.Params,
    state: optax.OptState,
    settings: tuple[ArrayLike, ArrayLike, ArrayLike],
) -> tuple[optax.Params, optax.OptState]:
    named, tree = jax.tree.flatten_with_path(params, is_leaf=is_table)
    leaves, state_tree = jax.tree.flatten(state)
    followed = layout.tables_of_state(init, tree, [table for _, table in named], state)
    broken = {
        path: [~jnp.isfinite(x) for x in jax.tree.leaves(table)]
        for path, table in named
    }
    for leaf, fresh, i in zip(
        leaves, jax.tree.leaves(init(params)), followed, strict=True
    ):
        if i is not None:  # A running minimum, say, starts at infinity.
            broken[named[i][0]].append(~jnp.isfinite(leaf) & (leaf != fresh))

    ledgers, evicted = {}, {}
    for ctr in _ctr_states(state):
        for path, ledger in jax.tree.leaves_with_path(ctr.ledgers, is_leaf=_is_ledger):
            each = map(_arrays.any_in_row, broken[path])
            is_broken = functools.reduce(jnp.logical_or, each)
            aged = counts.age(ledger, is_broken, ctr.coefficients, *settings)
            ledgers[path], evicted[path] = aged

    gone = [evicted.get(path) for path, _ in named]
    tables = [
        table
        if rows is None
        else jax.tree.map(functools.partial(_arrays.where_rows, ~rows), table)
        for (_, table), rows in zip(named, gone, strict=True)
    ]
    params = tree.unflatten(tables)
    state = state_tree.unflatten(
        old
        if i is None or (rows := gone[i]) is None
        else _arrays.where_rows(rows, fresh, old)
        for old, fresh, i in zip(
            leaves, jax.tree.leaves(init(params)), followed, strict=True
        )
    )

    def with_ledgers(node: object) -> object:
        if not isinstance(node, CtrState):
            return node
        aged = jax.tree.map_with_path(
            lambda path, _: ledgers[path], node.ledgers, is_leaf=_is_ledger
        )
        return node._replace(ledgers=aged)

    return params, jax.tree.map(with_ledgers, state, is_leaf=_is_ctr)
