"""Which leaves of the params take their rows from a vocabulary, and their new rows."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _checks, _random, _trees
from jaxopt_pd._optim import layout, resetting


@dataclasses.dataclass(frozen=True)
class Keyed:
    """Says that the rows of a leaf belong to the ids of a `TrainState`'s vocabulary.

    Attributes:
        name: Of the vocabulary. Leaves with one name share it, and have equal lengths.
        init: `init(key, (1, *row_shape), dtype)` makes a new id's row, as the
            initializers of JAX and Flax do. One that scales by the first axis, such as
            `lecun_normal`, sees a single row. Give a `FeatureTable` zeros, so that an
            id has no vector until it reaches the optimizer's `threshold`.
    """

    name: str
    init: Callable[..., Any]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _checks.takes(self.init, 3):
            raise TypeError(
                "Keyed takes the name of a vocabulary and an initializer, such as"
                f" jax.nn.initializers.normal(0.01), got {self.name!r} and"
                f" {self.init!r}. It is called as init(key, shape, dtype)."
            )


class Table(NamedTuple):
    """A keyed leaf, by its position among the leaves of the params and by its path."""

    position: int
    path: KeyPath
    init: Callable[..., Any]

    @property
    def column(self) -> str:
        return "/".join(_trees.name_of(self.path)) or "params"

    def of(self, params: optax.Params) -> jax.Array:
        return resetting.rows_of(leaves_of(params)[self.position])

    def first_rows(
        self, key: jax.Array, packed: jax.Array, like: jax.Array
    ) -> jax.Array:
        """A row for each id, which depends on the key, the path and the id alone."""
        shape = 1, *like.shape[1:]

        def one(words: jax.Array) -> jax.Array:
            own = jax.random.wrap_key_data(words, impl=_random.GENERATOR)
            made = jax.tree.leaves(
                self.init(own, shape, like.dtype)
            )  # Flax may box it.
            if (shapes := list(map(jnp.shape, made))) != [shape]:
                raise ValueError(
                    f"The init of keyed{keystr(self.path)} must give an array of the"
                    f" shape that it is asked for, {shape}, got {shapes}. Use an"
                    " initializer such as jax.nn.initializers.normal(0.01)."
                )
            return jnp.asarray(made[0], like.dtype)[0]

        key = _random.for_leaf(key, _random.Stream.NEW_ROWS, self.column)
        return jax.vmap(one, 1)(_random.for_ids(key, packed))


def leaves_of(params: optax.Params) -> list[Any]:
    """A deferred table counts as one."""
    return jax.tree.leaves(params, resetting.is_wrapped)


def by_row(
    init: optax.TransformInitFn,
    params: optax.Params,
    state: optax.OptState,
    tables: tuple[Table, ...],
) -> list[int]:
    """Among the leaves of `(params, state)`, these tables and their state by row."""
    leaves, tree = jax.tree.flatten(params, resetting.is_wrapped)
    chosen = [table.position for table in tables]
    count, probed = layout.probe(init, tree, leaves, chosen, state)
    follows = (i for i, x in enumerate(probed) if x.shape[:1] == (count,))
    return chosen + [len(leaves) + i for i in follows]


def tables_by_name(keyed: object, params: optax.Params) -> dict[str, tuple[Table, ...]]:
    given = _trees.Prefixes(keyed, lambda _: False)
    for path, value in given.given:
        if value is not None and not isinstance(value, Keyed):
            raise TypeError(
                f"keyed{keystr(path)} must be Keyed(name, init), got {value!r}. Write,"
                " say, Keyed('item', jax.nn.initializers.zeros)."
            )
    named, tree = jax.tree.flatten_with_path(params, resetting.is_wrapped)
    given.check_names("keyed", tree.unflatten([0] * len(named)))
    found: dict[str, tuple[Table, ...]] = {}
    for position, (path, _) in enumerate(named):
        if (entry := given.at(path)) is not None:
            table = Table(position, path, entry.init)
            found[entry.name] = *found.get(entry.name, ()), table
    for name, tables in found.items():
        shapes = {table.column: table.of(params).shape for table in tables}
        if len({x[:1] for x in shapes.values()}) > 1 or () in shapes.values():
            raise ValueError(
                f"The leaves that are keyed by {name!r} must have the same number of"
                f" rows, got the shapes {shapes}. Make them equally long, or give each"
                " a name of its own."
            )
    return dict(sorted(found.items()))


def check_name(name: str, names: Collection[str]) -> None:
    if not isinstance(name, str) or name not in names:
        raise ValueError(
            f"name must be that of a vocabulary, got {name!r}. Use one of"
            f" {list(names)}."
        )


def check_names(argument: str, given: object, names: Collection[str]) -> None:
    if not isinstance(given, Mapping) or not set(given) <= set(names):
        got = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise ValueError(
            f"{argument} must be a dict by the names of vocabularies, which are"
            f" {list(names)}, got {got}. Use the names that you gave to Keyed."
        )


def by_name(argument: str, given: Any, names: Collection[str]) -> Mapping[str, Any]:
    """From a dict for some vocabularies, or one value for all."""
    given = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    check_names(argument, given, names)
    return given
