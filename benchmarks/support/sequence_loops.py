"""A sequence model's SGD step through an `EmbeddingCollection`, and through a plain table set."""

from typing import Any

import torch
from torch import Tensor

import cuembed
import cuembed.torch

from .cases import SetCase
from .collection_loops import TIMED_LR, keyed_bags
from .reference import check_values, exact_step
from .training import LR, check_update, sgd_rates
from .workload import make_workload


class HalfSquares(torch.autograd.Function):
    """Stands for a model at no cost to the GPU. The gradient of half the squares is the input.

    Like a real model's, these gradients come one for each feature, and nothing else holds them.
    """

    @staticmethod
    def forward(ctx: Any, *rows: Tensor) -> Tensor:
        ctx.rows = rows
        return rows[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        rows, ctx.rows = ctx.rows, ()
        return rows


class Sequences:
    """Each of its steps is checked when it is made."""

    def __init__(self, case: SetCase, device: torch.device) -> None:
        works = [make_workload(table, device) for table in case.tables]
        tables = {f"t{number}": work.table for number, work in enumerate(works)}
        self._module = cuembed.torch.EmbeddingCollection(tables)
        self._optimizer = cuembed.torch.optim.SGD(self._module.parameters(), LR)
        # As from a data loader, so that the host knows each key's length.
        self._batch = keyed_bags(list(tables), works).to("cpu").to(device)
        self._grads = [work.grad_output for work in works]
        self._one = torch.ones((), device=device)
        self._set = cuembed.TableSet(tables, mode="concat")
        self._plain = cuembed.optim.SGD(self._set, LR)
        self._joined = torch.cat(self._grads)

        exact = [exact_step(work) for work in works]
        for rows, step in zip(self._look_up(), exact, strict=True):
            check_values("the output", rows.detach(), step.out, is_peer=False)
        del rows
        check_update(self.with_held_gradients, sgd_rates, works, exact)
        check_update(self.plain_set, sgd_rates, works, exact)
        # A row is named up to a tenth of the time, so a larger rate would overshoot.
        rate = self._optimizer.param_groups[0]["lr"] = 1 / case.batch
        for work in works:
            work.grad_output.copy_(work.table[work.indices])
        exact = [exact_step(work) for work in works]
        check_update(self.module, lambda grad: grad.new_full((len(grad), 1), rate), works, exact)
        self._optimizer.param_groups[0]["lr"] = self._plain.lr = TIMED_LR

    def _look_up(self) -> list[Tensor]:
        return [own.values() for own in self._module(self._batch).values()]

    def module(self) -> None:
        self._optimizer.zero_grad()
        HalfSquares.apply(*self._look_up()).backward(self._one)
        self._optimizer.step()

    def with_held_gradients(self) -> None:
        """The caller could still change these gradients, so backward copies them."""
        self._optimizer.zero_grad()
        torch.autograd.backward(self._look_up(), self._grads)
        self._optimizer.step()

    def plain_set(self) -> None:
        _, t = self._set.forward(self._batch.values(), self._batch.offsets(), return_transpose=True)
        self._plain.step(self._joined, t)
