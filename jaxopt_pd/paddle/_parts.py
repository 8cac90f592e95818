"""The part files of a saved table, as blocks of numbers."""

import codecs
import gzip
import io
import itertools
import pathlib
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

# Older NumPy would round a key such as 1.2e+19.
_ODD_KEY = re.compile(rb"\n\s*+[0-9]*+\S")


def _error(file: pathlib.Path, number: int, problem: str) -> ValueError:
    return ValueError(f"{file}, line {number}: {problem}")


class Lines(NamedTuple):
    """Some of the lines of `files` that are not blank, from the one at `start`."""

    files: Iterable[pathlib.Path]
    start: int
    texts: list[bytes]
    shards: np.ndarray  # of each line's file

    def error(self, index: int | np.integer, problem: str) -> ValueError:
        """It reads the files again, so that loading need not number their lines."""
        places = (
            (file, number)
            for file in self.files
            for number, text in enumerate(itertools.chain.from_iterable(_runs(file)), 1)
            if text.strip()
        )
        return _error(
            *next(itertools.islice(places, self.start + index, None)), problem
        )


def _runs(file: pathlib.Path) -> Iterator[list[bytes]]:
    """The lines of a file, many at a time."""
    count = 0
    try:
        if file.suffix == ".gz" and not file.stat().st_size:
            raise EOFError("the file has no bytes")
        with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as opened:
            stream = io.BufferedReader(opened, 2**15)  # gzip gives lines slowly.
            while run := stream.readlines(2**15):
                run[0] = run[0] if count else run[0].removeprefix(codecs.BOM_UTF8)
                count += len(run)
                if run[-1].strip() and not run[-1].endswith(b"\n"):
                    raise _error(
                        file,
                        count,
                        "expected a line break at its end, so the file seems to be cut."
                        " Copy it again, or add the break if the line is whole.",
                    )
                yield run
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        problem = f"expected more gzip data ({error}). Copy the file again."
        raise _error(file, count + 1, problem) from error


def texts(files: Iterable[pathlib.Path]) -> Iterator[bytes]:
    """The lines that are not blank."""
    runs = itertools.chain.from_iterable(map(_runs, files))
    return filter(bytes.strip, itertools.chain.from_iterable(runs))


def blocks(files: Mapping[pathlib.Path, int], length: int) -> Iterator[Lines]:
    """The lines of some files, given with their shards, `length` at a time."""
    start, block, shards = 0, [], np.empty(length, np.uint64)
    for file, shard in files.items():
        rest = texts([file])
        while more := list(itertools.islice(rest, length - len(block))):
            shards[len(block) : len(block) + len(more)] = shard
            block += more
            if len(block) == length:
                yield Lines(files, start, block, shards.copy())
                start, block = start + length, []
    if block:
        yield Lines(files, start, block, shards[: len(block)])


class Block(NamedTuple):
    """Short lines are padded with zeros."""

    keys: np.ndarray
    numbers: np.ndarray
    is_long: np.ndarray


def parse(lines: Lines, short: int, long: int, expected: str) -> Block:
    """Each line is a key and `short` or `long` numbers. `expected` says why."""
    counts = _count_numbers(lines.texts)
    if len(wrong := np.flatnonzero((counts != short) & (counts != long))):
        count, key = counts[wrong[0]], lines.texts[wrong[0]].split()[0]
        raise lines.error(
            wrong[0],
            f"expected a key in decimal digits, got {key[:40]!r}. Load the files as"
            " Paddle wrote them."
            if count < 0
            else f"expected a key and {short} numbers, or {long} with a vector, got"
            f" {count}. {expected}",
        )
    keys = np.empty(len(counts), np.uint64)
    numbers = np.zeros((len(counts), long), np.float32)
    for length in (short, long):
        if len(chosen := np.flatnonzero(counts == length)):
            table = _read(lines, chosen.tolist(), length)
            keys[chosen], numbers[chosen, :length] = table["key"], table["numbers"]
    return Block(keys, numbers, counts == long)


def _count_numbers(texts: list[bytes]) -> np.ndarray:
    """Those after each key, or -1 for the first key that is not in decimal digits."""
    joined = b"".join([b"\n", *texts])
    is_space = np.frombuffer(joined, np.uint8) <= ord(" ")
    words = np.flatnonzero(is_space[:-1] > is_space[1:])
    ends = np.fromiter(map(len, texts), int, len(texts)).cumsum()
    counts = np.diff(words.searchsorted(ends), prepend=0) - 1
    if odd := _ODD_KEY.search(joined):
        counts[ends.searchsorted(odd.start(), "right")] = -1
    return counts


def _read(lines: Lines, chosen: list[int], length: int) -> np.ndarray:
    dtype = np.dtype([("key", np.uint64), ("numbers", np.float32, length)])
    try:
        given = [lines.texts[i] for i in chosen]
        return np.loadtxt(given, dtype, comments=None, ndmin=1)
    except ValueError as error:
        if len(chosen) == 1:
            cause = str(error).partition(" at row")[0]
            problem = f"expected a key below 2**64 and {length} numbers ({cause})."
            raise lines.error(chosen[0], problem) from None
    halves = chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]  # to find the line
    return np.concatenate([_read(lines, half, length) for half in halves])
