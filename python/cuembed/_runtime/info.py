"""What this build has, and what it finds to run on."""

import platform

from .. import _core
from . import get_num_threads
from .paths import get_include


def describe() -> list[str]:
    return [
        f"cuembed {_core.version} on Python {platform.python_version()}",
        f"back ends: {'cpu, cuda' if _core.cuda_version else 'cpu'}",
        f"cpu: {platform.machine()}, {get_num_threads()} threads",
        *_describe_cuda(),
        f"headers: {get_include()}",
    ]


def _describe_cuda() -> list[str]:
    if not _core.cuda_version:
        return ["cuda architectures: none", f"cuda devices: none, as {_core.how_to_build_cuda}"]
    major, minor = divmod(_core.cuda_version // 10, 100)
    lines = [f"cuda architectures: {_core.cuda_architectures} (runtime {major}.{minor})"]
    try:
        devices = _core.describe_gpus()
    except RuntimeError as error:
        return [*lines, f"cuda devices: none ({error})"]
    for number, text in enumerate(devices):
        lines.append(f"cuda device {number}: {text}")
        if notice := _core.ptx_notice_for(number):
            lines.append(f"  warning: {notice}")
    return lines
