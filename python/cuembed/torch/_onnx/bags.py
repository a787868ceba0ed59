"""Cuts a list into bags, or pads it, by its offsets."""

from typing import Any

import torch
from torch import Tensor


def _count(size: Any, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def checked_offsets(offsets: Tensor, nnz: Any, may_end_early: bool = False) -> Tensor:
    """The offsets as int64. Reading them fails unless they run from 0 to `nnz` without falling."""
    offsets = offsets.long()
    is_good = (torch.cat([offsets[:1], offsets[:-1]]) <= offsets) & (offsets[:1] == 0)
    is_good = is_good & (offsets[-1:] <= nnz if may_end_early else offsets[-1:] == nnz)
    positions = _count(offsets.shape[0], offsets)
    return offsets.index_select(0, positions + (~is_good).long() * offsets.shape[0])


def bag_of_each(offsets: Tensor, nnz: Any) -> Tensor:
    """The bag of each position. One that follows the last bag gets the number of bags."""
    ends = offsets[1:]
    return offsets.new_zeros(nnz + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def jagged_to_dense(
    values: Tensor, offsets: Tensor, length: int, pad: float, keep: str, padding_side: str
) -> Tensor:
    total = values.shape[0]
    offsets = checked_offsets(offsets, total)
    starts, ends = offsets[:-1, None], offsets[1:, None]
    kept = (ends - starts).clamp(max=length)
    steps = _count(length, offsets) - (length - kept if padding_side == "left" else 0)
    sources = steps + (ends - kept if keep == "last" else starts)
    is_padding = (steps < 0) | (steps >= kept)
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), pad)])
    # The padding is the last row.
    return padded[sources.masked_fill(is_padding, -1)]
