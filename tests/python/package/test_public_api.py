"""Programs written against a release keep working: public_api.txt lists what they may use.

Adding a name, or a parameter with a default, passes. To freeze additions, append the lines that
`python -m package.test_public_api` prints in tests/python. Never change or delete a line.
"""

import importlib
import inspect
import pkgutil
import re
import sys
from inspect import Parameter
from pathlib import Path

import pytest
from support.runtime.programs import run_python

import cuembed

LINES = (Path(__file__).parents[1] / "data" / "public_api.txt").read_text().splitlines()
MODULES = [
    f"cuembed{part}"
    for part in ("", ".init", ".optim", ".torch", ".torch.optim", ".jax", ".jax.flax", ".jax.optim")
]
# These are run with `python -m`, and have no names for programs to use.
COMMANDS = ["cuembed.torch.check_sharding"]
# Only the library makes these.
OPAQUE = ("Optimizer", "SparseGrad", "State", "Transposed")
OPERATORS = ("__add__", "__getitem__", "__iter__", "__len__", "__mul__", "__rmul__")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def load(module):
    if framework := re.match(r"cuembed\.(torch|jax)\b", module):
        pytest.importorskip("flax" if module.endswith(".flax") else framework[1])
    return importlib.import_module(module)


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "cuembed"


def signature_of(thing):
    """As its callers see it, so without `self` or annotations."""
    parameters = inspect.signature(thing).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=Parameter.empty) for p in parameters if p.name != "self"]
    )


def parse(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None", {"Uniform": cuembed.init.Uniform}))


def breaks(old, new):
    """Each way in which a call that suited `old` fails with `new`, or means something else."""
    places = [p for p in new.parameters.values() if p.kind in POSITIONAL]
    matched = set()
    for place, was in enumerate(old.parameters.values()):
        now = new.parameters.get(was.name)
        if was.kind in POSITIONAL:
            there = places[place] if place < len(places) else None
            now = there if was.kind is Parameter.POSITIONAL_ONLY or there is now else None
        if now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{was.name} is gone or has moved"
            continue
        matched.add(now.name)
        if was.default is not Parameter.empty and repr(now.default) != repr(was.default):
            yield f"the default of {was.name} has changed"
    for now in new.parameters.values():
        if now.name not in matched and now.default is Parameter.empty and now.kind not in VARIADIC:
            yield f"{now.name} is new and required"


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("a, b=1, *, c, d=2", True),
        ("a, b=1, e=0, *, f=0, d=2, c=3", True),
        ("a, b=1, d=2, *, c", True),
        ("a, *, c, d=2", False),
        ("a, e=0, b=1, *, c, d=2", False),
        ("a, *, b=1, c, d=2", False),
        ("a, /, b=1, *, c, d=2", False),
        ("e, b=1, *, c, d=2", False),
        ("a, b=True, *, c, d=2", False),
        ("a, b=1, *, c, d", False),
        ("a, b=1, *, c", False),
        ("a, b=1, *, c, d=2, e", False),
    ],
)
def test_what_counts_as_a_break(new, is_kept):
    assert (not any(breaks(parse("a, b=1, *, c, d=2"), parse(new)))) == is_kept


@pytest.mark.parametrize("module", MODULES)
def test_no_name_parameter_or_default_has_gone(module):
    loaded, broken = load(module), []
    entries = [line.partition(":")[2] for line in LINES if line.startswith(f"{module}:")]
    assert entries
    for entry in entries:
        path, is_called, parameters = entry.partition("(")
        name, _, member = path.partition(".")
        owner = getattr(loaded, name, None)
        is_exported = name in loaded.__all__ or name.startswith("__")
        if owner is None or not is_exported or (member and not hasattr(owner, member)):
            broken.append(f"{path} is gone")
        elif is_called:
            now = signature_of(getattr(owner, member) if member else owner)
            broken += [f"{path}: {reason}" for reason in breaks(parse(parameters[:-1]), now)]
    assert broken == []


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], ["--version", "--cmake-dir", "--include-dir", "--vec-header", "demo", "info"]),
        (["demo"], ["--device", "auto", "cpu", "cuda"]),
    ],
)
def test_the_command_line_keeps_its_words(command, words):
    usage = run_python("-m", "cuembed", *command, "--help").partition("\n\n")[0]
    assert set(words) <= set(re.findall(r"[\w-]+", usage))


@pytest.mark.parametrize("module", MODULES)
def test_a_module_shows_only_what_it_exports(module):
    loaded = load(module)
    borrowed = re.findall(r"^from [a-z][\w.]* import (.*)", inspect.getsource(loaded), re.MULTILINE)
    allowed = {*loaded.__all__, *", ".join(borrowed).split(", ")}
    submodules = [*MODULES, *COMMANDS]
    shown = {
        name for name in vars(loaded) if name[0] != "_" and f"{module}.{name}" not in submodules
    }
    assert shown - allowed == set()


def test_no_other_module_has_a_public_name():
    root = Path(cuembed.__file__).parent
    for package in ("cuembed", "cuembed.torch", "cuembed.jax"):
        for found in pkgutil.iter_modules([str(root.joinpath(*package.split(".")[1:]))]):
            assert found.name[0] == "_" or f"{package}.{found.name}" in MODULES + COMMANDS


def entries_of(module):
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        yield name if name in OPAQUE or not callable(thing) else f"{name}{signature_of(thing)}"
        bases = filter(is_ours, getattr(thing, "__mro__", ()))
        for member in sorted({member for base in bases for member in vars(base)}):
            if member[0] != "_" or member in OPERATORS:
                value = getattr(thing, member)
                is_called = callable(value) and member not in OPERATORS
                yield f"{name}.{member}{signature_of(value) if is_called else ''}"


if __name__ == "__main__":
    present = [f"{name}:{entry}" for name in MODULES for entry in entries_of(load(name))]
    sys.stdout.writelines(f"{line}\n" for line in present if line not in LINES)
