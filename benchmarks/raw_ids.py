"""Dynamic tables on raw ids, against plain tables in the same run. See README.md."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from support.cases import SEQUENCES, SetCase
from support.timing import GpuTimer, Timer, Work
from support.workload import Workload, joined_offsets, make_workload, raw
from torch import Tensor

import cuembed

LR = 1e-4
RULES = {"SGD": cuembed.optim.SGD, "Adam": cuembed.optim.Adam}
NEW_SHARE = 0.05
# A table is filled over this many periods, so that its rows differ in age as a trained one's do.
FILLS = 100
Row = tuple[str, float, float, str]


def filled(rows: Tensor, times: int = 1, **options: Any) -> cuembed.DynamicTable:
    """Row r under the id `raw(r)`, among `times` as many ids in all."""
    table = cuembed.DynamicTable(rows.shape[1], device=rows.device, **options)
    numbers = torch.arange(len(rows) * times, device=rows.device)
    for piece in (numbers[torch.randperm(len(numbers))] if times > 1 else numbers).chunk(FILLS):
        table.assign(raw(piece), rows[piece % len(rows)])
        table.unpin()
    return table


class Steps:
    """The lookups and steps of one set. Each takes the next batch."""

    def __init__(
        self, tables: list[Any], works: list[Workload], batches: list[Tensor], mode: Any
    ) -> None:
        self.set = cuembed.TableSet(tables, mode=mode)
        self._offsets = joined_offsets(works)
        self._gradient = torch.cat([work.grad_output for work in works], dim=int(mode != "concat"))
        self._batches = (batches[i % len(batches)] for i in count())

    def lookup(self) -> Tensor:
        out: Tensor = self.set.forward(next(self._batches), self._offsets)
        return out

    def step_by(self, rule: str) -> Callable[[], Tensor]:
        optimizer = RULES[rule](self.set, LR)

        def step() -> Tensor:
            out, t = self.set.forward(next(self._batches), self._offsets, return_transpose=True)
            optimizer.step(self._gradient, t)
            return torch.as_tensor(out)

        return step


def with_new_ids(works: list[Workload], batches: int) -> Iterator[Tensor]:
    """In each batch, a twentieth of each table's distinct ids have never been seen."""
    distinct = [torch.unique(work.indices, return_inverse=True) for work in works]
    for number in range(1, batches + 1):
        yield torch.cat([
            raw(own + (number << 32) * (torch.rand(len(own), device=own.device) < NEW_SHARE))[where]
            for own, where in distinct
        ])  # fmt: skip


def timed(timer: Timer, work: Work) -> float:
    work()
    return timer.time(work)


def steps(case: SetCase, device: torch.device, timer: Timer, mode: str = "concat") -> Iterator[Row]:
    works = [make_workload(table, device) for table in case.tables]
    tables, numbers = [work.table for work in works], torch.cat([work.indices for work in works])
    plain = Steps(tables, works, [numbers], mode)
    known = Steps([filled(table) for table in tables], works, [raw(numbers)], mode)
    base = {"lookup": timed(timer, plain.lookup)}
    limit = "1.2" if device.type == "cuda" else "1.5"
    yield "known ids: lookup", base["lookup"], timed(timer, known.lookup), limit
    for rule in RULES:
        base[rule] = timed(timer, plain.step_by(rule))
        time = timed(timer, known.step_by(rule))
        assert torch.equal(known.lookup(), plain.lookup()), "raw ids have trained to other bits"
        yield f"known ids: {rule} step", base[rule], time, limit
    del known, plain
    batches = list(with_new_ids(works, 2 * (timer.repeats + 1)))
    for name, counted in ("5% new", "admitted"), ("5% new, at max_rows", "evicted"):
        dynamic = [
            filled(own, max_rows=len(own) if counted == "evicted" else None) for own in tables
        ]
        before = dynamic[0].stats()[counted]
        changing = Steps(dynamic, works, batches, mode)
        for rule in RULES:
            yield f"{name}: {rule} step", base[rule], timed(timer, changing.step_by(rule)), "1.5"
        stats = dynamic[0].stats()
        assert stats["rejected"] == 0
        assert stats[counted] - before > 0.9 * NEW_SHARE * works[0].distinct_rows * len(batches)
        del changing, dynamic


def more_ids(case: SetCase, device: torch.device, timer: Timer) -> Iterator[Row]:
    case = replace(case, shapes=tuple((rows // 10, *rest) for rows, *rest in case.shapes))  # type: ignore[misc]
    works = [make_workload(table, device) for table in case.tables]
    batches = list(with_new_ids(works, timer.repeats + 1))
    for name, evicts in ("growing", False), ("at max_rows", True):
        times = []
        for factor in (1, 10):
            most = len(works[0].table) * factor if evicts else None
            tables = [filled(work.table, factor, max_rows=most) for work in works]
            times.append(timed(timer, Steps(tables, works, batches, "concat").step_by("SGD")))
        yield f"ten times the ids, {name}: SGD step", times[0], times[1], "1.3"


def resolving(device: torch.device, timer: Timer) -> Iterator[str]:
    """What a training lookup takes beyond a plain table's, on rows too narrow to count."""
    ids, stored = 1 << 20, 1 << 24
    rows = torch.rand(stored, 1, device=device)
    table = filled(rows)
    table.reserve(stored + (timer.repeats + 2) * ids)
    numbers = torch.randperm(stored, device=device)[:ids]
    new = iter([raw(numbers + (i << 32)) for i in range(1, timer.repeats + 2)])
    known = raw(numbers)

    def look_up(own: Any, batch: Tensor) -> Any:
        return cuembed.forward(own, batch, mode="concat", return_transpose=True)[0]

    assert torch.equal(look_up(table, known), rows[numbers])
    # New ids get consecutive rows, which are quicker to read.
    narrow, consecutive = numbers.int(), torch.arange(ids, dtype=torch.int32, device=device)
    extra = timed(timer, lambda: look_up(table, known)) - timed(
        timer, lambda: look_up(rows, narrow)
    )
    yield f"resolving 2^20 known ids among 2^24: {extra:.0f} (target 65)"
    extra = timed(timer, lambda: look_up(table, next(new))) - timed(
        timer, lambda: look_up(rows, consecutive)
    )
    assert len(table) == stored + (timer.repeats + 1) * ids
    yield f"resolving 2^20 new ids: {extra:.0f} (target 350)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    timer = (GpuTimer if on_gpu else Timer)(arguments.repeats)
    case = (
        SEQUENCES if on_gpu else replace(SEQUENCES, batch=13_107, shapes=((167_772, 128, 1),) * 10)
    )
    pooled = replace(case, batch=case.batch // 8, shapes=((case.shapes[0][0], 32, 8),) * 10)
    print(f"{'microseconds':44} {'base':>8} {'raw ids':>8} {'ratio':>6} {'target':>6}")
    for title, rows in (
        ("sequences", steps(case, device, timer)),
        ("sequences", more_ids(case, device, timer)),
        ("bags of 8, width 32", steps(pooled, device, timer, "sum")),
    ):
        print(title)
        for name, base, time, target in rows:
            shown = target if title == "sequences" else ""
            print(f"  {name:42} {base:8.0f} {time:8.0f} {time / base:6.2f} {shown:>6}", flush=True)
    if on_gpu:
        print(*resolving(device, timer), sep="\n")


if __name__ == "__main__":
    main()
