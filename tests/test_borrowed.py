"""The names that we borrow from JAX and optax still mean what we take them to."""

import pathlib
import re
import types

import jax
import jax.extend.random
import jax.numpy as jnp
import optax
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

import jaxopt_pd as jpd
from jaxopt_pd import _borrowed
from jaxopt_pd._optim import refusals

MESH = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
X = jnp.ones(4)


def last_name(function, *arguments):
    jaxpr = jax.make_jaxpr(function)(*arguments)
    return _borrowed.operation(jaxpr.eqns[-1])[0]


def test_the_names_of_primitives():
    replicated = jax.NamedSharding(MESH, P())
    explicit = jax.NamedSharding(
        jax.make_mesh((4,), ("d",), devices=jax.devices("cpu")), P()
    )
    assert last_name(jax.jit(jnp.sin), X) in _borrowed.CALLS
    assert last_name(jax.checkpoint(jnp.sin), X) == _borrowed.REMAT
    assert last_name(lambda x: checkpoint_name(x, "x"), X) == "name"
    assert last_name(jax.nn.relu, X) == _borrowed.CUSTOM_JVP
    assert last_name(jax.random.bits, jax.random.key(0)) in _borrowed.DRAWS
    for relabel in (
        jnp.copy,
        lambda x: lax.with_sharding_constraint(x, replicated),
        lambda x: jax.sharding.reshard(x, explicit),
    ):
        assert last_name(relabel, X) in _borrowed.RELABELS


def test_varying_axes():
    def on_device(own, shared):
        assert _borrowed.varying_axes(jax.typeof(own), jax.typeof(shared)) == {"d"}
        assert not _borrowed.varying_axes(jax.typeof(shared))
        vary = lambda x: lax.pcast(x, "d", to="varying")
        assert last_name(vary, shared) in _borrowed.RELABELS
        return own

    jax.eval_shape(
        jax.shard_map(on_device, mesh=MESH, in_specs=(P("d"), P()), out_specs=P("d")),
        X,
        X,
    )


def test_a_renamed_attribute_raises(monkeypatch):
    monkeypatch.setattr(jax.core, "ShapedArray", types.SimpleNamespace)
    with pytest.raises(AttributeError, match="manual_axis_type"):
        _borrowed.varying_axes(types.SimpleNamespace(renamed=frozenset("d")))


def test_the_names_of_states():
    files = (f for p in (optax, jpd) for f in pathlib.Path(p.__path__[0]).rglob("*.py"))
    known = {name for f in files for name in re.findall(r"class (\w+)", f.read_text())}
    assert set(refusals._REASONS) <= known


def test_an_input_is_told_from_what_is_computed():
    def check(x):
        assert _borrowed.may_be_computed(2 * x)
        assert not _borrowed.may_be_computed(x)
        assert jax.jit(_borrowed.may_be_computed).trace(x).jaxpr.jaxpr.outvars[0].val

        looped = jax.lax.fori_loop(0, x.sum().astype(int), lambda i, x: x + 1, x)
        written = jax.jit(lambda x: (2 * x, x.at[jnp.arange(1)].set(1)))(x)
        assert not _borrowed.may_be_computed(looped)
        assert list(map(_borrowed.may_be_computed, written)) == [True, False]

    jax.eval_shape(check, X)
