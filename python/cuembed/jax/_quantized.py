"""`cuembed.QuantizedTable` as a pytree, whose one leaf is its packed rows."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._tables.quantized import Quantization, QuantizedTable
from .._types import Array

_Static = tuple[Quantization, int]


def _refuse_ids(subject: str, table: QuantizedTable) -> None:
    if table.ids is not None:
        raise TypeError(
            f"{subject}: this quantized table is looked up by raw ids, as a DynamicTable is, but "
            "JAX takes only numbered rows; use cuembed.forward"
        )


def _flatten(table: QuantizedTable) -> tuple[list[tuple[Any, Array]], _Static]:
    _refuse_ids("cuembed.jax", table)
    return [(jax.tree_util.GetAttrKey("data"), table.data)], (table.format, table.shape[1])


def _unflatten(static: _Static, leaves: Iterable[Any]) -> QuantizedTable:
    """This checks nothing, since JAX puts tracers and placeholders in the place of a leaf."""
    (data,), (format, width) = leaves, static
    table = object.__new__(QuantizedTable)
    table._described, table._ids = (data, format, width), None
    table._shape = (0, 0, *getattr(data, "shape", ()))[-2], width
    return table


jax.tree_util.register_pytree_with_keys(QuantizedTable, _flatten, _unflatten)


def read_quantized(operation: str, table: QuantizedTable) -> QuantizedTable:
    """The table with its rows on the device. A tree map may have put anything in their place."""
    _refuse_ids(operation, table)
    data, row_bytes = table.data, table.row_bytes(table.shape[1], table.format)
    if not isinstance(data, jax.Array | np.ndarray):
        raise TypeError(
            f"{operation}: the quantized table's data has type {type(data).__name__}, expected a "
            "JAX or NumPy array"
        )
    if data.dtype != np.uint8 or data.shape[1:] != (row_bytes,):
        raise ValueError(
            f"{operation}: the quantized table's data is {data.dtype}{list(data.shape)}, expected "
            f"uint8[rows, {row_bytes}]"
        )
    return table if isinstance(data, jax.Array) else jax.tree.map(jnp.asarray, table)


def refuse_quantized(subject: str, tables: Any) -> None:
    """For whatever needs a gradient. `tables` is one table, or a tuple of them."""
    is_set = isinstance(tables, tuple)
    if any(isinstance(table, QuantizedTable) for table in (tables if is_set else [tables])):
        raise TypeError(
            f"{subject}: {'a set with ' if is_set else ''}a quantized table is only for lookups, "
            "and has no gradient or update, nor have its weights; train the table's dequantize(), "
            "or put jax.lax.stop_gradient around the lookup's arguments"
        )
