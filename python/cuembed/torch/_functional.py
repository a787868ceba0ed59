from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .. import _core
from .._arguments import ONLY_STARTS
from .._frameworks import FRAMEWORKS, signed_id
from .._tables.base import WrappedTable
from ._autograd.dispatch import PLAIN_TYPES, is_direct, is_inference, run, run_directly
from ._lookup.calls import Lookup, new_lookup, serve
from ._lookup.renorm import renorm, renorm_operator
from ._onnx import is_exporting_to_onnx
from ._onnx.rows import renormed
from ._private import is_intercepted, is_transformed
from ._sharding.shard import refuse_shard
from ._tables.config import FLOAT_TYPES
from ._tables.wrapped import WrappedWeight, admitting, as_weight, has_raw_ids

_USUAL_OFFSETS = (Tensor, type(None))


def embedding(
    input: Tensor,
    weight: Tensor | WrappedTable,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding`, with its arguments and results.

    A sparse gradient has each row once, and may be scaled by frequency too.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        IndexError: An index is out of range. On a GPU its result is zeros, or NaN under
            inference mode, and `cuembed.synchronize` or the stream's next call raises the error.
    """
    refuse_shard("embedding", weight)
    return look_up_rows(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)


def look_up_rows(*arguments: Any, training: bool | None = None) -> Tensor:
    """`embedding`, with the `training` flag of the module that calls it."""
    nan_if_bad = training is not None and not training and is_inference(training)
    input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse = arguments
    if padding_idx is None and max_norm is None and _is_usual(weight, input):
        if not torch.is_grad_enabled():
            return serve(weight, input, None, "concat", False, nan_if_bad)
        usual = None, scale_grad_by_freq, sparse, None, False, nan_if_bad, None
        return run_directly((weight,), new_lookup((input, None, None, "concat", *usual)))
    if has_torch_function_variadic(input, weight):
        return _overridden(embedding, look_up_rows, (input, weight), arguments, training)
    weight = _checked_weight("embedding", input, weight)
    if input.is_nested or is_transformed() or not is_readable(weight):
        return functional.embedding(*arguments)
    if padding_idx is not None:
        padding_idx = padding_row("embedding", padding_idx, weight)
    if max_norm is not None:
        weight = _renorm(weight, input, max_norm, norm_type)
    options = padding_idx, scale_grad_by_freq, sparse, None, False, nan_if_bad
    return run(
        (weight,), Lookup(input, None, None, "concat", *options, _admitting(weight, training))
    )


def embedding_bag(
    input: Tensor,
    weight: Tensor | WrappedTable,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag`, with its arguments and results.

    `per_sample_weights` may have any float type. They also work with `"mean"`, which divides by
    their total, and gives zeros where that is zero. A sparse gradient has each row once, and may be
    scaled by frequency too.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device.
        IndexError, ValueError: An index or an offset is bad. On a GPU the entry counts as absent,
            or gives NaN under inference mode, and `cuembed.synchronize` or the stream's next call
            raises the error.
    """
    refuse_shard("embedding_bag", weight)
    return look_up_bags(
        *(input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode, sparse),
        *(per_sample_weights, include_last_offset, padding_idx),
    )


def look_up_bags(*arguments: Any, training: bool | None = None) -> Tensor:
    """`embedding_bag`, with the `training` flag of the module that calls it."""
    nan_if_bad = training is not None and not training and is_inference(training)
    input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode, sparse = arguments[:8]
    weights, include_last_offset, padding_idx = arguments[8:]
    is_usual = _is_usual(weight, input) and weights is None and type(offsets) in _USUAL_OFFSETS
    if not is_usual:
        if has_torch_function_variadic(input, weight, offsets, weights):
            tensors = input, weight, offsets, weights
            return _overridden(embedding_bag, look_up_bags, tensors, arguments, training)
        weight = _checked_weight("embedding_bag", input, weight, offsets, weights)
        if is_transformed() or not is_readable(weight):
            return functional.embedding_bag(*arguments)
    is_eager = is_usual or is_direct(weight, input)
    if mode not in ("sum", "mean"):
        check_mode("embedding_bag", mode, weights is not None, scale_grad_by_freq, sparse)
    if weights is not None and weights.shape != input.shape:
        raise ValueError(
            f"embedding_bag: per_sample_weights has shape {tuple(weights.shape)}, expected "
            f"{tuple(input.shape)} as input has"
        )
    partial = False
    if offsets is not None or input.dim() != 2:
        offsets, partial = _read_offsets(input, offsets, bool(include_last_offset), is_eager)
    elif input.is_nested:
        input, offsets, weights = _unnest(input, weights)
        partial = bool(include_last_offset)
    if padding_idx is not None:
        padding_idx = padding_row("embedding_bag", padding_idx, weight)
    if max_norm is not None:
        weight = _renorm(weight, input, max_norm, norm_type)
    if is_usual and padding_idx is None and not torch.is_grad_enabled():
        return serve(weight, input, offsets, mode, partial, nan_if_bad)
    options = padding_idx, scale_grad_by_freq, sparse, None, partial, nan_if_bad
    if is_usual:
        return run_directly((weight,), new_lookup((input, offsets, weights, mode, *options, None)))
    lookup = Lookup(input, offsets, weights, mode, *options, _admitting(weight, training))
    return run((weight,), lookup)


def _admitting(weight: Tensor, training: bool | None) -> tuple[int, ...] | None:
    """A module ignores the grad mode, in which the passes of a reentrant checkpoint differ."""
    is_training = torch.is_grad_enabled() if training is None else training
    return admitting((weight,)) if is_training else None


def _is_usual(weight: Any, input: Any) -> bool:
    """Whether it is an eager call on plain tensors that our kernels take, as nearly all are.

    It stands for the checks of the other calls, which would take a fifth of a small lookup's time.
    """
    if type(weight) not in PLAIN_TYPES or type(input) not in PLAIN_TYPES or is_intercepted():
        return False
    return not input.is_nested and _core.is_usual_table(FRAMEWORKS, weight)


def _overridden(public: Any, own: Any, tensors: Any, arguments: Any, training: Any) -> Tensor:
    """Calls a `__torch_function__`, with the public function unless `training` matters."""
    if training is not None and (is_inference(training) or has_raw_ids(arguments[1])):
        return handle_torch_function(own, tensors, *arguments, training=training)
    return handle_torch_function(public, tensors, *arguments)


def is_readable(weight: Tensor) -> bool:
    """Whether our kernels take this matrix. PyTorch's own look up any other."""
    if weight.dtype not in FLOAT_TYPES or weight.layout is not torch.strided:
        return False
    if is_distributed(weight):
        return False
    width = weight.shape[1]
    return bool(width == 1 or (width > 1 and weight.stride(1) == 1))


def is_distributed(weight: object) -> bool:
    """Whether it is a `DTensor`, whose class is slow to import."""
    return type(weight) not in PLAIN_TYPES and hasattr(weight, "to_local")


def check_mode(operation: str, mode: str, weighted: bool, by_freq: bool, sparse: bool) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{operation}: mode is {mode!r}, expected 'sum', 'mean' or 'max'")
    if mode == "max" and (weighted or by_freq or sparse):
        option = "per_sample_weights" if weighted else "sparse" if sparse else "scale_grad_by_freq"
        raise ValueError(f"{operation}: mode 'max' does not take {option}")


def _checked_weight(
    operation: str, input: object, weight: object, offsets: object = None, weights: object = None
) -> Tensor:
    """Checks that the arguments are tensors, and returns `weight` as one."""
    if not isinstance(input, Tensor):
        raise _not_a_tensor(operation, "input", input)
    if not isinstance(weight, Tensor) and not isinstance(weight := as_weight(weight), Tensor):
        raise _not_a_tensor(operation, "weight", weight)
    if offsets is not None and not isinstance(offsets, Tensor):
        raise _not_a_tensor(operation, "offsets", offsets)
    if weights is not None and not isinstance(weights, Tensor):
        raise _not_a_tensor(operation, "per_sample_weights", weights)
    if weight.dim() != 2:
        raise ValueError(f"{operation}: weight has shape {tuple(weight.shape)}, expected two axes")
    return weight


def _not_a_tensor(operation: str, name: str, given: object) -> TypeError:
    return TypeError(f"{operation}: {name} has type {type(given).__name__}, expected a tensor")


def _read_offsets(
    input: Tensor, offsets: Tensor | None, are_closed: bool, is_eager: bool
) -> tuple[Tensor, Any]:
    """The offsets and `partial` of a `Lookup`. By default PyTorch omits the last bag's end."""
    if input.dim() != 1 or offsets is None or offsets.dim() != 1:
        found = "no offsets" if offsets is None else f"offsets of shape {tuple(offsets.shape)}"
        raise ValueError(
            f"embedding_bag: got input of shape {tuple(input.shape)} and {found}, expected one "
            "axis in each, or two axes in input and no offsets"
        )
    if are_closed:
        return offsets, True
    if is_eager and offsets.numel() > 0:
        return offsets, ONLY_STARTS
    return torch.cat([offsets, offsets.new_full((1,), input.shape[0])]), False


def _unnest(input: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    if input.lengths() is not None:
        raise ValueError("embedding_bag: the nested input has gaps; call contiguous() on it")
    return input.values(), input.offsets(), None if weights is None else weights.values()


def padding_row(operation: str, padding_idx: int, weight: Tensor) -> int:
    if has_raw_ids(weight):
        return signed_id(padding_idx)
    rows = weight.shape[0]
    if not -rows <= padding_idx < rows:
        raise ValueError(
            f"{operation}: padding_idx is {padding_idx}, expected one of the {rows} rows of weight"
        )
    return padding_idx + rows if padding_idx < 0 else padding_idx


def _renorm(weight: Tensor, input: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Returns the table to look up: `weight`, unless it cannot be changed in place."""
    if input.is_floating_point() or input.dtype == torch.bool:
        raise TypeError(f"input has type {input.dtype}, expected integers")
    if isinstance(weight, WrappedWeight):
        raise NotImplementedError(f"max_norm is not supported for {weight._noun}")
    if is_exporting_to_onnx():
        return renormed(weight, max_norm, norm_type)
    call = renorm if is_direct(weight, input) else renorm_operator
    with torch.no_grad():
        call(weight, input, max_norm, norm_type)
    return weight
