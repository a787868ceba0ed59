"""Collections whose tables and features are declared as real models declare them."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
from support.pytorch.torch_models import keyed_bags, unit_normal
from torch import nn
from torch.testing import assert_close

import cuembed
from cuembed.init import Constant, Normal, Uniform
from cuembed.torch import EmbeddingBagCollection, EmbeddingCollection, TableConfig, optim

KINDS = [lambda tables, **more: EmbeddingBagCollection(tables, mode="sum", **more)]
KINDS += [EmbeddingCollection]
PAIRS = [("f", "a"), ("g", "a"), ("f", "b"), ("h", "c"), ("f", "c")]
MODES = {"a": "sum", "g": "mean", "f@b": "mean", "c": "sum"}
MODE_OF_EACH = ["sum", "mean", "mean", "sum", "sum"]


def declared(device, **options):
    torch.manual_seed(0)
    tables = {
        "a": unit_normal(5, 4, padding_idx=0),
        "b": unit_normal(5, 8),
        "c": unit_normal(5, 3, padding_idx=-2),
    }
    return EmbeddingBagCollection(tables, mode=MODES, features=PAIRS, device=device, **options)


def small_bags(device, keys, seed=0, weights=None):
    bags = keyed_bags(device, seed, keys, weights=weights)
    bags.values().remainder_(5)
    return bags


def by_pytorch(tables, bags):
    pooled = []
    for (key, table), mode in zip(PAIRS, MODE_OF_EACH, strict=True):
        cuts = bags.offsets()[bags.keys().index(key) * 5 :][:6]
        indices = bags.values()[cuts[0] : cuts[-1]]
        options = {"mode": mode, "padding_idx": {"a": 0, "b": None, "c": 3}[table]}
        starts = cuts[:-1] - cuts[0]
        pooled.append(nn.functional.embedding_bag(indices, tables[table], starts, **options))
    return torch.cat(pooled, 1)


@pytest.mark.parametrize("keys", ["fgh", "hxgf"])
@pytest.mark.parametrize("way", ["dense", "sparse", "fused", "one by one", "compiled", "exported"])
def test_padding_modes_and_one_key_in_several_tables(pytorch, way, keys):
    ours = declared(pytorch.device, sparse=way == "sparse")
    with torch.no_grad():
        ours.embedding_bags["a"].weight[0] = 7
    twins = {
        name: bag.weight.detach().clone().requires_grad_()
        for name, bag in ours.embedding_bags.items()
    }
    kind = optim.SGD if way in ("fused", "compiled") else torch.optim.SGD
    optimizers = kind(ours.parameters(), 0.01), torch.optim.SGD(twins.values(), 0.01)
    run = ours
    if way == "one by one":
        ours.embedding_bags["b"].register_forward_hook(lambda *_: None)
    elif way == "compiled":
        torch.compiler.reset()
        run = torch.compile(ours, backend="aot_eager", fullgraph=True)
    elif way == "exported":
        run = torch.export.export(ours, (small_bags(pytorch.device, keys),)).module()
    for seed in range(2):
        bags = small_bags(pytorch.device, keys, seed)
        found, expected = run(bags), by_pytorch(twins, bags)
        assert found.keys() == ["f@a", "g", "f@b", "h", "f@c"]
        assert_close(found.values(), expected)
        for out, optimizer in zip((found.values(), expected), optimizers, strict=True):
            optimizer.zero_grad()
            out.square().sum().backward()
            optimizer.step()
    assert_close(list(ours.parameters()), list(twins.values()))


def test_padded_tables_are_looked_up_in_one_call(monkeypatch):
    calls, forward = [], cuembed._core.forward
    monkeypatch.setattr(cuembed._core, "forward", lambda *a: calls.append(a) or forward(*a))
    declared("cpu")(small_bags("cpu", "fgh"))
    assert len(calls) == 1


def test_a_key_in_two_tables_gives_its_weights_both_gradients(pytorch):
    tables = {"a": TableConfig(5, 2, init=Constant(1)), "b": TableConfig(5, 3, init=Constant(2))}
    features = {"f": ["a", "b"]}
    ours = EmbeddingBagCollection(tables, mode="sum", features=features, device=pytorch.device)
    weights = torch.ones(50, device=pytorch.device, requires_grad=True)
    pooled = ours(small_bags(pytorch.device, "f", weights=weights))
    assert pooled.keys() == ["f@a", "f@b"]
    pooled.values().sum().backward()
    assert weights.grad.tolist() == [8] * 50


def test_is_weighted():
    tables = {"f": torch.ones(5, 1)}
    plain, weighted = (small_bags("cpu", "f", weights=w) for w in (None, torch.full([50], 2.0)))
    for is_weighted, total in ((None, 100), (False, 50), (True, 100)):
        ours = EmbeddingBagCollection(tables, mode="sum", is_weighted=is_weighted)
        assert ours(weighted).values().sum() == total
    with pytest.raises(ValueError, match="the batch has no weights"):
        ours(plain)


@pytest.mark.parametrize("kind", KINDS)
def test_new_tables(pytorch, kind):
    tables = {
        "plain": (400, 8),
        "twin": (400, 8),
        "own": TableConfig(400, 8, dtype=torch.float16, init=Normal(3, 10), padding_idx=-1),
    }
    torch.manual_seed(1)
    plain, twin, own = kind(tables, device=pytorch.device, dtype=torch.float64).parameters()
    assert (plain.dtype, own.dtype) == (torch.float64, torch.float16)
    assert -0.05 <= plain.min() < -0.049 and 0.049 < plain.max() <= 0.05
    assert not torch.equal(plain, twin)
    assert not own[-1].any() and abs(own[:-1].float().mean() - 10) < 0.2
    assert not torch.equal(next(kind(tables, dtype=torch.float64).parameters()), plain.cpu())
    torch.manual_seed(1)
    alone = next(kind({"twin": (400, 8)}, dtype=torch.float64).parameters())
    assert torch.equal(alone, twin.cpu())


@pytest.mark.parametrize("kind", KINDS)
def test_tables_from_the_meta_device_are_reset_as_declared(kind):
    with torch.device("meta"):
        ours = kind({"a": TableConfig(3, 1, init=Constant(4), padding_idx=1)})
    for module in ours.to_empty(device="cpu").modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert next(ours.parameters()).tolist() == [[4], [0], [4]]


NAMES = ["items", "type", "children", "train", "user.id", "user.age.band", "values.x", "a b", "0"]


@pytest.mark.parametrize("kind", KINDS)
def test_any_name(kind, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    def looked_up(module):
        found = module(bags)
        return [found[name] if kind is KINDS[0] else found[name].values() for name in NAMES]

    tables, bags = dict.fromkeys(NAMES, (5, 2)), small_bags("cpu", NAMES)
    ours, other = kind(tables).double().eval().train(), kind(tables).double()
    holder = "embedding_bags" if kind is KINDS[0] else "embeddings"
    keys = [f"{holder}.{name}.weight" for name in NAMES]
    assert list(ours.state_dict()) == list(get_model_state_dict(ours)) == keys
    assert [name for name, _ in getattr(ours, holder).items()] == NAMES
    for name, key in zip(NAMES, keys, strict=True):
        assert ours.get_parameter(key) is getattr(ours, holder)[name].weight
    other.load_state_dict(ours.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected.*user\.more\.weight"):
        other.load_state_dict(ours.state_dict() | {f"{holder}.user.more.weight": torch.ones(1)})
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for twin in (other, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), compiled):
        assert_close(looked_up(twin), looked_up(ours), rtol=0, atol=0)
    zeros = {key: torch.zeros(5, 2) for key in keys}
    assert not any(
        own.any() for own in looked_up(lambda b: torch.func.functional_call(ours, zeros, b))
    )
    optimizer = optim.Adagrad(ours.parameters(), 1)
    assert [next(iter(own)) for own in optimizer.state_dict()["tables"].values()] == NAMES


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ({"a": (2, 2), "a.b": (2, 2)}, {}, "would lie within 'a'"),
        ({"a..b": (2, 2)}, {}, "no empty part"),
        ({"_modules": (2, 2)}, {}, "needs '_modules' for itself"),
        ({"a": (2, 0)}, {}, "in table 'a', width is 0"),
        ({"a": (2, 2)}, {"features": {"f": []}}, "'f' names no table"),
        ({"a": (2, 2)}, {"features": {"f": ["a", "a"]}}, "2 features named 'f@a'"),
        ({"a": (2, 2)}, {"features": ["a"]}, r"a list of \(key, table\)"),
        ({"a": (2, 2)}, {"mode": {"a": "sum", "z": "sum"}}, "'z', which is no table or feature"),
        ({"a": (2, 2)}, {"features": {"f": "a", "g": "a"}, "mode": {"f": "sum"}}, "feature 'g'"),
        ({"a": (2, 2)}, {"features": {"f": "a"}, "mode": {"a": "sum", "f": "min"}}, "'min'"),
    ],
)
def test_bad_declarations(tables, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EmbeddingBagCollection(tables, **({"mode": "sum"} | options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 2.5}, "rows is 2.5"),
        ({"padding_idx": 3}, "padding_idx is 3, expected -3 to 2"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"init": nn.init.normal_}, "init has type function"),
    ],
)
def test_a_bad_config(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TableConfig(**({"rows": 3, "width": 2, "init": Uniform(0, 1)} | options))


def asks_for_huge_pages(table):
    """Whether Linux has the advice for the middle of the table, whatever it makes of that."""
    middle = table.data_ptr() + table.nbytes // 2
    areas = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    return any(int(a, 16) <= middle < int(b, 16) and " hg" in flags for a, b, flags in areas)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no such pages"
)
@pytest.mark.parametrize(
    "make",
    [
        lambda shape: cuembed.torch.Embedding(*shape),
        lambda shape: cuembed.torch.EmbeddingBag(*shape, device="meta").to_empty(device="cpu"),
        lambda shape: EmbeddingCollection({"a": shape}).embeddings["a"],
    ],
)
def test_a_new_table_on_the_cpu_asks_for_huge_pages(make):
    # Only a table of over 32 MB is sure to get memory of its own, which has had no other advice.
    module = make((70_000, 128))
    module.reset_parameters()
    assert asks_for_huge_pages(module.weight)
