"""Trains a small DLRM-style click model: cuembed owns the tables, PyTorch the dense layers.

It runs on the GPU if there is one. The clicks are synthetic: each table row has a hidden score,
and the chance of a click follows the scores of a sample's rows.
"""

import argparse

import torch
from torch import Tensor, nn

import cuembed

WIDTH = 16
DENSE_FEATURES = 4
TABLE_ROWS = [5000, 2000, 2000, 500, 500, 100, 30, 7]
# The table and the longest bag of each feature. The first two share a table, as an item and a
# history of items would.
FEATURES = [(0, 1), (0, 20), (1, 1), (2, 3), (3, 1), (4, 8), (5, 1), (6, 2), (7, 1)]


class Clicks:
    def __init__(self) -> None:
        self.scores = [torch.randn(rows) for rows in TABLE_ROWS]

    def draw(self, batch: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Dense features, indices, offsets and labels. The bags come feature by feature."""
        dense = torch.randn(batch, DENSE_FEATURES)
        logits = 0.5 * dense[:, 0]
        all_indices, all_lengths = [], []
        for table, longest in FEATURES:
            lengths = torch.randint(1, longest + 1, (batch,))
            samples = torch.repeat_interleave(lengths)
            indices = (torch.rand(len(samples)) ** 3 * TABLE_ROWS[table]).long()  # a few are hot
            logits.index_add_(0, samples, self.scores[table][indices] / lengths[samples])
            all_indices.append(indices)
            all_lengths.append(lengths)
        offsets = nn.functional.pad(torch.cat(all_lengths).cumsum(0), (1, 0))
        return dense, torch.cat(all_indices), offsets, torch.bernoulli(logits.sigmoid())


class DenseLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        vectors = len(FEATURES) + 1
        self.pairs = torch.triu_indices(vectors, vectors, offset=1)
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, 32), nn.ReLU(), nn.Linear(32, WIDTH))
        inputs = vectors * WIDTH + self.pairs.shape[1]
        self.top = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        side_by_side = torch.cat([self.bottom(dense), pooled], dim=1)
        vectors = side_by_side.view(len(dense), -1, WIDTH)
        dots = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([side_by_side, dots], dim=1)).squeeze(1)


def train(steps: int, batch: int) -> None:
    clicks = Clicks()
    tables = cuembed.TableSet(
        [0.01 * torch.randn(rows, WIDTH) for rows in TABLE_ROWS],
        mode="mean",
        features=[table for table, _ in FEATURES],
    )
    table_optimizer = cuembed.optim.RowwiseAdagrad(tables, lr=0.05)
    layers = DenseLayers()
    layer_optimizer = torch.optim.Adam(layers.parameters(), lr=0.003)

    for step in range(1, steps + 1):
        dense, indices, offsets, labels = clicks.draw(batch)
        pooled, t = tables.forward(indices, offsets, return_transpose=True)
        pooled.requires_grad_()  # autograd ends here, and the fused update takes over
        loss = nn.functional.binary_cross_entropy_with_logits(layers(dense, pooled), labels)
        layer_optimizer.zero_grad()
        loss.backward()
        layer_optimizer.step()
        table_optimizer.step(pooled.grad, t)
        if step == 1 or step % 50 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")

    dense, indices, offsets, labels = clicks.draw(20_000)
    with torch.no_grad():
        guesses = layers(dense, tables.forward(indices, offsets)) > 0
    accuracy, click_rate = (guesses == labels).float().mean().item(), labels.mean().item()
    print(f"accuracy: {accuracy:.1%}, majority baseline: {max(click_rate, 1 - click_rate):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=1024)
    args = parser.parse_args()
    print(f"Running on {args.device}")
    torch.set_default_device(args.device)
    torch.manual_seed(0)
    train(args.steps, args.batch)
