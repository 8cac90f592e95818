"""A store's folder: the last commit in one LMDB file, and later writes in another.

Only a commit writes the first file, in one transaction, so readers and a restore see
nothing else. The second is not flushed to disk, and a new writer discards it.
"""

import contextlib
import errno
import fcntl
import itertools
import json
import mmap
import os
import pathlib
import shutil
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxopt_pd._store import records as recs
from jaxopt_pd._store.records import Layout

if TYPE_CHECKING:
    import lmdb

FORMAT = 1
Header = dict[str, Any]
_COMMITTED, _PENDING = "rows.lmdb", "pending.lmdb"
_HEADER, _ARRAY = b"\0\0header", b"\0\0array/"
_MOST_BYTES = 2**41  # of a file. It reserves so many addresses, and no memory.
_PIECE_BYTES, _HASH_BITS = 2**23, 25
# LMDB lets a process open a file only once, so its readers and its writer share it.
_OPEN = weakref.WeakValueDictionary[tuple[int, int], "lmdb.Environment"]()


class View:
    """The records in some transactions, of which the last hides the first.

    `is_written` has a flag for each hash of an id, which spares most reads of the last.
    """

    def __init__(
        self, *layers: "lmdb.Transaction", is_written: np.ndarray | None = None
    ) -> None:
        self.layers, self.is_written = layers, is_written

    def header(self) -> Header | None:
        text = self.layers[-1].get(_HEADER)
        return json.loads(bytes(text)) if text else None

    def array(self, name: str) -> bytes:
        keys = (_array_key(name, i) for i in itertools.count())
        return b"".join(itertools.takewhile(bool, map(self.layers[0].get, keys)))  # pyright: ignore[reportArgumentType]

    def get(self, layout: Layout, ids: np.ndarray) -> np.ndarray:
        """Rising ids are read fastest. An unknown one has a blank record."""
        records = layout.blank(ids)
        pairs = recs.as_pairs(records)
        _read_into(pairs, self.layers[0])
        if self.is_written is not None:
            newer = pairs.take(at := np.flatnonzero(self.is_written[_hashes(ids)]))
            _read_into(newer, self.layers[-1])
            pairs["value"][at] = newer["value"]
        return records

    def scan(self, layout: Layout) -> Iterator[np.ndarray]:
        """All records in rising order, in blocks. Each may be written meanwhile."""
        start, count = 0, block_length(layout)
        while start < recs.NO_ID:
            blocks = [_from(x, layout, start, count) for x in self.layers[::-1]]
            ends = (int(x["id"][-1]) for x in blocks if len(x) == count)
            start = min(ends, default=int(recs.NO_ID) - 1) + 1
            records = np.concatenate(
                [x[recs.ids_of(x) < start] for x in blocks], dtype=layout.dtype
            )
            records = records[np.unique(recs.ids_of(records), return_index=True)[1]]
            yield records[records["flags"] != 0]

    def put(self, records: np.ndarray) -> None:
        assert self.is_written is not None
        self.is_written[_hashes(ids := recs.ids_of(records))] = True
        pairs = recs.as_pairs(records.take(ids.argsort()))
        keys, values = pairs["key"].tolist(), pairs["value"].tolist()
        self.layers[-1].cursor().putmulti(zip(keys, values, strict=True))

    def put_rest(self, header: Header, arrays: Mapping[str, np.ndarray]) -> None:
        """An empty piece ends an array."""
        self.layers[-1].put(_HEADER, json.dumps(header).encode())
        for name, array in arrays.items():
            data = array.tobytes()
            for i in range(len(data) // _PIECE_BYTES + 2):
                piece = data[i * _PIECE_BYTES : (i + 1) * _PIECE_BYTES]
                self.layers[-1].put(_array_key(name, i), piece)


def block_length(layout: Layout) -> int:
    return min(_PIECE_BYTES // layout.dtype.itemsize + 1, 2**16)


def _hashes(ids: np.ndarray) -> np.ndarray:
    return ids * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _HASH_BITS)


def _read_into(pairs: np.ndarray, layer: "lmdb.Transaction") -> None:
    """A key that the layer lacks keeps its value."""
    for piece in np.array_split(pairs, pairs.nbytes // _PIECE_BYTES + 1):
        values: Any = map(layer.get, piece["key"].tolist(), piece["value"].tolist())
        piece["value"] = np.frombuffer(b"".join(values), piece["value"].dtype)


def _array_key(name: str, piece: int) -> bytes:
    return _ARRAY + f"{name}/{piece}".encode()


def _from(
    layer: "lmdb.Transaction", layout: Layout, start: int, count: int
) -> np.ndarray:
    """At most so many records, from an id on."""
    cursor, prefix = layer.cursor(), layout.number.to_bytes(2)
    if not cursor.set_range(prefix + start.to_bytes(8)):
        return np.zeros(0, layout.dtype)
    parts: list[Any] = [*itertools.chain.from_iterable(itertools.islice(cursor, count))]
    while parts and parts[-2][:2] != prefix:
        del parts[-2:]
    return np.frombuffer(b"".join(parts), layout.dtype)


class Database:
    """Any number may read a folder. One that has called `lock` may write it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = pathlib.Path(folder).absolute()
        self._committed: lmdb.Environment | None = None
        self._pending: lmdb.Environment | None = None
        self._is_written = np.zeros(2**_HASH_BITS, bool)
        self._lock: weakref.finalize | None = None
        if self.folder.is_file() or "://" in str(folder):
            raise NotADirectoryError(
                f"folder must be a folder on a local disk, got {str(folder)!r}."
            )
        names = {x.name for x in self.folder.glob("[!.]*")} - {"lost+found"}
        if names and not any(x.startswith(_COMMITTED) for x in names):
            raise ValueError(
                f"folder must be a store, or be empty or new, got {str(folder)!r},"
                f" which is not a store and holds {min(names)!r}. Give the store a"
                " folder of its own."
            )

    def lock(self) -> None:
        if self._lock:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            raise BlockingIOError(
                errno.EWOULDBLOCK,
                f"The store in {str(self.folder)!r} has another writer. Close that"
                " RowStore, or give each writer a folder of its own. Only read works"
                " beside a writer.",
            ) from None
        self._lock = weakref.finalize(self, _unlock, handle, os.getpid())

    def close(self) -> None:
        if self._pending:
            self._pending.close()
        if self._lock:
            self._lock()
        self._committed = self._pending = self._lock = None

    @contextlib.contextmanager
    def committed(self) -> Iterator[View | None]:
        """None before the first commit."""
        if not (self.folder / _COMMITTED).exists():
            yield None
            return
        with self._errors(), self._committed_file().begin() as layer:
            view = View(layer)
            header = view.header()
            if header is None and layer.cursor().first():
                raise self._not_a_store("it is another program's database")
            if header and header["format"] != FORMAT:
                raise ValueError(
                    f"The store in {str(self.folder)!r} has format {header['format']},"
                    f" and this release reads {FORMAT}. Upgrade jaxopt-pd."
                )
            yield view if header else None

    @contextlib.contextmanager
    def pending(self, write: bool = False) -> Iterator[View]:
        """With all writes since the last commit. An error undoes those made in it."""
        with self._errors(), self._committed_file().begin() as committed:
            self._pending = self._pending or self._open(
                _PENDING, sync=False, lock=False
            )
            with self._pending.begin(write=write) as pending:
                yield View(committed, pending, is_written=self._is_written)

    def sync_pending(self) -> None:
        with self._errors():
            assert self._pending
            self._pending.sync(True)

    def discard_pending(self) -> None:
        if self._pending:
            self._pending.close()
        self._pending, self._is_written = None, np.zeros(2**_HASH_BITS, bool)
        (self.folder / _PENDING).unlink(missing_ok=True)

    def commit_pending(self) -> None:
        file = self._committed_file()
        file.reader_check()  # The pages that a killed reader saw are free again.
        with self._errors(), file.begin(write=True) as target:
            assert self._pending
            with self._pending.begin() as source:
                items = iter(source.cursor())
                while block := list(itertools.islice(items, 2**12)):
                    target.cursor().putmulti(block)
                    for key, value in block:
                        if not (key.startswith(b"\0\0") or value[0]):
                            target.delete(key)
        self.discard_pending()

    def _committed_file(self) -> "lmdb.Environment":
        if not self._committed:
            lock = self.folder / f"{_COMMITTED}-lock"
            if not (lock.exists() and lock.stat().st_size):
                # LMDB's own would have no blocks, and on a full disk it would crash.
                lock.write_bytes(bytes(2**13))
            status = lock.stat()
            key = status.st_dev, status.st_ino
            self._committed = _OPEN[key] = _OPEN.get(key) or self._open(_COMMITTED)
        return self._committed

    def _open(self, name: str, **options: Any) -> "lmdb.Environment":
        import lmdb.verify

        file = lmdb.open(
            str(self.folder / name),
            subdir=False,
            map_size=_MOST_BYTES,
            lib_version=0,
            **options,
        )
        # Reading past the end would crash. But a whole file may lack unused last pages.
        size = (file.info()["last_pgno"] + 1) * mmap.PAGESIZE
        if (self.folder / name).stat().st_size < size and lmdb.verify.verify(
            file.path()
        ):
            file.close()
            raise self._not_a_store("it is cut short")
        return file

    def _not_a_store(self, reason: object) -> ValueError:
        return ValueError(
            f"folder must be a store, got {str(self.folder)!r}, whose {_COMMITTED} is"
            f" not a store's: {reason}. Copy the store again, or give another folder."
        )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        import lmdb

        try:
            yield
        except (lmdb.InvalidError, lmdb.CorruptedError) as error:
            raise self._not_a_store(error) from error
        except (lmdb.Error, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENOSPC:
                raise
            raise OSError(
                f"The store in {str(self.folder)!r} could not be written: {error}. Its"
                f" disk has {shutil.disk_usage(self.folder).free:,} bytes free, and a"
                " store holds at most 2 TiB. If the disk is full, make room and repeat"
                " the call. Nothing is lost."
            ) from error


def _unlock(handle: int, process: int) -> None:
    """Forked children share the lock, so closing alone might not end it."""
    if os.getpid() == process:
        fcntl.flock(handle, fcntl.LOCK_UN)
    os.close(handle)
