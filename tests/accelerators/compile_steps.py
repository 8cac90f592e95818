"""What the compilers of a GPU and a TPU make of each step. `make chips` runs it."""

import functools
import math
import os
import pathlib
import re
import socket

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import topologies

from tests.accelerators.steps import STEPS
from tests.routing import scaling

# No array of a batch has this many rows, or a quarter of them.
ROWS = 2**24
CHIPS = os.environ["JAXOPT_PD_CHIPS"].split()
jax.config.update("jax_enable_compilation_cache", False)


@functools.cache
def devices_of(chip, count=4):
    if chip == "h100":
        text = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
        options = {"target_config": text, "topology": f"1x1x{count}"}
        return topologies.get_topology_desc(chip, "cuda", **options).devices
    assert chip == "v5e", f"CHIPS must be among h100 and v5e, got {chip}."
    # libtpu would ask a cloud's metadata server.
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    side = math.isqrt(count)
    return topologies.get_topology_desc(f"v5e:{side}x{side}", "tpu").devices


def placed(tree, mesh, spec):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
    )


def split_by_rows(tree, mesh):
    spec = lambda x: P("d") if x.shape[:1] == (ROWS,) else P()
    return jax.tree.map(lambda x: placed(x, mesh, spec(x)), tree)


def assert_split_by_rows(shapes, shardings):
    pairs = zip(*map(jax.tree.leaves, (shapes, shardings)), strict=True)
    lengths = {s.shard_shape(x.shape)[0] for x, s in pairs if x.shape[:1] == (ROWS,)}
    assert lengths == {ROWS // 4}


def sizes_of(operation, text):
    """The number of elements in each result of an operation."""
    results = "".join(re.findall(rf"= (.*?) (?:{operation})\(", text))
    shapes = re.findall(r"\[([\d,]+)\]", results)
    return [math.prod(map(int, shape.split(","))) for shape in shapes]


def check(name, chip, function, carry, batch, rows_on_a_device):
    compiled = jax.jit(function, donate_argnums=0).lower(carry, *batch).compile()
    step, text = STEPS[name], compiled.as_text()

    # A temporary with a number for each row would take four times this.
    allowed = rows_on_a_device + 16 * np.size(batch[0]) * step.width
    if name == "dpsgd":  # Its noise is one table.
        allowed += 4 * rows_on_a_device * (step.width + 1)
    assert compiled.memory_analysis().temp_size_in_bytes < allowed

    moves = "(?:all-(?:gather|reduce|to-all)|collective-permute|reduce-scatter)"
    moved = sizes_of(f"{moves}(?:-start)?", text)
    assert bool(moved) == (len(batch[0].sharding.device_set) > 1)
    # XLA sends the rows of the weights and of their state as one array.
    assert max(moved, default=0) <= min(4 * np.size(batch[0]) * step.width, ROWS // 8)

    if chip == "h100":
        adders = re.findall(
            r"^(%\S+) .*\n(?:  .*\n)*?  ROOT \S+ = f32\S+ add\(", text, re.M
        )
        scatters = re.findall(r" scatter\(.*to_apply=(%[\w.-]+)", text)
        racing = re.findall(
            r" scatter\((?!.*unique_indices).*to_apply=(%[\w.-]+)", text
        )
        assert adders and scatters
        assert not set(adders) & set(racing)
    return compiled


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("chip", CHIPS)
class TestCompiled:
    def shapes(self, name):
        step = STEPS[name]
        params = jax.eval_shape(lambda: step.params(ROWS))
        return step, params, jax.eval_shape(step.start, params), step.batch(0, ROWS)

    def test_one_device(self, chip, name):
        step, _, carry, batch = self.shapes(name)
        mesh = jax.sharding.Mesh(devices_of(chip)[:1], ("d",))
        check(name, chip, step, *placed((carry, batch), mesh, P()), ROWS)

    def test_data_parallel(self, chip, name):
        step, _, carry, batch = self.shapes(name)
        mesh = jax.sharding.Mesh(devices_of(chip), ("d",))
        specs = {"in_specs": (P(), P("d"), P("d")), "out_specs": P()}
        step = jax.shard_map(functools.partial(step, axis_name="d"), mesh=mesh, **specs)
        carry, batch = placed(carry, mesh, P()), placed(batch, mesh, P("d"))
        check(name, chip, step, carry, batch, ROWS)

    def test_split_by_rows(self, chip, name):
        step, params, carry, batch = self.shapes(name)
        mesh = jax.sharding.Mesh(devices_of(chip), ("d",))
        started = jax.jit(step.start).lower(split_by_rows(params, mesh)).compile()
        assert_split_by_rows(carry[:2], started.output_shardings[:2])
        given = split_by_rows(carry, mesh), placed(batch, mesh, P("d"))
        compiled = check(name, chip, step, *given, ROWS // 4)
        assert_split_by_rows(carry, compiled.output_shardings)


@pytest.mark.parametrize("chip", CHIPS)
def test_routed_bytes_and_memory_fall_with_the_devices(chip):
    scaling.assert_both_fall(devices_of(chip, 16))
