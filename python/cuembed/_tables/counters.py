"""The numbers that a map of ids keeps beside its arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Counters(NamedTuple):
    """The array "counters". From `period` on, these are the fields of `TableHistory`."""

    seed: int
    initial_key: int
    is_named: int
    period: int = 1
    step_start: int = 1
    steps: int = 0
    hand: int = 0
    admitted: int = 0
    evicted: int = 0
    removed: int = 0
    rejected: int = 0

    def as_array(self) -> NDArray[np.int64]:
        return np.array(self, np.uint64).view(np.int64)

    def history(self) -> tuple[int, ...]:
        return self[3:]
