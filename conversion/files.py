"""Small file operations that every reader and writer shares."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from conversion import storage
from conversion.errors import InputError, first_line


def read_text(path: Path) -> str:
    """The text of a user's file: UTF-8, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not a UTF-8 text file. Check the path, or save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'no such file'}. Check the path.") from error


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). Restore the file.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file.")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def hash_files(paths: Iterable[Path]) -> str:
    """A digest of the files' names and contents, or remote files' versions. It detects change; it is no signature."""
    digest = xxhash.xxh3_128()
    for path in paths:
        digest.update(f"{path.name}:{path.stat().st_size}:".encode())
        if storage.is_remote(path):
            digest.update(storage.version(path).encode())
            continue
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()
