"""Trains a text classifier that tells which standard-library package a docstring is from."""

import time
from typing import get_args

import numpy as np

from .._tables.quantized import Quantization, QuantizedTable
from .corpus import read_docstrings
from .device import choose_device
from .model import TABLE_ROWS, WIDTH, Classifier, hash_ngrams

EPOCHS = 12
BATCH_SIZE = 64


def run(wanted_device: str) -> None:
    device = choose_device(wanted_device)
    print(f"Running on {device.description}.", flush=True)
    packages, texts, labels = read_docstrings()
    print(f"Task: tell a docstring's package, out of {', '.join(packages)}.", flush=True)

    bags = [hash_ngrams(text) for text in texts]
    held_out, training = np.split(np.random.default_rng(0).permutation(len(bags)), [len(bags) // 5])
    model = Classifier(device, len(packages))
    test_batch = model.make_batch([bags[i] for i in held_out], labels[held_out])
    batches = [
        model.make_batch([bags[i] for i in members], labels[members])
        for members in np.array_split(training, -(-len(training) // BATCH_SIZE))
    ]
    lookups = sum(len(bags[i]) for i in training)
    print(
        f"{len(training):,} docstrings to train on, as {lookups:,} n-grams in a table of "
        f"{TABLE_ROWS:,} x {WIDTH}; {len(held_out):,} held out.\n"
    )

    seconds = []
    for epoch in range(1, EPOCHS + 1):
        start = time.perf_counter()
        loss = float(sum(model.train(batch) for batch in batches)) / len(training)
        seconds.append(time.perf_counter() - start)
        print(f"epoch {epoch:2}/{EPOCHS}  loss {loss:.3f}  {seconds[-1]:.2f} s", flush=True)

    def accuracy(table: QuantizedTable | None = None) -> float:
        return float(np.mean(np.array(model.predict(test_batch, table)) == labels[held_out]))

    majority = np.bincount(labels[training]).argmax()
    baseline = np.mean(labels[held_out] == majority)
    print(
        f"\nHeld-out accuracy: {accuracy():.1%} "
        f"(majority baseline: {baseline:.1%}, by always saying {packages[majority]})"
    )
    print(
        f"Speed: {lookups / np.median(seconds):,.0f} lookups a second "
        "(forward, transpose and a step of row-wise Adagrad, in the median epoch)"
    )
    print(f"\nThe table takes {TABLE_ROWS * WIDTH * 4 / 2**20:.0f} MiB as float32. Quantized:")
    for table in map(model.quantized, get_args(Quantization)):
        print(f"{table.format:>10}  {table.nbytes / 2**20:2.0f} MiB  {accuracy(table):.1%}")
