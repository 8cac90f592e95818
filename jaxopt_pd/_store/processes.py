"""Which rows of a vocabulary this process holds, and agreeing with the others."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._ids import packing, sharded
from jaxopt_pd._ids.sharded import AnyVocabulary
from jaxopt_pd._kernels import Route

_PIECE = 2**15  # rows of each owner


def gathered(array: np.ndarray) -> np.ndarray:
    """The flat arrays of all processes, end to end. All must call it."""
    if jax.process_count() == 1:
        return array
    with jax.set_mesh(None):
        lengths = multihost_utils.process_allgather(np.int32(len(array)))
        padded = np.zeros(_checks.round_length(int(lengths.max())), array.dtype)
        padded[: len(array)] = array
        each = multihost_utils.process_allgather(padded.view(np.uint8))
    parts = [x.view(array.dtype)[:n] for x, n in zip(each, lengths, strict=True)]
    return np.concatenate(parts, dtype=array.dtype)


def largest(number: int) -> int:
    return int(gathered(np.array([number], np.int64)).max())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An error in one process is one in all, so that none waits for the others."""
    try:
        yield
    except Exception as error:
        gathered(np.frombuffer(f"{error} ".encode(), np.uint8))
        raise
    if len(messages := gathered(np.zeros(0, np.uint8))):
        raise RuntimeError(f"In another process: {messages.tobytes().decode()}")


class Share:
    """The rows of the owners on this process's devices, end to end: its local rows.

    A vocabulary that is not split has one owner, which every process has.

    Attributes:
        span: The rows of one owner.
        owners: Those of this process, in rising order.
        is_first: Whether it speaks for them, among the processes that have copies.
    """

    def __init__(self, vocab: AnyVocabulary) -> None:
        self.route = route = sharded.route_of(vocab)
        self.all_owners = route.owners if route else 1
        self.span = len(vocab.ids) // self.all_owners
        self.owners, self.is_first = [0], jax.process_index() == 0
        if route:
            placed: Any = vocab.ids.sharding
            self._sharding = placed.update(spec=jax.P(route.rows))
            shards = jax.device_put(vocab.ids, self._sharding).addressable_shards
            self.owners = sorted({x.index[0].start // self.span for x in shards})
            self.is_first = any(x.replica_id == 0 for x in shards)

    def local(self, x: jax.Array) -> np.ndarray:
        """A copy of this process's part of an array that is split as the rows are."""
        if not self.route:
            return _arrays.on_host(x).copy()
        shards = jax.device_put(x, self._sharding).addressable_shards
        parts = {x.index[0].start: x.data for x in shards}
        return np.concatenate([parts[start] for start in sorted(parts)])

    def spread(self, local: np.ndarray) -> jax.Array | np.ndarray:
        """The inverse of `local`."""
        if not self.route:
            return local
        size = len(local) // len(self.owners)
        parts = dict(zip(self.owners, np.split(local, len(self.owners)), strict=True))
        return jax.make_array_from_callback(
            (size * self.all_owners, *local.shape[1:]),
            self._sharding,
            lambda index: parts[index[0].start // size],  # pyright: ignore[reportOptionalSubscript]
        )

    def place_of_owner(self, ids: np.ndarray) -> np.ndarray:
        """For each id, the place of its owner among `owners`, or -1."""
        if not self.route:
            return np.zeros(len(ids), int)
        places = np.full(self.all_owners, -1)
        places[self.owners] = range(len(self.owners))
        return places[sharded.owner_on_host(packing.as_pairs(ids), self.all_owners)]

    def pieces(self, places: np.ndarray) -> Iterator[np.ndarray]:
        """Positions in `places` of owners, equally many for each, padded with -1.

        All processes get equally many pieces, of one length, so one program serves.
        """
        size = min(_checks.round_length(self.span), _PIECE)
        each = [np.flatnonzero(places == i) for i in range(len(self.owners))]
        for start in range(0, largest(max(map(len, each))), size):
            parts = (_checks.padded(x[start : start + size], size, -1) for x in each)
            yield np.concatenate(list(parts))

    def run(self, function: Callable[..., Any], owned: object, *more: object) -> Any:
        """Runs a function on each owner's part of its arguments."""
        return _reading(function, self.route, owned, more)

    def change(self, function: Callable[..., Any], owned: object, *more: object) -> Any:
        """`run`, in place of `owned`."""
        return _in_place(function, self.route, owned, more)


def _on_each_owner(
    function: Callable[..., Any], route: Route | None, owned: object, more: tuple
) -> Any:
    if route is None:
        return function(owned, *more)
    return route.run(lambda own, _: (function(*own), None), (owned, *more), None)[0]


_jit = functools.partial(jax.jit, _on_each_owner, static_argnums=(0, 1))
_reading, _in_place = _jit(), _jit(donate_argnums=2)
