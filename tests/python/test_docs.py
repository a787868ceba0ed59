"""The examples of docs/python.md give what the page says."""

import doctest
import re
from pathlib import Path

import cuembed

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def run_examples(on_gpu):
    blocks = re.findall(r"```pycon\n(.*?)```", PAGE.read_text(), re.DOTALL)
    text = "\n".join(block for block in blocks if ('"cuda"' in block) == on_gpu)
    examples = doctest.DocTestParser().get_doctest(text, {"cuembed": cuembed}, PAGE.name, None, 0)
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted > 0 and results.failed == 0


def test_cpu_examples():
    run_examples(on_gpu=False)


def test_gpu_examples(torch_gpu):
    run_examples(on_gpu=True)
