"""Trains a two-tower recommender on a file of ratings, and compares it with the most popular items.

    pip install '.[torch,arrow]' tqdm charset-normalizer
    python examples/two_tower/train.py ratings.csv --user userId --item movieId --time timestamp

Each user's last item is held out. Recall@k is how often it is among the first k items that the user
has not rated before.
"""

import argparse
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ratings
import torch
from torch import Tensor, nn
from tqdm import tqdm

import cuembed.torch
from cuembed.torch import EmbeddingBagCollection, KeyedBags, optim

# The user tower's features, and the table of each.
FEATURES = {"user": "users", "history": "rated", "latest": "rated"}
# How many scores an evaluation holds at once.
MOST_SCORES = 2**24


class Examples(NamedTuple):
    """Tables with the columns of `FEATURES`, and the `item` that came next."""

    training: pa.Table
    # It also has `seen`, all of the user's earlier items.
    held_out: pa.Table


def make_examples(rated: ratings.Ratings, history: int) -> Examples:
    # A user's first rating of an item counts, so the held-out item is a new one.
    _, firsts = np.unique(rated.users * (rated.items.max() + 1) + rated.items, return_index=True)
    order = firsts[np.lexsort((firsts, rated.users[firsts]))]
    users, items = rated.users[order], rated.items[order]
    rows = np.arange(len(users))
    earlier = rows - np.searchsorted(users, users)

    def newest(count: int) -> pa.Array:
        """Each row's window on the user's earlier items. The windows share their memory."""
        sizes = np.minimum(earlier, count)
        return pa.LargeListViewArray.from_arrays(rows - sizes, sizes, items)

    columns = {"user": users, "history": newest(history), "latest": newest(1), "item": items}
    is_held_out = np.append(users[1:] != users[:-1], True) & (earlier > 0)
    held_out = pa.table(columns | {"seen": newest(len(rows))}).filter(is_held_out)
    return Examples(pa.table(columns).filter(~is_held_out), held_out)


class TwoTowers(nn.Module):
    def __init__(self, users: int, items: int, width: int) -> None:
        super().__init__()
        self.user_tables = EmbeddingBagCollection(
            {"users": (users, width), "rated": (items, width)}, mode="mean", features=FEATURES
        )
        self.user_layers = nn.Sequential(
            nn.Dropout(0.3),
            nn.Linear(len(FEATURES) * width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, width),
        )
        self.item_tower = cuembed.torch.Embedding(items, width)
        nn.init.normal_(self.item_tower.weight, std=0.05)

    def forward(self, batch: KeyedBags) -> Tensor:
        """A vector for each user, whose product with an item's is that item's score."""
        return self.user_layers(self.user_tables(batch).values())


def items_of(examples: pa.Table, device: str) -> Tensor:
    return KeyedBags.from_arrow(examples, ["item"]).to(device).values()


def train(
    model: TwoTowers, examples: pa.Table, counts: Tensor, options: argparse.Namespace
) -> None:
    tables, others = optim.split_parameters(model)
    optimizer = optim.Combined(
        optim.RowwiseAdagrad(tables, lr=0.05), torch.optim.AdamW(others, lr=0.003)
    )
    steps = options.epochs * -(-len(examples) // options.batch)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    with tqdm(total=steps, unit="step", disable=None) as progress:
        for epoch in range(options.epochs):
            losses = []
            for rows in torch.randperm(len(examples)).split(options.batch):
                chosen = examples.take(rows.numpy())
                batch = KeyedBags.from_arrow(chosen, list(FEATURES)).to(options.device)
                items = items_of(chosen, options.device)
                # The batch's other items are the negatives. Popular ones come up more often, which
                # the logarithm of their count makes up for.
                scores = model(batch) @ model.item_tower(items).T - counts[items].log()
                targets = torch.arange(len(items), device=options.device)
                loss = nn.functional.cross_entropy(scores, targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                losses.append(loss.detach())
                progress.update()
            progress.write(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}")


@torch.no_grad()
def recall(
    score: Callable[[KeyedBags], Tensor],
    held_out: pa.Table,
    items: int,
    options: argparse.Namespace,
) -> float:
    hits = 0
    for chosen in held_out.to_batches(max_chunksize=max(1, MOST_SCORES // items)):
        scores = score(KeyedBags.from_arrow(chosen, list(FEATURES)).to(options.device))
        seen = KeyedBags.from_arrow(chosen, ["seen"]).to(options.device)
        scores[torch.repeat_interleave(seen.lengths()), seen.values()] = -torch.inf
        best = scores.topk(min(options.k, items)).indices
        hits += (best == items_of(chosen, options.device)[:, None]).sum().item()
    return hits / len(held_out)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    ratings.add_arguments(parser)
    parser.add_argument("-k", type=positive, default=10, help="items to recommend (10)")
    parser.add_argument("--history", type=positive, default=20, help="items in a history (20)")
    parser.add_argument("--width", type=positive, default=64, help="of the embeddings (64)")
    parser.add_argument("--epochs", type=positive, default=10, help="passes over the file (10)")
    parser.add_argument("--batch", type=positive, default=512, help="ratings in a step (512)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(options.seed)

    rated = ratings.read(options)
    if not len(rated.users):
        sys.exit(f"{options.file}: it has no ratings to train on")
    training, held_out = make_examples(rated, options.history)
    if not len(held_out):
        sys.exit(f"{options.file}: no user has rated two items, so there is nothing to predict")
    users, items = int(rated.users.max()) + 1, int(rated.items.max()) + 1
    print(f"{len(rated.users):,} ratings of {items:,} items by {users:,} users")

    counts = items_of(training, options.device).bincount(minlength=items).float()
    model = TwoTowers(users, items, options.width).to(options.device)
    train(model, training, counts, options)
    model.eval()
    ours = recall(lambda batch: model(batch) @ model.item_tower.weight.T, held_out, items, options)
    popular = recall(lambda batch: counts.repeat(batch.stride(), 1), held_out, items, options)
    cuembed.synchronize()
    print(f"recall@{options.k}: {ours:.1%}, most popular items: {popular:.1%}")


if __name__ == "__main__":
    main()
