"""The WordNet classifier of examples/wordnet, in both frameworks, and its reader."""

import re
import runpy
from pathlib import Path

import pytest
from support.runtime.programs import run_python

EXAMPLES = Path(__file__).parents[3] / "examples" / "wordnet"
READER = runpy.run_path(str(EXAMPLES / "definitions.py"))
SAMPLE = """\
  1 A licence, in numbered lines.
  2
00000100 05 n 01 newt 0 001 @ 00000200 n 0000 | a small animal; "the newt swam"
00000200 38 v 01 amble 0 000 01 + 02 00 | walk slowly
"""


def check_training(script, *arguments, **environment):
    folder = READER["argument_parser"]("").get_default("wordnet")
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing: apt install wordnet-base")
    small = ["--limit", "12000", "--batch", "128", "--epochs", "2"]
    text = run_python(str(EXAMPLES / script), *small, *arguments, **environment)
    accuracy, baseline = re.search(r"accuracy: (\S+)%.* baseline: (\S+)%", text).groups()
    # With a table that never changes, it stays at the baseline.
    assert float(accuracy) > 50 and float(baseline) < 15


def test_it_learns_in_jax(jax_target):
    check_training("train_jax.py", JAX_PLATFORMS="cuda" if jax_target.on_gpu else "cpu")


def test_it_learns_in_pytorch(pytorch):
    check_training("train_torch.py", "--device", pytorch.device, OMP_NUM_THREADS="1")


@pytest.mark.parametrize("text", [SAMPLE, "\ufeff" + SAMPLE.replace("\n", "  \r\n\r\n")])
def test_the_reader(tmp_path, text):
    (path := tmp_path / "data.noun").write_bytes(text.encode())
    expected = [('a small animal; "the newt swam"', 5), ("walk slowly", 38)]
    assert READER["read_definitions"](path) == expected


@pytest.mark.parametrize(
    ("content", "match"),
    [
        (None, "apt install wordnet-base"),
        (b"", "has no WordNet entries"),
        (SAMPLE.encode("utf-16"), "is not UTF-8"),
        (SAMPLE[:-20].encode(), "line 4: expected a WordNet entry"),
        (SAMPLE.replace(" 38 ", " 45 ").encode(), "line 4: expected a WordNet entry"),
    ],
    ids=["missing", "empty", "utf-16", "cut-short", "unknown-category"],
)
def test_the_reader_names_what_is_wrong(tmp_path, content, match):
    path = tmp_path / "data.noun"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=match):
        READER["read_definitions"](path)
