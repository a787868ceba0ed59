"""One optimizer over several, for trainers that take only one."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _private
from .._tables.wrapped import is_quantized, is_table_type
from .distributed_checkpoint import is_fused_group
from .optimizer import FusedOptimizer
from .saved_state import Group
from .stale_scale import forget_scaling, forget_scaling_on_failure


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside a trainer's wrappers, such as Accelerate's."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def split_parameters(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """The model's embedding tables, for a fused optimizer, and its other parameters.

    Each parameter comes once, in the order of `model.parameters()`, frozen or not. A table that is
    tied to a layer is a table. One that no fused optimizer takes, such as a `DTensor`, is not.
    A quantized one is in neither list, since no optimizer can update it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"split_parameters: got a {type(model).__name__}, expected a module")
    found: list[Any] = []
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            found.append(module._parameters.get("weight"))
        elif hasattr(module, "_tables_by_name"):
            found += module._tables_by_name().values()
    tables = {p for p in found if is_table_type(p) and p.is_floating_point()}
    parameters = [p for p in model.parameters() if not is_quantized(p)]
    return [p for p in parameters if p in tables], [p for p in parameters if p not in tables]


class Combined(Optimizer):
    """Several optimizers as one, such as a fused one for the tables and AdamW for the rest.

    `param_groups` lists their own groups in order, so a scheduler or a `GradScaler` reaches them
    all. The state dict is PyTorch's, with the parameters numbered through.

    Attributes:
        optimizers: The optimizers, which may share no parameter.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers:
            raise ValueError("Combined: there are no optimizers, expected 1 or more")
        members: list[Optimizer] = []
        for own in optimizers:
            if not isinstance(own, Optimizer):
                raise TypeError(f"Combined: got a {type(own).__name__}, expected optimizers")
            if isinstance(own, torch.optim.LBFGS):
                raise TypeError("Combined: LBFGS runs the model itself, so it cannot share a step")
            members += own.optimizers if isinstance(own, Combined) else [own]
        seen: set[Tensor] = set()
        for own in members:
            if shared := seen.intersection(_parameters(own)):
                raise ValueError(
                    f"Combined: a parameter of shape {tuple(shared.pop().shape)} is in two "
                    "optimizers, which would both update it; split_parameters(model) parts them"
                )
            seen.update(_parameters(own))
        # The base class's constructor would make groups and state of its own.
        self.__setstate__({"optimizers": tuple(members)})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "optimizers" in state:
            self.optimizers: tuple[Optimizer, ...] = state["optimizers"]
        super().__setstate__({})
        forget_scaling_on_failure(type(self))

    # Loading gives an optimizer new groups and state, so these are asked for each time.
    @property
    def param_groups(self) -> list[Group]:
        return _Groups(group for own in self.optimizers for group in own.param_groups)

    @property
    def state(self) -> MutableMapping[Tensor, Any]:
        return _States(self.optimizers)

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that all have, which are those that a scheduler may change."""
        first, *others = (own.defaults for own in self.optimizers)
        return {name: first[name] for name in first if all(name in own for own in others)}

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` cannot unscale float16 tables. Otherwise it does, and so skips `step`."""
        fused = [own for own in self.optimizers if isinstance(own, FusedOptimizer)]
        return any(table.dtype == torch.float16 for own in fused for table in _parameters(own))

    def add_param_group(self, param_group: Group) -> None:
        raise TypeError("Combined: add the group to the one of `optimizers` that is to update it")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for own in self.optimizers:
            own.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Calls `closure` once, and steps each optimizer. After an overflow, none steps."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        if getattr(self, "found_inf", False):
            return loss
        scale = getattr(self, "grad_scale", None)
        for own in self.optimizers:
            if scale is None:
                own.step()
            else:
                _step_scaled(own, scale)
        return loss

    @_private.disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        def join(*_: object) -> dict[str, Any]:
            return _joined([own.state_dict() for own in self.optimizers])

        with self.register_state_dict_post_hook(join, prepend=True):
            return dict(super().state_dict())

    @_private.disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state dict of a `Combined` of such optimizers, in the same order."""
        taken: dict[str, Any] = {}

        # The base class is left to run the user's hooks, and to check the groups' sizes.
        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            taken.update(given)
            return {"state": {}, "param_groups": given["param_groups"]}

        def hand_out(_: object) -> None:
            each = zip(self.optimizers, _parted(taken, self.optimizers), strict=True)
            # Only the fused optimizers check their state, so they refuse before the others load.
            for own, part in sorted(each, key=lambda pair: not isinstance(pair[0], FusedOptimizer)):
                own.load_state_dict(part)
                _distribute_state(own)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(hand_out, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __repr__(self) -> str:
        return f"Combined({', '.join(map(repr, self.optimizers))})"


class _Groups(list[Group]):
    """The `param_groups` of all the optimizers. A change of this list would reach none of them."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Combined: change the `param_groups` of one of `optimizers`, not this list")

    append = extend = insert = pop = remove = clear = _refuse
    __setitem__ = __delitem__ = __iadd__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _States(MutableMapping[Tensor, Any]):
    """The `state` of all the optimizers. Each parameter's stays with its own."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def _holder(self, parameter: Tensor) -> Any:
        for own in self._optimizers:
            if parameter in own.state:
                return own.state
        for own in self._optimizers:
            if any(parameter is other for other in _parameters(own)):
                return own.state
        raise KeyError("none of the optimizers has this parameter")

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in own.state for own in self._optimizers)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self._holder(parameter)[parameter] if parameter in self else default

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._holder(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._holder(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._holder(parameter)[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for own in self._optimizers for parameter in own.state)

    def __len__(self) -> int:
        return sum(len(own.state) for own in self._optimizers)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def make_dense_state(combined: Combined) -> None:
    """Gives the optimizers that have no state yet a step of rate 0, as `get_state_dict` would."""
    for own in combined.optimizers:
        if isinstance(own, FusedOptimizer) or any(own.state.values()):
            continue
        grads = {p: p.grad for p in _parameters(own)}
        rates = [(group, group["lr"]) for group in own.param_groups if "lr" in group]
        layout = torch.sparse_coo if isinstance(own, torch.optim.SparseAdam) else None
        try:
            for p in grads:
                p.grad = torch.zeros_like(p, layout=layout) if p.requires_grad else None
            for group, rate in rates:
                group["lr"] = None if rate is None else rate * 0
            own.step()
        finally:
            for p, grad in grads.items():
                p.grad = grad
            for group, rate in rates:
                group["lr"] = rate


def _distribute_state(optimizer: Optimizer) -> None:
    """Shards state like its parameter. `dcp.load` reads it whole if the optimizer had none."""
    for parameter, state in optimizer.state.items():
        if not hasattr(parameter, "to_local"):
            continue
        # This is slow to import, but a program that has a DTensor has done so.
        from torch.distributed.tensor import distribute_tensor

        layout = parameter.device_mesh, parameter.placements
        for name, own in state.items():
            if type(own) is Tensor and own.shape == parameter.shape and name != "step":
                state[name] = distribute_tensor(own, *layout, src_data_rank=None)


def _step_scaled(optimizer: Optimizer, scale: Tensor) -> None:
    """Steps by gradients that `GradScaler` has found finite, but has left multiplied."""
    if isinstance(optimizer, FusedOptimizer):
        optimizer.grad_scale = scale
        try:
            optimizer.step()
        finally:
            forget_scaling(optimizer)
        return
    with torch.no_grad():
        grads = [p.grad for p in _parameters(optimizer) if p.grad is not None]
        if any(grad.dtype == torch.float16 for grad in grads):
            raise ValueError(
                f"Combined: {type(optimizer).__name__} has float16 parameters, whose gradients "
                "GradScaler cannot unscale; keep them in float32"
            )
        for grad in grads:
            grad.div_(scale.to(grad.device))
    optimizer.step()


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What does not belong to a parameter goes under `"others"`, by the optimizer's number."""
    joined: dict[str, Any] = {"state": {}, "param_groups": [], "tables": {}, "others": {}}
    for number, part in enumerate(parts):
        first = sum(len(group["params"]) for group in joined["param_groups"])
        keys = [key for group in part["param_groups"] for key in group["params"]]
        moved = {key: first + position for position, key in enumerate(keys)}
        for name, own in _renumbered(part, part["param_groups"], moved).items():
            joined[name] = joined[name] + own if name == "param_groups" else joined[name] | own
        others = {name: own for name, own in part.items() if name not in _BY_PARAMETER}
        if shared := {key: own for key, own in part["state"].items() if key not in moved}:
            others["state"] = shared
        if others:
            joined["others"][number] = others
    # With no fused group, the empty "tables" is what tells a distributed checkpoint's load that
    # this is a `Combined`, whose fresh optimizers are to get the stored state.
    kept = ["state"] if any(map(is_fused_group, joined["param_groups"])) else ["state", "tables"]
    return {name: own for name, own in joined.items() if own or name in kept}


def _parted(joined: Mapping[str, Any], optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    remaining, parts = iter(joined["param_groups"]), []
    for number, optimizer in enumerate(optimizers):
        groups = list(islice(remaining, len(optimizer.param_groups)))
        is_fused = isinstance(optimizer, FusedOptimizer)
        if not is_fused and any(map(is_fused_group, groups)):
            raise ValueError(
                f"load_state_dict: the state for {type(optimizer).__name__} is that of a fused "
                "optimizer; combine the optimizers in the order in which they were saved"
            )
        keys = [key for group in groups for key in group["params"]]
        # torch.distributed.checkpoint's set_state_dict has put names in place of the numbers.
        moved = {key: key if isinstance(key, str) else i for i, key in enumerate(keys)}
        part, others = _renumbered(joined, groups, moved), joined.get("others", {}).get(number, {})
        parts.append(others | part | {"state": others.get("state", {}) | part["state"]})
    return parts


_BY_PARAMETER = "state", "param_groups", "tables"


def _renumbered(
    saved: Mapping[str, Any], groups: Sequence[Group], moved: Mapping[Any, Any]
) -> dict[str, Any]:
    """The part of a state dict that these groups have, with its parameters under new keys."""
    # A distributed checkpoint that was converted to one file has strings for numbers.
    keys = {str(key): new for key, new in moved.items()}
    state, tables = (
        {keys[str(key)]: own for key, own in saved.get(name, {}).items() if str(key) in keys}
        for name in ("state", "tables")
    )
    groups = [group | {"params": [moved[key] for key in group["params"]]} for group in groups]
    return {"state": state, "param_groups": groups} | ({"tables": tables} if tables else {})
