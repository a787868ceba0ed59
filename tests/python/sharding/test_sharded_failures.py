"""What goes wrong on one rank is an error on all, and never a hang."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.ranks import Ranks
from support.sharded import (
    FEATURES,
    MODES,
    PLACEMENTS,
    assert_same_tables,
    draw,
    loss_of,
    sharded,
    single,
    step_sharded,
    step_single,
)

from cuembed.torch import KeyedBags, ShardedEmbeddingBagCollection, optim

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


def meet_a_fault(device, placement, fault):
    changes, kind, message = FAULTS[fault]
    ours, alone = sharded(device, placement), single(device)
    with fails_on_the_last_rank(kind, message):
        ours(batch_with(device, **on_the_last_rank(changes, {})))
    for model, step in ((ours, step_sharded), (alone, step_single)):
        step(model, optim.SGD(model.parameters(), 0.1), partial(draw, device, step=0))
    assert_same_tables(ours, alone)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_batch_raises_on_every_rank_and_the_next_works(few_ranks, fault):
    few_ranks.run(meet_a_fault, "mixed", fault)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_bad_index_under_each_placement(ranks, placement):
    ranks.run(meet_a_fault, placement, "past the end")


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


def test_misuse_is_named(few_ranks):
    few_ranks.run(misuse)


def construct_differently(device):
    with pytest.raises(ValueError, match="has other tables, features or placements than rank 0"):
        sharded(device, on_the_last_rank("row_wise", "table_wise"))
    with pytest.raises(ValueError, match="has other tables"):
        sharded(device, "mixed", dtype=on_the_last_rank(torch.float16, torch.float32))
    with fails_on_the_last_rank(ValueError, "mode"):
        sharded(device, "mixed", on_the_last_rank("median", MODES))
    with pytest.raises(ValueError, match="the device is meta"):
        sharded("meta", "mixed")


def test_ranks_must_construct_the_same_collection(few_ranks):
    few_ranks.run(construct_differently)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group first"):
        ShardedEmbeddingBagCollection({"t": (4, 4)}, mode="sum")


def lose_a_rank(device, placement, dies_in):
    ours = sharded(device, placement)
    optimizer = optim.SGD(ours.parameters())
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"(?i)connection|peer"):
        if dist.get_rank() == 1 and dies_in == "forward":
            os._exit(1)
        loss = loss_of(ours(draw(device, dist.get_rank(), 0)))
        if dist.get_rank() == 1:
            os._exit(1)
        loss.backward()
        optimizer.step()
    return "raised"


@pytest.mark.parametrize(
    ("placement", "dies_in"),
    [("mixed", "forward"), ("row_wise", "backward"), ("replicated", "backward")],
)
def test_a_dead_rank_is_an_error_on_the_others(placement, dies_in, tmp_path):
    ranks = Ranks(3, "gloo", "cpu", tmp_path)
    results = ranks.run(lose_a_rank, placement, dies_in, may_die=[1])
    ranks.stop()
    assert results == ["raised", None, "raised"]
