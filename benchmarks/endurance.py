"""Whether time and memory grow linearly with the batch, and whether a long training leaks."""

import argparse
import ctypes
import gc
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from support.cases import SHRUNKEN_SUITE, SUITE, Case
from support.measure import gpu_memory
from support.python_apis import Ours
from support.reference import check_step, exact_step
from support.timing import GpuTimer, Timer
from support.workload import make_workload, raw
from torch import Tensor

import cuembed
import cuembed.torch

GROWTH = 10
# A batch that outgrows the caches costs more for each index, but not twice as much.
MOST_TIME_RATIO = 2 * GROWTH
MOST_MEMORY_RATIO = 1.1 * GROWTH
# In 40,000 steps, the smallest leak of malloc or Python would be more than this.
MOST_LEAKED_BYTES = 1 << 20
WARM_UP_STEPS = 2_000
ROWS, WIDTH, BAGS, HOTNESS, BATCHES = 10_000, 16, 32, 8, 16

Step = Callable[[Tensor], None]
Table = Tensor | cuembed.DynamicTable


class Plain:
    """A plain table and its batches. Every lookup takes 1 from its row, so all sums are exact."""

    def __init__(self, device: torch.device) -> None:
        self.table = torch.zeros(ROWS, WIDTH, device=device)
        self._batches = torch.randint(ROWS, (BATCHES, BAGS, HOTNESS), device=device)

    def batches(self) -> Iterator[Tensor]:
        # Each is a new tensor, so that a reference kept to one shows.
        return (indices.detach() for indices in itertools.cycle(self._batches))

    def own_bytes(self) -> dict[str, int]:
        return {}

    def is_right_after(self, steps: int) -> bool:
        turns = torch.bincount(torch.arange(steps, device=self.table.device) % BATCHES)
        weights = turns.repeat_interleave(BAGS * HOTNESS)
        lookups = torch.bincount(self._batches.view(-1), weights, ROWS)
        return bool((self.table == -lookups[:, None]).all())


class Evicting:
    """A full dynamic table, in which every step's new ids evict as many old ones.

    Half of a batch names the same `HOT` ids, twice each. The other half is a window that slides
    along the numbers, so that each step brings `NEW` ids, which `LIFE` steps name.
    """

    HOT, NEW, LIFE = 64, 32, 4
    # The ids of one step are equally old, so room for whole steps leaves eviction no choice.
    KEPT = 300 * NEW

    def __init__(self, device: torch.device) -> None:
        self._device = device
        zeros, rows = cuembed.init.Constant(0), self.HOT + self.KEPT
        self.table = cuembed.DynamicTable(WIDTH, device=device, init=zeros, max_rows=rows)
        self._hot = -1 - torch.arange(self.HOT, device=device)

    def batches(self) -> Iterator[Tensor]:
        window = torch.arange(self.LIFE * self.NEW, device=self._device)
        numbers = torch.cat([self._hot, window, self._hot]).view(BAGS, HOTNESS)
        # `raw` is a product, so a sum of raw ids is the raw id of the sum.
        stride = raw((numbers >= 0) * self.NEW)
        return itertools.accumulate(itertools.repeat(stride), initial=raw(numbers))

    def own_bytes(self) -> dict[str, int]:
        """The table allocates for itself, so PyTorch does not count these."""
        stats = self.table.stats()
        return {"the table's memory": sum(stats[key] for key in stats if key.endswith("_bytes"))}

    def is_right_after(self, steps: int) -> bool:
        end = (steps - 1 + self.LIFE) * self.NEW
        kept = torch.arange(end - self.KEPT, end, device=self._device)
        ids = raw(torch.cat([self._hot, kept]))
        lives = ((end - 1 - kept) // self.NEW + 1).clamp(max=self.LIFE)
        lookups = torch.cat([torch.full_like(self._hot, 2 * steps), lives])
        stats = self.table.stats()
        counts = [stats[key] for key in ("admitted", "evicted", "rejected")]
        return (
            counts == [self.HOT + end, end - self.KEPT, 0]
            and self.table.ids().tolist() == sorted(ids.tolist())
            and bool((self.table.rows(ids) == -lookups[:, None]).all())
        )


def host_bytes(field: str = "VmRSS") -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_bytes(ours: Ours, device: torch.device) -> int:
    """Of a step, with its results."""
    if device.type == "cuda":
        return sum(gpu_memory(ours.step))
    # Freed memory would otherwise be used again unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = host_bytes()
    ours.step()
    return host_bytes("VmHWM") - before


def measure_step(case: Case, device: torch.device, timer: Timer) -> tuple[float, int]:
    work = make_workload(case, device)
    ours = Ours(work)
    check_step(ours.step(), exact_step(work), is_peer=False)
    return timer.time(ours.step), peak_bytes(ours, device)


def growth(cases: list[Case], device: torch.device, timer: Timer) -> Iterator[str]:
    """Prints a table, and yields what is wrong."""
    names = ("step us", "peak MB")
    print(f"\n{'':12}", *(f"{name:>12}{f'at {GROWTH}x':>10}{'ratio':>6}" for name in names))
    for case in cases:
        sizes = (case, replace(case, batch=GROWTH * case.batch))
        pairs = list(zip(*(measure_step(size, device, timer) for size in sizes), strict=True))
        ratios = [large / max(small, 1) for small, large in pairs]
        cells = zip(pairs, (1, 1e6), ratios, strict=True)
        print(f"{case.name:12}", *(f"{a / u:12.1f}{b / u:10.1f}{r:6.1f}" for (a, b), u, r in cells))
        # The CPU's figures are too coarse to be held to a bound.
        if device.type == "cuda" and (ratios[0] > MOST_TIME_RATIO or ratios[1] > MOST_MEMORY_RATIO):
            yield f"{case.name} grows faster than its batch"


def plain_step(table: Table, grad_output: Tensor) -> Step:
    optimizer = cuembed.optim.SGD(table, 1)

    def step(indices: Tensor) -> None:
        _, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
        optimizer.step(grad_output, t)

    return step


def torch_step(table: Table, grad_output: Tensor) -> Step:
    module = cuembed.torch.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum")
    optimizer = cuembed.torch.optim.SGD(module.parameters(), lr=1)

    def step(indices: Tensor) -> None:
        module(indices).backward(grad_output)
        optimizer.step()
        optimizer.zero_grad()

    return step


def held_bytes(device: torch.device) -> dict[str, int]:
    cuembed.synchronize()
    gc.collect()
    if device.type != "cuda":
        return {"host RSS": host_bytes()}
    free, total = torch.cuda.mem_get_info()
    return {
        "host RSS": host_bytes(),
        "PyTorch's GPU memory": torch.cuda.memory_allocated(),
        "all GPU memory": total - free,
    }


def leaks(
    name: str,
    kind: type[Plain | Evicting],
    make_step: Callable[[Table, Tensor], Step],
    steps: int,
    device: torch.device,
) -> Iterator[str]:
    """Prints the memory before and after, and yields what is wrong."""
    training = kind(device)
    step = make_step(training.table, torch.ones(BAGS, WIDTH, device=device))
    coming = training.batches()

    def train(count: int) -> dict[str, int]:
        for indices in itertools.islice(coming, count):
            step(indices)
        return training.own_bytes() | held_bytes(device)

    before = train(WARM_UP_STEPS)
    start = time.perf_counter()
    after = train(steps)
    print(f"\n{name}: {steps:,} steps in {time.perf_counter() - start:.1f} s")
    for memory, held in after.items():
        print(f"  {memory:22}{before[memory] / 1e6:10.3f} MB before{held / 1e6:10.3f} MB after")
        if held - before[memory] > MOST_LEAKED_BYTES:
            yield f"{name} leaks {memory}"
    if not training.is_right_after(WARM_UP_STEPS + steps):
        yield f"{name} ends with a wrong table"


def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="*", help="of the suite; by default all")
    add("--steps", type=int, default=100_000, help="of the plain API")
    add("--torch-steps", type=int, default=100_000 if on_gpu else 10_000, help="of cuembed.torch")
    add("--dynamic-steps", type=int, default=40_000 if on_gpu else 10_000, help="of each API")
    options = parser.parse_args()
    torch.manual_seed(0)
    # Handing each backward pass to another thread would take longer than the step.
    torch.autograd.set_multithreading_enabled(False)

    device = torch.device("cuda" if on_gpu else "cpu")
    print(torch.cuda.get_device_name() if on_gpu else "No GPU: the CPU, with smaller cases")
    cases = SUITE if on_gpu else SHRUNKEN_SUITE
    cases = [case for case in cases if options.cases is None or case.name in options.cases]
    problems = [
        *leaks("cuembed", Plain, plain_step, options.steps, device),
        *leaks("cuembed.torch", Plain, torch_step, options.torch_steps, device),
        *leaks("cuembed, dynamic", Evicting, plain_step, options.dynamic_steps, device),
        *leaks("cuembed.torch, dynamic", Evicting, torch_step, options.dynamic_steps, device),
        *growth(cases, device, GpuTimer(5) if on_gpu else Timer(3)),
    ]
    for problem in problems:
        print("FAILED:", problem)
    if not problems:
        print("\nEvery table is right, and no memory grew by more than 1 MB.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
