"""Adapts a module that is slow to import, once the program itself has imported it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Adapter = Callable[[ModuleType], None]


def after_import(name: str, adapt: Adapter) -> None:
    if (module := sys.modules.get(name)) is not None:
        adapt(module)
    else:
        sys.meta_path.insert(0, _Finder(name, adapt))


class _Finder:
    """It stays in `sys.meta_path`, since another thread may be going through that list."""

    def __init__(self, name: str, adapt: Adapter) -> None:
        self._name, self._adapt = name, adapt

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                loader: Any = _Loader(spec.loader, self._adapt)
                spec.loader = loader
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, adapt: Adapter) -> None:
        self._loader, self._adapt = loader, adapt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._adapt(module)
