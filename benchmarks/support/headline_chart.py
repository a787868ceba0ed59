"""The README's chart. Each bar starts at equal speed, and points left where we lose."""

import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .headline_times import (
    SECTIONS,
    Comparison,
    Group,
    Time,
    comparisons,
    format_ratio,
    notes,
    times_by_case,
)
from .report import PEERS

# Readers with a deficiency of colour vision can tell these apart.
COLOURS = {"fbgemm": "#0072b2", "cuembed": "#009e73", "torch": "#f0c05a"}
LOSS, LOSS_GROUND, TEXT, FAINT = "#c1121f", "#fdeceb", "#1f2328", "#59636e"
# Longer bars are cut here, or they would dwarf the ratios near 1 that decide a choice.
LONGEST = 16
RIGHT_END = 6.5 * LONGEST
# At this width in inches, a page of 830 pixels shows the text at about its own size.
WIDTH = 9.2
ROW_HEIGHT, LINE_HEIGHT = 0.19, 0.17


class Row(NamedTuple):
    """A bar, or without a comparison a heading."""

    label: str
    comparison: Comparison | None = None


def rows_of(times: list[Time], groups: tuple[Group, ...]) -> Iterator[Row]:
    """A set gets a bar for each peer. The single tables are too many, so their bars are means."""
    for group in groups:
        if not (found := comparisons(times, group)):
            continue
        yield Row(group.title)
        if group.part in ("suite", "modules"):
            yield from (Row(f"vs {PEERS[each.peer].split()[-1]}", each) for each in found)
            continue
        for case in times_by_case(times, group, "ours"):
            for number, each in enumerate(comparisons(times, group, case)):
                yield Row("" if number else case, each)


def bar_style(peer: str, is_recorded: bool) -> dict[str, object]:
    hatch = "/////" if is_recorded else None
    return {"facecolor": COLOURS[peer], "edgecolor": "white", "linewidth": 0, "hatch": hatch}


def draw_bar(axes: Axes, y: float, comparison: Comparison) -> None:
    def write(ratio: float, x: float, is_left: bool, prefix: str = "") -> None:
        axes.annotate(
            prefix + format_ratio(ratio),
            (x, y),
            xytext=(-4 if is_left else 4, -0.5),
            textcoords="offset points",
            ha="right" if is_left else "left",
            va="center",
            fontsize=9.5,
            color=LOSS if ratio < 1 else TEXT,
            fontweight="bold" if ratio < 1 else "normal",
        )

    mean, ratios = comparison.mean(), list(comparison.ratios.values())
    end = min(mean, LONGEST)
    axes.barh(y, end - 1, 0.8, 1, zorder=2, **bar_style(comparison.peer, comparison.is_recorded))
    if mean > LONGEST:
        axes.plot(0.85 * LONGEST, y, marker=(2, 0, -20), color="white", ms=16, mew=3, zorder=3)
    if len(ratios) == 1:
        write(mean, end, is_left=mean < 1)
        return
    for ratio in ratios:
        dot = {"marker": ">" if ratio > LONGEST else "o", "color": LOSS if ratio < 1 else TEXT}
        axes.plot(min(ratio, LONGEST), y, ms=4.5, mec="white", mew=0.4, zorder=4, **dot)
    write(mean, LONGEST, is_left=False, prefix=" mean ")
    if min(ratios) < 1:
        write(min(ratios), min(ratios), is_left=True)


def positions(rows: list[Row]) -> list[float]:
    """Rows are one apart, with some more room before each heading and each set."""
    found, y = [], -1.0
    for number, row in enumerate(rows):
        y += 1.5 if number and row.comparison is None else 1.15 if row.label else 0.85
        found.append(y)
    return found


def left_end(rows: list[Row]) -> float:
    """It leaves room for the number beside the worst loss."""
    least = min((min(row.comparison.ratios.values()) for row in rows if row.comparison), default=1)
    return min(least, 0.9) / 2.4


def draw_section(axes: Axes, title: str, rows: list[Row], tallest: float) -> None:
    left = left_end(rows)
    axes.set_xscale("log", base=2)
    axes.set_xlim(left, RIGHT_END)
    ticks = [2.0**power for power in range(-8, 5) if 2.0**power >= left]
    labels = [f"{tick:g}x" if tick >= 1 else f"1/{1 / tick:g}" for tick in ticks]
    axes.set_xticks(ticks, labels, fontsize=9.5, color=FAINT)
    axes.minorticks_off()
    axes.axvspan(left, 1, color=LOSS_GROUND, zorder=0)
    axes.axvline(1, color=TEXT, linewidth=1, zorder=3)
    axes.grid(axis="x", color="#e6e8eb", linewidth=0.6, zorder=1)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_title(title, fontsize=11.5, fontweight="bold", color=TEXT, pad=19)
    above = {"transform": axes.get_xaxis_transform(), "fontsize": 9.5, "va": "bottom"}
    axes.text(0.94, 1.005, "← we are slower", ha="right", color=LOSS, **above)
    axes.text(1.06, 1.005, "we are faster →", ha="left", color=FAINT, **above)

    ys = positions(rows)
    # A half with fewer rows is stretched, but only so far that its bars stay alike.
    axes.set_ylim(max([0.75 * tallest, *ys]) + 0.7, -0.6)
    bars = [(y, row) for y, row in zip(ys, rows, strict=True) if row.comparison]
    axes.set_yticks([y for y, _ in bars], [row.label for _, row in bars], fontsize=9.5, color=TEXT)
    for y, row in zip(ys, rows, strict=True):
        if row.comparison:
            draw_bar(axes, y, row.comparison)
        else:
            axes.text(1.06, y, row.label, va="center", fontsize=9.5, fontweight="bold", color=TEXT)
    if not rows:
        axes.text(1.06, 0, "No peer was run.", va="center", fontsize=9.5, color=FAINT)


def draw(path: Path, times: list[Time], machine: str) -> None:
    sections = {title: list(rows_of(times, groups)) for title, groups in SECTIONS.items()}
    bars = [row.comparison for rows in sections.values() for row in rows if row.comparison]
    dots = "The sets have 26 to 1,000 tables. A dot is one shape, and means are geometric."
    footer = textwrap.wrap(
        " ".join([f"{machine}.", dots, *notes(times)]), 136, break_on_hyphens=False
    )
    top, bottom = 1.25, 0.4 + LINE_HEIGHT * len(footer)
    tallest = max(max(positions(rows), default=0) for rows in sections.values())
    height = top + ROW_HEIGHT * (tallest + 2) + bottom

    figure = Figure(figsize=(WIDTH, height), facecolor="white")
    margins = {"left": 0.115, "right": 0.99, "top": 1 - top / height, "bottom": bottom / height}
    # A ratio is as long in one half as in the other.
    spans = [math.log(RIGHT_END / left_end(rows)) for rows in sections.values()]
    both = figure.subplots(1, 2, width_ratios=spans, gridspec_kw={**margins, "wspace": 0.29})
    for axes, (title, rows) in zip(both, sections.items(), strict=True):
        draw_section(axes, title, rows, tallest)
    heading = "How many times as fast cuembed is"
    figure.suptitle(heading, y=1 - 0.1 / height, fontsize=14, fontweight="bold", color=TEXT)
    kinds = {(bar.peer, bar.is_recorded) for bar in bars}
    handles = [
        Patch(label=f"vs {name}" + ", recorded" * is_recorded, **bar_style(peer, is_recorded))
        for peer, name in PEERS.items()
        for is_recorded in (False, True)
        if (peer, is_recorded) in kinds
    ]
    place = {"loc": "center", "bbox_to_anchor": (0.5, 1 - 0.52 / height), "ncols": 4}
    figure.legend(handles=handles, frameon=False, fontsize=9.5, columnspacing=1.2, **place)
    figure.text(0.012, 0.08 / height, "\n".join(footer), va="bottom", fontsize=8.5, color=FAINT)
    figure.savefig(path, dpi=180)
