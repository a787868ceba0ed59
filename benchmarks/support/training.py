"""Checks and times the steps that end in a fused update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cuembed

from .measure import Figures
from .python_apis import Ours
from .reference import Step, check_values, exact_step
from .timing import Timer
from .workload import Workload, joined_offsets

LR = 0.1  # large, so that a wrong update shows in a float16 row
EPS = 1e-8

# From the gradients of some rows, what each is multiplied by in the first update.
Rates = Callable[[Tensor], Tensor]


def sgd_rates(grad: Tensor) -> Tensor:
    return grad.new_full((len(grad), 1), LR)


def rowwise_rates(grad: Tensor) -> Tensor:
    return LR / (grad.norm(dim=1, keepdim=True) / grad.shape[1] ** 0.5 + EPS)


class Model:
    """One table through the free functions, or several through a TableSet."""

    def __init__(self, works: list[Workload]) -> None:
        self.grad_output = torch.cat([work.grad_output for work in works], dim=1)
        if len(works) == 1:
            ours = Ours(works[0])
            self.tables: Any = works[0].table
            self.forward, self.forward_and_transpose = ours.forward, ours.forward_and_transpose
            return
        self.tables = cuembed.TableSet([work.table for work in works], mode="sum")
        indices = torch.cat([work.indices for work in works])
        self.forward = partial(self.tables.forward, indices, joined_offsets(works))
        self.forward_and_transpose = partial(self.forward, return_transpose=True)

    def step(self, optimizer: Any) -> Any:
        out, t = self.forward_and_transpose()
        optimizer.step(self.grad_output, t)
        return out


def row_checksums(table: Tensor) -> Tensor:
    """Stands in for a copy, for which there is no room."""
    words = table.view(torch.int16 if table[0].nbytes % 4 else torch.int32)
    return words.sum(dim=1, dtype=torch.int32)


def check_update(
    update: Callable[[], object], rates: Rates, works: list[Workload], exact: list[Step]
) -> None:
    before = [
        (work.table[step.rows], row_checksums(work.table))
        for work, step in zip(works, exact, strict=True)
    ]
    update()
    for number, (work, step, (rows, checksums)) in enumerate(
        zip(works, exact, before, strict=True)
    ):
        expected = rows.double().addcmul_(step.values, rates(step.values), value=-1)
        check_values(f"table {number}", work.table[step.rows], expected, is_peer=False)
        if (row_checksums(work.table) != checksums).index_fill_(0, step.rows, False).any():
            raise AssertionError(f"table {number} has changed in a row that was not named")


def measure_training(works: list[Workload], timer: Timer) -> Figures:
    model = Model(works)
    exact = [exact_step(work) for work in works]
    exact_out = torch.cat([step.out for step in exact], dim=1)
    check_values("the output", model.forward(), exact_out, is_peer=False)
    check_values("the step's output", model.forward_and_transpose()[0], exact_out, is_peer=False)
    figures = {"forward": timer.time(model.forward)}

    # FBGEMM's recorded steps round to nearest.
    sgd, rowwise = cuembed.optim.SGD, partial(cuembed.optim.RowwiseAdagrad, eps=EPS)
    steps = {"sgd_step": (sgd, False, sgd_rates), "rowwise_step": (rowwise, False, rowwise_rates)}
    if works[0].table.element_size() == 2:
        steps["stochastic_sgd_step"] = (sgd, True, sgd_rates)
    for name, (make_optimizer, stochastic, rates) in steps.items():
        step = partial(model.step, make_optimizer(model.tables, LR, stochastic_rounding=stochastic))
        try:
            check_update(step, rates, works, exact)
        except AssertionError as error:
            raise AssertionError(f"after the {name}, {error}") from None
        figures[name] = timer.time(step)
    return figures
