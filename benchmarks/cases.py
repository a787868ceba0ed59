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

    @property
    def tables(self) -> tuple["Case", ...]:
        return (self,)


@dataclass(frozen=True)
class SetCase:
    """Many tables with one feature each."""

    name: str
    dtype: torch.dtype
    batch: int
    shapes: tuple[tuple[int, int, int], ...]  # rows, width and hotness

    @property
    def tables(self) -> tuple[Case, ...]:
        return tuple(
            Case(self.name, rows, width, self.dtype, self.batch, hotness, 1.05, int64)
            for rows, width, hotness in self.shapes
        )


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

# The tables of MLPerf's DLRM-DCNv2, with at most 10M rows, and their hotness.
DLRM = (
    *((10 * M, 3), (39_060, 2), (17_295, 1), (7_424, 2), (20_265, 6), (3, 1), (7_122, 1)),
    *((1_543, 1), (63, 1), (10 * M, 7), (3_067_956, 3), (405_282, 8), (10, 1), (2_209, 6)),
    *((11_938, 9), (155, 5), (4, 1), (976, 1), (14, 1), (10 * M, 12), (10 * M, 100)),
    *((10 * M, 27), (590_152, 10), (12_973, 3), (108, 1), (36, 1)),
)
MANY_TABLES = tuple((100_000, 8 << t % 5, (1, 2, 5, 20)[t % 4]) for t in range(256))

TRAIN = [
    *SUITE,
    SetCase("dlrm", float32, 8_192, tuple((rows, 128, hotness) for rows, hotness in DLRM)),
    SetCase("many-tables", float16, 2_048, MANY_TABLES),
]

SETS = {"suite": SUITE, "sweep": SWEEP, "train": TRAIN, "cpu": CPU_SUITE}
