"""Paths, and saves that do not finish."""

import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_matches

import cuembed
from cuembed._checkpoint import header

SAVE = """
import os, resource, signal, sys, numpy, cuembed
def limit_files():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
{prepare}
try:
    cuembed.save(sys.argv[1], numpy.ones((4096, 64)))
except OSError as error:
    print(error.errno, error.filename)
"""

# What to do before the save, and the signal that ends it.
KILLS = {
    "halfway": ("limit_files(); signal.signal(signal.SIGXFSZ, signal.SIG_DFL)", signal.SIGXFSZ),
    "when-written": ("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)", signal.SIGKILL),
}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    cuembed.save(path, counting_table())
    return path


@pytest.fixture(params=["nameless", "named"])
def partial_files(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def assert_holds(path, expected):
    table = np.zeros_like(expected)
    cuembed.load(path, table)
    assert_matches(table, expected)


def save_in_a_process(path, prepare):
    command = [sys.executable, "-B", "-c", SAVE.format(prepare=prepare), str(path)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def has_nameless_files(folder):
    try:
        os.close(os.open(folder, os.O_WRONLY | os.O_TMPFILE))
    except (AttributeError, OSError):
        return False
    return True


@pytest.mark.parametrize("kill", KILLS)
def test_a_killed_save_leaves_the_earlier_file(path, kill):
    prepare, number = KILLS[kill]
    assert save_in_a_process(path, prepare).returncode == -number
    assert_holds(path, counting_table())
    litter = [file.suffix for file in path.parent.iterdir() if file != path]
    assert litter == ([] if has_nameless_files(path.parent) else [".partial"])


@pytest.mark.parametrize("prepare", ["", "vars(os).pop('O_TMPFILE', 0)"], ids=["nameless", "named"])
def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(path, prepare):
    done = save_in_a_process(path, f"limit_files(); {prepare}")
    assert done.stdout.strip() == f"{errno.EFBIG} {path}", done.stderr
    assert_holds(path, counting_table())
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("moment", ["fsync", "replace"])
def test_an_interrupted_save_cleans_up(path, partial_files, monkeypatch, moment):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, moment, interrupt)
        cuembed.save(path, -counting_table())
    assert_holds(path, counting_table())
    assert list(path.parent.iterdir()) == [path]


def test_a_load_keeps_to_the_file_that_it_opened(path, monkeypatch):
    read = header.read

    def save_first(file):
        cuembed.save(path, {"other": np.ones((1, 1))})
        return read(file)

    monkeypatch.setattr(header, "read", save_first)
    assert_holds(path, counting_table())


@pytest.mark.parametrize("kind", [str, Path, os.fsencode])
@pytest.mark.parametrize(
    "name", ["plain", "./a b é.pt", "~/at-home", "x" * 255], ids=lambda n: n[:9]
)
def test_paths_as_people_give_them(tmp_path, monkeypatch, kind, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    cuembed.save(kind(name), counting_table())
    assert os.listdir() == [Path(name).name]
    assert_holds(kind(name), counting_table())


@pytest.mark.parametrize("call", [cuembed.save, cuembed.load])
@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("missing/model", FileNotFoundError),
        ("missing/", FileNotFoundError),
        ("", FileNotFoundError),
        (".", IsADirectoryError),
        ("model.safetensors/inside", NotADirectoryError),
    ],
)
def test_a_path_that_leads_to_no_file(path, monkeypatch, call, name, error):
    monkeypatch.chdir(path.parent)
    with pytest.raises(error, match=f"{call.__name__}: ") as caught:
        call(name, counting_table())
    assert caught.value.filename == name
    assert os.listdir() == [path.name]


@pytest.mark.parametrize("call", [cuembed.save, cuembed.load])
def test_a_pipe_is_left_alone(tmp_path, call):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match=r"pipe: .*expected a regular file"):
        call(tmp_path / "pipe", counting_table())
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("name", ["model.safetensors", "not-there-yet"])
def test_a_link_is_followed_and_kept(path, name):
    link = path.parent / "links" / "latest"
    link.parent.mkdir()
    link.symlink_to(f"../{name}")
    cuembed.save(link, -counting_table())
    assert link.is_symlink()
    assert_holds(path.parent / name, -counting_table())
    assert_holds(link, -counting_table())


def test_a_new_file_follows_the_umask(tmp_path, partial_files):
    before = os.umask(0o027)
    try:
        cuembed.save(tmp_path / "new", counting_table())
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o640


@pytest.mark.parametrize("mode", [0o600, 0o666], ids=oct)
def test_an_earlier_file_passes_its_permissions_on(path, partial_files, mode):
    path.chmod(mode)
    cuembed.save(path, -counting_table())
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert_holds(path, -counting_table())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_an_earlier_file_passes_its_owner_on(path):
    os.chown(path, 1234, 5678)
    cuembed.save(path, -counting_table())
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_write_protected_file_is_kept(path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=path.name):
        cuembed.save(path, -counting_table())
    assert_holds(path, counting_table())
