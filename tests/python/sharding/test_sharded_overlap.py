"""Prefetching, results that are still on their way, and host time that the tables do not add to."""

import pickle
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.sharding.sharded import (
    BAGS,
    OPTIMIZERS,
    PLACEMENTS,
    ROWS,
    assert_same_tables,
    draw,
    loss_of,
    sharded,
    single,
    step_single,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from cuembed.torch import (
    EmbeddingBagCollection,
    KeyedBags,
    KeyedEmbeddings,
    ShardedEmbeddingBagCollection,
    clip_grad_norm_,
    optim,
)
from cuembed.torch._sharding.peers import Peers, Transfer


def watch_exchanges():
    return mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)


def ids_sent(exchanges):
    """Headers are int64, and the ids of small tables are int32."""
    return any(call.args[1].dtype is torch.int32 for call in exchanges.call_args_list)


def train_with_prefetch(device, placement, when, on_host):
    ours, alone = sharded(device, placement), single(device)
    own_optimizer, optimizer = (OPTIMIZERS["adam"](own.parameters()) for own in (ours, alone))
    where = "cpu" if on_host else device
    batches = [draw(where, dist.get_rank(), step, weighted=step % 2 == 1) for step in range(6)]
    ours.prefetch(batches[0])
    for step in range(5):
        own_optimizer.zero_grad()
        if when == "before forward":
            ours.prefetch(batches[step + 1])
        with watch_exchanges() as exchanges:
            pooled = ours(batches[step])
        assert not ids_sent(exchanges)
        if when == "before the results":
            ours.prefetch(batches[step + 1])
        loss = loss_of(pooled)
        if when == "before backward":
            with torch.inference_mode():
                ours.prefetch(batches[step + 1])
        loss.backward()
        own_optimizer.step()
        step_single(alone, optimizer, partial(draw, device, step=step, weighted=step % 2 == 1))
    assert_same_tables(ours, alone)


@pytest.mark.parametrize(
    ("placement", "when"),
    list(
        zip(
            PLACEMENTS, ["before forward", "before the results", "before backward"] * 2, strict=True
        )
    ),
)
def test_a_prefetched_batch_sees_every_update_and_is_sent_once(few_ranks, placement, when):
    few_ranks.run(train_with_prefetch, placement, when, when == "before backward")


def prefetch_alone(device, on_host):
    with mock.patch.object(Peers, "is_alone", lambda _: False):
        train_with_prefetch(device, "mixed", "before the results", on_host)


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [False, True])
def test_prefetching_through_nccl(ranks_of, on_host):
    ranks_of("nccl-cuda-1").run(prefetch_alone, on_host)
    ranks_of("nccl-cuda-1").run(train_with_prefetch, "mixed", "before forward", on_host)


def bring_another_batch(device, way):
    ours, alone, rank = sharded(device, "mixed"), single(device), dist.get_rank()
    batch, others = draw(device, rank, 0, size=4), [draw(device, rank, n) for n in range(1, 5)]
    ours.prefetch(batch)
    if way == "too many":
        for other in others:
            ours.prefetch(other)
    elif way == "swapped":
        ours.prefetch(others[0])
    if rank == 1 and way == "written":
        batch.values().zero_()
    elif rank == 1 and way != "too many":
        batch = others[0]
    with watch_exchanges() as exchanges:
        assert_close(ours(batch).values(), alone(batch).values())
    assert ids_sent(exchanges)


@pytest.mark.parametrize("way", ["written", "replaced", "swapped", "too many"])
def test_a_batch_that_is_not_the_prefetched_one_is_sent_afresh(few_ranks, way):
    few_ranks.run(bring_another_batch, way)


def use_results_late(device):
    ours, alone = sharded(device, "table_wise"), single(device)
    optimizer, batch = optim.SGD(ours.parameters(), 1), draw(device, dist.get_rank(), 0)
    waited, wait = [], Transfer.wait

    def note(transfer):
        waited.extend(["rows"] * transfer.received.is_floating_point())
        return wait(transfer)

    with mock.patch.object(Transfer, "wait", note):
        pooled, later = ours(batch), ours(batch)
        assert isinstance(pooled, KeyedEmbeddings) and pooled.keys() == alone(batch).keys()
        dense = torch.ones(1, device=device, requires_grad=True).sin()
        dense.register_hook(lambda _: waited.append("dense"))
        assert not waited
        with torch.inference_mode():
            pooled.values()
        waited.clear()
        (loss_of(pooled) * dense).sum().backward()
    # The gradients' exchange is waited for only after the layers that came between.
    assert waited[0] == "dense" and "rows" in waited
    optimizer.step()
    expected = alone(batch).values()
    for own in (later, pickle.loads(pickle.dumps(later)), tree_map(torch.clone, later)):
        assert_close(own.values(), expected)
    later.values().mul_(2)
    with torch.no_grad():
        unrecorded = ours(batch)
    assert not unrecorded.values().requires_grad


def test_results_are_waited_for_at_their_first_use_and_are_those_of_the_call(few_ranks):
    few_ranks.run(use_results_late)


def look_early_on_one_rank(device):
    models = [sharded(device, "mixed"), sharded(device, "distinct")]
    twins, size = [single(device), single(device)], dist.get_world_size()
    optimizers = [optim.SGD(own.parameters(), 0.1) for own in (*models, *twins)]
    layer = DistributedDataParallel(nn.Linear(1, 1, device=device))
    results = [own(draw(device, dist.get_rank(), 0)) for own in models]
    if dist.get_rank() == 0:
        results[1].values()
    dense = layer(torch.ones(1, device=device)).sum()
    (dense + sum(map(loss_of, results))).backward()
    (sum(loss_of(own(draw(device, r, 0))) for own in twins for r in range(size)) / size).backward()
    for optimizer in optimizers:
        optimizer.step()
    for pair in zip(models, twins, strict=True):
        assert_same_tables(*pair)


def test_ranks_may_first_use_their_results_at_different_points(few_ranks):
    few_ranks.run(look_early_on_one_rank)


def count_lines(device, count):
    kinds = [
        BAGS("table_wise"),
        BAGS("row_wise"),
        ROWS("row_wise"),
        ROWS("table_wise"),
        "replicated",
    ]
    shapes = {f"t{n}": (20, 4 << n % 2) for n in range(count)}
    placement = {name: kinds[n % 5] for n, name in enumerate(shapes)}
    ours = ShardedEmbeddingBagCollection(shapes, mode="mean", placement=placement, device=device)
    optimizer, lines = optim.RowwiseAdagrad(ours.parameters()), 0
    offsets = torch.arange(2 * count + 1, device=device) * 2
    batch = KeyedBags(list(shapes), torch.arange(4 * count, device=device) % 20, offsets)

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return trace

    for step in range(4):
        sys.settrace(trace if step == 3 else None)
        optimizer.zero_grad()
        ours.prefetch(batch)
        with torch.autograd.set_multithreading_enabled(False):
            ours(batch).values().sum().backward()
        optimizer.step()
        sys.settrace(None)
    return lines


def test_a_step_runs_no_more_python_for_more_tables(few_ranks):
    few, many = (max(few_ranks.run(count_lines, count)) for count in (30, 150))
    assert many < few + 100


def train_many_widths(device):
    """They have more channels than a header has room for."""
    shapes = {f"t{n}": (9, n) for n in range(1, 24)}
    torch.manual_seed(0)
    ours = ShardedEmbeddingBagCollection(shapes, mode="sum", placement="row_wise", device=device)
    whole = [table.full_tensor() for table in ours.state_dict().values()]
    ids = (torch.arange(23, device=device) + dist.get_rank()) % 9
    batch = KeyedBags(list(shapes), ids, torch.arange(24, device=device))
    expected = torch.cat([table[row] for table, row in zip(whole, ids, strict=True)])
    assert_close(ours(batch).values()[0], expected)


def test_many_widths(few_ranks):
    few_ranks.run(train_many_widths)


def change_things_between_steps(device):
    """So many tables keep their gradients' tensors from step to step."""
    tables = {f"t{n}": torch.full((5, 4), n / 50, device=device) for n in range(50)}
    placement = {
        name: ROWS("row_wise") if n < 40 else BAGS("table_wise", 0) for n, name in enumerate(tables)
    }
    ours = ShardedEmbeddingBagCollection(tables, mode="sum", placement=placement, device=device)
    alone, size, seen = EmbeddingBagCollection(tables, mode="sum"), dist.get_world_size(), []
    scaler = torch.amp.GradScaler(device, 8)
    pairs = [
        [optim.SGD(own[:40], 0.5, momentum=0.5), optim.Adagrad(own[40:], 0.1, eps=1)]
        for own in (list(ours.parameters()), list(alone.parameters()))
    ]

    def loss(model, rank, step):
        ids = (torch.arange(100, device=device) * (rank + 1) + step) % 5
        return loss_of(model(KeyedBags(list(tables), ids, torch.arange(51, device=device) * 2)))

    for step in range(7):
        for model in (ours, alone):
            model.embedding_bags["t3"].requires_grad_(step != 2)
        if step == 4:
            hook = ours.embedding_bags["t7"].weight.register_hook(seen.append)
        for _ in range(1 + step % 2):
            scaler.scale(loss(ours, dist.get_rank(), step)).backward()
            (sum(loss(alone, rank, step) for rank in range(size)) / size).backward()
        for optimizer in pairs[0]:
            scaler.unscale_(optimizer)
        assert_close(*(clip_grad_norm_(own.parameters(), 1) for own in (ours, alone)))
        for own, other in zip(*pairs, strict=True):
            scaler.step(own)
            other.step()
            own.zero_grad()
            other.zero_grad()
        scaler.update()
        if step == 4:
            hook.remove()
    assert len(seen) == 1
    assert_same_tables(ours, alone)


def test_freezing_hooks_accumulation_and_two_optimizers_with_many_tables(few_ranks):
    few_ranks.run(change_things_between_steps)
