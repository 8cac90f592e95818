"""The layout of XLA's foreign function interface, and its check against the header.

Names are those of `xla/ffi/api/c_api.h`, without `XLA_FFI_`. The kernels use no place
or number of that interface that is not listed here.
"""

import ctypes
import pathlib
import re
from typing import Any

import jax

# The places of fields of 8 bytes, counted in such words.
WORDS = {
    "CallFrame.extension_start": 1,
    "CallFrame.api": 2,
    "CallFrame.ctx": 3,
    "CallFrame.args.size": 7,
    "CallFrame.args.args": 9,
    "CallFrame.rets.rets": 14,
    "CallFrame.attrs.attrs": 20,
    "Buffer.data": 3,
    "Buffer.rank": 4,
    "Buffer.dims": 5,
    "Array.data": 2,
    "Api.Error_Create": 6,
    "Api.Error_Destroy": 8,
    "Api.ThreadPool_Schedule": 17,
    "Api.ThreadPool_NumThreads": 18,
    "Metadata_Extension.metadata": 3,
    "Metadata.api_version.struct_size": 1,
    "Metadata.api_version.extension_start": 2,
    # The arguments of a function follow its size and its extension, in this order.
    "Error_Create_Args.message": 2,
    "Error_Destroy_Args.error": 2,
    "ThreadPool_Schedule_Args.ctx": 2,
    "ThreadPool_Schedule_Args.task": 3,
    "ThreadPool_Schedule_Args.data": 4,
    "ThreadPool_NumThreads_Args.ctx": 2,
    "ThreadPool_NumThreads_Args.num_threads": 3,
}
# Likewise, of 4 bytes.
INT32S = {
    "Api.api_version.minor_version": 9,
    "Metadata_Extension.extension_base.type": 2,
    "Metadata.api_version.major_version": 6,
    "Metadata.api_version.minor_version": 7,
    "Metadata.traits": 8,
    "Error_Create_Args.errc": 6,
}
# The bytes of the structures that the kernels fill, up to the end of their last field.
SIZES = {
    "Api_Version": 24,
    "Error_Create_Args": 28,
    "Error_Destroy_Args": 24,
    "ThreadPool_Schedule_Args": 40,
    "ThreadPool_NumThreads_Args": 32,
}
CONSTANTS = {
    "API_MAJOR": 0,
    "Extension_Metadata": 1,
    "Error_Code_RESOURCE_EXHAUSTED": 8,
}

_C_TYPES = {
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "uint32_t": ctypes.c_uint32,
}


def misfit() -> str | None:
    """How the header that jaxlib ships differs from the numbers above, if it does."""
    file = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    try:
        header = _Header(file.read_text("utf-8"))
        checks = [
            (WORDS, lambda name: header.place(name, 8)),
            (INT32S, lambda name: header.place(name, 4)),
            (SIZES, header.size),
            (CONSTANTS, header.constant),
        ]
        for numbers, read in checks:
            for name, ours in numbers.items():
                if (theirs := read(name)) != ours:
                    return f"{file} has {theirs} for {name}, where they need {ours}"
    except (OSError, LookupError, ValueError) as error:
        return f"{file} could not be read ({error!r})"
    return None


class _Header:
    """Reads as much of C as the header uses. ctypes lays out its structures."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
        text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"\1* \1", text)
        self._text = text.replace("XLA_FFI_", "")

    def constant(self, name: str) -> int:
        return int(self._find(rf"(?:#define {name} |\b{name} = )(\d+)\b"))

    def place(self, path: str, unit: int) -> float:
        """Where a field of `unit` bytes is, in such units."""
        name, *fields = path.split(".")
        kind, offset = self._type(name), 0
        for field in fields:
            inner = dict(kind._fields_)[field]
            kind, offset = inner, offset + getattr(kind, field).offset
        if ctypes.sizeof(kind) != unit:
            raise ValueError(f"{path} has {ctypes.sizeof(kind)} bytes, not {unit}")
        return offset / unit

    def size(self, name: str) -> int:
        kind = self._type(name)
        last = getattr(kind, kind._fields_[-1][0])
        return last.offset + last.size

    def _type(self, name: str) -> Any:
        if "*" in name:
            return ctypes.c_void_p
        if name in _C_TYPES:
            return _C_TYPES[name]
        if re.search(rf"typedef enum \{{[^}}]*\}} {name};", self._text):
            return ctypes.c_int
        if alias := re.search(rf"typedef (\w+) {name};", self._text):
            return self._type(alias[1])
        fields = []
        for member in self._find(rf"struct {name} \{{([^}}]*);\s*\}}").split(";"):
            if not (parts := re.fullmatch(r"\s*([\w\s*]*[\w*])\s+(\w+)", member)):
                raise ValueError(f"{name} has the member {member.strip()}")
            fields.append((parts[2], self._type(parts[1])))
        return type(name, (ctypes.Structure,), {"_fields_": fields})

    def _find(self, pattern: str) -> str:
        if not (found := re.search(pattern, self._text)):
            raise LookupError(f"nothing matches {pattern}")
        return found[1]
