"""Repeats the README's headline figures on this machine's GPU. See README.md."""

import argparse
import sys
import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from support import headline_times, report, runner
from support.cases import (
    EAGER_SETS,
    EVERYDAY_MODULES,
    SHRUNKEN_MODULES,
    SHRUNKEN_SETS,
    SHRUNKEN_SUITE,
    SUITE,
)

# The PCIe and NVL cards, and a slice of any, are slower, so the whole name must match.
RECORDED_GPU = "NVIDIA H100 80GB HBM3"


class Part(NamedTuple):
    name: str
    measure: runner.Measure
    cases: Sequence[runner.AnyCase]
    targets: str


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    runner.add_options(parser, out=Path("benchmark-results/headline"))
    add = parser.add_argument
    add("--whole-train", action="store_true", help="all of `run.py train`, not only its sets")
    add("--redraw", type=runner.existing_file, metavar="CSV", help="use its times; measure nothing")
    args = parser.parse_args()
    if find_spec("matplotlib") is None:
        parser.error("the chart needs matplotlib: pip install --group benchmarks")
    if (args.cuembed or args.pointer_api) and not (torch.cuda.is_available() or args.redraw):
        parser.error("--cuembed and --pointer-api need a GPU that PyTorch can use")
    return args


def parts(on_gpu: bool, whole_train: bool) -> list[Part]:
    """The eager loop goes first, in a fresh process. A peer that aborts can only end the last."""
    sets, suite = (EAGER_SETS, SUITE) if on_gpu else (SHRUNKEN_SETS, SHRUNKEN_SUITE)
    modules = EVERYDAY_MODULES if on_gpu else SHRUNKEN_MODULES
    trained, targets = ([*suite, *sets], "train") if whole_train else (sets, "sets")
    return [
        Part("eager", runner.eager_loop, sets, "eager"),
        Part("modules", runner.module_loop, modules, "modules"),
        Part("sets", runner.training, trained, targets),
        Part("suite", runner.suite, suite, "suite"),
    ]


def show(times: list[headline_times.Time], machine: str, out: Path) -> None:
    # This comes after the arguments are read, so that a missing matplotlib gets a plain message.
    from support import headline_chart

    print(f"\n{headline_times.format_table(times)}", flush=True)
    headline_chart.draw(out / "headline.png", times, machine)
    print(f"\nThe chart is {out / 'headline.png'}.")


def measure(args: argparse.Namespace) -> int:
    started, on_gpu = time.monotonic(), torch.cuda.is_available()
    is_like_recorded = on_gpu and torch.cuda.get_device_name() == RECORDED_GPU
    setup = runner.make_setup(args, on_gpu, with_recorded=is_like_recorded)
    machine = report.describe_machine(setup.device)
    if not on_gpu:
        machine += "; shrunken cases, which only show that the benchmark works"
    print(machine)
    if on_gpu and not is_like_recorded:
        print(f"Only peers that run here count, since the recorded times are an {RECORDED_GPU}'s.")

    times: list[headline_times.Time] = []
    results, details = {}, [machine, report.LEGEND]
    for part in parts(on_gpu, args.whole_train):
        print(f"Checking and timing {part.name}: {len(part.cases)} cases", flush=True)
        save = partial(report.write_csv, args.out / f"{part.name}.csv", setting=machine)
        found = results[part.name] = runner.run_cases(part.cases, part.measure, setup, save)
        details.append(runner.summary(part.targets, found, part.targets if on_gpu else None))
        (args.out / "details.txt").write_text("\n\n".join(details) + "\n", encoding="utf-8")
        if part.name == "sets":
            found = found[-len(EAGER_SETS) :]
        times += headline_times.times_of(part.name, found)
        headline_times.write_csv(args.out / "headline.csv", times, machine)

    show(times, machine, args.out)
    report.write_plot(args.out / "suite.png", results["suite"], machine)
    print("Beside it, headline.csv has its times, and details.txt the full tables and the targets.")
    everything = [result for found in results.values() for result in found]
    if count := sum(len(result.problems()) for result in everything):
        print(f"These figures leave out what was SKIPPED or FAILED above, {count} in all.")
    print(f"Took {time.monotonic() - started:.0f} s.")
    return int(any(result.failures for result in everything))


def main() -> int:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    if not args.redraw:
        return measure(args)
    try:
        times, machine = headline_times.read_csv(args.redraw)
    except ValueError as error:
        sys.exit(f"{args.redraw} is not a headline.csv: {error}")
    print(machine)
    show(times, machine, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
