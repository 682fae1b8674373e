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
from conversion.card import CARD_FILE
from conversion.errors import InputError
from conversion.output import REPORT_FILE
from conversion.reader import BUFFERS, ORBAX_MANIFEST, SINGLE_FILE, Store, TensorFile
from conversion.record import RECORD_FILE
from conversion.source import ADAPTER_CONFIG, DECISIVE_FILES
from conversion.workers import side_by_side
from conversion.writer import is_finite, not_finite

_UNRECORDED = (".*", f"*{CARD_FILE}", f"*{REPORT_FILE}", RECORD_FILE, "*frism/logs/*")
"""What users edit or remove before they publish a model, and the record itself."""
_PIECE = 1 << 21


def recorded_names(folder: Path) -> list[str]:
    names = (str(path.relative_to(folder)).replace(os.sep, "/") for path in storage.files_under(folder))
    return [name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in _UNRECORDED)]


def describe(folder: Path) -> dict[str, dict[str, Any]]:
    """Each file's length and checksum. Refuses weights that do not open or are not finite. The hosts share the work."""

    def of_file(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        yield name, {"bytes": (folder / name).stat().st_size, "xxh3_128": _checksum(folder / name)}

    def of_files(own: Sequence[str]) -> list[dict[str, Any]]:
        found = dict(side_by_side(of_file, own, _PIECE))
        return [found[name] for name in own]

    if (folder / ORBAX_MANIFEST).exists():
        _check_converted(folder)
    names = hosts.from_leader(lambda: recorded_names(folder))
    return dict(zip(names, hosts.share_out(of_files, names), strict=True))


def faults(folder: Path, recorded: Mapping[str, Mapping[str, Any]], on_bytes: Callable[[int], None]) -> list[str]:
    """How the folder differs from what `describe` found."""

    def of_file(name: str) -> Iterator[tuple[str, str | None]]:
        path, then = folder / name, recorded[name]
        try:
            if not path.is_file():
                yield name, f"{name} is missing."
            elif (size := path.stat().st_size) != then["bytes"]:
                yield name, f"{name} has {size} bytes, and had {then['bytes']}."
            else:
                yield name, None if _checksum(path) == then["xxh3_128"] else f"{name} was changed."
        except InputError as error:
            yield name, f"{name} was changed. {error}"

    found = {}
    for name, fault in side_by_side(of_file, list(recorded), _PIECE):
        found[name] = fault
        on_bytes(recorded[name]["bytes"])
    ruling = [SINGLE_FILE, ADAPTER_CONFIG, ORBAX_MANIFEST, *DECISIVE_FILES]
    added = [name for name in recorded_names(folder) if name not in recorded]
    added = [name for name in added if any(fnmatch.fnmatch(name, pattern) for pattern in ruling)]
    return [
        *filter(None, map(found.get, recorded)),
        *(f"{name} was added, and changes the model." for name in added),
    ]


def _checksum(path: Path) -> str:
    """As `xxhsum -H2` gives it. The values of a file of tensors are checked on the way."""
    digest = xxhash.xxh3_128()
    if path.suffix == ".safetensors":
        digest.update((file := TensorFile(path)).header)
        for name in file.in_order():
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
