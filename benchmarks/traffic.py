"""What a compiled step sends between devices, read from its text."""

import math
import re

import jax

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-done)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


def received_bytes(compiled: jax.stages.Compiled) -> int:
    """The results of all collectives on one device, with one round of each exchange."""
    results = " ".join(_COLLECTIVE.findall(compiled.as_text()))
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
        for bits, shape in _ARRAY.findall(results)
    )
