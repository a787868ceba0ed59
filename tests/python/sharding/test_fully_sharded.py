"""Plain modules under FSDP2, and tables that are `DTensor`s."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.sharding.sharded import draw, single, step_sharded, step_single
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import cuembed.torch
from cuembed.torch import KeyedBags, convert, optim


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.words, self.bags = nn.Embedding(41, 8), nn.EmbeddingBag(41, 8, mode="sum")
        self.tables, self.gates = single(device), nn.Parameter(torch.rand(41))
        self.unpooled = cuembed.torch.EmbeddingCollection({"user": (41, 8)})
        self.head = nn.Linear(43, 8)
        self.to(device)

    def forward(self, values, offsets, keys):
        # The weights' gradient reads the rows, which FSDP2 has freed and gathered again by then.
        weights = self.gates[values]
        features = KeyedBags(keys, values, offsets, weights)
        hidden = self.head(self.tables(features).values()) + self.words(values).mean(0)
        hidden = hidden + self.bags(values, offsets[:1], weights) / 8
        hidden = hidden + self.unpooled(features)["user"].values().sum(0) / 8
        return (hidden @ self.words.weight.T).float().mean(1).sin().sum()


def train_under_fsdp(device, way):
    size, alone = dist.get_world_size(), Model(device)
    ours, mesh = copy.deepcopy(alone), init_device_mesh(device, (size,))
    policy = MixedPrecisionPolicy(torch.float64 if way == "another type" else None)
    if way != "converted afterwards":
        convert(ours)
    for module in () if way == "at the root" else (ours.bags, ours.tables, ours.unpooled):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    fully_shard(ours, mesh=mesh, mp_policy=policy)
    convert(ours)
    assert isinstance(ours.words, cuembed.torch.Embedding)
    assert isinstance(ours.bags, cuembed.torch.EmbeddingBag)
    with pytest.raises(TypeError, match=r"FSDP2.*an optimizer from torch\.optim"):
        optim.SGD(ours.words.parameters())
    optimizers = [torch.optim.SGD(own.parameters(), 0.1, 0.9) for own in (ours, alone)]

    def loss_of(model, rank, step):
        own = draw(device, rank, step, size=3)
        return model(own.values(), own.offsets(), own.keys())

    for step in range(3):
        with torch.no_grad():
            assert_close(loss_of(ours, 0, step), loss_of(alone, 0, step), rtol=1e-4, atol=1e-4)
        loss_of(ours, dist.get_rank(), step).backward()
        (sum(loss_of(alone, rank, step) for rank in range(size)) / size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    whole = {key: own.full_tensor() for key, own in ours.state_dict().items()}
    assert_close(whole, alone.state_dict(), rtol=1e-4, atol=1e-4)


def train_a_lone_collection(device):
    ours, alone, size = single(device), single(device), dist.get_world_size()
    fully_shard(ours, mesh=init_device_mesh(device, (size,)))
    step_sharded(ours, torch.optim.SGD(ours.parameters(), 0.1), partial(draw, device, step=0))
    step_single(alone, torch.optim.SGD(alone.parameters(), 0.1), partial(draw, device, step=0))
    assert_close([own.full_tensor() for own in ours.parameters()], list(alone.parameters()))


GROUPS = ["gloo-cpu-2", pytest.param("nccl-cuda-1", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(
    "way", ["at the root", "module by module", "converted afterwards", "another type"]
)
@pytest.mark.parametrize("group", GROUPS)
def test_a_converted_model_trains_under_fsdp(ranks_of, group, way):
    ranks_of(group).run(train_under_fsdp, way)


@pytest.mark.parametrize("group", GROUPS)
def test_a_collection_may_be_the_whole_model(ranks_of, group):
    ranks_of(group).run(train_a_lone_collection)


class Ranker(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.tables = cuembed.torch.ShardedEmbeddingBagCollection(
            {"a": (50, 4)}, mode="sum", device=device
        )
        self.head = nn.Linear(4, 3, device=device)

    def forward(self, bags):
        return self.head(self.tables(bags).values())


def resume_a_combined(device, folder):
    mesh, bags = init_device_mesh(device, (dist.get_world_size(),)), {"a": [1, 2]}

    def new():
        model = Ranker(device)
        fully_shard(model, mesh=mesh, ignored_params=set(model.tables.parameters()))
        dense = torch.optim.Adam(model.head.parameters(), 0.1)
        return model, optim.Combined(optim.Adam(model.tables.parameters(), 0.1), dense)

    def step(model, optimizer):
        (loss := model(KeyedBags.from_dict(bags).to(device)).sin().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    saved, by_name, by_number = new(), new(), new()
    step(*saved)
    dcp.save(
        dict(zip("abcd", (*get_state_dict(*saved), *saved), strict=True)), checkpoint_id=folder
    )
    state = dict(zip("abcd", (*get_state_dict(*by_name), *by_number), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*by_name, model_state_dict=state["a"], optim_state_dict=state["b"])
    expected, *found = ([step(*pair), step(*pair)] for pair in (saved, by_name, by_number))
    assert found == [expected, expected]


@pytest.mark.parametrize("group", GROUPS)
def test_a_combined_resumes_under_fsdp(ranks_of, group, tmp_path):
    ranks_of(group).run(resume_a_combined, tmp_path)


def train_in_parallel(device, style, is_converted_first):
    alone = nn.Sequential(nn.Embedding(12, 4, device=device))
    ours, mesh = copy.deepcopy(alone), init_device_mesh(device, (dist.get_world_size(),))
    if is_converted_first:
        convert(ours)
    whole = torch.distributed.tensor.Replicate()
    parallelize_module(ours, mesh, {"0": style(input_layouts=whole, output_layouts=whole)})
    assert isinstance(convert(ours)[0], cuembed.torch.Embedding)
    ids = torch.tensor([[1, 11], [6, 1]], device=device)
    assert_close(ours(ids), alone(ids))
    for model in (ours, alone):
        model(ids).sin().sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()
    assert_close(ours[0].weight.full_tensor(), alone[0].weight)


@pytest.mark.parametrize("is_converted_first", [True, False])
@pytest.mark.parametrize("style", [RowwiseParallel, ColwiseParallel])
@pytest.mark.parametrize("group", GROUPS)
def test_a_dtensor_table_goes_to_pytorchs_operator(ranks_of, group, style, is_converted_first):
    ranks_of(group).run(train_in_parallel, style, is_converted_first)
