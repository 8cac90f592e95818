"""What the user holds: the table, and what a batch showed."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._rows import collectives
from jaxopt_pd._types import Integers, Numbers


class FeatureTable(NamedTuple):
    """A scalar weight and a vector for each feature. Its gradient has the same type.

    Attributes:
        weight: Shape `(num_rows,)`, trained from a feature's first sight.
        embedding: Shape `(num_rows, dim)`, zero until the feature has earned it.
    """

    weight: Any
    embedding: Any

    @classmethod
    def zeros(
        cls, num_rows: int, dim: int, dtype: DTypeLike = jnp.float32
    ) -> "FeatureTable":
        """A table in which no feature has been seen."""
        shape = _checks.num_rows(num_rows), _checks.integer("dim", dim, 1)
        return cls(jnp.zeros(shape[0], dtype), jnp.zeros(shape, dtype))


def is_table(node: object) -> bool:
    """False for a table that `optax.partition` has given to another optimizer."""
    return isinstance(node, FeatureTable) and not all(
        isinstance(part, optax.MaskedNode) for part in node
    )


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(init=False, eq=False)
class Impressions:
    """The features that a batch showed, and which of them were clicked. A pytree.

    Every field is stored in the shape of `ids`. Ids outside the table count nothing.
    Counts that cannot be are refused: those that are negative or not finite, and more
    clicks than shows. Under `jit`, where nothing can raise, they count nothing.

    Args:
        ids: Rows of the table, such as `(batch, fields)`.
        clicks: Clicks per example, `(batch,)`, or per id.
        shows: Shows per example or per id. By default one each.
        slots: Integers to store with the rows: per field, `(fields,)`, or per id.
            Among repeats of an id the largest wins. By default rows keep their slots.

    Examples:
        >>> jpd.Impressions([[4, 9], [4, 2]], clicks=[1, 0]).clicks.tolist()
        [[1.0, 1.0], [0.0, 0.0]]
    """

    ids: jax.Array
    clicks: jax.Array
    shows: jax.Array
    slots: jax.Array | None

    def __init__(
        self,
        ids: Integers,
        clicks: Numbers,
        shows: Numbers | None = None,
        slots: Integers | None = None,
    ) -> None:
        self.ids = ids = _checks.ids(ids)

        def counts(name: str, value: Numbers) -> jax.Array:
            value = jnp.asarray(value, jnp.float32)
            if not _checks.is_traced(value) and value.size:
                with jax.ensure_compile_time_eval():
                    for extreme in (value.min(), value.max()):
                        _checks.number(f"Each of {name}", extreme, at_least=0)
            value = jnp.where((value >= 0) & (value < jnp.inf), value, 0)
            return _per_id(name, _arrays.over_rows(value, ids), ids, "per example")

        shows = 1 if shows is None else shows
        self.clicks, self.shows = counts("clicks", clicks), counts("shows", shows)
        self.clicks = possible_clicks("clicks", self.clicks, self.shows)
        self.slots = None
        if slots is not None:
            self.slots = _per_id("slots", _checks.ids(slots, "slots"), ids, "per field")

    def tree_flatten(self) -> tuple[tuple[jax.Array | None, ...], None]:
        return (self.ids, self.clicks, self.shows, self.slots), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[jax.Array]) -> "Impressions":
        seen = object.__new__(cls)
        seen.ids, seen.clicks, seen.shows, seen.slots = leaves
        return seen

    def _join_devices(self, axis_name: Hashable) -> "Impressions":
        """Joins the impressions of all devices, as `pmean` does."""
        return jax.tree.map(
            lambda x: collectives.all_gather(jnp.atleast_1d(x), axis_name), self
        )


def possible_clicks(name: str, clicks: jax.Array, shows: jax.Array) -> jax.Array:
    """Refuses more clicks than shows. Where that cannot be seen, they become 0."""
    is_possible = clicks <= shows
    if not _checks.is_traced(is_possible) and not is_possible.all():
        first = is_possible.argmin()
        raise ValueError(
            f"{name} must be at most the shows, got {clicks.ravel()[first]:g} for"
            f" {shows.ravel()[first]:g}. Give the shows too, or clicks of 0 and 1."
        )
    return jnp.where(is_possible, clicks, 0)


def _per_id(name: str, value: jax.Array, ids: jax.Array, per: str) -> jax.Array:
    pairs = zip(value.shape[::-1], ids.shape[::-1], strict=False)
    if value.ndim > ids.ndim or any(n not in (1, wanted) for n, wanted in pairs):
        raise ValueError(
            f"{name} must have one entry {per} or per id, for ids of shape"
            f" {ids.shape}, got shape {value.shape}. Pass an array of the shape of"
            " ids."
        )
    value = jnp.expand_dims(value, range(ids.ndim - value.ndim))
    return value + jnp.zeros_like(ids, value.dtype)
