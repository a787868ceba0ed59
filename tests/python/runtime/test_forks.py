"""A forked child has its parent's locks and caches, but none of its threads."""

import os
from pathlib import Path

import pytest
from support.runtime.programs import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def run(*arguments):
    paths = [str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    search = os.pathsep.join(filter(None, paths))
    output = run_python(
        "-m", "support.runtime.forks", *arguments, PYTHONPATH=search, CUEMBED_NUM_THREADS="4"
    )
    return output.splitlines()


def test_data_loader_workers(pytorch):
    assert run("data_loader", pytorch.device) == ["14"]


def test_a_fork_in_the_middle_of_another_threads_call():
    assert run("beside_a_busy_thread", "plain") == ["True"] * 20


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("cached", "the table's cache was in use by another thread"),
        ("dynamic", "a dynamic table was in use"),
    ],
)
def test_a_table_that_was_in_use_is_refused_and_not_waited_for(kind, words):
    refusals = set(run("beside_a_busy_thread", kind)) - {"True"}
    assert len(refusals) == 1
    assert f"forked while {words}" in refusals.pop()


def test_a_child_writes_none_of_its_parents_changes_to_their_file():
    refusal, in_the_file, after_a_flush = run("with_changes_in_a_cache")
    assert "forked while the table's cache had changes that were not flushed" in refusal
    assert (float(in_the_file), float(after_a_flush)) == (0, -1)
