"""The header of a safetensors file: its length, then JSON that says where each array lies.

The safetensors library cannot keep to a bound on memory. It writes only whole, contiguous host
arrays, maps all of a file to open it, and to read a slice either keeps the mapped pages or reads
the whole array. So the format is implemented here, and the tests compare it with the library.
"""

import json
import math
import os
import struct
from collections.abc import Mapping
from io import BufferedReader
from typing import Any, NamedTuple

METADATA = "__metadata__"

_LENGTH = struct.Struct("<Q")
_LONGEST = 100_000_000  # the format's own limit
_ALIGNMENT = 8
_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
    "uint8": "U8",
}
_TYPES = {code: dtype for dtype, code in _CODES.items()}


class Entry(NamedTuple):
    """An array, whose bytes are counted from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


def encode(metadata: Mapping[str, str], entries: Mapping[str, Entry]) -> bytes:
    fields = {METADATA: metadata} | {
        key: {"dtype": _CODES[dtype], "shape": shape, "data_offsets": span}
        for key, (dtype, shape, *span) in entries.items()
    }
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return _LENGTH.pack(len(text)) + text


def read(file: BufferedReader) -> tuple[dict[str, str], dict[str, Entry]]:
    """The metadata and the entries, which fill the rest of the file exactly."""
    size = os.fstat(file.fileno()).st_size
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size).ljust(_LENGTH.size, b"\0"))
    if length > _LONGEST or file.peek().lstrip()[:1] not in (b"{", b""):
        raise ValueError("the file is damaged or not safetensors: it starts with no header")
    expected_size = _LENGTH.size + length
    if size >= expected_size:
        try:
            fields = json.loads(file.read(length).decode())
            metadata = dict(fields.pop(METADATA, None) or {})
            entries = {key: _entry(key, field) for key, field in fields.items()}
            expected_size += _data_bytes(entries)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"the file is damaged or not safetensors: its header is unreadable ({error})"
            ) from None
    if size != expected_size:
        fault = "truncated" if size < expected_size else "damaged"
        raise ValueError(
            f"the file is {fault}: it has {size} bytes, but its header calls for {expected_size}"
        )
    return metadata, entries


def _entry(key: str, field: Mapping[str, Any]) -> Entry:
    code, shape, (start, stop) = field["dtype"], tuple(field["shape"]), field["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, stop - start)):
        raise ValueError(f"{key!r} has a bad shape or offsets")
    # An array of another type is never read, so its size need not be known.
    if code in _TYPES and 8 * (stop - start) != int(code.lstrip("BFIU")) * math.prod(shape):
        raise ValueError(f"the bytes of {key!r} do not fit its shape")
    return Entry(_TYPES.get(code, code), shape, start, stop)


def _data_bytes(entries: Mapping[str, Entry]) -> int:
    end = 0
    for start, stop in sorted((entry.start, entry.stop) for entry in entries.values()):
        if start != end:
            raise ValueError(f"its arrays overlap, or leave a gap, at byte {end}")
        end = stop
    return end
