"""The times behind the README's headline figures, as a CSV file and as a short table."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from .report import PEERS, Result, counts_in_mean


class Group(NamedTuple):
    part: str
    stage: str
    title: str


EAGER_GROUPS = (
    Group("eager", "training", "Table sets: training step"),
    Group("eager", "inference", "Table sets: inference"),
    Group("modules", "training", "One table: forward + backward"),
    Group("modules", "inference", "One table: inference"),
)
KERNEL_GROUPS = (
    Group("sets", "sgd_step", "Table sets: SGD step"),
    Group("sets", "forward", "Table sets: forward"),
    Group("suite", "step", "One table: forward + backward"),
    Group("suite", "forward", "One table: forward"),
)
SECTIONS = {"Eager PyTorch loop, wall clock": EAGER_GROUPS, "Kernels, GPU time": KERNEL_GROUPS}
COLUMNS = ["part", "stage", "case", "library", "microseconds", "source", "machine"]


class Time(NamedTuple):
    part: str
    stage: str
    case: str
    library: str
    microseconds: float
    is_recorded: bool


@dataclass(frozen=True)
class Comparison:
    """How many times as fast as one peer we are, on each case."""

    peer: str
    ratios: dict[str, float]
    is_recorded: bool

    def mean(self, without: str | None = None) -> float:
        counted = [case for case in self.ratios if counts_in_mean(self.peer, case)]
        cases = [case for case in counted if case != without] or list(self.ratios)
        return geometric_mean(self.ratios[case] for case in cases)


def times_of(part: str, results: list[Result]) -> Iterator[Time]:
    stages = [group.stage for group in (*EAGER_GROUPS, *KERNEL_GROUPS) if group.part == part]
    for stage in stages:
        for result in results:
            for library in ("ours", *PEERS):
                if time := result.figures.get(f"{library}_{stage}"):
                    yield Time(part, stage, result.case, library, time, library in result.recorded)


def times_by_case(times: list[Time], group: Group, library: str) -> dict[str, Time]:
    wanted = (group.part, group.stage, library)
    return {time.case: time for time in times if (time.part, time.stage, time.library) == wanted}


def comparisons(times: list[Time], group: Group, only_case: str | None = None) -> list[Comparison]:
    ours, found = times_by_case(times, group, "ours"), []
    for peer in PEERS:
        theirs = times_by_case(times, group, peer)
        if cases := [case for case in ours if case in theirs and only_case in (None, case)]:
            ratios = {case: theirs[case].microseconds / ours[case].microseconds for case in cases}
            found.append(Comparison(peer, ratios, any(theirs[case].is_recorded for case in cases)))
    return found


def format_ratio(ratio: float) -> str:
    """A loss is never rounded up to a draw."""
    if ratio < 1:
        return f"{min(ratio, 0.99):.2f}"
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}"


def format_table(times: list[Time]) -> str:
    def line(title: str, ours: str, peer: str, mean: str, least: str, slower: str) -> str:
        return f"{title:35}{ours:>8}  {peer:26}{mean:>6}{least:>7}  {slower}".rstrip()

    lines = ["Mean and least say how many times as fast cuembed is. Means are geometric."]
    for section, groups in SECTIONS.items():
        lines += ["", line(section, "ours, us", "against", "mean", "least", "we are slower on")]
        for group in groups:
            ours = [time.microseconds for time in times_by_case(times, group, "ours").values()]
            start = [f"  {group.title}", f"{geometric_mean(ours):,.0f}" if ours else "-"]
            found = comparisons(times, group)
            if not found:
                lines.append(line(*start, "no peer was run" if ours else "not run", "", "", ""))
            for each in found:
                peer = PEERS[each.peer] + ", recorded" * each.is_recorded
                mean, least = map(format_ratio, (each.mean(), min(each.ratios.values())))
                slower = ", ".join(case for case, ratio in each.ratios.items() if ratio < 1)
                lines.append(line(*start, peer, mean, least, slower))
                start = ["", ""]
    return "\n".join([*lines, "", *notes(times)])


def notes(times: list[Time]) -> Iterator[str]:
    """What a reader of the table or the chart must know besides."""
    if any(time.is_recorded for time in times):
        yield "Recorded times are from another H100 80GB, so the eager ratios to them are rough."
    if absent := [name for peer, name in PEERS.items() if all(t.library != peer for t in times)]:
        yield f"Left out, since recorded times hold only for an H100: {' and '.join(absent)}."
    if any(time.library == "torch" and time.part == "eager" for time in times):
        yield "On the eager sets, PyTorch has SGD on separate modules, the others row-wise Adagrad."
    forward = {each.peer: each for each in comparisons(times, KERNEL_GROUPS[-1])}
    if "fbgemm" in forward and "ragged" in forward["fbgemm"].ratios:
        yield "The mean against FBGEMM leaves out the ragged case."
    means = [
        format_ratio(each.mean(without="ragged"))
        for group in KERNEL_GROUPS
        for each in comparisons(times, group)
        if each.peer == "cuembed" and "ragged" in each.ratios
    ]
    if means:
        yield f"Without the ragged case, the means against cuEmbed are {' and '.join(means)}."


def write_csv(path: Path, times: list[Time], machine: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for *names, microseconds, is_recorded in times:
            source = "recorded" if is_recorded else "measured"
            writer.writerow([*names, f"{microseconds:.8g}", source, machine])


def read_csv(path: Path) -> tuple[list[Time], str]:
    """The times, and the machine that they were taken on."""
    with path.open(encoding="utf-8", newline="") as file:
        heading, *rows = [row for row in csv.reader(file) if row] or [[]]
    if heading != COLUMNS or not rows or any(len(row) != len(COLUMNS) for row in rows):
        raise ValueError(f"expected rows with the columns {', '.join(COLUMNS)}")
    times = [
        Time(part, stage, case, library, float(microseconds), source == "recorded")
        for part, stage, case, library, microseconds, source, _ in rows
    ]
    if not all(time.microseconds > 0 for time in times):
        raise ValueError("expected positive times")
    return times, rows[0][-1]
