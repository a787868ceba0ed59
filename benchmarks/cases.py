"""The shapes that are measured."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import float16, float32, int32, int64

M = 1_000_000


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    width: int
    dtype: torch.dtype
    batch: int
    hotness: int | None  # None: ragged, weighted CSR bags
    alpha: float  # the exponent of the indices' power law; 0 is uniform
    index_dtype: torch.dtype


SUITE = [
    Case("headline", 10 * M, 256, float16, 65_536, 64, 1.15, int32),
    Case("uniform", 10 * M, 256, float16, 65_536, 64, 0.0, int32),
    Case("mid", 10 * M, 128, float32, 32_768, 16, 1.05, int64),
    Case("narrow", 10 * M, 32, float32, 131_072, 16, 1.05, int32),
    Case("tiny-width", 10 * M, 8, float16, 131_072, 16, 1.05, int32),
    Case("one-hot", 10 * M, 128, float32, 131_072, 1, 1.05, int64),
    Case("small-batch", M, 128, float32, 1_024, 64, 1.05, int32),
    Case("ragged", 10 * M, 128, float16, 32_768, None, 1.05, int64),
    Case("few-rows", 16, 128, float32, 131_072, 1, 0.0, int64),
    Case("tokens", 131_072, 4_096, float16, 32_768, 1, 1.05, int64),
    Case("odd-width", M, 50, float16, 65_536, 20, 1.05, int32),
]

SWEEP = [
    Case(f"a{a}-r{rows}M-w{width}-b{batch}-h{hot}", rows * M, width, float32, batch, hot, a, int32)
    for a, rows, width, batch, hot in itertools.product(
        (0.0, 1.05, 1.15), (1, 10), (32, 128), (1_024, 32_768, 131_072), (1, 16, 64)
    )
]

CPU_SUITE = [
    replace(case, rows=max(case.rows // 10, 16), batch=case.batch // 8, dtype=dtype)
    for dtype in (float32, float16)
    for case in SUITE
]

SETS = {"suite": SUITE, "sweep": SWEEP, "cpu": CPU_SUITE}
