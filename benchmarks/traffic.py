"""What a compiled step sends between devices, and in how many rounds."""

import math
import re

import jax
import jax.numpy as jnp

from jaxopt_pd import _kernels

_KINDS = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
_COLLECTIVE = re.compile(rf"= (.*?) (?:{_KINDS})(?:-done)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


def received_bytes(compiled: jax.stages.Compiled) -> int:
    """The results of all collectives on one device, with one round of each exchange."""
    results = " ".join(_COLLECTIVE.findall(compiled.as_text()))
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
        for bits, shape in _ARRAY.findall(results)
    )


def count_rounds(table: jax.Array, ids: jax.Array) -> int:
    """Those that an exchange of these ids takes, for a table that is split by rows."""
    route = _kernels.Route.as_placed(table)

    def on_device(part: jax.Array, ids: jax.Array) -> tuple[jax.Array, None]:
        distinct = _kernels.find_repeats(ids, len(table)).distinct
        return _kernels.exchange(
            route, distinct, len(part), None, lambda n, *_: (n + 1, None), jnp.zeros(1)
        )

    return int(route.run(on_device, table, route.flat(ids, ids.ndim))[0].max())
