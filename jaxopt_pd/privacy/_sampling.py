"""Poisson samples of examples or of users, on the host and at the cost of the batch."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_pd import _random
from jaxopt_pd._ids import words

Batch = tuple[np.ndarray, np.ndarray]  # an index, and its mask


class _Cipher:
    """The draws of one step, from ChaCha20."""

    def __init__(self, key: np.ndarray, step: int) -> None:
        self._key, self._step, self._used = key, np.uint32(step), 0

    def random(self, size: int) -> np.ndarray:
        """Of 52 bits, strictly between 0 and 1."""
        counters = self._used + np.arange(-(-size // 8), dtype=np.uint32)
        self._used += len(counters)
        block = np.stack(_random.block(self._key, counters, self._step), 1)
        return ((block.astype("<u4").view("<u8").ravel()[:size] >> 12) + 0.5) * 2.0**-52

    def sample(self, count: int, rate: float) -> np.ndarray:
        """The gaps between members are geometric."""
        if rate == 1:
            return np.arange(count)
        size, members = math.ceil(1.1 * count * rate) + 32, np.array([-1.0])
        while members[-1] < count:
            gaps = np.floor(np.log(self.random(size)) / math.log1p(-rate)) + 1
            members = np.append(members, members[-1] + gaps.cumsum())
        return members[(members >= 0) & (members < count)].astype(int)


class _Generator:
    """The draws of one step, from NumPy, for a JAX key."""

    def __init__(self, key: np.ndarray, step: int) -> None:
        self._rng = np.random.Generator(np.random.PCG64([*key.tolist(), step]))

    def random(self, size: int) -> np.ndarray:
        return self._rng.random(size)

    def sample(self, count: int, rate: float) -> np.ndarray:
        return self._rng.choice(count, self._rng.binomial(count, rate), replace=False)


class Users(NamedTuple):
    """User `u` has the examples `examples[starts[u]:][:counts[u]]`."""

    examples: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, users: object) -> "Users":
        held, _ = words.to_words(users, words.MISSING, None, False)
        if held.ndim != 1 or len(held) >= 2**31:
            raise ValueError(
                "users must name the user of each of fewer than 2**31 examples, got"
                f" shape {held.shape}. Pass one column."
            )
        if len(missing := np.flatnonzero((held == words.MISSING) | (~held == 0))):
            raise ValueError(
                f"users must name the user of every example, got none or -1 for example"
                f" {missing[0]}. Leave such examples out."
            )
        examples = np.argsort(held, kind="stable").astype(np.int32)
        _, starts, counts = np.unique(held[examples], True, return_counts=True)
        return cls(examples, starts, counts)


class Sampler:
    """Draws each of `count` units with a chance of `mean / count`, and pads them."""

    def __init__(
        self, key: jax.Array, count: int, mean: float, multiple_of: int
    ) -> None:
        self._key = np.asarray(_random.derive(key, _random.Stream.SAMPLING))
        self._source = _Cipher if _random.is_secret(key) else _Generator
        self._count, self._rate = count, mean / count
        deviation = math.sqrt(mean * (1 - self._rate))
        # The third is passed less than once in 10**15 steps, and the last never.
        limits = mean + 1.5 * deviation, mean + 4 * deviation, mean + 9 * deviation + 32
        self.lengths = [
            math.ceil(min(limit, count) / multiple_of) * multiple_of
            for limit in (*limits, count)
        ]

    def examples(self, step: int) -> Batch:
        chosen = self._source(self._key, step).sample(self._count, self._rate)
        return self._padded(chosen, np.ones(len(chosen), bool))

    def users(self, users: Users, most: int, step: int) -> Batch:
        source = self._source(self._key, step)
        chosen = source.sample(self._count, self._rate)
        counts = users.counts[chosen]
        places = np.tile(np.arange(most), (len(chosen), 1))
        mask, has_more = places < counts[:, None], counts > most
        places[has_more] = _subsets(source.random, counts[has_more], most)
        index = users.examples[users.starts[chosen, None] + places * mask]
        return self._padded(index * mask, mask)

    def _padded(self, index: np.ndarray, mask: np.ndarray) -> Batch:
        length = next(n for n in self.lengths if n >= len(index))
        widths = [(0, length - len(index))] + [(0, 0)] * (index.ndim - 1)
        return np.pad(index, widths).astype(np.int32), np.pad(mask, widths)


def _subsets(
    random: Callable[[int], np.ndarray], counts: np.ndarray, size: int
) -> np.ndarray:
    """For each count, `size` distinct numbers below it, by Floyd's algorithm."""
    limits = counts[:, None] - size + np.arange(size)
    picks = (random(limits.size).reshape(limits.shape) * (limits + 1)).astype(int)
    for i in range(size):
        is_taken = (picks[:, :i] == picks[:, i, None]).any(axis=1)
        picks[is_taken, i] = limits[is_taken, i]
    return picks


def with_data(
    batches: Iterator[Batch], data: object, length: int
) -> Iterator[tuple[Any, np.ndarray]]:
    """Puts the rows of `data`, if there is any, in place of each index."""
    if data is None:
        return batches
    # A column of pandas would be indexed by its labels.
    data = jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else np.asarray(x), data
    )
    for path, x in jax.tree.leaves_with_path(data):
        if x.shape[:1] != (length,):
            raise ValueError(
                f"data{jax.tree_util.keystr(path)} must be an array with a row for each"
                f" of {length} examples, got shape {x.shape}. Plan for the data's"
                " length."
            )
    return (
        (jax.tree.map(lambda x, index=index: x[index], data), mask)
        for index, mask in batches
    )
