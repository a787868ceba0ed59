"""How a collection's tables are declared, and how new ones get their first numbers."""

import math
import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from ... import _core
from ...init import Initializer, Uniform
from .._private import is_fake

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class TableConfig:
    """A new table of a collection.

    Args:
        rows, width: Its shape.
        dtype: Its float type; by default the collection's.
        init: One of `cuembed.init`; by default uniform within `1 / sqrt(rows)`.
        padding_idx: A row that starts as zeros and gets no gradient, as in `nn.Embedding`. A pooled
            collection also leaves it out of its bags.
    """

    rows: int
    width: int
    _: KW_ONLY
    dtype: torch.dtype | None = None
    init: Initializer | None = None
    padding_idx: int | None = None

    def __post_init__(self) -> None:
        self._read_integer("rows", 0, math.inf)
        self._read_integer("width", 1, math.inf)
        if self.padding_idx is not None:
            self._read_integer("padding_idx", -self.rows, self.rows - 1)
        if self.dtype is not None and self.dtype not in FLOAT_TYPES:
            raise TypeError(
                f"TableConfig: dtype is {self.dtype!r}, expected torch.float32, float16, bfloat16 "
                "or float64"
            )
        if not isinstance(self.init, Initializer | None):
            raise TypeError(
                f"TableConfig: init has type {type(self.init).__name__}, expected Uniform, Normal "
                "or Constant from cuembed.init; or fill a tensor, and give that as the table"
            )

    def _read_integer(self, name: str, least: int, most: float) -> None:
        given = getattr(self, name)
        if isinstance(given, bool) or not isinstance(given, SupportsIndex):
            raise TypeError(f"TableConfig: {name} is {given!r}, expected an integer")
        if not least <= (number := operator.index(given)) <= most:
            expected = f"{least} or more" if most == math.inf else f"{least} to {most}"
            raise ValueError(f"TableConfig: {name} is {number}, expected {expected}")
        object.__setattr__(self, name, number)

    def _initializer(self) -> Initializer:
        bound = 1 / math.sqrt(max(self.rows, 1))
        return self.init or Uniform(-bound, bound)


def config_of(caller: str, name: str, table: Any) -> TableConfig:
    """The declaration of a table, which may also be given as its shape or as a tensor."""
    if isinstance(table, TableConfig):
        return table
    shape = table.shape if isinstance(table, Tensor) else table
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(
            f"{caller}: table {name!r} is {shape!r}, expected (rows, width), a TableConfig or a "
            "matrix"
        )
    try:
        return TableConfig(*shape)
    except (TypeError, ValueError) as error:
        reason = str(error).removeprefix("TableConfig: ")
        raise type(error)(f"{caller}: in table {name!r}, {reason}") from None


def draw_seed() -> int:
    """From PyTorch's generator, so that `torch.manual_seed` decides the tables."""
    seed = torch.randint(2**62, (), device="cpu")
    return 0 if is_fake(seed) else int(seed)


def prefer_huge_pages(table: Tensor) -> None:
    """For a table that is about to get its first numbers, which is when its pages are allocated.

    PyTorch's memory comes in small pages. A lookup in a large table then spends up to half its time
    on missing the TLB.
    """
    if type(table) in (Tensor, nn.Parameter) and table.is_cpu and table.is_contiguous():
        _core.prefer_huge_pages(table.data_ptr(), table.nbytes)


def initialize(
    table: Tensor, initializer: Initializer, seed: int, name: str, padding_idx: int | None
) -> None:
    if table.is_meta or is_fake(table):
        return
    prefer_huge_pages(table)
    with torch.no_grad():
        initializer.fill(table.detach(), seed=seed, name=name)
        if padding_idx is not None:
            table[padding_idx].zero_()
