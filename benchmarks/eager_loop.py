"""Checks and times the eager PyTorch loops that users write, by wall clock. See README.md."""

import argparse
import copy
import sys
from functools import partial
from statistics import geometric_mean

import torch
from support import collection_loops, module_loops, sequence_loops
from support.cases import EAGER_SETS, EVERYDAY_MODULES, SEQUENCES, TINY_SETS, shrunken
from support.timing import GpuTimer, loop_times

PARTS = ("sets", "raw-ids", "sequences", "tables", "extras", "modules", "compile")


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


def measure_sets(device: torch.device, rounds: int) -> None:
    ratios = []
    for case in EAGER_SETS:
        model = collection_loops.Model(case if device.type == "cuda" else shrunken(case), device)
        loops = {"training": model.train, "inference": model.infer}
        peer = collection_loops.fbgemm_loops(model)
        times = show(case.name, loop_times(loops | peer, rounds))
        if not peer and device.type == "cuda":
            times |= show("  as recorded", collection_loops.recorded_fbgemm(case))
        if "FBGEMM training" in times:
            ratios.append(times["FBGEMM training"] / times["training"])
            verdict("training against FBGEMM", ratios[-1], 1.3)
            verdict("inference against FBGEMM", times["FBGEMM inference"] / times["inference"], 1.1)
    if ratios:
        verdict("training against FBGEMM, geometric mean", geometric_mean(ratios), 1.8)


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
    for case in EVERYDAY_MODULES:
        if device.type == "cpu" and case.rows * case.width > 1 << 27:
            continue
        steps = 3 if case.has_learned_weights else 50
        times = show(case.name, loop_times(module_loops.loops(case, device), rounds, steps))
        if case.is_small:
            ratio = times["training"] / times["bare node"]
            verdict("training against the bare node", ratio, 1.5 if case.sparse else 1.15, True)
        verdict("inference against torch.nn", times["torch inference"] / times["inference"], 0.95)


def measure_compiled(device: torch.device, rounds: int) -> None:
    for case in (TINY_SETS[0], shrunken(EAGER_SETS[0])):
        model = collection_loops.Model(case, device)
        loops = {"eager": model.train}
        for name, fullgraph in (("compiled", False), ("with fullgraph", True)):
            loops[name] = partial(model.train, model.compiled(fullgraph))
        show(case.name, loop_times(loops, rounds))
    case = EVERYDAY_MODULES[1]
    show(case.name, loop_times(module_loops.compiled_loops(case, device), rounds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=15, help="of which the median is taken")
    parser.add_argument("--one-thread", action="store_true", help="backward on the caller's thread")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be positive")
    torch.autograd.set_multithreading_enabled(not args.one_thread)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU, with smaller sets"
    print(f"{where}, PyTorch {torch.__version__}; microseconds a step, by wall clock")
    measures = (
        measure_sets,
        measure_raw_ids,
        measure_sequences,
        measure_tables,
        measure_extras,
        measure_modules,
        measure_compiled,
    )
    for part, measure in zip(PARTS, measures, strict=True):
        if part in args.parts:
            torch.manual_seed(0)
            measure(device, args.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
