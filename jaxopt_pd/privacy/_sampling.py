"""Poisson samples of examples or of users, on the host and at the cost of the batch."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _checks, _random
from jaxopt_pd._ids import words
from jaxopt_pd.privacy import _mask
from jaxopt_pd.privacy._mask import Mask

_TAGS_AT_ONCE = 1024


def key_of(run_key: jax.Array | np.ndarray) -> jax.Array:
    """The key of a run's batches. A stored run may have the two words of a JAX key."""
    long = jnp.resize(run_key, (_random.SECRET_WORDS,))
    return _random.derive(long, _random.Stream.SAMPLING)


def tags(
    key: jax.Array | np.ndarray, plan_name: str, steps: jax.Array | np.ndarray
) -> jax.Array | np.ndarray:
    """The tag of each step. It is odd, so that no multiple of a batch has it."""
    never_drawn = np.uint32(2**32 - 2)
    word = _random.block(key, never_drawn, steps.astype(np.uint32))[0]
    return word ^ np.uint32(zlib.crc32(plan_name.encode())) | np.uint32(1)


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


class Users(NamedTuple):
    """User `u` has the examples `examples[starts[u]:][:counts[u]]`."""

    examples: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, users: object, expected: int) -> "Users":
        held, _ = words.to_words(users, words.MISSING, None, False)
        if held.ndim != 1 or len(held) >= 2**31:
            raise ValueError(
                "users must name the user of each example, for fewer than 2**31"
                f" examples, got shape {held.shape}. Pass one column."
            )
        if len(missing := np.flatnonzero((held == words.MISSING) | (~held == 0))):
            raise ValueError(
                f"users must name the user of every example, got none or -1 for example"
                f" {missing[0]}. Leave such examples out."
            )
        examples = np.argsort(held, kind="stable").astype(np.int32)
        _, starts, counts = np.unique(held[examples], True, return_counts=True)
        if len(counts) != expected:
            raise ValueError(
                f"users must hold as many users as the plan's num_examples, {expected},"
                f" got {len(counts)}. Plan with the number of users."
            )
        return cls(examples, starts, counts)

    def examples_of(
        self, chosen: np.ndarray, most: int, source: _Cipher
    ) -> tuple[np.ndarray, np.ndarray]:
        """A line of `most` examples for each chosen user, and which are real."""
        counts = self.counts[chosen]
        places = np.tile(np.arange(most), (len(chosen), 1))
        is_real, has_more = places < counts[:, None], counts > most
        places[has_more] = _subsets(source.random, counts[has_more], most)
        index = self.examples[self.starts[chosen, None] + places * is_real]
        return index * is_real, is_real


def _subsets(
    random: Callable[[int], np.ndarray], counts: np.ndarray, size: int
) -> np.ndarray:
    """For each count, `size` distinct numbers below it, by Floyd's algorithm.

    Turn `i` picks a number up to its limit, and takes the limit if the pick is taken.
    """
    limits = counts[:, None] - size + np.arange(size)
    picks = (random(limits.size).reshape(limits.shape) * (limits + 1)).astype(int)
    order, is_taken = np.argsort(picks, kind="stable"), np.zeros(picks.shape, bool)
    rising = np.take_along_axis(picks, order, 1)
    np.put_along_axis(is_taken, order[:, 1:], rising[:, 1:] == rising[:, :-1], 1)
    # A pick is also taken if an earlier turn fell back on it. Such chains are short.
    turns = np.where(picks < limits[:, :1], np.arange(size), picks - limits[:, :1])
    while (more := np.take_along_axis(is_taken, turns, 1) & ~is_taken).any():
        is_taken |= more
    return np.where(is_taken, limits, picks)


class Sampler:
    """Draws each of `count` units with a chance of `mean / count`, and pads them."""

    def __init__(
        self, plan_name: str, count: int, mean: float, multiple_of: int
    ) -> None:
        multiple_of = _checks.integer("multiple_of", multiple_of, 1)
        self._name, self._count, self._rate = plan_name, count, mean / count
        deviation = math.sqrt(mean * (1 - self._rate))
        # The third is passed less than once in 10**15 steps, and the last never.
        limits = mean + 1.5 * deviation, mean + 4 * deviation, mean + 9 * deviation + 32
        self._lengths = [
            math.ceil(min(limit, count) / multiple_of) * multiple_of
            for limit in (*limits, count)
        ]

    def batches(
        self, key: np.ndarray, steps: range, users: Users | None = None, most: int = 1
    ) -> Iterator[tuple[np.ndarray, Mask]]:
        """An index and its mask for each step. `key` is from `key_of`."""
        for first in steps[::_TAGS_AT_ONCE]:
            some = np.arange(first, min(first + _TAGS_AT_ONCE, steps.stop))
            for step, tag in zip(some, tags(key, self._name, some), strict=True):
                source = _Cipher(key, int(step))
                index = source.sample(self._count, self._rate)
                is_real = np.ones(len(index), bool)
                if users is not None:
                    index, is_real = users.examples_of(index, most, source)
                index, is_real = self._padded(index), self._padded(is_real)
                yield index.astype(np.int32), _mask.dealt(is_real, tag)

    def _padded(self, lines: np.ndarray) -> np.ndarray:
        length = next(n for n in self._lengths if n >= len(lines))
        return np.pad(lines, [(0, length - len(lines))] + [(0, 0)] * (lines.ndim - 1))
