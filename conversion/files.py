"""Small file operations that every reader and writer shares."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from conversion import storage
from conversion.errors import InputError, first_line

DEEPEST = 64
_LARGEST_JSON = 256 * 10**6


def check_nesting(value: Any, where: object, most: float = math.inf) -> None:
    """Refuses lists and mappings that are nested too deeply, or have over `most` entries with shared ones repeated."""
    level, count = [value], 0
    for _ in range(DEEPEST + 1):
        if not (level := [own for own in level if isinstance(own, list | dict)]):
            return
        if (count := count + sum(map(len, level))) > most:
            raise InputError(f"{where} has over {most:,} entries, counting what aliases repeat. Write fewer.")
        level = [inner for own in level for inner in (own.values() if isinstance(own, dict) else own)]
    raise too_deep(where)


def too_deep(where: object) -> InputError:
    return InputError(f"{where} is nested more than {DEEPEST} levels deep. Check that it is the right file.")


def read_text(path: Path, limit: float = _LARGEST_JSON) -> str:
    """Returns the text of a user's file of at most `limit` bytes, with a line feed at the end of each line.

    The file may be in UTF-8, in the encoding that its byte order mark names, or in Excel's Windows-1252.
    """
    from bs4 import UnicodeDammit

    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is over the limit of {limit / 1e6:g} MB. Check that it is the right file.")
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'no such file'}. Check the path.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise too_deep(path) from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). Restore the file.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file.")
    check_nesting(value, path)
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
