"""A checkpoint as a `TrainState`, whose tables may now lie on other devices."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxopt_pd import _trees
from jaxopt_pd._ids import sharded
from jaxopt_pd._ids.sharded import ShardedVocabulary
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd._kernels import Route
from jaxopt_pd._optim import layout, resetting
from jaxopt_pd._training import checkpoints, moving
from jaxopt_pd._training.changes import Changes

if TYPE_CHECKING:
    from jaxopt_pd._training.state import TrainState


def restore(given: "TrainState", folder: checkpoints.Folder) -> "TrainState":
    state, shapes = checkpoints.restore(
        folder, labels(given), functools.partial(_expected, given)
    )
    for name, tables in given._keyed:
        stored: Any = state.vocabularies[name]
        length, owners = _stored_size(shapes, name) or (0, 0)
        route = sharded.route_of(given.vocabularies[name])
        own = tables[0].of(state.params)
        if owners == (route.owners if route else 1) and len(own) == length:
            vocab = ShardedVocabulary(stored["parts"], route) if route else stored
            state = state._with(name, vocab)
        else:
            parts = stored["parts"] if owners > 1 else stored
            state = moving.moved(
                state, name, parts, length, length, Route.as_placed(own)
            )
    return state


def labels(given: "TrainState") -> list[str]:
    return [
        f"keyed.{name}.{_trees.dotted(table.path)}"
        for name, tables in given._keyed
        for table in tables
    ]


def _expected(
    given: "TrainState", shapes: checkpoints.Shapes
) -> "tuple[TrainState, TrainState]":
    """This state's types and shardings, with the vocabularies of a checkpoint."""
    state = jax.tree.map(layout.shape_of, given)
    places = jax.tree.map(_sharding_of, given)
    leaves, tree = jax.tree.flatten(state.params, resetting.is_wrapped)
    for name, tables in given._keyed:
        if (size := _stored_size(shapes, name)) is None:
            continue
        (length, owners), own = size, sharded.parts_of(given.vocabularies[name])
        stored = f"vocabularies.{name}.{'parts.' * (owners > 1)}"
        vocab, place = {}, {}
        for field, x in own._asdict().items():
            vocab[field] = jax.ShapeDtypeStruct(
                shapes.get(stored + field, x.shape), x.dtype
            )
            # Each of a part's numbers is small, and may not be one for each device.
            is_number = field in sharded.SCALARS and x.shape != vocab[field].shape
            place[field] = _whole(_sharding_of(x)) if is_number else _sharding_of(x)
        each: list[Any] = [Vocabulary(**x) for x in (vocab, place)]
        each = [{"parts": x} for x in each] if owners > 1 else each
        written = Changes(*(layout.with_rows(x, length) for x in given._changes[name]))  # pyright: ignore[reportArgumentType]
        state = state._with(name, each[0], written)
        places = places._with(name, each[1])
        for position, *_ in tables:
            if not resetting.is_wrapped(leaves[position]):
                leaves[position] = layout.with_rows(leaves[position], length)
    params = tree.unflatten(leaves)
    opt_state = jax.eval_shape(given.tx.init, params)
    return dataclasses.replace(state, params=params, opt_state=opt_state), places


def _stored_size(shapes: checkpoints.Shapes, name: str) -> tuple[int, int] | None:
    """The rows of a stored vocabulary, and its owners."""
    if ids := shapes.get(f"vocabularies.{name}.parts.ids"):
        return ids[0], shapes[f"vocabularies.{name}.parts.size"][0]
    return (ids[0], 1) if (ids := shapes.get(f"vocabularies.{name}.ids")) else None


def _sharding_of(x: jax.Array) -> jax.sharding.Sharding:
    return x.sharding or jnp.zeros(()).sharding


def _whole(sharding: jax.sharding.Sharding) -> jax.sharding.Sharding:
    return (
        sharding.update(spec=jax.P())
        if isinstance(sharding, jax.NamedSharding)
        else sharding
    )
