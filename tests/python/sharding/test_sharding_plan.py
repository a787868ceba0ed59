"""The planner's choices, and the tables that ranks then build."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from cuembed.torch import Placement, ShardedEmbeddingBagCollection, ShardingPlan

EQUAL = {f"t{i}": (100_000, 16) for i in range(8)}


def kinds(plan):
    return {name: placement.kind for name, placement in plan.items()}


def test_equal_tables_are_dealt_out():
    plan = ShardingPlan(EQUAL, 4, mode="sum")
    assert set(kinds(plan).values()) == {"table_wise"}
    assert plan.bytes_by_rank() == [2 * 100_000 * 16 * 4] * 4


def test_busy_tables_go_to_different_ranks():
    plan = ShardingPlan(EQUAL, 4, mode="sum", lookups=dict.fromkeys(["t0", "t2", "t4", "t6"], 30))
    assert sorted(plan[f"t{i}"].ranks for i in (0, 2, 4, 6)) == [(0,), (1,), (2,), (3,)]
    assert len(set(plan.bytes_by_rank())) == 1


def test_large_and_busy_tables_are_cut_and_small_ones_replicated():
    others = {"large": (10**7, 16), "max": (10**7, 16), "busy": (5000, 16), "small": (1024, 16)}
    tables = EQUAL | others
    modes = dict.fromkeys(tables, "sum") | {"max": "max"}
    plan = ShardingPlan(tables, 4, mode=modes, lookups={"busy": 50})
    found = [plan[name].kind for name in others]
    assert found == ["row_wise", "column_wise", "row_wise", "replicated"]
    assert ShardingPlan(tables, 4, mode=modes, batch_size=1000)["small"].kind == "table_wise"
    assert set(kinds(ShardingPlan(tables, 1, mode=modes)).values()) == {"table_wise"}


def test_it_plans_around_overrides():
    fixed = {"t0": Placement("table_wise", 3), "t1": Placement("table_wise", [3]), "t2": "row_wise"}
    plan = ShardingPlan(EQUAL, 4, mode="sum", placement=fixed)
    assert [name for name in plan if 3 in plan[name].ranks] == ["t0", "t1", "t2"]
    assert plan["t2"] == Placement("row_wise", range(4))
    assert ShardingPlan(EQUAL, 4, mode="sum", placement=plan) == plan


def test_tables_are_cut_until_they_fit():
    tables, size = dict(list(EQUAL.items())[:5]), 100_000 * 16 * 4
    assert max(ShardingPlan(tables, 4, mode="sum").bytes_by_rank()) == 2 * size
    plan = ShardingPlan(tables, 4, mode="sum", memory=1.3 * size)
    assert plan.bytes_by_rank() == [1.25 * size] * 4
    assert list(kinds(plan).values()).count("row_wise") == 1


def test_columns_are_cut_further_until_they_fit():
    tables = dict.fromkeys("abc", (100000, 64))
    plan = ShardingPlan(tables, 4, mode="max", memory=3 * 100_000 * 16 * 4)
    assert len(set(plan.bytes_by_rank())) == 1


@pytest.mark.parametrize("seed", range(20))
def test_no_rank_gets_much_more_than_its_share(seed):
    draw = random.Random(seed)
    ranks = draw.choice([2, 3, 8, 64])
    tables = {
        f"t{i}": (int(10 ** draw.uniform(4, 8)), draw.choice([8, 32, 128]))
        for i in range(draw.randint(1, 200))
    }
    lookups = {name: draw.choice([1, 1, 3, 20, 100]) for name in tables}
    sizes = ShardingPlan(tables, ranks, mode="sum", lookups=lookups).bytes_by_rank()
    assert sum(sizes) == sum(4 * rows * width for rows, width in tables.values())
    assert max(sizes) <= 2 * sum(sizes) / ranks


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"placement": "rowwise"}, ValueError, "kind is 'rowwise', expected one of table_wise"),
        ({"placement": {"x": "row_wise"}}, ValueError, "placement names 'x'"),
        ({"placement": Placement("table_wise", 4)}, ValueError, "but there are 4 ranks"),
        ({"placement": Placement("table_wise", -1)}, ValueError, "but there are 4 ranks"),
        ({"placement": Placement("row_wise", [0, 1])}, ValueError, "expected all 4 in order"),
        ({"placement": Placement("column_wise", range(4))}, ValueError, "6 columns fill only 3"),
        ({"placement": "row_wise", "mode": "max"}, ValueError, "use column_wise"),
        ({"mode": "concat"}, ValueError, "mode"),
        ({"lookups": {"x": 1}}, ValueError, "lookups names 'x'"),
        ({"lookups": {"t": -1}}, ValueError, r"lookups\['t'\] is -1"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
        ({"batch_size": 1.5}, TypeError, "batch_size is 1.5"),
        ({"dtype": torch.int8}, TypeError, "the tables are torch.int8"),
        ({"memory": 59_999}, ValueError, "needs 60,000 bytes with no table left to cut"),
    ],
)
def test_bad_options_are_named(options, kind, message):
    with pytest.raises(kind, match=message):
        ShardingPlan({"t": (10_000, 6)}, 4, **{"mode": "sum"} | options)


@pytest.mark.parametrize(("kind", "ranks"), [("table_wise", [0, 1]), ("column_wise", [1, 1])])
def test_bad_ranks_are_named(kind, ranks):
    with pytest.raises(ValueError, match=f"the ranks of {kind} are"):
        Placement(kind, ranks)


class LargestTensor(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.numel())
        return result


def draw_tables(device, placement):
    torch.manual_seed(dist.get_rank())
    with LargestTensor() as largest:
        ours = ShardedEmbeddingBagCollection(
            {"a": (300_000, 12), "b": (300_000, 12)}, mode="sum", placement=placement, device=device
        )
    parts = [table.detach().cpu().numpy() for table in ours.parameters()]
    return largest.numbers, parts, ours.plan["a"].ranks, ours.plan["b"].ranks


def whole_tables(ranks, placement, axis):
    found = ranks.run(draw_tables, placement)
    assert all(largest <= 300_000 * 12 / 2 for largest, *_ in found) or axis is None
    return [
        torch.cat([torch.tensor(found[rank][1][i]) for rank in found[0][2 + i]], axis or 0)
        for i in range(2)
    ]


def test_no_rank_builds_a_whole_table_and_the_placement_changes_no_number(ranks_of):
    a, b = whole_tables(ranks_of("gloo-cpu-2"), "table_wise", None)
    # Uniform within 1 / sqrt(rows) has a variance of 1 / (3 rows).
    unit = a * (3 * len(a)) ** 0.5
    assert abs(unit.mean()) < 0.01 and abs(unit.std() - 1) < 0.01
    assert len(torch.cat([a, b])[:, :4].contiguous().view(torch.int64).sum(1).unique()) == 600_000
    for size, placement, axis in [(3, "row_wise", 0), (4, "row_wise", 0), (3, "column_wise", 1)]:
        found = whole_tables(ranks_of(f"gloo-cpu-{size}"), placement, axis)
        assert found[0].equal(a) and found[1].equal(b)
