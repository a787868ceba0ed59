"""Checks and times a list of cases, for each of the commands that compare libraries."""

import argparse
import ctypes
import gc
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cuembed

from . import collection_loops, measure, module_loops, report, targets
from .cases import Case, ModuleCase, SetCase
from .pointer_api import PointerApi, load_library
from .python_apis import Ours, PyTorch
from .reference import check_values, exact_forward, exact_step
from .report import Result
from .timing import GpuTimer, Timer, loop_times
from .training import measure_training
from .workload import make_workload


@dataclass(frozen=True)
class Setup:
    device: torch.device
    timer: Timer
    # Whether the figures of an H100 are used: the times in baselines/, and the floors.
    with_recorded: bool
    # The builds of pointer_api.cu, as "cuembed" for NVIDIA's and "pointer" for ours.
    libraries: dict[str, ctypes.CDLL] = field(default_factory=dict)
    with_torch: bool = True


AnyCase = Case | SetCase | ModuleCase
Measure = Callable[[Any, Result, Setup], None]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text)


def add_options(parser: argparse.ArgumentParser, out: Path) -> None:
    add = parser.add_argument
    add_library = partial(add, type=existing_file, metavar="LIB.so")
    add_library("--cuembed", help="pointer_api.cu built on NVIDIA's cuEmbed")
    add_library("--pointer-api", help="pointer_api.cu built on our headers")
    add("--repeats", type=positive, default=15, help="the times that a median is taken of")
    add("--out", type=Path, default=out, help=f"the folder for the results, by default {out}")


def make_setup(
    args: argparse.Namespace, on_gpu: bool, with_recorded: bool, with_torch: bool = True
) -> Setup:
    """From the options of `add_options`."""
    if on_gpu:
        # PyTorch's cache of freed blocks must leave room for the other libraries' own pools.
        torch.cuda.set_per_process_memory_fraction(0.9)
    timer = GpuTimer(args.repeats) if on_gpu else Timer(args.repeats)
    paths = {"cuembed": args.cuembed, "pointer": args.pointer_api}
    libraries = {name: load_library(path) for name, path in paths.items() if path}
    device = torch.device("cuda" if on_gpu else "cpu")
    return Setup(device, timer, with_recorded, libraries, with_torch)


@contextmanager
def recording_failure(result: Result, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The other libraries and cases still count.
        # PyTorch's allocator and CUDA itself raise different types, with the same words.
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            result.skipped.append(what)
        else:
            traceback.print_exc()
            result.failures.append(f"{what}: {type(error).__name__}: {error}")


def lookups(case: Case, result: Result, setup: Setup, with_torch_step: bool = True) -> None:
    work, timer = make_workload(case, setup.device), setup.timer
    exact = exact_step(work)
    result.figures |= {"nnz": work.nnz, "distinct_rows": work.distinct_rows}
    if setup.with_recorded:
        result.add("floor", measure.floors(work))
        if "cuembed" not in setup.libraries:
            result.add_recorded("cuembed")
    result.add("ours", measure.measure_ours(work, exact, timer))
    for name, library in setup.libraries.items():
        with recording_failure(result, name):
            api = PointerApi(library, work)
            result.add(name, measure.measure_stages(api, exact, timer, name == "cuembed"))
    if setup.with_torch:
        with recording_failure(result, "torch"):
            result.add("torch", measure.measure_pytorch(work, exact, timer, with_torch_step))


def suite(case: Case, result: Result, setup: Setup) -> None:
    lookups(case, result, setup)
    if setup.with_recorded:
        result.add_recorded("fbgemm")
    peers = [result.figures.get(f"{peer}_forward") for peer in ("cuembed", "torch", "fbgemm")]
    if any(peers):
        result.add("fastest", {"forward": min(time for time in peers if time)})


def forward_only(case: Case, result: Result, setup: Setup) -> None:
    work = make_workload(case, setup.device)
    exact = exact_forward(work)
    both: dict[str, Ours | PyTorch] = {"ours": Ours(work)}
    if setup.with_torch:
        both["torch"] = PyTorch(work)
    for library in both.values():
        measure.check_forward(library, exact)
    calls = {f"{name}_forward": library.forward for name, library in both.items()}
    if work.table.is_cuda:
        result.figures |= {name: setup.timer.time(call) for name, call in calls.items()}
    else:
        result.figures |= setup.timer.in_turns(calls)


def offsets(case: Case, result: Result, setup: Setup) -> None:
    """The same even bags, as fixed ones and through a set of one table with offsets."""
    work = make_workload(case, setup.device)
    exact, tables = exact_forward(work), cuembed.TableSet([work.table], mode="sum")
    with_offsets = partial(tables.forward, work.indices, work.offsets)
    check_values("the output", with_offsets(), exact, is_peer=False)
    result.add("fixed", measure.measure_forward(Ours(work), exact, setup.timer))
    result.add("ours", {"forward": setup.timer.time(with_offsets)})


def inference(case: Case, result: Result, setup: Setup) -> None:
    """What it costs a forward to look for bad entries, when there are none."""
    work = make_workload(case, setup.device)
    exact, ours = exact_forward(work), Ours(work)
    check_values("the output", ours.inference(), exact, is_peer=False)
    result.add("plain", measure.measure_forward(ours, exact, setup.timer))
    result.add("ours", {"forward": setup.timer.time(ours.inference)})


def training(case: Case | SetCase, result: Result, setup: Setup) -> None:
    works = [make_workload(table, setup.device) for table in case.tables]
    result.figures["nnz"] = sum(work.nnz for work in works)
    result.figures["distinct_rows"] = sum(work.distinct_rows for work in works)
    if setup.with_recorded:
        result.add_recorded("fbgemm")
    result.add("ours", measure_training(works, setup.timer))


def autograd(case: Case, result: Result, setup: Setup) -> None:
    work = make_workload(case, setup.device)
    exact = exact_step(work)
    result.add("ours", module_loops.measure_gradients(work, exact, setup.timer, is_peer=False))
    if setup.with_torch:
        result.add("torch", module_loops.measure_gradients(work, exact, setup.timer, is_peer=True))


def eager_loop(case: SetCase, result: Result, setup: Setup) -> None:
    model, rounds = collection_loops.Model(case, setup.device), setup.timer.repeats
    loops = {"ours_training": model.train, "ours_inference": model.infer}
    with recording_failure(result, "fbgemm"):
        loops |= collection_loops.fbgemm_loops(model)
    if setup.with_recorded and "fbgemm_training" not in loops:
        result.add_recorded("fbgemm", baseline="fbgemm-eager")
    result.figures |= loop_times(loops, rounds)
    del loops
    with recording_failure(result, "torch"):
        # A step of these can take a hundred times as long, so they get fewer and shorter rounds.
        result.figures |= loop_times(collection_loops.pytorch_loops(model), min(rounds, 3), steps=2)


def module_loop(case: ModuleCase, result: Result, setup: Setup) -> None:
    steps = 3 if case.has_learned_weights else 50
    result.figures |= loop_times(module_loops.loops(case, setup.device), setup.timer.repeats, steps)


def run_cases(
    cases: Sequence[AnyCase],
    measure_case: Measure,
    setup: Setup,
    save: Callable[[list[Result]], None] = lambda results: None,
) -> list[Result]:
    """`save` is called after every case, since a library may end the process."""
    results = []
    for number, case in enumerate(cases, start=1):
        if sys.stderr.isatty():
            print(f"{number}/{len(cases)} {case.name}\033[K", end="\r", file=sys.stderr)
        result = Result(case.name, str(case.dtype).removeprefix("torch."))
        torch.manual_seed(0)
        with recording_failure(result, "the case"):
            measure_case(case, result, setup)
        # The tables of one case must be gone before those of the next are made.
        gc.collect()
        result.add_ratios()
        results.append(result)
        for problem in result.problems():
            print(problem, flush=True)
        save(results)
    return results


def summary(title: str, results: list[Result], targets_name: str | None) -> str:
    """The table and, if every case passed, the verdicts of the named targets."""
    complete = sum(not result.problems() for result in results)
    lines = [f"{title}: {complete} of {len(results)} cases passed their checks"]
    lines += report.describe_recorded(results)
    lines.append(report.format_table(results, with_cases=len(results) <= 50))
    if targets_name and complete == len(results):
        lines += targets.verdicts(targets_name, results)
    return "\n".join(lines)
