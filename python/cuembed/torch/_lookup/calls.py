"""A lookup, its transpose and its weights' gradient, as calls of cuembed on real tensors.

The bindings take a lone table or a table set in the same call, so these go to them directly.
"""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._arguments import OPEN_END, dtype_name
from ..._frameworks import FRAMEWORKS
from ..._ops.transpose import Transposed, transpose
from .._tables.sets import BoundSet, bind
from .._tables.wrapped import DynamicWeight, WrappedWeight, bound_table
from .._tables.wrapped.dynamic import MOST_ROWS


class Admitting(NamedTuple):
    """The dynamic tables of a set that admit ids, and how many indices each key of the batch has.

    Without those counts, every table must keep room for the whole batch or wait for the GPU.
    """

    tables: tuple[int, ...]
    lengths: Sequence[int]


class Lookup(NamedTuple):
    """A lookup's arguments, other than its tables. The operators take them in this order."""

    indices: Tensor
    # They include the end of the last bag, unless `partial` says otherwise.
    offsets: Tensor | None
    weights: Tensor | None
    # For a table set, this is from `describe_set`.
    mode: Any
    # In "concat" that row is read like any other, and only gets no gradient. A raw id is absent.
    padding_idx: int | None = None
    scale_grad_by_freq: bool = False
    sparse: bool = False
    # The table of each feature of a table set, and None for a lone table. An eager call may give
    # the `BoundSet` itself, if it has just checked that.
    features: Any = None
    # Whether the offsets may end before the indices do. An eager call may give `ONLY_STARTS`.
    partial: Any = False
    nan_if_bad: bool = False
    # The indices of the dynamic tables that take in the batch's new ids, if any do. An eager
    # call may give an `Admitting`.
    admitting: Any = None

    def batch(
        self, mode: Any, weights: Tensor | None, padding_idx: int | None, nan_if_bad: bool = False
    ) -> Any:
        """The bags as the bindings take them."""
        partial = OPEN_END if self.partial is True else self.partial
        return (
            self.indices,
            self.offsets,
            mode,
            weights,
            padding_idx,
            None,
            None,
            partial,
            nan_if_bad,
        )


_NO_TABLES: Mapping[int, Any] = MappingProxyType({})


class TransposedLookup(NamedTuple):
    """A lookup's `Transposed`, and the rest of what its tables' gradients need."""

    t: Transposed
    nnz: int
    is_weighted: bool = False
    table_set: BoundSet | None = None
    # For `scale_grad_by_freq`: the transpose without weights, which counts each row's entries.
    unweighted: Transposed | None = None
    # Whether some bags were pooled by "max".
    has_winners: bool = False
    # The float64 number by which `t` multiplies the gradient, if it has been scaled.
    factor: Tensor | None = None
    # The dynamic tables by their indices. Their weights would form a cycle through `.grad`.
    dynamic: Mapping[int, Any] = _NO_TABLES

    def num_rows(self) -> list[int]:
        """The row count of each table."""
        if self.table_set:
            return self.table_set.num_rows
        return [MOST_ROWS if self.dynamic else self.t.num_rows]

    def num_keys(self) -> int:
        """How many keys the batch has, which is 1 for a lone table."""
        return len(self.table_set.order) if self.table_set else 1


# These take all the fields as one tuple. Unlike the classes themselves, they run no Python code.
new_lookup = functools.partial(tuple.__new__, Lookup)
_new_transposed = functools.partial(tuple.__new__, TransposedLookup)


def look_up(
    tables: Sequence[Tensor],
    lookup: Lookup,
    with_transpose: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, TransposedLookup | None]:
    indices, _, weights, mode, padding_idx, by_freq, _, features, _, nan, admitting = lookup
    admitting, lengths = admitting if type(admitting) is Admitting else (admitting, None)
    table_set, dynamic = None, _NO_TABLES
    source: Any = tables[0]
    skipped = None if mode == "concat" else padding_idx
    # One call makes both results, unless the transpose has other entries than the lookup.
    at_once = with_transpose and not by_freq
    if features is not None:
        source = (table_set := bind(tables, features, mode)).for_lookups
        at_once = at_once and source is table_set.bound
        out_dtype = out_dtype or table_set.out_dtype
        if (dynamic := table_set.dynamic) and (at_once or admitting):
            source = table_set.admitting(admitting)
    elif isinstance(weight := source, WrappedWeight):
        source, skipped = weight.table, padding_idx if weight._has_raw_ids else skipped
        out_dtype = out_dtype or (weight._format and weight.dtype)
        if type(weight) is DynamicWeight:
            dynamic = {0: source}
            source = source._frozen() if at_once and not admitting else source
        source = source._bound
    at_once = at_once and skipped is padding_idx
    # The bindings admit ids only in a lookup that also sorts them.
    sorts = at_once or bool(admitting)
    nan = not sorts and (nan or torch.is_inference_mode_enabled())
    dtype = out_dtype and dtype_name(out_dtype)
    batch = lookup.batch(mode, weights, skipped, nan)
    if lengths is not None:
        batch += (lengths,)
    result = _core.forward(FRAMEWORKS, source, batch, None, dtype, None, sorts, None)
    if at_once:
        facts = indices.numel(), weights is not None, table_set, None, "max" in mode, None, dynamic
        return result[0], _new_transposed((Transposed(result[1]), *facts))
    result = result[0] if sorts else result
    # Only a lookup that sorts finds the winners of "max", and a set with a quantized table cannot.
    if not with_transpose or "max" in mode:
        return result, None
    return result, transpose_lookup(tables, tables[0].shape[0], lookup)


def cut(out: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """An unpooled output's rows for each key. Unlike views, each may be changed in place."""
    return out.unsafe_split_with_sizes(sizes)


def serve(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    mode: str,
    partial: Any,
    nan_if_bad: bool,
) -> Tensor:
    """`look_up` without grad, padding or weights, in a plain table, where each call counts."""
    nan = nan_if_bad or torch.is_inference_mode_enabled()
    partial = OPEN_END if partial is True else partial
    batch = indices, offsets, mode, None, None, None, None, partial, nan
    return _core.forward(FRAMEWORKS, table, batch, None, None, None, False, None)


def transpose_lookup(tables: Sequence[Tensor], num_rows: int, lookup: Lookup) -> Any:
    """`num_rows` is a lone table's. A plain table and a bound set need `tables` only for "max"."""
    indices, _, weights, mode, padding_idx, by_freq, _, features, *_ = lookup
    if "max" in mode:
        if (transposed := look_up(tables, lookup, with_transpose=True)[1]) is None:
            raise NotImplementedError(
                "a collection with a quantized table and a feature of mode 'max' has no gradient; "
                "put the tables that are to be trained in a collection of their own"
            )
        return transposed
    table_set = None if features is None else bind(tables, features, mode)
    source: Any = table_set.bound if table_set else num_rows
    dynamic = table_set.dynamic if table_set else _NO_TABLES
    if not table_set and tables and type(tables[0]) is DynamicWeight:
        source, dynamic = bound_table(tables[0]), {0: tables[0].table}

    def sort(mode: str, weights: Tensor | None) -> Transposed:
        batch = lookup.batch(mode, weights, padding_idx)
        return Transposed(_core.transpose(FRAMEWORKS, source, batch, None))

    t, unweighted = sort(mode, weights), None
    if by_freq:
        unweighted = t if weights is None and mode != "mean" else sort("sum", None)
    facts = indices.numel(), weights is not None, table_set, unweighted
    return TransposedLookup(t, *facts, dynamic=dynamic)


def transpose_rows(rows: Tensor, num_rows: int) -> Transposed:
    """The transpose of a plain lookup of `rows`, in which -1 is absent."""
    return transpose(rows, num_rows=num_rows, mode="concat", padding_idx=-1)


def weights_gradient(grad_output: Tensor, tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    mode, features = lookup.mode, lookup.features
    table_set = None if features is None else bind(tables, features, mode)
    source = table_set.for_lookups if table_set else bound_table(tables[0])
    batch = lookup.batch(mode, lookup.weights, lookup.padding_idx)
    return _core.weights_grad(FRAMEWORKS, grad_output, source, batch, None)
