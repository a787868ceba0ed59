"""Reads the keyed batches that the collections take."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn


def read_batch(
    caller: str, wanted: list[str], features: Any, is_weighted: bool | None = None
) -> tuple[Tensor, Tensor, Tensor | None, bool]:
    """The wanted features' indices, offsets and weights, and whether unused indices follow."""
    keys, indices, offsets, weights = unpack(caller, features, is_weighted)
    has_repeats = len(set(wanted)) != len(wanted)
    if keys != wanted or has_repeats:
        indices, offsets, weights = select(caller, wanted, keys, indices, offsets, weights)
    return indices, offsets, weights, len(keys) != len(wanted) or has_repeats


def unpack(
    caller: str, features: Any, is_weighted: bool | None = None
) -> tuple[list[str], Tensor, Tensor, Tensor | None]:
    has_offsets = hasattr(features, "offsets")
    if not hasattr(features, "keys") or not (has_offsets or hasattr(features, "lengths")):
        raise TypeError(
            f"{caller}: features has type {type(features).__name__}, expected a KeyedBags or the "
            "like, with keys(), values(), and offsets() or lengths()"
        )
    if hasattr(features, "variable_stride_per_key") and features.variable_stride_per_key():
        raise ValueError(f"{caller}: the features have different batch sizes, expected one for all")
    keys = list(features.keys())
    offsets = features.offsets() if has_offsets else offsets_of(features.lengths())
    if not keys or offsets.dim() != 1 or (offsets.shape[0] - 1) % len(keys) != 0:
        raise ValueError(
            f"{caller}: offsets has shape {tuple(offsets.shape)}, expected {len(keys)} keys * "
            "batch + 1 entries"
        )
    takes_weights = (is_weighted is None or is_weighted) and hasattr(features, "weights_or_none")
    weights = features.weights_or_none() if takes_weights else None
    if is_weighted and weights is None:
        raise ValueError(f"{caller}: is_weighted is True, but the batch has no weights")
    indices = features.values()
    if isinstance(weights, Tensor) and weights.shape != indices.shape:
        raise ValueError(
            f"{caller}: weights has shape {tuple(weights.shape)}, expected {tuple(indices.shape)}"
        )
    return keys, indices, offsets, weights


def offsets_of(lengths: Tensor) -> Tensor:
    return nn.functional.pad(lengths.reshape(-1).cumsum(0), (1, 0))


def key_numbers(caller: str, wanted: list[str], keys: list[str]) -> dict[str, int]:
    """The position of each key, once it is clear that the batch has the wanted ones."""
    numbers = {key: number for number, key in enumerate(keys)}
    if missing := [key for key in wanted if key not in numbers]:
        raise ValueError(f"{caller}: the batch has no feature {missing[0]!r}")
    if len(numbers) != len(keys):
        raise ValueError(f"{caller}: the batch has a key twice")
    return numbers


def key_order(caller: str, wanted: list[str], keys: list[str]) -> list[int]:
    """The feature that reads each key of a batch, or -1.

    A table set has one feature for a key. If several want the same key, this lists the keys that
    many times, for the batch that `repeated` makes.
    """
    numbers, order = key_numbers(caller, wanted, keys), [-1] * len(keys)
    for feature, key in enumerate(wanted):
        place = numbers[key]
        if place >= len(order):
            order += [-1] * len(keys)
        order[place], numbers[key] = feature, place + len(keys)
    return order


def repeated(
    copies: int, indices: Tensor, offsets: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The batch several times over."""
    later = [offsets[1:].long() + copy * indices.shape[0] for copy in range(1, copies)]
    weights = None if weights is None else torch.cat([weights] * copies)
    return torch.cat([indices] * copies), torch.cat([offsets, *later]), weights


def select(
    caller: str,
    wanted: list[str],
    keys: list[str],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Moves the wanted features to the front, in their order, without a wait for the GPU."""
    numbers = key_numbers(caller, wanted, keys)
    batch, nnz = (offsets.shape[0] - 1) // len(keys), indices.shape[0]
    cuts = torch.stack([offsets[numbers[key] * batch :][: batch + 1] for key in wanted]).long()
    moved = offsets_of(cuts.diff(dim=1))
    # Offsets outside the indices give bad ones, which the lookup then reports.
    moved = moved.where((cuts.clamp(0, nnz) == cuts).all(), -1)
    if nnz == 0:
        return indices, moved, weights
    starts = offsets_of(cuts[:, -1] - cuts[:, 0])[:-1]
    positions = torch.arange(nnz * max(Counter(wanted).values()), device=indices.device)
    feature = (torch.searchsorted(starts, positions, right=True) - 1).clamp(min=0)
    sources = (positions + (cuts[:, 0] - starts)[feature]).clamp(0, nnz - 1)
    # PyTorch cannot index a tensor of uint64 on every device.
    indices = indices.view(torch.int64) if indices.dtype == torch.uint64 else indices
    return indices[sources], moved, None if weights is None else weights[sources]
