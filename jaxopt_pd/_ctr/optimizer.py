"""The optimizer of the show/click table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels, _random, _trees, _xla
from jaxopt_pd._ctr import counts
from jaxopt_pd._ctr.table import FeatureTable, Impressions, is_table
from jaxopt_pd._optim import dataflow, layout, matching
from jaxopt_pd._optim.averaging import AverageState
from jaxopt_pd._optim.block import check_gradient
from jaxopt_pd._optim.freezing import FreezeRowsState
from jaxopt_pd._rows import entries, merged, sparse_rows, stages
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd._rules.adagrad import rowwise_adagrad
from jaxopt_pd._types import TreeDef

_MISPLACED = {
    AverageState: "average_weights, which would miss new vectors. Chain it after"
    " ctr_optimizer.",
    FreezeRowsState: "freeze_rows, which would not stop new vectors. Chain it before"
    " ctr_optimizer.",
}


class CtrState(NamedTuple):
    key: jax.Array
    coefficients: jax.Array  # of the score, which shrink needs too
    ledgers: optax.Params  # like params, with a Ledger for each table
    weight: optax.OptState
    embedding: optax.OptState


def ctr_optimizer(
    key: chex.PRNGKey,
    *,
    weight: optax.GradientTransformation | None = None,
    embedding: optax.GradientTransformation | None = None,
    threshold: ArrayLike = 10.0,
    nonclick_coeff: ArrayLike = 0.1,
    click_coeff: ArrayLike = 1.0,
    initial_range: ArrayLike = 1e-4,
    scale_by_show: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Trains a `FeatureTable`, creating each vector once its feature has earned it.

        score = nonclick_coeff * (shows - clicks) + click_coeff * clicks

    A weight trains from the first step. The step at which a score reaches `threshold`
    creates the vector and drops its gradient, as Paddle does; it trains from then on.
    Call `update(grads, state, params, impressions=Impressions(...))`. For a tree of
    tables, `impressions` is a tree like it. The defaults suit a summed loss.

    New vectors take the places of spare entries in the update, so that it has the
    length of the gradient. There are enough if the loss reads the vector of every id
    that is shown. Otherwise the update may be longer, which `lax.cond` refuses. If it
    is not, and the places run out, its `values` are NaN.

    Args:
        key: With a row's number and how often it was evicted, it decides the row's
            vector. In a `TrainState`, the row's raw id stands for its number.
        weight: The row optimizer of the weights. By default
            `rowwise_adagrad(0.05, bounds=(-10, 10))`.
        embedding: The row optimizer of the vectors, with the same default.
        threshold: The score that earns a vector.
        nonclick_coeff: The score of a show without a click.
        click_coeff: The score of a click.
        initial_range: New vectors are uniform between this and its negative.
        scale_by_show: Gives each row's shows in the batch to the rules as
            `grad_divisor`. As in Paddle, Adam ignores it, and so does FTRL; one of the
            two rules must use it.

    Returns:
        A transformation for a `FeatureTable`, or a tree of them.

    Examples:
        >>> table = jpd.FeatureTable.zeros(4, 8)
        >>> tx = jpd.ctr_optimizer(jax.random.key(0), threshold=1.0)
        >>> seen = jpd.Impressions([1, 2], clicks=[1, 0])
        >>> loss = lambda t: t.weight[seen.ids].sum() + t.embedding[seen.ids].sum()
        >>> grads = jpd.grad(loss)(table)
        >>> _, state = tx.update(grads, tx.init(table), table, impressions=seen)
        >>> jpd.feature_stats(state).has_embedding.tolist()
        [False, True, False, False]
    """
    _checks.number("threshold", threshold, finite=False)
    _checks.number("nonclick_coeff", nonclick_coeff)
    _checks.number("click_coeff", click_coeff)
    _checks.number("initial_range", initial_range, at_least=0)
    default = rowwise_adagrad(0.05, bounds=(-10.0, 10.0))
    return table_optimizer(
        key,
        FeatureTable(weight or default, embedding or default),
        threshold,
        (nonclick_coeff, click_coeff),
        lambda draw: draw * jnp.asarray(initial_range, draw.dtype),
        scale_by_show,
    )


def table_optimizer(
    key: chex.PRNGKey,
    rules: FeatureTable,
    threshold: ArrayLike,
    coefficients: tuple[ArrayLike, ArrayLike],
    new_vector: Callable[[jax.Array], jax.Array],
    scale_by_show: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`ctr_optimizer`, with `new_vector` to map draws in (-1, 1) to first values."""
    _random.check_key(key)
    for name, rule in rules._asdict().items():
        if not isinstance(rule, optax.GradientTransformation):
            raise TypeError(
                f"{name} must be an optimizer like ftrl(0.1), got {rule!r}."
            )
    rules = FeatureTable(*map(optax.with_extra_args_support, rules))

    def init(params: optax.Params) -> CtrState:
        _, tables, tree = _tables(params)
        parts = _by_part(tree, tables)
        state = CtrState(
            key=_random.key_data(key),
            coefficients=_pair(coefficients),
            ledgers=tree.unflatten(map(_empty_ledger, tables)),
            weight=rules.weight.init(parts.weight),
            embedding=rules.embedding.init(parts.embedding),
        )
        for part in layout.named_tuples(state):
            if fix := _MISPLACED.get(type(part)):
                raise ValueError(f"weight and embedding must not hold {fix}")
        if scale_by_show and not any(map(_takes_divisor, rules, parts)):
            raise ValueError(
                "scale_by_show=True needs an optimizer that divides by grad_divisor,"
                " got none for the weight or the embedding. Use one of the AdaGrads"
                " or sparse_sgd(use_divisor=True), or leave scale_by_show out."
            )
        return state

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        impressions: object = None,
        packed_ids: Mapping[_trees.Name, jax.Array] | None = None,
        **extra: object,
    ) -> tuple[optax.Updates, CtrState]:
        _checks.params(params, "The show/click table")
        paths, tables, tree = _tables(params)
        fresh = tree.unflatten(jax.eval_shape(_empty_ledger, table) for table in tables)
        (stored,) = matching.checked(_Ledgers(state.ledgers), _Ledgers(fresh))
        grads, ledgers = tree.flatten_up_to(updates), tree.flatten_up_to(stored)
        batches = []
        for path, gradient, table, ledger in zip(
            paths, grads, tables, ledgers, strict=True
        ):
            for part, param in zip(gradient, table, strict=True):
                check_gradient(path, part, param)
                stages.check_before_a_rule(part)
            seen = _seen_by(impressions, path, len(tables))
            batches.append(_batch(seen, gradient, ledger))
        if scale_by_show:
            extra["grad_divisor"] = tree.unflatten(map(_shows, batches, tables))

        earned = list(map(_drop_unearned, grads, ledgers))
        grads, parts = _by_part(tree, earned), _by_part(tree, tables)
        weight_steps, weight_state = rules.weight.update(
            grads.weight, state.weight, parts.weight, **extra
        )
        vector_steps, vector_state = rules.embedding.update(
            grads.embedding, state.embedding, parts.embedding, **extra
        )
        vectors, created = tree.flatten_up_to(vector_steps), {}
        for i, path in enumerate(paths):
            kept = earned[i].embedding  # Its ids come from reading the ledger.
            token, least = False, threshold
            if isinstance(kept, SparseRows):
                token = sparse_rows.lists_any(kept, lambda ids: ids >= 0)
                least = _threshold_for(batches[i].ids, kept, threshold)
            ledgers[i], admitted = counts.add_batch(
                ledgers[i], batches[i], _pair(coefficients), least, token
            )
            key = _random.for_leaf(state.key, _random.Stream.VECTORS, keystr(path))
            names = (packed_ids or {}).get((*_trees.name_of(path), "embedding"))
            step = _with_new(
                vectors[i], admitted, tables[i].embedding, names, key, new_vector
            )
            vectors[i] = stages.marked(step, stages.STEP)
            created[_trees.name_of(path)] = admitted.ids
        steps = map(FeatureTable, tree.flatten_up_to(weight_steps), vectors)
        return tree.unflatten(steps), CtrState(
            key=state.key,
            coefficients=_pair(coefficients),
            ledgers=matching.recast(tree.unflatten(ledgers), state.ledgers),
            weight=weight_state,
            embedding=layout.started_now(vector_state, created),
        )

    return optax.GradientTransformationExtraArgs(init, update)


class _Ledgers(NamedTuple):
    """Gives a message the name that they have in the state."""

    ledgers: optax.Params


@jax.jit
def _empty_ledger(table: FeatureTable) -> counts.Ledger:
    ledger = counts.Ledger.empty(table)
    return counts.Ledger(*(_xla.shard_like(table.embedding, x) for x in ledger))


def _pair(coefficients: tuple[ArrayLike, ArrayLike]) -> jax.Array:
    return jnp.stack([jnp.asarray(c, jnp.float32) for c in coefficients])


def _tables(params: object) -> tuple[list[KeyPath], list[FeatureTable], TreeDef]:
    named, tree = jax.tree.flatten_with_path(params, is_leaf=is_table)
    for path, table in named:
        parts = table if is_table(table) else (None, None)
        shapes = [getattr(x, "shape", ()) for x in parts]
        if len(shapes[1]) != 2 or shapes[0] != shapes[1][:1]:
            raise ValueError(
                f"params{keystr(path)} must be a FeatureTable with a weight of shape"
                " (rows,) and an embedding of shape (rows, dim), got"
                f" {jax.tree.map(jnp.shape, table)}. Give other leaves an optimizer of"
                " their own with optax.partition. In Flax NNX, hold the whole table in"
                " one nnx.Param."
            )
    return [path for path, _ in named], [table for _, table in named], tree


def _by_part(tree: TreeDef, tables: list[FeatureTable]) -> FeatureTable:
    """From a tree of tables to a tree of weights and a tree of embeddings."""
    return FeatureTable(*(tree.unflatten(table[i] for table in tables) for i in (0, 1)))


def _seen_by(impressions: object, path: KeyPath, num_tables: int) -> Impressions:
    def is_seen(node: object) -> bool:
        return isinstance(node, Impressions)

    if is_seen(impressions) and num_tables == 1:
        seen = impressions
    else:
        seen = dict(jax.tree.leaves_with_path(impressions, is_leaf=is_seen)).get(path)
    if not isinstance(seen, Impressions):
        raise ValueError(
            f"impressions has no Impressions for params{keystr(path)}, got"
            f" {type(impressions).__name__}. Call update(grads, state, params,"
            " impressions=Impressions(ids, clicks)); for several tables, give a tree of"
            " them shaped like params."
        )
    return Impressions(seen.ids, seen.clicks, seen.shows, seen.slots)


def _takes_divisor(
    rule: optax.GradientTransformationExtraArgs, params: optax.Params
) -> bool:
    def update(divisor: jax.Array, params: optax.Params) -> optax.Updates:
        return rule.update(params, rule.init(params), params, grad_divisor=divisor)[0]

    try:
        traced = jax.make_jaxpr(update)(1.0, jax.tree.map(layout.shape_of, params))
    except TypeError:  # It needs other extra arguments, so cannot be judged yet.
        return True
    return any(0 in needed for needed in dataflow.ingredients(traced))


def _batch(
    seen: Impressions, grads: FeatureTable, ledger: counts.Ledger
) -> counts.Batch:
    shown = _as_read(seen.ids, grads)
    if route := sparse_rows.route_of(grads.embedding):
        return counts.Batch.routed(seen, shown, ledger, route)
    shown = _arrays.replicated(shown).ravel()
    return counts.Batch.of(
        seen, _repeats_of(shown, grads.embedding, len(ledger.tags)), ledger
    )


def _as_read(ids: jax.Array, grads: FeatureTable) -> jax.Array:
    """A -1 counts for the last row, if that has a gradient and no id of its own."""
    last = layout.shape_of(grads.weight).shape[0] - 1

    def touches(gradient: jax.Array | SparseRows) -> jax.Array:
        if isinstance(gradient, SparseRows):
            return sparse_rows.lists_any(gradient, lambda ids: ids == last)
        return (_kernels.gather(gradient, jnp.array([last])) != 0).any()

    is_read = (touches(grads.weight) | touches(grads.embedding)) & ~(ids == last).any()
    return jnp.where((ids == -1) & is_read, last, ids)


def _repeats_of(ids: jax.Array, gradient: object, num_rows: int) -> _kernels.Repeats:
    """Those that the gradient has, if it turns out to list the same ids."""
    is_rows = isinstance(gradient, SparseRows)
    known = sparse_rows.shortcuts_of(gradient).repeats if is_rows else None
    if known is None or not 0 < len(ids) == len(known.first):
        return _kernels.find_repeats(ids, num_rows)
    assert is_rows
    listed = _arrays.replicated(entries.flat_ids(sparse_rows.parts_of(gradient)))
    is_same = jnp.where(
        known.first < 0, ~_arrays.in_range(ids, num_rows), listed == ids
    ).all()
    ids, known = jax.tree.map(
        lambda x: _arrays.vary(x, _arrays.axes_of(is_same)), (ids, known)
    )
    return jax.lax.cond(
        is_same, lambda: known, lambda: _kernels.find_repeats(ids, num_rows)
    )


def _threshold_for(
    ids: jax.Array, gradient: SparseRows, threshold: ArrayLike
) -> ArrayLike:
    """No score reaches that of a frozen row."""
    frozen = sparse_rows.shortcuts_of(gradient).frozen_ids
    if frozen is None:
        return threshold
    return jnp.where(_arrays.resize(frozen, len(ids)) == ids, jnp.nan, threshold)


def _with_new(
    step: jax.Array | SparseRows,
    admitted: counts.Admitted,
    table: jax.Array,
    packed: jax.Array | None,
    key: jax.Array,
    new_vector: Callable[[jax.Array], jax.Array],
) -> jax.Array | SparseRows:
    """The step, and the first vector of each admitted row.

    That is drawn by the row's `packed` id if a `TrainState` gives those.
    """
    (num_rows, dim), names = table.shape, jax.tree.leaves(packed)
    route = sparse_rows.route_of(step)
    applied = (
        sparse_rows.shortcuts_of(step).applied if isinstance(step, SparseRows) else None
    )

    def draw(
        ids: jax.Array, _: None, rows: list[jax.Array], evictions: list[jax.Array]
    ) -> tuple[list[_kernels.Write], jax.Array]:
        columns = evictions[0][:, None] * dim + _arrays.positions(dim)[None]
        if names:
            draws = _random.uniform(_random.for_ids(key, rows[0][:, None]), 0, columns)
        else:
            draws = _random.uniform(key, ids[:, None], columns)
        first = _arrays.widen(new_vector(draws).astype(table.dtype))
        writes = [merged.write_of(first, x, ids, 0) for x in rows[len(names) :]]
        return [None] * len(names) + writes, first

    def on_admitted(*tables: jax.Array) -> _kernels.Updated:
        repeats = _kernels.Repeats.of_distinct(admitted.ids)
        return _kernels.update_rows(
            draw,
            admitted.ids,
            None,
            [*names, *tables],
            [admitted.evictions],
            num_rows=num_rows,
            repeats=repeats,
            route=route,
        )

    # Were these one call, a use of the values would keep the table's write alive.
    ids, _, values = on_admitted()
    ids = admitted.ids if route else ids  # They are the same, without an exchange.
    applied = applied and applied._replace(new=on_admitted(applied.new).tables[-1])
    if not isinstance(step, SparseRows):
        return entries.add_to(step, [Merged(ids, values)])
    length = len(step.values)
    if length < min(len(ids), num_rows):  # Ids are shown that it cannot list.
        length += len(ids)
    parts = *sparse_rows.parts_of(step), Merged(ids, values).astype(step.dtype)
    return sparse_rows.with_parts(
        step, parts, length=length, applied=applied, is_written=None
    )


def _shows(batch: counts.Batch, table: FeatureTable) -> SparseRows:
    shows = batch.counts[:, 0]
    part = Merged(batch.ids, jnp.where(shows > 0, shows, 1))
    return sparse_rows.from_parts([part], len(table.weight), route=batch.route)


def _drop_unearned(grads: FeatureTable, ledger: counts.Ledger) -> FeatureTable:
    def has_none(ids: jax.Array) -> jax.Array:
        return (
            counts.Tags.unpack(
                _kernels.routed.read(ledger.tags, ids, sparse_rows.route_of(gradient))
            ).has_embedding
            == 0
        )

    gradient = grads.embedding
    if isinstance(gradient, SparseRows):
        return grads._replace(embedding=sparse_rows.without(gradient, has_none))
    earned = counts.Tags.unpack(ledger.tags).has_embedding != 0
    return grads._replace(embedding=_arrays.where_rows(earned, gradient))
