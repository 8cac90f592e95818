"""The embedded databases that `RowStore` could use, on the traffic of its benchmark.

    python -m benchmarks.databases FOLDER

Each holds 20 million rows. In turns, each reads the rows that a pass misses and takes
as many back, which no reader may see before the commit at the end.
"""

import collections
import json
import pathlib
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import lmdb
import numpy as np
import rocksdict

IDS, MOVED, PASSES, RECORD = 20_000_000, 170_000, 10, bytes(73)


def _keys(ids: np.ndarray) -> list[bytes]:
    return ids.astype(">u8").view("V8").tolist()


class Lmdb:
    """Rows wait for the commit in a second file."""

    def __init__(self, folder: pathlib.Path) -> None:
        options = {"subdir": False, "map_size": 2**38, "meminit": False}
        self.rows = lmdb.open(str(folder / "rows"), **options)
        self.pending = lmdb.open(str(folder / "pending"), sync=False, **options)

    def read(self, ids: np.ndarray) -> list[bytes]:
        keys = _keys(ids)
        with self.rows.begin() as rows, self.pending.begin() as pending:
            return list(map(pending.get, keys, map(rows.get, keys)))

    def write(self, ids: np.ndarray) -> None:
        with self.pending.begin(write=True) as pending:
            pending.cursor().putmulti((key, RECORD) for key in _keys(ids))

    def commit(self) -> None:
        with self.pending.begin(write=True) as pending:
            with self.rows.begin(write=True) as rows:
                rows.cursor().putmulti(pending.cursor())
            pending.drop(self.pending.open_db(txn=pending), delete=False)


class RocksDb:
    """Rows wait in a second column family, without a log, and commit as one batch."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.options, blocks = rocksdict.Options(True), rocksdict.BlockBasedOptions()
        blocks.set_bloom_filter(10, False)
        self.options.set_block_based_table_factory(blocks)
        self.options.set_compression_type(rocksdict.DBCompressionType.none())
        self.options.set_allow_mmap_reads(True)
        self.rows = rocksdict.Rdict(str(folder / "rocksdb"), self.options)
        self.pending = self.rows.create_column_family("pending", self.options)

    def read(self, ids: np.ndarray) -> list[bytes]:
        keys = _keys(ids)
        found = self.pending.get(keys)
        older = [key for key, x in zip(keys, found, strict=True) if x is None]
        return [*filter(None, found), *self.rows.get(older)]

    def write(self, ids: np.ndarray) -> None:
        batch, options = rocksdict.WriteBatch(True), rocksdict.WriteOptions()
        options.disable_wal = True
        batch.set_default_column_family(self.rows.get_column_family_handle("pending"))
        for key in _keys(ids):
            batch.put(key, RECORD)
        self.rows.write(batch, options)

    def commit(self) -> None:
        batch, options = rocksdict.WriteBatch(True), rocksdict.WriteOptions()
        options.sync = True
        for key, record in self.pending.items():
            batch.put(key, record)
        self.rows.write(batch, options)
        self.rows.drop_column_family("pending")
        self.pending = self.rows.create_column_family("pending", self.options)


class Sqlite:
    """Rows wait in an open transaction."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.rows = sqlite3.connect(folder / "sqlite")
        self.rows.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA cache_size = -500000;"
            " PRAGMA mmap_size = 274877906944;"
            " CREATE TABLE rows (id INTEGER PRIMARY KEY, record BLOB)"
        )

    def read(self, ids: np.ndarray) -> list[bytes]:
        query = "SELECT record FROM json_each(?) JOIN rows ON rows.id = value"
        return [x for (x,) in self.rows.execute(query, [json.dumps(ids.tolist())])]

    def write(self, ids: np.ndarray) -> None:
        rows = ((key, RECORD) for key in ids.tolist())
        self.rows.executemany("REPLACE INTO rows VALUES (?, ?)", rows)

    def commit(self) -> None:
        self.rows.commit()


def _timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    ids = np.sort(rng.integers(0, 2**63, IDS))
    databases = [kind(folder) for kind in (Lmdb, RocksDb, Sqlite)]
    for database in databases:
        for piece in np.split(ids, 20):
            database.write(piece)
            database.commit()
        assert database.read(ids[::20]) == [RECORD] * (IDS // 20)
    times = collections.defaultdict(list)
    for _ in range(PASSES):
        incoming, outgoing = (np.sort(rng.choice(ids, MOVED)) for _ in range(2))
        for database in databases:
            times[database, "read"].append(_timed(database.read, incoming))
            times[database, "write"].append(_timed(database.write, outgoing))
    print("| Rows a second | Read | Written | Committed |\n| --- | --: | --: | --: |")
    for database in databases:
        seconds = [statistics.median(times[database, x]) for x in ("read", "write")]
        seconds.append(_timed(database.commit) / PASSES)
        rates = " | ".join(f"{round(MOVED / x, -3):,.0f}" for x in seconds)
        print(f"| {type(database).__name__} | {rates} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as place:
        main(pathlib.Path(place))
