"""Reads an output back: its files' checksums for the record, and later whether they still hold."""

import collections
import fnmatch
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from conversion import hosts, storage
from conversion.errors import InputError
from conversion.filenames import ADAPTER_CONFIG, BEHAVIOUR_PATTERNS
from conversion.partial import INSIDE, WORK
from conversion.reader import BUFFERS, ORBAX_MANIFEST, SINGLE_FILE, TensorFile
from conversion.record import CARD_FILE, GATES_FILE, RECORD_FILE, REPORT_FILE
from conversion.tensors import TensorStore as Store
from conversion.workers import run_in_threads
from conversion.writer import is_finite, not_finite

_EDITABLE = (f"*{CARD_FILE}", f"*{REPORT_FILE}", "*frism/logs/*")
"""What users may edit or remove without harm to the model."""
_PIECE = 1 << 21

Entries = dict[str, dict[str, Any]]
"""By a file's name: its `bytes` and its `xxh3_128`."""


def _is_editable(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in _EDITABLE)


def _names(folder: Path) -> list[str]:
    names = (str(path.relative_to(folder)).replace(os.sep, "/") for path in storage.files_under(folder))
    return [name for name in names if name != RECORD_FILE and not name.startswith(WORK)]


def describe(folder: Path) -> dict[str, Entries]:
    """Returns the record's `files` and `editable_files`. The hosts share the work.

    Weights that do not open or are not finite are refused.
    """

    def of_file(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        yield name, {"bytes": (folder / name).stat().st_size, "xxh3_128": _checksum(folder / name)}

    def of_files(share: Sequence[str]) -> list[dict[str, Any]]:
        found = dict(run_in_threads(of_file, share, _PIECE))
        return [found[name] for name in share]

    if (folder / ORBAX_MANIFEST).exists():
        _check_converted(folder)
    names = hosts.from_leader(lambda: _names(folder))
    listing: dict[str, Entries] = {"files": {}, "editable_files": {}}
    for name, entry in zip(names, hosts.map_over_hosts(of_files, names), strict=True):
        listing["editable_files" if _is_editable(name) else "files"][name] = entry
    return listing


def recorded_files(record: Mapping[str, Any], folder: Path, key: str = "files") -> Entries:
    """Returns one of the record's lists of files, once it is known to name nothing outside `folder`."""
    entries = record.get(key) or {}
    if not isinstance(entries, dict) or not all(_is_entry(name, entry) for name, entry in entries.items()):
        raise InputError(f"The list of files in {folder / RECORD_FILE} is damaged. Restore the file.")
    return entries


def _is_entry(name: str, entry: Any) -> bool:
    is_inside = not {"", ".."} & set(name.replace("\\", "/").split("/")) and "\0" not in name
    return is_inside and isinstance(entry, dict) and isinstance(entry.get("bytes"), int) and "xxh3_128" in entry


def difference(path: Path, entry: Mapping[str, Any]) -> str | None:
    """Returns how a file differs from its entry in the record, as the end of a sentence, or None if it does not."""
    if not path.is_file():
        return "is missing."
    if (size := path.stat().st_size) != entry["bytes"]:
        return f"has {size} bytes, and had {entry['bytes']}."
    try:
        return None if _checksum(path) == entry["xxh3_128"] else "was changed."
    except InputError as error:
        return f"was changed. {error}"


def needed_files(folder: Path, recorded: Entries) -> Entries:
    """Returns the entries to check. The model runs without its gates, so they may have been left out of a copy."""
    left_out = {name for name in recorded if name.endswith(GATES_FILE) and not (folder / name).exists()}
    return {name: entry for name, entry in recorded.items() if name not in left_out}


def faults(folder: Path, recorded: Entries, on_bytes: Callable[[int], None]) -> list[str]:
    """Returns how the folder differs from what `describe` found."""

    def of_file(name: str) -> Iterator[tuple[str, str | None]]:
        yield name, difference(folder / name, recorded[name])

    found = {}
    for name, fault in run_in_threads(of_file, list(recorded), _PIECE):
        found[name] = fault
        on_bytes(recorded[name]["bytes"])
    ruling = [SINGLE_FILE, ADAPTER_CONFIG, ORBAX_MANIFEST, *BEHAVIOUR_PATTERNS]
    added = [name for name in _names(folder) if name not in recorded and not _is_editable(name)]
    added = [name for name in added if any(fnmatch.fnmatch(name, pattern) for pattern in ruling)]
    unfinished = [f"{INSIDE} holds an unfinished run, with private files. Remove it before you upload the folder."]
    return [
        *(unfinished if (folder / INSIDE).exists() else []),
        *(f"{name} {found[name]}" for name in recorded if found[name]),
        *(f"{name} was added, and changes the model." for name in added),
    ]


def _checksum(path: Path) -> str:
    """As `xxhsum -H2` gives it. The values of a file of tensors are checked on the way."""
    digest = xxhash.xxh3_128()
    if path.suffix == ".safetensors":
        digest.update((file := TensorFile(path)).header)
        for name in file.names_in_file_order():
            for piece in _finite_pieces(file, name):
                digest.update(piece.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()
    with path.open("rb") as stream:
        while block := stream.read(_PIECE):
            digest.update(block)
    return digest.hexdigest()


def _finite_pieces(store: Store, name: str) -> Iterator[np.ndarray]:
    spec = store.specs[name]
    for rows in spec.chunks(_PIECE // spec.dtype.itemsize):
        piece = store.read_rows(name, rows)
        if spec.is_float and not name.endswith(BUFFERS) and not is_finite(piece):
            raise not_finite(name, spec.dtype, overflow=False)
        yield piece


def _check_converted(folder: Path) -> None:
    """Reading an array compares its shape and dtype with the manifest's."""
    from conversion.orbax import OrbaxFolder

    store = OrbaxFolder(folder)
    for name in store.specs:
        collections.deque(_finite_pieces(store, name), 0)
