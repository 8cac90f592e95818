"""Holds the AdaGrad of docs/porting.md to PyTorch's rule, written in NumPy."""

import pathlib
import re

import jax
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd

PAGE = pathlib.Path(__file__).parent.parent / "docs/porting.md"


@pytest.mark.parametrize("eps", [1e-10, 1e-8], ids=["PyTorch", "FBGEMM"])
def test_adagrad_takes_pytorchs_steps(eps):
    (code,) = re.findall(r"^\| `optim\.Adagrad` \| `(.+?)`", PAGE.read_text(), re.M)
    tx = eval(code, {"sparse": jpd.sparse, "optax": optax, "lr": 0.3, "eps": eps})
    scales = np.append(np.logspace(-8, 0, 9), 0)[:, None]
    rng, table = np.random.default_rng(0), np.zeros((10, 3), np.float32)
    state, squares = tx.init(table), np.zeros(table.shape)
    update = jax.jit(tx.update)
    for listed in ([0, 3, 3, 8, 9], range(10), [1, 1, 1, 3, 9], range(10)):
        ids = np.array(listed)
        values = np.float32(rng.normal(size=(len(ids), 3)) * scales[ids])
        grad = np.zeros(table.shape)
        np.add.at(grad, ids, values)
        squares += grad**2
        updates, state = update(jpd.SparseRows(ids, values, 10), state, table)
        expected = -0.3 * grad / (np.sqrt(squares) + eps)
        np.testing.assert_allclose(updates.to_dense(), expected, rtol=1e-5)
