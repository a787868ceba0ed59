"""Checks and converts what users pass, while JAX traces."""

import math
import operator
from typing import Any, NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from .._frameworks.host import FLOAT_TYPES, narrow, to_host
from .._types import Array

# In the order of `cuembed::Mode`, as FLOAT_TYPES is in that of `cuembed::DType`.
MODES = ("sum", "mean", "max", "concat")
LOOKUP = "embedding_bag"


class Options(NamedTuple):
    mode: str
    padding_idx: int | None
    partial: bool
    # Whether the caller has asked for the transpose, which only an update needs.
    is_training: bool = False


class Bags(NamedTuple):
    indices: Array
    offsets: Array | None
    weights: Array | None

    def leading_shape(self, mode: str) -> tuple[int, ...]:
        if self.offsets is not None:
            return (self.offsets.shape[0] - 1,)
        return tuple(self.indices.shape if mode == "concat" else self.indices.shape[:-1])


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

    @classmethod
    def of(cls, table: Array, bags: Bags, options: Options) -> "Problem":
        return cls(
            mode=MODES.index(options.mode),
            table_type=float_code(table.dtype),
            rows=table.shape[0],
            width=table.shape[1],
            nnz=bags.indices.size,
            batch=math.prod(bags.leading_shape(options.mode)),
            has_offsets=bags.offsets is not None,
            partial=options.partial,
            weights_type=-1 if bags.weights is None else float_code(bags.weights.dtype),
            has_padding=options.padding_idx is not None,
            padding_idx=options.padding_idx or 0,
        )


def float_code(dtype: Any) -> int:
    return FLOAT_TYPES.index(dtype.name)


def read_table(operation: str, table: Any) -> Array:
    """A NumPy table, as from a restored checkpoint, goes to the device as for any JAX function."""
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
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"{LOOKUP}: mode is {mode!r}, expected one of {MODES}")
    indices = _read_integers("indices", indices)
    padding = _read_padding(padding_idx, indices.dtype)
    bags = Bags(
        _signed(indices),
        None if offsets is None else _signed(_read_integers("offsets", offsets)),
        None if weights is None else read_floats(LOOKUP, "weights", weights),
    )
    options = Options(mode, padding, bool(partial))
    if problem := _shape_problem(bags, options):
        raise ValueError(f"{LOOKUP}: {problem}")
    return bags, options


def _shape_problem(bags: Bags, options: Options) -> str | None:
    indices, offsets, weights = bags
    if weights is not None and options.mode == "max":
        return "mode max takes no weights"
    if weights is not None and weights.shape != indices.shape:
        return f"weights has shape {weights.shape}, expected the indices' {indices.shape}"
    if offsets is None:
        if options.partial:
            return "partial applies only to bags with offsets"
        if indices.ndim < 2 and options.mode != "concat":
            return (
                f"indices has shape {indices.shape} and nothing cuts it into bags: give offsets, "
                "or indices of shape (batch, hotness), such as indices[None] for one bag; for a "
                "plain lookup use mode 'concat'"
            )
    elif options.mode == "concat":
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


def _read_integers(name: str, given: Any) -> Array:
    array = given if isinstance(given, jax.Array) else _from_host(LOOKUP, name, given, True)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{LOOKUP}: {name} has type {array.dtype}, expected integers")
    return array


def _signed_type(dtype: Any) -> Any:
    if dtype.itemsize < 4 or dtype == np.int32:
        return np.dtype(np.int32)
    return jax.dtypes.canonicalize_dtype(np.int64)


def _signed(array: Array) -> Array:
    """An unsigned entry that no signed type can hold turns negative, and so is out of range."""
    return array.astype(_signed_type(array.dtype))


def _read_padding(given: Any, index_type: Any) -> int | None:
    """The padding index as the kernels see it among signed indices, or None if none equals it."""
    if given is None:
        return None
    if isinstance(given, bool | jax.core.Tracer) or not isinstance(given, SupportsIndex):
        raise TypeError(
            f"{LOOKUP}: padding_idx has type {type(given).__name__}, expected an integer that is "
            "known while tracing: under jit, make it a static argument"
        )
    value, limits = operator.index(given), jnp.iinfo(index_type)
    if not limits.min <= value <= limits.max:
        return None
    return int(np.array(value, index_type).astype(_signed_type(index_type)))
