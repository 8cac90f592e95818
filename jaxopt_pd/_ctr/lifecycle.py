"""Evicting stale rows."""

import functools
from collections.abc import Mapping
from typing import Any, Protocol, Self, TypeVar, overload, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._ctr import counts
from jaxopt_pd._ctr.stats import ctr_states, is_ledger, with_ledgers
from jaxopt_pd._ctr.table import is_table
from jaxopt_pd._optim import layout, matching


@runtime_checkable
class _Vocabulary(Protocol):
    @property
    def ids(self) -> jax.Array: ...

    def remove(self, rows: jax.Array) -> Self: ...


_Vocabularies = TypeVar("_Vocabularies")


@overload
def shrink(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    decay: ArrayLike = ...,
    delete_threshold: ArrayLike = ...,
    max_unseen: ArrayLike = ...,
) -> tuple[optax.Params, optax.OptState]: ...
@overload
def shrink(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    decay: ArrayLike = ...,
    delete_threshold: ArrayLike = ...,
    max_unseen: ArrayLike = ...,
    *,
    vocabulary: _Vocabularies,
) -> tuple[optax.Params, optax.OptState, _Vocabularies]: ...
def shrink(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    decay: ArrayLike = 0.98,
    delete_threshold: ArrayLike = 0.8,
    max_unseen: ArrayLike = 30,
    *,
    vocabulary: object = None,
) -> tuple[Any, ...]:
    """Decays the counts and evicts stale rows. It costs the whole table.

    An evicted row is as if never seen: its weights are zero and all its optimizer state
    is fresh. If it earns a vector again, that is a new draw. A row whose weights or
    state are not finite is evicted too. Each call also ages the rows, which Paddle does
    in its daily save.

    No score evicts a pretrained row during its first `max_unseen` calls, unless
    `with_feature_stats` has given it counts. Pretrained is a row whose vector was not
    zero at `tx.init`, or one with a weight that has not been shown yet.

    Args:
        tx: The whole optimizer: `ctr_optimizer`, or a chain or partition that holds it.
        params: Its params. Leaves that are not its tables are left as they are.
        state: Its state.
        decay: Multiplies shows and clicks.
        delete_threshold: A row whose score is below it after the decay is evicted.
        max_unseen: So is a row that was not shown during the last so many calls.
        vocabulary: The `Vocabulary` that gives the table its rows, to free those that
            are evicted. For several tables, a tree of them like params; or one that all
            share, which frees a row that all have evicted. If other tables use its
            rows too, call `reset_rows` on them, for the rows that were freed.

    Returns:
        The new `(params, state)`, or with a vocabulary `(params, state, vocabulary)`.
    """
    _checks.number("decay", decay, at_least=0, at_most=1)
    _checks.number("delete_threshold", delete_threshold, finite=False)
    _checks.number("max_unseen", max_unseen, at_least=1, finite=False)
    ctr_states(state)
    settings = decay, delete_threshold, max_unseen
    own = matching.checked(state, jax.eval_shape(tx.init, params))
    params, own, evicted = _shrink(tx.init, params, own, settings)
    state = matching.recast(own, state)
    if vocabulary is None:
        return params, state
    paths = [path for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_table)]
    by_table = {p: x for p, x in zip(paths, evicted, strict=True) if x is not None}
    return params, state, _freed(vocabulary, by_table)


def _freed(vocabularies: object, evicted: Mapping[KeyPath, jax.Array]) -> object:
    def free(path: KeyPath, vocabulary: object) -> object:
        name = matching.name_of(path)
        masks = [x for at, x in evicted.items() if matching.is_under(name, at)]
        if not masks or not isinstance(vocabulary, _Vocabulary):
            raise ValueError(
                "vocabulary must be a Vocabulary, or a tree like params with one for"
                f" each FeatureTable, got {type(vocabulary).__name__} at"
                f" vocabulary{keystr(path)}."
            )
        if (lengths := set(map(len, masks))) != {len(vocabulary.ids)}:
            raise ValueError(
                f"vocabulary{keystr(path)} has {len(vocabulary.ids)} rows, and its"
                f" tables {sorted(lengths)}. Grow them to the same number."
            )
        return vocabulary.remove(functools.reduce(jnp.logical_and, masks))

    return jax.tree.map_with_path(
        free, vocabularies, is_leaf=lambda node: isinstance(node, _Vocabulary)
    )


@functools.partial(jax.jit, static_argnums=0)
def _shrink(
    init: optax.TransformInitFn,
    params: optax.Params,
    state: optax.OptState,
    settings: tuple[ArrayLike, ArrayLike, ArrayLike],
) -> tuple[optax.Params, optax.OptState, list[jax.Array | None]]:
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
        # XLA would take minutes to find that a table of integers is all finite.
        if i is not None and jnp.issubdtype(leaf.dtype, jnp.inexact):
            # A running minimum, say, starts at infinity.
            broken[named[i][0]].append(~jnp.isfinite(leaf) & (leaf != fresh))

    ledgers, evicted, by_path = {}, {}, dict(named)
    for ctr in ctr_states(state):
        for path, ledger in jax.tree.leaves_with_path(ctr.ledgers, is_leaf=is_ledger):
            each = map(_arrays.any_in_row, broken[path])
            is_broken = functools.reduce(jnp.logical_or, each)
            ledgers[path], evicted[path] = counts.age(
                ledger,
                by_path[path].weight != 0,
                is_broken,
                ctr.coefficients,
                *settings,
            )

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
    return params, with_ledgers(state, ledgers), gone
