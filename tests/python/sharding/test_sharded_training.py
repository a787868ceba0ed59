"""Sharded tables give, and learn, what one process does on all the ranks' batches."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.sharding.sharded import (
    BAGS,
    FEATURES,
    MODES,
    ONE_RANK,
    OPTIMIZERS,
    PLACEMENTS,
    ROWS,
    TABLES,
    assert_same_tables,
    draw,
    loss_of,
    part_of,
    sharded,
    single,
    step_sharded,
    step_single,
)
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cuembed.init import Normal
from cuembed.torch import (
    EmbeddingBagCollection,
    KeyedBags,
    Placement,
    ShardedEmbeddingBagCollection,
    ShardingPlan,
    TableConfig,
    Topology,
    optim,
)
from cuembed.torch._sharding.peers import Peers


def train_both(
    device,
    placement,
    rule="adam",
    weighted=False,
    mode=MODES,
    frozen=(),
    topology=None,
    steps=5,
    **drawing,
):
    ours, alone = sharded(device, placement, mode, topology=topology), single(device, mode)
    for name in frozen:
        ours.embedding_bags[name].requires_grad_(False)
        alone.embedding_bags[name].requires_grad_(False)
    own_optimizer, optimizer = (OPTIMIZERS[rule](m.parameters()) for m in (ours, alone))
    for step in range(steps):
        batch_of = partial(draw, device, step=step, weighted=weighted, **drawing)
        with torch.inference_mode():
            found, expected = (m(batch_of(dist.get_rank())) for m in (ours, alone))
        assert_close(found.to_dict(), expected.to_dict(), rtol=1e-5, atol=1e-5)
        step_sharded(ours, own_optimizer, batch_of)
        step_single(alone, optimizer, batch_of)
        assert_same_tables(ours, alone)
    return ours.plan.explain()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_it_trains_as_one_process(ranks, placement):
    ranks.run(train_both, placement, "adam", True)


@pytest.mark.parametrize(
    "placement",
    [
        "table_wise",
        "row_wise",
        "replicated",
        {"users": "table_wise", "films": "row_wise", "few": "replicated"},
        ROWS("row_wise"),
    ],
    ids=["table_wise", "row_wise", "replicated", "mixed", "distinct"],
)
def test_a_rule_that_needs_whole_rows(few_ranks, placement):
    few_ranks.run(train_both, placement, "rowwise")


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "ftrl"])
def test_the_other_rules(few_ranks, rule):
    few_ranks.run(train_both, "mixed", rule)


def test_state_for_both_elements_and_rows(few_ranks):
    placement = {"users": "table_wise", "films": "row_wise", "few": "replicated"}
    few_ranks.run(train_both, placement, "rowwise_adam")


@pytest.mark.parametrize("placement", ["table_wise", "column_wise", "replicated", "distinct"])
def test_max(few_ranks, placement):
    few_ranks.run(partial(train_both, mode="max"), placement)


def train_equal_rows(device, placement):
    ours, alone = sharded(device, placement, "max"), single(device, "max")
    for model, step in ((ours, step_sharded), (alone, step_single)):
        for table in model.parameters():
            nn.init.ones_(table)
        step(model, optim.SGD(model.parameters(), 0.1), partial(draw, device, step=0))
    assert_same_tables(ours, alone)


@pytest.mark.parametrize("placement", ["replicated", "distinct"])
def test_the_first_of_equal_rows_is_the_maximum(few_ranks, placement):
    few_ranks.run(train_equal_rows, placement)


def test_the_planners_own_choice(ranks):
    ranks.run(train_both, None, "rowwise", True)


def test_rows_on_some_of_the_ranks(few_ranks):
    some = [few_ranks.size - 1, 0][: few_ranks.size]
    few_ranks.run(train_both, {"films": BAGS("row_wise", some), "tags": ROWS("row_wise", some)})


@pytest.mark.parametrize(("rule", "weighted"), [("rowwise", False), ("adam", True)])
@pytest.mark.parametrize(
    "group", ["gloo-cpu-4", pytest.param("gloo-cuda-4", marks=pytest.mark.gpu)]
)
def test_sums_that_are_added_up_in_each_machine(ranks_of, group, rule, weighted):
    machines = {"films": range(4), "users": [3, 2], "tags": [0, 1], "few": [1, 2]}
    placement = {name: BAGS("row_wise", own) for name, own in machines.items()}
    in_pairs = partial(train_both, topology=Topology(2))
    for text in ranks_of(group).run(in_pairs, placement, rule, weighted):
        assert text.count("summed in each machine") == 3
    ranks_of(group).run(partial(in_pairs, steps=1, size=0), placement, rule, weighted)


def exchange_with_itself(device, placement):
    with mock.patch.object(Peers, "is_alone", lambda _: False):
        train_both(device, placement, weighted=True)
        compare_weights_gradient(device, placement, False)


@pytest.mark.parametrize("placement", ["mixed", "distinct"])
@pytest.mark.parametrize("group", ONE_RANK)
def test_one_rank_trains_through_the_exchanges(ranks_of, group, placement):
    """Only this runs NCCL's all-to-alls where there is just one GPU."""
    ranks_of(group).run(exchange_with_itself, placement)


@pytest.mark.parametrize("group", ONE_RANK)
def test_one_rank_trains_and_moves_without_exchanges(ranks_of, group):
    ranks_of(group).run(train_both, "mixed", "adam", True)
    ranks_of(group).run(train_beside_ddp, "mixed")
    ranks_of(group).run(convert_and_train)


def test_ranks_that_hold_nothing(few_ranks):
    few_ranks.run(train_both, Placement("table_wise", few_ranks.size - 1), "adam", True)


def test_columns_in_another_order_of_ranks(few_ranks):
    few_ranks.run(train_both, {"films": Placement("column_wise", reversed(range(few_ranks.size)))})


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_no_rank_has_an_index(few_ranks, placement):
    few_ranks.run(partial(train_both, steps=2, longest=0), placement)
    few_ranks.run(partial(train_both, steps=2, size=0, weighted=True), placement)


def test_long_bags_and_large_batches(few_ranks):
    few_ranks.run(partial(compare_forward, size=3000, longest=40))
    few_ranks.run(partial(compare_forward, size=2, longest=20_000))


def compare_forward(device, **drawing):
    batch = draw(device, dist.get_rank(), 0, weighted=True, **drawing)
    found, expected = (
        m(batch).values()
        for m in (
            sharded(device, "mixed", dtype=torch.float64),
            single(device, dtype=torch.float64),
        )
    )
    assert_close(found, expected, rtol=1e-11, atol=1e-11)


def test_other_keys_in_another_order(few_ranks):
    keys = ("unused", *reversed(FEATURES), "also unused")
    few_ranks.run(partial(train_both, keys=keys, weighted=True), "mixed")


@pytest.mark.parametrize("frozen", [["films"], ["few", "tags"]])
@pytest.mark.parametrize("placement", ["mixed", "replicated"])
def test_frozen_tables(few_ranks, placement, frozen):
    few_ranks.run(partial(train_both, frozen=frozen), placement)


def freeze_before_backward(device):
    ours = sharded(device, "row_wise")
    optimizer, tables = optim.SGD(ours.parameters(), 0.1), list(ours.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss = loss_of(ours(draw(device, dist.get_rank(), step)))
        tables[0].requires_grad_(step < 2)
        loss.backward()
    assert tables[0].grad is None and tables[1].grad is not None


def test_a_table_that_is_frozen_before_backward_gets_no_gradient(few_ranks):
    few_ranks.run(freeze_before_backward)


def mean_over_two_shards(device, exchange):
    table = torch.arange(1.0, 7.0)[:, None]
    ours = ShardedEmbeddingBagCollection(
        {"t": table}, mode="mean", placement=exchange("row_wise"), device=device
    )
    optimizer = optim.SGD(ours.parameters(), lr=1)
    out = ours(KeyedBags(["t"], *(torch.tensor(x, device=device) for x in ([0, 2, 4], [0, 3]))))
    out["t"].sum().backward()
    optimizer.step()
    return out["t"].item(), ours.embedding_bags["t"].weight.flatten().tolist()


@pytest.mark.parametrize("exchange", [BAGS, ROWS], ids=["bags", "rows"])
def test_a_mean_over_shards_divides_by_the_whole_bag(ranks, exchange):
    means, parts = zip(*ranks.run(mean_over_two_shards, exchange), strict=True)
    assert means == (3,) * ranks.size
    rows = [number for part in parts for number in part]
    assert rows == pytest.approx([1 - 1 / 3, 2, 3 - 1 / 3, 4, 5 - 1 / 3, 6])


def parts_of_a_half_sum(device, exchange):
    # Each shard's sum is past float16, and so is the whole sum of the mean.
    table = torch.tensor([[60000.0]] * 3 + [[-60000.0]] * 2 + [[0.0]], dtype=torch.float16)
    ours = ShardedEmbeddingBagCollection(
        {"sum": table, "mean": table.abs()},
        mode={"sum": "sum", "mean": "mean"},
        placement=exchange("row_wise"),
        device=device,
    )
    arrays = ([0, 1, 2, 3, 4] * 2, [0, 5, 10])
    out = ours(KeyedBags(["sum", "mean"], *(torch.tensor(x, device=device) for x in arrays)))
    return out.values().dtype, out.values().tolist()


@pytest.mark.parametrize("exchange", [BAGS, ROWS], ids=["bags", "rows"])
def test_parts_of_a_sum_are_not_rounded(ranks, exchange):
    assert (
        ranks.run(parts_of_a_half_sum, exchange) == [(torch.float16, [[60000, 60000]])] * ranks.size
    )


def train_in_16_bits(device, placement, dtype):
    ours, alone = sharded(device, placement, dtype=dtype), single(device, dtype=dtype)
    for model, step in ((ours, step_sharded), (alone, step_single)):
        optimizer = optim.SGD(model.parameters(), 0.1, stochastic_rounding=False)
        step(model, optimizer, partial(draw, device, step=0))
    assert_same_tables(ours, alone, rtol=2 * torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps)
    optimizer = optim.Adam(ours.parameters(), 0.01)
    for step in range(5):
        step_sharded(ours, optimizer, partial(draw, device, step=step))
    return [
        ours.embedding_bags[name].weight.tolist()
        for name in TABLES
        if ours.plan[name].kind == "replicated"
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("placement", ["mixed", "table_wise", "replicated", "distinct"])
def test_16_bit_tables_train_and_their_replicas_stay_equal(few_ranks, placement, dtype):
    first, *others = few_ranks.run(train_in_16_bits, placement, dtype)
    assert all(replicas == first for replicas in others)


def compare_weights_gradient(device, placement, is_frozen):
    ours, alone = sharded(device, placement), single(device)
    optimizer = optim.SGD(ours.requires_grad_(not is_frozen).parameters(), 0.1)
    rank, found = dist.get_rank(), []
    for model in (ours, alone):
        # The first rank's weights want a gradient, the second's do not, and the others have none.
        batch = draw(device, rank, 0, weighted=rank < 2)
        if rank == 0:
            weights = batch.weights_or_none()
            weights[: batch.offsets()[2]] = 0  # means of no weight
            weights.requires_grad_()
        loss = loss_of(model(batch))
        loss.backward()
        found.append((loss, weights.grad if rank == 0 else None))
    assert_close(*found, rtol=1e-4, atol=1e-5)
    optimizer.step()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_weights_get_their_own_ranks_gradient(few_ranks, placement):
    few_ranks.run(compare_weights_gradient, placement, False)


def test_weights_get_a_gradient_through_frozen_tables(few_ranks):
    few_ranks.run(compare_weights_gradient, "mixed", True)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        width = sum(TABLES[table][1] for table in FEATURES.values())
        self.layers = nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 1))
        self.gates = nn.Parameter(torch.rand(50) + 0.5)

    def forward(self, tables, batch):
        """Has parameters both before and after the tables."""
        gated = KeyedBags(batch.keys(), batch.values(), batch.offsets(), self.gates[batch.values()])
        return self.layers(tables(gated).values()).square().sum()


def train_beside_ddp(device, placement):
    ours, alone, size = sharded(device, placement), single(device), dist.get_world_size()
    dense, own_dense = Dense().to(device), Dense().to(device)
    own_dense.load_state_dict(dense.state_dict())
    wrapped = DistributedDataParallel(own_dense, bucket_cap_mb=1e-5)
    optimizers = [optim.SGD(m.parameters(), 0.05) for m in (ours, alone)]
    optimizers += [torch.optim.SGD(m.parameters(), 0.01) for m in (own_dense, dense)]
    for step in range(5):
        batches = [draw(device, rank, step) for rank in range(size)]
        wrapped(ours, batches[dist.get_rank()]).backward()
        (sum(dense(alone, batch) for batch in batches) / size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_tables(ours, alone)
    assert_close(own_dense.state_dict(), dense.state_dict())


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_beside_distributed_data_parallel(few_ranks, placement):
    few_ranks.run(train_beside_ddp, placement)


def accumulate(device, way):
    ours, alone, size = sharded(device, "mixed"), single(device), dist.get_world_size()
    own_optimizer, optimizer = (OPTIMIZERS["adam"](m.parameters()) for m in (ours, alone))
    steps = (0, 0) if way == "retained" else (0, 2)
    first, second = (draw(device, dist.get_rank(), step) for step in steps)
    if way == "two passes":
        loss_of(ours(first)).backward()
        loss_of(ours(second)).backward()
    elif way == "retained":
        loss = loss_of(ours(first))
        loss.backward(retain_graph=True)
        loss.backward()
    else:

        def both():
            return loss_of(ours(first)) + loss_of(ours(second))

        ways = {
            "one pass": both,
            "recomputed": partial(checkpoint, both, use_reentrant=False),
            "compiled": torch.compile(both, backend="aot_eager"),
        }
        ways[way]().backward()
    losses = [loss_of(alone(draw(device, rank, step))) for rank in range(size) for step in steps]
    (sum(losses) / size).backward()
    own_optimizer.step()
    optimizer.step()
    assert_same_tables(ours, alone)


@pytest.mark.parametrize("way", ["two passes", "one pass", "retained", "recomputed", "compiled"])
def test_two_lookups_make_one_update(few_ranks, way):
    few_ranks.run(accumulate, way)


def step_in_backward(device):
    ours, alone = sharded(device, "mixed"), single(device)
    _apply_optimizer_in_backward(optim.SGD, ours.parameters(), {"lr": 0.1})
    optimizer = optim.SGD(alone.parameters(), lr=0.1)
    for step in range(2):
        loss_of(ours(draw(device, dist.get_rank(), step))).backward()
        step_single(alone, optimizer, partial(draw, device, step=step))
    assert_same_tables(ours, alone)


def test_an_optimizer_can_be_applied_in_backward(few_ranks):
    few_ranks.run(step_in_backward)


def compare_returned_gradients(device):
    ours, alone, size = sharded(device, "mixed"), single(device), dist.get_world_size()
    loss = loss_of(ours(draw(device, dist.get_rank(), 0)))
    found = torch.autograd.grad(loss, list(ours.parameters()), materialize_grads=True)
    loss = sum(loss_of(alone(draw(device, rank, 0))) for rank in range(size)) / size
    expected = torch.autograd.grad(loss, list(alone.parameters()))
    assert_close(found, [part_of(g, ours, name) for g, name in zip(expected, TABLES, strict=True)])
    assert all(table.grad is None for table in ours.parameters())


def test_autograd_grad_returns_each_ranks_part(few_ranks):
    few_ranks.run(compare_returned_gradients)


def look_up_in_a_group(device):
    members = [0, 2]
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        with pytest.raises(ValueError, match="not in process_group"):
            sharded(device, "mixed", process_group=group)
        return None
    ours, batch = sharded(device, "mixed", process_group=group), draw(device, dist.get_rank(), 0)
    assert_close(ours(batch).values(), single(device)(batch).values())
    return ours.state_dict()["embedding_bags.films.weight"].device_mesh.mesh.tolist()


def test_a_group_of_some_ranks(ranks_of):
    assert ranks_of("gloo-cpu-3").run(look_up_in_a_group) == [[0, 2], None, [0, 2]]


def convert_and_train(device):
    ours, alone = sharded("cpu", "mixed"), single(device, dtype=torch.float32).double()
    ours(draw("cpu", 0, 0))
    ours.to(device, torch.float64)
    for model, step in ((ours, step_sharded), (alone, step_single)):
        step(model, optim.SGD(model.parameters(), 0.1), partial(draw, device, step=0))
    assert_same_tables(ours, alone)


def test_it_moves_to_another_type_and_device(few_ranks):
    few_ranks.run(convert_and_train)


def train_declared_tables(device, placement):
    tables = {"items": TableConfig(41, 7, init=Normal(2)), "user.id": (30, 4)}
    features = {"user": ["items", "user.id"], "tag": "user.id"}
    options = {"mode": {"user@items": "mean", "user.id": "sum"}, "features": features}
    options |= {"is_weighted": False, "device": device}
    torch.manual_seed(3)
    ours = ShardedEmbeddingBagCollection(tables, placement=placement, **options)
    torch.manual_seed(3)
    alone = EmbeddingBagCollection(tables, **options)
    assert_same_tables(ours, alone, rtol=0, atol=0)
    ours.load_state_dict(ours.state_dict())

    def batch_of(rank):
        bags = draw(device, rank, 0, weighted=True)
        bags.values().remainder_(30)
        return bags

    assert_close(*(m(batch_of(dist.get_rank())).to_dict() for m in (ours, alone)))
    step_sharded(ours, optim.SGD(ours.parameters(), 0.1), batch_of)
    step_single(alone, optim.SGD(alone.parameters(), 0.1), batch_of)
    assert_same_tables(ours, alone)


@pytest.mark.parametrize("placement", ["table_wise", "row_wise", "column_wise", "replicated"])
def test_declared_tables_start_and_train_as_in_one_process(few_ranks, placement):
    few_ranks.run(train_declared_tables, placement)


@pytest.mark.parametrize(
    ("table", "mode", "message"),
    [
        (TableConfig(4, 2, padding_idx=0), "sum", "has a padding_idx"),
        (TableConfig(4, 2, dtype=torch.float16), "sum", "float16 and torch.float32"),
        ((4, 2), {"f": "sum", "g": "mean", "b": "sum"}, "modes 'sum' and 'mean'"),
    ],
)
def test_declarations_that_a_sharded_table_cannot_have(table, mode, message):
    features = {"f": "a", "g": "a", "h": "b"}
    with pytest.raises((NotImplementedError, TypeError), match=message):
        ShardingPlan({"a": table, "b": (4, 2)}, 2, mode=mode, features=features)


def ignore_an_unread_key(device, placement):
    ours, alone = sharded(device, placement), single(device)
    bags = draw(device, dist.get_rank(), 0, 4, weighted=True, keys=["other", *list(FEATURES)[::-1]])
    unread = bags.length_per_key()[0]
    bags.values()[:unread] = torch.arange(unread, device=device) * 10**12 - 5
    weights = bags.weights_or_none().requires_grad_()
    results = [model.requires_grad_(False)(bags) for model in (ours, alone)]
    assert_close(*(own.to_dict() for own in results))
    assert_close(*(torch.autograd.grad(loss_of(own), weights) for own in results))


@pytest.mark.parametrize("placement", ["table_wise", "mixed"])
def test_the_indices_of_an_unread_key_may_be_anything(few_ranks, placement):
    few_ranks.run(ignore_an_unread_key, placement)
