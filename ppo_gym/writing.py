"""Every file that we write or remove goes through here.

A file is whole or absent, has the permissions that the umask gives, and is never reached through a
link: a run folder may come from a stranger, or share its files with a backup.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from ppo_gym.errors import InputError


def write_bytes(data: bytes, path: Path) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """For a file of a run: gives a path to write to, which then takes the place of `path`."""
    partial = path.with_name(path.name + ".partial")
    remove(partial)
    try:
        with naming_disk_errors(path):
            yield partial
            move(partial, path)
    finally:
        remove(partial)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """For a file that the user named: as `replacing`, but no neighbour's name is taken."""
    with scratch_folder(path.parent) as folder:
        yield folder / path.name
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and nothing is overwritten. Choose a new name.")
        move(folder / path.name, path)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, from which finished files can be moved."""
    parent.mkdir(parents=True, exist_ok=True)
    with naming_disk_errors(parent), tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def move(finished: Path, final: Path) -> None:
    """Renames what we have just written, once it is on the disk: a power cut must not leave an
    empty file. A link at `final` is replaced, and not followed."""
    if finished.is_file():
        with finished.open("rb+") as file:
            os.fsync(file.fileno())
        follow_umask(finished)
    os.replace(finished, final)


def rename(path: Path, new: Path) -> None:
    """For what we did not just write. Nothing is replaced."""
    if os.path.lexists(new):
        raise InputError(f"Cannot move {path} to {new}, which exists. Move that away.")
    path.rename(new)


def open_in_place(path: Path, mode: Literal["ab", "rb+"]) -> BinaryIO:
    """To append to a file or to cut it. One that a hard link shares gets its own copy first."""
    check_not_link(path)
    if path.exists() and path.stat().st_nlink > 1:
        with replacing(path) as partial:
            shutil.copyfile(path, partial)
    return path.open(mode)


def remove(path: Path) -> None:
    """A file, a folder or a link, if it is there. What a link leads to stays."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def check_not_link(path: Path) -> None:
    if path.is_symlink():
        raise InputError(
            f"{path} is a link, and a run writes nothing outside its own folder. Put a copy in "
            "its place, or link the whole run."
        )


def follow_umask(file: Path) -> None:
    """safetensors makes its files readable by their owner alone."""
    umask = os.umask(0o077)  # Python reads it only by setting it
    os.umask(umask)
    try:
        file.chmod(0o666 & ~umask)
    except PermissionError:  # a memory stick or a network share may have no permissions to set
        return


@contextmanager
def naming_disk_errors(path: Path) -> Iterator[None]:
    """Any failure to write becomes an `OSError` with a path. safetensors and tokenizers raise their
    own kinds, with the system's error number in the text."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
    except Exception as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise


def user_path(path: str | os.PathLike) -> Path:
    return Path(os.path.expanduser(path))  # unlike Path.expanduser, never raises
