"""A checkpoint's bytes: safetensors, with a format version and a checksum for each array."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from io import BufferedReader, BufferedWriter
from typing import TypeAlias

from .._runtime.interrupts import run_to_the_end
from . import header
from .arrays import Block, BlockArray, Buffer, new_buffer

# The second adds tables with raw ids. A file without one keeps the first, which more releases read.
_VERSIONS = ("1", "2")
_VERSION_KEY = "cuembed.format_version"
_CHECKSUM_PREFIX = "cuembed.crc32."
_PACKING_PREFIX = "cuembed.quantized."

# Arrays, each with its key in the file.
Copies: TypeAlias = Sequence[tuple[str, BlockArray]]
Steps: TypeAlias = Sequence[Callable[[], None]]


def write(
    file: BufferedWriter,
    arrays: Mapping[str, BlockArray],
    packings: Mapping[str, str],
    has_raw_ids: bool,
) -> None:
    version = _VERSIONS[has_raw_ids]
    entries, end = {}, 0
    # With the widest types first, every array is aligned for readers that map the file.
    for key, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        entries[key] = header.Entry(array.dtype, array.shape, end, end + array.nbytes)
        end += array.nbytes
    checksums = dict.fromkeys(entries, 0)
    # The header is written last. Its length does not depend on the checksums.
    file.seek(len(header.encode(_metadata(version, checksums, packings), entries)))
    memory = new_buffer()
    for key in entries:
        # Host arrays go through the buffer too, so that the checksum is of the bytes written.
        for block in arrays[key].blocks():
            buffer = arrays[key].buffer_for(block, memory)
            arrays[key].read(block, buffer)
            checksums[key] = zlib.crc32(buffer.data, checksums[key])
            file.write(buffer.data)
    file.seek(0)
    file.write(header.encode(_metadata(version, checksums, packings), entries))


def _metadata(
    version: str, checksums: Mapping[str, int], packings: Mapping[str, str]
) -> dict[str, str]:
    texts = {_CHECKSUM_PREFIX + key: _checksum_text(value) for key, value in checksums.items()}
    texts |= {_PACKING_PREFIX + key: packing for key, packing in packings.items()}
    return {_VERSION_KEY: version} | texts


def _checksum_text(checksum: int) -> str:
    return f"{checksum:08x}"


class Reader:
    """An open file whose header is sound, fits the file's length and is of a known version."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self._memory = new_buffer()
        self._metadata, self.entries = header.read(file)
        self._data_start = file.tell()
        if (version := self._metadata.get(_VERSION_KEY, _VERSIONS[0])) not in _VERSIONS:
            raise ValueError(
                f"the file has format version {version}, but this release of cuembed reads only "
                f"up to version {_VERSIONS[-1]}; a newer release may read it"
            )

    def packing(self, key: str) -> str | None:
        """None for a float table, and for packed rows that another program stored."""
        return self._metadata.get(_PACKING_PREFIX + key)

    def has_checksum(self, key: str) -> bool:
        return _CHECKSUM_PREFIX + key in self._metadata

    def fetch(self, key: str, array: BlockArray) -> None:
        """Checks and reads one array, into memory that is not the caller's."""
        self.verify([(key, array)])
        self.copy_to([(key, array)])

    def verify(self, arrays: Copies) -> None:
        """Checks the arrays' checksums. Arrays that another program stored have none."""
        for key, array in self._in_file_order(arrays):
            if (expected := self._metadata.get(_CHECKSUM_PREFIX + key)) is None:
                continue
            checksum = 0
            for block in array.blocks():
                checksum = zlib.crc32(self._read(key, array, block).data, checksum)
            if (found := _checksum_text(checksum)) != expected:
                raise ValueError(
                    f"{key!r} is damaged, or was edited after it was saved: its checksum is "
                    f"{found}, expected {expected}"
                )

    def copy_to(self, arrays: Copies, first: Steps = (), then: Steps = ()) -> None:
        """Finishes even if it is interrupted, so that no table is left half loaded."""

        def copy(key: str, array: BlockArray, block: Block) -> None:
            array.write(block, self._read(key, array, block))

        steps = [
            partial(copy, key, array, block)
            for key, array in self._in_file_order(arrays)
            for block in array.blocks()
        ]
        run_to_the_end([*first, *steps, *then])

    def _in_file_order(self, arrays: Copies) -> Copies:
        return sorted(arrays, key=lambda item: self.entries[item[0]].start)

    def _read(self, key: str, array: BlockArray, block: Block) -> Buffer:
        buffer = array.buffer_for(block, self._memory)
        self._file.seek(self._data_start + self.entries[key].start + array.start_of(block))
        if self._file.readinto(buffer.data) != buffer.nbytes:
            raise ValueError(f"the file was truncated while {key!r} was being read")
        return buffer
