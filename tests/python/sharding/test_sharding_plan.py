"""The planner's choices, and the tables that ranks then build."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.sharding.sharded import BAGS, ROWS
from torch.utils._python_dispatch import TorchDispatchMode

from cuembed.torch import Placement, ShardedEmbeddingBagCollection, ShardingPlan, Topology, optim
from cuembed.torch._sharding.planning.costs import distinct_rows

EQUAL = {f"t{i}": (100_000, 16) for i in range(8)}


def kinds(plan):
    return {name: placement.kind for name, placement in plan.items()}


def test_equal_tables_are_dealt_out():
    plan = ShardingPlan(EQUAL, 4, mode="sum", skew=0)
    assert plan.bytes_by_rank() == [2 * 100_000 * 16 * 4] * 4


def test_busy_tables_go_to_different_ranks():
    lookups = dict.fromkeys(["t0", "t2", "t4", "t6"], 30)
    plan = ShardingPlan(EQUAL, 4, mode="sum", lookups=lookups, batch_size=8192)
    assert sorted(plan[f"t{i}"].ranks for i in (0, 2, 4, 6)) == [(0,), (1,), (2,), (3,)]


def recommender(size, **options):
    tables = {"small": (50, 128), "long": (10**7, 128)} | {f"t{i}": (10**7, 128) for i in range(6)}
    lookups = dict.fromkeys(tables, 20) | {"long": 100, "t0": 1}
    return ShardingPlan(tables, size, mode="sum", lookups=lookups, batch_size=8192, **options)


def test_the_plan_follows_the_machines():
    plan = recommender(64)
    assert plan["small"].kind == "replicated" or plan["small"].exchange == "rows"
    for name in ("t1", "t2", "t3"):
        assert plan[name].kind == "row_wise" and plan[name].exchange == "bags"
        assert len({rank // 8 for rank in plan[name].ranks}) * 8 == len(plan[name].ranks) < 64
    assert "bags, summed in each machine" in plan.explain()
    assert f"step     {plan.estimate().step * 1e3:.2f} ms" in plan.explain()
    # A plan for machines of one rank does badly on machines of 8.
    apart = recommender(64, topology=Topology(1))
    assert (
        recommender(64, placement=apart, topology=Topology(8)).estimate().step
        > 2 * plan.estimate().step
    )
    assert recommender(64, placement=plan).estimate() == plan.estimate()
    assert recommender(1).estimate()[1:] == (0, 0, 0)


def test_columns_are_cut_only_for_an_optimizer_that_allows_it():
    options = {"mode": "sum", "lookups": {"wide": 20}, "batch_size": 8192}
    for optimizer in (None, optim.RowwiseAdagrad, optim.RowwiseAdam, optim.Adam):
        plan = ShardingPlan({"wide": (10**6, 1024)}, 8, optimizer=optimizer, **options)
        assert (plan["wide"].kind == "column_wise") == (optimizer is optim.Adam)


@pytest.mark.parametrize(
    ("optimizer", "floats"),
    [
        (optim.SGD, 0),
        (partial(optim.SGD, lr=1, momentum=0.9), 16),
        (optim.RowwiseAdagrad, 1),
        (optim.Adam, 32),
    ],
)
def test_the_optimizers_state_counts_as_memory(optimizer, floats):
    options = {"mode": "sum", "optimizer": optimizer, "dtype": torch.float16}
    share = 2 * 100_000 * (16 * 2 + floats * 4)
    assert ShardingPlan(EQUAL, 4, memory=share, **options).bytes_by_rank() == [share] * 4
    with pytest.raises(ValueError, match="with no table left to cut"):
        ShardingPlan(EQUAL, 4, memory=share - 1, **options)


def test_it_plans_around_overrides():
    fixed = {"t0": Placement("table_wise", 3), "t1": Placement("table_wise", [3]), "t2": "row_wise"}
    plan = ShardingPlan(EQUAL, 4, mode="sum", placement=fixed, skew=0, batch_size=65536)
    assert [name for name in plan if 3 in plan[name].ranks] == ["t0", "t1", "t2"]
    assert plan["t2"] == Placement("row_wise", range(4))
    assert ShardingPlan(EQUAL, 4, mode="sum", placement=plan) == plan


@pytest.mark.parametrize("mode", ["sum", "max", "concat"])
def test_tables_are_cut_until_they_fit(mode):
    tables, size = dict(list(EQUAL.items())[:5]), 100_000 * 16 * 4
    plan = ShardingPlan(tables, 4, mode=mode, memory=1.3 * size)
    assert plan.bytes_by_rank() == [1.25 * size] * 4
    assert "column_wise" not in kinds(plan).values()


def plans_by_hand(tables, lookups, size, batch):
    order, local = sorted(tables, key=lambda name: (tables[name][1], -lookups[name])), min(size, 8)
    dealt = {name: BAGS("table_wise", n % size) for n, name in enumerate(order)}
    yield dealt
    yield dealt | {name: "replicated" for name in tables if tables[name][0] < batch}
    yield from ("table_wise", BAGS("row_wise"), ROWS("row_wise"))
    machines = [range(first, first + local) for first in range(0, size, local)]
    yield {name: BAGS("row_wise", machines[n % len(machines)]) for n, name in enumerate(order)}


@pytest.mark.parametrize("seed", range(20))
def test_no_simple_plan_is_much_better_and_no_rank_holds_much_more_than_its_share(seed):
    draw = random.Random(seed)
    size, batch = draw.choice([2, 3, 8, 16, 64]), draw.choice([256, 4096])
    widths = draw.choice([[128], [16, 64], [8, 32, 128, 512]])
    count = draw.choice([1, 3, 10, 30, 100])
    tables = {f"t{i}": (int(10 ** draw.uniform(1, 7.5)), draw.choice(widths)) for i in range(count)}
    lookups = {name: draw.choice([1, 1, 3, 20, 100]) for name in tables}
    make = partial(ShardingPlan, tables, size, mode="sum", lookups=lookups, batch_size=batch)
    share = sum(4 * rows * width for rows, width in tables.values()) / size
    assert max(make().bytes_by_rank()) <= share + 2**32
    best = min(
        make(placement=own).estimate().step for own in plans_by_hand(tables, lookups, size, batch)
    )
    assert make(memory=1e15).estimate().step <= 1.15 * best


@pytest.mark.parametrize("skew", [0, 0.8, 1.3])
@pytest.mark.parametrize(("rows", "draws"), [(7, 5), (1000, 3000), (100_000, 20_000)])
def test_the_number_of_distinct_ids(rows, draws, skew):
    chances = torch.arange(1, rows + 1, dtype=torch.float64) ** -skew
    exact = (1 - (1 - chances / chances.sum()) ** draws).sum()
    assert distinct_rows(rows, draws, skew) == pytest.approx(float(exact), rel=0.01)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"placement": "rowwise"}, ValueError, "kind is 'rowwise', expected one of table_wise"),
        ({"placement": {"x": "row_wise"}}, ValueError, "placement names 'x'"),
        ({"placement": Placement("table_wise", 4)}, ValueError, "but there are 4 ranks"),
        ({"placement": Placement("table_wise", -1)}, ValueError, "but there are 4 ranks"),
        ({"placement": Placement("replicated", [0, 1])}, ValueError, "expected all 4 in order"),
        ({"placement": Placement("column_wise", range(4))}, ValueError, "6 columns fill only 3"),
        ({"placement": BAGS("row_wise"), "mode": "max"}, ValueError, "exchange must be 'rows'"),
        ({"mode": {"t": "concat"}}, ValueError, "mode"),
        ({"skew": -1}, ValueError, "skew is -1"),
        ({"optimizer": torch.optim.SGD}, TypeError, "expected a class from cuembed.torch.optim"),
        ({"topology": 8}, TypeError, "expected a Topology"),
        ({"topology": Topology(3)}, ValueError, "4 ranks do not fill machines of 3"),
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


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(Placement, "row_wise", exchange="ids"), "expected 'bags', 'rows' or None"),
        (partial(ROWS, "replicated"), "the exchange of replicated is 'rows'"),
        (partial(Topology, 0), "ranks_per_machine is 0"),
        (partial(Topology, between=0), "between is 0"),
        (partial(Topology, latency=-1), "latency is -1"),
    ],
)
def test_bad_exchanges_and_topologies_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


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
