"""The results as CSV, a table and a plot."""

import csv
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import torch

from .measure import STAGES, UPDATES, Figures

PEERS = {"fbgemm": "FBGEMM", "cuembed": "NVIDIA cuEmbed", "torch": "PyTorch"}

# A ratio is the first library's time over the second's.
RATIOS = {
    "vs_cuembed": ("cuembed", "ours"),
    "vs_torch": ("torch", "ours"),
    "vs_fbgemm": ("fbgemm", "ours"),
    "vs_fastest": ("fastest", "ours"),
    "vs_jax_grad": ("jax_grad", "ours"),
    "pointer_vs_cuembed": ("cuembed", "pointer"),
    "over_floor": ("ours", "floor"),
    "over_fixed": ("ours", "fixed"),
    "over_bare": ("ours", "bare"),
    "over_plain": ("ours", "plain"),
}
LEGEND = (
    "Times in microseconds. vs: how many times faster. pointer: through the pointer-style API.\n"
    "error over rounding: of a 16-bit gradient, against rounding the exact sum once.\n"
    "scratch excess: what lies beyond 32 bytes an index. Means against FBGEMM leave ragged out."
)

AUTOGRAD_STEPS = ("sparse_step", "dense_step")
LOOPS = ("training", "inference")
TIMES = [f"ours_{stage}" for stage in (*STAGES, "waiting_step", *AUTOGRAD_STEPS, *UPDATES)]
TIMES += ["ours_looped_step"]
TIMES += [f"{library}_{loop}" for library in ("ours", "fbgemm", "torch", "bare") for loop in LOOPS]
SPEEDUPS = [f"{stage}_vs_cuembed" for stage in STAGES] + [
    f"{stage}_{ratio}"
    for ratio in ("vs_torch", "pointer_vs_cuembed")
    for stage in ("forward", "step")
]
SPEEDUPS += ["forward_vs_fastest"]
SPEEDUPS += [f"{stage}_vs_fbgemm" for stage in ("forward", *UPDATES, *LOOPS)]
SPEEDUPS += ["sgd_step_vs_jax", "looped_step_vs_jax", "sgd_step_vs_jax_grad"]
SPEEDUPS += [f"{stage}_vs_torch" for stage in (*AUTOGRAD_STEPS, *LOOPS)]
FLOORS = ["forward_over_fixed", "forward_over_plain", "forward_over_floor", "step_over_floor"]
FLOORS += ["training_over_bare"]
QUALITIES = [
    "ours_error_over_rounding",
    "ours_same_bits",
    "ours_scratch_per_index",
    "ours_scratch_excess_mb",
]


@dataclass
class Result:
    case: str
    dtype: str
    figures: Figures = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    # What did not fit in memory.
    skipped: list[str] = field(default_factory=list)
    # The libraries whose figures come from baselines/.
    recorded: set[str] = field(default_factory=set)

    def add(self, library: str, figures: Figures) -> None:
        self.figures |= {f"{library}_{name}": value for name, value in figures.items()}

    def add_recorded(self, library: str, baseline: str | None = None) -> None:
        if figures := recorded(baseline or library, self.case):
            self.add(library, figures)
            self.recorded.add(library)

    def problems(self) -> list[str]:
        return [
            *(f"FAILED {self.case}, {failure}" for failure in self.failures),
            *(f"SKIPPED {self.case}: {what} does not fit in memory" for what in self.skipped),
        ]

    def add_ratios(self) -> None:
        for ratio, libraries in RATIOS.items():
            for stage in (*STAGES, *UPDATES, *AUTOGRAD_STEPS, *LOOPS):
                above, below = (self.figures.get(f"{library}_{stage}") for library in libraries)
                if above and below:
                    self.figures[f"{stage}_{ratio}"] = above / below


def recorded(library: str, case: str) -> Figures:
    """Empty for a case that the library does not run."""
    with (Path(__file__).parents[1] / "baselines" / f"{library}-h100.csv").open(newline="") as file:
        row = {row.pop("case"): row for row in csv.DictReader(file)}.get(case, {})
    return {stage: float(time) for stage, time in row.items() if time}


def describe_machine(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    return f"{name}, PyTorch {torch.__version__}"


def describe_recorded(results: list[Result]) -> list[str]:
    """A sentence, if any library's figures are recorded ones."""
    names = [name for peer, name in PEERS.items() if any(peer in r.recorded for r in results)]
    return [f"NOT timed, but recorded on an H100 80GB: {' and '.join(names)}"] if names else []


def counts_in_mean(name: str, case: str) -> bool:
    """FBGEMM's steps on ragged also compute the gradient of the weights."""
    return not (name.endswith("fbgemm") and case == "ragged")


def write_csv(path: Path, results: list[Result], setting: str) -> None:
    names = list(dict.fromkeys(name for result in results for name in result.figures))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["case", "dtype", *names, "recorded", "failures", "setting"])
        for r in results:
            values = [f"{r.figures[name]:.8g}" if name in r.figures else "" for name in names]
            notes = [" ".join(sorted(r.recorded)), "; ".join(r.problems()), setting]
            writer.writerow([r.case, r.dtype, *values, *notes])


def present(names: list[str], results: list[Result]) -> list[str]:
    return [name for name in names if any(name in result.figures for result in results)]


def format_table(results: list[Result], with_cases: bool) -> str:
    names = present(TIMES + SPEEDUPS + FLOORS + QUALITIES, results)
    columns = {name: [r.figures[name] for r in results if name in r.figures] for name in names}
    rows = [(r.case, r.figures) for r in results if with_cases]
    means = {}
    for name in names:
        counted = [r for r in results if name in r.figures and counts_in_mean(name, r.case)]
        values = [r.figures[name] for r in counted]
        if values and name not in QUALITIES:
            means[name] = statistics.geometric_mean(values)
    rows.append(("geometric mean", means))
    rows.append(("minimum", {name: min(columns[name]) for name in names}))
    rows.append(("maximum", {name: max(columns[name]) for name in names}))

    def cell(name: str, figures: Figures) -> str:
        return f"{figures[name]:.{1 if name in TIMES else 2}f}" if name in figures else "-"

    headings = [name.removeprefix("ours_").split("_") for name in names]
    depth = max(map(len, headings), default=0)
    lines = [("", [(words + [""] * depth)[i] for words in headings]) for i in range(depth)]
    lines += [(label, [cell(name, figures) for name in names]) for label, figures in rows]
    margin = max(len(label) for label, _ in lines)
    return "\n".join(
        label.ljust(margin) + "".join(text.rjust(11) for text in cells) for label, cells in lines
    )


def write_plot(path: Path, results: list[Result], setting: str) -> None:
    from matplotlib.figure import Figure

    panels = [r for r in RATIOS if r != "vs_fastest" and present([f"forward_{r}"], results)]
    if not panels:
        return
    figure = Figure(figsize=(2 + 3.5 * len(panels), 2 + 0.22 * len(results)), layout="constrained")
    figure.suptitle(". ".join([setting, *describe_recorded(results)]), fontsize="medium", wrap=True)
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, ratio in zip(all_axes, panels, strict=True):
        for stage, marker in {
            "forward": "o",
            "step": "s",
            "sgd_step": "D",
            "rowwise_step": "x",
        }.items():
            if not present([f"{stage}_{ratio}"], results):
                continue
            values = [r.figures.get(f"{stage}_{ratio}", float("nan")) for r in results]
            axes.plot(values, range(len(results)), marker, label=stage)
        axes.axvline(1, color="gray")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_title(ratio.replace("_", " "))
        axes.grid(alpha=0.3)
    all_axes[0].set_yticks(range(len(results)), [f"{r.case} {r.dtype}" for r in results])
    all_axes[0].set_ylim(len(results), -1)
    all_axes[0].legend()
    figure.savefig(path, dpi=110)
