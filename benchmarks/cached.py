"""SGD steps on a CachedTable, with fresh indices in each. See README.md."""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from support.cases import SUITE, Case
from support.timing import GpuTimer, Timer
from support.workload import fill_uniform, ranks_without_repeats
from torch import Tensor

import cuembed

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
NOMINAL_ROW_US = 0.025  # what a random row of pinned memory costs an H100


class Trainer:
    def __init__(self, table: Tensor | cuembed.CachedTable, grad_output: Tensor) -> None:
        self.table, self.grad_output = table, grad_output
        self.optimizer = cuembed.optim.SGD(table, 1e-3, stochastic_rounding=False)

    def step(self, bags: Tensor, between: Callable[[], object] = lambda: None) -> Tensor:
        out, t = cuembed.forward(self.table, bags, mode="sum", return_transpose=True)
        between()
        self.optimizer.step(self.grad_output, t)
        return out


class Twins:
    """A cached table, and a plain one whose bits it must have."""

    def __init__(self, case: Case, cache_rows: int) -> None:
        plain = uniform(case.rows, case)
        self.case, self.plain = case, Trainer(plain, uniform(case.batch, case))
        self.cache = cuembed.CachedTable(on_host(plain), cache_rows, DEVICE)
        self.cached = Trainer(self.cache, self.plain.grad_output)
        self.by_rank = torch.randperm(case.rows, device=DEVICE).to(case.index_dtype)

    def draw(self, count: int) -> Iterator[Tensor]:
        return (self.by_rank[draw_ranks(self.case)] for _ in range(count))

    def warm_up(self, steps: int) -> None:
        for bags in self.draw(steps):
            check_same("the output", self.cached.step(bags), self.plain.step(bags))

    def time(self, timer: Timer, step: Callable[[Tensor, Tensor], object]) -> dict[str, float]:
        """Times `step(bags, next bags)`, and gives its mean counts."""
        batches = list(self.draw(timer.repeats + 1))
        mine, plain = zip(batches, batches[1:], strict=False), iter(batches)  # noqa: RUF007
        before = self.cache.stats()
        took = timer.time(lambda: step(*next(mine)))
        counts = {
            name: (n - before[name]) / timer.repeats for name, n in self.cache.stats().items()
        }
        return {"step": took, "plain": timer.time(lambda: self.plain.step(next(plain))), **counts}

    def check_tables(self) -> None:
        self.cache.flush()
        check_same("the table", self.cache.host_table.to(DEVICE), self.plain.table)


def uniform(rows: int, case: Case) -> Tensor:
    return fill_uniform(torch.empty(rows, case.width, dtype=case.dtype, device=DEVICE), -1)


def on_host(table: Tensor) -> Tensor:
    """In NumPy's memory, which asks for huge pages."""
    return torch.from_numpy(np.zeros(table.shape, np.float16)).copy_(table)


def draw_ranks(case: Case) -> Tensor:
    return ranks_without_repeats(case, case.hotness or 1, DEVICE).view(case.batch, -1)


def check_same(what: str, found: Tensor, expected: Tensor) -> None:
    if not torch.equal(found, expected):
        raise AssertionError(f"{what} differs from the uncached table's")


def verdict(is_met: bool) -> str:
    return ("met" if is_met else "MISSED") if HAS_GPU else "for an H100"


def bus_time(pinned: Tensor, reads: int, writes: int, timer: Timer) -> float:
    """Of PyTorch's kernels, which read and then write as many random rows. None is changed."""
    interface = {"shape": (len(pinned), pinned[0].nbytes // 16), "typestr": "<c16", "version": 2}
    interface["data"] = (pinned.data_ptr(), False)
    table = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    if table.data_ptr() != pinned.data_ptr():
        raise AssertionError("PyTorch has copied the pinned table")
    read, written = torch.randperm(len(table), device=DEVICE)[: reads + writes].split(
        [reads, writes]
    )
    rows = table[written]
    return timer.time(lambda: (table[read], table.index_copy_(0, written, rows)))


def run_tenth(case: Case, timer: Timer, warm_up: int) -> None:
    twins = Twins(case, case.rows // 10)
    twins.warm_up(warm_up)
    found = twins.time(timer, lambda bags, _: twins.cached.step(bags))
    hits = 100 * found["hits"] / (found["hits"] + found["misses"])
    best = 100 * float((draw_ranks(case) < case.rows // 10).double().mean())
    reads, writes = round(found["misses"]), round(found["write_backs"])
    nominal = (reads + writes) * NOMINAL_ROW_US
    print(f"A tenth cached: hits {hits:.1f}%, and {best:.1f}% with the most likely rows", end="")
    print(f"; target within 3 points: {verdict(hits >= best - 3)}")
    print(
        f"  a step has {reads:,} misses, {found['bypasses']:,.0f} of them without a slot,", end=""
    )
    print(f" and {writes:,} write-backs; it takes {found['step']:.0f} us")
    buses = {"at 25 ns a row": nominal}
    if HAS_GPU:
        buses["measured"] = bus_time(twins.cache.host_table, reads, writes, timer)
    for name, bus in buses.items():
        ratio = found["step"] / bus
        print(f"  bus time {name} {bus:.0f} us: {ratio:.2f}x; target 1.3x: {verdict(ratio <= 1.3)}")
    twins.check_tables()


def run_prefetch(case: Case, timer: Timer, warm_up: int) -> None:
    """A tenth has no room for the next batch's rows beside this one's."""
    twins = Twins(case, case.rows // 5)
    twins.warm_up(warm_up)
    layer = torch.randn(case.batch // 8, case.batch // 8, dtype=case.dtype, device=DEVICE)

    def dense(coming: Tensor | None = None) -> None:
        if coming is not None:
            twins.cache.prefetch(coming)
        for _ in range(8):
            layer @ layer

    alone = timer.time(dense)
    late = twins.time(timer, lambda bags, _: twins.cached.step(bags, dense))
    early = twins.time(timer, lambda bags, coming: twins.cached.step(bags, partial(dense, coming)))
    twins.check_tables()
    print(f"A fifth cached, with {alone:.0f} us of dense layers in the step:")
    for name, found in (("without", late), ("with", early)):
        print(f"  {name} prefetch {found['step']:.0f} us and {found['misses']:,.0f} misses")


def run_all_cached(case: Case, timer: Timer, _: int) -> None:
    twins = Twins(case, case.rows)
    for rows in twins.by_rank.split(1 << 20):
        cuembed.forward(twins.cache, rows[:, None], mode="sum")
    twins.warm_up(3)
    found = twins.time(timer, lambda bags, _: twins.cached.step(bags))
    twins.check_tables()
    ratio = found["step"] / found["plain"]
    print(f"All cached: {found['step']:.0f} us with {found['misses']:.0f} misses", end="")
    print(f", uncached {found['plain']:.0f} us: {ratio:.2f}x; target 1.3x: {verdict(ratio <= 1.3)}")


def run_larger(case: Case, timer: Timer, _: int) -> None:
    """The plain twin has only the rows that are named, in their order."""
    memory = torch.cuda.mem_get_info()[1] if HAS_GPU else 1 << 28
    case = replace(case, rows=int(1.02 * memory) // (2 * case.width), index_dtype=torch.int64)
    by_rank = torch.randperm(case.rows, device=DEVICE)
    batches = torch.stack([by_rank[draw_ranks(case)] for _ in range(2 * timer.repeats)])
    named, compact = batches.unique(return_inverse=True)
    plain = Trainer(uniform(len(named), case), uniform(case.batch, case))

    start = time.perf_counter()
    host = np.empty((case.rows, case.width), np.float16)
    with ThreadPoolExecutor() as pool:  # pinning would touch the pages on one thread
        list(pool.map(lambda part: part.view(np.uint8).fill(0), np.array_split(host, 256)))
    table = torch.from_numpy(host).index_copy_(0, named.cpu(), plain.table.cpu())
    cached = Trainer(cuembed.CachedTable(table, case.rows // 10, DEVICE), plain.grad_output)
    print(
        f"A table of {host.nbytes / 1e9:.1f} GB, beside {memory / 1e9:.1f} GB on the device", end=""
    )
    print(f", is filled and pinned in {time.perf_counter() - start:.0f} s", flush=True)

    for bags, same in zip(batches[: timer.repeats], compact, strict=False):
        check_same("the output", cached.step(bags), plain.step(same))
    timed = iter(batches[timer.repeats :])
    took = timer.time(lambda: cached.step(next(timed)))
    for same in compact[timer.repeats :]:
        plain.step(same)
    cached.table.flush()
    check_same("the table", table[named.cpu()].to(DEVICE), plain.table)
    print(f"  {len(batches)} steps give the bits of an uncached table; one takes {took:.0f} us")


PARTS = {"tenth": run_tenth, "prefetch": run_prefetch, "all": run_all_cached, "larger": run_larger}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS)[:-1], help="what to run")
    add("--repeats", type=int, default=15, help="the times that a median is taken of")
    add("--warm-up", type=int, default=60, help="the steps that fill a partial cache")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be positive")
    case = SUITE[0] if HAS_GPU else replace(SUITE[0], rows=100_000, batch=655)
    timer = (GpuTimer if HAS_GPU else Timer)(args.repeats)
    print(torch.cuda.get_device_name() if HAS_GPU else "CPU, at a hundredth of the size")
    for part in args.parts:
        torch.manual_seed(0)
        PARTS[part](case, timer, args.warm_up)


if __name__ == "__main__":
    main()
