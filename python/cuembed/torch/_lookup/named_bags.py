"""Joins bags that are given key by key, in the forms that programs hold them in."""

from collections.abc import Mapping, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._frameworks import signed_id

_CALLER = "KeyedBags.from_dict"


def join_bags(
    bags: Mapping[str, Any], weights: Mapping[str, Any]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """All indices, the lengths as `[keys, batch]`, and the weights if any key has them."""
    if not isinstance(bags, Mapping) or not isinstance(weights, Mapping):
        raise TypeError(f"{_CALLER}: bags and weights must be dicts by key")
    if not bags:
        raise ValueError(f"{_CALLER}: there are no keys, expected 1 or more")
    if strays := [key for key in weights if key not in bags]:
        raise ValueError(f"{_CALLER}: there are weights for {strays[0]!r}, but no bags")
    each = {key: _flat(key, own) for key, own in bags.items()}
    first, batch = next((key, len(lengths)) for key, (_, lengths) in each.items())
    # Lists go to the device of the tensors.
    devices = [ids.device for ids, _ in each.values() if not ids.is_cpu]
    device = devices[0] if devices else "cpu"
    factors = []
    for key, (ids, lengths) in each.items():
        if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            raise TypeError(f"{_CALLER}: {key!r} holds {ids.dtype}, expected integers")
        if len(lengths) != batch:
            raise ValueError(
                f"{_CALLER}: {key!r} has {len(lengths)} samples, but {first!r} has {batch}"
            )
        factors.append(_weights_of(key, bags[key], weights.get(key), ids, lengths))
    values = torch.cat([ids.to(device, torch.int64) for ids, _ in each.values()])
    sizes = torch.stack([lengths.to(device, torch.int64) for _, lengths in each.values()])
    if all(own is None for own in factors):
        return values, sizes, None
    filled = [
        torch.ones(len(ids), device=device) if own is None else own.to(device)
        for own, (ids, _) in zip(factors, each.values(), strict=True)
    ]
    return values, sizes, torch.cat(filled)


def _weights_of(key: str, bags: Any, given: Any, ids: Tensor, lengths: Tensor) -> Tensor | None:
    if given is None:
        return bags.weights_or_none() if hasattr(bags, "weights_or_none") else None
    factors, own_lengths = _flat(key, given)
    if factors.shape != ids.shape or not own_lengths.to(lengths).equal(lengths):
        raise ValueError(f"{_CALLER}: the weights of {key!r} do not have the shape of its bags")
    is_typed = isinstance(given, Tensor) and factors.is_floating_point()
    return factors if is_typed else factors.to(torch.get_default_dtype())


def _flat(key: str, bags: Any) -> tuple[Tensor, Tensor]:
    """The entries of one key, and the length of each of its bags."""
    try:
        entries, lengths = _unchecked(bags)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{_CALLER}: {key!r} does not hold bags of numbers: {error}") from error
    if entries.dim() != 1:
        raise ValueError(f"{_CALLER}: the bags of {key!r} hold more than numbers")
    return entries, lengths


def _tensor_of(numbers: Any) -> Tensor:
    """A raw id of 2^63 or more, such as a hash, becomes the int64 of the same bits."""
    try:
        return torch.tensor(numbers)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        if not all(isinstance(n, int | np.integer) and -(2**63) <= int(n) < 2**64 for n in numbers):
            raise
        return torch.tensor([signed_id(int(own)) for own in numbers])


def _unchecked(bags: Any) -> tuple[Tensor, Tensor]:
    if isinstance(bags, Tensor) and bags.is_nested:
        bags = bags.contiguous()
        return bags.values(), bags.offsets().diff()
    if hasattr(bags, "lengths"):
        return bags.values(), bags.lengths()
    if isinstance(bags, tuple) and len(bags) == 2 and isinstance(bags[1], Tensor | np.ndarray):
        raise TypeError("a pair of tensors may be two bags or values and lengths; pass a list")
    if isinstance(bags, Mapping | Set | bytes):
        raise TypeError(f"it is a {type(bags).__name__}, expected a value for each sample in order")
    # Only arrays and series need these tests, which the compiler cannot trace.
    if not isinstance(bags, Tensor | Sequence):
        if np.ma.is_masked(bags):
            raise ValueError("some of its numbers are masked; leave those out of their bags")
        if getattr(bags, "dtype", None) == np.dtype(object):
            bags = list(bags)
    if isinstance(bags, Sequence) and len(bags) and np.ndim(bags[0]):
        lengths = torch.tensor(list(map(len, bags)))
        if isinstance(bags[0], Tensor):
            # An empty tensor is of floats by default, and would make floats of the others.
            return torch.cat([bag for bag in bags if len(bag)] or [bags[0]]), lengths
        return _tensor_of(list(chain.from_iterable(bags))), lengths
    dense = bags if isinstance(bags, Tensor) else _tensor_of(bags)
    if dense.dim() == 1:
        return dense, dense.new_ones(len(dense), dtype=torch.int64)
    return dense.flatten(0, 1), dense.new_full([len(dense)], dense.shape[1], dtype=torch.int64)
