"""Checks and times the eager PyTorch loops that users write, by wall clock. See README.md."""

import argparse
import copy
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from support import collection_loops, module_loops, runner, sequence_loops
from support.cases import (
    EAGER_SETS,
    EVERYDAY_MODULES,
    SEQUENCES,
    SHRUNKEN_MODULES,
    SHRUNKEN_SETS,
    SMALL_CALL,
    TINY_SETS,
    shrunken,
)
from support.timing import GpuTimer, Timer, loop_times


def verdict(what: str, found: float, bound: float, is_most: bool = False) -> None:
    """The targets are for a GPU."""
    if not torch.cuda.is_available():
        return
    met = found <= bound if is_most else found >= bound
    limit = "at most" if is_most else "at least"
    print(f"{'met' if met else 'MISSED':7}{what}: {found:.2f}, target {limit} {bound}")


def show(name: str, times: dict[str, float]) -> dict[str, float]:
    print(f"{name}: " + ", ".join(f"{key} {value:.1f}" for key, value in times.items()), flush=True)
    return times


def tabulate(
    name: str,
    cases: Sequence[runner.AnyCase],
    measure: runner.Measure,
    device: torch.device,
    rounds: int,
) -> None:
    on_gpu = device.type == "cuda"
    results = runner.run_cases(cases, measure, runner.Setup(device, Timer(rounds), on_gpu))
    print(runner.summary(name, results, name if on_gpu else None), flush=True)
    if any(result.failures for result in results):
        sys.exit(1)


def measure_sets(device: torch.device, rounds: int) -> None:
    cases = EAGER_SETS if device.type == "cuda" else SHRUNKEN_SETS
    tabulate("eager", cases, runner.eager_loop, device, rounds)


def measure_raw_ids(device: torch.device, rounds: int) -> None:
    case = EAGER_SETS[0] if device.type == "cuda" else shrunken(EAGER_SETS[0])
    plain = collection_loops.Model(case, device)
    raw = collection_loops.on_raw_ids(plain)
    # As from a data loader, so that the host knows each key's length and need not wait.
    loaded = copy.copy(raw)
    loaded.batch = raw.batch.to("cpu").to(device)
    loops = {
        "plain tables": plain.train,
        "raw ids": loaded.train,
        "batch made on the device": raw.train,
    }
    times = show(case.name, loop_times(loops, rounds))
    verdict("raw ids against plain tables", times["raw ids"] / times["plain tables"], 1.3, True)


def measure_sequences(device: torch.device, rounds: int) -> None:
    case = SEQUENCES if device.type == "cuda" else shrunken(SEQUENCES)
    model = sequence_loops.Sequences(case, device)
    loops = {"module": model.module, "with held gradients": model.with_held_gradients}
    times = show(case.name, loop_times(loops | {"plain set": model.plain_set}, rounds))
    if device.type == "cuda":
        times |= show("  GPU time", {"plain set": GpuTimer(rounds).time(model.plain_set)})
        verdict(
            "against the plain set's GPU time", times["module"] / times["plain set"], 1.15, True
        )


def measure_tables(device: torch.device, rounds: int) -> None:
    loops = {case.name: collection_loops.Model(case, device).train for case in TINY_SETS}
    few, many = show("a tiny batch", loop_times(loops, rounds)).values()
    verdict("1,000 tables against 4", many / few, 2.5, is_most=True)


def measure_extras(device: torch.device, rounds: int) -> None:
    case = EAGER_SETS[-1] if device.type == "cuda" else shrunken(EAGER_SETS[-1])
    times = show(case.name, loop_times(collection_loops.extras(case, device), rounds, steps=8))
    verdict("clipped against plain", times["clipped"] / times["plain"], 1.7, is_most=True)
    for name in ("PyTorch's clipping", "GradScaler"):
        each = (times[name] - times["plain"]) / len(case.shapes)
        verdict(f"{name}, for each table", each, 6, is_most=True)


def measure_modules(device: torch.device, rounds: int) -> None:
    cases = EVERYDAY_MODULES if device.type == "cuda" else SHRUNKEN_MODULES
    tabulate("modules", cases, runner.module_loop, device, rounds)


def measure_pages(_: torch.device, rounds: int) -> None:
    for rows, width in ((2_000_000, 32), (1_000_000, 128), (10_000_000, 64)):
        show(f"CPU, {rows:,} x {width}", loop_times(module_loops.page_loops(rows, width), rounds))


def measure_calls(device: torch.device, rounds: int) -> None:
    for name, with_offsets in (("fixed bags", False), ("with offsets", True)):
        calls = module_loops.small_calls(SMALL_CALL, device, with_offsets)
        # So few calls never fill the GPU's queue, which would make the host wait.
        times = show(f"host's time, {name}", loop_times(calls, rounds, steps=100, only_host=True))
        verdict("forward against F.embedding_bag", times["torch forward"] / times["forward"], 3)


def measure_compiled(device: torch.device, rounds: int) -> None:
    for case in (TINY_SETS[0], replace(SHRUNKEN_SETS[0], name="dlrm, shrunken")):
        model = collection_loops.Model(case, device)
        loops = {"eager": model.train}
        for name, fullgraph in (("compiled", False), ("with fullgraph", True)):
            loops[name] = partial(model.train, model.compiled(fullgraph))
        show(case.name, loop_times(loops, rounds))
    case = EVERYDAY_MODULES[1]
    show(case.name, loop_times(module_loops.compiled_loops(case, device), rounds))


PARTS = {
    "sets": measure_sets,
    "raw-ids": measure_raw_ids,
    "sequences": measure_sequences,
    "tables": measure_tables,
    "extras": measure_extras,
    "pages": measure_pages,
    "modules": measure_modules,
    "calls": measure_calls,
    "compile": measure_compiled,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=runner.positive, default=15, help="for each median")
    parser.add_argument("--one-thread", action="store_true", help="backward on the caller's thread")
    args = parser.parse_args()
    torch.autograd.set_multithreading_enabled(not args.one_thread)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU, with shrunken cases"
    print(f"{where}, PyTorch {torch.__version__}; microseconds a step, by wall clock")
    for part, measure in PARTS.items():
        if part in args.parts:
            torch.manual_seed(0)
            measure(device, args.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
