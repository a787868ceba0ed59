"""Checks and converts what users pass, while JAX traces."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from .._frameworks.host import FLOAT_TYPES, narrow, to_host
from .._tables.base import WrappedTable
from .._tables.quantized import Quantization, QuantizedTable
from .._types import Array
from ._quantized import read_quantized

# In the order of `cuembed::Mode`, as FLOAT_TYPES is in that of `cuembed::DType`.
MODES = ("sum", "mean", "max", "concat")
LOOKUP = "embedding_bag"


# A lone table, or a tuple of those of a set.
Tables: TypeAlias = Any


class SetLayout(NamedTuple):
    # Each feature's table and mode.
    features: tuple[tuple[int, str], ...]
    # Each table's own padding index.
    padding: tuple[int | None, ...]

    def mode(self) -> str:
        """The mode that decides what a batch may hold."""
        modes = [mode for _, mode in self.features]
        return "max" if "max" in modes else modes[0]


class Options(NamedTuple):
    mode: str
    padding_idx: int | None
    partial: bool
    # Whether the caller has asked for the transpose, which only an update needs.
    is_training: bool = False
    # None for a lone table.
    layout: SetLayout | None = None


class Bags(NamedTuple):
    indices: Array
    offsets: Array | None
    weights: Array | None

    def leading_shape(self, options: Options) -> tuple[int, ...]:
        """That of the bags. To a lone table's concat, each index is one."""
        if self.offsets is not None:
            return (self.offsets.shape[0] - 1,)
        is_plain = options.mode == "concat" and options.layout is None
        return tuple(self.indices.shape if is_plain else self.indices.shape[:-1])


def output_type(tables: Tables, bags: Bags, options: Options) -> jax.ShapeDtypeStruct:
    leading = bags.leading_shape(options)
    if options.layout is None:
        return jax.ShapeDtypeStruct((*leading, tables.shape[1]), _float_type(tables))
    widths = [tables[number].shape[1] for number, _ in options.layout.features]
    if options.mode == "concat":
        return jax.ShapeDtypeStruct((bags.indices.size, widths[0]), common_type(tables))
    batch = math.prod(leading) // len(widths)
    return jax.ShapeDtypeStruct((batch, sum(widths)), common_type(tables))


def _float_type(table: Array) -> Any:
    return np.dtype(np.float32) if isinstance(table, QuantizedTable) else table.dtype


def common_type(tables: Sequence[Array]) -> Any:
    """The narrowest float type that holds the numbers of every table."""
    types = set(map(_float_type, tables))
    if len(types) == 1:
        return types.pop()
    return np.dtype(np.float64 if np.dtype(np.float64) in types else np.float32)


class Problem(NamedTuple):
    """The shapes and types of a lookup, as bindings/xla/problem.hpp reads them."""

    mode: int
    table_type: int
    rows: int
    width: int
    nnz: int
    batch: int
    has_offsets: bool
    partial: bool
    weights_type: int
    has_padding: bool
    padding_idx: int
    # These two are empty for a lone table. Of a set, the fields above describe the first table.
    # Each table's type, rows, width, `has_padding` and `padding_idx`.
    tables: tuple[tuple[int, ...], ...] = ()
    # Each feature's table and mode.
    features: tuple[tuple[int, int], ...] = ()

    def table_types(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((rows, width), jnp.dtype(FLOAT_TYPES[code]))
            for code, rows, width, *_ in self.tables or [(self.table_type, self.rows, self.width)]
        ]

    def numbers(self) -> dict[str, Any]:
        """The fields as the bindings take them, with the last two flat."""
        return self._asdict() | {
            "tables": [number for table in self.tables for number in table],
            "features": [number for feature in self.features for number in feature],
        }

    @classmethod
    def of(cls, tables: Tables, bags: Bags, options: Options) -> "Problem":
        table = tables if options.layout is None else tables[0]
        features, padding = options.layout or ((), ())
        return cls(
            tables=tuple(
                (_table_code(tables[i]), *tables[i].shape, int(index is not None), index or 0)
                for i, index in enumerate(padding)
            ),
            features=tuple((number, MODES.index(mode)) for number, mode in features),
            mode=MODES.index(options.mode),
            table_type=_table_code(table),
            rows=table.shape[0],
            width=table.shape[1],
            nnz=bags.indices.size,
            batch=math.prod(bags.leading_shape(options)),
            has_offsets=bags.offsets is not None,
            partial=options.partial,
            weights_type=-1 if bags.weights is None else float_code(bags.weights.dtype),
            has_padding=options.padding_idx is not None,
            padding_idx=options.padding_idx or 0,
        )


def float_code(dtype: Any) -> int:
    return FLOAT_TYPES.index(dtype.name)


def _table_code(table: Array) -> int:
    """The quantized formats count down from -1, in the order of `cuembed::Quantization`."""
    if isinstance(table, QuantizedTable):
        return -1 - get_args(Quantization).index(table.format)
    return float_code(table.dtype)


def read_table(operation: str, table: Any) -> Array:
    """A NumPy table, as from a restored checkpoint, goes to the device as for any JAX function."""
    if isinstance(table, QuantizedTable):
        return read_quantized(operation, table)
    if isinstance(table, WrappedTable):
        raise TypeError(
            f"{operation}: cuembed.jax does not take a {type(table).__name__}, which lookups "
            "change in place; use cuembed.forward, or give JAX its rows as a plain array"
        )
    if not isinstance(table, jax.Array | np.ndarray):
        raise TypeError(
            f"{operation}: table has type {type(table).__name__}, expected a JAX or NumPy array"
        )
    if table.dtype.name not in FLOAT_TYPES:
        raise TypeError(
            f"{operation}: table has type {table.dtype}, expected one of {', '.join(FLOAT_TYPES)}"
        )
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(
            f"{operation}: table has shape {table.shape}, expected (rows, width) with a width of 1 "
            "or more"
        )
    return table if isinstance(table, jax.Array) else jnp.asarray(table)


def read_floats(operation: str, name: str, given: Any) -> Array:
    array = given if isinstance(given, jax.Array) else _from_host(operation, name, given, False)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{operation}: {name} has type {array.dtype}, expected floats")
    return array if array.dtype.name in FLOAT_TYPES else array.astype(np.float32)


def read_bags(
    indices: Any, offsets: Any, mode: Any, weights: Any, padding_idx: Any, partial: Any
) -> tuple[Bags, Options]:
    """For a table set, `mode` is its `SetLayout`."""
    layout = mode if isinstance(mode, SetLayout) else None
    operation, mode = ("forward", layout.mode()) if layout else (LOOKUP, mode)
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"{operation}: mode is {mode!r}, expected one of {MODES}")
    indices = _read_integers(operation, "indices", indices)
    padding = _read_padding(operation, padding_idx, indices.dtype)
    if layout:
        if padding_idx is not None and any(own is not None for own in layout.padding):
            raise ValueError(
                "forward: the set's tables have their own padding_idx, so the call takes none"
            )
        own = (_read_padding(operation, index, indices.dtype) for index in layout.padding)
        layout = layout._replace(padding=tuple(own))
    bags = Bags(
        _signed(indices),
        None if offsets is None else read_indices(operation, "offsets", offsets),
        None if weights is None else read_floats(operation, "weights", weights),
    )
    options = Options(mode, padding, bool(partial), layout=layout)
    if problem := _shape_problem(bags, options) or _set_problem(bags, options):
        raise ValueError(f"{operation}: {problem}")
    return bags, options


def read_indices(operation: str, name: str, given: Any) -> Array:
    return _signed(_read_integers(operation, name, given))


def _set_problem(bags: Bags, options: Options) -> str | None:
    if options.layout is None:
        return None
    features, shape = len(options.layout.features), bags.indices.shape
    if bags.offsets is None and len(shape) != 2 and (len(shape) != 3 or shape[0] != features):
        return (
            f"indices has shape {shape}, expected ({features}, batch, hotness) or "
            f"({features} * batch, hotness) for the {features} features, or offsets with it"
        )
    if (count := math.prod(bags.leading_shape(options))) % features:
        return f"there are {count} bags, which is no multiple of the {features} features"
    return None


def _shape_problem(bags: Bags, options: Options) -> str | None:
    indices, offsets, weights = bags
    if weights is not None and options.mode == "max":
        return "mode max takes no weights"
    if weights is not None and weights.shape != indices.shape:
        return f"weights has shape {weights.shape}, expected the indices' {indices.shape}"
    if offsets is None:
        if options.partial:
            return "partial applies only to bags with offsets"
        if indices.ndim < 2 and options.mode != "concat" and options.layout is None:
            return (
                f"indices has shape {indices.shape} and nothing cuts it into bags: give offsets, "
                "or indices of shape (batch, hotness), such as indices[None] for one bag; for a "
                "plain lookup use mode 'concat'"
            )
    elif options.mode == "concat" and options.layout is None:
        return "mode concat pools nothing, so it takes no offsets"
    elif indices.ndim != 1:
        return f"indices has shape {indices.shape}, expected one axis with offsets"
    elif offsets.ndim != 1 or offsets.size == 0:
        return f"offsets has shape {offsets.shape}, expected one axis of batch + 1 entries from 0"
    return None


def _from_host(operation: str, name: str, given: Any, integers: bool) -> Array:
    """Refuses an integer that JAX's type cannot hold, where JAX itself would wrap it."""
    if any(isinstance(item, jax.core.Tracer) for item in jax.tree.leaves(given)):
        return jnp.asarray(given)
    try:
        host = to_host(given, integers)
        if integers:
            host = narrow(host, jax.dtypes.canonicalize_dtype(np.int64).type)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"{operation}: {name}: {error}") from None
    return jnp.asarray(host)


def _read_integers(operation: str, name: str, given: Any) -> Array:
    array = given if isinstance(given, jax.Array) else _from_host(operation, name, given, True)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{operation}: {name} has type {array.dtype}, expected integers")
    return array


def _signed_type(dtype: Any) -> Any:
    if dtype.itemsize < 4 or dtype == np.int32:
        return np.dtype(np.int32)
    return jax.dtypes.canonicalize_dtype(np.int64)


def _signed(array: Array) -> Array:
    """An unsigned entry that no signed type can hold turns negative, and so is out of range."""
    return array.astype(_signed_type(array.dtype))


def _read_padding(operation: str, given: Any, index_type: Any) -> int | None:
    """The padding index as the kernels see it among signed indices, or None if none equals it."""
    if given is None:
        return None
    if isinstance(given, bool | jax.core.Tracer) or not isinstance(given, SupportsIndex):
        raise TypeError(
            f"{operation}: padding_idx has type {type(given).__name__}, expected an integer that "
            "is known while tracing: under jit, make it a static argument"
        )
    value, limits = operator.index(given), jnp.iinfo(index_type)
    if not limits.min <= value <= limits.max:
        return None
    return int(np.array(value, index_type).astype(_signed_type(index_type)))
