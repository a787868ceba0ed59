"""Paths, and replacing a file so that it is whole at every moment."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader, BufferedWriter
from typing import TypeAlias

FilePath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_NEW_FILE_MODE = 0o666  # less the umask
_OPEN_FILES = "/proc/self/fd"


def path_from(path: FilePath) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path has type {type(path).__name__}, expected a str or a Path")
    return os.path.expanduser(os.fsdecode(path))


def reading(path: str) -> BufferedReader:
    _status_of_file(path)
    return open(path, "rb")


@contextmanager
def replacing(path: str) -> Iterator[BufferedWriter]:
    """A new file, which replaces `path` when the block ends without an error."""
    earlier = _earlier_file(path)
    folder_path, name = os.path.split(os.path.realpath(path))
    partial = f".cuembed-{os.urandom(8).hex()}.partial"
    with ExitStack() as stack:
        folder = os.open(folder_path, os.O_RDONLY)
        stack.callback(os.close, folder)
        stack.callback(_remove, partial, folder)
        # A private file must not be open to others even while it is written.
        descriptor = _create(partial, folder, _NEW_FILE_MODE if earlier is None else 0o600)
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not os.access(partial, os.F_OK, dir_fd=folder):
                os.link(f"{_OPEN_FILES}/{descriptor}", partial, dst_dir_fd=folder)
            if earlier is not None:
                _copy_access(earlier, descriptor)
        os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
        # Some file systems cannot sync a folder. The file is in place all the same.
        with suppress(OSError):
            os.fsync(folder)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _status_of_file(path: str) -> os.stat_result:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise _error(errno.EISDIR)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is a device, a pipe or a socket, expected a regular file")
    return status


def _earlier_file(path: str) -> os.stat_result | None:
    try:
        status = _status_of_file(path)
    except FileNotFoundError:
        if os.path.basename(path) in ("", os.curdir, os.pardir):
            raise
        return None
    # Renaming asks only the folder's permission, and would pass over a write-protected file.
    if not os.access(path, os.W_OK):
        raise _error(errno.EACCES)
    return status


def _create(name: str, folder: int, mode: int) -> int:
    """Leaves the file nameless where it can, so that a killed process leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        # NFS, for one, has no such files. Any other failure is raised by the open below.
        with suppress(OSError):
            return os.open(os.curdir, os.O_WRONLY | os.O_TMPFILE, mode, dir_fd=folder)
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)


def _remove(name: str, folder: int) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


def _copy_access(earlier: os.stat_result, descriptor: int) -> None:
    """Copies the group, mode and owner, each if the user's rights and the file system allow."""
    with suppress(OSError):
        os.fchown(descriptor, -1, earlier.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(earlier.st_mode))
    with suppress(OSError):
        os.fchown(descriptor, earlier.st_uid, -1)
