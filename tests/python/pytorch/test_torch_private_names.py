"""PyTorch's private names stand in one file, which refuses a release that lacks one."""

import re
from pathlib import Path

import pytest
from support.runtime.programs import run_python

import cuembed

pytest.importorskip("torch")

PRIVATE = re.compile(r"\b(torch|Tensor|forward_ad|DistributedDataParallel)(\.\w+)*\._[a-zA-Z]\w*")


def test_no_other_file_names_one():
    files = (Path(cuembed.__file__).parent / "torch").rglob("*.py")
    users = {file.name for file in files if PRIVATE.search(file.read_text())}
    assert users == {"_private.py"}


def test_a_missing_one_is_named_when_the_package_is_imported():
    code = """
import torch, cuembed
del torch._C._will_engine_execute_node, torch._C._current_autograd_node
try:
    import cuembed.torch
except ImportError as error:
    print(error)
print(cuembed.forward(torch.ones(2, 1), [[0, 1]], mode="sum").item())
"""
    message, result = run_python("-c", code).splitlines()
    assert "lacks torch._C._will_engine_execute_node, torch._C._current_autograd_node" in message
    assert result == "2.0"


def test_one_that_only_saves_time_may_be_missing():
    code = """
import torch, torch._dynamo, torch.utils._foreach_utils as foreach
del torch._C._storage_Use_Count, foreach._foreach_supported_types
import cuembed.torch
table = cuembed.torch.Embedding.from_pretrained(torch.zeros(2, 1 << 18), freeze=False)
optimizer = cuembed.torch.optim.SGD(table.parameters(), 1)
table(torch.tensor([1])).exp().sum().backward()
optimizer.step()
print(table.weight.mean(1).tolist())
"""
    assert run_python("-c", code) == "[0.0, -1.0]\n"
