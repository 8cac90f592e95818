"""Sending ids to their owners and getting answers, in rounds of a fixed size.

All of this runs on one device's part, inside `Route.run`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_pd import _arrays, _random
from jaxopt_pd._kernels import tables
from jaxopt_pd._kernels.routing.route import Route

Carry = TypeVar("Carry")
# (what the owner keeps, its rows, their payload) -> (what it keeps, an answer for each)
Serve = Callable[[Carry, jax.Array, Any], tuple[Carry, Any]]
_LAST = np.uint32(2**31)  # after every turn


def _capacity(length: int, route: Route) -> int:
    """The ids that a round takes to each owner: an even share, and a margin.

    With it, uniform ids fit every pair of devices in more than 99 steps of 100.
    """
    share = length / route.owners
    deviations = math.sqrt(2 * math.log(100 * route.mesh.size * route.owners))
    return min(
        length, math.ceil(share + deviations * math.sqrt(share) + deviations**2 / 6)
    )


class _Progress(NamedTuple):
    waiting: jax.Array  # the ids, with -1 for those that have been sent
    goes_on: jax.Array
    carry: Any
    answers: Any


def _counts(owner: jax.Array, is_chosen: jax.Array, owners: int) -> jax.Array:
    return _arrays.histogram(jnp.where(is_chosen, owner, -1), owners)


def _limits(owner: jax.Array, turn: jax.Array, owners: int, size: int) -> jax.Array:
    """For each owner, a turn up to which this device has at most `size` ids for it."""
    first = (
        jnp.full(owners, _LAST)
        .at[owner]
        .min(turn, mode="drop", wrap_negative_indices=False)
    )

    def is_open(search: tuple[jax.Array, jax.Array]) -> jax.Array:
        limits, counts = search
        return ((counts > size) & (limits > first)).any()

    def narrow(search: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        limits, counts = search
        span = (limits - first).astype(jnp.float32) * (0.95 * size / counts.clip(size))
        limits = jnp.where(counts > size, first + span.astype(jnp.uint32), limits)
        return limits, _counts(owner, turn <= tables.gather(limits, owner), owners)

    start = jnp.full(owners, _LAST), _counts(owner, owner >= 0, owners)
    return lax.while_loop(is_open, narrow, start)[0]


def _places(owner: jax.Array, owners: int, size: int) -> jax.Array:
    """For each of `size` slots of each owner, the position of its entry, or -1."""
    is_own = owner[:, None] == _arrays.positions(owners)[None]
    ranks = (
        jnp.where(is_own, jnp.cumsum(is_own, 0, jnp.int32), 0).sum(1, dtype=jnp.int32)
        - 1
    )
    slots = jnp.where(_arrays.in_range(ranks, size), owner * size + ranks, -1)
    blank = jnp.full(owners * size, -1, jnp.int32)
    return tables.put(blank, slots, _arrays.positions(len(owner)))


def exchange(
    route: Route,
    ids: jax.Array,
    rows_each: int,
    payload: object,
    serve: Serve[Carry],
    carry: Carry,
    *,
    to_replicas: bool = True,
) -> tuple[Carry, Any]:
    """Has each id served by its owner, in the same round for all who send it.

    A round takes, for each owner, the ids whose hash is below a limit on which all
    devices agree. Rounds go on until no device has an id left, so none is dropped.

    Args:
        route: Of the table.
        ids: Among -1. It saves rounds if they are distinct.
        rows_each: The rows that one owner has.
        payload: Arrays with a row for each id.
        serve: Gets ids as rows of the owner's part, in the order of their senders.
        carry: What `serve` starts from.
        to_replicas: Whether every replica of an owner gets the ids of all devices.

    Returns:
        The last carry, and an answer for each id. Those of padding are zeros.
    """
    size = min(_capacity(len(ids), route), max(rows_each, 1))
    others = route.replicas if to_replicas else ()

    def swap(x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, route.rows, 0, 0, tiled=True)

    def served(
        carry: Carry, waiting: jax.Array, places: jax.Array
    ) -> tuple[Carry, Any]:
        sent = jnp.where(places < 0, -1, tables.gather(waiting, places) % rows_each)
        got = jax.tree.map(
            swap, (sent, jax.tree.map(lambda x: tables.read(x, places), payload))
        )
        if not others:
            carry, answers = serve(carry, *got)
            return carry, jax.tree.map(swap, answers)
        carry, answers = serve(carry, *lax.all_gather(got, others, tiled=True))
        start = lax.axis_index(others) * len(places)
        return carry, jax.tree.map(
            lambda x: swap(lax.dynamic_slice_in_dim(x, start, len(places))), answers
        )

    def one_round(now: _Progress) -> _Progress:
        owner = jnp.where(now.waiting < 0, -1, now.waiting // rows_each)
        turn = _random.scrambled(now.waiting.astype(jnp.uint32)) >> 1
        limits = lax.pmin(
            _limits(owner, turn, route.owners, size), route.mesh.axis_names
        )
        is_chosen = turn <= tables.gather(limits, owner)
        places = _places(jnp.where(is_chosen, owner, -1), route.owners, size)
        carry, answers = served(now.carry, now.waiting, places)
        answers = jax.tree.map(
            lambda x, new: tables.put_distinct(x, places, new), now.answers, answers
        )
        return _Progress(
            tables.put_distinct(now.waiting, places, jnp.full_like(places, -1)),
            (limits < _LAST).any(),
            carry,
            answers,
        )

    _, like = jax.eval_shape(
        served, carry, ids, jnp.zeros(route.owners * size, jnp.int32)
    )
    blank = jax.tree.map(lambda x: jnp.zeros((len(ids), *x.shape[1:]), x.dtype), like)
    end = lax.while_loop(
        lambda now: now.goes_on,
        one_round,
        _Progress(ids, jnp.bool_(True), carry, blank),
    )
    return end.carry, end.answers
