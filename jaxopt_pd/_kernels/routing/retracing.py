"""Running a traced function inside `shard_map`.

There nothing may close over an array of an explicit mesh, as a formula does over its
settings. So it is traced outside, its constants go in as arguments, and this runs it
without the mesh that its types name.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core


def run(jaxpr: core.Jaxpr, consts: Sequence[Any], *arguments: Any) -> list[Any]:
    env = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True)
    )

    def values(atoms: Sequence[core.Var | core.Literal]) -> list[Any]:
        return [x.val if isinstance(x, core.Literal) else env[x] for x in atoms]

    for eqn in jaxpr.eqns:
        params = eqn.primitive.get_bind_params(
            {k: _here(x) for k, x in eqn.params.items()}
        )
        results = eqn.primitive.bind(*values(eqn.invars), **params)
        results = results if eqn.primitive.multiple_results else [results]
        env.update(zip(eqn.outvars, results, strict=True))
    return values(jaxpr.outvars)


def _here(param: Any) -> Any:
    """A parameter of an operation, for the mesh that is in force."""
    mesh = jax.sharding.get_abstract_mesh()
    if isinstance(param, jax.NamedSharding):
        return jax.NamedSharding(mesh, jax.P(*[None] * len(param.spec)))
    if isinstance(param, core.ClosedJaxpr):
        consts = list(map(np.asarray, param.consts))
        types: list[Any] = param.in_avals
        types = [x.update(sharding=_here(x.sharding)) for x in types]
        return jax.make_jaxpr(functools.partial(run, param.jaxpr, consts))(*types)
    if isinstance(param, core.Jaxpr):
        return _here(core.ClosedJaxpr(param, ())).jaxpr
    if isinstance(param, tuple):
        return getattr(param, "_make", type(param))(map(_here, param))
    return param
