"""A recommender's loops over an `EmbeddingBagCollection`, and its peers' over the same tables."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import cuembed.torch
from cuembed.torch import KeyedBags

from .cases import SetCase
from .reference import check_values, exact_step
from .timing import Work
from .training import EPS, LR, check_update, rowwise_rates
from .workload import Workload, joined_offsets, make_workload, raw

# Small, so that thousands of steps leave the tables as good as they were.
TIMED_LR = 1e-6


def keyed_bags(keys: list[str], works: list[Workload], weights: Tensor | None = None) -> KeyedBags:
    indices = torch.cat([work.indices for work in works])
    return KeyedBags(keys, indices, joined_offsets(works), weights)


class Model:
    """A collection with row-wise Adagrad. Its output and first step are checked when it is made."""

    def __init__(self, case: SetCase, device: torch.device) -> None:
        self.works = [make_workload(table, device) for table in case.tables]
        self.keys = [f"t{number}" for number in range(len(self.works))]
        tables = {key: work.table for key, work in zip(self.keys, self.works, strict=True)}
        self.module = cuembed.torch.EmbeddingBagCollection(tables, mode="sum")
        self._served = cuembed.torch.EmbeddingBagCollection(tables, mode="sum").eval()
        self.batch = keyed_bags(self.keys, self.works)
        self.grad_output = torch.cat([work.grad_output for work in self.works], dim=1)
        self.optimizer = cuembed.torch.optim.RowwiseAdagrad(self.module.parameters(), LR, eps=EPS)
        exact = [exact_step(work) for work in self.works]
        expected = torch.cat([step.out for step in exact], dim=1)
        check_values("the output", self.infer(), expected, is_peer=False)
        check_update(self.train, rowwise_rates, self.works, exact)
        self.optimizer.param_groups[0]["lr"] = TIMED_LR

    def look_up(self) -> Tensor:
        return self.module(self.batch).values()

    def infer(self) -> Tensor:
        with torch.no_grad():
            return self._served(self.batch).values()

    def train(self, look_up: Callable[[], Tensor] | None = None, then: Work = lambda: None) -> None:
        self.optimizer.zero_grad()
        (look_up or self.look_up)().backward(self.grad_output)
        then()
        self.optimizer.step()

    def compiled(self, fullgraph: bool) -> Callable[[], Tensor]:
        # Each is a function of its own, since the compiler keeps its results by the code.
        whole = torch.compile(lambda batch: self.module(batch).values(), fullgraph=True)
        default = torch.compile(lambda batch: self.module(batch).values())
        look_up = partial(whole if fullgraph else default, self.batch)
        torch.testing.assert_close(look_up(), self.look_up(), rtol=0, atol=0)
        return look_up


def on_raw_ids(plain: Model) -> Model:
    """The same loop over dynamic tables that know every row. Its first step must match too."""
    model, tables = copy.copy(plain), {}
    for key, work in zip(plain.keys, plain.works, strict=True):
        (count, width), dtype, device = work.table.shape, work.table.dtype, work.table.device
        # A dynamic table does not take its memory from PyTorch's cache.
        torch.cuda.empty_cache()
        tables[key] = cuembed.DynamicTable(width, dtype=dtype, device=device)
        tables[key].assign(raw(torch.arange(count, device=device)), work.table)
    model.module = cuembed.torch.EmbeddingBagCollection(tables, mode="sum")
    model.batch = KeyedBags(plain.keys, raw(plain.batch.values()), plain.batch.offsets())
    torch.testing.assert_close(model.look_up(), plain.look_up())
    for own in (plain, model):
        own.optimizer = cuembed.torch.optim.RowwiseAdagrad(own.module.parameters(), LR, eps=EPS)
        own.train()
        own.optimizer.param_groups[0]["lr"] = TIMED_LR
    torch.testing.assert_close(model.look_up(), plain.look_up(), rtol=1e-4, atol=1e-4)
    return model


def extras(case: SetCase, device: torch.device) -> dict[str, Work]:
    """The training loop with each of the things that users add to it."""
    model = Model(case, device)
    tables, optimizer = list(model.module.parameters()), model.optimizer
    ours, theirs = cuembed.torch.clip_grad_norm_, nn.utils.clip_grad_norm_
    norms = torch.stack([exact_step(work).values.norm() for work in model.works])
    for clip in (ours, theirs):
        optimizer.zero_grad()
        model.look_up().backward(model.grad_output)
        torch.testing.assert_close(clip(tables, 1.0), norms.norm().float())
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0, growth_interval=1 << 30)
    scaler.scale(model.grad_output)

    def scaled() -> None:
        optimizer.zero_grad()
        model.look_up().backward(model.grad_output)
        scaler.step(optimizer)
        scaler.update()

    def accumulate(micro_batches: int) -> None:
        for _ in range(micro_batches - 1):
            model.look_up().backward(model.grad_output)

    backwards = keyed_bags(model.keys[::-1], model.works[::-1])
    weights = torch.ones_like(model.batch.values(), dtype=torch.float32, requires_grad=True)
    weighted = keyed_bags(model.keys, model.works, weights)
    for batch in (backwards, weighted):
        torch.testing.assert_close(model.module(batch).values(), model.look_up())
    return {
        "plain": model.train,
        "clipped": partial(model.train, then=partial(ours, tables, 1.0)),
        "clipped with parameters()": partial(
            model.train, then=lambda: ours(model.module.parameters(), 1.0)
        ),
        "PyTorch's clipping": partial(model.train, then=partial(theirs, tables, 1.0)),
        "GradScaler": scaled,
        "model.zero_grad()": lambda: (model.train(), model.module.zero_grad()),
        "keys reversed": partial(model.train, lambda: model.module(backwards).values()),
        "learned weights": partial(model.train, lambda: model.module(weighted).values()),
        "2 micro-batches": partial(model.train, then=partial(accumulate, 2)),
        "2 groups, 10 frozen": _in_groups(Model(case, device)).train,
    }


def _in_groups(model: Model) -> Model:
    tables = list(model.module.parameters())
    for table in tables[:: len(tables) // 10]:
        table.requires_grad_(False)
    groups = [{"params": tables[::2]}, {"params": tables[1::2], "lr": 2 * TIMED_LR}]
    model.optimizer = cuembed.torch.optim.RowwiseAdagrad(groups, TIMED_LR)
    return model


def fbgemm_loops(model: Model) -> dict[str, Work]:
    """With its defaults, on copies of the tables. There are none if it is not installed."""
    if find_spec("fbgemm_gpu") is None:
        return {}
    ops: Any = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    first = model.works[0].table
    location = ops.EmbeddingLocation.DEVICE if first.is_cuda else ops.EmbeddingLocation.HOST
    where = ops.ComputeDevice.CUDA if first.is_cuda else ops.ComputeDevice.CPU
    precision = ops.SparseType.from_dtype(first.dtype)
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*work.table.shape, location, where) for work in model.works],
        weights_precision=precision,
        output_dtype=precision,
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=TIMED_LR,
    )
    for own, work in zip(module.split_embedding_weights(), model.works, strict=True):
        own.copy_(work.table)
    look_up = partial(module, model.batch.values(), model.batch.offsets())
    infer = torch.no_grad()(lambda: look_up())
    check_values("FBGEMM's output", look_up().detach(), model.infer().double(), is_peer=True)
    return {
        "fbgemm_training": lambda: look_up().backward(model.grad_output),
        "fbgemm_inference": infer,
    }


def pytorch_loops(model: Model) -> dict[str, Work]:
    """A `torch.nn.EmbeddingBag` on each of the model's own tables.

    PyTorch has no row-wise Adagrad, so it gets its cheapest update: SGD on sparse gradients.
    """
    make = partial(nn.EmbeddingBag.from_pretrained, mode="sum", include_last_offset=True)
    trained = [make(work.table, freeze=False, sparse=True) for work in model.works]
    served = [make(work.table).eval() for work in model.works]
    optimizer = torch.optim.SGD([module.weight for module in trained], TIMED_LR)

    def look_up(modules: list[nn.EmbeddingBag]) -> Tensor:
        pairs = zip(modules, model.works, strict=True)
        return torch.cat([module(work.indices, work.offsets) for module, work in pairs], dim=1)

    def train() -> None:
        optimizer.zero_grad()
        look_up(trained).backward(model.grad_output)
        optimizer.step()

    infer = torch.no_grad()(lambda: look_up(served))
    check_values("PyTorch's output", infer(), model.infer().double(), is_peer=True)
    train()
    # All tables are treated alike, so the last one's gradient stands for the others.
    gradient, exact = trained[-1].weight.grad.coalesce(), exact_step(model.works[-1])
    check_values("PyTorch's gradient", gradient.values(), exact.values, is_peer=True)
    return {"torch_training": train, "torch_inference": infer}
