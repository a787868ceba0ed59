"""Checks and then times each library on a workload."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .pointer_api import PointerApi
from .python_apis import Ours, PyTorch
from .reference import Step, check_step, check_values, relative_error
from .timing import Timer
from .workload import Workload

Figures = dict[str, float]

STAGES = ("forward", "transpose", "backward", "step")
UPDATES = ("sgd_step", "rowwise_step", "stochastic_sgd_step")

# Measured on an H100 80GB: the smallest kernel, and a copy's bytes read plus written.
LAUNCH_MICROSECONDS = 4.3
BYTES_PER_MICROSECOND = 3.04e6


def floors(work: Workload) -> Figures:
    """The least time that each stage could take on an H100."""
    gather = LAUNCH_MICROSECONDS + work.least_bytes() / BYTES_PER_MICROSECOND
    sort = LAUNCH_MICROSECONDS + work.indices.nbytes / BYTES_PER_MICROSECOND
    return {"forward": gather, "transpose": sort, "backward": gather, "step": 2 * gather + sort}


def measure_stages(library: Ours | PointerApi, exact: Step, timer: Timer, is_peer: bool) -> Figures:
    first = Step(*(part.clone() for part in library.step()))
    error = check_step(first, exact, is_peer=is_peer)
    rounding = relative_error(exact.values.to(first.values.dtype), exact.values).overall
    same_bits = all(torch.equal(a, b) for a, b in zip(first, library.step(), strict=True))
    check_values("the output", library.forward(), exact.out, is_peer=is_peer)
    check_values("the gradient", library.backward(), exact.values, is_peer=is_peer)
    figures = {stage: timer.time(getattr(library, stage)) for stage in STAGES}
    figures["same_bits"] = int(same_bits)
    if first.values.element_size() == 2 and rounding > 0:
        figures["error_over_rounding"] = error / rounding
    return figures


def check_forward(library: Ours | PyTorch, exact: Tensor) -> None:
    check_values("the output", library.forward(), exact, is_peer=isinstance(library, PyTorch))


def measure_forward(library: Ours | PyTorch, exact: Tensor, timer: Timer) -> Figures:
    check_forward(library, exact)
    return {"forward": timer.time(library.forward)}


def gpu_memory(call: Callable[[], object]) -> tuple[int, int]:
    """The bytes that a call's result holds, and the most that it used beyond those."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    result = call()
    stats = torch.cuda.memory_stats()
    del result
    after, peak = stats["requested_bytes.all.current"], stats["requested_bytes.all.peak"]
    return after - before, peak - after


def measure_ours(work: Workload, exact: Step, timer: Timer) -> Figures:
    ours = Ours(work)
    figures = measure_stages(ours, exact, timer, is_peer=False)
    check_step(ours.waiting_step(), exact, is_peer=False)
    figures["waiting_step"] = timer.wall_clock(ours.waiting_step)
    if work.table.is_cuda:
        scratch = max(gpu_memory(call)[1] for call in (ours.forward_and_transpose, ours.backward))
        figures["scratch_bytes"] = scratch
        figures["scratch_per_index"] = scratch / work.nnz
        figures["scratch_excess_mb"] = max(scratch - 32 * work.nnz, 0) / 1e6
        figures["transpose_per_index"] = gpu_memory(ours.transpose)[0] / work.nnz
    return figures


def measure_pytorch(work: Workload, exact: Step, timer: Timer, with_step: bool) -> Figures:
    """The step is the faster of the dense gradient and the sparse one, coalesced."""
    pytorch = PyTorch(work)
    figures = measure_forward(pytorch, exact.out, timer)
    if not with_step:
        return figures

    def checked_trial(sparse: bool) -> float:
        out, grad = pytorch.step(sparse)
        named = (grad.indices()[0], grad.values()) if sparse else (exact.rows, grad[exact.rows])
        check_step(Step(out, *named), exact, is_peer=True)
        del out, grad, named
        return timer.time(partial(pytorch.step, sparse), repeats=3)

    faster = min((False, True), key=checked_trial)
    return figures | {"step": timer.time(partial(pytorch.step, faster))}
