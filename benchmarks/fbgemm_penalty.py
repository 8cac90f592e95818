"""Lifts a penalty that FBGEMM's row-wise AdaGrad pays on some AMD processors.

The kernel that FBGEMM generates has seven scalar SSE instructions among its AVX ones,
and switching between the two can cost more than the rest of the step. Their VEX forms
have the same length and give the same scalars, so they can be written in place.
"""

import ctypes
import pathlib
import platform
import re
from collections.abc import Iterator

# The seven end at `sqrtss xmm0, xmm0`, and start within `_REACH` bytes before it.
_LAST, _COUNT, _REACH = re.compile(rb"\xf3\x0f\x51\xc0"), 7, 120
# movss, sqrtss, addss or divss, as its REX prefix if any, its opcode and its ModRM.
_SCALAR = re.compile(rb"\xf3([\x40-\x4f]?)\x0f([\x10\x11\x51\x58\x5e])(.)", re.DOTALL)


def lift() -> int:
    """Rewrites the kernels generated so far, in this process alone, and counts them."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return 0
    kernels = 0
    for address, code in _generated_code():
        for last in _LAST.finditer(code):
            start = max(last.start() - _REACH, 0)
            scalars = list(_SCALAR.finditer(code, start, last.end()))
            # With any other number this is not the kernel that we know.
            if len(scalars) == _COUNT:
                kernels += 1
                for scalar in scalars:
                    prefix = _vex_prefix(*scalar.groups())
                    ctypes.memmove(address + scalar.start(), prefix, len(prefix))
    return kernels


def _generated_code() -> Iterator[tuple[int, bytes]]:
    for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        if permissions == "rwxp":
            start, end = (int(x, 16) for x in span.split("-"))
            yield start, ctypes.string_at(start, end - start)


def _vex_prefix(rex: bytes, opcode: bytes, modrm: bytes) -> bytes:
    """What takes the place of `F3 [REX] 0F`. VEX holds register numbers inverted."""
    high_bits = rex[0] & 7 if rex else 0
    # SSE's destination is also its first source, which a load or a store lacks.
    moves_memory = opcode in b"\x10\x11" and modrm[0] < 0xC0
    source = 0 if moves_memory else (high_bits & 4) << 1 | modrm[0] >> 3 & 7
    tail = (source ^ 15) << 3 | 2
    return bytes([0xC4, (high_bits ^ 7) << 5 | 1, tail] if rex else [0xC5, 0x80 | tail])
