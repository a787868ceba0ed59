"""Tables and their optimizer's state, to and from safetensors files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .._optim.optimizer import Optimizer
from .._runtime import synchronize
from .._table_set import Tables
from .contents import Contents
from .files import FilePath, path_from, reading, replacing
from .format import Reader, write


def save(path: FilePath, table_or_tables: Tables, optimizer: Optimizer | None = None) -> None:
    """Writes tables, and the state of their optimizer, to a safetensors file.

    It first waits for the GPU. The data goes a block at a time, and the new file takes the place of
    an earlier one only once all of it is on the disk.

    Args:
        path: The file, in a folder that exists.
        table_or_tables: One table, which is stored as `"table"`; a list, as `"0"`, `"1"`, ...; a
            `{name: table}` dict; or a `TableSet`. A table may be a `QuantizedTable`, or a
            `CachedTable`, which is flushed.
        optimizer: An optimizer of these tables, or of some of them.

    Raises:
        OSError: The file could not be written. An earlier one is unchanged.
        TypeError, ValueError: An argument is wrong.
        IndexError, ValueError: An earlier GPU call met a bad index or offset. Nothing is written.
        RuntimeError: A CUDA graph is being captured.
    """
    with _named_errors("save"):
        path = path_from(path)
        contents = Contents(table_or_tables, optimizer)
    _wait("save", contents)
    with _named_errors("save", path), replacing(path) as file:
        write(file, contents.arrays, contents.packings)


def load(path: FilePath, table_or_tables: Tables, optimizer: Optimizer | None = None) -> None:
    """Reads a safetensors file into tables, and into the state of their optimizer, in place.

    The file must hold these tables, with their shapes and types, and may hold others. They are
    checked in full before anything changes, and an interrupt after that is raised only when all
    have been loaded. The call waits for the GPU before and after it copies.

    Args:
        path: A file from `save`, or any safetensors file of tables.
        table_or_tables: As for `save`. Tables are matched by name. A `CachedTable` is emptied.
        optimizer: Gets its state, step count and seed from the file, and keeps its `lr` and other
            hyperparameters. Without one, stored state is ignored.

    Raises:
        OSError: The file could not be read.
        ValueError: The file is damaged, is of a newer format, lacks a table or holds other state;
            or a table is read-only.
        TypeError: An argument has the wrong type.
        IndexError, ValueError: An earlier GPU call met a bad index or offset. Nothing is loaded.
        RuntimeError: A CUDA graph is being captured.
    """
    with _named_errors("load"):
        path = path_from(path)
        contents = Contents(table_or_tables, optimizer)
        targets = contents.targets()
    _wait("load", contents)
    with _named_errors("load", path), reading(path) as file:
        reader = Reader(file)
        contents.check_against(reader)
        reader.verify(targets)
        contents.sync_caches(will_write=True)
        reader.copy_to(targets)
    contents.wait()


def _wait(operation: str, contents: Contents) -> None:
    if contents.is_capturing():
        raise RuntimeError(f"{operation}: cannot wait while a CUDA graph is being captured")
    try:
        synchronize()
    except (IndexError, ValueError) as error:
        raise type(error)(
            f"{error} (this error is an earlier call's; {operation} did not run)"
        ) from None
    # The tables may be on a device that only their framework has used.
    contents.wait()
    contents.sync_caches(will_write=False)


@contextmanager
def _named_errors(operation: str, path: str | None = None) -> Iterator[None]:
    """Makes each error name the call and the caller's file, never a temporary one."""
    subject = operation if path is None else f"{operation}: {path}"
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{operation}: {os.strerror(error.errno)}", path) from None
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{subject}: {error}").with_traceback(error.__traceback__) from None
