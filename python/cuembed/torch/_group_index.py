"""Group select and add, with autograd."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from .._ops import group_index as _group_index
from ._autograd.differentiable import check_tensors, define_operator, needs_grad
from ._autograd.dispatch import is_direct
from ._lookup.gradients import wide_type
from ._private import foreach_zero
from ._sharding.shard import refuse_shard


def _members(operation: str, name: str, given: Iterable[Tensor]) -> list[Tensor]:
    tensors = _group_index.members(operation, name, given)
    check_tensors(
        operation, **{f"{name}[{i}]": t for i, t in enumerate(tensors) if not isinstance(t, Tensor)}
    )
    return tensors


def group_index_select(inputs: Iterable[Tensor], indices: Iterable[Tensor]) -> list[Tensor]:
    """`cuembed.group_index_select`, with dense gradients for the inputs."""
    name = "group_index_select"
    tables = _members(name, "inputs", inputs)
    for table in tables:
        refuse_shard(name, table)
    rows = _members(name, "indices", indices)
    if tables and rows and not is_direct(tables[0], rows[0]):
        return list(_SELECT(tables, rows))
    if needs_grad(tables):
        return list(CuembedGroupIndexSelect.apply(rows, *tables))
    return _group_index.group_index_select(tables, rows)


def _select_shapes(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    pairs = zip(inputs, indices, strict=True)
    return [table.new_empty((rows.shape[0], table.shape[1])) for table, rows in pairs]


def _scatter(values: list[Tensor], indices: list[Tensor], num_rows: list[int]) -> list[Tensor]:
    sums = _scatter_shapes(values, indices, num_rows)
    foreach_zero(sums)
    _group_index.add_onto_zeros(sums, indices, values)
    return sums


def _scatter_shapes(values: list[Tensor], indices: Any, num_rows: list[int]) -> list[Tensor]:
    pairs = zip(values, num_rows, strict=True)
    return [added.new_empty((rows, added.shape[1])) for added, rows in pairs]


def _save_indices(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.num_rows = [table.shape[0] for table in inputs[0]]
    ctx.save_for_backward(*inputs[1])


def _where_needed(
    needed: Sequence[bool], operation: Any, grads: Sequence[Any], *others: Sequence[Any]
) -> list[Tensor | None]:
    """Runs a group operation on the members whose output has a gradient and input needs one."""
    chosen = [i for i, grad in enumerate(grads) if needed[i] and grad is not None]
    arguments = ([column[i] for i in chosen] for column in (grads, *others))
    results = dict(zip(chosen, operation(*arguments), strict=True)) if chosen else {}
    return [results.get(i) for i in range(len(grads))]


def _select_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    needed, indices = ctx.needs_input_grad[0], ctx.saved_tensors
    return _where_needed(needed, _scatter_gradients, grads, indices, ctx.num_rows), [None] * len(
        grads
    )


def _scatter_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    of_values = _where_needed(ctx.needs_input_grad[0], _select_gradients, grads, ctx.saved_tensors)
    return of_values, [None] * len(grads), None


def _select_gradients(grads: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    return group_index_select([grad.contiguous() for grad in grads], indices)


def _scatter_gradients(grads: list[Tensor], indices: list[Tensor], rows: list[int]) -> list[Tensor]:
    is_plain = is_direct(grads[0], indices[0]) and not needs_grad(grads)
    return (_scatter if is_plain else _SCATTER)(grads, indices, rows)


_SELECT = define_operator(
    "group_index_select",
    "(Tensor[] inputs, Tensor[] indices) -> Tensor[]",
    _group_index.group_index_select,
    _select_shapes,
    _save_indices,
    _select_backward,
)
_SCATTER = define_operator(
    "group_index_scatter",
    "(Tensor[] values, Tensor[] indices, SymInt[] num_rows) -> Tensor[]",
    _scatter,
    _scatter_shapes,
    _save_indices,
    _scatter_backward,
)
_ADD = custom_op(
    "cuembed::group_index_add_",
    mutates_args=("targets",),
    schema="(Tensor(a!)[] targets, Tensor[] indices, Tensor[] values) -> ()",
)(_group_index.group_index_add)


class CuembedGroupIndexSelect(torch.autograd.Function):
    """Takes the indices, and then all the inputs. It needs a third of the operator's host time."""

    @staticmethod
    def forward(ctx: Any, indices: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        outs = _group_index.group_index_select(inputs, indices)
        _save_indices(ctx, (inputs, indices), outs)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        needed, indices = ctx.needs_input_grad[1:], ctx.saved_tensors
        return None, *_where_needed(needed, _scatter_gradients, grads, indices, ctx.num_rows)


class CuembedGroupIndexAdd(torch.autograd.Function):
    """Takes the indices, then all the targets, and then all the values."""

    @staticmethod
    def forward(ctx: Any, indices: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        targets = tensors[: len(indices)]
        _group_index.group_index_add(targets, indices, tensors[len(indices) :])
        ctx.mark_dirty(*targets)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*indices)
        return targets

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad[1 + len(grads) :]
        return None, *grads, *_where_needed(needed, _select_gradients, grads, ctx.saved_tensors)


def group_index_add(
    targets: Iterable[Tensor], indices: Iterable[Tensor], values: Iterable[Tensor]
) -> None:
    """`cuembed.group_index_add`, which autograd records as it does `Tensor.index_add_`."""
    name = "group_index_add"
    tables = _members(name, "targets", targets)
    rows = _members(name, "indices", indices)
    added = _members(name, "values", values)
    if not len(tables) == len(rows) == len(added):
        raise ValueError(
            f"{name}: targets, indices and values have {len(tables)}, {len(rows)} and "
            f"{len(added)} entries, expected the same number"
        )
    is_eager = not tables or is_direct(tables[0], rows[0])
    if not needs_grad(tables + added):
        (_group_index.group_index_add if is_eager else _ADD)(tables, rows, added)
        return
    for i, (table, sums) in enumerate(zip(tables, added, strict=True)):
        # Autograd's own refusal would come after the write.
        base = table._base if is_eager and table._base is not None else table
        if is_eager and base.is_leaf and base.requires_grad:
            raise RuntimeError(
                f"{name}: targets[{i}] is a leaf that requires grad, or a view of one, and cannot "
                "be changed in place; call this under torch.no_grad()"
            )
        if table.dim() != 2 or table.shape[1:] != sums.shape[1:]:
            raise ValueError(
                f"{name}: targets[{i}] has shape {tuple(table.shape)} and values[{i}] "
                f"{tuple(sums.shape)}, expected two axes and one width"
            )
    if is_eager and all(table._base is None for table in tables):
        CuembedGroupIndexAdd.apply(rows, *tables, *added)
        return
    # Autograd lets no operator write in place, and no function write to several views.
    wide = [sums.to(wide_type(sums.dtype)) for sums in added]
    num_rows = [table.shape[0] for table in tables]
    for table, sums in zip(tables, _SCATTER(wide, rows, num_rows), strict=True):
        table.add_(sums)
