"""Reading, joining and writing a list of parts, in whichever forms they are."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _kernels, _xla
from jaxopt_pd._rows import parts
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Add, Bags, Set

Part = Add | Bags | Set | Merged
SomePart = TypeVar("SomePart", bound=Part)


def no_rows(shape: tuple[int, ...], dtype: DTypeLike) -> Add:
    return Add(jnp.zeros(0, jnp.int32), jnp.zeros((0, *shape[1:]), dtype))


def stack_rank(part: Part) -> int:
    """The number of axes that `vmap` or `scan` has put in front."""
    return part.ids.ndim - (3 if isinstance(part, Bags) else 1)


def flat_ids(given: Sequence[Part]) -> jax.Array:
    return _arrays.concatenate([part.flat_ids() for part in given], -1)


def flat_values(given: Sequence[Part]) -> jax.Array:
    values = [part.entries().values for part in given]
    return _arrays.concatenate(values, stack_rank(given[0]))


def as_pooled(given: Sequence[Part]) -> _kernels.Pooled | None:
    if not parts.shares_vectors(given):
        return None
    return parts.as_pooled(
        [parts.as_bags(p) for p in given if isinstance(p, Add | Bags)]
    )


def add_to(
    table: jax.Array, given: Sequence[Part], token: ArrayLike | None = None
) -> jax.Array:
    def ordered(ids: jax.Array) -> jax.Array:
        return ids if token is None else _xla.depend_on(token, ids)

    if (pooled := as_pooled(given)) is not None:
        return _kernels.add_pooled(table, ordered(flat_ids(given)), pooled)
    for part in given:
        if isinstance(part, Set):
            part = Merged(part.ids, part.move, None, len(part.ids))
        if isinstance(part, Merged):
            table = part.add_to(table, ordered(part.ids))
        else:
            ids, values = part.entries()
            table = _kernels.add(table, ordered(ids), values)
    return table


def sample(part: Part) -> jax.Array:
    """An array with the dtype of the values, and their shape of row at its end."""
    if isinstance(part, Merged):
        return part.sample
    if isinstance(part, Set):
        return part.move.new
    return part.vectors if isinstance(part, Bags) else part.values


def sets_rows(part: Part) -> bool:
    return isinstance(part, Set) or (
        isinstance(part, Merged) and isinstance(part.values, parts.Move)
    )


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
