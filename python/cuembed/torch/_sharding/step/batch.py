"""Reads and checks a rank's own batch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._ops.jagged import bag_ids
from ...._runtime import synchronize
from ..._autograd.dispatch import run
from ..._lookup.calls import Lookup
from ..._lookup.features import key_numbers, unpack


class Given(NamedTuple):
    """A batch's tensors where they lie, which is on the tables' device or on the host."""

    keys: list[str]
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    # The offsets, or the lengths of a batch that has only those.
    bounds: Tensor


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    size: int
    # The key of each feature.
    keys: Tensor
    # Each bag's length, as `[features, size]`, and where each feature's indices start.
    lengths: Tensor
    starts: Tensor
    # The rows of this NumPy array are `keys`, `starts`, and each feature's number of indices.
    on_host: Any

    def counts(self, features: Any) -> Any:
        return self.on_host[2, features]

    def totals(self, weights: Tensor) -> Tensor:
        """The sum of each bag's weights, as `lengths`. It is differentiable."""
        one = weights.new_ones(1, 1, dtype=torch.float64)
        sums = run([one], Lookup(torch.zeros_like(self.indices), self.offsets, weights, "sum"))
        return sums.view(-1, self.size)[self.keys] if self.size else sums.view(len(self.keys), 0)


class Reader:
    def __init__(self, name: str, keys: list[str], is_weighted: bool | None) -> None:
        """`keys` has the key of each feature."""
        self._name, self._wanted, self._is_weighted = name, keys, is_weighted
        # The last batch's keys and device, and the features' positions among those keys.
        self._known: tuple[object, Any] = None, None

    def unpack(self, features: Any, device: torch.device) -> Given:
        """It reads none of the numbers."""
        keys, indices, offsets, weights = unpack(self._name, features, self._is_weighted)
        self._check_array("values", indices, device, "integers")
        self._check_array("offsets", offsets, device, "integers")
        if weights is not None:
            self._check_array("weights", weights, device, "floats")
        if indices.dim() != 1:
            shape = tuple(indices.shape)
            raise ValueError(f"{self._name}: values has shape {shape}, expected one axis")
        bounds = offsets if hasattr(features, "offsets") else features.lengths()
        return Given(keys, indices, offsets, weights, bounds)

    def read(self, given: Given, device: torch.device) -> Batch:
        """Raises at once for a bad offset."""
        keys, indices, offsets = given[:3]
        (on_host, numbers), size = self._numbers(keys, device), (len(offsets) - 1) // len(keys)
        indices, offsets = (own.to(device, non_blocking=True).long() for own in (indices, offsets))
        all_lengths = offsets.diff()
        lengths = all_lengths.view(len(keys), size)[numbers]
        cuts = offsets[::size] if size else offsets.expand(len(keys) + 1)
        least = all_lengths.amin(0, keepdim=True) if size else offsets
        host = torch.cat([least, cuts]).cpu().numpy()
        if host[0] < 0 or host[1] != 0 or host[-1] != len(indices):
            # This call says which offset it is.
            bag_ids(offsets, total=len(indices))
        raise_deferred_errors(device)
        firsts, ends = host[1:][on_host], host[2:][on_host]
        facts = np.stack([on_host, firsts, ends - firsts])
        return Batch(indices, offsets, size, numbers, lengths, cuts[numbers], facts)

    def _numbers(self, keys: list[str], device: torch.device) -> tuple[Any, Tensor]:
        if self._known[0] != (keys, device):
            numbers = key_numbers(self._name, self._wanted, keys)
            own = np.array([numbers[key] for key in self._wanted])
            self._known = (keys, device), (own, upload(own, device))
        return self._known[1]

    def _check_array(self, name: str, array: Tensor, device: torch.device, expected: str) -> None:
        if array.device != device and not array.is_cpu:
            raise ValueError(
                f"{self._name}: {name} is on {array.device}, but the tables are on {device}"
            )
        found = "floats" if array.is_floating_point() else "integers"
        is_odd = array.is_complex() or array.dtype is torch.bool
        # torch.tensor([]) holds floats.
        if array.numel() and (found != expected or is_odd):
            raise TypeError(f"{self._name}: {name} has type {array.dtype}, expected {expected}")


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A tensor that is kept. Autograd could not save it if it were made in inference mode."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def raise_deferred_errors(device: torch.device) -> None:
    """An error that is left on the stream would otherwise part this rank from the others."""
    if device.type == "cuda":
        synchronize(torch.cuda.current_stream(device))
