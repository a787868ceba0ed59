"""`ShardedEmbeddingCollection`, and collections that are made on the meta device."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.sharding.sharded import (
    BAGS,
    FEATURES,
    MODES,
    OPTIMIZERS,
    TABLES,
    assert_same_tables,
    draw,
    sharded,
    single,
    step_sharded,
    step_single,
    whole_tables,
)
from torch.testing import assert_close

import cuembed.torch
from cuembed.init import Normal
from cuembed.torch import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
    ShardingPlan,
    TableConfig,
    optim,
)

MIXED = {"users": "column_wise", "films": "row_wise", "few": "replicated", "tags": "table_wise"}
PLACEMENTS = [None, "table_wise", "column_wise", "replicated", MIXED]
# One key is looked up in two tables.
SHARED = FEATURES | {"tag": ["tags", "users"]}


def both(device, placement, dtype=torch.float32):
    options = {"features": SHARED, "need_indices": True}
    tables = {name: table.to(device) for name, table in whole_tables(dtype).items()}
    ours = ShardedEmbeddingCollection(tables, placement=placement, device=device, **options)
    return ours, EmbeddingCollection(tables, **options)


def loss_of(results):
    """The last feature is not used, and each position of a sequence counts differently."""
    padded = [own.to_padded_dense(5).float() for own in list(results.values())[:-1]]
    return sum((own.cumsum(1) * (n + 1)).sin().sum() for n, own in enumerate(padded))


def parts_of(results):
    return {n: (own.values(), own.offsets(), own.weights()) for n, own in results.items()}


def assert_same(ours, alone):
    whole = {key: own.full_tensor() for key, own in ours.state_dict().items()}
    assert_close(whole, alone.state_dict(), rtol=1e-4, atol=1e-4)


def train(ours, alone, optimizers, device, steps):
    rank, size, keys = dist.get_rank(), dist.get_world_size(), ("unused", *reversed(FEATURES))
    for step in steps:
        batches = [draw(device, own, step, keys=keys) for own in range(size)]
        if step % 2:
            ours.prefetch(batches[rank])
        found = ours(batches[rank])
        assert_close(parts_of(found), parts_of(alone(batches[rank])), rtol=1e-4, atol=1e-4)
        loss_of(found).backward()
        (sum(loss_of(alone(batch)) for batch in batches) / size).backward()
        norms = [cuembed.torch.clip_grad_norm_(own.parameters(), 5) for own in (ours, alone)]
        assert_close(*norms, rtol=1e-4, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train_both(device, placement):
    ours, alone = both(device, placement)
    rule = "adam" if placement in ("column_wise", MIXED) else "rowwise"
    train(ours, alone, [OPTIMIZERS[rule](m.parameters()) for m in (ours, alone)], device, range(5))
    assert_same(ours, alone)


@pytest.mark.parametrize("placement", PLACEMENTS, ids=lambda own: "mixed" if own is MIXED else own)
def test_it_trains_as_one_process(few_ranks, placement):
    few_ranks.run(train_both, placement)


def test_it_trains_so_at_every_world_size(ranks):
    ranks.run(train_both, "row_wise")


def save_or_resume(device, placement, folder):
    models = both(device, placement)
    optimizers = [OPTIMIZERS["adam"](own.parameters()) for own in models]
    state = {"tables": models[0], "optimizer": optimizers[0]}
    twin = {"tables": models[1], "optimizer": optimizers[1]}
    if (folder / ".metadata").exists():
        dcp.load(state, checkpoint_id=folder)
        dcp.load(twin, checkpoint_id=folder)
        assert not models[1].embeddings["films"].weight.equal(whole_tables()["films"])
    train(*models, optimizers, device, range(2))
    assert_same(*models)
    dist.barrier()
    dcp.save(state, checkpoint_id=folder / ("again" * (folder / ".metadata").exists()))


def test_it_resumes_at_another_world_size_and_in_one_process(ranks_of, tmp_path):
    ranks_of("gloo-cpu-4").run(save_or_resume, MIXED, tmp_path)
    ranks_of("gloo-cpu-3").run(save_or_resume, "row_wise", tmp_path)


def sum_a_hot_row(device):
    ours, _ = both(device, "row_wise", torch.float16)
    optimizer = optim.SGD(ours.parameters(), 2**-14, stochastic_rounding=False)
    batch = draw(device, 0, 0, size=200)
    batch.values().zero_()
    rows = ours(batch)["flag"].values()
    rows.backward(torch.full_like(rows, 1024))
    optimizer.step()
    found = ours.state_dict()["embeddings.few.weight"].full_tensor()[0]
    expected = whole_tables(torch.float16)["few"][0].float() - len(rows) / 16
    assert len(rows) * 1024 > 65504 and rows.dtype is torch.float16
    assert_close(found.cpu(), expected.half())


def test_a_rows_gradient_may_be_past_its_16_bit_type(few_ranks):
    few_ranks.run(sum_a_hot_row)


def test_an_unpooled_table_has_no_bags_to_return():
    with pytest.raises(ValueError, match="is unpooled, so its exchange must be 'rows'"):
        ShardingPlan(TABLES, 2, mode="concat", placement=BAGS("row_wise"))


def start_on_meta(device, way, folder):
    tables = TABLES | {"films": TableConfig(30, 12, init=Normal(2))}
    tables = whole_tables() if way == "given" else tables
    options = {"mode": MODES, "features": FEATURES}
    torch.manual_seed(5)
    with torch.device("meta"):
        ours = ShardedEmbeddingBagCollection(tables, placement=MIXED, **options)
    torch.manual_seed(5)
    alone = EmbeddingBagCollection(tables, **options).to(device)
    assert all(table.is_meta for table in ours.parameters())
    with pytest.raises(RuntimeError, match="on the meta device; call to_empty"):
        ours(draw(device, 0, 0))
    if way == "assigned":
        ours.load_state_dict(alone.state_dict(), assign=True)
    elif way == "loaded":
        dcp.save({"tables": sharded(device, "row_wise")}, checkpoint_id=folder)
        dcp.load({"tables": ours.to_empty(device=device)}, checkpoint_id=folder)
        alone = single(device)
    else:
        ours.to_empty(device=device).reset_parameters()
    assert_same_tables(ours, alone, rtol=0, atol=0)
    for model, step in ((ours, step_sharded), (alone, step_single)):
        step(model, OPTIMIZERS["adam"](model.parameters()), partial(draw, device, step=0))
    assert_same_tables(ours, alone)


@pytest.mark.parametrize("way", ["reset", "given", "loaded", "assigned"])
def test_a_collection_from_the_meta_device_is_the_same(few_ranks, way, tmp_path):
    few_ranks.run(start_on_meta, way, tmp_path)
