"""The data of each benchmark, in NumPy, so that every contender gets the same."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

BATCHES, NEW_IDS = 256, 164
EXAMPLES, FIELDS, WIDTH, HIDDEN = 1024, 26, 16, 256
MLP_SIZES, MLP_BATCH = (784, 512, 512, 10), 256
RATE, L1, L2 = 0.05, 0.01, 0.01
# At 1e-8, Adam turns the rounding of a gradient near zero into a whole step, and the
# weights of two libraries cannot be compared.
ADAM_EPS = 1e-3


def ids(
    rows: int, shape: tuple[int, ...], distribution: str = "zipf", count: int = BATCHES
) -> np.ndarray:
    """Batches of ids. Zipf has exponent 1.1, with its ranks spread over the table."""
    rng, shape = np.random.default_rng(0), (count, *shape)
    if distribution == "uniform":
        return rng.integers(0, rows, shape, np.int32)
    # One batch at a time, or the 64-bit ranks would set a contender's peak memory.
    batches = np.empty(shape, np.int32)
    for batch in batches:
        ranks = (rng.zipf(1.1, batch.shape) - 1) % rows
        batch[...] = ranks * 2_654_435_761 % rows
    return batches


def raw_ids(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """64-bit ids that are known, and Zipf batches of them in which 2% are new.

    The new ids of all batches fill the rows that the known ones leave.
    """
    rng, count = np.random.default_rng(3), rows - BATCHES * NEW_IDS
    keys = rng.integers(0, 2**63 - 1, rows)
    batches = keys[ids(count, (8192,))]
    for batch, new in zip(batches, keys[count:].reshape(BATCHES, -1), strict=True):
        batch[rng.choice(len(batch), NEW_IDS, replace=False)] = new
    return keys[:count], batches


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    """Repeats after 4099 rows, so that a table of gigabytes is quick to make."""
    block = np.random.default_rng(1).normal(0, scale, (min(shape[0], 4099), *shape[1:]))
    return np.resize(block.astype(np.float32), shape)


def table(
    rows: int, width: int = WIDTH, batch: int = 8192, distribution: str = "zipf"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A table, its batches, and the targets of a squared loss on the rows read."""
    weights = normal(rows, width, scale=0.1)
    return weights, ids(rows, (batch,), distribution), normal(batch, width)


def bags(
    tables: int, rows: int, width: int, batch: int, length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start of every table, batches of bags for each, and the bags' targets."""
    weights, targets = normal(rows, width, scale=0.1), normal(tables * batch, width)
    batches = ids(rows, (tables, batch, length))
    return weights, batches, targets.reshape(tables, batch, width)


class Dlrm(NamedTuple):
    """The towers are those of the DLRM paper's model for Criteo Kaggle.

    Attributes:
        table: The start of every table.
        bottom: The matrices of the tower on the numbers.
        top: Those of the tower on the products of all pairs of vectors.
        ids: Batches of bags for each table, of any length from 1, padded with -1.
    """

    table: np.ndarray
    bottom: list[np.ndarray]
    top: list[np.ndarray]
    ids: np.ndarray
    numbers: np.ndarray
    labels: np.ndarray


def dlrm(tables: int, rows: int, width: int, batch: int, length: int) -> Dlrm:
    def tower(*sizes: int) -> list[np.ndarray]:
        return [normal(m, n, scale=m**-0.5) for m, n in itertools.pairwise(sizes)]

    rng, batches = (
        np.random.default_rng(4),
        ids(rows, (tables, batch, length), count=16),
    )
    lengths = rng.integers(1, length + 1, (*batches.shape[:-1], 1))
    batches[np.arange(length) >= lengths] = -1
    return Dlrm(
        normal(rows, width, scale=0.02),
        tower(13, 512, 256, width),
        tower(width + tables * (tables + 1) // 2, 512, 256, 1),
        batches,
        normal(batch, 13),
        (rng.random(batch) < 0.25).astype(np.float32),
    )


def dlrm_targets(tables: int, width: int, batch: int, **_: int) -> np.ndarray:
    return normal(tables * batch, width).reshape(tables, batch, width)


def by_offsets(batches: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each batch of padded bags, each table's flat ids and offsets."""
    lengths = (batches >= 0).sum(-1, dtype=np.int32)
    flat = batches.reshape(*batches.shape[:2], -1)
    flat = np.take_along_axis(flat, np.argsort(flat < 0, stable=True), -1)
    offsets = lengths.cumsum(-1, dtype=np.int32) - lengths
    return list(zip(flat[..., : lengths.sum(-1).max()], offsets, strict=True))


def sample(tables: Sequence[Any]) -> np.ndarray:
    """Some rows of each table. Zipf ids are scattered, so some of these are touched."""
    return np.concatenate([table[: 100_000 // len(tables)] for table in tables])


def clicks(rows: int) -> tuple[np.ndarray, np.ndarray]:
    labels = np.random.default_rng(2).random(EXAMPLES) < 0.25
    return ids(rows, (EXAMPLES, FIELDS)), labels.astype(np.float32)


def images() -> tuple[np.ndarray, np.ndarray]:
    return normal(MLP_BATCH, MLP_SIZES[0]), np.arange(MLP_BATCH) % MLP_SIZES[-1]
