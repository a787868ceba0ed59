"""What PyTorch's modules take, ours take; and no setting vanishes."""

import copy
import json
import struct
import warnings

import numpy as np
import pytest
import safetensors
import torch
from support.pytorch.torch_models import Separate, collection, keyed_bags
from support.tables.caches import cache_on, device_of
from torch import nn
from torch.autograd.functional import jacobian
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close

import cuembed
import cuembed.torch as ct

SETTINGS = {
    "padding_idx": lambda bag: setattr(bag, "padding_idx", 3),
    "mode": lambda bag: setattr(bag, "mode", "max"),
    "max_norm": lambda bag: setattr(bag, "max_norm", 0.5),
    "sparse": lambda bag: setattr(bag, "sparse", True),
    "a hook": lambda bag: bag.register_forward_hook(lambda _, __, out: 2 * out),
    "pruning": lambda bag: prune.l1_unstructured(bag, "weight", 0.5),
}


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_collection_honours_its_submodules_settings(pytorch, setting, is_fused):
    ours = collection(pytorch.device)
    theirs = Separate(ours)
    for model, kind in (
        (ours, ct.optim.SGD if is_fused else torch.optim.SGD),
        (theirs, torch.optim.SGD),
    ):
        optimizer = kind(model.parameters(), 0.1)
        SETTINGS[setting](model.embedding_bags["films"])
        for seed in range(2):
            optimizer.zero_grad()
            out = model(
                keyed_bags(pytorch.device, seed, ["tag", "other", "user", "seen", "bought"])
            )
            (out.values() if model is ours else out).sin().sum().backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("offsets", [[1, 1, 2, 3, 4], [0, 3, 2, 3, 4], [0, 1, 2, 3, 3]])
def test_it_then_still_checks_the_offsets(offsets):
    ours = collection("cpu")
    ours.embedding_bags["tags"].sparse = True
    batch = ct.KeyedBags(["user", "seen", "bought", "tag"], torch.arange(4), torch.tensor(offsets))
    with pytest.raises(ValueError, match="from 0 to the 4 indices without falling"):
        ours(batch)


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize("spec", [None, {nn.Embedding}, {"0"}])
def test_pytorchs_quantization_finds_a_converted_module(spec):
    quantize = torch.ao.quantization.quantize_dynamic
    theirs = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4))
    ours, rows = ct.convert(copy.deepcopy(theirs)), torch.tensor([1, 7])
    found, expected = (quantize(model, spec, torch.quint8) for model in (ours, theirs))
    assert type(found[0]) is type(expected[0]) is torch.ao.nn.quantized.Embedding
    assert torch.equal(found(rows), expected(rows))
    assert type(ours[0]) is type(quantize(ours, {nn.Linear})[0]) is ct.Embedding
    with pytest.raises(ValueError, match="only sums"):
        quantize(nn.Sequential(ct.EmbeddingBag(10, 4, mode="mean")), dtype=torch.quint8)


@pytest.fixture
def misaligned(tmp_path):
    """A table that is mapped from a file whose header has not been padded, and its numbers."""
    values = torch.randn(50, 12)
    entry = {"dtype": "F32", "shape": [50, 12], "data_offsets": [0, values.nbytes]}
    header = json.dumps({"wte": entry}).encode()
    header += b" " * ((2 - len(header)) % 4)
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + values.numpy().tobytes())
    mapped = torch.from_numpy(np.memmap(path, np.uint8, "c", 8 + len(header)))
    table = torch.frombuffer(mapped.numpy(), dtype=torch.float32).view(50, 12)
    with safetensors.safe_open(path, "pt") as file:
        assert torch.equal(file.get_tensor("wte"), values) and table.data_ptr() % 4 == 2
    return table, values


def test_a_misaligned_table_is_used_where_it_lies(misaligned):
    rows, address = torch.tensor([[3, 49], [7, 7]]), misaligned[0].data_ptr()

    def results(table):
        module = ct.convert(nn.EmbeddingBag.from_pretrained(table, freeze=False))
        optimizer = ct.optim.Adam(module.parameters(), 0.1)
        module(rows).sin().sum().backward()
        optimizer.step()
        cuembed.group_index_add([table], [rows[0]], [torch.ones(2, 12)])
        return [
            ct.Embedding.from_pretrained(table)(rows),
            cuembed.forward(table.numpy(), rows, mode="max"),
            cuembed.TableSet([table], mode="sum").forward(rows),
            cuembed.weights_grad(torch.ones(2, 12), table, rows, mode="sum"),
            cuembed.quantize(table, "int4").data,
            cuembed.gemv(table, torch.ones(12)),
            cuembed.gemv(table.T, torch.ones(50)),
            *cuembed.group_index_select([table], [rows[0]]),
        ]

    assert_close(*map(results, misaligned), rtol=0, atol=0)
    assert misaligned[0].data_ptr() == address


def test_a_misaligned_table_behind_a_cache(pytorch, misaligned):
    table, values = misaligned
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cached = cache_on(pytorch, table, 4)
    assert ["bytes are copied" in str(each.message) for each in caught] == [True] * pytorch.on_gpu
    rows, optimizer = torch.arange(0, 50, 3), cuembed.optim.SGD(cached, 1)
    for _ in range(2):
        out, t = cuembed.forward(
            cached, rows.to(device_of(pytorch)), mode="concat", return_transpose=True
        )
        assert torch.equal(out.cpu(), values[rows])
        optimizer.step(torch.ones_like(out), t)
        values[rows] -= 1
    cached.flush()
    assert torch.equal(table, values)


@pytest.mark.parametrize(
    "table",
    [torch.arange(12).view(6, 2), torch.ones(6, 0), torch.rand(2, 6).T, torch.rand(6, 2).cfloat()],
    ids=["integers", "width 0", "transposed", "complex"],
)
def test_a_table_that_our_kernels_do_not_take(pytorch, table):
    table, rows = table.to(pytorch.device), pytorch.put([[5, 0], [1, 1]])
    assert_close(ct.Embedding.from_pretrained(table)(rows), table[rows])
    if table.is_floating_point() and table.numel():
        assert_close(ct.embedding_bag(rows, table), functional.embedding_bag(rows, table))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"mode": "max"}, {"mode": "mean", "scale_grad_by_freq": True}, {"mode": "sum"}],
    ids=str,
)
def test_indices_past_the_last_offset_are_in_no_bag(pytorch, options, compiles):
    table, indices = (
        pytorch.put(np.random.default_rng(0).random((6, 3))),
        pytorch.put([4, 1, 4, 2, 4, 0]),
    )
    run = (
        torch.compile(ct.embedding_bag, backend="aot_eager", fullgraph=True)
        if compiles
        else ct.embedding_bag
    )

    def results(function, count):
        own = table.clone().requires_grad_()
        weights = torch.ones(6, device=pytorch.device, requires_grad=True)
        factors = weights[:count] if options["mode"] == "sum" else None
        given = {"per_sample_weights": factors, "include_last_offset": True, **options}
        out = function(indices[:count], own, pytorch.put([0, 1, 4]), **given)
        out.sin().sum().backward()
        return out, own.grad, weights.grad

    assert_close(results(run, 6), results(ct.embedding_bag, 4))
    with pytest.raises(ValueError, match="is not 0"):
        ct.embedding_bag(indices, table, pytorch.put([1, 4]), include_last_offset=True)
        cuembed.synchronize()


@pytest.mark.parametrize("kind", ["embedding", "sum", "max", "collection"])
def test_a_vectorized_jacobian(pytorch, kind):
    rows = pytorch.put([[5, 0], [1, 1]])
    inputs = torch.rand(6, 3, device=pytorch.device), torch.rand(2, 2, device=pytorch.device)

    def function(library, table, weights):
        if kind == "embedding":
            return library.embedding(rows, table, 0) * weights[..., None]
        if kind == "collection" and library is ct:
            model = ct.EmbeddingBagCollection({"t": (6, 3)}, mode="sum")
            batch = ct.KeyedBags(["t"], rows.view(-1), pytorch.put([0, 2, 4]), weights.view(-1))
            del model.embedding_bags["t"].weight
            model.embedding_bags["t"].weight = table
            return model(batch).values()
        if kind == "max":
            return library.embedding_bag(rows, table, mode="max") * weights.sum()
        return library.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)

    found = jacobian(lambda *own: function(ct, *own), inputs, vectorize=True)
    assert_close(found, jacobian(lambda *own: function(functional, *own), inputs))
