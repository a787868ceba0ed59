"""Checks and times cuembed against the floor, PyTorch, cuEmbed and FBGEMM. See README.md."""

import argparse
import sys
import time
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch
from support import report, runner
from support.cases import SETS

import cuembed

# PyTorch's step is so slow that it would be most of a run of many cases.
WITHOUT_TORCH_STEP = partial(runner.lookups, with_torch_step=False)
MEASURES: dict[str, runner.Measure] = {
    "suite": runner.suite,
    "sweep": WITHOUT_TORCH_STEP,
    "shapes": WITHOUT_TORCH_STEP,
    "drawn": WITHOUT_TORCH_STEP,
    "offsets": runner.offsets,
    "inference": runner.inference,
    "train": runner.training,
    "mixed": runner.training,
    "autograd": runner.autograd,
    "cpu": runner.lookups,
}


def parse_arguments() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("set", nargs="?", choices=SETS, default="suite" if has_gpu else "cpu")
    add("--cases", nargs="+", default=["*"], metavar="PATTERN", help="names; * is a wildcard")
    runner.add_options(parser, out=Path("benchmark-results"))
    add("--no-torch", action="store_true", help="do not time PyTorch")
    add("--forward-only", action="store_true", help="only our forward and PyTorch's")
    add("--one-thread", action="store_true", help="backward on the caller's thread")
    threads = torch.get_num_threads()
    add("--threads", type=runner.positive, default=threads, help="for both CPU libraries")
    args = parser.parse_args()
    if args.set != "cpu" and not has_gpu:
        parser.error(f"'{args.set}' needs a GPU that PyTorch can use; try 'cpu'")
    has_library = args.cuembed or args.pointer_api
    if has_library and args.set not in ("suite", "sweep", "drawn"):
        parser.error("the pointer-style API runs only the suite, the sweep and the drawn cases")
    if args.forward_only and (has_library or args.set not in ("suite", "sweep", "shapes", "cpu")):
        parser.error("--forward-only compares a single table's forward with PyTorch's alone")
    if args.set == "drawn" and not args.cuembed:
        parser.error("no times are recorded for the drawn cases, so they need --cuembed")
    args.cases = [c for c in SETS[args.set] if any(fnmatch(c.name, p) for p in args.cases)]
    if not args.cases:
        parser.error("--cases matches none of " + ", ".join(c.name for c in SETS[args.set]))
    return args


def main() -> int:
    args = parse_arguments()
    cuembed.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)
    torch.autograd.set_multithreading_enabled(not args.one_thread)
    on_gpu = args.set != "cpu"
    setup = runner.make_setup(args, on_gpu, with_recorded=on_gpu, with_torch=not args.no_torch)
    machine = report.describe_machine(setup.device)
    args.out.mkdir(parents=True, exist_ok=True)
    print(machine, flush=True)

    started = time.monotonic()
    measure = runner.forward_only if args.forward_only else MEASURES[args.set]
    save = partial(report.write_csv, args.out / f"{args.set}.csv", setting=machine)
    results = runner.run_cases(args.cases, measure, setup, save)

    print(report.LEGEND)
    groups = {args.set: results}
    if args.set == "cpu":
        groups = {r.dtype: [other for other in results if other.dtype == r.dtype] for r in results}
    targets_name = args.set if args.cases == SETS[args.set] else None
    for title, group in groups.items():
        print(f"\n{runner.summary(title, group, targets_name)}", flush=True)
    report.write_plot(args.out / f"{args.set}.png", results, machine)
    print(
        f"\nTook {time.monotonic() - started:.0f} s. Every figure is in {args.out / args.set}.csv"
    )
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
