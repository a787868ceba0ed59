"""Docstrings, read from the standard library's sources without importing them."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

PACKAGES = (
    *("asyncio", "email", "http", "importlib", "logging"),
    *("multiprocessing", "unittest", "urllib", "xml"),
)
_FEWEST_WORDS = 5


def read_docstrings() -> tuple[list[str], list[str], NDArray[np.int64]]:
    """The packages, their distinct docstrings, and the number of each docstring's package."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = [name for name in PACKAGES if (root / name / "__init__.py").is_file()]
    if len(packages) < 2:
        raise SystemExit(f"The demo reads the standard library's sources, but {root} has none.")
    # A docstring that occurred twice could be both trained on and held out.
    labels: dict[str, int] = {}
    for label, name in enumerate(packages):
        for path in sorted((root / name).rglob("*.py")):
            if "test" not in path.relative_to(root).parts:
                labels.update(dict.fromkeys(_docstrings(path), label))
    return packages, list(labels), np.array(list(labels.values()), np.int64)


def _docstrings(path: Path) -> Iterator[str]:
    nodes: list[ast.AST] = [ast.parse(path.read_bytes())]
    for node in nodes:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            nodes.extend(node.body)
            words = (ast.get_docstring(node) or "").lower().split()
            if len(words) >= _FEWEST_WORDS:
                yield " ".join(words)
