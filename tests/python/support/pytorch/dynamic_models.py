"""A model with dynamic tables in every kind of module, and its twin with a vocabulary."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import cuembed
import cuembed.torch as ct

ROWS, WIDTH, ENTRIES, BAGS = 40, 4, 12, 4
PADDING_ROW = 3


def raw(rows):
    """Scatters row numbers over all 64-bit patterns. Row 0 stays 0."""
    return rows * -0x61C8864680B583EB


def new_table(device, **options):
    return cuembed.DynamicTable(WIDTH, device=device, init=cuembed.init.Normal(1), **options)


def rows_of(weight, ids):
    """Zeros for an id that the table lacks."""
    return ct.embedding(ids, weight.table)


class Ranker(nn.Module):
    """`table()` makes each table that is to take `ids_of(rows)`. Two others are always plain."""

    def __init__(self, table, ids_of, mode="sum"):
        super().__init__()
        torch.manual_seed(0)
        self.ids_of = ids_of
        padding = int(ids_of(torch.tensor(PADDING_ROW)))
        self.tokens = ct.Embedding.from_pretrained(table(), False, padding)
        self.bags = ct.EmbeddingBag.from_pretrained(table(), False, mode="sum")
        self.pooled = ct.EmbeddingBagCollection(
            {"users": table(), "plain": (ROWS, 6), "tags": table()},
            features={"a": "users", "b": "plain", "c": "tags"},
            mode={"users": mode, "plain": "sum", "tags": "mean"},
        )
        self.sequences = ct.EmbeddingCollection(
            {"items": table(), "words": ct.TableConfig(ROWS, WIDTH, padding_idx=1)},
            features={"a": "items", "b": "words", "c": "items"},
        )
        self.gate = nn.Parameter(torch.rand(ENTRIES))

    def forward(self, rows, starts, scale=1.0):
        ids = self.ids_of(rows)
        offsets = torch.cat(
            [starts + key * ENTRIES for key in range(3)] + [starts[:1] + 3 * ENTRIES]
        )
        batch = ct.KeyedBags(["c", "b", "a"], torch.cat([ids[0], rows[1], ids[2]]), offsets)
        outs = [
            self.tokens(ids[0]),
            self.bags(ids[1], starts, self.gate),
            self.pooled(batch).values(),
            *(own.values() for own in self.sequences(batch).values()),
        ]
        return sum((out.float() * scale).sin().sum() for out in outs)


def dynamic_model(device, mode="sum", **options):
    return Ranker(lambda: new_table(device, **options), raw, mode).to(device)


def dynamic_weights(model):
    return {
        name: weight
        for name, weight in model.named_parameters()
        if isinstance(getattr(weight, "table", None), cuembed.DynamicTable)
    }


def twins(device, mode="sum"):
    """The second has plain tables, which hold the rows that the first one's ids will get."""
    ours = dynamic_model(device, mode)
    plain = Ranker(lambda: torch.zeros(ROWS, WIDTH), torch.clone, mode).to(device)
    for name, weight in dynamic_weights(copy.deepcopy(ours)).items():
        rows = ct.embedding(raw(torch.arange(ROWS, device=device)), weight)
        plain.get_parameter(name).detach().copy_(rows.detach())
    plain.tokens.weight.detach()[PADDING_ROW] = 0
    return ours, plain


def batch(device, seed, rows=ROWS):
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(ENTRIES + 1, (BAGS,), generator=generator).sort().values
    starts[0] = 0
    return torch.randint(rows, (3, ENTRIES), generator=generator).to(device), starts.to(device)


def optimizer_for(model, rule="Adam", **options):
    tables, others = ct.optim.split_parameters(model)
    fused = getattr(ct.optim, rule)(tables, lr=0.1, **options)
    return ct.optim.Combined(fused, torch.optim.SGD(others, lr=0.1))


def train(run, optimizer, device, seeds, rows=ROWS):
    for seed in seeds:
        optimizer.zero_grad()
        run(*batch(device, seed, rows)).backward()
        optimizer.step()


def assert_like_plain(ours, plain):
    """Row numbers differ between the two, and so does the order of some sums."""
    dynamic = dynamic_weights(ours)
    for name, expected in plain.named_parameters():
        found = ours.get_parameter(name)
        if name in dynamic:
            ids = raw(torch.arange(ROWS, device=found.device))
            is_known = torch.isin(ids, torch.as_tensor(found.table.ids()))
            assert len(found.table) == is_known.sum() > 0
            found, expected = rows_of(found, ids)[is_known], expected[is_known]
        assert_close(found, expected, rtol=1e-4, atol=1e-4)


def assert_same_bits(found, expected):
    """Of two modules, or of two optimizers."""
    found, expected = found.state_dict(), expected.state_dict()
    assert_close(found.get("state", found), expected.get("state", expected), rtol=0, atol=0)
