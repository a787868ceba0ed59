"""Dynamic tables that are cut by a hash of the id, against the same tables in one process."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.sharding.sharded import BAGS, OPTIMIZERS, ROWS
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import cuembed
import cuembed.torch
from cuembed import DynamicTable
from cuembed.init import Normal
from cuembed.torch import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    KeyedBags,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
    ShardingPlan,
    Topology,
    optim,
)
from cuembed.torch._sharding.hashed import HashRange, shards_of

FEATURES = {"user": "users", "seen": "items", "bought": "items", "day": "days"}
EXTREMES = [0, -1, 2**63 - 1, -(2**63), 2**32, 7]
PLACEMENTS = {
    "default": None,
    "rows": {"users": ROWS("row_wise"), "items": ROWS("row_wise")},
    "bags": {"users": BAGS("row_wise"), "items": BAGS("table_wise")},
    "one rank": {"users": ROWS("table_wise", 0), "items": ROWS("table_wise", 0)},
}


def declared(device, **options):
    return {
        "users": DynamicTable(4, init=Normal(1), seed=3, device=device, **options),
        "items": DynamicTable(6, init=Normal(1), device=device, **options),
        "days": torch.arange(28.0, device=device).view(7, 4).sin(),
    }


def build(device, mode, placement="default", is_sharded=True, **options):
    modes = {"users": "sum", "items": mode, "days": "sum"}
    given = {"features": FEATURES} | ({} if mode == "concat" else {"mode": modes})
    if not is_sharded:
        kind = EmbeddingCollection if mode == "concat" else EmbeddingBagCollection
        return kind(declared(device, **options), **given)
    kind = ShardedEmbeddingCollection if mode == "concat" else ShardedEmbeddingBagCollection
    given["topology"] = Topology(2 - dist.get_world_size() % 2)
    return kind(declared("cpu", **options), placement=PLACEMENTS[placement], device=device, **given)


def draw(device, rank, step, weighted=False):
    """Each step brings some new ids."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    lengths = torch.randint(4, (4, (5 * rank + 3 * step + 4) % 7), generator=generator)
    pool = torch.cat([torch.tensor(EXTREMES), torch.arange(8 + 4 * step) * 0x123456789ABCDEF1])
    ids = pool[torch.randint(len(pool), (int(lengths.sum()),), generator=generator)]
    ids[int(lengths[:3].sum()) :] %= 7
    weights = torch.rand(len(ids), generator=generator) + 0.5 if weighted else None
    return KeyedBags(list(FEATURES), ids, weights=weights, lengths=lengths).to(device)


def joined(batches):
    """One batch, since a lookup admits ids that the other ranks' bags of that step then see."""
    parts = [own.values().split(own.length_per_key()) for own in batches]
    factors = [own.weights_or_none() for own in batches]
    lengths = torch.cat([own.lengths().view(4, -1 if own.stride() else 0) for own in batches], 1)
    by_key = lambda each: torch.cat([piece for key in zip(*each, strict=True) for piece in key])  # noqa: E731
    weights = None
    if factors[0] is not None:
        weights = by_key(
            [w.split(b.length_per_key()) for w, b in zip(factors, batches, strict=True)]
        )
    return KeyedBags(list(FEATURES), by_key(parts), weights=weights, lengths=lengths)


def dense(results):
    if isinstance(results, dict):
        return torch.cat([own.to_padded_dense(3).flatten(1) for own in results.values()], 1)
    return results.values()


def train(model, optimizer, device, steps, size=None, weighted=False):
    """With `size`, it is one process on that many ranks' batches."""
    for step in steps:
        optimizer.zero_grad()
        if size is None:
            model.prefetch(batch := draw(device, dist.get_rank(), step, weighted))
        else:
            batch = joined([draw(device, rank, step, weighted) for rank in range(size)])
        (dense(model(batch)).cumsum(1).sin().sum() / (size or 1)).backward()
        cuembed.torch.clip_grad_norm_(model.parameters(), 2)
        optimizer.step()


def contents(model, is_sharded):
    """Each dynamic table's ids and rows."""
    found = {}
    for name in ("users", "items"):
        table, own = getattr(model._table_modules()[name].weight, "table", None), {}
        if table is not None:
            ids = torch.as_tensor(table.ids())
            own = dict(zip(ids.tolist(), table.rows(ids).cpu(), strict=True))
        everyone = [own]
        if is_sharded:
            dist.all_gather_object(everyone := [None] * dist.get_world_size(), own)
        found[name] = {key: row for each in everyone for key, row in each.items()}
        assert len(found[name]) == sum(map(len, everyone))
    return found


def assert_same(ours, alone):
    assert_close(contents(ours, True), contents(alone, False), rtol=1e-4, atol=1e-4)


def train_both(device, mode, placement, admit_after):
    ours, alone = (build(device, mode, placement, own, admit_after=admit_after) for own in (1, 0))
    weighted = mode == "mean" and admit_after > 1
    for model, size in ((ours, None), (alone, dist.get_world_size())):
        train(model, OPTIMIZERS["rowwise"](model.parameters()), device, range(5), size, weighted)
    assert_same(ours, alone)
    # Half of these ids have no row, which a mean and a maximum must leave out.
    found = []
    for model in (ours.eval(), alone.eval()):
        batch = draw(device, dist.get_rank(), 12, weighted)
        found.append([results := dense(model(batch))])
        if weighted:
            weights = batch.weights_or_none().requires_grad_()
            results = dense(model.requires_grad_(False)(batch))
            found[-1] += torch.autograd.grad(results.sin().sum(), weights)
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert_same(ours, alone)


@pytest.mark.parametrize(
    ("mode", "placement", "admit_after"),
    [
        ("sum", "default", 1),
        ("mean", "rows", 1),
        ("mean", "rows", 2),
        ("mean", "bags", 2),
        ("max", "rows", 2),
        ("max", "one rank", 1),
        ("concat", "default", 2),
    ],
)
def test_they_train_as_in_one_process(few_ranks, mode, placement, admit_after):
    few_ranks.run(train_both, mode, placement, admit_after)


def test_they_train_so_at_every_world_size(ranks):
    ranks.run(train_both, "sum", "bags", 2)


def clip_table_by_table(device, mode, order):
    ours, alone = (build(device, mode, "bags", own) for own in (1, 0))
    optimizers = [optim.SGD(model.parameters()) for model in (ours, alone)]
    size = dist.get_world_size()
    # No rank has an id in the second step.
    for ids in ([draw(device, rank, 0) for rank in range(size)], [draw(device, 0, 1)] * size):
        dense(ours(ids[dist.get_rank()])).sin().sum().backward()
        (dense(alone(joined(ids))).sin().sum() / size).backward()
        assert_close(
            *(cuembed.torch.clip_grad_norm_(own.parameters(), 1, order) for own in (ours, alone))
        )
        for optimizer in optimizers:
            optimizer.zero_grad()


@pytest.mark.parametrize(("mode", "order"), [("max", 2), ("sum", 1), ("sum", float("inf"))])
def test_they_count_in_a_norm_that_is_taken_table_by_table(few_ranks, mode, order):
    few_ranks.run(clip_table_by_table, mode, order)


def with_optimizer(model):
    return {"model": model, "optimizer": OPTIMIZERS["adam"](model.parameters())}


def resume_and_save(device, placement, earlier_sizes, folder, by_name):
    """Each earlier world has trained for two steps. `placement` is None for plain collections."""
    size, first = dist.get_world_size(), 2 * len(earlier_sizes)
    expected = with_optimizer(build(device, "mean", is_sharded=False))
    state = with_optimizer(build(device, "mean", placement, placement is not None))
    for number, own in enumerate([*earlier_sizes, size]):
        train(*expected.values(), device, [2 * number, 2 * number + 1], own)

    def stored():
        return dict(zip(state, get_state_dict(*state.values()), strict=True)) if by_name else state

    if earlier_sizes:
        dcp.load(loaded := stored(), checkpoint_id=folder / str(first))
        if by_name:
            given = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
            set_state_dict(*state.values(), **given)
    train(*state.values(), device, [first, first + 1], None if placement else size)
    found = contents(state["model"], placement is not None)
    assert_close(found, contents(expected["model"], False), rtol=1e-4, atol=1e-4)
    dcp.save(stored(), checkpoint_id=folder / str(first + 2))


@pytest.mark.parametrize("by_name", [False, True])
def test_checkpoints_load_at_any_world_size_and_without_sharding(ranks_of, by_name, tmp_path):
    worlds = [(4, "rows"), (3, "default"), (2, None), (3, "bags"), (2, "one rank"), (4, "default")]
    for number, (size, placement) in enumerate(worlds[: 3 if by_name else None]):
        earlier = [own for own, _ in worlds[:number]]
        ranks_of(f"gloo-cpu-{size}").run(resume_and_save, placement, earlier, tmp_path, by_name)


def resume_exactly(device, folder):
    options = {"max_rows": 12, "admit_after": 2, "evict": "lfu"}
    first, second = (with_optimizer(build(device, "sum", "rows", **options)) for _ in range(2))
    train(*first.values(), device, range(6))
    dcp.save(first, checkpoint_id=folder)
    dcp.load(second, checkpoint_id=folder)
    for state in (first, second):
        train(*state.values(), device, range(6, 10))
    found = [contents(state["model"], True) for state in (first, second)]
    assert_close(*found, rtol=0, atol=0)
    assert len(found[0]["items"]) == 12


def test_eviction_and_admission_resume_with_the_same_bits(few_ranks, tmp_path):
    few_ranks.run(resume_exactly, tmp_path)


def fill_or_load(device, folder):
    """Returns the ids that the ranks hold."""
    table = DynamicTable(2, max_rows=48)
    ours = ShardedEmbeddingCollection({"t": table}, placement="row_wise")
    optimizer = optim.SGD(ours.parameters())
    if (folder / ".metadata").exists():
        dcp.load({"model": ours}, checkpoint_id=folder)
    else:
        for ids in torch.arange(200).split(4):
            ours(KeyedBags(["t"], ids, torch.tensor([0, 4])))["t"].values().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        dcp.save({"model": ours}, checkpoint_id=folder)
    return ours.embeddings["t"].weight.table.ids().tolist()


def test_a_full_table_that_is_cut_anew_keeps_its_latest_ids(ranks_of, tmp_path):
    before = torch.tensor(
        [n for own in ranks_of("gloo-cpu-2").run(fill_or_load, tmp_path) for n in own]
    )
    after = ranks_of("gloo-cpu-3").run(fill_or_load, tmp_path)
    assert len(before) == 48 > sum(map(len, after))
    for rank, ids in enumerate(after):
        offered = before[shards_of(before, 3) == rank].tolist()
        assert set(ids) <= set(offered) and len(ids) == min(len(offered), 16)
        assert all(lost // 4 <= min(ids) // 4 for lost in set(offered) - set(ids))


def start_from_given_ids(device, where):
    ids, table = torch.tensor(EXTREMES), DynamicTable(3, init=Normal(1))
    table.assign(ids, torch.arange(18.0).view(6, 3))
    ours = ShardedEmbeddingCollection({"t": table}, device=where or device)
    if where:
        ours.to_empty(device=device).reset_parameters()
    batch = KeyedBags(["t"], torch.cat([ids, torch.tensor([99])]), torch.tensor([0, 7]))
    expected = EmbeddingCollection({"t": table})(batch)["t"].values()
    assert_close(ours.double()(batch)["t"].values().cpu(), expected.double())


@pytest.mark.parametrize("where", [None, "meta"])
def test_a_given_tables_ids_are_dealt_out(few_ranks, where):
    few_ranks.run(start_from_given_ids, where)


def assert_rows(model, ids, rows):
    batch = KeyedBags.from_dict({"t": ids}).to(rows.device)
    assert_close(model.eval()(batch).values(), rows, check_dtype=False)


def start_warm(device, placement):
    ids, rows = torch.tensor(EXTREMES), torch.arange(6.0, device=device).view(6, 1) + 1
    declared, is_odd = {"t": DynamicTable(1)}, dist.get_rank() == 1
    ours = ShardedEmbeddingBagCollection(declared, mode="sum", placement=placement, device=device)
    module = ours.double().embedding_bags["t"]
    if placement == "row_wise":
        for given in (ids.to(device), [own % 2**64 for own in EXTREMES]):
            with pytest.raises(ValueError, match="belongs to another rank's shard of table 't'"):
                module.weight.table.assign(given, rows)
    with pytest.raises(ValueError, match="has other ids than rank 0"):
        module.assign(ids + is_odd, rows)
    with pytest.raises((ValueError, RuntimeError), match=r"rows has shape \(5, 1\)"):
        module.assign(ids, rows[is_odd:])
    with pytest.raises(TypeError, match="expected integers"):
        module.assign(ids.float(), rows)
    assert_rows(ours, ids, 0 * rows)
    module.assign(ids.view(2, 3), rows.view(2, 3, 1).cpu())
    assert_rows(ours, ids, rows)
    if (table := getattr(module.weight, "table", None)) is not None:
        table.assign(table.ids(), 2 * table.rows(table.ids()))
    assert_rows(ours, ids, 2 * rows)


@pytest.mark.parametrize("placement", ["row_wise", "table_wise"])
def test_assigned_ids_reach_their_owners_or_are_refused(few_ranks, placement):
    few_ranks.run(start_warm, placement)


def load_strays(device, folder):
    def new(placement):
        given = {"mode": "sum", "placement": placement, "device": device}
        return with_optimizer(ShardedEmbeddingBagCollection({"t": DynamicTable(1)}, **given))

    ids, state = torch.arange(12, device=device), new("row_wise")
    # A training lookup that bypasses the collection admits every id on every rank.
    table = state["model"].embedding_bags["t"].weight.table
    cuembed.forward(table, ids[:, None], mode="sum", return_transpose=True)
    state["model"].embedding_bags["t"].assign(ids, rows := ids[:, None] + 1.0)
    dcp.save(state, checkpoint_id=folder)
    dcp.load(state := new("table_wise"), checkpoint_id=folder)
    assert_rows(state["model"], ids, rows)


def test_ids_in_the_wrong_shard_do_not_spoil_a_checkpoint(few_ranks, tmp_path):
    few_ranks.run(load_strays, tmp_path)


def misuse(device):
    ours, is_odd = build(device, "sum", "rows"), dist.get_rank() == 1
    batch = draw(device, 0, 0)
    with pytest.raises(RuntimeError, match=r"train\(\) or eval\(\)"):
        ours.train(not is_odd)(batch)
    batch.values()[-1] = 7 * is_odd
    with pytest.raises((IndexError, RuntimeError), match=r"index 7 .* of feature 'day'"):
        ours.train()(batch)
    assert contents(ours, True) == {"users": {}, "items": {}}
    with pytest.raises(ValueError, match="has other tables"):
        build(device, "sum", admit_after=1 + is_odd)
    shard = {key: own for key, own in ours.state_dict().items() if "days" not in key}
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), shard)
    with pytest.raises(RuntimeError, match="as when it is another rank's"):
        ours.load_state_dict(everyone[dist.get_rank() - 1], strict=False)


def test_misuse_is_named_and_admits_nothing(few_ranks):
    few_ranks.run(misuse)


@pytest.mark.parametrize(
    ("table", "placement", "message"),
    [
        (partial(DynamicTable, 4), "replicated", "can only be table_wise or row_wise"),
        (partial(DynamicTable, 4), BAGS("row_wise"), "mode 'mean', so its exchange must be 'rows'"),
        (partial(cuembed.quantize, torch.ones(4, 4), "int8"), None, "is a QuantizedTable"),
    ],
)
def test_what_cannot_be_sharded_is_named(table, placement, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShardingPlan({"t": table()}, 2, mode="mean", placement=placement)


def test_the_hash_is_even_and_stays_as_checkpoints_have_it():
    def by_integers(number, count):
        mixed = number * 0x2545F4914F6CDD1D % 2**64
        return ((mixed ^ mixed >> 32) * 0x5851F42D4C957F2D % 2**64 >> 33) * count >> 31

    assert shards_of(torch.tensor(EXTREMES), 1000).tolist() == [
        by_integers(n, 1000) for n in EXTREMES
    ]
    for stride in (1, 64, 2**32, 2**48):
        ids = torch.arange(60_000) * stride
        assert shards_of(ids, 6).bincount().max() < 10_400
        for old, new in pairwise([1, 4, 6, 5, 64, 3]):
            pairs = torch.stack([shards_of(ids, old), shards_of(ids, new)], 1)[:2000].unique(dim=0)
            assert all(
                HashRange(a, old) in HashRange(b, new).sources(old) for a, b in pairs.tolist()
            )


class Model(nn.Module):
    def __init__(self, tables, device):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = tables, nn.Linear(20, 1).to(device)

    def forward(self, batch):
        return self.head(dense(self.tables(batch))).sin().sum()


def train_a_whole_model(device, placement, folder):
    def start(is_sharded):
        model = Model(build(device, "mean", placement, is_sharded), device)
        tables, others = optim.split_parameters(model)
        both = optim.Combined(OPTIMIZERS["adam"](tables), torch.optim.SGD(others, 0.1, 0.9))
        return {"model": model, "optimizer": both}

    ours, alone, size = start(True), start(False), dist.get_world_size()
    run, scaler = DistributedDataParallel(ours["model"]), torch.amp.GradScaler(device, 64)
    for step in range(4):
        if step == 2:
            dcp.async_save(ours, checkpoint_id=folder, process_group=dist.new_group()).result()
            dcp.load(ours := start(True), checkpoint_id=folder)
            run = DistributedDataParallel(ours["model"])
        scaler.scale(run(draw(device, dist.get_rank(), step))).backward()
        (alone["model"](joined([draw(device, r, step) for r in range(size)])) / size).backward()
        scaler.step(ours["optimizer"])
        scaler.update()
        alone["optimizer"].step()
        for state in (ours, alone):
            state["optimizer"].zero_grad()
    assert_same(ours["model"].tables, alone["model"].tables)
    assert_close(ours["model"].head.weight, alone["model"].head.weight, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("placement", ["default", "one rank"])
def test_inside_ddp_with_one_optimizer_a_scaler_and_a_resume(few_ranks, placement, tmp_path):
    few_ranks.run(train_a_whole_model, placement, tmp_path)
