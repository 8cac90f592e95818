"""Each CPU kernel gives what plain JAX does, in however many pieces it runs."""

import concurrent.futures
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_pd import _kernels
from jaxopt_pd._kernels import Pooled, blocks, chunks, tables
from jaxopt_pd._kernels.compiled import calls
from tests.helpers import assert_close, assert_identical, compile_for_a_cpu

WILD = [-1, -2, -(2**31), 2**31 - 1, 2**30]


@pytest.fixture(autouse=True, scope="module")
def _small_bags_and_tables_take_the_kernel_too():
    with (
        mock.patch.object(chunks, "is_worth_chunks", lambda *_: True),
        mock.patch.object(calls, "_CACHE_BYTES", 0),
        mock.patch.object(blocks, "_ROUND", 2**11),
    ):
        yield


def draw(seed, rows, row_shape, bags, length):
    rng = np.random.default_rng(seed)
    normal = lambda *shape: rng.normal(size=shape).astype(np.float32)
    ids = rng.zipf(1.3, (bags, length)) % (rows + 2)
    ids = np.where(rng.random(ids.shape) < 0.2, rng.choice(WILD, ids.shape), ids)
    sources = np.arange(ids.size, dtype=np.int32) // length
    pooled = Pooled(sources, normal(ids.size), normal(bags, *row_shape))
    return normal(rows, *row_shape), ids.astype(np.int32), pooled


def updated(table, ids, terms):
    """Two tables, and a result that is put in its row, since its place may differ."""

    def formula(ids, sums, rows, extras):
        return [_kernels.Plus(sums), rows[1] + ids], extras[0] + rows[1]

    tables, places = [table, jnp.arange(len(table))], jnp.arange(len(ids))
    distinct, new, result = _kernels.update_rows(
        formula, ids, terms, tables, [places], num_rows=len(table)
    )
    return new, _kernels.add(0 * tables[1], distinct, result)


def every_kernel(table, bags, pooled):
    ids, rows, weights = bags.ravel(), pooled.rows(), pooled.weights.reshape(bags.shape)
    found = _kernels.find_repeats(ids, len(table))
    offsets = jnp.arange(len(bags)) * bags.shape[1] // 2
    lists = [(ids, len(table)), (ids[::-1], len(table) // 2)]
    exact = [
        found,
        _kernels.find_repeats_in_each(dict(enumerate(lists))),
        _kernels.read(table, bags),
        _kernels.put_distinct(table, found.distinct, rows),
        tables.add_distinct(table, found.distinct, rows),
    ]
    return exact, [
        _kernels.pool(table, bags),
        _kernels.pool(table, bags, weights, fill=None),
        _kernels.pool(table, bags, weights, fill=2.0),
        _kernels.add(table, ids, rows),
        _kernels.pool(table, ids, pooled.weights, offsets),
        _kernels.add_terms(table, ids, pooled),
        _kernels.sum_repeats(rows, found),
        updated(table, ids, pooled),
        updated(table, ids, rows),
    ]


def assert_paths_agree(function, *arguments):
    ours, plain = (compile_for_a_cpu(function, *arguments, kernels=x) for x in (1, 0))
    assert "jaxopt_pd_" in ours.as_text() and "jaxopt_pd_" not in plain.as_text()
    (exact, sums), expected = ours(*arguments), plain(*arguments)
    assert_close(exact, expected[0], 1e-6, equal_nan=True)
    assert_close(sums, expected[1], 1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "row_shape", "bags", "length"),
    [(1, (), 1, 1), (2, (16,), 130, 37), (77, (3, 7), 9, 3), (5000, (133,), 130, 3)],
)
def test_the_paths_agree(rows, row_shape, bags, length):
    assert_paths_agree(every_kernel, *draw(0, rows, row_shape, bags, length))


def test_nan_spreads_as_in_plain_jax():
    table, ids, pooled = draw(0, 300, (5,), 40, 5)
    table[0, 3], pooled.vectors[::9, 4] = np.nan, np.nan
    pooled.weights[np.flatnonzero((ids >= 0) & (ids < 300))[::11]] = np.nan
    assert_paths_agree(every_kernel, table, ids, pooled)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8, bool])
def test_rows_of_any_type_are_read_set_and_pooled(dtype):
    table, bags, _ = draw(0, 300, (7,), 40, 5)

    def move(table, bags):
        distinct = _kernels.find_repeats(bags.ravel(), len(table)).distinct
        rows = _kernels.read(table, bags.ravel() - 1)
        sums = [_kernels.pool(table, bags, fill=fill) for fill in (None, 1)]
        return _kernels.put_distinct(table, distinct, rows), sums

    assert_paths_agree(move, (3 * table).astype(dtype), bags)


def test_rows_are_cast_before_they_are_pooled():
    pool = lambda table, bags: _kernels.pool(table, bags, casts=(jnp.bfloat16, "f4"))
    table, bags, _ = draw(0, 300, (7,), 40, 5)
    rounded = table.astype(jnp.bfloat16).astype(np.float32)
    expected = np.where(
        (bags >= 0)[..., None] & (bags < 300)[..., None], rounded[bags % 300], 0
    )
    ours = compile_for_a_cpu(pool, table, bags, kernels=True)
    assert_close(ours(table, bags), expected.sum(1))


def test_results_do_not_depend_on_the_threads(monkeypatch):
    arguments = draw(0, 3000, (23,), 500, 30)

    def compile_in_pieces_of(lines):
        monkeypatch.setattr(calls, "_LINES_IN_A_PIECE", lines)
        return compile_for_a_cpu(every_kernel, *arguments, kernels=True)

    whole, split = map(compile_in_pieces_of, (2**40, 1))
    assert whole.as_text() != split.as_text()
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        results = list(
            threads.map(lambda _: jax.device_get(split(*arguments)), range(24))
        )
    assert_identical(results, [whole(*arguments)] * 24)
