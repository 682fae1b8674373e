"""A checkpoint as Orbax arrays, in Flax's names and layouts, with what it takes to restore the original files.

Each layer is an Orbax checkpoint of its own under `orbax/`, so that converting holds one layer at a time.
"""

import base64
import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from conversion import storage
from conversion.errors import InputError, first_line
from conversion.filenames import INDEX_FILE, ORBAX_MANIFEST
from conversion.files import read_json, write_json
from conversion.record import check_version
from conversion.tensors import DTYPE_NAMES, DTYPES, TensorSpec

ORBAX_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a tensor is kept: at `path` in the checkpoint `part`, less `ones` leading axes and transposed by `axes`."""

    part: str
    path: str
    axes: tuple[int, ...] | None = None
    ones: int = 0


def write_orbax(folder: Path, checkpoint: Any, places: Mapping[str, Place], on_bytes: Callable[[int], None]) -> None:
    """Tensors without a place, which the model does not read, go in a part of their own."""
    import orbax.checkpoint as ocp
    from flax.traverse_util import unflatten_dict

    files = {file.path.name: file for file in checkpoint.safetensors_files}
    logging.getLogger("absl").addFilter(_is_news)
    placed = {name: places.get(name) or Place("unused", str(n)) for n, name in enumerate(checkpoint.specs)}
    with ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=False, use_compression=False)
    ) as saver:
        for part in sorted({place.part for place in placed.values()}):
            leaves = {}
            for name, place in placed.items():
                if place.part == part and checkpoint.specs[name].nbytes:
                    value = checkpoint.read(name)
                    value = value.reshape(value.shape[place.ones :])
                    leaves[place.path] = np.array(value.transpose(place.axes) if place.axes else value, order="C")
            if leaves:
                saver.save(folder / "orbax" / part, unflatten_dict(leaves, sep="/"))
                for receipt in (folder / "orbax" / part).glob("commit_success.txt"):  # Orbax writes a local path there.
                    receipt.write_text("Checkpoint commit was successful.", encoding="utf-8")
            on_bytes(sum(leaf.nbytes for leaf in leaves.values()))

    def entry(name: str) -> dict[str, Any]:
        spec = checkpoint.specs[name]
        return dataclasses.asdict(placed[name]) | {"shape": spec.shape, "dtype": DTYPE_NAMES[spec.dtype]}

    index = checkpoint.source.folder / INDEX_FILE
    manifest = {
        "format_version": ORBAX_VERSION,
        "tensors": {name: entry(name) for name in placed},
        "files": {
            name: {"start": _text(file.header), "tensors": file.names_in_file_order()} for name, file in files.items()
        },
    }
    if index.exists() and "model.safetensors" not in files:
        manifest["files"][INDEX_FILE] = {"start": _text(index.read_bytes()), "tensors": []}  # type: ignore[index]
    (folder / ORBAX_MANIFEST).parent.mkdir(exist_ok=True)
    write_json(folder / ORBAX_MANIFEST, manifest)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns of each checkpoint that it is not in the format that we turned off."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


class OrbaxFolder:
    """Reads a converted folder under the original names and layouts."""

    def __init__(self, folder: Path) -> None:
        self.path, self._latest = folder / ORBAX_MANIFEST, threading.local()
        manifest = read_json(self.path)
        check_version(self.path, manifest.get("format_version"), ORBAX_VERSION)
        try:
            entries = manifest["tensors"]
            self.specs = {name: TensorSpec(tuple(e["shape"]), DTYPES[e["dtype"]]) for name, e in entries.items()}
            self._places = {name: Place(e["part"], e["path"], e["axes"], e["ones"]) for name, e in entries.items()}
            self._files = {
                name: (base64.b64decode(file["start"]), list(file["tensors"]))
                for name, file in manifest["files"].items()
            }
            plain = [*self._files, *(part for name in entries for part in self._folders(name))]
            for name, place in self._places.items():
                shape = self.specs[name].shape
                if not all(type(size) is int and size >= 0 for size in shape) or place.ones not in range(
                    len(shape) + 1
                ):
                    raise ValueError(f"{name} has no shape")
                if place.axes and sorted(place.axes) != list(range(len(shape) - place.ones)):
                    raise ValueError(f"{name} has other axes")
            if unknown := [name for _, names in self._files.values() for name in names if name not in entries]:
                raise KeyError(unknown[0])
            outside = [name for name in plain if name in ("", "..") or Path(name).name != name]
            if not all(map(storage.can_be_path, plain)):
                raise ValueError("a name cannot be a file's")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path} is damaged ({first_line(error)}). Convert the model again.") from error
        if outside:
            raise InputError(f"{self.path} names '{outside[0]}', outside its folder. Convert the model again.")

    def _folders(self, name: str) -> tuple[str, str]:
        return self._places[name].part, self._places[name].path.replace("/", ".")

    def paths(self) -> list[Path]:
        return sorted(path for path in self.path.parent.rglob("*") if path.is_file())

    def _read(self, name: str) -> np.ndarray:
        """Straight from the array's Zarr folder: Orbax would restore the whole layer."""
        import tensorstore

        spec, place, folder = self.specs[name], self._places[name], self.path.parent.joinpath(*self._folders(name))
        if not spec.nbytes:
            return np.empty(spec.shape, spec.dtype)
        store = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder)}, "fill_missing_data_reads": False}
        try:
            value = np.asarray(tensorstore.open(store, read=True).result().read().result())
            value = value.transpose(np.argsort(place.axes)) if place.axes else value
            if TensorSpec((1,) * place.ones + value.shape, value.dtype) != spec:
                raise ValueError(f"it is {value.dtype}{value.shape}")
        except ValueError as error:
            raise InputError(
                f"{folder} is missing or damaged ({first_line(error)}). Convert the model again."
            ) from error
        return value.reshape(spec.matrix)

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        """Each thread keeps the tensor that it is part way through."""
        held = getattr(self._latest, "held", {})
        value = held[name] if name in held else self._read(name)
        self._latest.held = {name: value} if rows.stop < len(value) else {}
        return np.array(value[rows.start : rows.stop], order="C")

    @property
    def largest_file(self) -> int:
        """The bytes of tensors in the largest file that `restore_files` writes."""
        return max((sum(self.specs[name].nbytes for name in names) for _, names in self._files.values()), default=0)

    def restore_files(self, folder: Path, on_bytes: Callable[[int], None]) -> None:
        """Writes the weight files and the index that were converted, byte for byte."""
        for name, (start, tensors) in self._files.items():
            with storage.staged(folder / name) as local, local.open("wb") as file:
                file.write(start)
                for tensor in tensors:
                    on_bytes(file.write(np.ascontiguousarray(self._read(tensor)).reshape(-1).view(np.uint8).data))
                file.flush()
                os.fsync(file.fileno())
