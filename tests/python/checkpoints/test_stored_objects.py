"""What users stored with a release opens in every later one. Never rewrite a file in data/.

Run with a file name, this pickles today's objects into it, for a new release.
"""

import sys
from pathlib import Path

import numpy as np
import pytest

import cuembed

torch = pytest.importorskip("torch")

import cuembed.torch as ct  # noqa: E402

DATA = Path(__file__).parents[1] / "data"
ROWS = torch.tensor([[1, 4], [4, 0]])


def table():
    return torch.arange(24.0).view(6, 4) / 8


def train(model, optimizer):
    optimizer.zero_grad()
    features = ct.KeyedBags(["words"], ROWS.flatten(), torch.tensor([0, 1, 4]))
    outputs = model["rows"](ROWS), model["bags"](ROWS), model["set"](features).values()
    sum(out.square().sum() for out in outputs).backward()
    optimizer.step()


def trained(kind):
    model = torch.nn.ModuleDict(
        {
            "rows": ct.Embedding.from_pretrained(table(), freeze=False),
            "bags": ct.EmbeddingBag.from_pretrained(table(), freeze=False, mode="mean"),
            "set": ct.EmbeddingBagCollection({"words": table()}, mode="sum"),
        }
    )
    optimizer = getattr(ct.optim, kind)(model.parameters(), lr=0.125)
    train(model, optimizer)
    return model, optimizer


def todays_objects():
    objects = {kind: trained(kind) for kind in ("SGD", "Adagrad", "RowwiseAdagrad", "Adam")}
    return objects | {"quantized": cuembed.quantize(table(), "int4")}


@pytest.mark.parametrize("path", sorted(DATA.glob("pickles_*.pt")), ids=lambda path: path.stem)
def test_pickled_models_go_on_training_and_tables_keep_their_numbers(path):
    stored = torch.load(path, weights_only=False)
    found, expected = stored.pop("quantized"), cuembed.quantize(table(), "int4")
    np.testing.assert_array_equal(found.dequantize(), expected.dequantize())
    assert len(stored) >= 4
    for kind, (model, optimizer) in stored.items():
        fresh = trained(kind)
        train(*fresh)
        train(model, optimizer)
        torch.testing.assert_close(model.state_dict(), fresh[0].state_dict())


@pytest.mark.parametrize("line", (DATA / "torch_operators.txt").read_text().splitlines())
def test_the_operators_of_exported_programs_still_take_their_arguments(line):
    old = torch._C.parse_schema(line)
    operator = getattr(torch.ops.cuembed, old.name.removeprefix("cuembed::"))
    assert operator.default._schema.is_backward_compatible_with(old)


if __name__ == "__main__":
    torch.save(todays_objects(), sys.argv[1])
