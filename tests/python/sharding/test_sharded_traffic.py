"""The bytes that ranks really send, the model that predicts them, and the users' check."""

import io
from argparse import Namespace
from contextlib import ExitStack, redirect_stdout
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.sharding.sharded import BAGS, ROWS

from cuembed.torch import (
    KeyedBags,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
    Topology,
    check_sharding,
    optim,
)
from cuembed.torch._sharding.step.delivery import Delivery

# The rows, the width and the length of a bag.
TABLES = {"a": (20_000, 32, 1), "b": (5_000, 32, 3), "c": (20_000, 16, 12), "d": (60, 32, 2)}
SAMPLES = 512


def count_bytes(step, local):
    """Those inside the machine and those to others, from the arguments of PyTorch's collectives."""
    names, rank, size = ("all_to_all_single", "all_reduce"), dist.get_rank(), dist.get_world_size()
    with ExitStack() as stack:
        swaps, sums = (
            stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in names
        )
        step()
    sent = torch.zeros(2, dtype=torch.float64)
    for _, tensor, _, sizes, *_ in (call.args for call in swaps.call_args_list):
        for other, piece in enumerate(tensor.split(sizes)):
            sent[int(other // local != rank // local)] += piece.nbytes * (other != rank)
    for call in sums.call_args_list:
        rings = [1 - 1 / local, (1 - local / size) / local]
        sent += 2 * call.args[0].nbytes * torch.tensor(rings)
    return sent


def power_law(rows, count, skew, generator):
    ranks = torch.multinomial(
        torch.arange(1.0, rows + 1) ** -skew, count, True, generator=generator
    )
    return torch.randperm(rows, generator=torch.Generator().manual_seed(rows))[ranks]


def train_once(tables, batch, local):
    optimizer = optim.SGD(tables.parameters())

    def step():
        results = tables(batch)
        each = results.values() if isinstance(results, dict) else [results]
        sum(own.values().sum() for own in each).backward()
        optimizer.step()

    return count_bytes(step, local)


def count_and_predict(device, placement, is_pooled, local, skew):
    generator = torch.Generator().manual_seed(dist.get_rank())
    ids = [
        power_law(rows, SAMPLES * length, skew, generator) for rows, _, length in TABLES.values()
    ]
    lengths = torch.tensor([own[2] for own in TABLES.values()]).repeat_interleave(SAMPLES)
    kind = ShardedEmbeddingBagCollection if is_pooled else ShardedEmbeddingCollection
    tables = kind(
        {name: own[:2] for name, own in TABLES.items()},
        placement=placement,
        lookups={name: own[2] for name, own in TABLES.items()},
        batch_size=SAMPLES,
        skew=skew,
        topology=Topology(local, between=1e6),
        **({"mode": "sum"} if is_pooled else {}),
    )
    sent = train_once(tables, KeyedBags(TABLES, torch.cat(ids), lengths=lengths), local)
    return sent.tolist(), tables.plan.estimate()[2:]


@pytest.mark.parametrize(
    ("placement", "is_pooled", "skew"),
    [
        (None, True, 1),
        (None, False, 1.2),
        (BAGS("table_wise"), True, 1),
        (BAGS("row_wise"), True, 0),
        (BAGS("column_wise"), True, 1),
        (ROWS("row_wise"), True, 0),
        (ROWS("column_wise"), False, 1),
        ("replicated", True, 1),
    ],
)
@pytest.mark.parametrize(("size", "local"), [(2, 2), (4, 2), (8, 4)])
def test_the_model_predicts_the_bytes(ranks_of, size, local, placement, is_pooled, skew):
    found = ranks_of(f"gloo-cpu-{size}").run(count_and_predict, placement, is_pooled, local, skew)
    counted = torch.tensor([sent for sent, _ in found]).mean(0)
    assert counted.tolist() == pytest.approx(found[0][1], rel=0.04)


def send_one_id(device, exchange, is_pooled):
    """Every bag holds row 0 three times, but half of them are empty."""
    placement = {"placement": exchange("row_wise")} | ({"mode": "sum"} if is_pooled else {})
    kind = ShardedEmbeddingBagCollection if is_pooled else ShardedEmbeddingCollection
    tables = kind({"t": (400, 1000)}, features={"f": "t", "g": "t"}, **placement)
    lengths = torch.tensor([3, 0]).repeat(10)
    batch = KeyedBags(["f", "g"], torch.zeros(30, dtype=torch.int64), lengths=lengths)
    return int(train_once(tables, batch, dist.get_world_size()).sum()) // 4000


def test_only_the_owner_of_an_entry_returns_a_row_for_its_bag(ranks_of):
    assert ranks_of("gloo-cpu-4").run(send_one_id, BAGS, True) == [30, 10, 10, 10]


@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_distinct_id_gets_one_row_for_all_its_tables_features(ranks_of, is_pooled):
    assert ranks_of("gloo-cpu-4").run(send_one_id, ROWS, is_pooled) == [3, 1, 1, 1]


def run_the_check(device, is_broken):
    arguments = Namespace(ranks_per_machine=None, batch=4, rows=None, steps=1)
    with ExitStack() as stack:
        printed = stack.enter_context(redirect_stdout(io.StringIO()))
        if is_broken and dist.get_rank() == 1:
            stack.enter_context(mock.patch.object(Delivery, "deliver"))
        return check_sharding.run(
            torch.empty(0, device=device).device, arguments
        ), printed.getvalue()


@pytest.mark.parametrize(
    "group", ["gloo-cpu-2", pytest.param("nccl-cuda-1", marks=pytest.mark.gpu)]
)
def test_the_users_check_passes_and_times_every_plan(ranks_of, group):
    passes, text = ranks_of(group).run(run_the_check, False)[0]
    assert passes and text.count(" ok\n") == 9 and text.count("row_wise, rows") == 2


def test_the_users_check_finds_an_update_that_one_rank_loses(ranks_of):
    (passes, text), (others, _) = ranks_of("gloo-cpu-2").run(run_the_check, True)
    assert not passes and not others and text.count("WRONG") >= 8
