"""Reading, joining, merging and writing a list of parts of any kinds."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _kernels, _xla
from jaxopt_pd._kernels import Repeats, Route
from jaxopt_pd._rows import merged, parts
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Add, Bags, Ragged

Part = Add | Bags | Ragged | Merged
SomePart = TypeVar("SomePart", bound=Part)


def no_rows(shape: tuple[int, ...], dtype: DTypeLike) -> Add:
    return Add(jnp.zeros(0, jnp.int32), jnp.zeros((0, *shape[1:]), dtype))


def stack_rank(part: Part) -> int:
    """The number of axes that `vmap` or `scan` has put in front."""
    return part.ids.ndim - (3 if isinstance(part, Bags) else 1)


def flat_ids(given: Sequence[Part]) -> jax.Array:
    return _arrays.concatenate([part.flat_ids() for part in given], -1)


def flat_values(given: Sequence[Part]) -> jax.Array:
    values = [_arrays.widen(part.entries().values) for part in given]
    return _arrays.concatenate(values, stack_rank(given[0]))


def split(given: Sequence[Part], route: Route) -> tuple[Part, ...]:
    """Parts of which each device has an equal share."""
    each = (x.entries() if isinstance(x, Ragged) else x for x in given)
    return tuple(map(route.split, each))


def as_one_list(
    given: Sequence[Part], length: int | None, route: Route | None = None
) -> Add:
    """A row for each id, in `length` entries if that is given."""
    if route is not None and (
        given[1:]
        or length not in (None, given[0].ids.size)
        or isinstance(given[0], Bags)
    ):
        own = length and route.rounded(length) // route.mesh.size
        return route.locally(lambda x: as_one_list(x, own), tuple(given))
    if len(given) == 1 and isinstance(given[0], Add):
        ids, values = given[0]
        if length in (None, len(ids)):
            return Add(ids, _arrays.widen(values))
    return _as_one_list(given, length)


@functools.partial(jax.jit, static_argnums=1)
def _as_one_list(given: Sequence[Part], length: int | None) -> Add:
    ids, values = flat_ids(given), flat_values(given)
    if length is None or length >= len(ids):
        return Add(*(_arrays.resize(x, length or len(x)) for x in (ids, values)))
    # A show/click table's new vectors take the places of entries that are padding. If
    # those are too few, nothing can raise, so the rows become NaN.
    order, count = _kernels.compact(_arrays.replicated(ids) >= 0, length)
    values = _kernels.gather(values, order, fill=0)
    return Add(
        _kernels.gather(ids, order, fill=-1), jnp.where(count > length, jnp.nan, values)
    )


def as_pooled(given: Sequence[Part]) -> _kernels.Pooled | None:
    if not parts.shares_vectors(given):
        return None
    bags = [parts.as_bags(x) if isinstance(x, Add) else x for x in given]
    pooled = parts.as_pooled([x for x in bags if not isinstance(x, Merged)])
    is_weighted = any(not isinstance(x, Bags) or x.weights.dtype != bool for x in bags)
    return pooled if is_weighted else pooled._replace(weights=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms:
    """Entries in one list, on which a formula can be run for each row.

    Attributes:
        ids: Flat.
        rows: What each entry adds.
        repeats: Those of the ids, if they have been found.
        is_merged: Whether no id repeats.
        route: That of their table.
    """

    ids: jax.Array
    rows: jax.Array | _kernels.Pooled
    repeats: Repeats | None
    is_merged: bool = dataclasses.field(metadata={"static": True})
    route: Route | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def to_send(cls, given: Sequence[Part], route: Route, num_rows: int) -> "Terms":
        """Each device sums its own bags, since a row travels for each distinct id."""

        def on_device(own: Sequence[Part]) -> Add:
            if (pooled := as_pooled(own)) is None:
                return as_one_list(own, None)
            ids, _, sums = cls(flat_ids(own), pooled, None, False).update(
                lambda _, sums, *__: ([], sums), [], num_rows=num_rows
            )
            return Add(ids, sums)

        return cls(*route.locally(on_device, tuple(given)), None, False, route)

    @classmethod
    def of(cls, given: Sequence[Part], repeats: Repeats | None) -> "Terms":
        ids = _arrays.replicated(flat_ids(given))
        if len(given) == 1 and isinstance(given[0], Merged):
            return cls(ids, given[0].rows(), Repeats.of_distinct(ids), True)
        return cls(ids, as_pooled(given) or flat_values(given), repeats, False)

    def update(
        self,
        formula: _kernels.Formula,
        tables: Sequence[jax.Array],
        per_entry: Sequence[jax.Array] = (),
        *,
        num_rows: int,
        token: ArrayLike = np.False_,
    ) -> _kernels.Updated:
        """`update_rows`, where `formula` gets the sum of each row's entries."""
        update = functools.partial(
            _kernels.update_rows,
            num_rows=num_rows,
            repeats=self.repeats,
            token=token,
            route=self.route,
        )
        if isinstance(self.rows, _kernels.Pooled) or not self.is_merged:
            return update(formula, self.ids, self.rows, tables, per_entry)
        return update(
            lambda ids, _, rows, listed: formula(ids, listed[0], rows, listed[1:]),
            self.ids,
            None,
            tables,
            [self.rows, *per_entry],
        )


def is_merged(given: Sequence[Part]) -> bool:
    return len(given) == 1 and isinstance(given[0], Merged)


def merge(
    given: Sequence[Part],
    shape: tuple[int, ...],
    repeats: Repeats | None,
    route: Route | None,
) -> Merged:
    """The sum for each row of a table of `shape`. A new merge has zeros for padding."""
    if len(given) == 1 and isinstance(given[0], Merged):
        return given[0]
    if route is not None:
        return _merged(Terms.to_send(given, route, shape[0]), shape[0])
    ids = _arrays.replicated(flat_ids(given))
    # The table may be the smaller block. But blocks of one shape share their code.
    if shape[0] <= len(ids) and repeats is None:
        zeros = jnp.zeros(shape, jnp.result_type(jnp.float32, *map(sample, given)))
        return merged.whole(ids, add_to(zeros, given))
    if (pooled := as_pooled(given)) is None:
        repeats = repeats or _kernels.find_repeats(ids, shape[0])
        return merge_in_place(flat_values(given), repeats)
    return _merged(Terms(ids, pooled, repeats, False), shape[0])


def _merged(terms: Terms, num_rows: int) -> Merged:
    ids, _, sums = terms.update(lambda _, sums, *__: ([], sums), [], num_rows=num_rows)
    return Merged(ids, _arrays.where_rows(ids >= 0, sums))


def merge_in_place(values: jax.Array, repeats: Repeats) -> Merged:
    """The sum for each id, in its first entry."""
    return Merged(repeats.distinct, _kernels.sum_repeats(values, repeats))


def add_to(
    table: jax.Array,
    given: Sequence[Part],
    token: ArrayLike | None = None,
    seed: ArrayLike = 0,
    route: Route | None = None,
) -> jax.Array:
    def ordered(ids: jax.Array) -> jax.Array:
        return ids if token is None else _xla.depend_on(token, ids)

    if route is not None and not any(isinstance(x, Merged) for x in given):
        terms = Terms.to_send(given, route, len(table))
        assert not isinstance(terms.rows, _kernels.Pooled)
        return _kernels.routed.add(table, ordered(terms.ids), terms.rows, route)
    if (pooled := as_pooled(given)) is not None:
        return _kernels.add_terms(table, ordered(flat_ids(given)), pooled)
    for part in given:
        if isinstance(part, Merged):
            table = part.add_to(table, ordered(part.ids), seed, route)
        else:
            ids, values = part.entries()
            table = _kernels.routed.add(table, ordered(ids), values, route)
    return table


def sample(part: Part) -> jax.Array:
    """An array with the dtype of the values, and their shape of row at its end."""
    if isinstance(part, Merged):
        return part.sample
    return part.vectors if isinstance(part, Bags | Ragged) else part.values


def set_rows(given: Sequence[Part]) -> bool:
    """Whether they are a rule's result that sets rows, perhaps beside new vectors."""
    merges = [part for part in given if isinstance(part, Merged)]
    moves = [part for part in merges if isinstance(part.values, parts.Move)]
    return len(merges) == len(given) and len(moves) == 1


def join_neighbours(given: Sequence[SomePart]) -> tuple[SomePart, ...]:
    """Parts of one form become one, so that many lookups cost one scatter."""

    def form(part: Part) -> object:
        if stack_rank(part):
            return object()
        if isinstance(part, Bags):
            return part.ids.shape[1:]
        return Add if isinstance(part, Add) else object()

    runs = (list(run) for _, run in itertools.groupby(given, form))
    return tuple(
        jax.tree.map(lambda *xs: _arrays.concatenate(list(xs)), *run)
        if run[1:]
        else run[0]
        for run in runs
    )
