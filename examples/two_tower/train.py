"""Trains a two-tower recommender on a file of ratings, and compares it with the most popular items.

    pip install '.[torch,arrow]' tqdm charset-normalizer
    python examples/two_tower/train.py ratings.csv --user userId --item movieId --time timestamp

The tables take the file's ids as they are, integers or text, so there is no vocabulary to build.
At the end the item table is quantized, as it would be for serving.

Each user's last item is held out. Recall@k is how often it is among the first k items that the user
has not rated before.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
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


class Examples(NamedTuple):
    """Tables with the columns of `FEATURES`, and the `item` that came next."""

    # It also has `count`, how many of its rows have that item.
    training: pa.Table
    # It also has `seen`, all of the user's earlier items.
    held_out: pa.Table


def make_examples(rated: ratings.Ratings, history: int) -> Examples:
    # A user's first rating of an item counts, so the held-out item is a new one.
    _, firsts = np.unique(np.stack(rated), axis=1, return_index=True)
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
    _, kinds, counts = np.unique(items[~is_held_out], return_inverse=True, return_counts=True)
    training = pa.table(columns).filter(~is_held_out).append_column("count", [counts[kinds]])
    return Examples(training, held_out)


class TwoTowers(nn.Module):
    def __init__(self, width: int, seed: int, device: str) -> None:
        super().__init__()
        # Each table starts empty, and gives an id its row when training first meets it.
        new_table = partial(cuembed.DynamicTable, width, seed=seed, device=device)
        self.user_tables = EmbeddingBagCollection(
            {"users": new_table(), "rated": new_table()}, mode="mean", features=FEATURES
        )
        self.user_layers = nn.Sequential(
            nn.Dropout(0.3),
            nn.Linear(len(FEATURES) * width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, width),
        ).to(device)
        items = new_table(init=cuembed.init.Normal(0.05))
        self.item_tower = cuembed.torch.Embedding.from_pretrained(items, freeze=False)

    def forward(self, batch: KeyedBags) -> Tensor:
        """A vector for each user, whose product with an item's is that item's score."""
        return self.user_layers(self.user_tables(batch).values())


def column(examples: pa.Table, name: str, device: str) -> Tensor:
    return KeyedBags.from_arrow(examples, [name]).to(device).values()


def train(model: TwoTowers, examples: pa.Table, options: argparse.Namespace) -> None:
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
                items, counts = (column(chosen, name, options.device) for name in ("item", "count"))
                # The batch's other items are the negatives. Popular ones come up more often, which
                # the logarithm of their count makes up for.
                scores = model(batch) @ model.item_tower(items).T - counts.log()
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
    user_tower: Callable[[KeyedBags], Tensor],
    items: cuembed.DynamicTable | cuembed.QuantizedTable,
    held_out: pa.Table,
    options: argparse.Namespace,
) -> float:
    hits = 0
    for chosen in held_out.to_batches(max_chunksize=options.batch):
        users = user_tower(KeyedBags.from_arrow(chosen, list(FEATURES)).to(options.device))
        seen = KeyedBags.from_arrow(chosen, ["seen"]).to(options.device)
        scores, best = cuembed.top_k(
            items, users, options.k, exclude=(seen.values(), seen.offsets())
        )
        # A user who has seen nearly everything gets fewer than k items. The rest score -inf.
        is_hit = (best == column(chosen, "item", options.device)[:, None]) & scores.isfinite()
        hits += is_hit.sum().item()
    return hits / len(held_out)


def recall_of_popular_items(examples: Examples, options: argparse.Namespace) -> float:
    """Every user is the vector [1], and every item's vector is its count of ratings."""

    def ones(batch: KeyedBags) -> Tensor:
        return torch.ones(batch.stride(), 1, device=options.device)

    items, counts = (column(examples.training, name, options.device) for name in ("item", "count"))
    table = cuembed.DynamicTable(1, device=options.device)
    table.assign(items, counts.float()[:, None])
    return recall(ones, table, examples.held_out, options)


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
    formats = ["int8", "int4", "fp8_e4m3", "fp8_e5m2"]
    parser.add_argument("--format", choices=formats, default="int8", help="for serving (int8)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(options.seed)

    rated = ratings.read(options)
    if not len(rated.users):
        sys.exit(f"{options.file}: it has no ratings to train on")
    examples = make_examples(rated, options.history)
    if not len(examples.held_out):
        sys.exit(f"{options.file}: no user has rated two items, so there is nothing to predict")
    users, items = len(np.unique(rated.users)), len(np.unique(rated.items))
    print(f"{len(rated.users):,} ratings of {items:,} items by {users:,} users")

    model = TwoTowers(options.width, options.seed, options.device)
    train(model, examples.training, options)
    model.eval()
    ours = recall(model, model.item_tower.weight.table, examples.held_out, options)
    popular = recall_of_popular_items(examples, options)
    print(f"recall@{options.k}: {ours:.1%}, most popular items: {popular:.1%}")

    cuembed.torch.quantize_tables(model.item_tower, options.format)
    small = model.item_tower.weight.table
    served = recall(model, small, examples.held_out, options)
    cuembed.synchronize()
    sizes = f"{small.data.shape[1]} bytes a row in place of {4 * options.width}"
    print(f"recall@{options.k} in {options.format}: {served:.1%}, with {sizes}")


if __name__ == "__main__":
    main()
