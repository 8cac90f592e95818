import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, jit_first_step

PARAMS = {"table": jnp.array([[3.0, 4.0]] * 4), "bias": jnp.full(4, 9.0)}
STEP = jpd.SparseRows([1, 1, 2], [[1.0, 2.0], [2.0, 2.0], [-3.0, -3.5]], 4)


def limited(tx, step):
    updates = {"table": step, "bias": jnp.array([1.0, 0, 0, 0])}
    return jit_first_step(tx, updates, PARAMS)[0]


@pytest.mark.parametrize(
    ("step", "p", "norm"), [(STEP, 2, 10), (STEP.to_dense(), 1, 14), (STEP, np.inf, 8)]
)
def test_only_touched_rows_of_matrices_are_limited(step, p, norm):
    params = limited(jpd.renorm_rows(1.0, p=p), step)
    expected = np.array([[3, 4], [6 / norm, 8 / norm], [0, 0.5], [3, 4]])
    assert_close(params, {"table": expected, "bias": np.array([10, 9, 9, 9])})


def test_a_mask_chooses_the_leaves():
    params = limited(jpd.renorm_rows(1.0, mask={"table": False, "bias": True}), STEP)
    assert params["bias"].tolist() == [1, 9, 9, 9]
    assert params["table"][1].tolist() == [6, 8]


def test_inside_sparse_a_listed_row_is_limited_even_without_a_step():
    tx = jpd.sparse(optax.chain(optax.scale(0.0), jpd.renorm_rows(2.5)))
    assert_close(limited(tx, STEP)["table"][:, 1], np.array([4, 2, 2, 4]))


def test_bad_arguments():
    with pytest.raises(ValueError, match="max_norm"):
        jpd.renorm_rows(-1.0)
    with pytest.raises(ValueError, match="renorm_rows needs params"):
        jpd.renorm_rows(1.0).update(STEP, optax.EmptyState())
