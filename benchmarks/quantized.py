"""Forward and GEMV on quantized tables, against the same on float16. See README.md."""

import argparse
import ctypes
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial

import torch
from support.cases import CPU_SUITE, SUITE
from support.reference import check_values, exact_forward, slices
from support.timing import GpuTimer, Timer
from support.workload import Workload, make_workload
from torch import Tensor

import cuembed

FORMATS = ("int8", "fp8_e4m3", "fp8_e5m2", "int4")
# How many times as fast as on float16 the uniform case's forward should be, on an H100.
TARGETS = dict(zip(FORMATS, (1.6, 1.6, 1.6, 2.3), strict=True))


def measure(
    work: Workload, table: Tensor | cuembed.QuantizedTable, timer: Timer
) -> dict[str, float]:
    """`work.table` holds the numbers of `table`."""
    hotness = work.case.hotness
    bags = (work.indices, work.offsets) if hotness is None else (work.indices.view(-1, hotness),)
    out = torch.empty_like(work.grad_output)
    forward = partial(cuembed.forward, table, *bags, mode="sum", weights=work.weights, out=out)
    check_values("the output", forward(), exact_forward(work), is_peer=False)

    query = work.grad_output[0]
    gemv = partial(cuembed.gemv, table, query, out_dtype="float32")
    parts = slices(work.case.rows, work.table)
    exact = torch.cat([work.table[part].double() @ query.double() for part in parts])
    check_values("the scores", gemv()[None], exact[None], is_peer=False)
    return {"forward": timer.time(forward), "gemv": timer.time(gemv)}


def run_case(work: Workload, timer: Timer) -> None:
    plain = measure(work, work.table, timer)
    print(f"{work.case.name:12}{'float16':10}{plain['forward']:9.1f}{plain['gemv']:16.1f}")
    for format in FORMATS:
        quantize = partial(cuembed.quantize, work.table, format)
        small = quantize()
        ours = measure(replace(work, table=small.dequantize()), small, timer)
        gains = {stage: plain[stage] / time for stage, time in ours.items()}
        line = "".join(f"{ours[stage]:9.1f}{gain:6.2f}x" for stage, gain in gains.items())
        line += f"{timer.wall_clock(quantize, repeats=3):11.0f}"
        if work.case.name == "uniform" and work.table.is_cuda:
            verdict = "met" if gains["forward"] >= TARGETS[format] else "MISSED"
            line += f"  target {TARGETS[format]}x: {verdict}"
        print(f"{'':12}{format:10}{line}", flush=True)


def limit_fetches(size: int) -> None:
    """Sets `cudaLimitMaxL2FetchGranularity`, which PyTorch has no call for."""
    torch.cuda.synchronize()  # makes its context current
    limit = 5  # CU_LIMIT_MAX_L2_FETCH_GRANULARITY
    if status := ctypes.CDLL("libcuda.so.1").cuCtxSetLimit(limit, ctypes.c_size_t(size)):
        raise RuntimeError(f"cuCtxSetLimit failed with status {status}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", default=["*"], metavar="PATTERN", help="names; * is a wildcard")
    add("--repeats", type=int, default=15, help="the times that a median is taken of")
    add("--fetch-bytes", type=int, choices=(32, 64, 128), help="what L2 reads from memory at once")
    args = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    cases = SUITE if has_gpu else CPU_SUITE[: len(SUITE)]
    cases = [case for case in cases if any(fnmatch(case.name, p) for p in args.cases)]
    if not cases or args.repeats < 1:
        parser.error("--cases must match a case of the suite, and --repeats be positive")
    if args.fetch_bytes and has_gpu:
        limit_fetches(args.fetch_bytes)
    timer = (GpuTimer if has_gpu else Timer)(args.repeats)
    print(torch.cuda.get_device_name() if has_gpu else "CPU", "in microseconds")
    print(f"{'':22}{'forward':>9}{'gemv':>16}{'quantize':>18}")
    for case in cases:
        torch.manual_seed(0)
        device = torch.device("cuda" if has_gpu else "cpu")
        run_case(make_workload(replace(case, dtype=torch.float16), device), timer)


if __name__ == "__main__":
    main()
