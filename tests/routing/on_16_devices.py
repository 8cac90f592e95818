"""`test_rows.py` runs these in a process of their own, which has 16 devices."""

import jax
import numpy as np
import pytest
from jax import P

import jaxopt_pd as jpd
from benchmarks import traffic, workloads
from tests.helpers import assert_close
from tests.routing import scaling
from tests.routing.test_rows import bags, train


def test_results_equal_those_of_one_device():
    tx = jpd.rowwise_adagrad(0.1)
    assert_close(train(tx, bags, "explicit on 16"), train(tx, bags))


def test_bytes_and_memory_fall_with_the_devices():
    scaling.assert_both_fall(jax.devices("cpu"))


@pytest.mark.parametrize("devices", [4, 16])
def test_only_skewed_ids_take_more_rounds(devices):
    mesh = jax.make_mesh((devices,), ("d",), devices=jax.devices("cpu")[:devices])
    batches = [
        workloads.ids(2**20, scaling.SHAPE, x, 1)[0] for x in ("uniform", "zipf")
    ]
    with jax.set_mesh(mesh):
        table = jax.device_put(np.zeros(2**20, np.float32), P("d"))
        uniform, zipf, skewed = (
            traffic.count_rounds(table, jax.device_put(ids, P("d")))
            for ids in (*batches, batches[0] // devices)
        )
    assert uniform == zipf == 1
    assert devices / 2 < skewed < 2 * devices
