"""The host's time for small calls on PyTorch tensors, against PyTorch's own. See README.md."""

import argparse
import statistics
import time

import torch
from support import report, targets
from support.cases import Case
from support.reference import Step, check_step, check_values, exact_step
from support.timing import Work
from support.workload import Workload, make_workload
from torch.nn.functional import embedding_bag

import cuembed

SMALL = Case("small", 1_000, 64, torch.float32, 32, 8, 1.05, torch.int64)
SET_SIZES = (2, 256)
# Few enough that the GPU's queue never fills, which would make the host wait.
CALLS_PER_ROUND = 100
WARMING_CALLS = 20


def host_times(calls: dict[str, Work], rounds: int) -> dict[str, float]:
    """Median microseconds a call. The calls take turns, so that a slow spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # The turn before may have waited for another thread, and left this one a cold core.
            for _ in range(WARMING_CALLS):
                call()
            cuembed.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS_PER_ROUND):
                call()
            times[name].append((time.perf_counter() - start) * 1e6 / CALLS_PER_ROUND)
    return {name: statistics.median(found) for name, found in times.items()}


def lookup_calls(work: Workload, with_offsets: bool) -> dict[str, Work]:
    """Both libraries get the same arguments, and their results are checked."""
    table, gradient, capacity = work.table, work.grad_output, work.distinct_rows
    indices = work.indices if with_offsets else work.indices.view(SMALL.batch, -1)
    offsets = work.offsets if with_offsets else None
    parameter = table.detach().requires_grad_()
    optimizer = cuembed.optim.SGD(table.clone(), lr=1e-6)

    def step() -> Step:
        out, t = cuembed.forward(table, indices, offsets, mode="sum", return_transpose=True)
        grad = cuembed.backward(gradient, t, compressed=True, capacity=capacity)
        return Step(out, grad.rows, grad.values)

    def sgd_step() -> None:
        _, t = cuembed.forward(table, indices, offsets, mode="sum", return_transpose=True)
        optimizer.step(gradient, t)

    def torch_step() -> object:
        out = embedding_bag(
            indices, parameter, offsets, mode="sum", sparse=True, include_last_offset=with_offsets
        )
        return torch.autograd.grad(out, parameter, gradient)

    made = cuembed.transpose(indices, offsets, num_rows=SMALL.rows, mode="sum")
    calls: dict[str, Work] = {
        "ours_forward": lambda: cuembed.forward(table, indices, offsets, mode="sum"),
        "ours_inference": lambda: cuembed.forward(
            table, indices, offsets, mode="sum", nan_if_bad=True
        ),
        "ours_transpose": lambda: cuembed.transpose(
            indices, offsets, num_rows=SMALL.rows, mode="sum"
        ),
        "ours_backward": lambda: cuembed.backward(
            gradient, made, compressed=True, capacity=capacity
        ),
        "ours_step": step,
        "ours_sgd_step": sgd_step,
        "torch_forward": lambda: embedding_bag(
            indices, table, offsets, mode="sum", include_last_offset=with_offsets
        ),
        "torch_step": torch_step,
    }
    exact = exact_step(work)
    check_step(step(), exact, is_peer=False)
    check_values("the output", calls["ours_forward"](), exact.out, is_peer=False)
    check_values("PyTorch's output", calls["torch_forward"](), exact.out, is_peer=True)
    return calls


def set_forward(work: Workload, count: int) -> Work:
    """One feature, on the first of many tables, so that only their checks grow with the count."""
    tables = cuembed.TableSet([work.table.clone() for _ in range(count)], mode="sum", features=[0])
    out = tables.forward(work.indices, work.offsets)
    check_values("the set's output", out, exact_step(work).out, is_peer=False)
    return lambda: tables.forward(work.indices, work.offsets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=21, help="of which the median is taken")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be positive")
    torch.manual_seed(0)
    work = make_workload(SMALL, torch.device(args.device))
    name = torch.cuda.get_device_name(work.table.device) if work.table.is_cuda else "CPU"
    print(f"{name}, PyTorch {torch.__version__}; microseconds of the host's time")

    results = []
    for layout in ("fixed", "csr"):
        figures = host_times(lookup_calls(work, layout == "csr"), args.rounds)
        results.append(report.Result(layout, "float32", figures))
        results[-1].add_ratios()
    print(report.format_table(results, with_cases=True))
    for result in results:
        forward, step = (result.figures[f"torch_{stage}"] for stage in ("forward", "step"))
        print(f"PyTorch, {result.case}: forward {forward:.1f}, step {step:.1f}")
        print(f"With nan_if_bad, {result.case}: forward {result.figures['ours_inference']:.1f}")

    few, many = host_times({str(n): set_forward(work, n) for n in SET_SIZES}, args.rounds).values()
    each = (many - few) / (SET_SIZES[1] - SET_SIZES[0])
    print(f"TableSet.forward: {few:.1f} with {SET_SIZES[0]} tables, and {each:.3f} for each more")
    if work.table.is_cuda:
        print(*targets.verdicts("host", results), sep="\n")


if __name__ == "__main__":
    main()
