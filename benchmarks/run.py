"""Checks and times cuembed against the floor, PyTorch, cuEmbed and FBGEMM. See README.md."""

import argparse
import ctypes
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch
from support import measure, report, targets
from support.cases import SETS, Case, SetCase
from support.pointer_api import PointerApi, load_library
from support.python_apis import Ours, PyTorch
from support.reference import check_values, exact_forward, exact_step
from support.timing import GpuTimer, Timer
from support.training import measure_training
from support.workload import make_workload

import cuembed


def parse_arguments() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("set", nargs="?", choices=SETS, default="suite" if has_gpu else "cpu")
    add("--cases", nargs="+", default=["*"], metavar="PATTERN", help="names; * is a wildcard")
    add("--cuembed", type=Path, metavar="LIB.so", help="pointer_api.cu built on NVIDIA's cuEmbed")
    add("--pointer-api", type=Path, metavar="LIB.so", help="pointer_api.cu built on our headers")
    add("--no-torch", action="store_true", help="do not time PyTorch")
    add("--forward-only", action="store_true", help="only our forward and PyTorch's")
    add("--threads", type=int, default=torch.get_num_threads(), help="for both CPU libraries")
    add("--repeats", type=int, default=15, help="the times that a median is taken of")
    add("--out", type=Path, default=Path("benchmark-results"), help="the folder for CSV and plot")
    args = parser.parse_args()
    if args.set != "cpu" and not has_gpu:
        parser.error(f"'{args.set}' needs a GPU that PyTorch can use; try 'cpu'")
    if args.set in ("cpu", "train", "shapes", "offsets") and (args.cuembed or args.pointer_api):
        parser.error("the pointer-style API runs only the suite, the sweep and the drawn cases")
    if args.forward_only and (args.set == "train" or args.cuembed or args.pointer_api):
        parser.error("--forward-only compares a single table's forward with PyTorch's alone")
    if args.set == "drawn" and not args.cuembed:
        parser.error("no times are recorded for the drawn cases, so they need --cuembed")
    if min(args.threads, args.repeats) < 1:
        parser.error("--threads and --repeats must be positive")
    for path in (args.cuembed, args.pointer_api):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    args.cases = [c for c in SETS[args.set] if any(fnmatch(c.name, p) for p in args.cases)]
    if not args.cases:
        parser.error("--cases matches none of " + ", ".join(c.name for c in SETS[args.set]))
    return args


def describe_setting(args: argparse.Namespace) -> str:
    if args.set == "cpu":
        return f"CPU, {args.threads} threads, PyTorch {torch.__version__}"
    peer = "FBGEMM" if args.set == "train" else "cuEmbed"
    source = "timed in this run" if args.cuembed else "NOT timed: figures recorded on an H100 80GB"
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {peer} {source}"


@contextmanager
def recording_failure(result: report.Result, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the other libraries and cases still count
        traceback.print_exc()
        result.failures.append(f"{what}: {type(error).__name__}: {error}")


def run_training(case: Case | SetCase, result: report.Result, timer: Timer) -> None:
    works = [make_workload(table, torch.device("cuda")) for table in case.tables]
    result.figures["nnz"] = sum(work.nnz for work in works)
    result.figures["distinct_rows"] = sum(work.distinct_rows for work in works)
    result.add("fbgemm", report.recorded("fbgemm", case.name))
    with recording_failure(result, "ours"):
        result.add("ours", measure_training(works, timer))


def run_forward(case: Case, result: report.Result, args: argparse.Namespace, timer: Timer) -> None:
    work = make_workload(case, torch.device("cpu" if args.set == "cpu" else "cuda"))
    exact = exact_forward(work)
    if args.set == "cpu" and not args.no_torch:
        both: dict[str, Ours | PyTorch] = {"ours": Ours(work), "torch": PyTorch(work)}
        for name, library in both.items():
            with recording_failure(result, name):
                measure.check_forward(library, exact)
        times = timer.in_turns({name: library.forward for name, library in both.items()})
        result.figures |= {f"{name}_forward": median for name, median in times.items()}
        return
    with recording_failure(result, "ours"):
        result.add("ours", measure.measure_forward(Ours(work), exact, timer))
    if not args.no_torch:
        with recording_failure(result, "torch"):
            result.add("torch", measure.measure_forward(PyTorch(work), exact, timer))


def run_offsets(case: Case, result: report.Result, timer: Timer) -> None:
    """The same even bags, as fixed ones and through a set of one table with offsets."""
    work = make_workload(case, torch.device("cuda"))
    exact, tables = exact_forward(work), cuembed.TableSet([work.table], mode="sum")
    with_offsets = partial(tables.forward, work.indices, work.offsets)
    check_values("the output", with_offsets(), exact, is_peer=False)
    result.add("fixed", measure.measure_forward(Ours(work), exact, timer))
    result.add("ours", {"forward": timer.time(with_offsets)})


def run_lookups(
    case: Case,
    result: report.Result,
    args: argparse.Namespace,
    libraries: dict[str, ctypes.CDLL],
    timer: Timer,
) -> None:
    work = make_workload(case, torch.device("cpu" if args.set == "cpu" else "cuda"))
    exact = exact_step(work)
    result.figures |= {"nnz": work.nnz, "distinct_rows": work.distinct_rows}
    if work.table.is_cuda:
        result.add("floor", measure.floors(work))
        if "cuembed" not in libraries:
            result.add("cuembed", report.recorded("cuembed", case.name))
    with recording_failure(result, "ours"):
        result.add("ours", measure.measure_ours(work, exact, timer))
    for name, library in libraries.items():
        with recording_failure(result, name):
            api = PointerApi(library, work)
            result.add(name, measure.measure_stages(api, exact, timer, name == "cuembed"))
    if not args.no_torch:
        with recording_failure(result, "torch"):
            with_step = args.set not in ("sweep", "shapes", "drawn")
            result.add("torch", measure.measure_pytorch(work, exact, timer, with_step))
    if args.set == "suite":
        peers = [result.figures.get(f"{peer}_forward") for peer in ("cuembed", "torch")]
        peers.append(report.recorded("fbgemm", case.name).get("forward"))
        result.add("fastest", {"forward": min(time for time in peers if time)})


def run_case(
    case: Case | SetCase, args: argparse.Namespace, libraries: dict[str, ctypes.CDLL], timer: Timer
) -> report.Result:
    result = report.Result(case.name, str(case.dtype).removeprefix("torch."))
    torch.manual_seed(0)
    with recording_failure(result, "the workload"):
        if args.set == "train":
            run_training(case, result, timer)
        elif args.set == "offsets":
            run_offsets(case.tables[0], result, timer)
        elif args.forward_only:
            run_forward(case.tables[0], result, args, timer)
        else:
            run_lookups(case.tables[0], result, args, libraries, timer)
    result.add_ratios()
    return result


def print_summary(args: argparse.Namespace, results: list[report.Result]) -> None:
    print(report.LEGEND)
    groups = {args.set: results}
    if args.set == "cpu":
        groups = {r.dtype: [other for other in results if other.dtype == r.dtype] for r in results}
    for title, group in groups.items():
        complete = sum(not result.failures for result in group)
        print(f"\n{title}: {complete} of {len(group)} cases passed their checks")
        print(report.format_table(group, with_cases=len(group) <= 50), flush=True)
        if complete == len(group) and args.cases == SETS[args.set]:
            for line in targets.verdicts(args.set, group):
                print(line)


def main() -> int:
    args = parse_arguments()
    cuembed.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)
    if args.set != "cpu":
        # PyTorch's cache of freed blocks must leave room for the other libraries' own pools.
        torch.cuda.set_per_process_memory_fraction(0.9)
    timer = Timer(args.repeats) if args.set == "cpu" else GpuTimer(args.repeats)
    paths = {"cuembed": args.cuembed, "pointer": args.pointer_api}
    libraries = {name: load_library(path) for name, path in paths.items() if path}
    setting = describe_setting(args)
    args.out.mkdir(parents=True, exist_ok=True)
    print(setting, flush=True)

    started = time.monotonic()
    results = []
    for case in args.cases:
        if sys.stderr.isatty():
            print(
                f"{len(results) + 1}/{len(args.cases)} {case.name}\033[K", end="\r", file=sys.stderr
            )
        results.append(run_case(case, args, libraries, timer))
        for failure in results[-1].failures:
            print(f"FAILED {case.name}, {failure}", flush=True)
        # After every case, since a library may end the process.
        report.write_csv(args.out / f"{args.set}.csv", results, setting)

    print_summary(args, results)
    report.write_plot(args.out / f"{args.set}.png", results, setting)
    print(
        f"\nTook {time.monotonic() - started:.0f} s. Every figure is in {args.out / args.set}.csv"
    )
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
