"""Runs each row of the manual's table of what is sparse."""

import pathlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxopt_pd as jpd
from tests.helpers import is_rows

PAGE = (pathlib.Path(__file__).parents[2] / "docs/sparse.md").read_text()
TABLE = re.search(r"^\| The loss reads.*?\n\n", PAGE, re.DOTALL | re.MULTILINE)[0]
ROWS = [line.strip("| ").split(" | ") for line in TABLE.strip().splitlines()[2:]]
CASES = [(code, row[2:]) for row in ROWS for code in re.findall(r"`(.+?)`", row[1])]
NAMES = {"jax": jax, "jnp": jnp, "lax": lax, "jpd": jpd}
NAMES["checkpoint_name"] = checkpoint_name
PARAMS = {
    "t": jax.ShapeDtypeStruct((2**16, 4), jnp.float32),
    "w": jax.ShapeDtypeStruct((4, 4), jnp.float32),
}
IDS = np.arange(3)


def outcome(gradient, params=PARAMS):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = jax.eval_shape(gradient, params, IDS)["t"]
        except ValueError as error:
            return "error" if "params['t']" in str(error) else error
    if not is_rows(found):
        return ["dense", "warns"][len(caught)]
    assert not caught
    return "sparse" if found.values.size else "no rows"


@pytest.mark.parametrize(("code", "expected"), CASES, ids=[c for c, _ in CASES])
def test_row(code, expected):
    def loss(params, ids):
        return eval(code, NAMES | params | {"ids": ids}).sum()

    def clipped(params, ids):
        grads = jpd.per_example_grad(loss)(params, ids[None], mask=None)
        total = jpd.privacy.clipped_sum(grads, 1.0)
        return total.tree.unflatten(total.sums)

    tables = {"t": True, "w": False}
    gradients = jpd.grad(loss), jpd.grad(loss, tables=tables), clipped
    assert list(map(outcome, gradients)) == expected

    defer = lambda params: jpd.privacy.defer(params, tables, jax.random.key(0))
    is_accepted = outcome(clipped, jax.eval_shape(defer, PARAMS)) != "error"
    assert is_accepted == (expected[2] in ("sparse", "no rows"))


def test_every_row_has_an_example():
    assert all("`" in row[1] for row in ROWS)
