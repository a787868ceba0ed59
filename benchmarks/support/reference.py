"""The exact results of a workload, in float64, and how far others are from them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .workload import Workload

# For each row's relative error. Rounding to float16 alone gives up to 4.9e-4.
ROW_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# For the whole result of a peer, which may add up a float16 gradient in float16.
PEER_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.1, torch.bfloat16: 0.1}


class Step(NamedTuple):
    """What a step computes: the output, and the gradient of the rows that were named."""

    out: Tensor
    rows: Tensor
    values: Tensor


class Error(NamedTuple):
    overall: float
    worst_row: float


def slices(count: int, like: Tensor) -> Iterator[slice]:
    """Cuts `count` rows as wide as `like` into pieces whose float64 copies stay small."""
    length = max(1, (1 << (25 if like.is_cuda else 18)) // like.shape[1])
    return (slice(start, start + length) for start in range(0, count, length))


def add_up(work: Workload, source: Tensor, picks: Tensor, targets: Tensor, count: int) -> Tensor:
    sums = source.new_zeros((count, source.shape[1]), dtype=torch.float64)
    for part in slices(work.nnz, source):
        terms = source.index_select(0, picks[part]).double()
        if work.weights is not None:
            terms *= work.weights[part, None].double()
        sums.index_add_(0, targets[part], terms)
    return sums


def bag_of_each_index(work: Workload) -> Tensor:
    return torch.repeat_interleave(work.offsets.long().diff())


def exact_forward(work: Workload) -> Tensor:
    return add_up(work, work.table, work.indices, bag_of_each_index(work), work.case.batch)


def exact_step(work: Workload) -> Step:
    rows, slots = torch.unique(work.indices.long(), return_inverse=True)
    values = add_up(work, work.grad_output, bag_of_each_index(work), slots, rows.numel())
    return Step(exact_forward(work), rows, values)


def relative_error(result: Tensor, exact: Tensor) -> Error:
    if result.shape != exact.shape:
        raise AssertionError(f"the shape is {tuple(result.shape)}, not {tuple(exact.shape)}")
    parts = slices(len(exact), exact)
    errors = torch.cat([(result[part].double() - exact[part]).norm(dim=1) for part in parts])
    sizes = exact.norm(dim=1)
    # Rows near zero are measured absolutely, since float16 has few digits there.
    return Error(float(errors.norm() / sizes.norm()), float((errors / sizes.clamp(min=0.01)).max()))


def check_values(what: str, result: Tensor, exact: Tensor, *, is_peer: bool) -> float:
    """Raises unless `result` is right, and returns its overall relative error."""
    error = relative_error(result, exact)
    found = error.overall if is_peer else error.worst_row
    allowed = (PEER_TOLERANCE if is_peer else ROW_TOLERANCE)[result.dtype]
    if math.isnan(found) or found > allowed:
        raise AssertionError(f"{what} has a relative error of {found:.1e}, above {allowed:.0e}")
    return error.overall


def check_step(step: Step, exact: Step, *, is_peer: bool) -> float:
    """Raises unless `step` is right, and returns the relative error of its gradient."""
    check_values("the output", step.out, exact.out, is_peer=is_peer)
    if not torch.equal(step.rows.long(), exact.rows):
        raise AssertionError("the gradient names the wrong rows")
    return check_values("the gradient", step.values, exact.values, is_peer=is_peer)
