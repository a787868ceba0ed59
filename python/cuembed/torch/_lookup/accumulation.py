"""Adds up the gradients of several lookups of the same tables, as those of one larger lookup."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _core
from ..._frameworks import FRAMEWORKS
from ..._ops.transpose import Transposed
from .calls import TransposedLookup, transpose_rows
from .gradients import Gradients, wide_type

# Finding out whether the summed rows would be smaller needs a wait for the GPU. So it is only done
# for this many bytes, and when the lookups reach this count or a later power of two.
_LEAST_BYTES = 1 << 20
_LEAST_LOOKUPS = 4
# What a transpose keeps for each entry, at the least.
_ENTRY_BYTES = 8


def combined(lookups: Sequence[Gradients]) -> Gradients | None:
    """The sum, with no wait for the GPU, or None if the lookups cannot be taken as one."""
    if len(lookups) == 1:
        return lookups[0]
    return _with_outputs(lookups, _merged(lookups)) if _can_merge(lookups) else None


def shrunk(lookups: Sequence[Gradients]) -> Gradients | None:
    """The sum as a lookup that names each row once, or None unless that halves the memory."""
    count = sum(each.count for each in lookups)
    if count < _LEAST_LOOKUPS or count.bit_count() != 1 or not _can_merge(lookups):
        return None
    # A lookup of the sums would take row numbers for ids.
    if lookups[0].transposed.dynamic:
        return None
    held = sum(each.grad_output.nbytes + _ENTRY_BYTES * each.transposed.nnz for each in lookups)
    if held < _LEAST_BYTES:
        return None
    transposed, first = _merged(lookups), lookups[0].grad_output
    rows = _core.most_rows(FRAMEWORKS, transposed.t._bound)
    keys = transposed.num_keys()
    # A pooled output has the keys side by side, and an unpooled one has a row for each.
    is_unpooled = transposed.table_set and not transposed.table_set.is_pooled
    width = first.shape[-1] * (keys if is_unpooled else 1)
    row_bytes = width * wide_type(first.dtype).itemsize + _ENTRY_BYTES * keys
    # A bad batch keeps its transpose, whose mark stops the update.
    if rows is None or 2 * rows * row_bytes > held:
        return None
    return _summed(_with_outputs(lookups, transposed), max(rows, 1))


def _can_merge(lookups: Sequence[Gradients]) -> bool:
    def kind(each: Gradients) -> tuple[object, ...]:
        own, output = each.transposed, each.grad_output
        return own.table_set or own.num_rows()[0], output.shape[-1], output.device

    all_of = [each.transposed for each in lookups]
    if len(set(map(kind, lookups))) != 1 or any(t.has_winners or t.unweighted for t in all_of):
        return False
    bags = all_of[0].num_keys() * sum(len(_as_matrix(each.grad_output)) for each in lookups)
    return max(bags, sum(t.nnz for t in all_of)) < 2**31 - 1


def _merged(lookups: Sequence[Gradients]) -> TransposedLookup:
    all_of = [each.transposed for each in lookups]
    table_set = all_of[0].table_set
    is_double = any(each.grad_output.dtype is torch.float64 for each in lookups)
    dtype = "float64" if is_double else "float32"
    bound = table_set.bound if table_set else None
    t = _core.merged(FRAMEWORKS, bound, [own.t._bound for own in all_of], dtype)
    is_weighted = any(own.is_weighted or own.factor is not None for own in all_of)
    facts = sum(own.nnz for own in all_of), is_weighted, table_set
    return TransposedLookup(Transposed(t), *facts, dynamic=all_of[0].dynamic)


def _as_matrix(grad_output: Tensor) -> Tensor:
    return grad_output.reshape(-1, grad_output.shape[-1])


def _with_outputs(lookups: Sequence[Gradients], transposed: TransposedLookup) -> Gradients:
    outputs = torch.cat([_as_matrix(each.grad_output) for each in lookups])
    return Gradients(outputs, transposed, sum(each.count for each in lookups))


def _summed(gradients: Gradients, rows: int) -> Gradients:
    """Bag i of a table's first feature is its distinct row number i, with that row's gradient."""
    grads, table_set = gradients.padded_sums(rows), gradients.transposed.table_set
    if table_set is None:
        t = transpose_rows(grads[0].rows, grads[0].shape[0])
        return Gradients(grads[0].values, TransposedLookup(t, rows))
    unlisted = {table: grad.rows for table, grad in enumerate(grads)}
    absent = torch.full_like(grads[0].rows, -1)
    tables = [table_set.features[feature] if feature >= 0 else -1 for feature in table_set.order]
    if table_set.is_pooled:
        values = torch.cat([grads[table].values for table in table_set.features], 1)
    else:
        values = torch.cat([grads[table].values for table in tables])
    indices = torch.stack([unlisted.pop(table, absent) for table in tables]).unsqueeze(-1)
    batch = indices, None, None, None, -1, None, None, False, False
    t = Transposed(_core.transpose(FRAMEWORKS, table_set.bound, batch, None))
    return Gradients(values, TransposedLookup(t, indices.numel(), False, table_set))
