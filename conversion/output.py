"""An output folder that appears whole or not at all."""

import contextlib
import importlib.metadata
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from conversion.errors import InputError
from conversion.files import read_json, write_json

RECORD_VERSION = 1
RECORD_FILE = "frism/record.json"
REPORT_FILE = "report.html"
_WORK = ".frism-work"
_LIBRARIES = ("frism-jax", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")


class Output:
    """Checks a destination when built, and touches the disk only in `writing`."""

    def __init__(self, path: str | os.PathLike[str], inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
        self.path = Path(path).expanduser().resolve()
        self.partial = Path(f"{self.path}.partial")
        self.work = self.partial / _WORK
        """Run state. It outlives an interruption and is removed on success."""
        self._overwrite = overwrite
        self.protect([Path.cwd()], "the working directory")
        self.protect(inputs)
        self._check_free()
        ancestor = next(parent for parent in self.path.parents if parent.exists())
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise InputError(f"Cannot create {self.path}: {ancestor} is not a writable folder. Choose another output.")
        if self.partial.exists() and not self.work.is_dir() and not _is_empty(self.partial):
            raise InputError(f"{self.partial} is in the way and is not an interrupted run. Move it.")

    def protect(self, paths: Iterable[Path], what: str = "an input") -> None:
        """Refuses a destination that is, or holds, one of `paths`."""
        for path in paths:
            for spelling in (path.absolute(), path.resolve()):
                if spelling.is_relative_to(self.path) or spelling.is_relative_to(self.partial):
                    raise InputError(f"Writing {self.path} would replace {what} ({path}). Choose another output.")

    def _check_free(self) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} exists and is a file. Choose another output.")
        if self.path.exists() and not self._overwrite and not _is_empty(self.path):
            whose = "" if (self.path / RECORD_FILE).exists() else ", and frism did not write it"
            raise InputError(
                f"{self.path} exists already{whose}. Choose another output; --overwrite deletes everything in it."
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields `DIR.partial`, emptied of all but run state, and renames it to `DIR` on success."""
        self.work.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.work / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another run is writing {self.path}. Wait for it, or choose another output.") from error
        try:
            self._check_free()
            for stale in self.partial.iterdir():
                if stale != self.work:
                    shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
            yield self.partial
            self._publish()
        except BaseException:
            if self.work.exists() and all(path.is_dir() or path.name == "lock" for path in self.work.rglob("*")):
                shutil.rmtree(self.partial)
            raise
        finally:
            lock.release()

    def _publish(self) -> None:
        self._check_free()
        if self.path.exists():
            shutil.rmtree(self.work / "replaced", ignore_errors=True)
            self.path.rename(self.work / "replaced")
        self.partial.rename(self.path)
        shutil.rmtree(self.path / _WORK, ignore_errors=True)


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def write_record(folder: Path, command: str, **contents: Any) -> None:
    """Records what made the folder, with the format's version and the libraries'."""
    versions = {name: _version(name) for name in _LIBRARIES}
    (folder / RECORD_FILE).parent.mkdir(exist_ok=True)
    header = {"format_version": RECORD_VERSION, "command": command, "versions": versions}
    write_json(folder / RECORD_FILE, header | contents)


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD_FILE).is_file():
        raise InputError(f"{folder} has no {RECORD_FILE}. Name a folder that frism wrote.")
    record = read_json(folder / RECORD_FILE)
    check_version(folder / RECORD_FILE, record.get("format_version"), RECORD_VERSION)
    return record


def check_version(path: Path, found: object, known: int) -> None:
    if str(found) != str(known):
        raise InputError(f"{path} has format version {found}; this release reads {known}. Upgrade frism-jax.")
