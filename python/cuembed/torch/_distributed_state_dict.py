"""Lets `get_state_dict` and `set_state_dict` of `torch.distributed.checkpoint` take our objects.

Those calls assume that a parameter has one key in a state dict, whereas a dynamic or a quantized
table has entries such as `weight.ids`. They also assume that an optimizer has all of its state or
none, under the names that its state dict has. They offer no hooks, so four of their steps are
wrapped. Other models and optimizers pass through unchanged.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ._after_import import after_import
from ._fused.combined import Combined, make_dense_state, unwrapped
from ._fused.distributed_checkpoint import is_fused_group
from ._sharding.shard import shard_of
from ._tables.moves import TableModule
from ._tables.wrapped import WrappedWeight

_Step = Callable[..., Any]


def install() -> None:
    # A program may load before it has called anything of ours, so this cannot wait for a call.
    after_import("torch.distributed.checkpoint.state_dict", _wrap_steps)


def _wrap_steps(module: ModuleType) -> None:
    for name, wrapper in _WRAPPERS.items():
        if step := getattr(module, name, None):
            setattr(module, name, update_wrapper(partial(wrapper, step), step))
        else:
            warnings.warn(
                f"{module.__name__} lacks {name}, so its calls may lose the state of a Combined or "
                "of a dynamic or quantized table; upgrade cuembed, or use state_dict() itself",
                stacklevel=1,
            )


def _make_state(step: _Step, optim: Optimizer, *rest: Any, **options: Any) -> None:
    """PyTorch makes state only if there is none, but a `Combined` always has its tables'."""
    if isinstance(own := unwrapped(optim), Combined):
        make_dense_state(own)
    else:
        step(optim, *rest, **options)


def _unflatten(
    step: _Step, optim: Optimizer, state_dict: Mapping[str, Any], info: Any, *rest: Any
) -> Any:
    """PyTorch looks only for the names in `optim.state`, which are not those of a shard's."""
    nested = step(optim, state_dict, info, *rest)
    for group in filter(is_fused_group, nested["param_groups"]):
        for name in group["params"]:
            expected = nested["state"].pop(name, None)
            if stored := _under(f"state.{name}.", state_dict):
                nested["state"][name] = stored
            elif expected and info.strict:
                raise RuntimeError(f"set_state_dict: there is no optimizer state for {name!r}")
    return nested


def _get_model(step: _Step, model: nn.Module, info: Any, *rest: Any) -> Any:
    """PyTorch leaves a frozen parameter out by removing its key, which must be there."""
    tables = _tables_in(model) if info.ignore_frozen_params else []
    frozen = [own for own in tables if _has_entries(own.weight) and not own.weight.requires_grad]
    with ExitStack() as hooks:
        for module in frozen:
            hooks.enter_context(module.register_state_dict_post_hook(_leave_out))
        state_dict = step(model, info, *rest)
    # PyTorch removes only the first name of a shared table.
    for module in frozen:
        for name in info.fqn_param_mapping[module.weight]:
            state_dict.pop(name, None)
    return state_dict


def _leave_out(_: nn.Module, state_dict: dict[str, Any], prefix: str, __: object) -> None:
    _take_entries(state_dict, f"{prefix}weight")
    state_dict[f"{prefix}weight"] = None


class _Entries:
    """A table's entries as one value, which PyTorch renames and broadcasts as the parameter's."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def __reduce__(self) -> tuple[Any, ...]:
        # The other ranks would otherwise unpickle the tensors onto the first rank's GPU.
        return _Entries, ({name: own.cpu() for name, own in self.tensors.items()},)


def _load_model(
    step: _Step, model: nn.Module, state_dict: dict[str, Any], info: Any, *rest: Any
) -> Any:
    """PyTorch restores the prefixes of wrappers, and broadcasts, only for a parameter's key."""
    packed = copy.copy(state_dict)
    weights = {own.weight for own in _tables_in(model)}
    for weight in weights:
        for name in info.fqn_param_mapping.get(weight, ()):
            # A module with a table of floats gets entries too, so that it can refuse them.
            if name not in packed and (
                (own := _take_entries(packed, name)) or _has_entries(weight)
            ):
                packed[name] = _Entries(own)
    if not any(isinstance(own, _Entries) for own in packed.values()):
        return step(model, state_dict, info, *rest)
    with _unpacking(model, info.full_state_dict):
        return step(model, packed if state_dict else state_dict, info, *rest)


@contextmanager
def _unpacking(model: nn.Module, is_full: bool) -> Iterator[None]:
    """A pre-hook would be too late for a sharded collection that is itself the model."""

    def load_state_dict(state_dict: dict[str, Any], **options: Any) -> Any:
        # PyTorch has put a full state dict's other tensors on the device of the model.
        others = [own for own in state_dict.values() if isinstance(own, Tensor) and own.dim()]
        devices = [own.device for own in others if not own.is_meta]
        device = devices[0] if devices and is_full and options.get("assign") else None
        for key in [key for key, own in state_dict.items() if isinstance(own, _Entries)]:
            tensors = state_dict.pop(key).tensors
            state_dict.update({f"{key}.{name}": own.to(device) for name, own in tensors.items()})
        return type(model).load_state_dict(model, state_dict, **options)

    attributes = vars(model)
    earlier = {name: attributes[name] for name in ["load_state_dict"] if name in attributes}
    attributes["load_state_dict"] = load_state_dict
    try:
        yield
    finally:
        del attributes["load_state_dict"]
        attributes.update(earlier)


def _tables_in(model: nn.Module) -> list[Any]:
    ours = [module for module in model.modules() if isinstance(module, TableModule)]
    return [module for module in ours if module._parameters.get("weight") is not None]


def _has_entries(weight: Tensor) -> bool:
    if shard := shard_of(weight):
        return shard.table.is_dynamic
    return isinstance(weight, WrappedWeight) and bool(weight._entries)


def _under(prefix: str, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: own for key, own in state_dict.items() if key.startswith(prefix)}


def _take_entries(state_dict: dict[str, Any], key: str) -> dict[str, Tensor]:
    return {name: state_dict.pop(f"{key}.{name}") for name in _under(f"{key}.", state_dict)}


_WRAPPERS: dict[str, _Step] = {
    "_init_optim_state": _make_state,
    "_unflatten_optim_state_dict": _unflatten,
    "_get_model_state_dict": _get_model,
    "_load_model_state_dict": _load_model,
}
