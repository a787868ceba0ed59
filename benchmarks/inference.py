"""What it costs a forward to give NaN for a bag with a bad entry. See README.md."""

import argparse
from functools import partial
from statistics import geometric_mean

import torch
from support.cases import CPU_SUITE, SUITE
from support.reference import check_values, exact_forward
from support.timing import GpuTimer, Timer
from support.workload import Workload, make_workload

import cuembed


def measure(work: Workload, nan_if_bad: bool, timer: Timer) -> float:
    hotness = work.case.hotness
    bags = (work.indices, work.offsets) if hotness is None else (work.indices.view(-1, hotness),)
    options = {"mode": "sum", "weights": work.weights, "out": torch.empty_like(work.grad_output)}
    forward = partial(cuembed.forward, work.table, *bags, nan_if_bad=nan_if_bad, **options)
    check_values("the output", forward(), exact_forward(work), is_peer=False)
    return timer.time(forward)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    has_gpu = torch.cuda.is_available()
    device, timer = torch.device("cuda" if has_gpu else "cpu"), (GpuTimer if has_gpu else Timer)(15)
    print(torch.cuda.get_device_name() if has_gpu else "CPU", "in microseconds")
    print(f"{'':12}{'plain':>9}{'NaN':>9}")
    ratios = []
    for case in SUITE if has_gpu else CPU_SUITE[: len(SUITE)]:
        torch.manual_seed(0)
        work = make_workload(case, device)
        plain, marking = measure(work, False, timer), measure(work, True, timer)
        ratios.append(marking / plain)
        print(f"{case.name:12}{plain:9.1f}{marking:9.1f}{ratios[-1]:6.2f}x", flush=True)
    print(f"{'mean':30}{geometric_mean(ratios):6.2f}x")


if __name__ == "__main__":
    main()
