"""Tables and their optimizer's state, to and from safetensors files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._runtime import DEFERRED_ERRORS, synchronize
from .._tables.id_listing import held
from .contents import Contents
from .files import FilePath, path_from, reading, replacing
from .format import Reader, write
from .loading import Loading
from .subject import subject_of


def save(
    path: FilePath, table_or_tables: object, optimizer: object = None, *, state: object = None
) -> None:
    """Writes tables, and the state of their optimizer, to a safetensors file.

    It first waits for the GPU. The data goes a block at a time, and the new file takes the place of
    an earlier one only once all of it is on the disk.

    Args:
        path: The file, in a folder that exists.
        table_or_tables: One table, which is stored as `"table"`; a list, as `"0"`, `"1"`, ...; a
            `{name: table}` dict; or a `TableSet`. A table may be a `QuantizedTable`, a
            `DynamicTable`, or a `CachedTable`, which is flushed. Or a PyTorch module, whose tables
            are stored under their keys in its state dict; or a JAX pytree, for each
            `cuembed.jax.TableSet` in it. A model's other parameters are not stored.
        optimizer: An optimizer of these tables, or of some of them, from `cuembed.optim`,
            `cuembed.torch.optim` or `cuembed.jax.optim`. Of a `Combined`, only the tables' state
            is stored.
        state: A JAX optimizer's state.

    Raises:
        OSError: The file could not be written. An earlier one is unchanged.
        TypeError, ValueError: An argument is wrong.
        IndexError, ValueError: An earlier GPU call met a bad index or offset. Nothing is written.
        RuntimeError: A CUDA graph is being captured.
    """
    with _named_errors("save"):
        path = path_from(path)
        contents = Contents(subject_of(table_or_tables, optimizer, state))
    _wait("save", contents)
    with _named_errors("save", path), replacing(path) as file, held(contents.with_ids.values()):
        write(file, contents.arrays(), contents.packings, bool(contents.with_ids))


def load(
    path: FilePath,
    table_or_tables: object,
    optimizer: object = None,
    *,
    state: object = None,
    partial: bool = False,
) -> Any:
    """Reads a safetensors file into tables, and into the state of their optimizer, in place.

    The file must hold these tables, with their shapes and types, and may hold others. They are
    checked in full before anything changes, and an interrupt after that is raised only when all
    have been loaded. The call waits for the GPU before and after it copies.

    Args:
        path: A file from `save`, or any safetensors file of tables.
        table_or_tables: As for `save`. Tables are matched by name. A `CachedTable` is emptied.
            A `DynamicTable` takes the file's ids in place of its own, and grows if it has to.
        optimizer: Gets its state, step count and seed from the file, and keeps its `lr` and other
            hyperparameters. Without one, stored state is ignored.
        state: A JAX optimizer's state. That optimizer keeps its seed too.
        partial: Starts a changed model from the file. A table that the file lacks is left alone,
            and so is state that it lacks. A longer table takes the stored rows and their state at
            its top. A shorter one, or another width, type or rule, is still an error.

    Returns:
        None, or with `partial` a `LoadReport` of what was loaded and what was left. JAX's arrays
        cannot change, so for a JAX optimizer or table set it is the new `(tables, state)`, or with
        `partial` `(tables, state, report)`.

    Raises:
        OSError: The file could not be read.
        ValueError: The file is damaged, is of a newer format, lacks a table or holds other state;
            or a table is read-only.
        TypeError: An argument has the wrong type.
        MemoryError: A `DynamicTable` could not grow. Nothing is loaded.
        IndexError, ValueError: An earlier GPU call met a bad index or offset. Nothing is loaded.
        RuntimeError: A CUDA graph is being captured.
    """
    with _named_errors("load"):
        path = path_from(path)
        subject = subject_of(table_or_tables, optimizer, state)
        subject.prepare_to_load(bool(partial))
        contents = Contents(subject)
        contents.check_writable()
    _wait("load", contents)
    with _named_errors("load", path), reading(path) as file:
        loading = Loading(contents, Reader(file), bool(partial))
        loading.run()
    contents.wait()
    if new := subject.loaded():
        return (*new, loading.report) if partial else new
    return loading.report if partial else None


def _wait(operation: str, contents: Contents) -> None:
    if contents.is_capturing():
        raise RuntimeError(f"{operation}: cannot wait while a CUDA graph is being captured")
    try:
        synchronize()
    except DEFERRED_ERRORS as error:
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
