"""The module that holds a collection's tables under any names that a state dict can tell apart.

PyTorch finds a submodule by `getattr`, one dotted part at a time. So `nn.ModuleDict` refuses the
names of its own methods, such as "items" and "type", and names with dots.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

_METHODS = {
    name: getattr(nn.ModuleDict, name)
    for name in dir(nn.ModuleDict)
    if not name.startswith("_") and type(getattr(nn.ModuleDict, name)) is type(nn.Module.train)
}


def check_names(caller: str, names: Collection[object]) -> None:
    plain = nn.ModuleDict()
    for name in names:
        subject = f"{caller}: a table is named {name!r}"
        if not isinstance(name, str) or not all(name.split(".")):
            raise ValueError(f"{subject}, expected a string with no empty part between its dots")
        parts = name.split(".")
        for count, part in enumerate(parts, 1):
            if hasattr(plain, part) and part not in _METHODS:
                raise ValueError(f"{subject}, but every module needs {part!r} for itself")
            if count < len(parts) and (start := ".".join(parts[:count])) in names:
                raise ValueError(f"{subject}, so its state-dict key would lie within {start!r}")


def module_dict(modules: Mapping[str, nn.Module]) -> nn.ModuleDict:
    """The names have passed `check_names`."""
    if any("." in name or name in _METHODS for name in modules):
        return TableDict(modules)
    return nn.ModuleDict(modules)


class TableDict(nn.ModuleDict):
    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._modules[name] = module

    def __getattr__(self, name: str) -> Any:
        found = self._under(name)
        return super().__getattr__(name) if found is None else found

    def _under(self, part: str) -> nn.Module | None:
        """The table of this name, or a view of the tables whose names go on after it."""
        modules, start = vars(self).get("_modules", {}), f"{part}."
        if part in modules:
            return modules[part]
        inner = {key[len(start) :]: own for key, own in modules.items() if key.startswith(start)}
        return TableDict(inner) if inner else None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # PyTorch takes a key for unexpected unless its first part is a submodule's whole name.
        starts = tuple(f"{prefix}{name}." for name in self._modules)
        others = {key: value for key, value in state_dict.items() if not key.startswith(starts)}
        super()._load_from_state_dict(others, prefix, *rest)


class _MethodOrTable:
    """Stands in `TableDict` for a method whose name a table may have too."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._method = vars(TableDict).get(name, _METHODS[name])

    def __get__(self, owner: TableDict | None, kind: type) -> Any:
        method = self._method.__get__(owner, kind)
        table = None if owner is None else owner._under(self._name)
        return method if table is None else _Both(method, table)


class _Both:
    """It is the method when it is called, and otherwise the table's module."""

    def __init__(self, method: Any, module: nn.Module) -> None:
        vars(self).update(_method=method, _module=module)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._method(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)


for _name in _METHODS:
    setattr(TableDict, _name, _MethodOrTable(_name))
