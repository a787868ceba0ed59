import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._cached import CachedTable
from ._cached import CachedWeight, as_weight
from ._dispatch import is_direct, is_transformed, run
from ._lookup import Lookup
from ._renorm import renorm, renorm_operator


def embedding(
    input: Tensor,
    weight: Tensor | CachedTable,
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
        IndexError: An index is out of range. On a GPU its result is zeros, and
            `cuembed.synchronize` or the next call on the stream raises the error.
    """
    arguments = input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    if has_torch_function_variadic(input, weight):
        return handle_torch_function(embedding, (input, weight), *arguments)
    weight = _checked_weight("embedding", input, weight)
    if input.is_nested or is_transformed():
        return functional.embedding(*arguments)
    padding_idx = _padding_row("embedding", padding_idx, weight)
    if max_norm is not None:
        _renorm(weight, input, max_norm, norm_type)
    lookup = Lookup(input, None, None, "concat", padding_idx, scale_grad_by_freq, sparse)
    return run((weight,), lookup)


def embedding_bag(
    input: Tensor,
    weight: Tensor | CachedTable,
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
            and `cuembed.synchronize` or the next call on the stream raises the error.
    """
    weights = per_sample_weights
    arguments = (
        *(input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode, sparse),
        *(weights, include_last_offset, padding_idx),
    )
    if has_torch_function_variadic(input, weight, offsets, weights):
        return handle_torch_function(embedding_bag, (input, weight, offsets, weights), *arguments)
    weight = _checked_weight("embedding_bag", input, weight, offsets, weights)
    if is_transformed():
        return functional.embedding_bag(*arguments)
    check_mode("embedding_bag", mode, weights is not None, scale_grad_by_freq, sparse)
    if weights is not None and weights.shape != input.shape:
        raise ValueError(
            f"embedding_bag: per_sample_weights has shape {tuple(weights.shape)}, expected "
            f"{tuple(input.shape)} as input has"
        )
    if input.is_nested and input.dim() == 2 and offsets is None:
        input, offsets, weights = _unnest(input, weights)
    else:
        offsets = _closed_offsets(input, offsets, include_last_offset)
    padding_idx = _padding_row("embedding_bag", padding_idx, weight)
    if max_norm is not None:
        _renorm(weight, input, max_norm, norm_type)
    lookup = Lookup(input, offsets, weights, mode, padding_idx, scale_grad_by_freq, sparse)
    return run((weight,), lookup)


def check_mode(operation: str, mode: str, weighted: bool, by_freq: bool, sparse: bool) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{operation}: mode is {mode!r}, expected 'sum', 'mean' or 'max'")
    if mode == "max" and (weighted or by_freq or sparse):
        option = "per_sample_weights" if weighted else "sparse" if sparse else "scale_grad_by_freq"
        raise ValueError(f"{operation}: mode 'max' does not take {option}")


def _checked_weight(
    operation: str, input: object, weight: object, offsets: object = None, weights: object = None
) -> Tensor:
    """Checks the types of all four."""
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


def _closed_offsets(input: Tensor, offsets: Tensor | None, are_closed: bool) -> Tensor | None:
    if input.dim() == 2 and offsets is None:
        return None
    if input.dim() != 1 or offsets is None or offsets.dim() != 1:
        found = "no offsets" if offsets is None else f"offsets of shape {tuple(offsets.shape)}"
        raise ValueError(
            f"embedding_bag: got input of shape {tuple(input.shape)} and {found}, expected one "
            "axis in each, or two axes in input and no offsets"
        )
    return offsets if are_closed else torch.cat([offsets, offsets.new_full((1,), input.shape[0])])


def _unnest(input: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    if input.lengths() is not None:
        raise ValueError("embedding_bag: the nested input has gaps; call contiguous() on it")
    return input.values(), input.offsets(), None if weights is None else weights.values()


def _padding_row(operation: str, padding_idx: int | None, weight: Tensor) -> int | None:
    if padding_idx is None:
        return None
    rows = weight.shape[0]
    if not -rows <= padding_idx < rows:
        raise ValueError(
            f"{operation}: padding_idx is {padding_idx}, expected one of the {rows} rows of weight"
        )
    return padding_idx + rows if padding_idx < 0 else padding_idx


def _renorm(weight: Tensor, input: Tensor, max_norm: float, norm_type: float) -> None:
    if input.is_floating_point() or input.dtype == torch.bool:
        raise TypeError(f"input has type {input.dtype}, expected integers")
    if type(weight) is CachedWeight:
        raise NotImplementedError("max_norm is not supported for a cached table")
    call = renorm if is_direct(weight, input) else renorm_operator
    with torch.no_grad():
        call(weight, input, max_norm, norm_type)
