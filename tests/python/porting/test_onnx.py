"""ONNX Runtime gives an exported model's eager results, also for batches of other sizes."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import cuembed
from cuembed.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    KeyedBags,
    TableConfig,
    convert,
    jagged_to_dense,
)

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

ROWS = 12
KEYS = ["b", "a"]
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])


class Calls(nn.Module):
    """Runs `call(modules, *inputs)`, so that one export covers many modules."""

    def __init__(self, call, *modules):
        super().__init__()
        self.call, self.parts = call, nn.ModuleList(modules)

    def forward(self, *inputs):
        return tuple(self.call(self.parts, *inputs))


def dynamic_shapes(example):
    return (tuple(dict.fromkeys(range(own.dim()), Dim.DYNAMIC) for own in example),)


def export(model, example, path, dynamo=True):
    """Returns the exported model as a function. All axes of its inputs are dynamic."""
    names = [f"input_{i}" for i in range(len(example))]
    axes = {name: list(range(own.dim())) for name, own in zip(names, example, strict=True)}
    options = {"dynamic_shapes": dynamic_shapes(example)} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(model, example, path, input_names=names, dynamo=dynamo, **options)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs):
        given = {name: own.cpu().numpy() for name, own in zip(names, inputs, strict=True)}
        found = session.run(None, {own.name: given[own.name] for own in session.get_inputs()})
        return tuple(map(torch.from_numpy, found))

    return run


def check(model, batches, tmp_path, dynamo=True):
    """Exports with the first batch, and compares on all."""
    run = export(model.eval(), batches[0], tmp_path / "model.onnx", dynamo)
    for batch in batches:
        with torch.no_grad():
            torch.testing.assert_close(run(*batch), model(*batch), check_device=False)
    return run


def ragged(lengths):
    """Indices, all the offsets, and weights, of which some are zero."""
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return torch.randint(ROWS, [sum(lengths)]), offsets, torch.randint(3, [sum(lengths)]) / 2


def keyed_batches():
    drawn = [torch.randint(4, [len(KEYS) * size]).tolist() for size in (3, 1, 40)]
    return [ragged(lengths) for lengths in (*drawn, [0, 0, 3, 0], [1, 2, 0, 0], [0] * 4)]


@both_exporters
def test_bags_with_offsets(tmp_path, dynamo):
    def call(bags, indices, offsets, weights):
        yield bags[1](indices, offsets, weights)
        yield bags[2](indices.int(), offsets[:-1].int())
        # Both exporters record the same code, and the legacy one does it ten times as fast.
        if not dynamo:
            yield bags[0](indices, offsets[:-1], weights)
            yield bags[1](indices, offsets[:-1])
            yield bags[3](indices, offsets[:-1])

    model = Calls(
        call,
        nn.EmbeddingBag(ROWS, 3, mode="sum"),
        nn.EmbeddingBag(ROWS, 4, mode="mean", padding_idx=0, include_last_offset=True),
        nn.EmbeddingBag(ROWS, 2, mode="max", padding_idx=-1),
        nn.EmbeddingBag(ROWS, 1, mode="mean", dtype=torch.float16),
    )
    with torch.no_grad():
        model.parts[1].weight[0] = torch.nan
    batches = [ragged(own) for own in ([2, 0, 3, 4], [1], [0, 0], [0, 1, 1, 30, 0], [1] * 60)]
    run = check(convert(model), batches, tmp_path, dynamo)
    for indices, offsets in [
        ([1, ROWS], [0, 1, 2]),
        ([1, -1], [0, 1, 2]),
        ([1, 2], [1, 1, 2]),
        ([1, 2], [0, 2, 1, 2]),
        ([1, 2], [0, -1, 2]),
        ([1, 2], [0, 3, 3]),
    ]:
        with pytest.raises(Exception, match="out of data bounds"):
            run(torch.tensor(indices), torch.tensor(offsets), torch.ones(2))


@both_exporters
def test_rows_and_fixed_bags(pytorch, tmp_path, dynamo):
    def call(parts, indices, weights):
        yield from (part(indices) for part in parts)
        yield from (part(indices, None, weights) for part in parts[1:3])

    bags = [EmbeddingBag(ROWS, 3, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")]
    rows = Embedding(ROWS, 5, padding_idx=1, max_norm=2.0)
    model = Calls(call, rows, *bags).to(pytorch.device)
    nn.init.normal_(rows.weight)
    shapes = [(3, 4), (1, 1), (30, 2), (0, 2)]
    batches = [(torch.randint(3, own), torch.randint(-1, 2, own) / 2) for own in shapes]
    check(model, [tuple(own.to(pytorch.device) for own in b) for b in batches], tmp_path, dynamo)


def pooled(collections, *batch):
    return [own(KeyedBags(KEYS, *batch)).values() for own in collections]


def test_the_pooled_collection_with_a_table_that_stays_packed(tmp_path):
    packed = cuembed.quantize(torch.randn(ROWS, 5), "int4")
    tables = {"x": TableConfig(ROWS, 3, padding_idx=2, dtype=torch.half), "y": packed}
    features = [("a", "x"), ("a", "y")]
    collection = EmbeddingBagCollection(tables, mode={"x": "mean", "y": "sum"}, features=features)
    check(Calls(pooled, collection), keyed_batches(), tmp_path)
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    types = {own.data_type for own in stored if own.dims[:1] == [ROWS]}
    assert types == {onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT16}


def test_the_unpooled_collection(tmp_path):
    def call(collections, indices, offsets, _):
        results = collections[0](KeyedBags(KEYS, indices, offsets))
        return results["b"].values(), results["a"].values(), results["a"].lengths()

    check(
        Calls(call, EmbeddingCollection({"a": (ROWS, 3), "b": (ROWS, 3)})),
        keyed_batches(),
        tmp_path,
    )


def test_padding_sequences(tmp_path):
    def call(parts, indices, offsets, _):
        yield jagged_to_dense(parts[0](indices), offsets, 2, pad=0.5)
        yield jagged_to_dense(indices, offsets, 2, pad=-7, keep="last", padding_side="left")

    check(Calls(call, Embedding(ROWS, 3)), keyed_batches(), tmp_path, dynamo=False)


def test_a_converted_torchrec_collection(tmp_path):
    torchrec = pytest.importorskip("torchrec")

    def call(collections, indices, offsets, weights):
        batch = torchrec.KeyedJaggedTensor(KEYS, indices, weights, offsets=offsets)
        return [collections[0](batch).values()]

    config = torchrec.EmbeddingBagConfig(ROWS, 4, "t", feature_names=["a"])
    model = Calls(call, torchrec.EmbeddingBagCollection([config], is_weighted=True))
    check(convert(model), keyed_batches(), tmp_path)


def test_a_converted_language_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 4096}
    config = transformers.BertConfig(
        vocab_size=ROWS, num_hidden_layers=0, num_attention_heads=1, **sizes
    )
    bert = convert(transformers.BertForMaskedLM(config))
    assert type(bert.get_input_embeddings()) is Embedding
    model = Calls(lambda parts, ids: [parts[0](ids).logits], bert)
    check(model, [(torch.randint(ROWS, own),) for own in ((2, 3), (5, 7))], tmp_path)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3", "fp8_e5m2"])
def test_each_format_is_decoded(tmp_path, format):
    # The first rows get subnormal scales.
    sizes = torch.tensor([1e-37, 1e-5, 1e-3, 1e3, 0, *[1] * (ROWS - 5)])
    table = cuembed.quantize(torch.randn(ROWS, 7) * sizes[:, None], format)
    model = Calls(lambda parts, ids: [parts[0](ids)], Embedding.from_pretrained(table))
    run = check(model, [(torch.tensor([6, 5]),), (torch.arange(0),)], tmp_path, dynamo=False)
    expected = table.dequantize()
    errors = (run(torch.arange(ROWS))[0] - expected).abs()
    assert (errors <= 2**-22 * expected.abs().amax(1, keepdim=True)).all()


def test_a_program_that_was_exported_earlier_keeps_its_operator(tmp_path):
    model = Calls(lambda parts, ids: [parts[0](ids)], EmbeddingBag(ROWS, 3)).eval()
    example, other = (torch.randint(ROWS, (2, 3)),), torch.randint(ROWS, (4, 5))
    program = torch.export.export(model, example, dynamic_shapes=dynamic_shapes(example))
    torch.testing.assert_close(export(program, example, tmp_path / "m.onnx")(other), model(other))
    assert "cuembed.lookup" in str(program.graph)


@both_exporters
def test_what_cannot_be_exported_says_why(tmp_path, dynamo):
    cached = cuembed.CachedTable(torch.ones(ROWS, 2), 4, "cpu")
    dynamic = cuembed.DynamicTable(2)
    dynamic.assign([5], [[1, 2]])
    for table in (cached, dynamic, cuembed.quantize(dynamic, "int8")):
        model = Calls(lambda parts, ids: [parts[0](ids)], Embedding.from_pretrained(table)).eval()
        with pytest.raises(
            Exception, match=r"(cached table|dynamic table|raw ids) cannot be exported"
        ):
            export(model, (torch.tensor([1, 2]),), tmp_path / "model.onnx", dynamo)


def test_the_legacy_exporter_refuses_a_collection(tmp_path):
    model = Calls(pooled, EmbeddingBagCollection({"a": (ROWS, 2)}, mode="sum")).eval()
    with pytest.raises(NotImplementedError, match="pass dynamo=True"):
        export(model, ragged([1, 2, 0, 1]), tmp_path / "model.onnx", dynamo=False)
