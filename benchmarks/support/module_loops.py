"""Loops over one table, ours and PyTorch's, and over the least that an autograd node can cost."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

import cuembed
import cuembed.torch

from .cases import Case, ModuleCase
from .measure import Figures
from .reference import Step, check_step, check_values, exact_forward
from .timing import Timer, Work
from .workload import Workload, make_workload


class BareNode(torch.autograd.Function):
    """One allocation and one launch each way, which is the limit for a node written in Python."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        return table.neg()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.neg()


def _inputs(case: ModuleCase, device: torch.device) -> tuple[Tensor | None, ...]:
    ids = torch.randint(case.rows, case.ids, device=device)
    if case.has_learned_weights:
        return ids, None, torch.rand(case.ids, dtype=case.dtype, device=device, requires_grad=True)
    if case.mode is None:
        return (ids,)
    return ids.flatten(), torch.arange(0, ids.numel(), case.ids[1], device=device)


def _module(case: ModuleCase, library: Any, table: Tensor) -> nn.Module:
    if case.mode is None:
        return library.Embedding.from_pretrained(table, freeze=False)
    return library.EmbeddingBag.from_pretrained(table, False, mode=case.mode, sparse=case.sparse)


def _train(call: Callable[..., Tensor], table: Tensor, inputs: Any, grad_output: Tensor) -> None:
    table.grad = None
    call(*inputs).backward(grad_output)


def _infer(module: nn.Module, inputs: Any) -> Tensor:
    with torch.no_grad():
        return module(*inputs)


def _check(results: list[tuple[Tensor, Tensor]]) -> None:
    """PyTorch's 16-bit sums round at every step, so the two agree only to a few digits."""
    for ours, theirs in zip(*results, strict=True):
        tolerance = 1e-5 if ours.dtype is torch.float32 else 0.02
        if (ours - theirs).abs().max() > tolerance * theirs.abs().max():
            raise AssertionError("a module's result differs from PyTorch's")


def loops(case: ModuleCase, device: torch.device) -> dict[str, Work]:
    table = torch.randn(case.rows, case.width, dtype=case.dtype, device=device)
    inputs, found, results = _inputs(case, device), {}, []
    grad_output = torch.randn_like(_infer(_module(case, nn, table), inputs))
    for prefix, library in (("ours_", cuembed.torch), ("torch_", nn)):
        module, served = _module(case, library, table), _module(case, library, table).eval()
        found[f"{prefix}training"] = partial(_train, module, module.weight, inputs, grad_output)
        found[f"{prefix}inference"] = partial(_infer, served, inputs)
        found[f"{prefix}training"]()
        results.append((_infer(served, inputs), module.weight.grad.to_dense()))
    _check(results)
    leaf = nn.Parameter(grad_output.new_zeros(8, 8))
    found["bare_training"] = partial(_train, BareNode.apply, leaf, (leaf,), leaf.detach() + 1)
    return found


def compiled_loops(case: ModuleCase, device: torch.device) -> dict[str, Work]:
    table = torch.randn(case.rows, case.width, dtype=case.dtype, device=device)
    inputs, found, results = _inputs(case, device), {}, []
    grad_output = torch.randn_like(_infer(_module(case, nn, table), inputs))
    for prefix, library in (("", cuembed.torch), ("torch ", nn)):
        module = _module(case, library, table)
        for name, call in (("eager", module), ("compiled", torch.compile(module, fullgraph=True))):
            found[prefix + name] = partial(_train, call, module.weight, inputs, grad_output)
        found[f"{prefix}compiled"]()
        results.append((_infer(module, inputs), module.weight.grad.to_dense()))
    _check(results)
    return found


def small_calls(case: Case, device: torch.device, with_offsets: bool) -> dict[str, Work]:
    """`cuembed.forward` and `F.embedding_bag` on the same arguments."""
    work = make_workload(case, device)
    table, indices = work.table, work.indices if with_offsets else work.indices.view(case.batch, -1)
    offsets, embedding_bag = work.offsets if with_offsets else None, nn.functional.embedding_bag
    calls: dict[str, Work] = {
        "forward": lambda: cuembed.forward(table, indices, offsets, mode="sum"),
        "with nan_if_bad": lambda: cuembed.forward(
            table, indices, offsets, mode="sum", nan_if_bad=True
        ),
        "torch forward": lambda: embedding_bag(
            indices, table, offsets, mode="sum", include_last_offset=with_offsets
        ),
    }
    for name, call in calls.items():
        check_values(name, call(), exact_forward(work), is_peer=name.startswith("torch"))
    return calls


def measure_gradients(work: Workload, exact: Step, timer: Timer, is_peer: bool) -> Figures:
    """Forward and `backward` of an `EmbeddingBag`, from an idle device until it is idle again.

    PyTorch's sparse step, which ours is held against, is the faster of its two.
    """
    library, hotness = nn if is_peer else cuembed.torch, work.case.hotness
    ragged = (work.indices, work.offsets, work.weights)
    inputs = (work.indices.view(-1, hotness),) if hotness else ragged

    def step(module: nn.EmbeddingBag) -> tuple[Tensor, Tensor]:
        out = module(*inputs)
        out.backward(work.grad_output)
        grad, module.weight.grad = module.weight.grad, None
        return out, grad.coalesce() if is_peer and grad.is_sparse else grad

    def check(out: Tensor, grad: Tensor) -> None:
        rows = grad._indices()[0] if grad.is_sparse else exact.rows
        values = grad._values() if grad.is_sparse else grad[rows]
        check_step(Step(out.detach(), rows, values), exact, is_peer=is_peer)
        if not grad.is_sparse and grad.index_fill_(0, rows, 0).any():
            raise AssertionError("the gradient is not zero in a row that was not named")

    figures = {}
    for name, sparse in (("dense_step", False), ("sparse_step", True)):
        module = library.EmbeddingBag.from_pretrained(
            work.table, freeze=False, mode="sum", sparse=sparse, include_last_offset=not hotness
        )
        check(*step(module))
        figures[name] = timer.wall_clock(partial(step, module))
    return figures | {"sparse_step": min(figures.values())} if is_peer else figures


def page_loops(rows: int, width: int) -> dict[str, Work]:
    """Lookups on the CPU, in more batches than the caches hold."""
    made = cuembed.torch.EmbeddingBag(rows, width, mode="sum").requires_grad_(False)
    given = cuembed.torch.EmbeddingBag.from_pretrained(made.weight.clone(), mode="sum")
    batches = cycle(torch.randint(rows, (50, 8_192, 10)))
    ids = next(batches)
    for module in (made, given):
        check_values("the output", module(ids), made.weight[ids].double().sum(1), is_peer=False)
    return {"made": lambda: made(next(batches)), "given": lambda: given(next(batches))}
