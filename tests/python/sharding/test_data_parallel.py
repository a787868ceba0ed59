"""Plain modules under DistributedDataParallel, with PyTorch's optimizers and with fused ones."""

import copy
import gc
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.pytorch.torch_models import (
    assert_same_gradients,
    batch,
    collection,
    keyed_bags,
    loss,
    twins,
)
from support.sharding import sharded
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cuembed.torch import Embedding, EmbeddingBag, clip_grad_norm_, optim, quantize_tables


def compare_gradients(device, sparse):
    rank, size = dist.get_rank(), dist.get_world_size()
    theirs, ours = twins(device, sparse=sparse)
    loss(wrapped := DistributedDataParallel(ours), batch(device, rank)).backward()
    (sum(loss(theirs, batch(device, seed)) for seed in range(size)) / size).backward()
    assert_same_gradients(ours, theirs)

    alone, ours = (collection(device, sparse=sparse) for _ in range(2))
    wrapped = DistributedDataParallel(ours)
    wrapped(keyed_bags(device, rank)).values().sum().backward()
    (sum(alone(keyed_bags(device, seed)).values().sum() for seed in range(size)) / size).backward()
    assert_same_gradients(ours, alone)


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_are_averaged(few_ranks, sparse):
    few_ranks.run(compare_gradients, sparse)


def train_over_a_quantized_table(device):
    def model_of(rank):
        torch.manual_seed(rank)
        return quantize_tables(
            nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1)).to(device), "int8"
        )

    ours, first, size = model_of(dist.get_rank()), model_of(0), dist.get_world_size()
    wrapped = DistributedDataParallel(ours)
    wrapped(torch.tensor([dist.get_rank()], device=device)).sum().backward()
    first(torch.arange(size, device=device)).mean().backward()
    assert_close(ours.state_dict(), first.state_dict())
    assert_close(ours[1].weight.grad, first[1].weight.grad)


def test_a_quantized_table_is_that_of_the_first_rank(few_ranks):
    few_ranks.run(train_over_a_quantized_table)


@dataclass
class Output:
    loss: torch.Tensor


class Model(nn.Module):
    def __init__(self, device, seed, is_tied=False, dtype=None):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.rare = Embedding(1000, 8), Embedding(50, 8)
        self.tables, self.head = sharded.single(device), nn.Linear(43, 8)
        self.is_tied = is_tied
        self.to(device, dtype)

    def forward(self, features, uses_rare):
        hidden = self.head(self.tables(features).values()) + self.words(features.values()).sum(0)
        if uses_rare:
            hidden = hidden + self.rare(features.values()).sum(0)
        return Output(
            (hidden @ self.words.weight.T if self.is_tied else hidden).float().mean(1).sin().sum()
        )


def optimizers_of(model):
    tables, others = optim.split_parameters(model)
    return optim.Combined(sharded.OPTIMIZERS["adam"](tables), torch.optim.SGD(others, 0.01))


def run_model(run, device, rank, step):
    """Only one rank uses the rare table, and only in some steps."""
    output = run(sharded.draw(device, rank, step, size=rank + 1), (rank, step % 2) == (1, 1))
    return getattr(output, "loss", output)


def assert_equal_on_all_ranks(model):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [own.detach().cpu() for own in model.parameters()])
    assert_close(everyone[1:], everyone[:-1], rtol=0, atol=0)


def train_fused(device, way):
    rank, size = dist.get_rank(), dist.get_world_size()
    ours, alone = (Model(device, seed, way == "tied") for seed in (rank, 0))
    optimizer, own_optimizer = (
        optimizers_of(alone),
        way == "optimizer first" and optimizers_of(ours),
    )
    options = {"find_unused_parameters": way == "find unused", "gradient_as_bucket_view": True}
    if way == "static graph":
        # With that option, the wrapper itself misses the tensors in a dataclass.
        ours.register_forward_hook(lambda _, __, output: output.loss)
    run = wrapped = DistributedDataParallel(ours, static_graph=way == "static graph", **options)
    hook = mock.Mock(wraps=allreduce_hook)
    if way == "a hook":
        wrapped.register_comm_hook(None, lambda state, bucket: hook(state, bucket))
    own_optimizer = own_optimizer or optimizers_of(ours)
    if way == "compiled":
        run = torch.compile(wrapped, backend="aot_eager")
    scaler = torch.amp.GradScaler(device, 1024, enabled=way == "scaled")
    for step in range(4):
        steps = [step, step + 2] if way in ("no_sync", "accumulated") else [step]
        for own in steps:
            with wrapped.no_sync() if way == "no_sync" and own == step else nullcontext():
                overflows = way == "scaled" and (rank, step) == (1, 1)
                value = run_model(run, device, rank, own)
                scaler.scale(value * (float("inf") if overflows else 1)).backward()
        (
            sum(run_model(alone, device, r, own) for r in range(size) for own in steps) / size
        ).backward()
        scaler.unscale_(own_optimizer)
        norms = [clip_grad_norm_(own.parameters(), 1) for own in (ours, alone)]
        scaler.step(own_optimizer)
        scaler.update()
        if way != "scaled" or step != 1:
            assert_close(*norms, rtol=1e-4, atol=0)
            optimizer.step()
        ours.zero_grad()
        alone.zero_grad()
    assert_close(ours.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-4)
    assert_equal_on_all_ranks(ours)
    assert hook.called == (way == "a hook")


@pytest.mark.parametrize(
    "way",
    [
        *("optimizer first", "wrapper first", "find unused", "a hook", "no_sync", "accumulated"),
        *("tied", "scaled", "static graph"),
    ],
)
def test_fused_tables_train_as_in_one_process(few_ranks, way):
    few_ranks.run(train_fused, way)


@pytest.mark.parametrize(
    "group", ["gloo-cpu-2", pytest.param("gloo-cuda-2", marks=pytest.mark.gpu)]
)
def test_they_do_so_under_the_compiler(ranks_of, group):
    ranks_of(group).run(train_fused, "compiled")


def train_only_a_table(device, is_wrapped_first):
    torch.manual_seed(dist.get_rank())
    bag = EmbeddingBag(100_000, 16, mode="sum", device=device, dtype=torch.bfloat16)
    wrapped = is_wrapped_first and DistributedDataParallel(bag)
    optimizer = optim.RowwiseAdagrad(bag.parameters(), 0.01)
    wrapped, before = wrapped or DistributedDataParallel(bag), bag.weight.detach().clone()
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
        for _ in range(3):
            optimizer.zero_grad()
            wrapped(torch.tensor([[7, 7, dist.get_rank()]], device=device)).sin().sum().backward()
            optimizer.step()
    assert sum(call.args[1].nbytes for call in gathers.call_args_list) < 1000
    changed = (bag.weight != before).any(1).nonzero().flatten().tolist()
    assert changed == [*range(dist.get_world_size()), 7]
    assert_equal_on_all_ranks(bag)


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_only_named_rows_are_sent_and_rounding_is_the_same(few_ranks, is_wrapped_first):
    few_ranks.run(train_only_a_table, is_wrapped_first)


class Indirect(nn.Module):
    """Backward does not come through the node of any tensor that can be found in its result."""

    def __init__(self, device, parts, result):
        super().__init__()
        torch.manual_seed(0)
        self.parts, self.result = parts, result
        self.tables = sharded.single(device) if parts == "collection" else Embedding(41, 4)
        self.head = nn.Identity() if parts in ("collection", "table") else nn.Linear(4, 4)
        self.to(device)

    def forward(self, features, rank):
        ids, ones = features.values(), torch.ones(4, device=features.values().device)
        if self.parts == "collection":
            rows = self.tables(features).values()
        elif self.parts == "checkpointed":
            ones.requires_grad_()
            rows = checkpoint(lambda own: self.tables(ids) * own, ones, use_reentrant=True)
        else:
            rows = ones if self.parts == "unused on one rank" and rank == 1 else self.tables(ids)
        scores = (self.head(rows) * 2).view(-1)
        if self.result == "a view":
            return scores
        return {"ids": ids, "scores": torch.distributions.Normal(scores, 1)}

    def loss(self, output):
        return (output.div_(3) if self.result == "a view" else output["scores"].mean).sin().mean()


def bypass_the_results(device, parts, result):
    ours, alone, size = *(Indirect(device, parts, result) for _ in range(2)), dist.get_world_size()
    optimizers = [optim.SGD(model.tables.parameters(), 1) for model in (ours, alone)]
    wrapped = DistributedDataParallel(ours)

    def run_backward(run, rank, step, factor):
        (ours.loss(run(sharded.draw(device, rank, step, size=2), rank)) * factor).backward()

    for step in range(4):
        with (
            wrapped.no_sync() if step % 2 == 0 else nullcontext(),
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        ):
            run_backward(wrapped, dist.get_rank(), step, 1)
        assert gathers.called == (step % 2 == 1)
        for rank in range(size):
            run_backward(alone, rank, step, 1 / size)
        for optimizer in optimizers if step % 2 else ():
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.state_dict(), alone.state_dict())
    assert_equal_on_all_ranks(ours)


@pytest.mark.parametrize("result", ["a view", "a distribution"])
@pytest.mark.parametrize("parts", ["table", "collection", "checkpointed", "unused on one rank"])
def test_gradients_are_averaged_whichever_way_backward_takes(few_ranks, parts, result):
    few_ranks.run(bypass_the_results, parts, result)


def leave_the_fused_optimizer(device, way):
    model = twins(device)[1]
    optimizer, wrapped = optim.SGD(model.tables(), 0.1), DistributedDataParallel(model)
    loss(wrapped, batch(device, dist.get_rank())).backward()
    optimizer.step()
    model.zero_grad()
    if way == "a copy":
        wrapped = copy.deepcopy(wrapped)
    del optimizer
    gc.collect()
    loss(wrapped, batch(device, dist.get_rank())).backward()
    torch.optim.SGD(wrapped.parameters(), 0.1).step()
    assert_equal_on_all_ranks(wrapped)


@pytest.mark.parametrize("way", ["the same wrapper", "a copy"])
def test_the_wrapper_takes_back_a_table_that_is_no_longer_fused(few_ranks, way):
    few_ranks.run(leave_the_fused_optimizer, way)


def meet_the_limits(device):
    model = twins(device)[1]
    optimizer, wrapped = optim.SGD(model.tables()), DistributedDataParallel(model)
    with pytest.raises(NotImplementedError, match="join"), wrapped.join():
        loss(wrapped, batch(device))
    model = twins(device)[1]
    wrapped, optimizer = DistributedDataParallel(model), optim.SGD(model.tables())
    with pytest.raises(RuntimeError, match="drift apart"):
        loss(wrapped.forward, batch(device))
    del optimizer
    model = twins(device)[1]
    _apply_optimizer_in_backward(optim.SGD, model.tables(), {"lr": 0.1})
    with pytest.raises(NotImplementedError, match="before its gradient is averaged"):
        loss(DistributedDataParallel(model), batch(device))


def test_what_would_let_the_replicas_drift_is_refused(few_ranks):
    few_ranks.run(meet_the_limits)


class Ranker(nn.Module):
    def __init__(self, tables, device):
        super().__init__()
        self.tables, self.head = tables, nn.Linear(43, 1, device=device)

    def forward(self, features):
        return self.head(self.tables(features).values()).sum()


def run_out_of_batches(device, is_sharded):
    tables = sharded.sharded(device, "mixed") if is_sharded else sharded.single(device)
    optimizer, rank = optim.SGD(tables.parameters()), dist.get_rank()
    wrapped = DistributedDataParallel(Ranker(tables, device))

    def train(steps, **options):
        with wrapped.join(**options):
            for step in range(steps):
                wrapped(sharded.draw(device, rank, step)).backward()
                optimizer.step()

    with pytest.raises(NotImplementedError, match="same number of batches"):
        train(1)
    with pytest.raises(RuntimeError, match="exhausted"):
        train(1 + rank, throw_on_early_termination=True)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_join_is_refused_unless_it_stops_all_ranks(few_ranks, is_sharded):
    few_ranks.run(run_out_of_batches, is_sharded)


def wrap_the_collections_of_two_groups(device):
    group = dist.new_subgroups_by_enumeration([[0, 1], [2]])[0]
    model = Ranker(sharded.sharded(device, "row_wise", process_group=group), device)
    with pytest.raises(ValueError, match="whose copy would drift apart"):
        DistributedDataParallel(model)
    DistributedDataParallel(model, process_group=group)
    model.tables.requires_grad_(False)
    DistributedDataParallel(model)


def test_a_wrapper_refuses_to_train_copies_of_a_sharded_table(ranks_of):
    ranks_of("gloo-cpu-3").run(wrap_the_collections_of_two_groups)


def train_an_ignored_table(device):
    model = twins(device)[1]
    optimizer = optim.SGD(model.bags.parameters(), 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bags.weight"])
    loss(wrapped := DistributedDataParallel(model), batch(device, dist.get_rank())).backward()
    optimizer.step()
    return wrapped.module.bags.weight.tolist()


def test_a_table_that_the_wrapper_ignores_stays_each_ranks_own(few_ranks):
    first, second, *_ = few_ranks.run(train_an_ignored_table)
    assert first != second
