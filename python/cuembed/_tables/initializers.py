"""The initializers of `cuembed.init`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, SupportsIndex, TypeVar

from .. import _core
from .._arguments import read_integer, stream_handle
from .._frameworks import FRAMEWORKS
from .._types import Stream, SupportsDLPack
from .cached import CachedTable

_Table = TypeVar("_Table", bound=SupportsDLPack | CachedTable)

# The values of `init::Distribution::Kind`.
_CONSTANT, _UNIFORM, _NORMAL = range(3)


@dataclass(frozen=True)
class Initializer(ABC):
    """The base of `Uniform`, `Normal` and `Constant`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            where = f"{type(self).__name__}: {field.name} is {value!r}"
            if isinstance(value, bool) or not hasattr(value, "__float__"):
                raise TypeError(f"{where}, expected a number")
            if not math.isfinite(value):
                raise ValueError(f"{where}, expected a finite number")
            object.__setattr__(self, field.name, float(value))

    @abstractmethod
    def _describe(self) -> tuple[int, float, float]:
        """The kind, shift and scale of `init::Distribution`."""

    def fill(
        self,
        table: _Table,
        *,
        seed: SupportsIndex,
        name: str,
        first_row: SupportsIndex = 0,
        row_step: SupportsIndex = 1,
        stream: Stream | None = None,
    ) -> _Table:
        """Writes every row in place, with no temporary and no wait for the GPU.

        A float32 table is the float64 one rounded, and a 16-bit table is the float32 one rounded.

        Args:
            table: A writable `[rows, width]` array of any float type, or a `CachedTable`.
            seed: Any 64-bit pattern, signed or not.
            name: The table's name. Tables of different names get independent numbers.
            first_row: The id of row 0, which is any 64-bit pattern.
            row_step: Row `r` has the id `first_row + r * row_step`, modulo 2^64.
            stream: The CUDA stream to work on; by default the framework's current one.

        Returns:
            `table`.

        Raises:
            TypeError, ValueError: The table is not a writable matrix of floats, or its type is too
                narrow for the numbers. Nothing is written.
        """
        if not isinstance(name, str):
            raise TypeError(f"fill: name has type {type(name).__name__}, expected a string")
        is_cached = isinstance(table, CachedTable)
        _core.fill(
            FRAMEWORKS,
            table.host_table if isinstance(table, CachedTable) else table,
            self._describe(),
            read_bits("fill: seed", seed),
            name.encode(errors="surrogatepass"),
            read_bits("fill: first_row", first_row),
            read_bits("fill: row_step", row_step),
            None if is_cached else stream_handle(stream),
        )
        return table


@dataclass(frozen=True)
class Uniform(Initializer):
    """Uniform between `low` and `high`. Rounding to the table's type may reach either."""

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise ValueError(f"Uniform: low is {self.low}, which is above high, {self.high}")

    def _describe(self) -> tuple[int, float, float]:
        return _UNIFORM, self.low, self.high - self.low


@dataclass(frozen=True)
class Normal(Initializer):
    """Normal, with standard deviation `std`, which comes first."""

    std: float
    mean: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std < 0:
            raise ValueError(f"Normal: std is {self.std}, expected 0 or more")

    def _describe(self) -> tuple[int, float, float]:
        return _NORMAL, self.mean, self.std


@dataclass(frozen=True)
class Constant(Initializer):
    """`value` in every element."""

    value: float

    def _describe(self) -> tuple[int, float, float]:
        return _CONSTANT, self.value, 0.0


def read_bits(what: str, value: Any) -> int:
    number = read_integer(what, value)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{what} is {number}, which does not fit in 64 bits")
    return number % 2**64
