"""Reads the named tables and the keyed batches that the collections take."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def read_names(
    caller: str,
    tables: Mapping[str, object],
    features: Mapping[str, str] | None,
    mode: str | Mapping[str, str],
) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """The table of each feature, and the mode of each table."""
    if not isinstance(tables, Mapping) or not isinstance(features, Mapping | None):
        raise TypeError(f"{caller}: tables and features must be dicts by name")
    features = {name: name for name in tables} if features is None else features
    modes = mode if isinstance(mode, Mapping) else dict.fromkeys(tables, mode)
    if not features:
        raise ValueError(f"{caller}: there are no features, expected 1 or more")
    taken = nn.ModuleDict()
    for name in tables:
        if not isinstance(name, str) or not name or "." in name or hasattr(taken, name):
            raise ValueError(
                f"{caller}: a table is named {name!r}, expected a name for a submodule: a string "
                "with no dot that is not an attribute of nn.ModuleDict"
            )
    for feature, name in features.items():
        if name not in tables:
            raise ValueError(f"{caller}: feature {feature!r} names {name!r}, which is not a table")
    if set(modes) != set(tables):
        raise ValueError(f"{caller}: mode names {sorted(modes)}, expected {sorted(tables)}")
    return features, modes


def shape_of(caller: str, name: str, table: object) -> tuple[int, int]:
    shape = table.shape if isinstance(table, Tensor) else table
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(
            f"{caller}: table {name!r} is {shape!r}, expected (rows, width) or a matrix"
        )
    return shape[0], shape[1]


def read_batch(
    caller: str, wanted: list[str], features: Any
) -> tuple[Tensor, Tensor, Tensor | None, bool]:
    """The wanted features' indices, offsets and weights, and whether unused indices follow."""
    keys, indices, offsets, weights = unpack(caller, features)
    if keys != wanted:
        indices, offsets, weights = _select(caller, wanted, keys, indices, offsets, weights)
    return indices, offsets, weights, len(keys) != len(wanted)


def unpack(caller: str, features: Any) -> tuple[list[str], Tensor, Tensor, Tensor | None]:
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
    weights = features.weights_or_none() if hasattr(features, "weights_or_none") else None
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


def _select(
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
    if nnz == 0:
        return indices, moved, weights
    starts = offsets_of(cuts[:, -1] - cuts[:, 0])[:-1]
    positions = torch.arange(nnz, device=indices.device)
    feature = (torch.searchsorted(starts, positions, right=True) - 1).clamp(min=0)
    sources = positions + (cuts[:, 0] - starts)[feature]
    inside = sources.clamp(0, nnz - 1)
    # Bad offsets give the index -1, which the lookup then reports.
    picked = indices[inside].where(inside == sources, -1)
    return picked, moved, None if weights is None else weights[inside]
