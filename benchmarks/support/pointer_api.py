"""Runs a workload through a shared library made from pointer_api.cu."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from .reference import Step
from .workload import Workload

SIZE_WORK, FORWARD, TRANSPOSE, BACKWARD = 1, 2, 4, 8

POINTERS = (
    *("table", "indices", "offsets", "weights", "out", "bag_ids"),
    *("sorted_indices", "sorted_bag_ids", "sorted_weights", "slots"),
    *("grad_output", "grad_values", "grad_rows", "work", "stream"),
)
INTEGERS = ("width", "batch", "hotness", "nnz", "distinct_rows", "is_half", "is_64_bit")


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in POINTERS),
        ("work_bytes", ctypes.c_size_t),
        *((name, ctypes.c_int) for name in INTEGERS),
    )


def load_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path.resolve()))
    library.run_stages.argtypes = (ctypes.POINTER(Problem), ctypes.c_int)
    library.run_stages.restype = ctypes.c_char_p
    return library


class PointerApi:
    """Every array is allocated beforehand, and the gradient has the exact count of rows."""

    def __init__(self, library: ctypes.CDLL, work: Workload) -> None:
        case = work.case
        self._library = library
        self._arrays: dict[str, Tensor] = {}
        self._problem = Problem(
            stream=torch.cuda.current_stream().cuda_stream,
            width=case.width,
            batch=case.batch,
            hotness=case.hotness or 0,
            nnz=work.nnz,
            distinct_rows=work.distinct_rows,
            is_half=case.dtype == torch.float16,
            is_64_bit=case.index_dtype == torch.int64,
        )
        self._bind(table=work.table, indices=work.indices, grad_output=work.grad_output)
        # Results start wrong, or reused memory could pass for an answer.
        self._bind(
            out=torch.full_like(work.grad_output, torch.nan),
            grad_values=work.table.new_full((work.distinct_rows, case.width), torch.nan),
            grad_rows=work.indices.new_full((work.distinct_rows,), -1),
        )
        for name in ("bag_ids", "sorted_indices", "sorted_bag_ids", "slots"):
            self._bind(**{name: torch.zeros_like(work.indices)})
        if case.hotness is None:
            self._bind(offsets=work.offsets.int())
        if work.weights is not None:
            self._bind(weights=work.weights, sorted_weights=torch.zeros_like(work.weights))
        self._run(SIZE_WORK)
        self._bind(work=work.table.new_empty(max(self._problem.work_bytes, 1), dtype=torch.uint8))

    def _bind(self, **arrays: Tensor) -> None:
        self._arrays.update(arrays)
        for name, array in arrays.items():
            setattr(self._problem, name, array.data_ptr())

    def _run(self, stages: int) -> None:
        if message := self._library.run_stages(ctypes.byref(self._problem), stages):
            raise RuntimeError(message.decode())

    def forward(self) -> Tensor:
        self._run(FORWARD)
        return self._arrays["out"]

    def transpose(self) -> None:
        self._run(TRANSPOSE)

    def backward(self) -> Tensor:
        self._run(BACKWARD)
        return self._arrays["grad_values"]

    def step(self) -> Step:
        self._run(FORWARD | TRANSPOSE | BACKWARD)
        return Step(self._arrays["out"], self._arrays["grad_rows"], self._arrays["grad_values"])
