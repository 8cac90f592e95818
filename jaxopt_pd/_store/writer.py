"""A writer's traffic with its database, which a thread carries while steps run."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxopt_pd._store import records as recs
from jaxopt_pd._store.database import Database, View
from jaxopt_pd._store.records import Layout


class Writer:
    """Work that fails in the thread is done again, and raises, in the next call."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "RowStore")
        self._job: concurrent.futures.Future[None] | None = None
        self._unwritten: list[np.ndarray] = []
        self._read_ahead: dict[int, np.ndarray] = {}

    def close(self) -> None:
        self._thread.shutdown()

    def put_later(self, *blocks: np.ndarray) -> None:
        if any(map(len, blocks)):
            self._wait()
            self._unwritten += blocks
            self._start(self._write)

    def get_later(self, layout: Layout, ids: np.ndarray) -> None:
        def read() -> None:
            self._write()
            with self._database.pending() as view:
                self._read_ahead[layout.number] = view.get(layout, ids)

        self._start(read)

    def get(self, layout: Layout, ids: np.ndarray) -> np.ndarray:
        with self.transaction() as view:
            if (ahead := self._read_ahead.get(layout.number)) is None:
                return view.get(layout, ids)
            is_ahead, places = recs.search(recs.ids_of(ahead), ids)
            if is_ahead.all():
                return ahead.take(places)
            records = layout.blank(ids)
            records[is_ahead] = ahead[places]
            records[~is_ahead] = view.get(layout, ids[~is_ahead])
        return records

    def drop_read_ahead(self, layout: Layout) -> None:
        self._wait()
        self._read_ahead.pop(layout.number, None)

    @contextlib.contextmanager
    def transaction(self, write: bool = False) -> Iterator[View]:
        """It follows all earlier calls. Write in it by `put`."""
        self._wait()
        self._write()
        try:
            with self._database.pending(write) as view:
                yield view
        except BaseException:
            self._read_ahead.clear()
            raise

    def put(self, view: View, records: np.ndarray) -> None:
        view.put(records)
        if len(records) and (number := records["number"][0]) in self._read_ahead:
            ahead = self._read_ahead[number]
            is_ahead, places = recs.search(recs.ids_of(ahead), recs.ids_of(records))
            ahead[places] = records[is_ahead]

    def _write(self) -> None:
        if self._unwritten:
            with self._database.pending(write=True) as view:
                for records in self._unwritten:
                    self.put(view, records)
            self._unwritten.clear()

    def _start(self, work: Callable[[], None]) -> None:
        self._job = self._thread.submit(work)

    def _wait(self) -> None:
        if self._job:
            concurrent.futures.wait([self._job])
