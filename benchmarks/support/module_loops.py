"""Loops over one module, ours and PyTorch's, and over the least that an autograd node can cost."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import cuembed.torch

from .cases import ModuleCase
from .timing import Work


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
    for prefix, library in (("", cuembed.torch), ("torch ", nn)):
        module, served = _module(case, library, table), _module(case, library, table).eval()
        found[f"{prefix}training"] = partial(_train, module, module.weight, inputs, grad_output)
        found[f"{prefix}inference"] = partial(_infer, served, inputs)
        found[f"{prefix}training"]()
        results.append((_infer(served, inputs), module.weight.grad.to_dense()))
    _check(results)
    leaf = nn.Parameter(grad_output.new_zeros(8, 8))
    return found | {"bare node": partial(_train, BareNode.apply, leaf, (leaf,), leaf.detach() + 1)}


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
