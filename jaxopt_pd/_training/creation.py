"""The parts of a new `TrainState`, from what the user has given."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_pd._ctr.stats import is_ctr
from jaxopt_pd._ids import sharded
from jaxopt_pd._ids.sharded import AnyVocabulary
from jaxopt_pd._kernels import Route
from jaxopt_pd._optim import layout, matching
from jaxopt_pd._training import moving


def first_vocabulary(
    name: str,
    tables: list[jax.Array],
    min_count: int,
    given: Mapping[str, AnyVocabulary],
) -> AnyVocabulary:
    if name not in given:
        routes = set(map(Route.as_placed, tables))
        return moving.empty(
            tables[0], routes.pop() if len(routes) == 1 else None, min_count
        )
    vocab, num_rows = given[name], len(tables[0])
    if not isinstance(vocab, AnyVocabulary) or len(vocab.ids) != num_rows:
        got = (
            f"{len(vocab.ids)} rows"
            if isinstance(vocab, AnyVocabulary)
            else type(vocab).__name__
        )
        raise ValueError(
            f"vocabularies[{name!r}] must be a Vocabulary of {num_rows} rows, as its"
            f" tables have, got {got}. Size them by len(vocabulary.ids)."
        )
    if min_count == 1:
        return vocab
    blank = sharded.parts_of(
        moving.empty(tables[0], sharded.route_of(vocab), min_count)
    )
    return sharded.replace(vocab, min_count=blank.min_count, sketch=blank.sketch)


def adopted(
    given: optax.OptState, tx: optax.GradientTransformation, params: optax.Params
) -> optax.OptState:
    """That of a show/click table alone takes its place in that of the whole model."""
    expected = jax.eval_shape(tx.init, params)
    places = list(filter(is_ctr, layout.named_tuples(expected)))
    if is_ctr(given) and len(places) == 1:
        leaves, tree = jax.tree.leaves(given), jax.tree.structure(places[0])
        if len(leaves) == tree.num_leaves:
            given = jax.tree.map(
                lambda x: tree.unflatten(leaves) if is_ctr(x) else x,
                tx.init(params),
                is_leaf=is_ctr,
            )
    return matching.checked(given, expected)


def as_array(x: Any) -> jax.Array:
    """A weak dtype would change at the first step, and compile it again."""
    x = jnp.asarray(x)
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x
