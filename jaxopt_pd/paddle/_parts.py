"""The part files of a saved table, as blocks of numbers."""

import codecs
import gzip
import itertools
import os
import pathlib
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxopt_pd import _checks

_NAME = re.compile(r"part-\d+-(\d+)(\.gz)?")


class Line(NamedTuple):
    file: pathlib.Path
    number: int
    text: bytes

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.file}, line {self.number}: {problem}")


def find(folder: str | os.PathLike[str]) -> list[pathlib.Path]:
    """The parts of the one table under `folder`."""
    folder = pathlib.Path(folder)
    shards = {
        file: int(name[1])
        for file in sorted(folder.rglob("part-*"))
        if (name := _NAME.fullmatch(file.name))
    }
    if not shards:
        raise FileNotFoundError(
            f"folder must hold files named like part-000-00000, got {str(folder)!r},"
            " which has none. Pass the folder that Paddle saved to."
        )
    if len(tables := sorted({str(file.parent) for file in shards})) > 1:
        raise ValueError(
            f"folder must hold one save of one table, got parts in {tables}. Pass one"
            " of those."
        )
    numbers = sorted({-1, *shards.values()})
    if gaps := [a + 1 for a, b in itertools.pairwise(numbers) if b > a + 1]:
        _checks.warn(
            f"{tables[0]} has no part for shard {gaps[0]}, so its ids are not loaded."
            " Copy the parts of all servers into it."
        )
    return list(shards)


def lines(files: Sequence[pathlib.Path]) -> Iterator[Line]:
    """Those that are not blank."""
    for file in files:
        number = 0
        try:
            with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as stream:
                for number, text in enumerate(stream, 1):
                    text = text.removeprefix(codecs.BOM_UTF8) if number == 1 else text
                    if text.strip():
                        yield Line(file, number, text)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise Line(file, number + 1, b"").error(
                f"expected more gzip data ({error}). Copy the file again."
            ) from error


class Block(NamedTuple):
    """Short lines are padded with zeros."""

    keys: np.ndarray
    numbers: np.ndarray
    is_long: np.ndarray


def parse(block: Sequence[Line], short: int, long: int, expected: str) -> Block:
    """Each line is a key and `short` or `long` numbers. `expected` says why."""
    counts = np.array([_count(line) for line in block])
    if len(wrong := np.flatnonzero((counts != short) & (counts != long))):
        raise block[wrong[0]].error(
            f"expected a key and {short} numbers, or {long} with a vector, got"
            f" {counts[wrong[0]]}. {expected}"
        )
    keys = np.empty(len(block), np.uint64)
    numbers = np.zeros((len(block), long), np.float32)
    for length in (short, long):
        if len(chosen := np.flatnonzero(counts == length)):
            table = _read([block[i] for i in chosen.tolist()], length)
            keys[chosen], numbers[chosen, :length] = table["key"], table["numbers"]
    return Block(keys, numbers, counts == long)


def _count(line: Line) -> int:
    fields = line.text.split()
    if not fields[0].isdigit():  # Older NumPy would round a key such as 1.2e+19.
        raise line.error(
            f"expected a key in decimal digits, got {fields[0][:40]!r}. Load the files"
            " as Paddle wrote them."
        )
    if not line.text.endswith(b"\n"):
        raise line.error(
            "expected a line break at its end, so the file seems to be cut. Copy it"
            " again, or add the break if the line is whole."
        )
    return len(fields) - 1


def _read(block: Sequence[Line], length: int) -> np.ndarray:
    dtype = np.dtype([("key", np.uint64), ("numbers", np.float32, length)])
    try:
        return np.loadtxt([line.text for line in block], dtype, comments=None, ndmin=1)
    except ValueError as error:
        if len(block) == 1:
            cause = str(error).partition(" at row")[0]
            raise block[0].error(
                f"expected a key below 2**64 and {length} numbers ({cause})."
            ) from None
    half = len(block) // 2  # to find the line
    return np.concatenate([_read(block[:half], length), _read(block[half:], length)])
