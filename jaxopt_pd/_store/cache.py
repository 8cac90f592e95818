"""The rows of one vocabulary that are on the devices, as the store knows them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _arrays, _checks
from jaxopt_pd._ids import packing, sharded, vocabulary
from jaxopt_pd._store import processes, resident
from jaxopt_pd._store import records as recs
from jaxopt_pd._store.database import View
from jaxopt_pd._store.records import CHANGED, EXPORTED, HELD, NO_ID, Layout
from jaxopt_pd._store.resident import Resident
from jaxopt_pd._store.writer import Writer
from jaxopt_pd._training.state import TrainState

_UNFETCHED = (
    "Give fetch every id that the steps after it assign. The stored rows are as they"
    " were, and restore goes back to the last commit."
)


class Moves(NamedTuple):
    """The local rows whose ids leave, and the rows that change hands.

    Each of those gets one of `records`, by its position in `sources`, or -1 to be free.
    """

    leaving: np.ndarray
    rows: np.ndarray
    sources: np.ndarray
    records: np.ndarray

    def records_at(self, positions: np.ndarray) -> np.ndarray:
        if not len(self.rows):  # Only other processes have rows to change.
            return np.zeros(len(positions), self.records.dtype)
        records = self.records.take(self.sources[positions])
        records["id"][self.sources[positions] < 0] = NO_ID
        return records


class Cache:
    """For each local row, what the store has seen of it.

    Attributes:
        ids: The id, as of the last `look`.
        is_exported: Whether a delta has listed that id.
        checksums: Of what the store has for that id, or 0 if it has something older.
    """

    def __init__(
        self, name: str, layout: Layout, positions: list[int], state: TrainState
    ) -> None:
        """`positions` are those of the layout's leaves in `(params, opt_state)`."""
        self.name, self.layout, self.positions = name, layout, positions
        self.start(state)

    def start(self, state: TrainState) -> None:
        self.share = processes.Share(state.vocabularies[self.name])
        length = len(self.share.owners) * self.share.span
        self.ids = np.full(length, NO_ID)
        self.is_exported = np.zeros(length, bool)
        self.checksums = np.zeros(length, np.uint64)
        self._refused = self._refused_in(state)
        self._ceiling: jax.Array | None = None

    def look(self, state: TrainState, writer: Writer) -> None:
        """Takes note of the ids that steps have admitted, which must all be new."""
        ids, got_no_row = self._ids_in(state), self._refused_in(state) > self._refused
        if self._ceiling is not None:
            counts = self._of(state).vocabulary.sketch
            flags = self.share.run(resident.exceeds, counts, self._ceiling)
            got_no_row |= self.share.local(flags).any()
        new = self._forget_others_than(ids, writer)
        new = new[ids[new].argsort()]
        records = writer.get(self.layout, ids[new])
        if len(stored := records["id"][recs.has(records, HELD)]):
            raise ValueError(
                f"The stored id {stored[0]} of {self.name!r}, and {len(stored) - 1}"
                f" more, were assigned without having been fetched. {_UNFETCHED}"
            )
        if got_no_row:
            raise ValueError(
                f"Ids of {self.name!r} were assigned without having been fetched, and"
                f" got no row. {_UNFETCHED}"
            )
        self.ids[new] = ids[new]
        self.is_exported[new] = recs.has(records, EXPORTED)

    def forget_departed(self, state: TrainState, writer: Writer) -> None:
        """After `evict` or `shrink` has freed rows."""
        self._forget_others_than(self._ids_in(state), writer)

    def _forget_others_than(self, ids: np.ndarray, writer: Writer) -> np.ndarray:
        """Gives the rows with new ids. Ids also leave if the user undoes a step."""
        rows = np.flatnonzero(ids != self.ids)
        gone = rows[self.ids[rows] != NO_ID]
        flags = self.is_exported[gone] * EXPORTED
        writer.put_later(self.layout.forgotten(self.ids[gone], flags))
        self.ids[rows], self.checksums[rows] = NO_ID, 0
        return rows[ids[rows] != NO_ID]

    def follow_growth(self, state: TrainState) -> None:
        exported = np.sort(self.ids[self.is_exported])
        self.start(state)
        self.ids = self._ids_in(state)
        self.is_exported = recs.search(exported, self.ids)[0]

    def idle(self, state: TrainState, last_seen: np.ndarray) -> np.ndarray:
        calls = self.share.local(jnp.atleast_1d(self._of(state).vocabulary.calls))
        return calls[0] - last_seen

    def last_seen(self, state: TrainState) -> np.ndarray:
        return self.share.local(self._of(state).vocabulary.last_seen)

    def find(self, state: TrainState, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of this process's ids, the local rows of the resident, and the others."""
        rows = np.asarray(state.vocabularies[self.name].find(packing.as_pairs(ids)))
        places, span = self.share.place_of_owner(ids), self.share.span
        is_own = places >= 0
        return (places * span + rows % span)[is_own & (rows >= 0)], ids[
            is_own & (rows < 0)
        ]

    def plan(self, state: TrainState, needed: np.ndarray, absent: np.ndarray) -> Moves:
        """Keeps the `needed` rows, and finds one for each of the `absent` records."""
        span, backlog = self.share.span, state._backlogs[self.name]
        idle = self.idle(state, self.last_seen(state))
        is_held = self.ids != NO_ID
        is_free = ~is_held & (idle < 2**32 - vocabulary.PREFETCHED)  # Others wait.
        is_free[span - 1 :: span] = False
        # Of the rows that may leave, those of the highest rank do.
        ranks = (idle + np.uint32(1)) * is_held
        if backlog.batches:
            ranks[idle <= int(backlog.steps)] = 0
        ranks[needed] = 0
        places = self.share.place_of_owner(recs.ids_of(absent))
        leaving, rows, sources = [], [], []
        for place in range(len(self.share.owners)):
            start, own = place * span, np.flatnonzero(places == place)
            free = start + np.flatnonzero(is_free[start : start + span])
            own_ranks, count = ranks[start : start + span], max(len(own) - len(free), 0)
            if (lacking := count - np.count_nonzero(own_ranks)) > 0:
                wanted = len(own) + int(np.count_nonzero(needed // span == place))
                raise self._too_many(wanted, wanted - int(lacking))
            gone = start + _highest(own_ranks, count)
            stored = own[recs.has(absent, HELD)[own]]
            leaving.append(gone)
            rows.append(np.append(gone, free[: max(len(stored) - count, 0)]))
            sources.append(_checks.padded(stored, len(rows[-1]), -1))
        leaving, rows, sources = map(np.concatenate, (leaving, rows, sources))
        return Moves(leaving, rows, sources, absent)

    def _too_many(self, wanted: int, room: int) -> ValueError:
        where = " on one of its devices" if self.share.route else ""
        awaited = self.share.span - 1 - room
        beside = (
            f" beside {awaited} rows of batches that await a step" if awaited else ""
        )
        return ValueError(
            f"packed[{self.name!r}] has {wanted} distinct ids{where}, and the state has"
            f" room for {room}{beside}. Fetch fewer batches at a time, or call"
            " state.grow."
        )

    def read(self, state: TrainState, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The records of some local rows, in pieces of rising ids."""
        rows = rows[self.ids[rows].argsort()]
        for chosen, within in self._pieces(rows):
            blocks = self.share.run(resident.read, self._of(state), within)
            given = np.flatnonzero(chosen >= 0)
            own = rows[chosen[given]]
            _, last_seen, is_written, *arrays = (
                self.share.local(x).take(given, 0) for x in blocks
            )
            records = self.layout.blank(self.ids[own])
            records["flags"] = (
                HELD | is_written * CHANGED | self.is_exported[own] * EXPORTED
            )
            records["last_seen"] = last_seen
            for leaf, array in zip(self.layout.leaves, arrays, strict=True):
                records[leaf.name] = array
            yield records

    def write(
        self,
        state: TrainState,
        rows: np.ndarray,
        records_at: Callable[[np.ndarray], np.ndarray],
    ) -> TrainState:
        """Gives local rows to other ids, in place. The id `NO_ID` frees its row."""
        own, must_recount = self._of(state), False
        for chosen, within in self._pieces(rows):
            records, is_given = records_at(chosen), chosen >= 0
            ids, given = recs.ids_of(records), rows[chosen[is_given]]
            columns = [
                packing.as_pairs(ids),
                records["last_seen"],
                recs.has(records, CHANGED) & (ids != NO_ID),
                *(records[leaf.name] for leaf in self.layout.leaves),
            ]
            blocks = [self.share.spread(x) for x in columns]
            own = self.share.change(resident.write, own, within, blocks)
            must_recount |= NO_ID in ids[is_given] or NO_ID in self.ids[given]
            self.ids[given], self.checksums[given] = ids[is_given], 0
            self.is_exported[given] = recs.has(records, EXPORTED)[is_given]
        if processes.largest(must_recount):
            vocab = self.share.change(resident.recount, own.vocabulary)
            own = own._replace(vocabulary=vocab)
        return self._with(state, own)

    def load(self, state: TrainState, ids: np.ndarray, view: View) -> TrainState:
        """Gives the local rows of an empty vocabulary these stored ids."""
        rows = ids.argsort()[: np.count_nonzero(ids != NO_ID)]
        rising = np.append(ids[rows], NO_ID)
        state = self.write(state, rows, lambda at: view.get(self.layout, rising[at]))
        self.take_unsaved(state)
        return state

    def expect(self, state: TrainState, ids: np.ndarray) -> None:
        """From now on, only these ids may be counted toward `min_count`."""
        counts = self._of(state).vocabulary.sketch
        if len(counts) == self.share.all_owners:  # With a min_count of 1.
            return
        self._ceiling = jnp.copy(counts)
        for chosen in self.share.pieces(self.share.place_of_owner(ids)):
            packed = packing.as_pairs(np.append(ids, NO_ID)[chosen])
            self._ceiling = self.share.change(
                resident.allow, self._ceiling, self.share.spread(packed)
            )

    def take_unsaved(self, state: TrainState) -> np.ndarray:
        """The local rows that differ from the store's, which the caller then saves."""
        sums = self.share.local(self.share.run(resident.checksums, self._of(state)))
        before, self.checksums = self.checksums, packing.unpack_ids(sums)
        return np.flatnonzero((self.checksums != before) & (self.ids != NO_ID))

    def _pieces(
        self, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, jax.Array | np.ndarray]]:
        """Positions in `rows`, and those rows within their owners' own."""
        places, within = np.divmod(rows.astype(np.int32), self.share.span)
        within = np.append(within, np.int32(-1))
        for chosen in self.share.pieces(places):
            yield chosen, self.share.spread(within[chosen])

    def _ids_in(self, state: TrainState) -> np.ndarray:
        ids = self.share.local(state.vocabularies[self.name].ids)
        return ids.view("<u8").ravel()

    def _refused_in(self, state: TrainState) -> int:
        return int(_arrays.on_host(self._of(state).vocabulary.refused).sum(dtype=int))

    def _of(self, state: TrainState) -> Resident:
        leaves = jax.tree.leaves((state.params, state.opt_state))
        return Resident(
            sharded.parts_of(state.vocabularies[self.name]),
            state._changes[self.name].is_written,
            [leaves[i] for i in self.positions],
        )

    def _with(self, state: TrainState, own: Resident) -> TrainState:
        leaves, tree = jax.tree.flatten((state.params, state.opt_state))
        for position, array in zip(self.positions, own.arrays, strict=True):
            leaves[position] = array
        params, opt_state = tree.unflatten(leaves)
        return dataclasses.replace(state, params=params, opt_state=opt_state)._with(
            self.name,
            sharded.replace(state.vocabularies[self.name], **own.vocabulary._asdict()),
            state._changes[self.name]._replace(is_written=own.is_written),
        )


def _highest(ranks: np.ndarray, count: int) -> np.ndarray:
    """So many positions. Ties go to the first, so that all processes choose alike."""
    if not count:
        return np.zeros(0, int)
    least = np.partition(ranks, -count)[-count]
    above = np.flatnonzero(ranks > least)
    return np.append(above, np.flatnonzero(ranks == least)[: count - len(above)])
