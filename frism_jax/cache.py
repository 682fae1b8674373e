"""The cache that all commands share. Entries are keyed by their inputs and can be deleted between runs."""

import dataclasses
import functools
import io
import json
import os
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from conversion import disk_space, hosts, storage
from conversion.errors import InputError
from conversion.files import hash_files

_LAYOUT = "v1"
"""Raise this when an entry's meaning changes; older entries are then left unread."""


def digest(*parts: Any) -> str:
    """A key for JSON values, dataclasses, bytes and arrays."""

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return xxhash.xxh3_128_hexdigest(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.asdict(value)
        array = np.asarray(value)
        if array.dtype == object:
            raise TypeError(f"Cannot make a key from {type(value).__name__}")
        return [array.dtype.name, array.shape, array.tobytes()]

    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=plain).encode())


@functools.cache
def code_version() -> str:
    """Returns a digest of this installation's source code, which changes with every upgrade or edit."""
    packages = Path(__file__).parent, Path(storage.__file__).parent
    return hash_files(path for package in packages for path in sorted(package.rglob("*.py")))


@dataclasses.dataclass(frozen=True)
class Entry:
    """A few named arrays in one file, which appears whole or not at all."""

    path: Path

    def exists(self) -> bool:
        """Returns whether the entry can be used. A damaged one counts as absent, so that it is made again."""
        if storage.is_remote(self.path):  # A bucket keeps checksums itself.
            return self.path.exists()
        try:
            with zipfile.ZipFile(self.path) as archive:
                return archive.testzip() is None
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return False

    def read(self, name: str) -> np.ndarray:
        try:
            with self.path.open("rb") as file, np.load(file) as arrays:
                return arrays[name]
        except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            storage.remove(self.path)
            raise InputError(f"{self.path} was damaged or deleted. Run the command again, to make it anew.") from error

    def write(self, **arrays: Any) -> None:
        if storage.is_remote(self.path):  # An upload appears whole.
            np.savez(buffer := io.BytesIO(), **arrays)
            self.path.write_bytes(buffer.getvalue())
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            with temporary.open("wb") as file:
                np.savez(file, **arrays)
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)


def missing(entries: Sequence[Entry]) -> list[int]:
    """The places of the entries that are yet to be written. Every host gets the same answer."""
    found = hosts.map_over_hosts(lambda own: [entry.exists() for entry in own], entries)
    return [place for place, exists in enumerate(found) if not exists]


class Cache:
    """Lives in `root`, else `$FRISM_CACHE`, else `frism-jax` in the user's cache folder."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = (storage.as_path(root) if root else storage.default_cache()).resolve()
        if storage.is_remote(self.root):
            return
        try:
            tempfile.TemporaryFile(dir=next(p for p in (self.root, *self.root.parents) if p.exists())).close()
        except OSError as error:
            raise InputError(f"Cannot keep the cache in {self.root}: {error.strerror}. Pass --cache-dir.") from error

    def check_shared(self) -> None:
        """Each host computes a part of the entries and reads the others'."""
        hosts.check_shared(self.root, "Give a --cache-dir that all hosts share, such as gs://BUCKET/cache.")

    def check_disk_space(self, size: int) -> None:
        fix = "Make room, or pass --cache-dir."
        hosts.run_on_all(lambda: disk_space.check_disk(self.root, size, "The cache", fix))

    def folder(self, kind: str, *key: Any) -> Path:
        return self.root / _LAYOUT / kind / digest(*key)

    def entry(self, kind: str, *key: Any) -> Entry:
        return Entry(self.folder(kind, *key).with_suffix(".npz"))
