"""A rank that has done its work exits with status 0, however late gloo's workers are."""

import sys

import pytest
from support.runtime.programs import run_python

# Each trial is forked, which saves the imports, and ends by the interpreter's usual shutdown.
PROGRAM = """
import os, sys
from pathlib import Path
import torch, torch._dynamo
import torch.distributed as dist
from cuembed.torch import EmbeddingBag, KeyedBags, ShardedEmbeddingBagCollection


def starve_workers():
    '''They share this thread's processor, and lose it as soon as this thread can run.'''
    processor = [min(os.sched_getaffinity(0))]
    os.sched_setaffinity(0, processor)
    threads = Path("/proc/self/task").iterdir()
    workers = [int(own.name) for own in threads if "runloop" in (own / "comm").read_text()]
    assert workers
    for worker in workers:
        os.sched_setaffinity(worker, processor)
        os.sched_setscheduler(worker, os.SCHED_IDLE, os.sched_param(0))


statuses = []
for trial in range(8):
    if child := os.fork():
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        continue
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ids = torch.tensor([[1, 2]])
    if sys.argv[1] == "sharded":
        model = ShardedEmbeddingBagCollection({"t": (4, 4)}, mode="sum")
        loss = model(KeyedBags.from_dict({"t": ids})).values().sum()
    else:
        model = torch.nn.parallel.DistributedDataParallel(EmbeddingBag(4, 4))
        loss = model(ids).sum()
    loss.backward()
    starve_workers()
    dist.all_gather_object([None], loss.item())
    if trial % 2:
        dist.destroy_process_group()
    sys.exit()
print(*statuses)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers through /proc")
@pytest.mark.parametrize("model", ["sharded", "replicated"])
def test_a_rank_exits_cleanly_right_after_a_collective(model):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    assert run_python("-c", PROGRAM, model, **environment).split() == ["0"] * 8
