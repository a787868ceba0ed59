"""`save` and `load` with PyTorch's modules and the fused optimizers."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from support.runtime.programs import run_python
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import cuembed
import cuembed.torch as ct
from cuembed.torch import optim

SHAPES = {"user": (20, 8), "item": (9, 8)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


class Model(nn.Module):
    def __init__(self, device, dtype=torch.float32, rows=11, cached=False):
        super().__init__()
        self.pooled = ct.EmbeddingBagCollection(SHAPES, mode="sum", device=device, dtype=dtype)
        self.unpooled = ct.EmbeddingCollection(SHAPES, device=device, dtype=dtype)
        table = torch.randn(rows, 8, dtype=dtype)
        table = cuembed.CachedTable(table, 4, device) if cached else table.to(device)
        self.rare = ct.Embedding.from_pretrained(table, freeze=False)
        self.head = nn.Linear(8, 1, device=device)

    def forward(self, step):
        device = self.head.weight.device
        ids = torch.randint(9, (12,), generator=torch.Generator().manual_seed(step)).to(device)
        batch = ct.KeyedBags(list(SHAPES), ids, torch.arange(0, 13, 2, device=device))
        parts = [self.pooled(batch)["item"], self.pooled(batch)["user"]]
        parts += [own.values() for own in self.unpooled(batch).values()]
        # This table falls behind the others in its count of steps.
        parts += [self.rare(ids)] if step % 2 else []
        return self.head(torch.cat(parts).float()).square().mean()


def start(device, rule=optim.Adam, seed=0, **options):
    torch.manual_seed(seed)
    model = Model(device, **options)
    nn.init.ones_(model.head.weight), nn.init.ones_(model.head.bias)
    tables, others = optim.split_parameters(model)
    groups = [{"params": tables[:2]}, {"params": tables[2:], "seed": seed + 1}]
    return model, optim.Combined(rule(groups, 0.01, seed=seed), torch.optim.SGD(others, 0))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    return model, optimizer


def assert_same(found, expected):
    for part in (lambda run: run[0].state_dict(), lambda run: run[1].state_dict()["state"]):
        torch.testing.assert_close(part(found), part(expected), rtol=0, atol=0)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("rule", [optim.SGD, optim.Adam, optim.RowwiseAdagrad])
def test_a_resumed_model_has_the_bits_of_an_unbroken_one(pytorch, path, rule, cached):
    options = {"dtype": torch.bfloat16, "cached": cached}
    unbroken = train(*start(pytorch.device, rule, seed=5, **options), range(3))
    cuembed.save(path, *unbroken)
    resumed = train(*start(pytorch.device, rule, **options), [9])
    assert cuembed.load(path, *resumed) is None
    assert_same(train(*resumed, range(3, 6)), train(*unbroken, range(3, 6)))


def test_the_keys_are_the_state_dicts(path):
    model, optimizer = train(*start("cpu"), range(3))
    model.pooled = checkpoint_wrapper(model.pooled)
    cuembed.save(path, torch.compile(model), optimizer)
    found = safetensors.numpy.load_file(path)
    tables = {key: own for key, own in model.state_dict().items() if "head" not in key}
    assert {key for key in found if not key.startswith("__")} == set(tables)
    assert (found["__optimizer__.step"], found["__optimizer__.rare.weight.step"]) == (3, 1)
    expected = optimizer.state[model.rare.weight]["exp_avg"]
    np.testing.assert_array_equal(found["__optimizer__.rare.weight.exp_avg"], expected)

    plain = cuembed.TableSet(tables, mode="sum")
    with pytest.raises(ValueError, match=r"3 steps for .* and 1 for 'rare.weight'"):
        cuembed.load(path, plain, core := cuembed.optim.Adam(plain, 1))
    cuembed.load(path, plain, core, partial=True)
    assert int(core.state_dict()["step"]) == 3


def test_a_file_of_a_table_set_loads_into_a_collection(pytorch, path):
    tables = cuembed.TableSet({n: np.ones(s, np.float32) for n, s in SHAPES.items()}, mode="sum")
    core = cuembed.optim.SGD(tables, 0.5, momentum=0.9)
    core.apply({name: 2 * table for name, table in tables.tables.items()})
    cuembed.save(path, tables, core)
    module = ct.EmbeddingBagCollection(SHAPES, mode="sum", device=pytorch.device)
    cuembed.load(path, module, optimizer := optim.SGD(module.parameters(), momentum=0.9))
    for table in module.parameters():
        state = optimizer.state[table]
        assert not table.any() and (state["momentum_buffer"] == 2).all() and state["step"] == 1


def test_a_grown_table_keeps_its_rows_state(pytorch, path):
    old, new = train(*start(pytorch.device, seed=1), range(2)), start(pytorch.device, rows=15)
    added = new[0].rare.weight[11:].clone()
    cuembed.save(path, *old)
    assert cuembed.load(path, *new, partial=True).loaded["rare.weight"] == 11
    train(*old, range(2, 4)), train(*new, range(2, 4))
    assert torch.equal(new[0].rare.weight, torch.cat([old[0].rare.weight, added]))


def test_a_tied_table_is_stored_once_and_found_by_any_of_its_keys(path):
    model = nn.ModuleDict({"out": nn.Linear(4, 6), "a": nn.Embedding(6, 4)})
    model["b"], model["out"].weight = model["a"], model["a"].weight
    cuembed.save(path, model)
    assert list(safetensors.numpy.load_file(path)) == ["a.weight"]
    for value, key in enumerate(["b.weight", "out.weight"]):
        safetensors.numpy.save_file({key: np.full((6, 4), value, np.float32)}, path)
        cuembed.load(path, model)
        assert (model["a"].weight == value).all()


def test_a_frozen_table_has_no_state_until_a_file_brings_some(pytorch, path):
    def begin(frozen):
        module = ct.Embedding(6, 4, device=pytorch.device).requires_grad_(not frozen)
        return module, optim.Adagrad(module.parameters())

    cuembed.save(path, *begin(True))
    cuembed.load(path, *(run := begin(True)))
    assert not run[1].state
    module, optimizer = begin(False)
    module(pytorch.put([2])).sum().backward()
    optimizer.step()
    cuembed.save(path, module, optimizer)
    cuembed.load(path, *run)
    assert_same(run, (module, optimizer))


def test_parameters_may_come_in_a_dict(path):
    module = ct.Embedding.from_pretrained(cuembed.CachedTable(torch.ones(40, 2), 4, "cpu"), False)
    optimizer = optim.Adagrad(module.parameters())
    cuembed.save(path, {"words": module.weight}, optimizer)
    assert "__optimizer__.words.sum" in safetensors.numpy.load_file(path)


def test_a_plain_model_needs_no_import_and_brings_none_of_torchrec(path):
    code = (
        "import cuembed, sys, torch; bag = torch.nn.EmbeddingBag(3, 2); "
        f"cuembed.save({str(path)!r}, bag); cuembed.torch.convert(bag); print(*sys.modules)"
    )
    assert "torchrec" not in run_python("-c", code).split()
    assert list(safetensors.numpy.load_file(path)) == ["weight"]


def test_what_a_file_would_lose_is_refused(path):
    a, b = ct.Embedding(3, 2), ct.Embedding(3, 2)
    both = nn.Sequential(a, b)
    mixed = optim.Combined(optim.SGD(a.parameters()), torch.optim.Adam(b.parameters()))
    normed = nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2))
    for error, message, arguments in [
        (TypeError, "'1.weight' is updated by PyTorch's Adam", (both, mixed)),
        (TypeError, "optimizer has type torch.optim.adam.Adam", (b, mixed.optimizers[1])),
        (ValueError, "its 'parameter 0'.* not among those given", (b, mixed.optimizers[0])),
        (ValueError, "the Linear holds no embedding table", (nn.Linear(2, 2),)),
        (TypeError, "is computed", (normed,)),
    ]:
        with pytest.raises(error, match=f"^save: .*{message}"):
            cuembed.save(path, *arguments)
    assert not path.exists()


def test_a_new_quantized_model_takes_the_files_ids(pytorch, path):
    def served(ids):
        table = cuembed.DynamicTable(4, device=pytorch.device)
        table.assign(pytorch.put(ids, "int64"), torch.randn(len(ids), 4, device=pytorch.device))
        return ct.quantize_tables(ct.EmbeddingBagCollection({"a": table}, mode="sum"), "int8")

    saved, new = served([2**60, -7]), served([])
    batch = ct.KeyedBags.from_dict({"a": [[-7, 3], [2**60]]}).to(pytorch.device)
    assert not new(batch).values().any()
    cuembed.save(path, saved)
    cuembed.load(path, new)
    assert saved(batch).values().all()
    assert torch.equal(new(batch).values(), saved(batch).values())
    torch.testing.assert_close(new.state_dict(), saved.state_dict())


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_two_parameters_in_one_table_each_keep_their_state(pytorch, path, is_dynamic):
    def new_model():
        table = torch.ones(8, 2, device=pytorch.device)
        table = cuembed.DynamicTable(2, device=pytorch.device) if is_dynamic else table
        return nn.ModuleList(ct.Embedding.from_pretrained(table, freeze=False) for _ in range(2))

    saved, loaded = new_model(), new_model()
    first = optim.Adam(saved.parameters())
    second = optim.Adam([loaded[1].weight, loaded[0].weight])
    for number in (0, 1, 1):
        first.zero_grad()
        saved[number](pytorch.put([number, 7])).sum().backward()
        first.step()
    cuembed.save(path, saved, first)
    cuembed.load(path, loaded, second)
    expected, found = (own.state_dict()["state"] for own in (first, second))
    torch.testing.assert_close([found[1], found[0]], [expected[0], expected[1]], rtol=0, atol=0)
    with pytest.raises(ValueError, match="several states for table 'table'"):
        cuembed.save(path, saved[0].weight, first)
