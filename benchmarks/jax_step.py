"""Checks and times a jitted SGD step of cuembed.jax against plain JAX's. See README.md."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array
from support import report, targets
from support.cases import CPU_SUITE, SUITE, Case
from support.reference import Step, check_values, exact_step
from support.timing import GpuTimer, Timer
from support.training import LR, row_checksums
from support.workload import Workload, make_workload

import cuembed.jax

OPTIMIZER = cuembed.jax.optim.SGD(LR, stochastic_rounding=False)
# One step that is waited for, and a step of a loop that waits only at its end.
FORMS = ("sgd_step", "looped_step")
# A slow step is repeated only for about this long.
PATIENCE_MICROSECONDS = 30_000


class Batch(NamedTuple):
    indices: Array  # [batch, hotness], or flat with the next three
    offsets: Array | None
    bag_ids: Array | None
    weights: Array | None
    grad_output: Array


def to_jax(work: Workload) -> Batch:
    def convert(tensor: torch.Tensor) -> Array:
        return jnp.from_dlpack(tensor if tensor.is_floating_point() else tensor.int())

    if work.case.hotness is not None:
        indices = work.indices.view(-1, work.case.hotness)
        return Batch(convert(indices), None, None, None, convert(work.grad_output))
    bag_ids = torch.repeat_interleave(work.offsets.diff())
    tensors = (work.indices, work.offsets, bag_ids, work.weights, work.grad_output)
    return Batch(*map(convert, tensors))


def rate_after(out: Array) -> Array:
    """Makes an update wait for the output, as a loss would. Else XLA copies the whole table.

    `out` comes through a barrier, so that this one number is not looked up on its own.
    """
    return LR + 0 * out[0, 0]


def our_step(table: Array, state: Any, batch: Batch) -> tuple[Array, Array, Any]:
    out, t = cuembed.jax.embedding_bag(
        table,
        batch.indices,
        batch.offsets,
        mode="sum",
        weights=batch.weights,
        return_transpose=True,
    )
    return out, *OPTIMIZER.step(table, state, batch.grad_output, t)


def plain_lookup(table: Array, batch: Batch) -> Array:
    if batch.weights is None:
        return table[batch.indices].sum(axis=1)
    terms = table[batch.indices] * batch.weights[:, None]
    return jax.ops.segment_sum(
        terms, batch.bag_ids, len(batch.grad_output), indices_are_sorted=True
    )


def grad_step(table: Array, state: None, batch: Batch) -> tuple[Array, Array, None]:
    out, pull_back = jax.vjp(lambda rows: plain_lookup(rows, batch), table)
    out = jax.lax.optimization_barrier(out)
    return out, table - rate_after(out) * pull_back(batch.grad_output)[0], state


def scatter_step(table: Array, state: None, batch: Batch) -> tuple[Array, Array, None]:
    out = jax.lax.optimization_barrier(plain_lookup(table, batch))
    if batch.weights is None:
        terms = batch.grad_output[:, None]
    else:
        terms = batch.grad_output[batch.bag_ids] * batch.weights[:, None]
    return out, table.at[batch.indices].add(-rate_after(out) * terms), state


STEPS = {"ours": our_step, "jax_grad": grad_step, "jax_scatter": scatter_step}


class Training:
    """A compiled step, and a table of its own."""

    def __init__(self, name: str, step: Callable[..., Any], table: Array, batch: Batch) -> None:
        self._name, self._step, self._batch = name, step, batch
        self._table, self._state = jnp.copy(table), first_state(name, table)

    def step(self, count: int = 1) -> Array:
        for _ in range(count):
            out, self._table, self._state = self._step(self._table, self._state, self._batch)
        self._table.block_until_ready()
        return out

    def times(self, timer: Timer) -> dict[str, float]:
        first = min(timer.wall_clock(self.step, repeats=1) for _ in range(2))
        count = min(timer.repeats, int(PATIENCE_MICROSECONDS / first))
        if count < 2:
            return dict.fromkeys(FORMS, first)
        looped = timer.wall_clock(lambda: self.step(count), repeats=3) / count
        return {"sgd_step": timer.wall_clock(self.step, count), "looped_step": looped}

    def check_first_step(self, work: Workload, exact: Step) -> None:
        name, is_peer = self._name, self._name != "ours"
        out, table = torch.from_dlpack(self.step()), torch.from_dlpack(self._table)
        check_values(f"the output of {name}", out, exact.out, is_peer=is_peer)
        expected = work.table[exact.rows].double().sub_(exact.values, alpha=LR)
        check_values(f"the table of {name}", table[exact.rows], expected, is_peer=is_peer)
        changed = row_checksums(table) != row_checksums(work.table)
        if changed.index_fill_(0, exact.rows, False).any():
            raise AssertionError(f"the table of {name} has changed in a row that was not named")


def first_state(name: str, table: Array) -> Any:
    return OPTIMIZER.init(table) if name == "ours" else None


def measure(case: Case, device: torch.device, timer: Timer) -> report.Result:
    torch.manual_seed(0)
    work = make_workload(case, device)
    table, batch = jnp.from_dlpack(work.table), to_jax(work)

    def compile_step(name: str) -> Any:
        step = jax.jit(STEPS[name], donate_argnums=(0, 1))
        return step.lower(table, first_state(name, table), batch).compile()

    with ThreadPoolExecutor() as pool:
        compiled = pool.map(compile_step, STEPS)
        exact = exact_step(work)
    result = report.Result(case.name, str(case.dtype).removeprefix("torch."))
    for name, step in zip(STEPS, compiled, strict=True):
        if re.search(rf"\[{case.rows},{case.width}\]\S* copy\(", step.as_text()):
            result.failures.append(f"XLA copies the table in {name}, which is no fair step")
        training = Training(name, step, table, batch)
        try:
            training.check_first_step(work, exact)
        except AssertionError as error:
            result.failures.append(str(error))
        else:
            result.add(name, training.times(timer))
        del training
    for form in FORMS if not result.failures else ():
        plain = min(result.figures[f"{name}_{form}"] for name in ("jax_grad", "jax_scatter"))
        result.figures[f"{form}_vs_jax"] = plain / result.figures[f"ours_{form}"]
    result.add_ratios()
    return result


def empty_program(timer: Timer) -> str:
    """What JAX's own dispatch and wait cost."""
    number = jnp.zeros(1)
    step = jax.jit(lambda table, state, _: (table, table + 1, state), donate_argnums=0)
    training = Training("empty", step, number, Batch(number, None, None, None, number))
    training.step()
    return " / ".join(f"{time:.0f}" for time in training.times(timer).values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="PATTERN")
    parser.add_argument("--repeats", type=int, default=15, help="of which the median is taken")
    parser.add_argument("--flax", action="store_true", help="time a Flax model's step instead")
    args = parser.parse_args()
    # PyTorch makes the inputs and checks the results, and needs memory for that.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    on_gpu = jax.default_backend() == "gpu"
    suite = SUITE if on_gpu else [case for case in CPU_SUITE if case.dtype == torch.float32]
    cases = [case for case in suite if any(fnmatch(case.name, p) for p in args.cases)]
    if not cases or args.repeats < 1:
        parser.error("--repeats must be positive, and --cases match one in support/cases.py")
    timer = GpuTimer(args.repeats) if on_gpu else Timer(args.repeats)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    if args.flax:
        from support import flax_steps

        for name, time in flax_steps.measure(timer).items():
            print(f"{name}: {time:.0f} microseconds a step")
        return 0
    print(f"Microseconds, waited for / looped. An empty program takes {empty_program(timer)}")

    results = []
    for case in cases:
        results.append(result := measure(case, torch.device("cuda" if on_gpu else "cpu"), timer))
        found = [
            f"{name} " + " / ".join(f"{result.figures[f'{name}_{form}']:.0f}" for form in FORMS)
            for name in STEPS
            if f"{name}_sgd_step" in result.figures
        ]
        found += [f"FAILED: {failure}" for failure in result.failures]
        print(f"{case.name}: {', '.join(found)}", flush=True)
    return targets.conclude("jax", results, is_whole_set=cases == SUITE)


if __name__ == "__main__":
    sys.exit(main())
