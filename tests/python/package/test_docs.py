"""The examples of the README and the manual give what those pages say, and their links hold."""

import doctest
import re
from pathlib import Path

import pytest

import cuembed

ROOT = Path(__file__).parents[3]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]
# The only pages with such blocks. Those of vec.md run in test_vec_compilers.py, and tests/consumers
# tries each way of install.md. Any page may have pycon, and cpp, which doc_snippets.cmake checks.
OTHER_BLOCKS = {
    "python": ["docs/jax.md", "docs/sharding.md", "docs/vec.md"],
    "cmake": ["docs/install.md"],
}
OPTIONAL_PACKAGES = ["jax", "onnxruntime", "pyarrow", "torchrec", "transformers"]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for own, code in FENCED.findall((ROOT / page).read_text()) if own == language]


def session(page, on_gpu):
    return "\n".join(code for code in blocks(page, "pycon") if ('"cuda"' in code) == on_gpu)


def pages_with_session(on_gpu):
    return [page for page in PAGES if session(page, on_gpu) and page != "docs/jax.md"]


def run_examples(page, on_gpu):
    for package in OPTIONAL_PACKAGES:
        if re.search(rf"^>>> import .*\b{package}\b", session(page, on_gpu), re.MULTILINE):
            pytest.importorskip(package)
    # The imports of a page stand in its first block, which is for the CPU.
    names = {"cuembed": cuembed} if on_gpu else {}
    examples = doctest.DocTestParser().get_doctest(session(page, on_gpu), names, page, None, 0)
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted > 0 and results.failed == 0


@pytest.mark.parametrize("page", pages_with_session(on_gpu=False))
def test_cpu_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, on_gpu=False)


@pytest.mark.parametrize("page", pages_with_session(on_gpu=True))
def test_gpu_examples(torch_gpu, page):
    run_examples(page, on_gpu=True)


def test_jax_examples(jax_target):
    assert not session("docs/jax.md", on_gpu=True)
    with jax_target.jax.default_device(jax_target.device):
        run_examples("docs/jax.md", on_gpu=False)


def test_the_flax_recipe(jax_target):
    pytest.importorskip("flax")
    (code,) = blocks("docs/jax.md", "python")
    with jax_target.jax.default_device(jax_target.device):
        exec(code, {"__name__": __name__})


def run_on_rank(device, code, folder):
    exec(code, {"device": device, "folder": folder})


def test_sharding_examples(few_ranks, tmp_path):
    few_ranks.run(run_on_rank, "\n".join(blocks("docs/sharding.md", "python")), tmp_path)
    assert (tmp_path / ".metadata").is_file()


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_left_out(page):
    text = (ROOT / page).read_text()
    for language, _ in FENCED.findall(text):
        assert language in ("pycon", "cpp") or page in OTHER_BLOCKS.get(language, [])
    assert ">>>" not in FENCED.sub("", text)
    assert page != "docs/vec.md" or len(blocks(page, "python")) == 1


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    source = ROOT / page
    for link in re.findall(r"\]\((?!https:)(.+?)\)", FENCED.sub("", source.read_text())):
        file, _, anchor = link.partition("#")
        target = source.parent / file if file else source
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"]({page})" not in readme] == []
