"""What a commit holds beside the ids' records, and a `TrainState` made from it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jaxopt_pd import _arrays, _kernels, _trees
from jaxopt_pd._ids import sharded
from jaxopt_pd._store.cache import Cache
from jaxopt_pd._store.database import FORMAT, Header, View
from jaxopt_pd._store.records import Layout, Leaf
from jaxopt_pd._training import checkpoints, keyed, moving
from jaxopt_pd._training.changes import Changes
from jaxopt_pd._training.eviction import Backlog
from jaxopt_pd._training.state import TrainState

Caches = dict[str, Cache]


def _named(state: TrainState) -> dict[str, jax.Array]:
    """The leaves of `(params, opt_state)` in their order, and then the state's own."""
    fields = "params", "opt_state", "step", "_key"
    return {
        _trees.dotted((GetAttrKey(field.lstrip("_")), *path)): x
        for field in fields
        for path, x in jax.tree.leaves_with_path(getattr(state, field))
    }


def caches_of(state: TrainState) -> Caches:
    """Which know of no id yet."""
    named, caches = list(_named(state).items()), {}
    for number, (name, tables) in enumerate(state._keyed, 1):
        columns = {table.position: table.column for table in tables}
        positions = keyed.by_row(state.tx.init, state.params, state.opt_state, tables)
        positions.sort(key=lambda i: named[i][0])
        leaves = [
            Leaf(named[i][0], x.dtype.name, x.shape[1:], columns.get(i))
            for i, x in ((i, named[i][1]) for i in positions)
        ]
        caches[name] = Cache(name, Layout(number, leaves), positions, state)
    return caches


def layout_in(header: Header, name: str) -> Layout:
    keyed.check_name(name, header["vocabularies"])
    entry = header["vocabularies"][name]
    return Layout(entry["number"], [Leaf(*x) for x in entry["leaves"]])


def take(
    state: TrainState, caches: Caches, commit: int
) -> tuple[Header, dict[str, np.ndarray]]:
    """Of a leaf with a row for each id, the arrays have the last, which has no id."""
    by_row = {x.name for cache in caches.values() for x in cache.layout.leaves}
    arrays = {
        name: _kernels.to_host(x, np.array([len(x) - 1]))[0]
        if name in by_row
        else _arrays.on_host(x)
        for name, x in checkpoints.without_keys(_named(state)).items()
    }
    leaves = [Leaf(name, x.dtype.name, x.shape) for name, x in arrays.items()]
    vocabularies = {}
    for name, cache in caches.items():
        vocab = sharded.parts_of(state.vocabularies[name])
        arrays[f"ids.{name}"] = cache.ids
        arrays[f"sketch.{name}"] = cache.share.local(vocab.sketch)
        vocabularies[name] = {
            "number": cache.layout.number,
            "leaves": cache.layout.leaves,
            "owners": [cache.share.owners, cache.share.all_owners],
            "rows": len(vocab.ids),
            "min_count": int(_arrays.on_host(vocab.min_count).max()),
            "calls": int(_arrays.on_host(vocab.calls).max()),
        }
    header = {"format": FORMAT, "commit": commit, "arrays": leaves}
    return header | {"vocabularies": vocabularies}, arrays


def check(header: Header, state: TrainState, caches: Caches) -> None:
    """Refuses a state of another model or optimizer, or another process's store."""
    types = jax.eval_shape(checkpoints.without_keys, _named(state))
    ours = {name: str(Leaf(name, x.dtype.name, x.shape)) for name, x in types.items()}
    theirs = {x[0]: str(Leaf(*x)) for x in header["arrays"]}
    stored = {name: layout_in(header, name) for name in header["vocabularies"]}
    for described, layouts in (
        (ours, {name: cache.layout for name, cache in caches.items()}),
        (theirs, stored),
    ):
        for name, layout in layouts.items():
            described |= {x.name: f"{x} for each id of {name!r}" for x in layout.leaves}
    checkpoints.check_alike("store", theirs, ours)
    for name, cache in caches.items():
        owners, count = header["vocabularies"][name]["owners"]
        given = cache.share.owners, cache.share.all_owners
        is_whole = len(owners) == count and len(given[0]) == given[1]
        if not is_whole and (owners, count) != given:
            raise ValueError(
                f"The store has the ids of {name!r} for the shards {owners} of {count},"
                f" and this process has {given[0]} of {given[1]}. Run on the mesh that"
                " wrote the stores, and give each process the folder that it had."
            )


def is_like_the_cache(header: Header, cache: Cache) -> bool:
    """Whether the ids that were resident can go back to their rows."""
    entry, share = header["vocabularies"][cache.name], cache.share
    size = share.all_owners * share.span, share.all_owners
    return (entry["rows"], entry["owners"][1]) == size


def zeros_like(state: TrainState) -> TrainState:
    """It reads no array, so the state may be one that has been donated."""

    def zeros(x: jax.Array) -> jax.Array:
        return jnp.zeros(x.shape, x.dtype, device=x.sharding if x.committed else None)

    return jax.tree.map(zeros, state._without_store())


def restored(view: View, given: TrainState, caches: Caches) -> TrainState:
    """In the tables of `given`, which it uses up, and with no resident id."""
    header: Any = view.header()
    by_row = {x.name for cache in caches.values() for x in cache.layout.leaves}
    named = _named(given)
    for name, dtype, shape, _ in header["arrays"]:
        array = np.frombuffer(view.array(name), jnp.dtype(dtype)).reshape(shape)
        if name in by_row:
            named[name] = _with_last_row(named[name], array)
        else:
            named[name] = placed_like(named[name], array)
    tree = jax.tree.structure((given.params, given.opt_state, given.step, given._key))
    params, opt_state, step, key = tree.unflatten(named.values())
    state = dataclasses.replace(
        given, params=params, opt_state=opt_state, step=step, _key=key
    )
    for name, cache in caches.items():
        entry, table = header["vocabularies"][name], named[cache.layout.leaves[0].name]
        vocab = moving.empty(table, cache.share.route, entry["min_count"])
        parts = sharded.parts_of(vocab)
        fields = {"calls": parts.calls + np.uint32(entry["calls"])}
        if is_like_the_cache(header, cache):
            counts = np.frombuffer(view.array(f"sketch.{name}"), parts.sketch.dtype)
            fields["sketch"] = jnp.array(cache.share.spread(counts))
        vocab = sharded.replace(vocab, **fields)
        changes = Changes.before_any_export(vocab)
        state = state._with(name, vocab, changes, Backlog.empty())
    return state


@jax.jit(donate_argnums=0)
def _with_last_row(table: jax.Array, row: np.ndarray) -> jax.Array:
    return _kernels.put(table, jnp.array([len(table) - 1]), jnp.asarray(row)[None])


def placed_like(like: jax.Array, array: np.ndarray) -> jax.Array:
    """A copy on the same devices. Of a key, `array` is the data."""
    if checkpoints.is_key(like):
        data = placed_like(jax.random.key_data(like), array)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    if not like.committed:
        return jnp.array(array)
    return jax.make_array_from_callback(
        array.shape, like.sharding, lambda index: np.array(array[index])
    )
