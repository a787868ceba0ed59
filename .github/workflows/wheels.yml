# Builds the manylinux wheels, as [tool.cibuildwheel] in pyproject.toml says. It has passed
# actionlint, but has never run.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.processor }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - { processor: x86_64, runner: ubuntu-24.04 }
          - { processor: aarch64, runner: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run cibuildwheel==4.4.0 --archs ${{ matrix.processor }} --output-dir dist
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.processor }}
          path: dist/*.whl
          if-no-files-found: error
