"""What a device receives and holds in a routed step, on more and more devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType

import jaxopt_pd as jpd
from benchmarks import traffic
from tests.helpers import apply

ROWS, SHAPE = 2**24, (4096, 16)
TX = jpd.rowwise_adagrad()


def step(table, state, ids):
    loss = lambda table: jnp.sin(jpd.lookup(table, ids)).sum()
    return apply(TX, jpd.grad(loss, row_axis="d")(table), state, table)


def needs(devices, kind):
    mesh = jax.sharding.Mesh(np.array(devices), ("d",), axis_types=(kind,))
    table = jax.ShapeDtypeStruct((ROWS, 16), jnp.float32)
    given = table, jax.eval_shape(TX.init, table), np.zeros(SHAPE, np.int32)

    def placed(x):
        sharding = jax.NamedSharding(mesh, P(*["d"][: x.ndim]))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    compiled = (
        jax.jit(step, donate_argnums=(0, 1))
        .lower(*jax.tree.map(placed, given))
        .compile()
    )
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return np.array([traffic.received_bytes(compiled), temporary])


def assert_both_fall(devices):
    """Uniform ids take one round, so that is all that a device receives."""
    for kind in (AxisType.Auto, AxisType.Explicit):
        few, many = needs(devices[:4], kind), needs(devices[:16], kind)
        assert few[0] > 2 * np.prod(SHAPE) * 16  # a row out and back for each id
        assert (many <= 0.4 * few).all(), (few, many)
