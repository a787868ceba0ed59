"""A lookup and its gradients on real tensors. Eager autograd and the operators both end here."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._arguments import OPEN_END
from ..._backward import backward, weights_grad
from ..._forward import forward
from ..._sparse_grad import SparseGrad
from ..._transpose import Transposed, transpose
from .._tables.cached import table_of
from .._tables.sets import BoundSet, bind

# PyTorch 2.11 says this even when it is told not to check.
warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly", module=__name__)


class Lookup(NamedTuple):
    """All that a call says beside its tables. The operators take these fields in this order."""

    indices: Tensor
    # With their closing entry.
    offsets: Tensor | None
    weights: Tensor | None
    # For a set, one for each feature, between spaces.
    mode: Any
    # In "concat" that row is looked up like any other, and only gets no gradient.
    padding_idx: int | None = None
    scale_grad_by_freq: bool = False
    sparse: bool = False
    # The table of each feature of a set, and None for a single table.
    features: Sequence[int] | None = None
    # Lets the offsets end before the indices do.
    partial: bool = False
    nan_if_bad: bool = False

    def rereads_tables(self) -> bool:
        """Whether its transpose cannot be made without them."""
        return self.features is not None or self.mode == "max"


class Sorted(NamedTuple):
    """What the tables' gradients need of a lookup. It never rereads the inputs."""

    t: Transposed
    nnz: int
    is_weighted: bool = False
    owner: BoundSet | None = None
    # The same entries without weights, whose gradient counts them.
    occurrences: Transposed | None = None


def look_up(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    indices, offsets, weights, mode, padding_idx, _, _, features, partial, nan_if_bad = lookup
    # None leaves it to inference mode.
    nan = nan_if_bad or None
    if features is not None:
        own = bind(tables, features, mode).set
        return own.forward(indices, offsets, weights=weights, partial=partial, nan_if_bad=nan)
    return forward(
        table_of(tables[0]),
        indices,
        offsets,
        mode=mode,
        weights=weights,
        padding_idx=None if mode == "concat" else padding_idx,
        partial=partial and OPEN_END,
        nan_if_bad=nan,
    )


def look_up_and_sort(tables: Sequence[Tensor], lookup: Lookup) -> tuple[Tensor, Sorted]:
    indices, offsets, weights, mode, padding_idx, by_freq, _, features, partial, _ = lookup
    if features is not None:
        owner = bind(tables, features, mode)
        out, t = owner.set.forward(
            indices, offsets, weights=weights, partial=partial, return_transpose=True
        )
        return out, Sorted(t, indices.numel(), weights is not None, owner)
    table = table_of(tables[0])
    if by_freq or (mode == "concat" and padding_idx is not None):
        return look_up(tables, lookup), sort((), table.shape[0], lookup)
    out, t = forward(
        table,
        indices,
        offsets,
        mode=mode,
        weights=weights,
        padding_idx=padding_idx,
        partial=partial and OPEN_END,
        nan_if_bad=False,
        return_transpose=True,
    )
    return out, Sorted(t, indices.numel(), weights is not None)


def sort(tables: Sequence[Tensor], num_rows: int, lookup: Lookup) -> Sorted:
    """`tables` may be empty unless the lookup `rereads_tables`."""
    indices, offsets, weights, mode, padding_idx, by_freq, _, features, partial, _ = lookup
    if "max" in mode:
        return look_up_and_sort(tables, lookup)[1]
    if features is not None:
        owner = bind(tables, features, mode)
        t = owner.set.transpose(indices, offsets, weights=weights, partial=partial)
        return Sorted(t, indices.numel(), weights is not None, owner)
    given: dict[str, Any] = {
        "num_rows": num_rows,
        "padding_idx": padding_idx,
        "partial": partial and OPEN_END,
    }
    t = transpose(indices, offsets, mode=mode, weights=weights, **given)
    occurrences = None
    if by_freq:
        is_plain = weights is None and mode != "mean"
        occurrences = t if is_plain else transpose(indices, offsets, mode="sum", **given)
    return Sorted(t, indices.numel(), weights is not None, None, occurrences)


def weights_gradient(grad_output: Tensor, tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    indices, offsets, weights, mode, padding_idx, _, _, features, partial, _ = lookup
    given: dict[str, Any] = {"weights": weights, "padding_idx": padding_idx}
    if features is None:
        table = table_of(tables[0])
        return weights_grad(
            grad_output, table, indices, offsets, mode=mode, partial=partial, **given
        )
    assert offsets is not None and weights is not None
    batch = grad_output.shape[0]
    columns = grad_output.split([tables[i].shape[1] for i in features], dim=1)
    total = weights.new_zeros(weights.shape)
    for f, (i, own_mode) in enumerate(zip(features, mode.split(), strict=True)):
        cuts = offsets[f * batch : (f + 1) * batch + 1]
        total += weights_grad(
            columns[f], table_of(tables[i]), indices, cuts, mode=own_mode, partial=True, **given
        )
    return total


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_capturing(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def capture_of(device: torch.device) -> int:
    """A number for the CUDA graph that is being captured on its current stream, or 0."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return 0
    return _core.capture_id(torch.cuda.current_stream(device).cuda_stream)


def to_dense(grad: SparseGrad, dtype: torch.dtype) -> Tensor:
    return backward(grad.values, Transposed(grad._sort(grad.rows, None)), out_dtype=dtype)


def to_sparse_tensor(
    rows: Tensor, values: Tensor, num_rows: int, are_distinct: bool = True
) -> Tensor:
    shape = num_rows, values.shape[1]
    return torch.sparse_coo_tensor(
        rows.unsqueeze(0), values, shape, is_coalesced=are_distinct, check_invariants=False
    )


class Gradients:
    """The gradients of a lookup's tables, held as the output's gradient and the transpose.

    It never changes, unless a CUDA graph writes it.
    """

    __slots__ = ("_sums", "grad_output", "sorted", "table_count")

    def __init__(self, grad_output: Tensor, sorted_lookup: Sorted) -> None:
        self.grad_output = grad_output
        self.sorted = sorted_lookup
        self.table_count = len(sorted_lookup.owner.tables) if sorted_lookup.owner else 1
        # With the capture that they were made in, since no other would compute them again.
        self._sums: tuple[int, list[SparseGrad]] | None = None

    def dense(self, needed: Sequence[bool]) -> list[Tensor | None]:
        t, _, _, owner, occurrences = self.sorted
        if owner is None and occurrences is None:
            return [backward(self.grad_output, t)]
        if owner is not None and all(needed):
            return list(owner.set.backward(self.grad_output, t))
        return [
            to_dense(grad, self.grad_output.dtype) if is_needed else None
            for grad, is_needed in zip(self.sums(), needed, strict=True)
        ]

    def trimmed(self) -> list[tuple[Tensor, Tensor]]:
        """The rows and values of each table's sparse gradient."""
        if is_capturing(self.grad_output):
            raise RuntimeError(
                "sparse=True: the size of a sparse gradient needs a wait for the GPU, which is not "
                "possible while a CUDA graph is being captured; use sparse=False, or an optimizer "
                "from cuembed.torch.optim"
            )
        if self.sorted.occurrences is None:
            return [(grad.rows, grad.values) for grad in self._compressed(None, None)]
        return [(grad.rows, grad.values.to(self.grad_output.dtype)) for grad in self.sums()]

    def sums(self) -> list[SparseGrad]:
        """Each table's, before they are rounded to a 16-bit type. A set's tables share the work."""
        capture, known = capture_of(self.grad_output.device), self._sums
        if known is not None and known[0] == capture:
            return known[1]
        t, nnz, _, owner, occurrences = self.sorted
        capacity: Any = None
        if capture:
            bounds = [min(nnz, len(table)) for table in owner.tables] if owner else None
            capacity = bounds or min(nnz, t.num_rows)
        # They outlast the call, and may later be used where tensors of that mode are refused.
        with torch.inference_mode(False), torch.no_grad():
            grads = self._compressed(capacity, wide_type(self.grad_output.dtype))
            if occurrences is not None:
                values = grads[0].values
                ones = values.new_ones(*self.grad_output.shape[:-1], 1)
                counts = backward(ones, occurrences, compressed=True, capacity=len(values))
                values /= counts.values.clamp_(min=1)
        self._sums = capture, grads
        return grads

    def forget_sums(self) -> None:
        self._sums = None

    def scaled(self, operation: Callable[[Tensor, Any], Tensor], factor: Any) -> "Gradients":
        wide = self.grad_output.to(wide_type(self.grad_output.dtype))
        return Gradients(operation(wide, factor), self.sorted)

    def _compressed(self, capacity: Any, dtype: torch.dtype | None) -> list[SparseGrad]:
        t, _, _, owner, _ = self.sorted
        options: dict[str, Any] = {"compressed": True, "capacity": capacity, "out_dtype": dtype}
        if owner is None:
            return [backward(self.grad_output, t, **options)]
        return list(owner.set.backward(self.grad_output, t, **options))
