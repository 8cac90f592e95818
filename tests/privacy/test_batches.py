"""The batches of a plan, their masks and their data."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, assert_identical
from tests.privacy.runs import KEY, PLAN

LONG = jpd.privacy.Plan(400, 40, 2500, 100.0, 1e-5, 1.0, "rdp")
INDEX, MASK = next(PLAN.batches(KEY))


def test_batches_are_poisson_in_few_shapes_and_resume():
    batches = list(LONG.batches(KEY))
    assert 1 < len({len(index) for index, _ in batches}) <= 4
    member = np.array([np.bincount(i[mask], minlength=400) for i, mask in batches])
    assert member.shape == (2500, 400)
    assert member.max() == 1
    assert_close((member.sum(1).mean(), member.sum(1).var()), (40, 36), 0.07, atol=0)
    assert_close(member.mean(0), np.full(400, 0.1), 0, atol=0.028)
    with_next_step = np.hstack([member[1:, :20], member[:-1, :20]])
    assert_close(np.corrcoef(with_next_step.T), np.eye(40), 0, atol=0.085)
    assert_identical(list(LONG.batches(KEY, start=2490)), batches[2490:])
    other = next(LONG.batches(jpd.privacy.insecure_key(1)))
    assert not np.array_equal(other[0], batches[0][0])


def test_the_whole_set_at_every_step():
    plan = jpd.privacy.Plan(5, 5, 1, 10, 0.1, 1)
    index, mask = next(plan.batches(KEY, multiple_of=3))
    assert (len(index), sorted(index[mask])) == (6, [0, 1, 2, 3, 4])


VALUES = np.arange(1.0, len(MASK) + 1, dtype=np.float32)
ANYWHERE = [
    lambda m: (m.sum(), m.mean(), m.any(), len(m), m.shape, m.dtype == bool),
    lambda m: (VALUES * m, m * VALUES, jnp.asarray(VALUES) * m, 1 - m, m / 2),
    lambda m: (~m, m | m[::-1], m & (VALUES > 2), (VALUES > 2) & m, m == m[::-1]),
    lambda m: (jnp.where(m, VALUES, 0), jnp.sum(m), jnp.asarray(m), m.astype("f4")),
    lambda m: (jnp.mean(VALUES, where=m), jnp.stack([m, m]), jnp.dot(m, VALUES)),
    lambda m: (m[0], m[2:5], m[:, None], m.reshape(2, -1).T, *m.reshape(2, -1)),
]
ON_THE_HOST = [
    lambda m: (INDEX[m], jnp.asarray(INDEX)[m], INDEX[:, None][m, 0], m[m]),
    lambda m: (sum(m), bool(m[-1]), m.tolist(), list(m), np.array(m), np.sum(m)),
    lambda m: (np.where(m, VALUES, 0), np.flatnonzero(m), np.logical_not(m)),
    lambda m: (np.split(m, 2), np.concatenate([m, m]), np.average(VALUES, weights=m)),
    lambda m: (np.sum(VALUES, where=m), np.concatenate([m, [True]]), np.pad(m, 1)),
    lambda m: (
        pd.Series(VALUES)[m].to_numpy(),
        pd.DataFrame(VALUES).iloc[m].to_numpy(),
    ),
    lambda m: (
        pd.DataFrame(VALUES)[m].to_numpy(),
        pl.Series(VALUES).filter(m).to_numpy(),
    ),
    lambda m: (
        m.astype("f4") @ VALUES,
        m.cumsum(),
        m.argsort()[:3],
        m.T.reshape(2, -1),
    ),
    lambda m: (
        jnp.array(m),
        jax.jit(jnp.sin)(m.astype("f4")),
        jnp.take(VALUES, m.argsort()),
    ),
    lambda m: (INDEX[jax.device_put(m)], jax.device_get(jax.device_put(m))),
]


@pytest.mark.parametrize(
    "use", [*ANYWHERE, *map(jax.jit, ANYWHERE), *ON_THE_HOST], ids=lambda _: ""
)
def test_a_mask_reads_as_its_booleans(use):
    booleans = np.array(MASK)
    assert booleans.tolist() == sorted(booleans, reverse=True) != [True] * len(MASK)
    ours, theirs = (
        [np.asarray(x) for x in jax.tree.leaves(use(m), lambda x: hasattr(x, "shape"))]
        for m in (MASK, booleans)
    )
    assert_identical(ours, theirs)


def test_a_mask_stays_whole_wherever_it_is_sent():
    shardings = jax.tree.map(lambda _: jax.devices()[1], MASK)
    for sent in (
        pickle.loads(pickle.dumps(MASK)),
        jax.device_put(MASK, shardings),
        jax.jit(lambda mask: mask.reshape(2, -1).ravel())(MASK),
        np.concatenate(np.array_split(MASK, 3)),
    ):
        assert_identical(sent, MASK)


def test_padding_cannot_be_made_real():
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(MASK)[-1] = True


def test_data_is_checked_and_indexed():
    values = np.arange(100) * 2
    data = {"jax": jnp.array(values), "pandas": pd.Series(values, values[::-1])}
    batch, mask = next(PLAN.batches(KEY, data=data))
    assert batch["jax"].tolist() == batch["pandas"].tolist() == (2 * INDEX).tolist()
    assert_identical(mask, MASK)
    with pytest.raises(ValueError, match=r"data\[1\].*each of 100 examples.*\(90,\)"):
        PLAN.batches(KEY, data=(values, jnp.zeros(90)))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_each_column_keeps_its_dtype(frame):
    ids = np.arange(100, dtype=np.int32) + 16_777_269
    columns = {"id": ids, "price": np.linspace(0, 1, 100, dtype=np.float32)}
    batch, _ = next(PLAN.batches(KEY, data=frame(columns)))
    assert_identical(batch, {name: x[INDEX] for name, x in columns.items()})
    matrix, _ = next(PLAN.batches(KEY, data=frame({"b": ids, "a": -ids})))
    assert_identical(matrix, np.stack([ids, -ids], 1)[INDEX])


@pytest.mark.parametrize(
    "column",
    [lambda x: pd.Series(x, dtype="Int32"), pd.Categorical, pl.Series, pa.array],
)
def test_integers_that_a_missing_value_would_round_are_refused(column):
    with pytest.raises(ValueError, match=r"data\['id'\] must have no missing values"):
        PLAN.batches(KEY, data={"id": column([16_777_269] * 99 + [None])})
