"""Sharded tables and their optimizers through torch.distributed.checkpoint."""

from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.sharding.sharded import (
    FEATURES,
    OPTIMIZERS,
    PLACEMENTS,
    TABLES,
    assert_same_tables,
    draw,
    sharded,
    single,
    step_sharded,
    step_single,
)
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from cuembed import DynamicTable
from cuembed.torch import Embedding, KeyedBags, ShardedEmbeddingBagCollection, quantize_tables
from cuembed.torch._sharding import resharding
from cuembed.torch._sharding.step import channel

# No columns are cut, so that it serves row-wise Adagrad too.
BY_ROWS = {"users": "table_wise", "films": "row_wise", "few": "replicated", "tags": "table_wise"}


def with_optimizer(model, rule):
    return {"model": model, "optimizer": OPTIMIZERS[rule](model.parameters())}


def train(state, step, device, steps):
    for number in steps:
        step(state["model"], state["optimizer"], partial(draw, device, step=number))


def train_and_save(device, placement, rule, folder):
    state = with_optimizer(sharded(device, placement), rule)
    train(state, step_sharded, device, range(3))
    state["optimizer"].param_groups[0]["lr"] /= 2
    dcp.save(state, checkpoint_id=folder)


def resume(device, placement, rule, folder, earlier_ranks):
    expected = with_optimizer(single(device), rule)
    train(expected, partial(step_single, ranks=earlier_ranks), device, range(3))
    expected["optimizer"].param_groups[0]["lr"] /= 2
    state = with_optimizer(sharded(device, placement), rule)
    dcp.load(state, checkpoint_id=folder)
    assert_same_tables(state["model"], expected["model"])
    train(state, step_sharded, device, range(3, 6))
    train(expected, step_single, device, range(3, 6))
    assert_same_tables(state["model"], expected["model"])


@pytest.mark.parametrize(
    ("before", "after"),
    [*pairwise([*PLACEMENTS, "table_wise"]), *pairwise(["column_wise", *reversed(PLACEMENTS)])],
)
def test_four_ranks_resume_on_two(ranks_of, before, after, tmp_path):
    ranks_of("gloo-cpu-4").run(train_and_save, before, "adam", tmp_path)
    ranks_of("gloo-cpu-2").run(resume, after, "adam", tmp_path, 4)


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_every_rules_state_changes_its_world_size(ranks_of, few_ranks, rule, tmp_path):
    other = ranks_of("gloo-cpu-2" if few_ranks.size == 3 else "gloo-cpu-3")
    few_ranks.run(train_and_save, BY_ROWS, rule, tmp_path / "there")
    other.run(resume, "row_wise", rule, tmp_path / "there", few_ranks.size)
    other.run(train_and_save, "row_wise", rule, tmp_path / "back")
    few_ranks.run(resume, BY_ROWS, rule, tmp_path / "back", other.size)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_process_reads_the_tables(few_ranks, tmp_path):
    few_ranks.run(train_and_save, "mixed", "adam", tmp_path)
    alone, expected = single("cpu"), with_optimizer(single("cpu"), "adam")
    train(expected, partial(step_single, ranks=few_ranks.size), "cpu", range(3))
    dcp.load({"model": alone}, checkpoint_id=tmp_path, no_dist=True)
    assert_close(alone.state_dict(), expected["model"].state_dict(), rtol=1e-5, atol=1e-5)


def resume_with_the_same_bits(device, way, folder):
    first, second = (
        with_optimizer(sharded(device, "mixed", dtype=torch.bfloat16), "adam") for _ in range(2)
    )
    train(first, step_sharded, device, range(3))

    def by_name(state):
        return dict(zip(state, get_state_dict(*state.values()), strict=True))

    if way == "in the background":
        saving = dcp.async_save(first, checkpoint_id=folder, process_group=dist.new_group())
    else:
        dcp.save(by_name(first) if way == "by name" else first, checkpoint_id=folder)
    train(first, step_sharded, device, range(3, 6))
    if way == "in the background":
        saving.result()
    if way == "by name":
        loaded = by_name(second)
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(
            *second.values(), model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    else:
        dcp.load(second, checkpoint_id=folder)
    train(second, step_sharded, device, range(3, 6))
    assert_close(*(list(state["model"].parameters()) for state in (first, second)), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["plainly", "in the background", "by name"])
def test_it_resumes_with_the_same_bits(few_ranks, way, tmp_path):
    few_ranks.run(resume_with_the_same_bits, way, tmp_path)


def load_in_place(device, folder):
    state = with_optimizer(sharded(device, "mixed"), "adam")

    def addresses():
        states = state["optimizer"].state_dict()["state"]
        return {key: one["exp_avg"].to_local().data_ptr() for key, one in states.items()}

    before = addresses()
    dcp.load(state, checkpoint_id=folder)
    train(state, step_sharded, device, [0])
    assert addresses() == before


def test_resuming_makes_no_second_copy_of_the_state(few_ranks, tmp_path):
    few_ranks.run(train_and_save, "row_wise", "adam", tmp_path)
    few_ranks.run(load_in_place, tmp_path)


def bind_for_state_dicts(device):
    state = with_optimizer(sharded(device, "row_wise"), "adam")
    train(state, step_sharded, device, [0])
    for dtype in (torch.float64, torch.float32):
        with mock.patch.object(channel, "bind", wraps=channel.bind) as bind:
            state["model"].to(dtype)
            state["optimizer"].state_dict()
            state["optimizer"].state_dict()
        # The tables of each width are one table set.
        assert bind.call_count == len({width for _, width in TABLES.values()})


def test_a_state_dict_binds_the_tables_once_and_again_when_they_have_moved(few_ranks):
    few_ranks.run(bind_for_state_dicts)


def resume_with_a_frozen_table(device, folder):
    expected, first, second = (
        with_optimizer(model, "adam")
        for model in (single(device), sharded(device, "table_wise"), sharded(device, "row_wise"))
    )

    def freeze_films(is_frozen):
        for state in (expected, first, second):
            state["model"].embedding_bags["films"].requires_grad_(not is_frozen)

    for number in range(4):
        freeze_films(number >= 2)
        train(expected, step_single, device, [number])
        train(first, step_sharded, device, [number])
    dcp.save(first, checkpoint_id=folder)
    dcp.load(second, checkpoint_id=folder)
    freeze_films(False)
    train(expected, step_single, device, [4, 5])
    train(second, step_sharded, device, [4, 5])
    assert_same_tables(second["model"], expected["model"])


def test_a_frozen_table_keeps_its_state_and_its_own_step_count(few_ranks, tmp_path):
    few_ranks.run(resume_with_a_frozen_table, tmp_path)


def load_whole_tensors(device):
    expected = with_optimizer(single(device), "adam")
    train(expected, step_single, device, range(3))
    state = with_optimizer(sharded(device, "mixed"), "adam")
    for name, own in state.items():
        own.load_state_dict(expected[name].state_dict())
    train(state, step_sharded, device, [3])
    train(expected, step_single, device, [3])
    assert_same_tables(state["model"], expected["model"])


def test_the_state_of_an_unsharded_collection_loads(few_ranks):
    few_ranks.run(load_whole_tensors)


def resume_from_own_files(device, placements, rule, folder):
    expected = with_optimizer(single(device), rule)
    for number, placement in enumerate(placements):
        path = folder / f"{dist.get_rank()}.pt"
        state = with_optimizer(sharded(device, placement), rule)
        # Small blocks make each shard travel in several.
        with mock.patch.object(resharding, "_BLOCK", 50):
            for name, saved in torch.load(path, weights_only=False).items() if number else ():
                state[name].load_state_dict(saved)
        train(state, step_sharded, device, [number])
        train(expected, step_single, device, [number])
        assert_same_tables(state["model"], expected["model"])
        torch.save({name: own.state_dict() for name, own in state.items()}, path)


@pytest.mark.parametrize(
    ("rule", "placements"),
    [
        ("adam", [*PLACEMENTS, "column_wise", "row_wise", "table_wise", "column_wise"]),
        ("rowwise", ["row_wise", BY_ROWS, "replicated", "table_wise", "row_wise"]),
    ],
)
def test_each_ranks_own_file_loads_under_another_placement(few_ranks, rule, placements, tmp_path):
    few_ranks.run(resume_from_own_files, placements, rule, tmp_path)


def load_the_first_ranks_file(device, path):
    saved = sharded(device, "row_wise").state_dict()
    if dist.get_rank() == 0:
        torch.save(saved, path)
    dist.barrier()
    ours = sharded(device, "column_wise")
    with pytest.raises((ValueError, RuntimeError), match="another rank's shard of table 'users'"):
        ours.load_state_dict(torch.load(path, weights_only=False))
    assert_same_tables(ours, single(device))


def test_one_ranks_file_of_another_placement_is_refused_on_all(few_ranks, tmp_path):
    few_ranks.run(load_the_first_ranks_file, tmp_path / "first.pt")


def load_with_fewer_ranks(device, folder):
    path = folder / f"{dist.get_rank()}.pt"
    ours = sharded(device, "row_wise")
    if dist.get_world_size() == 3:
        return torch.save(ours.state_dict(), path)
    with pytest.raises(ValueError, match="'users' was sharded in another way, or over other ranks"):
        ours.load_state_dict(torch.load(path, weights_only=False))


def test_the_files_of_more_ranks_are_refused(ranks_of, tmp_path):
    for ranks in ("gloo-cpu-3", "gloo-cpu-2"):
        ranks_of(ranks).run(load_with_fewer_ranks, tmp_path)


def load_what_does_not_fit(device, folder):
    ours = sharded(device, "row_wise")
    own_parts = {name: table.detach() for name, table in ours.named_parameters()}
    with pytest.raises(ValueError, match=r"'users', expected the whole table's \(41, 8\)"):
        ours.load_state_dict(own_parts)
    assert_same_tables(ours, single(device))

    dcp.save({"model": ours}, checkpoint_id=folder)
    shapes = dict.fromkeys(ours.plan, (50, 8))
    other = ShardedEmbeddingBagCollection(shapes, mode="sum", features=FEATURES, device=device)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"model": other}, checkpoint_id=folder)


def test_what_does_not_fit_is_refused(few_ranks, tmp_path):
    few_ranks.run(load_what_does_not_fit, tmp_path)


def dynamic(placement):
    declared = {"a": DynamicTable(4), "b": (9, 4)}
    tables = ShardedEmbeddingBagCollection(declared, mode="sum", placement=placement)
    return tables, OPTIMIZERS["adam"](tables.parameters())


def step_dynamic(tables, optimizer):
    found = tables(KeyedBags.from_dict({"a": list(range(20)), "b": [1] * 20})).values()
    found.cos().sub(found).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return found.tolist()


def resume_dynamic_tables(device, placement, folder):
    saved, options = dynamic(placement), StateDictOptions(flatten_optimizer_state_dict=True)
    step_dynamic(*saved)

    def wrapped(tables):
        return DistributedDataParallel(nn.ModuleList([tables, nn.Linear(1, 1)]))

    for name, wrap in {"bare": lambda tables: tables, "wrapped": wrapped}.items():
        tables, optimizer = dynamic(placement)
        pairs = (wrap(saved[0]), saved[1]), (wrap(tables), optimizer)
        stored, state = (
            dict(zip("mo", get_state_dict(*pair, options=options), strict=True)) for pair in pairs
        )
        dcp.save(stored, checkpoint_id=folder / name)
        dcp.load(state, checkpoint_id=folder / name)
        set_state_dict(
            *pairs[1], model_state_dict=state["m"], optim_state_dict=state["o"], options=options
        )
        for _ in range(2):
            assert step_dynamic(tables, optimizer) == step_dynamic(*saved)
    dcp_to_torch_save(folder / "wrapped", file := folder / f"{dist.get_rank()}.pt")
    whole = torch.load(file)["m"]
    assert sum(len(own) for key, own in whole.items() if key.endswith(".ids")) == 20


@pytest.mark.parametrize("placement", ["row_wise", "table_wise"])
def test_dynamic_tables_resume_by_flat_names(ranks_of, placement, tmp_path):
    ranks_of("gloo-cpu-2").run(resume_dynamic_tables, placement, tmp_path)


def load_from_the_first_rank(device):
    def new(value):
        table = DynamicTable(8)
        table.assign([7], torch.full((1, 8), value))
        rows = torch.full((9, 8), value)
        model = nn.ModuleList(map(Embedding.from_pretrained, (table, rows)))
        return quantize_tables(model, {"1": "int8"})

    model, state = new(0.0), {} if dist.get_rank() else get_model_state_dict(new(3.0))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(torch.compile(model), state, options=options)
    assert [own(torch.tensor([7])).unique().item() for own in model] == [3, 3]


def test_the_first_rank_broadcasts_dynamic_and_quantized_tables(ranks_of):
    ranks_of("gloo-cpu-2").run(load_from_the_first_rank)
