"""Evicting stale rows."""

import functools
from typing import Any, NamedTuple, TypeVar, overload

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, KeyPath, keystr
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _xla
from jaxopt_pd._ctr import counts
from jaxopt_pd._ctr.optimizer import CtrState
from jaxopt_pd._ctr.stats import ctr_states, is_ledger, with_ledgers
from jaxopt_pd._ctr.table import FeatureTable, is_table
from jaxopt_pd._optim import freezing, layout, matching, vocabularies

_Vocabularies = TypeVar("_Vocabularies")
Settings = tuple[ArrayLike, ArrayLike, ArrayLike]


class _Verdict(NamedTuple):
    """What a shrink found in one table."""

    is_evicted: jax.Array
    is_shown: jax.Array  # since the shrink before
    steps: jax.Array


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
    in its daily save. A row that `freeze_rows` protects is never evicted.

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
            share, which frees a row that all have evicted. An id that `assign` has
            given out for a step still to come keeps its emptied row until a later
            call. The last row, which ids without one share, is not evicted. If other
            tables use the rows too, call `reset_rows` on those that were freed, which
            are `before.is_held & ~after.is_held`.

    Returns:
        The new `(params, state)`, or with a vocabulary `(params, state, vocabulary)`.
    """
    settings = checked_settings(state, decay, delete_threshold, max_unseen)
    own = matching.checked(state, jax.eval_shape(tx.init, params))
    named = jax.tree.leaves_with_path(params, is_leaf=is_table)
    tables = {path: len(table.weight) for path, table in named if is_table(table)}
    uses, tree = vocabularies.uses(vocabulary, tables, "FeatureTable")
    is_free = {}
    for use in uses:
        if (lengths := {tables[x] for x in use.tables}) != {len(use.vocabulary.ids)}:
            raise ValueError(
                f"vocabulary{keystr(use.path)} has {len(use.vocabulary.ids)} rows, and"
                f" its tables {sorted(lengths)}. Grow them to the same number."
            )
        is_free |= dict.fromkeys(use.tables, ~use.vocabulary.is_held)
    paths = [path for path, _ in named]
    free = [is_free.get(path) for path in paths]
    params, own, verdicts = shrink_tables(tx.init, params, own, free, settings)
    state = matching.recast(own, state)
    if vocabulary is None:
        return params, state
    by_table = dict(zip(paths, verdicts, strict=True))
    freed = [_freed(use, [by_table[path] for path in use.tables]) for use in uses]
    return params, state, tree.unflatten(freed)


def checked_settings(
    state: optax.OptState, decay: ArrayLike, threshold: ArrayLike, max_unseen: ArrayLike
) -> Settings:
    _checks.number("decay", decay, at_least=0, at_most=1)
    _checks.number("delete_threshold", threshold, finite=False)
    _checks.number("max_unseen", max_unseen, at_least=1, finite=False)
    ctr_states(state)
    return decay, threshold, max_unseen


def _freed(use: vocabularies.Use, verdicts: list[_Verdict | None]) -> object:
    if not (known := [verdict for verdict in verdicts if verdict is not None]):
        raise ValueError(
            f"vocabulary{keystr(use.path)} must belong to a table of ctr_optimizer,"
            " got one that another optimizer trains. Free its rows with"
            " vocabulary.remove and reset_rows."
        )
    is_evicted, is_shown, steps = zip(*known, strict=True)
    return use.vocabulary._after_shrink(
        functools.reduce(jnp.logical_and, is_evicted),
        functools.reduce(jnp.logical_or, is_shown),
        functools.reduce(jnp.minimum, steps),
    )


def _steps(ctr: CtrState) -> jax.Array:
    """The steps that its rules have counted, or 0 if they count none."""
    rules = layout.named_tuples((ctr.weight, ctr.embedding))
    found = [getattr(rule, "count", None) for rule in rules]
    found = [x for x in found if isinstance(x, jax.Array) and not x.ndim]
    return functools.reduce(jnp.maximum, found, jnp.int32(0))


def _is_not_finite(x: jax.Array) -> jax.Array:
    """For each row, from its sum, which needs no flag for each number."""
    return ~jnp.isfinite(jnp.sum(x, range(1, jnp.ndim(x)), jnp.float32))


def _is_frozen(first_state: optax.OptState, table: KeyPath) -> ArrayLike:
    paths = ((*table, GetAttrKey(part)) for part in FeatureTable._fields)
    masks = (x for path in paths for x in freezing.frozen_rows(first_state, path))
    return functools.reduce(jnp.logical_or, masks, False)


@functools.partial(jax.jit, static_argnums=0)
def shrink_tables(
    init: optax.TransformInitFn,
    params: optax.Params,
    state: optax.OptState,
    is_free: list[jax.Array | None],
    settings: Settings,
) -> tuple[optax.Params, optax.OptState, list[_Verdict | None]]:
    """The lists have an entry for each leaf of the params, with a table as one leaf."""
    named, tree = jax.tree.flatten_with_path(params, is_leaf=is_table)
    leaves, state_tree = jax.tree.flatten(state)
    followed = layout.tables_of_state(init, tree, [table for _, table in named], state)
    # Were this computed from the weights, XLA would copy them.
    zeros = jax.tree.map(
        lambda x: jnp.zeros_like(x) + _xla.unknown(jnp.zeros((), jnp.result_type(x))),
        params,
    )
    first = init(zeros)
    broken = {
        path: list(map(_is_not_finite, jax.tree.leaves(table))) for path, table in named
    }
    for leaf, fresh, i in zip(leaves, jax.tree.leaves(first), followed, strict=True):
        # XLA would take minutes to find that a table of integers is all finite.
        if i is not None and jnp.issubdtype(leaf.dtype, jnp.inexact):
            # A running minimum, say, starts at infinity.
            broken[named[i][0]].append(~jnp.isfinite(leaf) & (leaf != fresh))

    ledgers, evicted, verdicts, by_path = {}, {}, {}, dict(named)
    free = dict(zip(by_path, is_free, strict=True))
    for ctr in ctr_states(state):
        for path, ledger in jax.tree.leaves_with_path(ctr.ledgers, is_leaf=is_ledger):
            each = map(_arrays.any_in_row, broken[path])
            is_broken = functools.reduce(jnp.logical_or, each)
            ledgers[path], evicted[path] = counts.age(
                ledger,
                by_path[path].weight != 0,
                is_broken,
                _is_frozen(first, path),
                free[path],
                ctr.coefficients,
                *settings,
            )
            is_shown = counts.is_shown(ledger)
            verdicts[path] = _Verdict(evicted[path], is_shown, _steps(ctr))

    gone = [evicted.get(path) for path, _ in named]
    tables = [
        table
        if rows is None
        else jax.tree.map(functools.partial(_arrays.where_rows, ~rows), table)
        for (_, table), rows in zip(named, gone, strict=True)
    ]
    params = tree.unflatten(tables)
    first = layout.started_late(first, state)
    state = state_tree.unflatten(
        old
        if i is None or (rows := gone[i]) is None
        else _arrays.where_rows(rows, fresh, old)
        for old, fresh, i in zip(leaves, jax.tree.leaves(first), followed, strict=True)
    )
    return params, with_ledgers(state, ledgers), list(map(verdicts.get, by_path))
