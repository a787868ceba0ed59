"""Tunes the CUDA kernels for the GPU at hand. See README.md."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from support.cases import TUNING, TUNING_SET
from support.python_apis import Ours
from support.reference import check_step, check_values, exact_forward, exact_step
from support.timing import GpuTimer, Timer, Work
from support.training import LR, Model, check_update, sgd_rates
from support.workload import Workload, make_workload

import cuembed
from cuembed import _core

Knobs = dict[str, int]

TABLE = Path(__file__).parents[1] / "include/cuembed/detail/cuda/tuning/tuning_table.hpp"
ENTRY = re.compile(r" +\[\] \{  // .*\n.*\n +t\.capability = (\d+);\n(?: {8}.*\n)* {6}\}\(\),\n")

# A change must gain this much in the geometric mean, and cost no single trial that much.
LEAST_GAIN = 1.01
MOST_LOSS = 1.1
# What the kernels can take; any other knob may be any positive int.
LIMITS = {"slice_bytes": (32, 512), "round": (4, 128)}


class Trial(NamedTuple):
    """Work, a check of its result, and the groups of knobs that bear on it."""

    run: Work
    check: Callable[[], object]
    groups: tuple[str, ...]


def table_trials(work: Workload) -> list[Trial]:
    ours, model = Ours(work), Model([work])
    exact = exact_step(work)
    # The update has a table of its own, so that the other trials' results stay what they were.
    updated = Workload(**(vars(work) | {"table": work.table.clone()}))
    optimizer = cuembed.optim.SGD(updated.table, LR, stochastic_rounding=False)
    update = partial(optimizer.step, model.grad_output, ours.transpose())

    def check() -> None:
        check_values("the output", ours.forward(), exact.out, is_peer=False)
        check_step(ours.step(), exact, is_peer=False)

    of_forward = ("fixed", "by_thread") if work.case.hotness else ("ragged", "bag_join_warps")
    of_backward = ("backward", "cached_bytes", "uncached_bytes", "finish_warps", "finish_elements")
    return [
        Trial(ours.forward, check, of_forward),
        Trial(ours.step, check, ("sort", "overlap")),
        Trial(ours.backward, check, of_backward),
        Trial(update, partial(check_update, update, sgd_rates, [updated], [exact]), ("update",)),
    ]


def set_trials(works: list[Workload]) -> list[Trial]:
    model = Model(works)
    exact = torch.cat([exact_forward(work) for work in works], dim=1)

    def check() -> None:
        check_values("the output", model.forward(), exact, is_peer=False)

    updated = [Workload(**(vars(work) | {"table": work.table.clone()})) for work in works]
    trained, steps = Model(updated), [exact_step(work) for work in works]
    step = partial(trained.step, cuembed.optim.SGD(trained.tables, LR, stochastic_rounding=False))
    check_set_step = partial(check_update, step, sgd_rates, updated, steps)
    return [
        Trial(model.forward, check, ("features",)),
        Trial(step, check_set_step, ("set_update", "table_sort")),
    ]


def measure(knobs: Knobs, trials: list[Trial], timer: Timer) -> list[float]:
    _core.use_tuning(knobs)
    for trial in trials:
        trial.check()
    return [timer.time(trial.run) for trial in trials]


def tune_knob(knobs: Knobs, name: str, trials: list[Trial], timer: Timer) -> Knobs:
    """Doubles the knob as long as that gains, and then halves it."""
    low, high = LIMITS.get(name.split(".")[-1], (1, 1 << 30))
    times = measure(knobs, trials, timer)
    for factor in (2, 0.5):
        while low <= (value := int(knobs[name] * factor)) <= high:
            new_times = measure(knobs | {name: value}, trials, timer)
            gains = [old / new for old, new in zip(times, new_times, strict=True)]
            if geometric_mean(gains) < LEAST_GAIN or min(gains) < 1 / MOST_LOSS:
                break
            print(f"{name}: {knobs[name]} -> {value}, {geometric_mean(gains):.3f}x", flush=True)
            knobs, times = knobs | {name: value}, new_times
    return knobs


def format_entry(knobs: Knobs, gpu: str) -> str:
    fields = [f"t.{name} = {number};" for name, number in knobs.items()]
    body = "".join(f"        {line}\n" for line in ["Tuning t{};", *fields, "return t;"])
    return f"      [] {{  // {gpu}\n{body}      }}(),\n"


def with_entry(header: str, knobs: Knobs, gpu: str) -> str:
    found = list(ENTRY.finditer(header))
    entries = {int(match[1]): match[0] for match in found}
    entries[knobs["capability"]] = format_entry(knobs, gpu)
    ordered = "".join(entry for _, entry in sorted(entries.items()))
    return header[: found[0].start()] + ordered + header[found[-1].end() :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--write", action="store_true", help=f"put the result into {TABLE.name}")
    add("--only", default="", metavar="PREFIX", help="of the knobs' names, such as sort")
    add("--repeats", type=int, default=7, help="the times that a median is taken of")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU that PyTorch can use")

    gpu = torch.cuda.get_device_properties()
    capability = 10 * gpu.major + gpu.minor
    knobs = _core.tuning_for(capability)
    knobs |= {"capability": capability, "multiprocessors": gpu.multi_processor_count}
    torch.manual_seed(0)
    make = partial(make_workload, device=torch.device("cuda"))
    trials = [trial for case in TUNING for trial in table_trials(make(case))]
    trials += set_trials([make(case) for case in TUNING_SET.tables])
    for name in list(knobs):
        concerned = [trial for trial in trials if name.split(".")[0] in trial.groups]
        if concerned and name.startswith(args.only):
            knobs = tune_knob(knobs, name, concerned, GpuTimer(args.repeats))

    print(format_entry(knobs, gpu.name), end="")
    if args.write:
        TABLE.write_text(with_entry(TABLE.read_text(), knobs, gpu.name))


if __name__ == "__main__":
    main()
