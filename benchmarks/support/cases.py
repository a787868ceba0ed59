"""The shapes that are measured."""

import itertools
import random
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import bfloat16, float16, float32, int32, int64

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
    # What is odd about the indices or, in the last two, about ragged bags.
    oddity: Literal["sorted", "equal", "unshuffled", "giant-bag", "mostly-empty"] | None = None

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


@dataclass(frozen=True)
class ModuleCase:
    """An `Embedding` or, with a mode, an `EmbeddingBag`, with offsets unless it has weights."""

    name: str
    rows: int
    width: int
    ids: tuple[int, ...]
    dtype: torch.dtype = float32
    mode: str | None = None
    sparse: bool = False
    has_learned_weights: bool = False
    # Whether a training step costs the GPU less than the host.
    is_small: bool = True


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
# For the scripts that, without a GPU, only show that they work.
SHRUNKEN_SUITE = [
    replace(case, rows=max(case.rows // 100, 16), batch=case.batch // 64) for case in SUITE
]

# The tables of MLPerf's DLRM-DCNv2, with at most 10M rows, and their hotness.
DLRM = (
    *((10 * M, 3), (39_060, 2), (17_295, 1), (7_424, 2), (20_265, 6), (3, 1), (7_122, 1)),
    *((1_543, 1), (63, 1), (10 * M, 7), (3_067_956, 3), (405_282, 8), (10, 1), (2_209, 6)),
    *((11_938, 9), (155, 5), (4, 1), (976, 1), (14, 1), (10 * M, 12), (10 * M, 100)),
    *((10 * M, 27), (590_152, 10), (12_973, 3), (108, 1), (36, 1)),
)
MANY_TABLES = tuple((100_000, 8 << t % 5, (1, 2, 5, 20)[t % 4]) for t in range(256))

RANKING = tuple((20_000, 16 << t % 3, (1, 1, 3, 10)[t % 4]) for t in range(1_000))

EAGER_SETS = [
    SetCase("dlrm", float32, 8_192, tuple((rows, 128, hotness) for rows, hotness in DLRM)),
    SetCase("one-hot-26", float32, 16_384, tuple((rows, 128, 1) for rows, _ in DLRM)),
    SetCase("many-tables", float16, 2_048, MANY_TABLES),
    SetCase("ranking-1000", float16, 1_024, RANKING),
]
TRAIN = [*SUITE, *EAGER_SETS]
# Unpooled: each of a table's bags is one row of the result.
SEQUENCES = SetCase("sequences", float32, 104_857, ((1_677_721, 128, 1),) * 10)
# Their steps cost the GPU next to nothing, and so show the host's time.
TINY_SETS = [SetCase(f"{n} tables", float32, 2, ((100, 16, 1),) * n) for n in (4, 1_000)]
SMALL_CALL = Case("small call", 1_000, 64, float32, 32, 8, 1.05, int64)

EVERYDAY_MODULES = [
    ModuleCase("positions", 512, 768, (128,)),
    ModuleCase("small table", 1_000, 16, (1_024,)),
    ModuleCase("BERT's words", 30_522, 768, (32, 128)),
    ModuleCase("Llama's tokens", 128_256, 4_096, (8,), bfloat16, is_small=False),
    ModuleCase("mean bags", 100_000, 64, (64, 40), mode="mean"),
    ModuleCase("sparse bags", M, 64, (2_048, 20), mode="sum", sparse=True),
    ModuleCase("memory layer", M, 1_024, (8_192, 128), float16, "sum", False, True, False),
]
SHRUNKEN_MODULES = [
    replace(case, rows=min(case.rows, 100), ids=(min(case.ids[0], 4), *case.ids[1:]))
    for case in EVERYDAY_MODULES
]


# The first table is 8, 6 or 3 wide. The last two shift every later column out of alignment.
MIXED_SETS = [
    SetCase(
        f"{dtype.itemsize}B-h{hotness}-w{first}",
        dtype,
        4_096,
        tuple((200_000, width, hotness) for width in (first, *(128,) * 16)),
    )
    for dtype, hotness, first in itertools.product((float16, float32), (1, 4, 20), (8, 6, 3))
]


def shrunken(case: SetCase) -> SetCase:
    shapes = tuple((min(rows, 1_000), width, hotness) for rows, width, hotness in case.shapes)
    return replace(case, batch=case.batch // 64, shapes=shapes)


SHRUNKEN_SETS = [shrunken(case) for case in EAGER_SETS]

# Between and beyond the suite's shapes: each changes one thing in this one.
PLAIN = Case("plain", M, 64, float16, 32_768, 16, 1.05, int32)
SHAPES = [
    PLAIN,
    *(replace(PLAIN, name=f"width-{w}", width=w) for w in (1, 2, 3, 4, 12, 24, 33, 100, 136, 257)),
    *(
        replace(PLAIN, name=f"width-{w}", width=w, rows=100_000, batch=4_096)
        for w in (1_000, 4_099, 8_192)
    ),
    *(
        replace(PLAIN, name=f"batch-{b}", batch=b)
        for b in (1, 16, 128, 129, 2_560, 2_600, 8_192, 8_300, 34_000, 100_000, 136_000, M)
    ),
    *(
        replace(PLAIN, name=f"hotness-{h}", hotness=h, batch=(1 << 19) // h, alpha=0.0)
        for h in (1, 2, 3, 5, 17, 100, 1_000)
    ),
    *(replace(PLAIN, name=odd, oddity=odd) for odd in ("sorted", "equal", "unshuffled")),
    *(replace(PLAIN, name=odd, oddity=odd, hotness=None) for odd in ("giant-bag", "mostly-empty")),
    replace(PLAIN, name="bfloat16", dtype=bfloat16),
]

EVEN_BAGS = [case for case in SUITE[:7] if case.name != "uniform"]


def drawn_cases(count: int, seed: int) -> list[Case]:
    """Shapes of more than 100,000 lookups, of the even widths that cuEmbed takes too."""
    rng, cases = random.Random(seed), []
    while len(cases) < count:
        rows, lookups = int(10 ** rng.uniform(1.5, 7)), 10 ** rng.uniform(5.01, 6.9)
        width, hotness = 2 * int(2 ** rng.uniform(0, 9)), int(100 ** rng.random())
        if rows * width > 1e9 or lookups * width > 3e8 or rows < 20 * hotness:
            continue
        dtype, alpha = rng.choice((float16, float32)), rng.choice((0.0, 1.05, 1.15))
        name = f"r{rows}-w{width}-{dtype.itemsize}B-h{hotness}-a{alpha}"
        cases.append(Case(name, rows, width, dtype, int(lookups / hotness), hotness, alpha, int32))
    return cases


# What tune.py measures. None is a shape of the suite or the sweep.
TUNING = [
    Case("tuning", 2 * M, width, dtype, batch, hotness, alpha, int32)
    for width, dtype in ((16, float16), (48, float32), (192, bfloat16))
    for batch, hotness, alpha in (
        *((500, 6, 1.05), (2_000, 12, 0.0), (1_500, 50, 1.1), (40_000, 3, 1.05)),
        *((25_000, 30, 0.0), (60_000, 40, 1.1), (1_000, None, 1.05), (20_000, None, 1.05)),
    )
]
TUNING_SET = SetCase(
    "tuning", float16, 4_000, tuple((200_000, 16 << t % 4, (1, 3, 30)[t % 3]) for t in range(48))
)

SETS = {
    "suite": SUITE,
    "sweep": SWEEP,
    "shapes": SHAPES,
    "drawn": drawn_cases(40, seed=0),
    "offsets": EVEN_BAGS,
    "inference": SUITE,
    "train": TRAIN,
    "mixed": MIXED_SETS,
    "autograd": SUITE,
    "cpu": CPU_SUITE,
}
