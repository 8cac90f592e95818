"""One `TrainState` and the store that has the rest of its rows."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxopt_pd import _arrays
from jaxopt_pd._ctr import lifecycle
from jaxopt_pd._ids import packing
from jaxopt_pd._store import processes, snapshot, sweeps
from jaxopt_pd._store import records as recs
from jaxopt_pd._store.database import Database, View
from jaxopt_pd._store.records import EXPORTED, HELD, NO_ID
from jaxopt_pd._store.snapshot import Caches
from jaxopt_pd._store.writer import Writer
from jaxopt_pd._training import backing, changes, shrinking
from jaxopt_pd._training.eviction import Backlog
from jaxopt_pd._training.state import TrainState

if TYPE_CHECKING:
    import pyarrow as pa

_forget = jax.jit(Backlog.forget)


class Traffic(NamedTuple):
    """What one `fetch` did in this process, in distinct ids of all vocabularies.

    Attributes:
        resident: Those that were on the devices already.
        read: Those that came from the store.
        new: Those that it did not know.
        written: Those that left the devices to make room.
    """

    resident: int = 0
    read: int = 0
    new: int = 0
    written: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of the known ids that were resident, or 1 if none was known."""
        return 1 - self.read / max(self.resident + self.read, 1)


class Run:
    """Each call that moves rows issues a new ticket, which outdates earlier states.

    Attributes:
        ticket: None while the state has all its rows, as before the first `fetch`.
    """

    def __init__(self, database: Database, caches: Caches, commits: int) -> None:
        database.discard_pending()
        self.database, self.caches, self.commits = database, caches, commits
        self.writer = Writer(database)
        self.ticket: bytes | None = None
        self.others_may_be_ahead = False

    def close(self) -> None:
        backing.OPEN.pop(self.ticket or b"", None)
        self.writer.close()

    def start_from(self, state: TrainState) -> None:
        """The state has all its rows, so they replace any that were committed."""
        for name, cache in self.caches.items():
            listed = packing.unpack_ids(_arrays.on_host(state._changes[name].exported))
            listed = recs.distinct(listed)
            listed = listed[cache.share.place_of_owner(listed) >= 0]
            with processes.together(), self.writer.transaction(write=True) as view:
                for records in view.scan(cache.layout):
                    view.put(cache.layout.blank(records["id"]))
                view.put(cache.layout.forgotten(listed, EXPORTED))

    def restore(self, view: View, given: TrainState) -> TrainState:
        state, header = snapshot.restored(view, given, self.caches), view.header()
        for name, cache in self.caches.items():
            cache.start(state)
            if header and snapshot.is_like_the_cache(header, cache):
                ids = np.frombuffer(view.array(f"ids.{name}"), "<u8")
                state = cache.load(state, ids, view)
            cache.expect(state, cache.ids[:0])
        return self._stamped(state, self._renew())

    def fetch(
        self, state: TrainState, wanted: Mapping[str, np.ndarray]
    ) -> tuple[TrainState, Traffic]:
        self._look(state)
        plans, counts = {}, np.zeros(4, int)
        for name, ids in wanted.items():
            cache = self.caches[name]
            rows, absent = cache.find(state, ids)
            with processes.together():
                records = self.writer.get(cache.layout, absent)
                plans[name] = plan = cache.plan(state, rows, records)
            read = np.count_nonzero(recs.has(records, HELD))
            counts += len(rows), read, len(absent) - read, len(plan.leaving)
        ticket = self._renew()
        for name, cache in self.caches.items():
            if plan := plans.get(name):
                self.writer.drop_read_ahead(cache.layout)
                self.writer.put_later(*cache.read(state, plan.leaving))
                state = cache.write(state, plan.rows, plan.records_at)
                cache.expect(state, wanted[name])
        return self._stamped(state, ticket), Traffic(*counts.tolist())

    def prefetch(self, state: TrainState, wanted: Mapping[str, np.ndarray]) -> None:
        for name, ids in wanted.items():
            cache = self.caches[name]
            self.writer.get_later(cache.layout, cache.find(state, ids)[1])

    def commit(self, state: TrainState) -> None:
        """All processes have their part on disk before any makes it the last commit."""
        self._look(state)
        for cache in self.caches.values():
            for records in cache.read(state, cache.take_unsaved(state)):
                self.writer.put_later(records)
        rest = snapshot.take(state, self.caches, self.commits + 1)
        with processes.together():
            with self.writer.transaction(write=True) as view:
                view.put_rest(*rest)
            if jax.process_count() > 1:
                self.database.sync_pending()
        self.others_may_be_ahead = jax.process_count() > 1
        with processes.together():
            self._finish_commit()

    def _finish_commit(self) -> None:
        self.database.commit_pending()
        self.commits, self.others_may_be_ahead = self.commits + 1, False

    def evict(
        self, state: TrainState, limits: Mapping[str, backing.Limits]
    ) -> TrainState:
        self._look(state)
        verdicts = {}
        with self._sweep() as view:
            for name, own in limits.items():
                verdicts[name] = sweeps.eviction(view, self.caches[name], state, *own)
            for name, goes in verdicts.items():
                for records in sweeps.evicted(view, self.caches[name], goes):
                    self.writer.put(view, records)
        ticket = self._renew()
        for name, goes in verdicts.items():
            cache = self.caches[name]
            is_gone = cache.share.spread(goes(cache.ids, cache.last_seen(state)))
            vocab = _forget(state._backlogs[name], state.vocabularies[name], is_gone)
            state = state._with(name, vocab)
            cache.forget_departed(state, self.writer)
        return self._stamped(state, ticket)

    def shrink(self, state: TrainState, settings: lifecycle.Settings) -> TrainState:
        self._look(state)
        others = sweeps.without_rows(state, self.caches)
        with self._sweep() as view:
            for cache in self.caches.values():
                for records in sweeps.shrunk(view, cache, state, others, settings):
                    self.writer.put(view, records)
        ticket = self._renew()
        state = shrinking.shrink(state, settings)
        for cache in self.caches.values():
            cache.forget_departed(state, self.writer)
        return self._stamped(state, ticket)

    def grow(self, state: TrainState, name: str, num_rows: int) -> TrainState:
        self._look(state)
        state = state._without_store().grow(name, num_rows)
        self.caches[name].follow_growth(state)
        return self._stamped(state, self._renew())

    def take_changes(
        self, state: TrainState, is_full: bool
    ) -> "tuple[dict[str, pa.Table], TrainState]":
        import pyarrow  # noqa: F401  Without it, nothing may count as exported.

        self._look(state)
        listed, rows = {}, {}
        for name, cache in self.caches.items():
            is_written = cache.share.local(state._changes[name].is_written)
            rows[name] = np.flatnonzero((cache.ids != NO_ID) & (is_written | is_full))
            listed[name] = list(cache.read(state, rows[name]))
        with self._sweep() as view:
            for name, cache in self.caches.items():
                for records in sweeps.changed(view, cache, is_full):
                    listed[name].append(records)
                    self.writer.put(view, sweeps.as_exported(records))
        deltas, ticket = {}, self._renew()
        for name, cache in self.caches.items():
            cache.is_exported[rows[name]], cache.checksums[rows[name]] = True, 0
            own = np.concatenate(listed.pop(name), dtype=cache.layout.dtype)
            records = processes.gathered(own if cache.share.is_first else own[:0])
            records = records[recs.ids_of(records).argsort()]
            weights = cache.layout.weights(records)
            deltas[name] = changes.as_table(
                recs.ids_of(records),
                ~recs.has(records, HELD),
                {x.column: weights[x.column] for x in dict(state._keyed)[name]},
            )
            vocab = state.vocabularies[name]
            state = state._with(name, vocab, changes.after_export(vocab))
        return deltas, self._stamped(state, ticket)

    def _look(self, state: TrainState) -> None:
        with processes.together():
            if self.others_may_be_ahead:
                self._finish_commit()
        for cache in self.caches.values():
            with processes.together():
                cache.look(state, self.writer)

    @contextlib.contextmanager
    def _sweep(self) -> Iterator[View]:
        """If one of several processes fails, the others cannot take theirs back."""
        try:
            with processes.together(), self.writer.transaction(write=True) as view:
                yield view
        except Exception:
            if jax.process_count() > 1:
                self._renew()
            raise

    def _renew(self) -> bytes:
        """It comes before the rows move, so that an interrupted call is noticed."""
        backing.OPEN.pop(self.ticket or b"", None)
        own = np.frombuffer(secrets.token_bytes(8), np.uint64)
        self.ticket = ticket = processes.gathered(own)[0].tobytes()
        backing.OPEN[ticket] = self
        return ticket

    def _stamped(self, state: TrainState, ticket: bytes) -> TrainState:
        words = snapshot.placed_like(state.step, np.frombuffer(ticket, np.uint32))
        return dataclasses.replace(state, _ticket=words)
