"""Includes and imports point down the layers of docs/architecture.md, and form no cycle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
HEADERS, PACKAGE = "include/cuembed/", "python/cuembed/"
DETAIL = HEADERS + "detail/"

# From the top down. Parts that share a line do not use each other, and a file belongs to the
# longest prefix that it has.
LAYERS = [
    [PACKAGE + "torch/", PACKAGE + "jax/"],
    [PACKAGE],
    [PACKAGE + "_frameworks/"],
    [PACKAGE + "_types.py", PACKAGE + "_arguments.py"],
    [PACKAGE + "_core.pyi"],
    ["bindings/", "src/"],
    [HEADERS, HEADERS + "include/"],
    [DETAIL + "pointer_api/"],
    [DETAIL + "ops/"],
    [DETAIL + "cuda/", DETAIL + "cpu/"],
    [DETAIL + "optim/"],
    [DETAIL + "tables/"],
    [DETAIL + "engine/"],
    [DETAIL + "base/"],
    [HEADERS + "vec.hpp"],
    [DETAIL + "vec/"],
]
DEPTHS = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def included(file):
    pattern = r'^\s*#\s*include\s*(?:"(.+?)"|<(cuembed/.+?)>)'
    for quoted, angled in re.findall(pattern, file.read_text(), re.MULTILINE):
        name = quoted or angled
        folder = ROOT / "bindings" if file.is_relative_to(ROOT / "bindings") else file.parent
        yield ROOT / "include" / name if name.startswith("cuembed/") else folder / name


def module_file(path):
    choices = path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi")
    return next((choice for choice in choices if choice.is_file()), None)


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            paths = [ROOT.joinpath("python", *alias.name.split(".")) for alias in node.names]
            yield from filter(None, map(module_file, paths))
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else ROOT / "python"
            path = start.joinpath(*(node.module or "").split("."))
            if parent := module_file(path):
                yield from (module_file(path / alias.name) or parent for alias in node.names)


def name_of(file):
    return file.resolve().relative_to(ROOT.resolve()).as_posix()


@pytest.fixture(scope="module")
def uses():
    found = {}
    for folder in ("include", "src", "bindings", "python"):
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".hpp", ".cuh", ".cpp", ".cu", ".inc"):
                found[name_of(file)] = set(map(name_of, included(file)))
            elif file.suffix in (".py", ".pyi"):
                found[name_of(file)] = set(map(name_of, imported(file)))
    return found


def part_of(name):
    return max((part for part in DEPTHS if name.startswith(part)), key=len)


def test_every_file_uses_only_its_own_part_and_lower_ones(uses):
    wrong = [
        f"{user} uses {name}"
        for user, used in uses.items()
        for name in used
        if part_of(name) != part_of(user) and DEPTHS[part_of(name)] <= DEPTHS[part_of(user)]
    ]
    assert wrong == []


def test_no_files_form_a_cycle(uses):
    graphlib.TopologicalSorter(uses).prepare()


def test_every_part_has_files_and_every_detail_header_a_layer(uses):
    assert set(map(part_of, uses)) == set(DEPTHS)
    assert all(part_of(name) != HEADERS for name in uses if name.startswith(DETAIL))


def test_every_private_header_is_included(uses):
    private = {name for name in uses if DEPTHS[part_of(name)] > DEPTHS[HEADERS]}
    assert private - set().union(*uses.values()) == set()


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_every_path_in_the_page_exists(page):
    paths = re.findall(r"`(?!build/|dist/)([\w.]+/[\w./-]*)`", (ROOT / page).read_text())
    assert len(paths) > 30
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT / DETAIL / p).exists())] == []
