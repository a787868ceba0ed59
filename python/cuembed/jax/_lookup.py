"""The public lookup."""

from functools import partial as bind
from typing import Any, Literal, SupportsIndex, overload

import jax

from .._types import Array, ArrayLike, Mode
from . import _batching, _gradients
from ._arguments import LOOKUP, Bags, Options, Tables, read_bags, read_table
from ._calls import Transposed
from ._xla.sharding import vary_alike


@overload
def embedding_bag(
    table: Array,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode,
    weights: ArrayLike | None = None,
    padding_idx: SupportsIndex | None = None,
    partial: bool = False,
    return_transpose: Literal[False] = False,
) -> Array: ...


@overload
def embedding_bag(
    table: Array,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode,
    weights: ArrayLike | None = None,
    padding_idx: SupportsIndex | None = None,
    partial: bool = False,
    return_transpose: Literal[True],
) -> tuple[Array, Transposed]: ...


def embedding_bag(
    table: Array,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode,
    weights: ArrayLike | None = None,
    padding_idx: SupportsIndex | None = None,
    partial: bool = False,
    return_transpose: bool = False,
) -> Any:
    """Looks rows up in a table and pools them, as `cuembed.forward` does, inside a JAX program.

    `jax.grad` reaches `table` and `weights`. There is no forward-mode or second derivative.

    A bad index or offset never fails a training program, which is one that returns the transpose
    or is donated an array. There the entry counts as absent, the error is printed, and
    `cuembed.synchronize()` raises it. Any other program fails on the CPU. On the GPU the entry
    counts as absent, and the error comes from a later lookup or from `cuembed.synchronize()`.

    Args:
        table: `[rows, width]` of float32, float16, bfloat16 or float64. As for any JAX function, a
            NumPy array is sent to the device by each call. Or a `cuembed.QuantizedTable`, which
            counts as float32, and allows no gradient or transpose.
        indices: `[..., hotness]`, whose last axis is pooled, or `[nnz]` with `offsets`. For
            `"concat"`, any shape.
        offsets: `[batch + 1]`, from 0 to `nnz`, never falling.
        mode: `"sum"`, `"mean"`, `"max"`, or `"concat"` for the plain lookup.
        weights: One for each index. A mean divides by their total; max takes none.
        padding_idx: Indices equal to this count as absent. It is compared as given, so -1 works.
        partial: Lets the offsets cover only part of `indices`, so that batches of any length can
            share one shape and one compiled program.
        return_transpose: Also returns what the optimizers of `cuembed.jax.optim` need.

    Returns:
        `[..., width]` in the table's type, or that and a `Transposed`.
    """
    table = read_table(LOOKUP, table)
    bags, options = read_bags(indices, offsets, mode, weights, padding_idx, partial)
    return look_up(table, bags, options._replace(is_training=bool(return_transpose)))


@bind(jax.jit, static_argnums=2, inline=True)
def look_up(tables: Tables, bags: Bags, options: Options) -> Any:
    arrays, tree = jax.tree.flatten((tables, bags))
    tables, bags = tree.unflatten(vary_alike(arrays, arrays))
    if options.is_training:
        return _gradients.look_up(options, tables, bags)
    return _batching.look_up(tables, bags, options)
