"""Where the installed package keeps the C++ library."""

from pathlib import Path

from .. import _core

# In an editable install, what CMake installs lies beside the module and not beside this file.
_ROOT = Path(_core.__file__).parent


def get_include() -> str:
    """The folder to put on a compiler's include path for `#include <cuembed/cuembed.hpp>`."""
    return str(_ROOT / "include")


def get_cmake_dir() -> str:
    """The value of `cuembed_DIR` for `find_package(cuembed)`."""
    return str(_ROOT / "share" / "cmake" / "cuembed")


def get_vec_header() -> str:
    """The path of `<cuembed/vec.hpp>` as one file, to copy or to put before a kernel's source."""
    return str(_ROOT / "share" / "cuembed" / "cuembed_vec.hpp")
