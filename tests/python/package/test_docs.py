"""The examples of the README and the manual give what those pages say, and their links hold."""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cuembed

ROOT = Path(__file__).parents[3]
MANUAL = sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))
GUIDES = [page for page in MANUAL if page.startswith("docs/guides/")]
PAGES = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "benchmarks/README.md", *MANUAL]
# The only pages with such blocks. Those of vec.md run in test_vec_compilers.py, and tests/consumers
# tries each way of install.md. Any page may have pycon, and cpp, which doc_snippets.cmake checks.
OTHER_BLOCKS = {
    "python": ["docs/jax.md", "docs/sharding.md", "docs/vec.md", *GUIDES],
    "cmake": ["docs/install.md", *GUIDES],
    "console": GUIDES,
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


def assert_prints(shown, printed):
    """A guide shows the end of the output. Its fractions are rough, and its times are not held."""
    fraction = r"(\d+\.\d+)"
    lines = [re.sub(fraction + " ms", "a time", text).splitlines() for text in (shown, printed)]
    expected = [line for line in lines[0] if line != "..."]
    for want, got in zip(expected, lines[1][len(lines[1]) - len(expected) :], strict=True):
        want, got = re.split(fraction, want), re.split(fraction, got)
        assert got[::2] == want[::2], printed
        assert [*map(float, got[1::2])] == pytest.approx([*map(float, want[1::2])], abs=0.05)


def follow_guide(text, folder, on_gpu):
    """Saves each block in the file that its first line names, and runs the commands in turn."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CUEMBED": str(ROOT),
        # These keep torchrun and its ranks on the loopback interface.
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if not on_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    found = [block for block in FENCED.findall(text) if block[0] != "pycon"]
    assert found[-1][0] == "console", "the last file is never run"
    for language, code in found:
        if language != "console":
            name, continued = re.match(r"(?:#|//) (\S+?)(, continued)?\n", code).groups()
            with open(folder / name, "a" if continued else "x") as file:
                file.write(code)
            continue
        for step in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
            command, _, shown = step.partition("\n")
            options = {"capture_output": True, "text": True, "timeout": 600}
            done = subprocess.run(command, shell=True, cwd=folder, env=environment, **options)
            assert done.returncode == 0, done.stdout + done.stderr
            assert_prints(shown, done.stdout)


@pytest.mark.parametrize("page", [page for page in GUIDES if page != "docs/guides/cpp.md"])
def test_python_guides(pytorch, page, tmp_path):
    text = (ROOT / page).read_text()
    if "import pyarrow" in text:
        pytest.importorskip("pyarrow")
        pytest.importorskip("xxhash")
    follow_guide(text, tmp_path, pytorch.on_gpu)


def test_the_cpp_guide(backend, tmp_path):
    """Without a GPU, CTest still compiles the guide's GPU program, as one of the examples."""
    for tool in ["cmake", "nvcc"] if backend.on_gpu else ["cmake"]:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not on PATH")
    cpu_part, gpu_part = (ROOT / "docs/guides/cpp.md").read_text().split("\n## On the GPU\n")
    follow_guide(cpu_part + gpu_part if backend.on_gpu else cpu_part, tmp_path, backend.on_gpu)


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


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\((.+?)\)", (ROOT / "docs/index.md").read_text())
    assert set(MANUAL) - {f"docs/{link}" for link in listed} == {"docs/index.md"}
