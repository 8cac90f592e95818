"""The store that has the rest of a state's rows, found by the ticket in that state.

A ticket is an array, so a jitted step carries it along and is the same for any store.
"""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import jax

from jaxopt_pd import _arrays
from jaxopt_pd._ctr.lifecycle import Settings

if TYPE_CHECKING:
    import pyarrow as pa

    from jaxopt_pd._training.state import TrainState

Limits = tuple[int | None, int | None]  # max_idle and keep


class Backing(Protocol):
    def evict(
        self, state: "TrainState", limits: Mapping[str, Limits]
    ) -> "TrainState": ...

    def shrink(self, state: "TrainState", settings: Settings) -> "TrainState": ...

    def grow(self, state: "TrainState", name: str, num_rows: int) -> "TrainState": ...

    def take_changes(
        self, state: "TrainState", is_full: bool
    ) -> "tuple[dict[str, pa.Table], TrainState]": ...


OPEN = weakref.WeakValueDictionary[bytes, Backing]()


def of(ticket: jax.Array) -> Backing:
    if (found := OPEN.get(_arrays.on_host(ticket).tobytes())) is None:
        raise ValueError(
            "state must be the latest that an open RowStore goes with, got one whose"
            " store is closed or has moved on. Go on with the state that fetch, evict,"
            " shrink, grow or take_changes last returned, or call store.restore(state)."
        )
    return found
