"""Runs one step of each case of the suite for a profiler. See README.md."""

import torch
from support.cases import SUITE
from support.python_apis import Ours
from support.reference import check_step, exact_step
from support.timing import GpuTimer
from support.workload import make_workload


def main() -> None:
    timer = GpuTimer(repeats=1)
    for case in SUITE:
        torch.manual_seed(0)
        work = make_workload(case, torch.device("cuda"))
        ours = Ours(work)
        check_step(ours.step(), exact_step(work), is_peer=False)
        print(case.name, flush=True)
        torch.cuda.cudart().cudaProfilerStart()
        timer.time(ours.step)
        torch.cuda.cudart().cudaProfilerStop()


if __name__ == "__main__":
    main()
