"""Runs a workload through cuembed's Python API and through PyTorch's."""

from typing import Any

import torch
from torch import Tensor

import cuembed

from .reference import Step
from .workload import Workload


class Ours:
    def __init__(self, work: Workload) -> None:
        self._work = work
        # On the CPU we are compared with PyTorch alone, so we get the same offsets as it does.
        hotness = work.case.hotness if work.table.is_cuda else None
        self._bags: tuple[Any, ...] = (
            (work.indices, work.offsets) if hotness is None else (work.indices.view(-1, hotness),)
        )
        self._options: dict[str, Any] = {"mode": "sum", "weights": work.weights}
        self._transposed = self.transpose()

    def forward(self) -> Any:
        return cuembed.forward(self._work.table, *self._bags, **self._options)

    def inference(self) -> Any:
        return cuembed.forward(self._work.table, *self._bags, nan_if_bad=True, **self._options)

    def forward_and_transpose(self) -> Any:
        table = self._work.table
        return cuembed.forward(table, *self._bags, return_transpose=True, **self._options)

    def transpose(self) -> Any:
        return cuembed.transpose(*self._bags, num_rows=self._work.case.rows, **self._options)

    def backward(self) -> Any:
        return self._gradient(self._transposed, self._work.distinct_rows).values

    def step(self) -> Step:
        return self._step(self._work.distinct_rows)

    def waiting_step(self) -> Step:
        """The step of a caller who does not know the count of distinct rows."""
        return self._step(None)

    def _gradient(self, t: Any, capacity: int | None) -> Any:
        return cuembed.backward(self._work.grad_output, t, compressed=True, capacity=capacity)

    def _step(self, capacity: int | None) -> Step:
        out, t = self.forward_and_transpose()
        grad = self._gradient(t, capacity)
        return Step(out, grad.rows, grad.values)


class PyTorch:
    def __init__(self, work: Workload) -> None:
        self._work = work
        self._parameter = work.table.detach().requires_grad_()

    def _lookup(self, table: Tensor, sparse: bool) -> Tensor:
        return torch.nn.functional.embedding_bag(
            self._work.indices,
            table,
            self._work.offsets,
            mode="sum",
            sparse=sparse,
            per_sample_weights=self._work.weights,
            include_last_offset=True,
        )

    def forward(self) -> Tensor:
        return self._lookup(self._work.table, sparse=False)

    def step(self, sparse: bool) -> tuple[Tensor, Tensor]:
        out = self._lookup(self._parameter, sparse)
        (grad,) = torch.autograd.grad(out, self._parameter, self._work.grad_output)
        return out.detach(), grad.coalesce() if sparse else grad
