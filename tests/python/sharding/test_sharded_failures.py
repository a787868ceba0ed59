"""What goes wrong on one rank is an error on all, and never a hang."""

import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.sharding.ranks import Ranks
from support.sharding.sharded import (
    BAGS,
    FEATURES,
    MODES,
    ONE_RANK,
    OPTIMIZERS,
    PLACEMENTS,
    ROWS,
    assert_same_tables,
    draw,
    loss_of,
    sharded,
    single,
    step_sharded,
    step_single,
)
from torch.testing import assert_close

import cuembed.torch
from cuembed import DynamicTable
from cuembed.torch import KeyedBags, ShardedEmbeddingBagCollection, gemv, optim, top_k

KEYS = list(FEATURES)
VALUES, OFFSETS = [3, 4, 40, 16, 29, 1], [0, 1, 3, 4, 5, 6]
FAULTS = {
    "past the end": (
        {"values": [3, 4, 41, 16, 29, 1]},
        IndexError,
        "index 41 at position 1 of feature 'user' is out of range for a table of 41 rows",
    ),
    "negative": ({"values": [3, 4, 40, 16, 29, -1]}, IndexError, "index -1 .* of feature 'flag'"),
    "past 32 bits": ({"values": [2**32 + 3, 4, 40, 16, 29, 1]}, IndexError, "index 4294967299"),
    "falling offsets": ({"offsets": [0, 3, 1, 4, 5, 6]}, ValueError, "offset 1 at position 2"),
    "wild offsets": ({"offsets": [0, 1, 99, 4, 5, 6]}, ValueError, "offset 99 at position 2"),
    "short offsets": ({"offsets": [0, 1, 3, 4, 5, 5]}, ValueError, "offset 5 .* is the last"),
    "no closing offset": ({"offsets": OFFSETS[:-1]}, ValueError, "expected 5 keys"),
    "float indices": ({"values": [1.0] * 6}, TypeError, "values has type torch.float32"),
    "bool indices": ({"values": [True] * 6}, TypeError, "values has type torch.bool"),
    "two axes": ({"values": [VALUES]}, ValueError, r"values has shape \(1, 6\)"),
    "few weights": ({"weights": [1.0]}, ValueError, r"weights has shape \(1,\)"),
    "integer weights": ({"weights": [1] * 6}, TypeError, "weights has type torch.int64"),
    "a missing key": ({"keys": [*KEYS[:-1], "x"]}, ValueError, "no feature 'flag'"),
}


def batch_with(device, keys=KEYS, values=VALUES, offsets=OFFSETS, weights=None):
    arrays = (x and torch.tensor(x, device=device) for x in (values, offsets, weights))
    return KeyedBags(keys, *arrays)


def fails_on_the_last_rank(kind, message):
    last = dist.get_world_size() - 1
    if dist.get_rank() == last:
        return pytest.raises(kind, match=message)
    return pytest.raises(
        RuntimeError, match=f"rank {last} failed with {kind.__name__}: .*{message}"
    )


def on_the_last_rank(value, otherwise):
    return value if dist.get_rank() == dist.get_world_size() - 1 else otherwise


def meet_a_fault(device, placement, fault, prefetches=False):
    changes, kind, message = FAULTS[fault]
    ours, alone = sharded(device, placement), single(device)
    batch = batch_with(device, **on_the_last_rank(changes, {}))
    if prefetches:
        ours.prefetch(batch)
    with fails_on_the_last_rank(kind, message):
        ours(batch)
    for model, step in ((ours, step_sharded), (alone, step_single)):
        step(model, optim.SGD(model.parameters(), 0.1), partial(draw, device, step=0))
    assert_same_tables(ours, alone)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_batch_raises_on_every_rank_and_the_next_works(few_ranks, fault):
    few_ranks.run(meet_a_fault, "mixed", fault)
    few_ranks.run(meet_a_fault, "mixed", fault, True)


@pytest.mark.parametrize("group", ONE_RANK)
def test_one_rank_names_the_same_faults(ranks_of, group):
    for fault in FAULTS:
        ranks_of(group).run(meet_a_fault, "mixed", fault, True)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_bad_index_under_each_placement(few_ranks, placement):
    few_ranks.run(meet_a_fault, placement, "past the end")


def misuse(device):
    ours, batch = sharded(device, "mixed"), batch_with(device)
    with fails_on_the_last_rank(TypeError, "features has type Tensor"):
        ours(on_the_last_rank(batch.values(), batch))
    with fails_on_the_last_rank(ValueError, "values is on meta"):
        ours(batch_with(on_the_last_rank("meta", device)))
    with fails_on_the_last_rank(ValueError, "mode 'max' does not take"):
        weights = on_the_last_rank([1.0] * 6, None)
        sharded(device, "table_wise", "max")(batch_with(device, weights=weights))
    with (
        pytest.raises(RuntimeError, match="disagree on which tables need a gradient"),
        torch.set_grad_enabled(on_the_last_rank(False, True)),
    ):
        ours(batch)
    with pytest.raises(RuntimeError, match=r"no optimizer from cuembed\.torch\.optim"):
        loss_of(ours(batch)).backward()
    for rule in (optim.RowwiseAdagrad, optim.RowwiseAdam):
        with pytest.raises(ValueError, match="'users' is column_wise, but the rule needs whole"):
            rule(ours.parameters())
    assert_same_tables(ours, single(device))


def spoil_backward(device):
    ours, batch = sharded(device, "table_wise"), draw(device, dist.get_rank(), 0, weighted=True)
    optimizer = optim.SGD(ours.parameters(), 0.1)
    batch.weights_or_none().requires_grad_()
    loss = ours(batch).values().sum()
    with torch.no_grad():
        ours.embedding_bags["films"].weight.mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    optimizer.step()
    assert_same_tables(ours, single(device))
    (loss := ours(batch).values().sum()).backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_a_backward_that_cannot_run_raises_on_every_rank(few_ranks):
    few_ranks.run(spoil_backward)


def test_misuse_is_named(few_ranks):
    few_ranks.run(misuse)


def take_a_shard_for_the_table(device, path):
    modules, whole = sharded(device, "mixed").embedding_bags, single(device).embedding_bags
    dynamic = ShardedEmbeddingBagCollection({"t": DynamicTable(2)}, mode="sum", device=device)
    for name, module in {**modules, **dynamic.embedding_bags}.items():
        query = torch.ones(module.weight.shape[1], device=device)
        for call in (partial(top_k, k=2), gemv):
            if name == "few":
                assert_close(call(module.weight, query), call(whole[name].weight, query))
                continue
            with pytest.raises(TypeError, match=f"only this rank's shard of table '{name}'"):
                call(module.weight, query)
    shard, ids = modules["films"].weight, torch.zeros(1, 1, dtype=torch.int64, device=device)
    for call in (
        lambda: ShardedEmbeddingBagCollection({"t": shard}, mode="sum", device=device),
        lambda: cuembed.torch.EmbeddingCollection({"t": shard}),
        lambda: cuembed.torch.Embedding.from_pretrained(shard),
        lambda: cuembed.torch.embedding(ids, shard),
        lambda: cuembed.torch.embedding_bag(ids, shard),
        lambda: cuembed.torch.group_index_select([shard], [ids[0]]),
    ):
        with pytest.raises(TypeError, match="only this rank's shard of table 'films'"):
            call()
    with pytest.raises(TypeError, match="is sharded, and a file holds only whole tables"):
        cuembed.save(path, shard)


def test_a_call_that_needs_the_whole_table_refuses_a_shard(few_ranks, tmp_path):
    few_ranks.run(take_a_shard_for_the_table, tmp_path / "table")


def construct_differently(device):
    with pytest.raises(ValueError, match="has other tables, features or placements than rank 0"):
        sharded(device, on_the_last_rank("row_wise", "table_wise"))
    with pytest.raises(ValueError, match="has other tables"):
        sharded(device, "mixed", dtype=on_the_last_rank(torch.float16, torch.float32))
    with fails_on_the_last_rank(ValueError, "mode"):
        sharded(device, "mixed", on_the_last_rank("median", MODES))
    with pytest.raises(ValueError, match="has other tables, features or placements than rank 0"):
        sharded(device, on_the_last_rank(BAGS, ROWS)("row_wise"))
    with fails_on_the_last_rank(RuntimeError, "nowhere"):
        sharded(on_the_last_rank("nowhere", device), "mixed")
    # What the ranks expect may differ, and rank 0's plan holds.
    expected = {"lookups": {"seen": on_the_last_rank(1000, 1)}, "batch_size": 1 + dist.get_rank()}
    return sharded(device, None, **expected).plan.explain()


def test_ranks_must_construct_the_same_collection(few_ranks):
    assert len(set(few_ranks.run(construct_differently))) == 1


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group first"):
        ShardedEmbeddingBagCollection({"t": (4, 4)}, mode="sum")


def train_until_killed(device, placement, dies_in, folder):
    ours = sharded(device, placement)
    state = {"tables": ours, "optimizer": OPTIMIZERS["adam"](ours.parameters())}
    step_sharded(*state.values(), partial(draw, device, step=0))
    dcp.save(state, checkpoint_id=folder)
    step_sharded(*state.values(), partial(draw, device, step=1))
    dist.barrier()

    def reach(point):
        if dist.get_rank() == 1 and point == dies_in:
            os.kill(os.getpid(), signal.SIGKILL)

    batch = draw(device, dist.get_rank(), 2)
    with pytest.raises(RuntimeError, match="Restart all ranks from the last checkpoint"):
        reach("prefetch")
        ours.prefetch(batch)
        reach("forward")
        loss = loss_of(ours(batch))
        reach("backward")
        loss.backward()
    return "raised"


def resume_from(device, folder):
    ours, alone = sharded(device, None), single(device)
    own_optimizer, optimizer = (OPTIMIZERS["adam"](own.parameters()) for own in (ours, alone))
    dcp.load({"tables": ours, "optimizer": own_optimizer}, checkpoint_id=folder)
    step_single(alone, optimizer, partial(draw, device, step=0), ranks=3)
    step_sharded(ours, own_optimizer, partial(draw, device, step=1))
    step_single(alone, optimizer, partial(draw, device, step=1))
    assert_same_tables(ours, alone)


@pytest.mark.parametrize(
    ("placement", "dies_in"),
    [
        ("distinct", "prefetch"),
        ("mixed", "forward"),
        ("row_wise", "backward"),
        ("replicated", "backward"),
    ],
)
def test_a_killed_rank_ends_the_others_and_two_resume(ranks_of, placement, dies_in, tmp_path):
    ranks, folder = Ranks(3, "gloo", "cpu", tmp_path), tmp_path / "checkpoint"
    results = ranks.run(train_until_killed, placement, dies_in, folder, may_die=[1])
    ranks.stop()
    assert results == ["raised", None, "raised"]
    ranks_of("gloo-cpu-2").run(resume_from, folder)
