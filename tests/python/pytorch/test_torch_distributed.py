"""DistributedDataParallel, with two replicas in two processes."""

import pytest
import torch
import torch.distributed as dist
from support.torch_models import assert_same_gradients, batch, collection, keyed_bags, loss, twins
from torch.nn.parallel import DistributedDataParallel

from cuembed.torch import optim


def replica(rank, device, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for sparse in (False, True):
        theirs, ours = twins(device, sparse=sparse)
        wrapped = DistributedDataParallel(ours)
        loss(wrapped, batch(device, rank)).backward()
        (sum(loss(theirs, batch(device, seed)) for seed in range(2)) / 2).backward()
        assert_same_gradients(ours, theirs)

        alone, ours = (collection(device, sparse=sparse) for _ in range(2))
        wrapped = DistributedDataParallel(ours)
        wrapped(keyed_bags(device, rank)).values().sum().backward()
        (sum(alone(keyed_bags(device, seed)).values().sum() for seed in range(2)) / 2).backward()
        assert_same_gradients(ours, alone)
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_gradients_are_averaged(pytorch, tmp_path):
    torch.multiprocessing.spawn(replica, (pytorch.device, tmp_path / "store"), nprocs=2)


@pytest.fixture
def process_group(tmp_path, on_loopback):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_fused_optimizer_is_refused(pytorch, process_group, is_compiled):
    model = twins(pytorch.device)[1]
    optimizer = optim.SGD(model.tables())
    run = DistributedDataParallel(model)
    if is_compiled:
        run = torch.compile(run, backend="aot_eager")
    with pytest.raises(RuntimeError, match="drift apart"):
        loss(run, batch(pytorch.device)).backward()
        optimizer.step()


def test_a_table_that_is_not_replicated_may_be_fused(pytorch, process_group):
    model = twins(pytorch.device)[1]
    optimizer, before = optim.SGD(model.bags.parameters(), 1), model.bags.weight.detach().clone()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bags.weight"])
    wrapped = DistributedDataParallel(model)
    loss(wrapped, batch(pytorch.device)).backward()
    optimizer.step()
    assert not torch.equal(model.bags.weight, before)
