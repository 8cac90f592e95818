"""Reading and importing the counts that an optimizer's state holds."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _checks, _trees
from jaxopt_pd._ctr import counts
from jaxopt_pd._ctr.optimizer import CtrState
from jaxopt_pd._ctr.table import possible_clicks
from jaxopt_pd._optim import layout, matching


class FeatureStats(NamedTuple):
    show: jax.Array
    click: jax.Array
    slot: jax.Array
    has_embedding: jax.Array


def is_ledger(node: object) -> bool:
    """Flax NNX holds one as a dict."""
    if isinstance(node, Mapping) and set(node) == set(counts.Ledger._fields):
        return all(hasattr(x, "shape") for x in node.values())
    return isinstance(node, counts.Ledger)


def _as_ledger(node: Any) -> counts.Ledger:
    return counts.Ledger(**node) if isinstance(node, Mapping) else node


def is_ctr(node: object) -> bool:
    return isinstance(node, CtrState)


def ctr_states(state: optax.OptState) -> list[CtrState]:
    found = [x for x in layout.named_tuples(state) if isinstance(x, CtrState)]
    if not found:
        raise ValueError(
            "state must be, or contain, that of ctr_optimizer or paddle.heter_ps, got"
            f" {type(state).__name__}. Pass the optimizer's state, which in a"
            " TrainState is opt_state."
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
        if (ledger := next(map(_as_ledger, filter(is_ledger, nodes)), None)) is None:
            return None
        tags, totals = counts.Tags.unpack(ledger.tags), jnp.asarray(ledger.counts)
        return FeatureStats(
            totals[..., 0], totals[..., 1], tags.slot, tags.has_embedding != 0
        )

    def is_end(node: object) -> bool:
        return is_ledger(node) or not jax.tree.leaves(node)

    trees = [ctr.ledgers for ctr in ctr_states(state)]
    return jax.tree.map(stats, *trees, is_leaf=is_end)


def with_feature_stats(
    state: optax.OptState, *, show: object = None, click: object = None
) -> optax.OptState:
    """The state with imported counts, such as those of a pretrained table.

    `shrink` judges a row that has counts by them. A row without a vector gets one when
    it is next shown, if its score has earned it.

    Args:
        state: The state of `ctr_optimizer`, also within a chain or a partition.
        show: A number for each row. For a tree of params, a tree like it, with None for
            leaves to leave alone. By default the shows stay as they are.
        click: The same for the clicks.

    Examples:
        >>> tx = jpd.ctr_optimizer(jax.random.key(0))
        >>> state = tx.init(jpd.FeatureTable.zeros(2, 4))
        >>> state = jpd.with_feature_stats(state, show=jnp.array([30.0, 2.0]))
        >>> jpd.feature_stats(state).show.tolist()
        [30.0, 2.0]
    """
    ledgers = _ledgers(state)
    shows, clicks = _by_table("show", show, ledgers), _by_table("click", click, ledgers)

    def checked(name: str, path: KeyPath, value: Any) -> jax.Array | None:
        if value is None:
            return None
        value, shape = jnp.asarray(value, jnp.float32), ledgers[path].counts.shape[:1]
        name += keystr(path)
        if value.shape != shape:
            raise ValueError(
                f"{name} must have a number for each row, of shape {shape}, got shape"
                f" {value.shape}."
            )
        if not _checks.is_traced(value):
            with jax.ensure_compile_time_eval():
                for extreme in (value.min(), value.max()):
                    _checks.number(f"Each of {name}", extreme, at_least=0)
        return jnp.where((value >= 0) & (value < jnp.inf), value, 0)

    for path, ledger in ledgers.items():
        show = checked("show", path, shows.get(path))
        click = checked("click", path, clicks.get(path))
        if click is not None:
            most = ledger.counts[:, 0] if show is None else show
            click = possible_clicks(f"click{keystr(path)}", click, most)
        ledgers[path] = ledger.with_counts(show, click)
    return with_ledgers(state, ledgers)


def _ledgers(state: optax.OptState) -> dict[KeyPath, counts.Ledger]:
    return {
        path: _as_ledger(ledger)
        for ctr in ctr_states(state)
        for path, ledger in jax.tree.leaves_with_path(ctr.ledgers, is_leaf=is_ledger)
    }


def with_ledgers(
    state: optax.OptState, ledgers: Mapping[KeyPath, counts.Ledger]
) -> optax.OptState:
    def replace(node: object) -> object:
        if not isinstance(node, CtrState):
            return node
        new = jax.tree.map_with_path(
            lambda path, _: ledgers[path], node.ledgers, is_leaf=is_ledger
        )
        return node._replace(ledgers=matching.recast(new, node.ledgers))

    return jax.tree.map(replace, state, is_leaf=is_ctr)


def _by_table(
    name: str, tree: object, tables: Collection[KeyPath]
) -> dict[KeyPath, Any]:
    """What a tree like params holds in place of each table."""
    paths = {_trees.name_of(path): path for path in tables}
    given = jax.tree.leaves_with_path(
        tree,
        lambda path, x: _trees.name_of(path) in paths and isinstance(x, list | tuple),
        is_leaf_takes_path=True,
    )
    found = {paths.get(_trees.name_of(path), path): x for path, x in given}
    if list(found) == [()] and len(tables) == 1:
        return {next(iter(tables)): tree}
    if stray := [path for path in found if path not in tables]:
        wanted = ", ".join(f"params{keystr(path)}" for path in tables)
        raise ValueError(
            f"{name} must be a tree like params, with values only for {wanted}, got a"
            f" value at {name}{keystr(stray[0])}. Put None there."
        )
    return found
