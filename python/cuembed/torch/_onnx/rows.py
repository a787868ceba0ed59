"""Reads the rows of a plain or a quantized table. Packed rows stay packed in the file."""

import torch
from torch import Tensor
from torch.nn import functional

from .._tables.memoryless import has_no_memory
from .._tables.wrapped import QuantizedWeight, WrappedWeight

_FLOAT8 = {"fp8_e4m3": (4, 3), "fp8_e5m2": (5, 2)}


def check_exportable(table: Tensor) -> None:
    if isinstance(table, WrappedWeight):
        noun = None if type(table) is QuantizedWeight else table._noun
        noun = "a table with raw ids" if table._has_raw_ids else noun
    else:
        noun = "a cached table" if has_no_memory(table) else None
    if noun is not None:
        raise NotImplementedError(
            f"{noun} cannot be exported to ONNX, whose tables are plain arrays with a row for each "
            "index; put its rows in a plain module, and export that"
        )


def read_rows(table: Tensor, indices: Tensor) -> Tensor:
    """A quantized table's rows come as float32."""
    # Gather would count a negative index from the end.
    indices = indices.masked_fill(indices < 0, torch.iinfo(torch.int64).max)
    if type(table) is not QuantizedWeight:
        return functional.embedding(indices, table)
    packed = functional.embedding(indices, table._inner).int()
    return _unpack(packed, table._format, int(table.shape[1]))


def _unpack(packed: Tensor, format: str, width: int) -> Tensor:
    if format == "int4":
        pairs, tail = packed[..., :-4], packed[..., -4:]
        halves = torch.cat([pairs & 15, _above(pairs, 4)], -1)
        columns = torch.arange(width, device=packed.device)
        codes = halves.index_select(-1, _above(columns, 1) + (columns & 1) * ((width + 1) // 2))
        scale, bias = _floats(tail[..., 1::2], tail[..., ::2], 5, 10).split(1, -1)
        return scale * codes + bias
    codes, tail = packed[..., :width], packed[..., width:]
    low = tail[..., ::4] + tail[..., 1::4] * 2**8 + tail[..., 2::4] * 2**16
    scale, bias = _floats(tail[..., 3::4], low, 8, 23).split(1, -1)
    if format == "int8":
        return scale * codes + bias
    return scale * _floats(codes, 0, *_FLOAT8[format])


def _above(numbers: Tensor, bits: int) -> Tensor:
    """Shifts right. ONNX's own shift takes only unsigned types."""
    return numbers.div(2**bits, rounding_mode="trunc")


def _floats(high: Tensor, low: Tensor | int, exponent_bits: int, fraction_bits: int) -> Tensor:
    """Finite floats from their highest byte and the bits below it. Few runtimes have a BitCast."""
    bits = (high & 127) * 2 ** (exponent_bits + fraction_bits - 7) + low
    exponent, fraction = _above(bits, fraction_bits), bits & (2**fraction_bits - 1)
    bias = 2 ** (exponent_bits - 1) - 1
    # A runtime's Pow need not be exact, but in float64 it rounds to the exact float32.
    every = torch.arange(2**exponent_bits, device=high.device).clamp(min=1) - bias
    power = torch.pow(2.0, every.double()).float()[exponent.long()]
    size = (fraction.float() * 2.0**-fraction_bits + (exponent > 0).float()) * power
    return torch.where(high > 127, -size, size)


def renormed(table: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """The table as `max_norm` leaves the rows that it reaches. A runtime computes this once."""
    norms = torch.linalg.vector_norm(table.float(), norm_type, dim=1, keepdim=True)
    return torch.where(norms > max_norm, table * (max_norm / (norms + 1e-7)).to(table.dtype), table)
