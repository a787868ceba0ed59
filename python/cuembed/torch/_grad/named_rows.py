"""Element-wise operations and reductions that work on the named rows, as if on the dense gradient.

Each returns None where it cannot, and the caller then makes a dense copy for the one operation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._lookup.gradients import is_capturing
from .values import Layout, Rows, Sum, any_faulty, spread, summed, take

aten = torch.ops.aten

# In these reductions, one row can stand for all the rows that are not named.
_EXTREMES = (aten.amax, aten.amin, aten.any, aten.all, aten.max, aten.min)
_SUMS = (aten.sum, aten.nansum, aten.count_nonzero)
_MOMENTS = (aten.mean, aten.var, aten.std)
REDUCTIONS = (*_EXTREMES, *_SUMS, *_MOMENTS, aten.linalg_vector_norm)


class Operand(NamedTuple):
    """A queued gradient among an operation's arguments."""

    value: Sum
    layout: Layout


def map_elements(func: Any, args: Sequence[Any], options: dict[str, Any]) -> Sum | None:
    """Runs an element-wise operation. A row is named in the result if it is in any operand."""
    operands = [arg for arg in args if isinstance(arg, Operand)]
    others = [arg for arg in (*args, *options.values()) if isinstance(arg, Tensor)]
    layout = operands[0].layout
    if any(operand.layout.shape != layout.shape for operand in operands):
        return None
    if others and _only_scales(func, args, operands[0], others[0]):
        own = summed(*operands[0])
        factor = others[0].expand(layout.shape)[own.rows] if others[0].dim() else others[0]
        return Sum((own._replace(values=func(own.values, factor)),))
    sums = [summed(*operand) for operand in operands]
    has_same_rows = all(each.rows is sums[0].rows for each in sums)
    needs_wait = not has_same_rows or any(other.is_cuda for other in others)
    if any(other.dim() for other in others) or (needs_wait and is_capturing(sums[0].values)):
        return None
    rows, columns = sums[0].rows, [each.values for each in sums]
    if not has_same_rows:
        rows = torch.cat([each.rows for each in sums]).unique()
        rows = rows[rows >= 0]
        columns = [
            take(Sum((each,), value.rest), own, rows, each.values.dtype)
            for each, (value, own) in zip(sums, operands, strict=True)
        ]
    rests = [
        torch.full((1,), operand.value.rest, dtype=values.dtype, device="cpu")
        for operand, values in zip(operands, columns, strict=True)
    ]
    on_host = [arg.cpu() if isinstance(arg, Tensor) else arg for arg in args]
    rest = func(*_with_operands(on_host, rests), **options).item()
    values = func(*_with_operands(args, columns), **options)
    return Sum((Rows(rows, values, any_faulty([each.faulty for each in sums])),), rest)


def _only_scales(func: Any, args: Sequence[Any], operand: Operand, other: Tensor) -> bool:
    """Whether it multiplies or divides by `other`. Unnamed rows then stay zero, even for inf."""
    shape = operand.layout.shape
    if operand.value.rest != 0 or other.layout != torch.strided or other.dim() > 2:
        return False
    if func is aten.mul.Tensor:
        return all(n in (1, full) for n, full in zip(other.shape[::-1], shape[::-1], strict=False))
    return func is aten.div.Tensor and args[0] is operand and other.dim() == 0


def _with_operands(args: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if isinstance(arg, Operand) else arg for arg in args]


def reduce(func: Any, operand: Operand, options: dict[str, Any]) -> Any:
    """`options` has the other arguments by name."""
    (value, layout), kind = operand, func.overloadpacket
    dim = options.get("dim")
    axes = set([dim] if isinstance(dim, int) else dim or (0, 1))
    if 0 in layout.shape or not axes <= {-2, -1, 0, 1}:
        return None
    # These would depend on a count of rows, or have a result for each.
    depends = kind in _MOMENTS or (value.rest != 0 and kind in _SUMS) or not axes & {-2, 0}
    if layout.dynamic is not None and depends:
        return None
    own = summed(value, layout)
    values, others = own.values, layout.shape[0] - len(own.rows)

    def run(rows: Tensor) -> Any:
        return func(rows, **options)

    if kind is aten.linalg_vector_norm and value.rest == 0 and axes & {-2, 0}:
        is_unaffected = options.get("ord", 2) >= 0 and len(values) > 0
        return run(values if is_unaffected or not others else _with_rest(values, 0))
    if not axes & {-2, 0}:
        return _by_row(run(_with_rest(values, value.rest)), own.rows, layout.shape[0])
    if kind in _EXTREMES and len(func._schema.returns) == 1:
        return run(_with_rest(values, value.rest) if others else values)
    rest = values.new_full((1, values.shape[1]), value.rest)
    if kind in _SUMS:
        return run(values) + run(rest) * others if others else run(values)
    if kind in _MOMENTS and values.is_floating_point() and options.get("dtype") is None:
        return _moment(kind, values, rest, others, sorted(axis % 2 for axis in axes), options)
    return None


def _with_rest(values: Tensor, rest: Any) -> Tensor:
    return torch.cat([values, values.new_full((1, values.shape[1]), rest)])


def _by_row(results: Any, rows: Tensor, count: int) -> Any:
    """`results` are those of the named rows, and then that of any other row."""
    if isinstance(results, tuple):
        return tuple(_by_row(each, rows, count) for each in results)
    return results[spread(rows, torch.arange(len(rows), device=rows.device), count, len(rows))]


def _moment(
    kind: Any, values: Tensor, rest: Tensor, others: int, axes: list[int], options: dict[str, Any]
) -> Tensor:
    def total(f: Callable[[Tensor], Tensor]) -> Tensor:
        own = f(values).sum(axes, keepdim=True)
        return own + f(rest).sum(axes, keepdim=True) * others if others else own

    count = math.prod((len(values) + others, values.shape[1])[axis] for axis in axes)
    result = mean = total(lambda x: x) / count
    if kind is not aten.mean:
        correction = options.get("correction")
        freedom = max(count - (1 if correction is None else correction), 0)
        result = total(lambda x: (x - mean).square()) / freedom
    result = result.sqrt() if kind is aten.std else result
    return result if options.get("keepdim") else result.squeeze(axes)
