"""What the compilers make of vec: its instructions, its names, and its refusals."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.runtime.programs import run_python
from support.vec import compilers

import cuembed
from cuembed._runtime.paths import get_vec_header

ROOT = Path(__file__).parents[3]


def after_header(name):
    return compilers.joined_header() + (compilers.SOURCES / name).read_text()


def instructions(kernel):
    """Counts them, but for those that only name a register. A memory access goes by its bytes."""
    counts = Counter()
    for name in re.findall(r"(?:^|[{;])\s*([a-z][\w.]+)\s", re.sub("//.*", "", kernel), re.M):
        if access := re.fullmatch(r"(ld|st)\.global(?:\.v(\d))?\.[a-z](\d+)", name):
            counts[f"{access[1]} {int(access[2] or 1) * int(access[3]) // 8}"] += 1
        elif not name.startswith(("mov.", "cvta.", "ld.param")):
            counts[name] += 1
    return counts


@pytest.fixture(scope="module", params=[80, 90])
def kernels(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ptx") / "by_hand.ptx"
    compilers.nvcc(after_header("by_hand.cu"), path, "-ptx", f"-arch=sm_{request.param}")
    entries = path.read_text().split(".entry ")[1:]
    return request.param, {entry.partition("(")[0]: instructions(entry) for entry in entries}


def test_it_costs_what_intrinsics_cost(kernels):
    architecture, found = kernels

    def ending(suffix):
        return {name.removesuffix(suffix): found[name] for name in found if name.endswith(suffix)}

    with_vec = ending("_with_vec")
    assert len(with_vec) == (24 if architecture == 90 else 21)
    assert with_vec == ending("_by_hand")
    assert with_vec["half_add"] == {"ld 16": 2, "add.f16x2": 4, "st 16": 1}


def test_accesses_are_as_wide_as_the_alignment_allows(kernels):
    _, found = kernels
    assert found["copy_bytes"] == {"ld 16": 1, "st 16": 1}
    assert found["copy_doubles"] == {"ld 16": 2, "st 16": 2}
    assert found["copy_six_floats"] == {"ld 8": 3, "st 8": 3}
    assert found["copy_seven_aligned"] == {"ld 4": 7, "st 16": 1, "st 8": 1, "st 4": 1}
    assert found["copy_less_aligned"] == {"ld 4": 4, "st 8": 2}
    assert (found["add_bytes"]["ld 16"], found["add_bytes"]["st 16"]) == (1, 1)


def test_packed_instructions_are_used(kernels):
    architecture, found = kernels
    assert found["e5m2_to_half"] == {"ld 8": 1, "prmt.b32": 4, "st 16": 1}
    assert found["half_fast_tanh"] == {"ld 16": 1, "tanh.approx.f16x2": 4, "st 16": 1}
    assert found["byte_dot"] == {"ld 16": 2, "dp4a.s32.s32": 4, "st 4": 1}
    assert found["half_less"]["set.lt.u32.f16x2"] == 4
    assert found["half_by_constant"]["mul.f16x2"] == 4
    assert found["short_max"]["max.s16x2"] == (4 if architecture == 90 else 0)


@pytest.mark.parametrize("name", ["short_add", "ushort_add"])
def test_the_packed_sum_that_ptxas_miscompiles_is_avoided(kernels, name):
    _, found = kernels
    assert found[name]["add.s16"] == 3
    assert not [instruction for instruction in found[name] if instruction.endswith("16x2")]


def test_the_joined_header_is_in_the_package():
    assert run_python("-m", "cuembed", "--vec-header").strip() == get_vec_header()
    text = compilers.joined_header()
    assert '#include "' not in text
    for part in (ROOT / "include/cuembed/detail/vec").iterdir():
        assert text.count(f"// ---- cuembed/detail/vec/{part.name}\n") == 1


def test_each_part_compiles_alone(tmp_path):
    parts = sorted((ROOT / "include/cuembed/detail/vec").iterdir())
    assert len(parts) > 1

    def build(part):
        source, output = f"#include <cuembed/detail/vec/{part.name}>\n", tmp_path / f"{part.stem}.o"
        compilers.host(source, output, "-fsyntax-only", f"-I{cuembed.get_include()}")

    compilers.in_parallel(build, parts)


def test_a_programs_own_names_keep_their_meaning(tmp_path):
    program = compilers.host(after_header("names.cpp"), tmp_path / "names")
    assert subprocess.run([program]).returncode == 0


def test_cudas_names_keep_their_meaning(tmp_path):
    compiled = compilers.nvcc(after_header("names.cpp"), tmp_path / "names.o", "-c", "-arch=sm_80")
    assert b"inside_kernel" in compiled.read_bytes()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("vec<int, 2>{} + vec<int, 3>{}", "the vectors differ in length"),
        ("slice<1, 2>(vec<int, 2>{})", "the slice lies outside"),
        ("pick<2>(vec<int, 2>{})", "an index lies outside"),
        ("load<4, 2>(p)", "an alignment is a power of two"),
        ("store<12>(p, vec<float, 3>{})", "an alignment is a power of two"),
    ],
)
def test_mistakes_are_named(mistake, message, tmp_path):
    source = f"using namespace cuembed; void f([[maybe_unused]] float* p) {{ {mistake}; }}"
    with pytest.raises(AssertionError, match=f"error: static.assert.*{message}"):
        compilers.host(compilers.joined_header() + source, tmp_path / "wrong.o", "-fsyntax-only")


def test_hipcc_compiles_the_row_copy_for_64_lanes(tmp_path):
    source = (compilers.SOURCES / "row_copy.hip").read_text()
    options = ["-O2", "-c", f"-I{cuembed.get_include()}"]
    code = compilers.hipcc(source, tmp_path / "row_copy.o", *options).read_bytes()
    assert b"amdgcn-amd-amdhsa--gfx90a" in code
    for kernel in (b"copy_rows_kernel", b"copy_group_kernel"):
        assert re.search(kernel + rb"ILi64E\w+\.kd", code)


def manuals_python():
    return re.search(r"```python\n(.*?)```", (ROOT / "docs/vec.md").read_text(), re.DOTALL)[1]


def test_nvrtc_compiles_the_manuals_kernel():
    lines = manuals_python().partition("softsign = cupy")[0].replace("import cupy", "")
    names = {}
    exec(lines, names)
    assert names["header"] == compilers.joined_header()
    as_cupy_does = ["--gpu-architecture=compute_90", "-ftz=true", "-default-device"]
    ptx = compilers.nvrtc(names["header"] + names["source"], *as_cupy_does)
    counts = instructions(ptx.partition(".entry softsign(")[2])
    assert (counts["ld 16"], counts["cvt.rn.f16x2.f32"], counts["st 16"]) == (1, 4, 1)


def test_cupy_runs_the_manuals_kernel(cupy_gpu):
    names = {}
    exec(manuals_python(), names)
    x = np.arange(-1024, 1024, dtype=np.float32)
    np.testing.assert_array_equal(names["data"].get(), (x / (abs(x) + 1)).astype(np.float16))
