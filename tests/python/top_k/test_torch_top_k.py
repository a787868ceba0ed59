"""cuembed.torch.top_k, eager, compiled and exported."""

import io

import pytest
from support.ops.ranking import assert_close_results

import cuembed

torch = pytest.importorskip("torch")
import cuembed.torch as ours  # noqa: E402


class Recommender(torch.nn.Module):
    def __init__(self, format):
        super().__init__()
        self.users, self.items = ours.Embedding(20, 7), ours.Embedding(300, 7)
        self.register_buffer("in_stock", torch.arange(300) % 3 > 0)
        if format:
            ours.quantize_tables(self, format)

    def forward(self, users, seen, offsets):
        filters = {"allow": self.in_stock, "exclude": (seen, offsets)}
        return ours.top_k(self.items.weight, self.users(users), 5, **filters, return_count=True)


def requests(batch, device):
    given = (
        torch.randint(20, (batch,)),
        torch.randint(300, (batch * 90,)),
        torch.arange(batch + 1) * 90,
    )
    return tuple(tensor.to(device) for tensor in given)


def assert_equal(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_model_is_the_same_compiled_and_exported(pytorch, format):
    model = Recommender(format).to(pytorch.device).eval()
    users, seen, _ = given = requests(6, pytorch.device)
    with torch.no_grad():
        table = model.items.weight.dequantize() if format else model.items.weight
        scores = (model.users(users) @ table.T).masked_fill(~model.in_stock, -torch.inf)
        scores.scatter_(1, seen.view(6, -1), -torch.inf)
    assert_close_results(pytorch, model(*given)[:2], pytorch.get(scores), 1e-5)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    batch = torch.export.Dim("batch")
    shapes = {0: batch}, {0: torch.export.Dim("seen")}, {0: batch + 1}
    stored = io.BytesIO()
    torch.export.save(torch.export.export(model, given, dynamic_shapes=shapes), stored)
    exported = torch.export.load(stored).module()
    for inputs in (given, requests(3, pytorch.device)):
        assert_equal(compiled(*inputs), model(*inputs))
        assert_equal(exported(*inputs), model(*inputs))


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_quantized_table_compiles_with_any_k(pytorch, has_ids):
    rows = cuembed.quantize(torch.randn(100, 8, device=pytorch.device), "int8").data
    table = cuembed.QuantizedTable(rows, "int8", ids=torch.arange(100) << 40 if has_ids else None)
    query = torch.randn(8, device=pytorch.device)
    compiled = torch.compile(
        lambda k: ours.top_k(table, query, k, metric="cosine"),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for k in (3, 120):
        assert_equal(compiled(k), cuembed.top_k(table, query, k, metric="cosine"))


class Nearest(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.items = ours.Embedding.from_pretrained(table, freeze=False)

    def forward(self, query):
        return ours.top_k(self.items.weight, query, 2)[1]


def test_a_dynamic_table_compiles_and_exports_once_quantized(pytorch):
    table = cuembed.DynamicTable(2, device=pytorch.device)
    model, query = Nearest(table), pytorch.put([1, 0], "float32")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for number, (new, expected) in enumerate([(2**50, [2**50, -1]), (-7, [-7, 2**50])], 1):
        table.assign(pytorch.put([new]), pytorch.put([[number, 0]], "float32"))
        assert compiled(query).tolist() == model(query).tolist() == expected
        assert ours.top_k(table, query, 2)[1].tolist() == expected
    with pytest.raises(TypeError, match="a dynamic table cannot be exported"):
        torch.export.export(model, (query,))
    ours.quantize_tables(model, "int8")
    assert torch.export.export(model, (query,)).module()(query).tolist() == expected


def test_the_operator_keeps_to_its_schema_and_shapes(pytorch):
    table, queries = (
        torch.randn(50, 4, device=pytorch.device),
        torch.randn(3, 4, device=pytorch.device),
    )
    arguments = [table], queries, 5, "dot", table[:, 0] > 0, None, None
    torch.library.opcheck(
        torch.ops.cuembed.top_k, arguments, test_utils=("test_schema", "test_faketensor")
    )


def test_it_finds_hard_negatives_in_the_middle_of_a_fused_step(pytorch):
    items = ours.Embedding.from_pretrained(torch.eye(4, device=pytorch.device), freeze=False)
    optimizer = ours.optim.SGD(items.parameters(), lr=1.0)
    query = torch.tensor([1.0, 4, 3, 2], device=pytorch.device, requires_grad=True)
    for expected in ([1, 2], [3, 0]):
        with torch.autocast(pytorch.device, torch.bfloat16):
            scores, rows = ours.top_k(items.weight, query, 2)
        assert (scores.dtype, scores.requires_grad, rows.tolist()) == (
            torch.float32,
            False,
            expected,
        )
        optimizer.zero_grad()
        items(rows).sum().backward()
        optimizer.step()


def test_bad_arguments():
    table = torch.ones(4, 5)
    with pytest.raises(TypeError, match="queries has type list"):
        ours.top_k(table, [1.0] * 5, 1)
    with pytest.raises(ValueError, match=r"expected \(5,\)"):
        ours.top_k(cuembed.quantize(table, "int4"), torch.ones(6), 1)
    with pytest.raises(ValueError, match="k is -1"):
        ours.top_k(table, table[0], -1)
    cached = ours.Embedding.from_pretrained(
        cuembed.CachedTable(torch.ones(64, 5), 32, device="cpu")
    )
    with pytest.raises(TypeError, match="got a CachedTable"):
        ours.top_k(cached.weight, table[0], 1)
