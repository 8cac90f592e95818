"""Which part files make up a table, and whether they are all of it.

Paddle stores no number of shards, but it puts each key in the part `key % shard_num`.
"""

import collections
import dataclasses
import os
import pathlib
import re
from collections.abc import Iterable

import numpy as np

from jaxopt_pd import _checks
from jaxopt_pd.paddle import _parts

_NAME = re.compile(r"part-\d+-(\d+)(\.gz)?")
_ADVICE = (
    "Copy the parts of all servers into it. To load only some, list them in shards."
)
# By chance, a part is empty once in e**100 times if the others have so many ids.
_MANY_IDS = 100


@dataclasses.dataclass
class Shards:
    """The parts to load, and what their keys have shown so far.

    Attributes:
        files: The shard of each.
        count: The table's number of shards, if it is given or the parts imply it.
        is_stated: Whether the user gave `count`.
    """

    files: dict[pathlib.Path, int]
    count: int | None
    is_stated: bool
    _sizes: collections.Counter[int] = dataclasses.field(
        default_factory=collections.Counter
    )
    # Of `key // count`: how many were not 0, and their greatest common divisor.
    _quotients: int = 0
    _divisor: int = 0

    @classmethod
    def find(
        cls,
        folder: str | os.PathLike[str],
        num_shards: int | None,
        shards: Iterable[int] | None,
    ) -> "Shards":
        if num_shards is not None:
            num_shards = _checks.integer("num_shards", num_shards, 1)
        parts, traces = _list(pathlib.Path(folder))
        if shards is None:
            count = num_shards or max(parts | traces) + 1
            wanted = range(count)
        else:
            count, wanted = num_shards, _listed(shards)
        if count and (last := max(parts if shards is None else wanted)) >= count:
            raise ValueError(
                f"num_shards must be above shard {last}, got {num_shards}. Give the"
                " table's shard_num."
            )
        if (absent := next((x for x in wanted if x not in parts), None)) is not None:
            trace = f", only {traces[absent].name}" if absent in traces else ""
            raise ValueError(
                f"{folder} has no part for shard {absent}{trace}. {_ADVICE}"
            )
        files = {file: shard for shard, file in parts.items() if shard in wanted}
        return cls(files, count, num_shards is not None)

    def check(self, lines: _parts.Lines, keys: np.ndarray) -> None:
        """Refuses a key that is not in its part, and notes the others."""
        if self.count is None:
            return
        quotients, homes = np.divmod(keys, np.uint64(self.count))
        if (is_stray := homes != lines.shards).any():
            at = is_stray.argmax()
            raise lines.error(
                at,
                f"expected a key of shard {lines.shards[at]} of {self.count}, got"
                f" {keys[at]}, which is of shard {homes[at]}. "
                + (
                    "Give the table's shard_num as num_shards."
                    if self.is_stated
                    else f"So the folder lacks the table's last parts. {_ADVICE}"
                ),
            )
        shards, sizes = np.unique(lines.shards, return_counts=True)
        self._sizes.update(dict(zip(shards.tolist(), sizes.tolist(), strict=True)))
        self._quotients += int(np.count_nonzero(quotients))
        self._divisor = int(np.gcd.reduce(quotients, initial=self._divisor))

    def check_whole(self) -> None:
        """Refuses keys that fit these parts, yet would hardly fall so by chance."""
        if self.count is None or self.is_stated:
            return
        advice = f"If the table is whole, pass num_shards={self.count}."
        # Keys in the first 2 of 4 shards are in their parts of 2 shards as well.
        if self._divisor > 1 and self._quotients > 1:
            folder, fitting = next(iter(self.files)).parent, self.count * self._divisor
            raise ValueError(
                f"{folder} ends at shard {self.count - 1}, and its keys fit a table of"
                f" {fitting} shards. {_ADVICE} {advice}"
            )
        empty = [file for file, shard in self.files.items() if not self._sizes[shard]]
        if empty and self._sizes.total() >= _MANY_IDS * max(len(self._sizes), 1):
            raise ValueError(
                f"{empty[0]} is empty, and the other parts have {self._sizes.total()}"
                f" ids. Copy it again. {advice}"
            )


def _listed(shards: Iterable[int]) -> list[int]:
    listed = list(shards) if isinstance(shards, Iterable) else []
    if not listed:
        raise ValueError(
            f"shards must list one shard or more, got {shards!r}. Leave it out to load"
            " all."
        )
    return [_checks.integer("shards", shard, 0) for shard in listed]


def _list(
    folder: pathlib.Path,
) -> tuple[dict[int, pathlib.Path], dict[int, pathlib.Path]]:
    """By shard, the parts, and files named after one, such as an unfinished copy."""
    walk = os.walk(folder, followlinks=True)
    files = (pathlib.Path(parent, name) for parent, _, names in walk for name in names)
    named = {x: int(name[1]) for x in sorted(files) if (name := _NAME.search(x.name))}
    found = [file for file in named if _NAME.fullmatch(file.name)]
    if not found:
        raise FileNotFoundError(
            f"folder must hold files named like part-000-00000, got {str(folder)!r},"
            " which has none. Pass the folder that Paddle saved to."
        )
    if len(tables := sorted({str(file.parent) for file in found})) > 1:
        raise ValueError(
            f"folder must hold one save of one table, got parts in {tables}. Pass one"
            " of those."
        )
    parts: dict[int, pathlib.Path] = {}
    for file in found:
        if (other := parts.setdefault(named[file], file)) != file:
            raise ValueError(
                f"folder must hold one part for each shard, got {other} and"
                f" {file.name}. Keep the parts of one save alone in it, either plain or"
                " gzipped."
            )
    return parts, {shard: file for file, shard in named.items() if shard not in parts}
