"""The gradients of a lookup's tables, in the forms that autograd and the optimizers take."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._frameworks import FRAMEWORKS
from ..._ops.backward import backward, backward_each
from ..._ops.sparse_grad import SparseGrad
from ..._ops.transpose import Transposed
from .. import _private
from .._tables.wrapped.dynamic import no_stored_gradient, numbering_of
from .calls import TransposedLookup

# PyTorch 2.11 says this even when it is told not to check.
warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly", module=__name__)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_capturing(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda and _private.is_capturing())


def capture_of(device: torch.device) -> int:
    """The id of the CUDA graph capture on the device's current stream, or 0 if there is none."""
    if device.type != "cuda" or not _private.is_capturing():
        return 0
    return _core.capture_id(torch.cuda.current_stream(device).cuda_stream)


def to_sparse_tensor(
    rows: Tensor, values: Tensor, num_rows: int, are_distinct: bool = True
) -> Tensor:
    shape = num_rows, values.shape[1]
    return torch.sparse_coo_tensor(
        rows.unsqueeze(0), values, shape, is_coalesced=are_distinct, check_invariants=False
    )


def _to_dense(grad: SparseGrad, dtype: torch.dtype) -> Tensor:
    return backward(grad.values, Transposed(grad._sort(grad.rows, None)), out_dtype=dtype)


class Gradients:
    """The gradients of a lookup's tables, held as the output's gradient and the transpose.

    Neither changes, except when a replay of a CUDA graph writes them.
    """

    __slots__ = ("_sums", "count", "grad_output", "transposed")
    # See `ScatteredGradients`.
    pieces: tuple[Tensor, ...] = ()

    def __init__(self, grad_output: Tensor, transposed: TransposedLookup, count: int = 1) -> None:
        # How many lookups' output gradients lie one below the other in `grad_output`.
        self.count = count
        self.grad_output = grad_output
        self.transposed = transposed
        # The result of `sums`, after its `capture_of`, since another CUDA graph must compute its
        # own, and before the `numbering_of` each dynamic table.
        self._sums: tuple[int, Sequence[SparseGrad], dict[int, int]] | None = None

    def dense(self, needed: Sequence[bool]) -> list[Tensor | None]:
        self._refuse_dynamic(needed)
        if self.transposed.unweighted is None and all(needed):
            t, table_set = self.transposed.t._bound, self.transposed.table_set
            bound, outs = table_set.bound if table_set else None, (None,) * len(needed)
            return list(
                _core.backward(FRAMEWORKS, bound, self.grad_output, t, outs, False, None, None)
            )
        return [
            _to_dense(grad, self.grad_output.dtype) if is_needed else None
            for grad, is_needed in zip(self.sums(), needed, strict=True)
        ]

    def sparse(self, needed: Sequence[bool]) -> list[Tensor | None]:
        self._refuse_dynamic(needed)
        each = zip(self.compressed(), self.transposed.num_rows(), needed, strict=True)
        return [to_sparse_tensor(*own, n) if is_needed else None for own, n, is_needed in each]

    def _refuse_dynamic(self, needed: Sequence[bool]) -> None:
        for index in self.transposed.dynamic:
            if needed[index]:
                raise no_stored_gradient()

    def compressed(self) -> list[tuple[Tensor, Tensor]]:
        """The rows and values of each table's sparse gradient."""
        if is_capturing(self.grad_output):
            raise RuntimeError(
                "sparse=True: the size of a sparse gradient needs a wait for the GPU, which is not "
                "possible while a CUDA graph is being captured; use sparse=False, or an optimizer "
                "from cuembed.torch.optim"
            )
        if self.transposed.unweighted is None:
            return [(grad.rows, grad.values) for grad in self._compressed()]
        return [(grad.rows, grad.values.to(self.grad_output.dtype)) for grad in self.sums()]

    def sum_of(self, index: int) -> SparseGrad:
        """One table's entry in `sums`. They are made again if its rows have passed to other ids."""
        table, known = self.transposed.dynamic.get(index), self._sums
        if table is not None and known and known[2][index] != numbering_of(table):
            self.forget_sums()
        return self.sums()[index]

    def sums(self) -> Sequence[SparseGrad]:
        """Each table's compressed gradient, not rounded to a 16-bit type. It is computed once."""
        capture, known = capture_of(self.grad_output.device), self._sums
        if known is not None and known[0] == capture:
            return known[1]
        _, nnz, _, table_set, unweighted, *_ = self.transposed
        capacities = tuple(min(nnz, n) for n in self.transposed.num_rows()) if capture else None
        # The sums are kept, and may later be used where tensors of inference mode are refused.
        with torch.inference_mode(False), torch.no_grad():
            grads = self._compressed(capacities, wide_type(self.grad_output.dtype))
            if table_set and self.grad_output.dtype is torch.float64:
                # One float64 table makes the output float64, but not the other tables' gradients.
                for grad, table in zip(grads, table_set.tables, strict=True):
                    grad._values = grad.values.to(wide_type(table.dtype))
            if unweighted is not None:
                values = grads[0].values
                ones = values.new_ones(*self.grad_output.shape[:-1], 1)
                options = True, (len(values),), (None,), False, None, None
                counts = backward_each(None, ones, unweighted, *options)[0]
                values /= counts.values.clamp_(min=1)
        dynamic = self.transposed.dynamic.items()
        self._sums = capture, grads, {i: numbering_of(own) for i, own in dynamic}
        return grads

    def forget_sums(self) -> None:
        self._sums = None

    def scaled(self, operation: Callable[[Tensor, Any], Tensor], factor: Any) -> "Gradients":
        """Only the transpose's factor changes, so the output's gradient is not read or rounded."""
        own = self.transposed
        like = self.pieces[0] if self.pieces else self.grad_output
        total = like.new_ones((), dtype=torch.float64) if own.factor is None else own.factor
        total = operation(total, factor)
        t = Transposed(_core.scaled(FRAMEWORKS, own.t._bound, total))
        own = own._replace(t=t, factor=total)
        if pieces := self.pieces:
            return ScatteredGradients(pieces, own)
        return Gradients(self.grad_output, own, self.count)

    def squared_norms(self) -> Tensor | None:
        """The sum of the squares of each of a set's gradients, or None if only `sums` can tell."""
        own = self.transposed
        if own.table_set is None or own.has_winners:
            return None
        return _core.squared_norms(FRAMEWORKS, own.table_set.bound, self.grad_output, own.t._bound)

    def padded_sums(self, rows: int) -> Sequence[SparseGrad]:
        """As `sums`, with that many rows for each table, and not kept."""
        capacities = (rows,) * len(self.transposed.num_rows())
        return self._compressed(capacities, wide_type(self.grad_output.dtype))

    def _compressed(
        self, capacities: Any = None, dtype: torch.dtype | None = None
    ) -> Sequence[SparseGrad]:
        t, table_set = self.transposed.t, self.transposed.table_set
        bound = table_set.bound if table_set else None
        unset = (None,) * len(table_set.tables) if table_set else (None,)
        return backward_each(
            bound, self.grad_output, t, True, capacities or unset, unset, False, dtype, None
        )


class ScatteredGradients(Gradients):
    """Those of an unpooled table set, whose features' gradients came as tensors of their own.

    A fused step reads these `pieces` where they lie. They are joined when something else needs it.
    """

    __slots__ = ("pieces",)

    def __init__(self, pieces: tuple[Tensor, ...], transposed: TransposedLookup) -> None:
        self.pieces, self.transposed, self.count, self._sums = pieces, transposed, 1, None

    def __getattr__(self, name: str) -> Any:
        if name != "grad_output":
            raise AttributeError(name)
        if pieces := self.pieces:
            with torch.inference_mode(False), torch.no_grad():
                self.grad_output, self.pieces = torch.cat(pieces), ()
        return self.grad_output
