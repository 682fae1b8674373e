"""Tells the files that an earlier run wrote in a folder from everything else, which `--overwrite` must not remove."""

import json
import re
from pathlib import Path
from typing import Any

from conversion import integrity, partial, storage
from conversion.errors import InputError
from conversion.record import RECORD_FILE, read_record

_LARGE_FILE_BYTES = 1 << 26
_IGNORED_FOLDERS = (partial.INNER_PARTIAL_FOLDER, "lost+found")
"""A newly formatted disk has `lost+found`, and still counts as empty."""
_FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db")
_UNLISTED_IN_VERSION_1 = re.compile(
    r"((donor|frism|frism-donor-objective|igvlm/text_encoder|visionfuse/member-\d+)/)?"
    r"(README\.md|report\.html|frism/merge-report\.html"
    r"|frism/logs/(stage-\d+/)?(metrics\.jsonl|events\.out\.tfevents\.[^/]+|plugins/profile/.+))"
)
"""The files that a run wrote without listing them, when records were in version 1."""


def file_names(folder: Path) -> list[str]:
    """Returns the relative names of all files and symbolic links in a folder, which need not exist."""
    if storage.is_remote(folder):
        paths = storage.files_under(folder)
    else:
        paths = sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = [path.relative_to(folder).as_posix() for path in paths if path.name not in _FILE_MANAGER_FILES]
    return [name for name in names if name.partition("/")[0] not in _IGNORED_FOLDERS]


def foreign_files(folder: Path, read_weights: bool = False) -> list[str]:
    """Returns the names of the files that the run in the folder's record did not write, or that changed since.

    Large files are compared by their length alone, unless `read_weights` is set.
    """
    names = file_names(folder)
    marker = partial.interrupted_publication(folder)
    if marker:
        # The marker is empty if the run was killed while writing it.
        being_published = set(json.loads(marker.read_text(encoding="utf-8") or "[]"))
        return [name for name in names if name not in being_published]
    try:
        record = read_record(folder)
        entries = integrity.recorded_files(record, folder) | integrity.recorded_files(record, folder, "editable_files")
    except InputError:
        return names
    is_version_1 = record.get("editable_files") is None

    def is_as_written(name: str) -> bool:
        if not storage.is_remote(folder) and (folder / name).is_symlink():
            return False
        if name in entries:
            return _is_unchanged(folder / name, entries[name], read_weights)
        if name == RECORD_FILE:
            return True
        return is_version_1 and _UNLISTED_IN_VERSION_1.fullmatch(name) is not None

    return [name for name in names if not is_as_written(name)]


def _is_unchanged(path: Path, entry: dict[str, Any], read_weights: bool) -> bool:
    if entry["bytes"] > _LARGE_FILE_BYTES and not read_weights:
        return path.stat().st_size == entry["bytes"]
    return integrity.difference(path, entry) is None
