"""A lookup and its gradients on real tensors. Eager autograd and the operators both end here."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backward import backward, weights_grad
from .._forward import forward
from .._sparse_grad import SparseGrad
from .._transpose import Transposed, transpose
from ._cached import table_of
from ._sets import BoundSet, bind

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
    partial: bool = False

    def rereads_tables(self) -> bool:
        """Whether its transpose cannot be made without them."""
        return self.features is not None or self.mode == "max"


class Sorted(NamedTuple):
    """What the tables' gradients need of a lookup. It never rereads the inputs."""

    t: Transposed
    nnz: int
    owner: BoundSet | None = None
    # The plain lookup of the same indices, whose gradient counts them.
    occurrences: Transposed | None = None


def look_up(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    indices, offsets, weights, mode, padding_idx, _, _, features, partial = lookup
    if features is not None:
        tables_set = bind(tables, features, mode).set
        return tables_set.forward(indices, offsets, weights=weights, partial=partial)
    absent = None if mode == "concat" else padding_idx
    table = table_of(tables[0])
    return forward(table, indices, offsets, mode=mode, weights=weights, padding_idx=absent)


def look_up_and_sort(tables: Sequence[Tensor], lookup: Lookup) -> tuple[Tensor, Sorted]:
    indices, offsets, weights, mode, padding_idx, by_freq, _, features, partial = lookup
    if features is not None:
        owner = bind(tables, features, mode)
        out, t = owner.set.forward(
            indices, offsets, weights=weights, partial=partial, return_transpose=True
        )
        return out, Sorted(t, indices.numel(), owner)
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
        return_transpose=True,
    )
    return out, Sorted(t, indices.numel())


def sort(tables: Sequence[Tensor], num_rows: int, lookup: Lookup) -> Sorted:
    """`tables` may be empty unless the lookup `rereads_tables`."""
    indices, offsets, weights, mode, padding_idx, by_freq, _, features, partial = lookup
    if "max" in mode:
        return look_up_and_sort(tables, lookup)[1]
    if features is not None:
        owner = bind(tables, features, mode)
        t = owner.set.transpose(indices, offsets, weights=weights, partial=partial)
        return Sorted(t, indices.numel(), owner)
    rows: dict[str, Any] = {"num_rows": num_rows, "padding_idx": padding_idx}
    t = transpose(indices, offsets, mode=mode, weights=weights, **rows)
    occurrences = transpose(indices.reshape(-1), mode="concat", **rows) if by_freq else None
    return Sorted(t, indices.numel(), None, occurrences)


def weights_gradient(grad_output: Tensor, tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    indices, offsets, weights, mode, padding_idx, _, _, features, _ = lookup
    given: dict[str, Any] = {"weights": weights, "padding_idx": padding_idx}
    if features is None:
        return weights_grad(grad_output, table_of(tables[0]), indices, offsets, mode=mode, **given)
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
    """The gradients of a lookup's tables, held as the output's gradient and the transpose."""

    __slots__ = ("_is_copy", "_version", "_widened", "grad_output", "sorted")

    def __init__(self, grad_output: Tensor, sorted_lookup: Sorted) -> None:
        self.grad_output = grad_output
        self.sorted = sorted_lookup
        self._version = None if grad_output.is_inference() else grad_output._version
        self._is_copy = False
        self._widened: list[SparseGrad] | None = None

    def dense(self, needed: Sequence[bool]) -> list[Tensor | None]:
        t, _, owner, occurrences = self.sorted
        if owner is None and occurrences is None:
            return [backward(self.grad_output, t)]
        if owner is not None and all(needed):
            return list(owner.set.backward(self.grad_output, t))
        return [
            to_dense(grad, self.grad_output.dtype) if is_needed else None
            for grad, is_needed in zip(self.widened(), needed, strict=True)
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
        return [(grad.rows, grad.values.to(self.grad_output.dtype)) for grad in self.widened()]

    def widened(self) -> list[SparseGrad]:
        """The sums before they are rounded to a 16-bit type. A set's tables share the work."""
        if self._widened is not None:
            return self._widened
        self.check_unchanged()
        t, nnz, owner, occurrences = self.sorted
        capacity: Any = None
        if is_capturing(self.grad_output):
            bounds = [min(nnz, len(table)) for table in owner.tables] if owner else None
            capacity = bounds or min(nnz, t.num_rows)
        grads = self._compressed(capacity, wide_type(self.grad_output.dtype))
        if occurrences is not None:
            values = grads[0].values
            ones = values.new_ones(nnz, 1)
            counts = backward(ones, occurrences, compressed=True, capacity=len(values))
            values /= counts.values.clamp_(min=1)
        self._widened = grads
        return grads

    def can_be_fused(self) -> bool:
        return self.sorted.occurrences is None and self._widened is None

    def own_grad_output(self) -> Tensor:
        """A copy that takes its place and may be scaled, as autograd shares the original."""
        self.check_unchanged()
        if not self._is_copy:
            self.grad_output = self.grad_output.to(
                wide_type(self.grad_output.dtype), copy=True, memory_format=torch.contiguous_format
            )
            self._is_copy, self._version = True, None
        return self.grad_output

    def check_unchanged(self) -> None:
        if self._version is not None and self._version != self.grad_output._version:
            raise RuntimeError(
                "the gradient of a lookup's output was modified in place between backward() and "
                "the fused optimizer's step(), which still needs it; pass backward() a tensor of "
                "its own, or copy it with output.register_hook(torch.clone)"
            )

    def _compressed(self, capacity: Any, dtype: torch.dtype | None) -> list[SparseGrad]:
        t, _, owner, _ = self.sorted
        options: dict[str, Any] = {"compressed": True, "capacity": capacity, "out_dtype": dtype}
        if owner is None:
            return [backward(self.grad_output, t, **options)]
        return list(owner.set.backward(self.grad_output, t, **options))
