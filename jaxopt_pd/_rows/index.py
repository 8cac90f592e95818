"""Finding the repeats in a list of ids once, for all who hold the same list."""

import collections
from collections.abc import Mapping

import jax
from jax.extend.core import get_opaque_trace_state

from jaxopt_pd import _kernels
from jaxopt_pd._kernels import Repeats

# So many lists, each no longer than this, are searched by one piece of code.
_MANY, _SHORT = 4, 4096


class Index:
    """Remembers the repeats. Those of one trace, such as a branch, serve no other."""

    def __init__(self) -> None:
        self._found: tuple[object, Repeats] | None = None

    def known(self) -> Repeats | None:
        if self._found is None or self._found[0] != get_opaque_trace_state():
            return None
        return self._found[1]

    def learn(self, repeats: Repeats) -> Repeats:
        self._found = get_opaque_trace_state(), repeats
        return repeats

    def repeats(self, ids: jax.Array, num_rows: int) -> Repeats:
        return self.known() or self.learn(_kernels.find_repeats(ids, num_rows))


def fill_together(lists: Mapping[Index, tuple[jax.Array, int]]) -> None:
    """Takes ids and a number of rows. XLA would compile a search for each table."""
    groups = collections.defaultdict(list)
    for index, (ids, _) in lists.items():
        if index.known() is None and 0 < len(ids) <= _SHORT:
            groups[len(ids)].append(index)
    for group in (group for group in groups.values() if len(group) >= _MANY):
        found = _kernels.find_repeats_in_each([lists[index] for index in group])
        for index, repeats in zip(group, found, strict=True):
            index.learn(repeats)
