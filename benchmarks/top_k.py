"""top_k against `(queries @ table.T).topk(k)`, and on the CPU against FAISS too. See README.md."""

import argparse
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean
from typing import NamedTuple

import torch
from support.timing import GpuTimer, Timer
from torch import Tensor

import cuembed


class Case(NamedTuple):
    rows: int
    width: int
    queries: int
    k: int

    def floor(self) -> float:
        """An H100's microseconds to read the float16 table, or for the products if that is more."""
        numbers = self.rows * self.width
        return 4.3 + max(2 * numbers / 3.04e6, 2 * numbers * self.queries / 798e6)

    def __str__(self) -> str:
        return f"{self.rows:>10,} x {self.width:<5}{self.queries:>8}{self.k:>6}"


GPU_CASES = [
    *(Case(1_000_000, 128, queries, 100) for queries in (1, 64, 1024)),
    Case(10_000_000, 128, 1, 100),
    Case(10_000_000, 128, 16, 1000),
    Case(10_000_000, 128, 256, 100),
    Case(1_000_000, 384, 32, 10),
    Case(128_256, 4096, 8, 50),
]
CPU_CASES, INT8_CASE = GPU_CASES[:2], GPU_CASES[3]
HEADING = f"{'table':>18}{'queries':>8}{'k':>6}"


def draw(case: Case, device: str) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    options = {"device": device, "dtype": torch.float16 if device == "cuda" else torch.float32}
    return torch.randn(case.rows, case.width, **options), torch.randn(
        case.queries, case.width, **options
    )


def check(results: tuple[Tensor, ...], table: Tensor, queries: Tensor) -> None:
    """Compares the results of up to 8 queries with sums in float64."""
    step = -(-len(queries) // 8)
    scores, rows = (result[::step] for result in results)
    chosen = queries[::step].double()
    exact = torch.cat([chosen @ part.double().T for part in table.split(1 << 16)], dim=1)
    rounding = table.shape[1] * 2.0**-24  # of a float32 sum, at most
    for expected in (exact.topk(rows.shape[1]).values, exact.gather(1, rows)):
        torch.testing.assert_close(scores.double(), expected, rtol=rounding, atol=0)
    if not (rows.sort().values.diff() > 0).all():
        raise AssertionError("a row was returned twice")


def time_case(case: Case, device: str, timer: Timer) -> dict[str, float]:
    table, queries = draw(case, device)
    works = {
        "ours": partial(cuembed.top_k, table, queries, case.k),
        "PyTorch": lambda: (queries @ table.T).topk(case.k),
    }
    if device == "cpu" and find_spec("faiss"):
        import faiss

        index = faiss.IndexFlatIP(case.width)
        index.add(table.numpy())
        works["FAISS"] = partial(index.search, queries.numpy(), case.k)
    check(works["ours"](), table, queries)
    for work in works.values():
        work()
    return {name: timer.time(work) for name, work in works.items()}


def time_int8(case: Case, timer: Timer) -> float:
    table, queries = draw(case, "cuda")
    small = cuembed.quantize(table, "int8")
    search = partial(cuembed.top_k, small, queries, case.k)
    check(search(), small.dequantize(), queries)
    return timer.time(search)


def hostile_times(case: Case, device: str, timer: Timer) -> Iterator[tuple[str, float]]:
    table, queries = draw(case, device)
    queries = queries.abs()
    rows = torch.arange(case.rows, device=device)
    starts = torch.arange(case.queries + 1, device=device) * case.rows
    # The rows rise along one direction, and their columns round at different points.
    rising = (rows[:, None] / case.rows * (1 + torch.rand(case.width, device=device))).to(table)
    for name, own, filters in [
        ("rising", rising, {}),
        ("equal", torch.ones_like(table), {}),
        ("NaN", table * torch.nan, {}),
        ("none allowed", table, {"allow": rows < 0}),
        ("all excluded", table, {"exclude": (rows.int().repeat(case.queries), starts)}),
    ]:
        yield name, timer.time(partial(cuembed.top_k, own, queries, case.k, **filters))


def judge(what: str, found: float, bound: float, is_most: bool = False) -> None:
    is_met = found <= bound if is_most else found >= bound
    print(f"{'met' if is_met else 'MISSED':7}{what}: {found:.2f}, target {bound}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    parser.add_argument(
        "--repeats", type=int, default=15, help="the times that a median is taken of"
    )
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be positive")
    on_gpu = args.device == "cuda"
    timer = (GpuTimer if on_gpu else Timer)(args.repeats)
    print(
        torch.cuda.get_device_name() if on_gpu else f"CPU, {cuembed.get_num_threads()} threads",
        "in microseconds",
    )
    print(HEADING)
    ours, gains = {}, []
    for case in GPU_CASES if on_gpu else CPU_CASES:
        times = time_case(case, args.device, timer)
        line = "".join(f"{name:>9}{time:8.0f}" for name, time in times.items())
        ours[case] = times.pop("ours")
        gains.append(min(times.values()) / ours[case])
        print(f"{case}{line}{gains[-1]:7.2f}x", flush=True)
    cliffs = []
    for case in CPU_CASES:
        ratios = {name: time / ours[case] for name, time in hostile_times(case, args.device, timer)}
        print(case, "", ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items()))
        cliffs += ratios.values()

    judge("hostile data over random, max", max(cliffs), 3, is_most=True)
    judge("vs the fastest peer, min", min(gains), 1.05 if on_gpu else 1)
    if on_gpu:
        judge("vs PyTorch, geometric mean", geometric_mean(gains), 2.7)
        few = [
            time / case.floor()
            for case, time in ours.items()
            if case.queries <= 32 and case.k <= 100
        ]
        judge("few queries over the H100's floor, max", max(few), 1.35, is_most=True)
        int8 = time_int8(INT8_CASE, timer)
        judge(f"int8 ({int8:.0f}) vs float16", ours[INT8_CASE] / int8, 1.6)


if __name__ == "__main__":
    main()
