"""Quantized tables in the PyTorch modules: lookups, and `quantize_tables`."""

import copy
import gc
import logging
import weakref

import pytest
import torch
from support.pytorch.quantized_models import FORMATS, Everything, inputs, quantized_twins
from support.pytorch.torch_models import ROWS, WIDTH, bags, collection, keyed_bags
from support.tables.caches import cache_on
from torch import nn
from torch.testing import assert_close

import cuembed
import cuembed.torch as ct


def formats_of(model):
    return {
        name.removesuffix(".weight"): getattr(getattr(weight, "table", None), "format", None)
        for name, weight in model.named_parameters()
    }


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3", "fp8_e5m2", FORMATS], ids=str)
def test_a_model_gives_what_its_dequantized_tables_would(pytorch, format):
    ours, reference = quantized_twins(pytorch.device, format)
    for seed in (0, 1):
        assert_close(ours(*inputs(pytorch.device, seed)), reference(*inputs(pytorch.device, seed)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_lookups_keep_their_type(pytorch, dtype):
    ours, reference = quantized_twins(pytorch.device, FORMATS)
    narrow = ct.quantize_tables(Everything().to(pytorch.device, dtype), FORMATS)
    assert {out.dtype for out in narrow(*inputs(pytorch.device))} == {dtype}
    expected = reference(*inputs(pytorch.device))
    for found, wide in zip(ours.to(dtype)(*inputs(pytorch.device)), expected, strict=True):
        assert found.dtype == dtype
        # The tables that stay floats are rounded too.
        assert_close(found.float(), wide, rtol=0, atol=8 * max(torch.finfo(dtype).eps, 1e-6))


@pytest.mark.parametrize("is_cached", [False, True], ids=["plain", "cached"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_modules_and_functions_take_a_quantized_table(pytorch, mode, is_cached):
    small = cuembed.quantize(
        torch.randn(ROWS, 7, device="cpu" if is_cached else pytorch.device), "int4"
    )
    rows = small.dequantize().to(pytorch.device)
    table = cache_on(pytorch, small, 8) if is_cached else small
    indices, offsets = bags(pytorch.device)
    options = {"mode": mode, "padding_idx": 3, "include_last_offset": True}
    expected = nn.functional.embedding_bag(indices, rows, offsets, **options)
    assert_close(ct.EmbeddingBag.from_pretrained(table, **options)(indices, offsets), expected)
    assert_close(ct.embedding_bag(indices, table, offsets, **options), expected)
    assert_close(ct.Embedding.from_pretrained(table)(indices), rows[indices])
    batch = ct.KeyedBags(["a"], indices, offsets)
    pooled = ct.EmbeddingBagCollection({"a": table}, mode=mode)
    pooled.embedding_bags["a"].padding_idx = 3
    assert_close(pooled(batch)["a"], expected)
    assert_close(ct.EmbeddingCollection({"a": table})(batch)["a"].values(), rows[indices])


def test_packed_rows_are_used_where_they_lie():
    small = cuembed.quantize(torch.ones(4, 2).numpy(), "int8")
    module = ct.Embedding.from_pretrained(small)
    assert module.weight.table.data.data_ptr() == small.data.ctypes.data
    assert (module.weight.shape, module.weight.dtype) == ((4, 2), torch.float32)


def test_formats_go_by_module_key_table_or_collection():
    format = {"tokens": "int4", "bags.weight": "fp8_e4m3", "pooled": "int8", "tags": None}
    assert formats_of(ct.quantize_tables(Everything(), format)) == {
        "tokens": "int4",
        "bags": "fp8_e4m3",
        "pooled.embedding_bags.users": "int8",
        "pooled.embedding_bags.films": "int8",
        "pooled.embedding_bags.tags": None,
        "sequences.embeddings.items": None,
        "sequences.embeddings.words": None,
    }


def test_shared_tables_stay_shared_and_a_tied_layer_keeps_the_floats():
    model = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS), nn.Embedding(1, 1))
    floats = model[1].weight = model[2].weight = model[0].weight
    with pytest.raises(ValueError, match="one table, but have different formats"):
        ct.quantize_tables(model, {"0": "int8", "2": "int4"})
    ct.quantize_tables(model, {"2": "int8"}).half()
    assert model[0].weight is model[2].weight
    assert model[1].weight is floats
    assert formats_of(model) == {"0": "int8", "1": None, "1.bias": None}
    assert model[:2](torch.tensor([1])).dtype == torch.float16


def test_each_float_table_is_freed_before_the_next_is_packed(pytorch, monkeypatch):
    model = Everything().to(pytorch.device)
    sum(out.sum() for out in model(*inputs(pytorch.device))).backward()
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    alive, pack = [], ct._quantize._packed

    def counting(*arguments):
        alive.append(sum(own() is not None for own in storages))
        return pack(*arguments)

    monkeypatch.setattr(ct._quantize, "_packed", counting)
    gc.disable()
    try:
        ct.quantize_tables(model, "int8")
        assert alive == [7, 6, 5, 4, 3, 2, 1]
        assert all(own() is None for own in storages)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("spoil", "format", "message"),
    [
        (
            lambda last: last.weight.detach()[3].fill_(torch.nan),
            "int8",
            r"embeddings\.words.*row 3",
        ),
        (lambda last: last.weight.detach()[2].fill_(-1e6), "int4", r"embeddings\.words.*row 2"),
        (lambda last: setattr(last, "max_norm", 1.0), "int8", "max_norm"),
        (lambda last: None, "int5", "int5"),
        (lambda last: None, {"tokens": "int8", "words": "int5"}, "int5"),
        (lambda last: None, {"tokens": "int8", "verbs": "int8"}, "'verbs'"),
    ],
)
def test_a_refusal_changes_no_table(pytorch, spoil, format, message):
    model = Everything().to(pytorch.device)
    spoil(model.sequences.embeddings["words"])
    with pytest.raises(ValueError, match=message):
        ct.quantize_tables(model, format)
    assert set(formats_of(model).values()) == {None}


def test_a_table_is_rounded_only_once():
    model = ct.quantize_tables(nn.Embedding(4, 2), "int8")
    weight = model.weight
    assert ct.quantize_tables(model, "int8").weight is weight
    with pytest.raises(ValueError, match="int8 already"):
        ct.quantize_tables(model, "int4")


def test_what_cannot_be_converted_is_left_with_a_warning(caplog):
    class Positions(nn.Embedding):
        def forward(self, count):
            return self.weight[:count]

    model = nn.Sequential(Positions(4, 2), nn.Embedding(4, 2))
    with pytest.raises(ValueError, match="0 cannot be quantized"):
        ct.quantize_tables(model, {"0": "int8"})
    with caplog.at_level(logging.WARNING, "cuembed"):
        ct.revert(ct.quantize_tables(model, "int8"))
    assert formats_of(model) == {"0": None, "1": "int8"}
    assert "quantize_tables leaves 0 (Positions)" in caplog.text
    assert "it has a quantized table" in caplog.text


def test_a_cached_table_stays_behind_a_cache(pytorch):
    rows, indices = torch.randn(ROWS, WIDTH), pytorch.put([1, 4])
    module = ct.Embedding.from_pretrained(cache_on(pytorch, rows, 8), freeze=False)
    optimizer = ct.optim.SGD(module.parameters(), lr=1)
    module(indices).sum().backward()
    optimizer.step()
    expected = cuembed.quantize(module(indices).detach(), "int8").dequantize()
    ct.quantize_tables(module, "int8")
    assert isinstance(module.weight.table, cuembed.CachedTable)
    assert_close(module(indices), expected)
    other = ct.quantize_tables(nn.Embedding(ROWS, WIDTH).to(pytorch.device), "int8")
    module.load_state_dict(other.state_dict())
    assert_close(module(indices), other(indices))


@pytest.mark.parametrize("name", ["pooled", "unpooled"])
def test_torchrecs_collections(name):
    torchrec = pytest.importorskip("torchrec")
    config = torchrec.EmbeddingBagConfig if name == "pooled" else torchrec.EmbeddingConfig
    kind = torchrec.EmbeddingBagCollection if name == "pooled" else torchrec.EmbeddingCollection
    theirs = kind([config(ROWS, 4, table, feature_names=[table]) for table in "ab"])
    ours = ct.quantize_tables(copy.deepcopy(theirs), {"b": "int8"})
    *_, table = theirs.parameters()
    table.data = cuembed.quantize(table.detach(), "int8").dequantize()
    indices, offsets = bags("cpu")
    batch = torchrec.KeyedJaggedTensor(["a", "b"], indices, offsets=offsets)
    assert list(formats_of(ours).values()) == [None, "int8"]
    found, expected = (model(batch) for model in (ours, theirs))
    assert_close(
        *(own.values() if name == "pooled" else own["b"].values() for own in (found, expected))
    )


def test_asking_for_the_gradient_is_an_error(pytorch):
    small = cuembed.quantize(torch.ones(4, 2, device=pytorch.device), "int8")
    module, indices = ct.EmbeddingBag.from_pretrained(small, mode="sum"), pytorch.put([[1]])
    for ask in (
        lambda: ct.Embedding.from_pretrained(small, freeze=False),
        lambda: ct.EmbeddingBag.from_pretrained(small, False),
        lambda: setattr(module.weight, "requires_grad", True),
        module.requires_grad_,
    ):
        with pytest.raises(RuntimeError, match="quantized table has no gradient"):
            ask()
    with pytest.raises(TypeError, match="quantized table has no gradient"):
        ct.optim.SGD(module.parameters(), 1)
    assert ct.optim.split_parameters(module) == ([], [])
    out = module(indices, None, torch.ones(1, 1, device=pytorch.device, requires_grad=True))
    with pytest.raises(TypeError, match="quantized table is only for forward"):
        out.sum().backward()
    assert not module(indices).requires_grad


def test_pytorchs_operations_do_not_unpack_the_table_in_silence():
    module = ct.quantize_tables(nn.Embedding(4, 2), "int8")
    for use in (
        lambda w: w[0],
        lambda w: torch.ones(1, 2) @ w.T,
        nn.init.zeros_,
        lambda w: w.tolist(),
    ):
        with pytest.raises(TypeError, match=r"weight\.dequantize\(\)"):
            use(module.weight)
    assert_close(module.weight.dequantize(), module(torch.arange(4)))


@pytest.mark.parametrize("is_fused", [False, True], ids=["pytorch", "fused"])
def test_the_other_tables_of_a_collection_still_train(pytorch, is_fused):
    ours, reference = collection(pytorch.device), collection(pytorch.device)
    ct.quantize_tables(ours, {"users": "int8"})
    frozen = reference.embedding_bags["users"].weight.requires_grad_(False)
    frozen.copy_(ours.embedding_bags["users"].weight.dequantize())
    for model in (ours, reference):
        tables = ct.optim.split_parameters(model)[0]
        optimizer = (ct.optim if is_fused else torch.optim).SGD(tables, lr=0.1)
        for seed in range(2):
            optimizer.zero_grad()
            model(keyed_bags(pytorch.device, seed)).values().sin().sum().backward()
            optimizer.step()
    assert_close(*(model(keyed_bags(pytorch.device)).values() for model in (ours, reference)))
    out = ct.quantize_tables(collection(pytorch.device, "max"), {"users": "int8"})(
        keyed_bags(pytorch.device)
    )
    with pytest.raises(NotImplementedError, match="a collection of their own"):
        out.values().sum().backward()
