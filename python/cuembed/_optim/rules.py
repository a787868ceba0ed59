"""The built-in rules. Their hyperparameters and state are declared in C++, and read from there."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from .. import _core
from .._arguments import read_integer

# As in PyTorch, Python takes these two hyperparameters as one option, `betas`.
_BETAS = {"beta1": 0, "beta2": 1}

_hyperparameters = cache(_core.hyperparameters)


class StateArray(NamedTuple):
    """One float32 array of a rule's state."""

    name: str
    # Otherwise it has a number for each element.
    is_per_row: bool
    initial_value: float

    def shape_for(self, table_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(table_shape[: 1 if self.is_per_row else 2])


class Rule(NamedTuple):
    name: str
    # In the order in which C++ declares them. Any that are left out have their defaults.
    hyperparameters: tuple[float, ...] = ()

    @classmethod
    def from_options(cls, name: str, options: Mapping[str, Any]) -> "Rule":
        """Picks the rule's hyperparameters out of `options`, and checks them."""
        numbers = []
        for key, _, limit in _hyperparameters(name):
            index = _BETAS.get(key)
            given = options[key] if index is None else _pair(name, options["betas"])[index]
            # PyTorch's optimizers come here in every step, so the usual case takes no call.
            if type(given) is not float or not 0 <= given < limit:
                option = key if index is None else f"betas[{index}]"
                given = number(f"{name}: {option}", given, limit)
            numbers.append(given)
        return cls(name, tuple(numbers))

    def options(self) -> dict[str, Any]:
        """The inverse of `from_options`."""
        options: dict[str, Any] = {}
        given = iter(self.hyperparameters)
        for key, default, _ in _hyperparameters(self.name):
            if key in _BETAS:
                options["betas"] = (*options.get("betas", ()), next(given, default))
            else:
                options[key] = next(given, default)
        return options

    def state_arrays(self) -> list[StateArray]:
        """In the order in which they are stored."""
        return [StateArray(*array) for array in _core.state_arrays(*self)]


def number(subject: str, given: object, below: float = math.inf) -> float:
    """Checks a hyperparameter, which is never negative."""
    if isinstance(given, bool | str) or not hasattr(given, "__float__"):
        raise TypeError(f"{subject} has type {type(given).__name__}, expected a number")
    value = float(given)
    if not 0 <= value < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{subject} is {value}, expected 0 or more and {limit}")
    return value


def checked_seed(rule: str, seed: object) -> int:
    value = read_integer(f"{rule}: seed", seed)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{rule}: seed is {value}, which does not fit in int64")
    return value


def _pair(rule: str, betas: object) -> Sequence[object]:
    if not isinstance(betas, (tuple, Sequence)):
        raise TypeError(f"{rule}: betas has type {type(betas).__name__}, expected two numbers")
    if len(betas) != 2:
        raise ValueError(f"{rule}: betas is {betas!r}, expected two numbers")
    return betas
