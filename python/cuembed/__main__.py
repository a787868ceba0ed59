"""`python -m cuembed`."""

import argparse

from . import _core, _demo
from ._runtime.info import describe
from ._runtime.paths import get_cmake_dir, get_include, get_vec_header


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m cuembed", description="Embedding lookups for CUDA and the CPU."
    )
    parser.add_argument("--version", action="version", version=_core.version)
    parser.add_argument("--cmake-dir", action="store_true", help="print the folder for cuembed_DIR")
    parser.add_argument("--include-dir", action="store_true", help="print the headers' folder")
    parser.add_argument("--vec-header", action="store_true", help="print the one-file vec's path")
    commands = parser.add_subparsers(dest="command")
    demo = commands.add_parser("demo", help="train a text classifier on Python's own docstrings")
    demo.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    commands.add_parser("info", help="print the back ends, architectures and devices")
    arguments = parser.parse_args()

    if arguments.cmake_dir:
        print(get_cmake_dir())
    elif arguments.include_dir:
        print(get_include())
    elif arguments.vec_header:
        print(get_vec_header())
    elif arguments.command == "demo":
        _demo.run(arguments.device)
    elif arguments.command == "info":
        print("\n".join(describe()))
    else:
        parser.print_help()


if __name__ == "__main__":
    main()
