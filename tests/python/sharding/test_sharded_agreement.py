"""The ranks agree on whose part a tensor is, which call they are in, the replicas, and the norm."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.pytorch import stored_training
from support.sharding.sharded import (
    PLACEMENTS,
    assert_same_tables,
    draw,
    loss_of,
    sharded,
    single,
    step_sharded,
    step_single,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import cuembed.torch
from cuembed.torch import KeyedBags, optim


def load_rank_0s_state(device, placement, folder):
    ours, other = sharded(device, placement), sharded(device, placement)
    optimizer = optim.Adam(ours.parameters())
    for table in other.parameters():
        nn.init.zeros_(table)
    if dist.get_rank() == 0:
        torch.save([ours.state_dict(), optimizer.state_dict()], folder / "state")
    dist.barrier()
    of_tables, of_optimizer = torch.load(folder / "state")
    holds_more = any(
        len(table) and (own.kind != "replicated" and dist.get_rank() != 0)
        for table, own in zip(ours.parameters(), ours.plan.values(), strict=True)
    )
    if not holds_more:
        other.load_state_dict(of_tables)
        return assert_same_tables(other, single(device))
    for target, state in ((other, of_tables), (optimizer, of_optimizer)):
        with pytest.raises(ValueError, match="another rank's shard"):
            target.load_state_dict(state)
    assert not any(table.any() for table in other.parameters())
    torch.save(ours.state_dict(), folder / f"own{dist.get_rank()}")
    other.load_state_dict(torch.load(folder / f"own{dist.get_rank()}"))
    assert_same_tables(other, single(device))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_another_ranks_part_is_refused(few_ranks, placement, tmp_path):
    few_ranks.run(load_rank_0s_state, placement, tmp_path)


def gather_whole_tables(device, placement):
    ours, alone = sharded(device, placement), single(device)
    optimizers = [optim.Adam(model.parameters(), 0.1, eps=0.1) for model in (ours, alone)]
    step_sharded(ours, optimizers[0], partial(draw, device, step=0))
    step_single(alone, optimizers[1], partial(draw, device, step=0))
    options = StateDictOptions(full_state_dict=True)
    whole = get_model_state_dict(ours, options=options)
    assert_close(whole, alone.state_dict())
    assert_close({key: own.full_tensor() for key, own in ours.state_dict().items()}, whole)
    states = [
        get_optimizer_state_dict(*pair, options=options)["state"]
        for pair in zip((ours, alone), optimizers, strict=True)
    ]
    assert_close(*states)
    fresh = sharded(device, "row_wise")
    set_model_state_dict(fresh, dict(whole), options=options)
    with pytest.raises(RuntimeError, match="own load_state_dict"):
        state = get_optimizer_state_dict(alone, optimizers[1])
        set_optimizer_state_dict(fresh, optim.Adam(fresh.parameters()), state, options=options)
    assert_same_tables(fresh, alone)
    for way in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match=r"save it with torch\.distributed\.checkpoint"):
            way(ours)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_full_state_dict_has_the_whole_tables(few_ranks, placement):
    few_ranks.run(gather_whole_tables, placement)


def resume_in_another_order(device, kind, order, folder):
    alone, first = (stored_training.build(device, own, "bac") for own in ("collection", kind))
    second = stored_training.build(device, kind, order)
    stored_training.train(*alone, range(5))
    if not (folder / ".metadata").exists():
        stored_training.train(*first, range(3))
        dcp.save({"tables": first[0], "optimizer": first[1]}, checkpoint_id=folder)
    dcp.load({"tables": second[0], "optimizer": second[1]}, checkpoint_id=folder)
    stored_training.train(*second, [3, 4])
    assert_same_tables(second[0], alone[0])


@pytest.mark.parametrize("order", ["abc", "cba"])
@pytest.mark.parametrize("kind", ["row_wise", "table_wise"])
def test_state_follows_its_tables_name(few_ranks, kind, order, tmp_path):
    few_ranks.run(resume_in_another_order, kind, order, tmp_path)


@pytest.mark.parametrize("name", ["plain", "row_wise"])
def test_a_distributed_checkpoint_of_version_1_resumes(few_ranks, name):
    folder = Path(__file__).parents[1] / "data" / f"distributed_1_{name}"
    few_ranks.run(resume_in_another_order, "table_wise", "bac", folder)


def resume_from_own_part(device, placement, folder):
    alone, resumed = (stored_training.build(device, kind) for kind in ("plain", placement))
    stored = torch.load(folder / f"rank{dist.get_rank()}.pt", weights_only=False)
    for each, state in zip(resumed, stored, strict=True):
        each.load_state_dict(state)
    stored_training.train(*alone, range(5))
    stored_training.train(*resumed, [3, 4])
    assert_same_tables(resumed[0], alone[0])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 pickled the DTensors")
@pytest.mark.parametrize("placement", ["row_wise", "table_wise"])
def test_the_parts_that_each_rank_saved_with_version_1_resume(ranks_of, placement):
    folder = Path(__file__).parents[1] / "data/parts_1"
    ranks_of("gloo-cpu-2").run(resume_from_own_part, placement, folder)


class Model(nn.Module):
    def __init__(self, tables, device):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = tables, nn.Linear(43, 1).to(device)

    def forward(self, features):
        return self.head(self.tables(features).values()).sin().sum()


def train_beside_dense_layers(device, placement, wraps_all, order):
    ours, alone = Model(sharded(device, placement), device), Model(single(device), device)
    if not wraps_all:
        ours.head = DistributedDataParallel(ours.head)
    run, ranks = DistributedDataParallel(ours) if wraps_all else ours, dist.get_world_size()
    pairs = [
        (optim.SGD(own.tables.parameters(), 1), torch.optim.SGD(own.head.parameters(), 1))
        for own in (ours, alone)
    ]
    for step in range(3):
        ours.zero_grad()
        alone.zero_grad()
        run(draw(device, dist.get_rank(), step, size=4)).backward()
        (sum(alone(draw(device, rank, step, size=4)) for rank in range(ranks)) / ranks).backward()
        if ranks > 1 and placement != "replicated":
            with pytest.raises(RuntimeError, match=r"cuembed\.torch\.clip_grad_norm_"):
                nn.utils.clip_grad_norm_(ours.parameters(), 0.1)
        assert_close(
            cuembed.torch.clip_grad_norm_(ours.parameters(), 0.1, order),
            nn.utils.clip_grad_norm_(alone.parameters(), 0.1, order),
            rtol=1e-4,
            atol=0,
        )
        for optimizer in (*pairs[0], *pairs[1]):
            optimizer.step()
    assert_same_tables(ours.tables, alone.tables)
    assert_close(list(ours.head.parameters()), list(alone.head.parameters()))


@pytest.mark.parametrize(("wraps_all", "order"), [(False, 2), (True, 2), (True, float("inf"))])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_clipping_with_ddp_around_the_layers_or_the_whole_model(
    few_ranks, placement, wraps_all, order
):
    few_ranks.run(train_beside_dense_layers, placement, wraps_all, order)


def overflow_on_one_rank(device, placement, unscales):
    ours, alone = sharded(device, placement), single(device)
    optimizer, scaler = optim.SGD(ours.parameters(), 0.1), torch.amp.GradScaler(device, 1024)
    for step in range(2):
        optimizer.zero_grad()
        pooled = ours(draw(device, dist.get_rank(), step, size=4))
        # It reaches one table, so some ranks have no part of it.
        overflow = pooled["tag"].sum() * (float("inf") if (step, dist.get_rank()) == (0, 0) else 0)
        scaler.scale(loss_of(pooled) + overflow).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    step_single(alone, optim.SGD(alone.parameters(), 0.1), partial(draw, device, step=1, size=4))
    assert scaler.get_scale() == 512
    assert_same_tables(ours, alone)


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_grad_scaler_finds_any_ranks_overflow(few_ranks, placement, unscales):
    few_ranks.run(overflow_on_one_rank, placement, unscales)


def change_the_replicas(device, change):
    ours = sharded(device, "mixed")
    optimizer, table = optim.SGD(ours.parameters(), 1), ours.embedding_bags["few"].weight
    batch = KeyedBags(
        ["seen", "user", "tag", "bought", "flag"],
        torch.ones(5, dtype=torch.int64, device=device),
        torch.arange(6, device=device),
    )
    loss_of(ours(batch)).backward()
    torch.manual_seed(dist.get_rank())
    if change == "an initializer":
        nn.init.uniform_(table)
    elif change == "data":
        table.data.uniform_()
    elif dist.get_rank() == 1:
        optimizer.step() if change == "one rank's step" else nn.init.constant_(table, 7)
    return ours(batch)["flag"].tolist(), table.tolist()


@pytest.mark.parametrize("change", ["an initializer", "data", "one rank's step", "one rank's edit"])
def test_replicas_stay_equal(few_ranks, change):
    first, *others = few_ranks.run(change_the_replicas, change)
    assert others == [first] * len(others)
    assert (first[0] == [[7] * 4]) == (change == "one rank's edit")


def get_out_of_step(device, placement, way):
    ours, other, alone = sharded(device, placement), sharded(device, placement), single(device)
    optimizer, batch = optim.SGD(ours.parameters(), 0.1), draw(device, dist.get_rank(), 0)
    losses, is_odd = [loss_of(ours(batch)) for _ in range(2)], dist.get_rank() == 1
    with pytest.raises(RuntimeError, match="the ranks are out of step"):
        if way == "a skipped backward":
            ours(batch) if is_odd else losses[1].backward()
        elif way == "another batch's backward":
            losses[is_odd].backward()
        elif way == "a lone prefetch":
            ours.prefetch(batch) if is_odd else losses[1].backward()
        else:
            (other if is_odd else ours)(batch)
    assert all(table.grad is None for table in ours.parameters())
    step_sharded(ours, optimizer, partial(draw, device, step=1))
    step_single(alone, optim.SGD(alone.parameters(), 0.1), partial(draw, device, step=1))
    assert_same_tables(ours, alone)


@pytest.mark.parametrize(
    "way", ["a skipped backward", "another batch's backward", "another model", "a lone prefetch"]
)
@pytest.mark.parametrize("placement", ["mixed", "row_wise", "replicated"])
def test_ranks_in_different_calls_all_raise_and_can_go_on(few_ranks, placement, way):
    few_ranks.run(get_out_of_step, placement, way)


def use_fsdp(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    ours, batch = sharded(device, "replicated"), draw(device, dist.get_rank(), 0)
    with pytest.raises(RuntimeError, match="ignored_params"):
        fully_shard(ours, mesh=mesh)(batch)
    with pytest.raises(AttributeError, match="padding_idx cannot be set"):
        ours.embedding_bags["few"].padding_idx = 0

    ours, alone = Model(sharded(device, "mixed"), device), Model(single(device), device)
    fully_shard(ours, mesh=mesh, ignored_params=set(ours.tables.parameters()))
    optimizers = [optim.SGD(own.tables.parameters(), 1) for own in (ours, alone)]
    ours(draw(device, dist.get_rank(), 0, size=4)).backward()
    (sum(alone(draw(device, rank, 0, size=4)) for rank in range(2)) / 2).backward()
    assert_close(
        cuembed.torch.clip_grad_norm_(ours.parameters(), 0.1),
        nn.utils.clip_grad_norm_(alone.parameters(), 0.1),
    )
    for optimizer in optimizers:
        optimizer.step()
    assert_same_tables(ours.tables, alone.tables)
    assert_close(ours.head.weight.grad.full_tensor(), alone.head.weight.grad)


def test_fsdp_leaves_the_collection_out_or_is_told_to(ranks_of):
    ranks_of("gloo-cpu-2").run(use_fsdp)
