"""Checks and times cuembed.torch against torch.nn, by wall clock with autograd. See README.md."""

import argparse
import sys
from fnmatch import fnmatch
from functools import partial

import torch
from support import report, targets
from support.cases import CPU_SUITE, SUITE, TRAIN, Case, SetCase
from support.measure import Figures
from support.reference import Step, check_step, exact_step
from support.timing import GpuTimer, Timer
from support.training import LR, check_update, sgd_rates
from support.workload import Workload, make_workload
from torch import Tensor, nn

import cuembed.torch


class OneTable:
    """Either library's module, on the workload's own table and with the same inputs."""

    def __init__(self, work: Workload, kind: type[nn.EmbeddingBag], sparse: bool) -> None:
        hotness = work.case.hotness
        self.module = kind.from_pretrained(
            work.table, freeze=False, mode="sum", sparse=sparse, include_last_offset=not hotness
        )
        self._grad_output = work.grad_output
        self._inputs: tuple[Tensor | None, ...] = (
            (work.indices.view(-1, hotness),)
            if hotness
            else (work.indices, work.offsets, work.weights)
        )

    def run(self) -> Tensor:
        out = self.module(*self._inputs)
        out.backward(self._grad_output)
        return out


class Collection:
    def __init__(self, works: list[Workload]) -> None:
        tables = {f"t{number}": work.table for number, work in enumerate(works)}
        self.module = cuembed.torch.EmbeddingBagCollection(tables, mode="sum")
        lengths = torch.cat([work.offsets.diff() for work in works])
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        indices = torch.cat([work.indices for work in works])
        self._features = cuembed.torch.KeyedBags(list(tables), indices, offsets)
        self._grad_output = torch.cat([work.grad_output for work in works], dim=1)

    def run(self) -> None:
        self.module(self._features).values().backward(self._grad_output)


def gradient_step(model: OneTable, must_coalesce: bool) -> tuple[Tensor, Tensor]:
    out, weight = model.run(), model.module.weight
    grad, weight.grad = weight.grad, None
    return out, grad.coalesce() if must_coalesce else grad


def check_gradient(out: Tensor, grad: Tensor, exact: Step, is_peer: bool) -> None:
    named = (
        (grad._indices()[0], grad._values()) if grad.is_sparse else (exact.rows, grad[exact.rows])
    )
    check_step(Step(out.detach(), *named), exact, is_peer=is_peer)
    if not grad.is_sparse and grad.index_fill_(0, exact.rows, 0).any():
        raise AssertionError("the gradient is not zero in a row that was not named")


def measure_gradients(work: Workload, exact: Step, timer: Timer, is_peer: bool) -> Figures:
    """Our sparse step is held against the faster of PyTorch's two."""
    kind = nn.EmbeddingBag if is_peer else cuembed.torch.EmbeddingBag
    figures = {}
    for name, sparse in (("dense_step", False), ("sparse_step", True)):
        step = partial(gradient_step, OneTable(work, kind, sparse), sparse and is_peer)
        check_gradient(*step(), exact, is_peer)
        figures[name] = timer.wall_clock(step)
    return figures | {"sparse_step": min(figures.values())} if is_peer else figures


def update_step(models: list[OneTable | Collection], optimizer: torch.optim.Optimizer) -> None:
    for model in models:
        model.run()
    optimizer.step()
    optimizer.zero_grad()


def measure_fused_update(works: list[Workload], exact: list[Step], timer: Timer) -> Figures:
    is_one = len(works) == 1
    model = OneTable(works[0], cuembed.torch.EmbeddingBag, False) if is_one else Collection(works)
    optimizer = cuembed.torch.optim.SGD(model.module.parameters(), LR, stochastic_rounding=False)
    step = partial(update_step, [model], optimizer)
    check_update(step, sgd_rates, works, exact)
    return {"sgd_step": timer.wall_clock(step)}


def measure_pytorch_update(works: list[Workload], timer: Timer) -> Figures:
    """Unchecked: it adds a row's duplicates one at a time, and a float16 row loses many."""
    models = [OneTable(work, nn.EmbeddingBag, True) for work in works]
    optimizer = torch.optim.SGD([model.module.weight for model in models], LR)
    step = partial(update_step, list(models), optimizer)
    step()
    return {"sgd_step": timer.wall_clock(step, repeats=3)}


def measure_engine(device: torch.device, timer: Timer) -> float:
    """What every step of either library pays to autograd itself."""
    leaf, grad = torch.ones(1, device=device, requires_grad=True), torch.ones(1, device=device)

    def step() -> None:
        leaf.view(1).backward(grad)
        leaf.grad = None

    step()
    return timer.wall_clock(step)


def measure(case: Case | SetCase, device: torch.device, timer: Timer) -> report.Result:
    result = report.Result(case.name, str(case.dtype).removeprefix("torch."))
    torch.manual_seed(0)
    works = [make_workload(table, device) for table in case.tables]
    exact = [exact_step(work) for work in works]
    try:
        if isinstance(case, Case):
            result.add("ours", measure_gradients(works[0], exact[0], timer, is_peer=False))
            result.add("torch", measure_gradients(works[0], exact[0], timer, is_peer=True))
        result.add("ours", measure_fused_update(works, exact, timer))
        result.add("torch", measure_pytorch_update(works, timer))
    except AssertionError as error:
        result.failures.append(str(error))
    result.add_ratios()
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="PATTERN")
    parser.add_argument("--sets", action="store_true", help="the sets of tables, not the suite")
    parser.add_argument("--repeats", type=int, default=15, help="of which the median is taken")
    parser.add_argument("--one-thread", action="store_true", help="backward on the caller's thread")
    args = parser.parse_args()
    torch.autograd.set_multithreading_enabled(not args.one_thread)
    on_gpu = torch.cuda.is_available()
    suite = SUITE if on_gpu else [case for case in CPU_SUITE if case.dtype == torch.float32]
    offered = [case for case in TRAIN if isinstance(case, SetCase)] if args.sets else suite
    cases = [case for case in offered if any(fnmatch(case.name, p) for p in args.cases)]
    if not cases or args.repeats < 1:
        parser.error("--repeats must be positive, and --cases match one in support/cases.py")
    timer = GpuTimer(args.repeats) if on_gpu else Timer(args.repeats)
    where = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{where}, PyTorch {torch.__version__}; microseconds by wall clock")
    device = torch.device("cuda" if on_gpu else "cpu")
    print(f"A backward pass with nothing to compute takes {measure_engine(device, timer):.0f}")

    results = []
    for case in cases:
        results.append(result := measure(case, device, timer))
        found = [f"{name} {x:.0f}" for name, x in result.figures.items() if "_vs_" not in name]
        found += [f"FAILED: {failure}" for failure in result.failures]
        print(f"{case.name}: {', '.join(found)}", flush=True)
    return targets.conclude("torch", results, is_whole_set=cases == SUITE)


if __name__ == "__main__":
    sys.exit(main())
