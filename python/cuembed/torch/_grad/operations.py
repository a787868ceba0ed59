"""What each of PyTorch's operations does with a queued gradient.

An operation that reads one never changes it. One that writes to it leaves its rows named, and makes
it dense only if it may reach the other rows.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from .. import _private
from .._lookup.gradients import is_capturing, wide_type
from .._private import tree_leaves, tree_map_only
from . import named_rows
from .named_rows import Operand
from .overflow import check_and_unscale
from .queue import clear, scale, shrink
from .set_grads import scale_grads, split_shared
from .tensor import QueuedGrad, holding, is_queued
from .values import Layout, Rows, Sum, added, from_sparse, replaced, summed, take

aten = torch.ops.aten
Options = dict[str, Any]

_FACTORIES = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like),
    *(aten.randn_like, aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones),
    aten.new_full,
)


def dispatch(func: Any, args: Sequence[Any], options: Options) -> Any:
    result = _handler_of(func)(func, *args, **options)
    return _on_dense(func, args, options) if result is NotImplemented else result


@cache
def _handler_of(func: Any) -> Callable[..., Any]:
    """A handler returns `NotImplemented` for what it leaves to `_on_dense`."""
    kind = func.overloadpacket
    if handler := _HANDLERS.get(func) or _HANDLERS.get(kind):
        return handler
    if kind.__name__.startswith("_foreach_"):
        return _one_by_one
    if torch.Tag.inplace_view in func.tags:
        return _refuse_reshaping
    if func.is_view:
        return _view
    if kind in _FACTORIES:
        return _like
    if kind in named_rows.REDUCTIONS and not func._schema.is_mutable:
        return _reduce
    if _is_elementwise(func):
        return _map
    return _map_in_place if _is_elementwise(_functional(func)) else lambda *_, **__: NotImplemented


def _is_elementwise(func: Any) -> bool:
    if func is None or func._schema.is_mutable:
        return False
    if [str(result.type) for result in func._schema.returns] != ["Tensor"]:
        return False
    return torch.Tag.pointwise in func.tags or func.overloadpacket is aten.masked_fill


def _functional(func: Any) -> Any:
    """The out-of-place form of an in-place operation, or None."""
    name = func.overloadpacket.__name__
    if func.namespace != "aten" or not name.endswith("_") or name.endswith("__"):
        return None
    return getattr(getattr(aten, name[:-1], None), func._overloadname, None)


def _operand(given: Any) -> Any:
    """An `Operand` for a whole queued gradient that is not dense. Other arguments are unchanged."""
    if not is_queued(given) or not isinstance(value := given._queue.read(), Sum):
        return given
    layout = given._queue.layout
    if given._queue.is_replayed():
        # A result must not share memory that the next replay writes.
        rows, values, faulty, _ = summed(value, layout)
        own = Rows(rows.clone(), values.clone(), None if faulty is None else faulty.clone())
        value = Sum((own,), value.rest)
    return Operand(value, layout)


def _wide(grad: QueuedGrad) -> Tensor:
    return grad._read(grad._queue.layout.stored_type())


def _on_dense(func: Any, args: Sequence[Any], options: Options) -> Any:
    """Runs any operation on dense copies. A gradient that it writes takes the copy's values."""
    names = [argument.name for argument in func._schema.arguments]
    given = dict(zip(names, args, strict=False)) | options
    # The collectives do not declare what they write.
    written = [
        grad
        for argument in func._schema.arguments
        if func.namespace == "c10d" or (argument.alias_info and argument.alias_info.is_write)
        for grad in tree_leaves(given.get(argument.name))
        if isinstance(grad, QueuedGrad)
    ]
    opened = {id(grad): grad._open() for grad in written}
    widened = {grad.dtype: grad._queue.layout.stored_type() for grad in written}

    def dense(tensor: Tensor) -> Tensor:
        if id(tensor) in opened:
            return opened[id(tensor)][0]
        dtype = widened.get(tensor.dtype, tensor.dtype)
        if isinstance(tensor, QueuedGrad):
            return tensor._read(dtype)
        return tensor if func.namespace == "c10d" else tensor.to(dtype)

    dense_args, dense_options = tree_map_only(Tensor, dense, (args, options))
    result = func(*dense_args, **dense_options)
    for _, close in opened.values():
        close()
    return result


def _map(func: Any, *args: Any, **options: Any) -> Any:
    sized = [arg.dtype for arg in args if isinstance(arg, Tensor) and arg.dim()]
    promoted = reduce(torch.promote_types, sized or [torch.bool])

    def shown(dtype: torch.dtype) -> torch.dtype:
        """The result type that PyTorch would give, though the values are kept in a wider one."""
        return promoted if dtype.is_floating_point and promoted.is_floating_point else dtype

    if (value := _mapped(func, args, options)) is not None:
        values = value.addends[0][1]
        like = next(arg for arg in args if isinstance(arg, QueuedGrad))
        return holding(like._queue.layout._replace(dtype=shown(values.dtype)), value)
    dense_args, dense_options = tree_map_only(QueuedGrad, _wide, (args, options))
    result = func(*dense_args, **dense_options)
    return result.to(shown(result.dtype))


def _mapped(func: Any, args: Sequence[Any], options: Options) -> Any:
    operands = list(map(_operand, args))
    if any(isinstance(arg, QueuedGrad) for arg in (*operands, *options.values())):
        return None
    return named_rows.map_elements(func, operands, options)


def _map_in_place(func: Any, grad: Any, *args: Any, **options: Any) -> Any:
    value = _mapped(_functional(func), (grad, *args), options) if is_queued(grad) else None
    if value is None or value.addends[0].values.dtype != grad._queue.layout.stored_type():
        return NotImplemented
    grad._queue.write(value)
    return grad


def _is_scalar(func: Any, factor: Any) -> bool:
    """Whether multiplying or dividing by it leaves zeros as they are, as far as the host knows."""
    if isinstance(factor, Tensor):
        return factor.dim() == 0 and not isinstance(factor, QueuedGrad)
    is_finite = isinstance(factor, int | float) and math.isfinite(factor)
    return is_finite and (factor != 0 or _operation_of(func) is torch.mul)


def _operation_of(func: Any) -> Any:
    return torch.mul if "mul" in func.overloadpacket.__name__ else torch.div


def _is_gradient(given: Any) -> bool:
    return is_queued(given) and given.is_floating_point()


def _scale(func: Any, grad: Any, factor: Any) -> Any:
    if not _is_gradient(grad) or not _is_scalar(func, factor):
        return _map_in_place(func, grad, factor)
    scale([grad._queue], _operation_of(func), factor)
    return grad


def _scale_each(func: Any, grads: list[Any], factor: Any) -> Any:
    if not _is_scalar(func, factor):
        return _one_by_one(func, grads, factor)
    whole, grads = split_shared(grads)
    if others := [grad for grad in grads if not _is_gradient(grad)]:
        has_ours = any(isinstance(grad, QueuedGrad) for grad in others)
        _one_by_one(func, others, factor) if has_ours else func(others, factor)
    scale_grads(whole, list(filter(_is_gradient, grads)), _operation_of(func), factor)
    return None


def _add(func: Any, grad: Any, other: Any, *, alpha: Any = 1) -> Any:
    """Autograd accumulates with `add_`, so queued and sparse gradients must not become dense."""
    if _is_gradient(grad) and alpha == 1 and getattr(other, "shape", None) == grad.shape:
        queue, operand = grad._queue, _operand(other)
        addends: Sequence[Any] | None = None
        if isinstance(operand, Operand) and operand.value.rest == 0 and other.dtype == grad.dtype:
            addends = operand.value.addends
        elif other.is_sparse:
            addends = [from_sparse(other, queue.layout)]
        if addends is not None:
            queue.write(reduce(partial(added, layout=queue.layout), addends, queue.read()))
            if queue.table_set is None:
                shrink([queue])
            return grad
    return _map_in_place(func, grad, other, alpha=alpha)


def _zero(_: Any, grad: QueuedGrad) -> Any:
    if not is_queued(grad):
        return NotImplemented
    clear(grad._queue)
    return grad


def _copy(_: Any, grad: Any, source: Any, *__: Any) -> Any:
    if not is_queued(grad) or not isinstance(operand := _operand(source), Operand):
        return NotImplemented
    if source.shape != grad.shape:
        return NotImplemented
    grad._queue.read()
    grad._queue.write(_converted(operand, grad._queue.layout))
    return grad


def _to(func: Any, grad: QueuedGrad, **options: Any) -> Any:
    dtype, device = options.get("dtype") or grad.dtype, options.get("device") or grad.device
    operand = _operand(grad)
    is_plain = options.get("layout", torch.strided) == torch.strided and device.type != "meta"
    if not isinstance(operand, Operand) or not is_plain or options.get("pin_memory"):
        return func(_wide(grad), **options | {"dtype": dtype})
    layout = operand.layout._replace(dtype=dtype, device=torch.empty(0, device=device).device)
    return holding(layout, _converted(operand, layout))


def _converted(operand: Operand, layout: Layout) -> Sum:
    rows, values, faulty, _ = summed(*operand)
    dtype, device = layout.stored_type(), layout.device
    own = Rows(rows.to(device), values.to(device, dtype), faulty)
    rest = torch.full((), operand.value.rest, dtype=values.dtype, device="cpu").to(dtype).item()
    return Sum((own if faulty is None else own._replace(faulty=faulty.to(device)),), rest)


def _reduce(func: Any, grad: Any, *args: Any, **options: Any) -> Any:
    """The result is not rounded to a 16-bit table's type, in which a norm easily overflows."""
    if not isinstance(grad, QueuedGrad):
        return NotImplemented
    if func.overloadpacket is aten.linalg_vector_norm and grad._queue.ranks is not None:
        raise RuntimeError(
            "this rank holds only a piece of a sharded table, so the norm of its gradient would "
            "differ between the ranks; clip with cuembed.torch.clip_grad_norm_, which takes the "
            "norm over all of them"
        )
    return reduced(func, grad, *args, **options)


def reduced(func: Any, grad: QueuedGrad, *args: Any, **options: Any) -> Any:
    names = [argument.name for argument in func._schema.arguments[1:]]
    options |= dict(zip(names, args, strict=False))
    if "other" in options:
        return NotImplemented
    operand = _operand(grad)
    result = named_rows.reduce(func, operand, options) if isinstance(operand, Operand) else None
    return func(_wide(grad), **options) if result is None else result


def _view(func: Any, grad: QueuedGrad, *args: Any, **options: Any) -> Any:
    grad._queue.layout.refuse_dynamic()
    if func is aten.view.dtype:
        return func(grad.to_dense(), *args)
    row_range, views = grad._row_range, grad._views
    like = torch.empty(grad._queue.layout.shape, dtype=grad.dtype, device="meta")
    rows = range(len(like)) if row_range is None else row_range
    apply = partial(_apply_view, func, args, options)
    result = apply(grad._viewed(like[: len(rows)]))
    if not isinstance(result, Tensor):
        picks = (partial(_pick, apply, i) for i in range(len(result)))
        return [
            _as_view(grad, row_range, (*views, pick), result[i]) for i, pick in enumerate(picks)
        ]
    takes_rows = not views and (not args or args[0] in (0, -2))
    if takes_rows and func is aten.slice.Tensor:
        rows = rows[slice(*(*args[1:], None, None)[:3])]
        return _as_view(grad, None if len(rows) == len(like) else rows, (), like[: len(rows)])
    if takes_rows and func is aten.select.int:
        row = rows[args[1]]
        return _as_view(grad, range(row, row + 1), (lambda block: block[0],), like[0])
    return _as_view(grad, row_range, (*views, apply), result)


def _apply_view(func: Any, args: Sequence[Any], options: Options, block: Tensor) -> Any:
    return func(block, *args, **options)


def _pick(apply: Callable[[Tensor], Any], index: int, block: Tensor) -> Tensor:
    return apply(block)[index]


def _as_view(grad: QueuedGrad, row_range: range | None, views: Any, like: Tensor) -> QueuedGrad:
    # A view shares its base's version counter, so both must have one, or neither.
    with torch.inference_mode(grad.is_inference()):
        view = QueuedGrad(grad._queue, like)
    view._row_range, view._views = row_range, views
    return view


def _alias(_: Any, grad: QueuedGrad) -> QueuedGrad:
    return _as_view(grad, grad._row_range, grad._views, grad)


def _by_index(func: Any, grad: Any, *args: Any, **options: Any) -> Any:
    """Runs an operation that names rows by a tensor on a block of just those rows."""
    is_list = isinstance(args[0], list)
    index = args[0][0] if is_list else args[1] if args[0] in (0, -2) else None
    if not _is_gradient(grad) or index is None or is_capturing(grad):
        return NotImplemented
    if isinstance(index, QueuedGrad):
        is_fill = func is aten.index_put_.default and args[1].dim() == 0 and not any(args[2:])
        if is_fill and index.dtype == torch.bool and index.shape == grad.shape:
            return grad.masked_fill_(index, args[1].item())
        return NotImplemented
    if index.dtype == torch.bool and index.shape == grad.shape[:1] and is_list:
        index = index.nonzero()[:, 0]
    # Any other index goes to the dense path, where PyTorch says what is wrong with it.
    least, count = -len(grad) if is_list else 0, len(grad)
    is_integer = index.dtype in (torch.int32, torch.int64)
    if not is_integer or not ((least <= index) & (index < count)).all():
        return NotImplemented
    queue = grad._queue
    value, layout = queue.read(), queue.layout
    selected, inverse = (index.to(grad.device, torch.int64) % count).unique(return_inverse=True)
    block = take(value, layout, selected, layout.stored_type())
    rest = ([inverse, *args[0][1:]], *args[1:]) if is_list else (0, inverse, *args[2:])
    if not func._schema.is_mutable:
        return func(block, *rest, **options).to(grad.dtype)
    func(block, *tree_map_only(Tensor, partial(_as_values_for, block), rest), **options)
    queue.write(replaced(value, layout, selected, block))
    return grad


def _as_values_for(block: Tensor, given: Tensor) -> Tensor:
    dense = _wide(given) if isinstance(given, QueuedGrad) else given
    return dense.to(block.dtype) if dense.is_floating_point() else dense


def _one_by_one(func: Any, tensors: list[Tensor], *args: Any, **options: Any) -> Any:
    name = func.overloadpacket.__name__.removeprefix("_foreach_")
    if len(args) > 1 or not hasattr(Tensor, name) or not isinstance(tensors, list):
        return NotImplemented
    columns = [arg if isinstance(arg, list) else [arg] * len(tensors) for arg in args]
    results = [
        getattr(each, name)(*own, **options) for each, *own in zip(tensors, *columns, strict=True)
    ]
    return None if name.endswith("_") else results


def _norm_each(func: Any, grads: list[Any], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    whole, others = split_shared(grads) if order == 2 and dtype is None else ([], grads)
    plain = [grad for grad in others if not isinstance(grad, QueuedGrad)]
    norms = iter(func(plain, order, dtype) if plain else ())
    norm = partial(_reduce, aten.linalg_vector_norm.default, ord=order, dtype=dtype)
    # For each shared value, the norms of all its set's tables.
    known = {}
    for shared in whole:
        if shared.ranks is None and (squares := shared.squared_norms()) is not None:
            known[shared] = (
                squares.sqrt().to(wide_type(shared.lookups[0].grad_output.dtype)).unbind()
            )
    return [
        (known[grad._shared][grad._queue.table_index] if grad._shared in known else norm(grad))
        if isinstance(grad, QueuedGrad)
        else next(norms)
        for grad in grads
    ]


def _like(func: Any, grad: QueuedGrad, *args: Any, **options: Any) -> Tensor:
    stand_in = torch.empty((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    return func(stand_in, *args, **options)


def _refuse_reshaping(func: Any, *_: Any, **__: Any) -> None:
    raise TypeError(f"{func} cannot change the shape or the memory of a table's queued gradient")


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach: _alias,
    aten.alias: _alias,
    aten.zero_: _zero,
    aten.copy_.default: _copy,
    aten._to_copy.default: _to,
    aten.add_.Tensor: _add,
    aten.mul_: _scale,
    aten.div_.Tensor: _scale,
    aten.div_.Scalar: _scale,
    aten._foreach_mul_.Tensor: _scale_each,
    aten._foreach_mul_.Scalar: _scale_each,
    aten._foreach_div_.Tensor: _scale_each,
    aten._foreach_div_.Scalar: _scale_each,
    aten._foreach_norm.Scalar: _norm_each,
    _private.check_and_unscale: check_and_unscale,
    aten.index.Tensor: _by_index,
    aten.index_select.default: _by_index,
    aten.index_put_.default: _by_index,
    aten.index_fill_: _by_index,
    aten.index_add_.default: _by_index,
    aten.index_copy_.default: _by_index,
}
