"""How `cuembed.jax` meets the installed JAX: its ABI, its versions and its devices."""

import os
import subprocess
from pathlib import Path

import jax
import pytest
from support.runtime.programs import run_python

import cuembed.jax
from cuembed import _core

HERE = Path(__file__).parents[1]

# Each of our structs, XLA's, and the members of each that a handler touches.
STRUCTS = {
    "Version Api_Version": "major major_version minor minor_version",
    "Metadata Metadata": "version api_version traits traits",
    "MetadataQuery Metadata_Extension": "extension.kind extension_base.type metadata metadata",
    "CreateErrorArguments Error_Create_Args": "message message code errc",
    "GetStreamArguments Stream_Get_Args": "context ctx stream stream",
    "Api Api": "create_error XLA_FFI_Error_Create get_stream XLA_FFI_Stream_Get",
    "Buffer Buffer": "element dtype data data rank rank extents dims",
    "Buffers Args": "count size items args",
    "Buffers Rets": "count size items rets",
    "Text ByteSpan": "data ptr size len",
    "Scalar Scalar": "element dtype value value",
    "Numbers Array": "element dtype count size data data",
    "Attributes Attrs": "count size kinds types names names values attrs",
    "CallFrame CallFrame": "head.extension extension_start api api context ctx operands args "
    "results rets attributes attrs",
}
CONSTANTS = {
    **{
        f"Element::{n}": f"DataType_{n.upper()}"
        for n in ["s32", "s64", "f16", "f32", "f64", "bf16"]
    },
    **{
        f"ErrorCode::{n}": f"Error_Code_{n.upper()}"
        for n in ["invalid_argument", "out_of_range", "internal"]
    },
    "AttributeKind::array": "AttrType_ARRAY",
    "AttributeKind::text": "AttrType_STRING",
    "AttributeKind::scalar": "AttrType_SCALAR",
    "ExtensionKind::metadata": "Extension_Metadata",
    "major_version": "API_MAJOR",
}


def test_our_declarations_agree_with_the_installed_header():
    claims = [f"int(ours::{ours}) == int(XLA_FFI_{xla})" for ours, xla in CONSTANTS.items()]
    for structs, members in STRUCTS.items():
        (our_struct, xla_struct), names = structs.split(), members.split()
        claims += [
            f"offsetof(ours::{our_struct}, {ours}) == offsetof(XLA_FFI_{xla_struct}, {xla})"
            for ours, xla in zip(names[::2], names[1::2], strict=True)
        ]
    lines = ['#include "abi.hpp"', '#include "xla/ffi/api/c_api.h"']
    lines += ["namespace ours = cuembed::python::xla::abi;"]
    lines += [f"static_assert({claim});" for claim in claims]
    # XLA's header gives members the names of their types, which GCC takes only as a system header.
    folders = ["-I", HERE.parents[1] / "bindings" / "xla", "-isystem", jax.ffi.include_dir()]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", *folders, "-xc++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_another_major_version_is_refused():
    with pytest.raises(ImportError, match=r"this jaxlib has 1\.0"):
        _core.xla_set_ffi_version(1, 0)


def test_importing_it_starts_no_back_end_and_needs_no_pytorch():
    program = """
import sys
sys.modules["torch"] = None
import cuembed.jax, jax
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end runs
print(len(jax.devices()), cuembed.jax.embedding_bag(jax.numpy.ones((2, 1)), [[0, 1]], mode="sum"))
"""
    assert run_python("-c", program, JAX_PLATFORMS="cpu").split() == ["3", "[[2.]]"]


def test_several_devices():
    assert run_python(str(HERE / "support/xla/jax_devices.py"), JAX_PLATFORMS="cpu") == "agreed\n"


@pytest.mark.parametrize("module", [cuembed.jax, cuembed.jax.optim])
def test_public_names_are_documented(module):
    assert all(getattr(module, name).__doc__ for name in module.__all__)
