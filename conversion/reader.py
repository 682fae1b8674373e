"""Reads safetensors checkpoints a tensor or a few rows at a time, without torch."""

import dataclasses
import functools
import json
import math
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import ml_dtypes
import numpy as np
import safetensors

from conversion import storage
from conversion.errors import InputError, first_line, list_first
from conversion.files import hash_files, read_json
from conversion.source import FULL_PRECISION, NOT_FOR_TRANSFORMERS, Source

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_PICKLE_FILE = "pytorch_model.bin"
BUFFERS = ("rotary_emb.inv_freq", "embeddings.position_ids", ".attn.bias", ".attention.bias", ".masked_bias")
"""Derived values that old checkpoints store. They are carried along, and never loaded or merged."""
_QUANTISED = (".qweight", ".qzeros", ".SCB", ".absmax", ".weight_packed", ".weight_scale", ".weight_scale_inv")
_ALIGNMENT = 64
_LONGEST_HEADER = 10**8
"""The safetensors library's own limit."""
_READ_AHEAD = 1 << 25
ORBAX_MANIFEST = "orbax/manifest.json"
FLOAT_DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
DTYPES = FLOAT_DTYPES | {
    "BOOL": np.dtype("?"),
    "U8": np.dtype("u1"),
    "I8": np.dtype("i1"),
    "I16": np.dtype("<i2"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_DTYPES.values()

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape as rows and columns: a vector is one row, and further axes count as rows."""
        return math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1

    def chunks(self, entries: int) -> list[range]:
        """Runs of rows with at most `entries` entries each, or one row. They are equally long if that costs little."""
        rows, columns = self.matrix
        most = max(1, min(rows, entries // max(1, columns)))
        size = next((size for size in range(most, most // 2, -1) if rows % size == 0), most)
        return split_range(rows, size)


def split_range(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def aligned_bytes(count: int) -> np.ndarray:
    """Empty memory that JAX on a CPU can use without copying it."""
    room = np.empty(count + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:count]


class Tensors(Protocol):
    """Named tensors whose shapes are known before any of them is read or computed."""

    @property
    def specs(self) -> Mapping[str, TensorSpec]: ...

    def read(self, name: str) -> np.ndarray: ...


class Store(Protocol):
    """Where some of a checkpoint's tensors are kept."""

    specs: dict[str, TensorSpec]

    def read_rows(self, name: str, rows: range) -> np.ndarray: ...

    def paths(self) -> list[Path]: ...


class TensorFile:
    """One safetensors file. Tensors are read into fresh arrays, so none stays mapped in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_remote, self._ahead = path, storage.is_remote(path), threading.local()
        self.header = _checked_header(path)
        """All that comes before the tensors."""
        header = json.loads(self.header[8:])
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.specs: dict[str, TensorSpec] = {}
        self._offsets: dict[str, int] = {}
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise InputError(f"{name} in {path} is {entry['dtype']}. {FULL_PRECISION}")
            self.specs[name] = TensorSpec(tuple(entry["shape"]), DTYPES[entry["dtype"]])
            self._offsets[name] = len(self.header) + entry["data_offsets"][0]

    def in_order(self) -> list[str]:
        return sorted(self.specs, key=self._offsets.__getitem__)

    def paths(self) -> list[Path]:
        return [self.path]

    def read(self, name: str) -> np.ndarray:
        spec = self.specs[name]
        return self.read_rows(name, range(spec.matrix[0])).reshape(spec.shape)

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        """Some rows of the tensor as a matrix."""
        spec = self.specs[name]
        row_bytes = spec.matrix[1] * spec.dtype.itemsize
        data = aligned_bytes(len(rows) * row_bytes)
        start = self._offsets[name] + rows.start * row_bytes
        if self._is_remote:
            count = self._fetch(data, start, self._offsets[name] + spec.nbytes if rows.start else 0)
        else:
            with self.path.open("rb") as file:
                file.seek(start)
                count = file.readinto(data.data)
        if count != len(data):
            raise InputError(f"{self.path} was cut short while it was being read. Get it again.")
        return data.view(spec.dtype).reshape(len(rows), spec.matrix[1])

    def _fetch(self, data: np.ndarray, start: int, ahead_to: int) -> int:
        """Requests are slow to start, so each thread reads ahead, and keeps that until it is used up."""
        end, (first, block) = start + len(data), getattr(self._ahead, "block", (0, b""))
        if not first <= start <= end <= first + len(block):
            first, block = start, storage.read_range(self.path, start, max(end, min(ahead_to, start + _READ_AHEAD)))
        self._ahead.block = (first, block) if end < first + len(block) else (0, b"")
        found = np.frombuffer(block, np.uint8)[start - first : end - first]
        data[: len(found)] = found
        return len(found)


def _first(path: Path, count: int) -> bytes:
    if storage.is_remote(path):
        return storage.read_range(path, 0, count)
    with path.open("rb") as file:
        return file.read(count)


def check_present(path: Path) -> bytes:
    """Refuses a file of weights that was never fetched. Returns its first bytes."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Download or copy it again.")
    if (start := _first(path, 40)).startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not weights. Run 'git lfs pull' in its folder.")
    return start


def _checked_header(path: Path) -> bytes:
    size = int.from_bytes(check_present(path)[:8], "little")
    if size > _LONGEST_HEADER:
        raise InputError(f"{path} is damaged, or its header is over the limit of 100 MB. Get it again, or shard it.")
    header = _first(path, 8 + size)
    if not storage.is_remote(path):
        _validate(path, path)
        return header
    with tempfile.NamedTemporaryFile() as hollow:  # As long as the real file, and sparse.
        hollow.write(header)
        hollow.truncate(path.stat().st_size)
        hollow.flush()
        _validate(Path(hollow.name), path)
    return header


def _validate(local: Path, path: Path) -> None:
    """Has the safetensors library check the header against the file's length."""
    try:
        with safetensors.safe_open(local, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is cut short or damaged ({first_line(error)}). Get it again.") from error


class Checkpoint:
    """The weights of a Hugging Face model, or of one converted to Orbax.

    Opening it downloads them if need be and reads only headers.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.files = _open_files(source)
        self.specs = {name: file.specs[name] for name, file in self.files.items()}
        for name, spec in self.specs.items():
            if name.endswith(_QUANTISED) or (name.endswith(".weight") and len(spec.shape) > 1 and not spec.is_float):
                raise InputError(f"{source.name} is quantised: it holds {name}. {FULL_PRECISION}")

    def read(self, name: str) -> np.ndarray:
        spec = self.specs[name]
        return self.read_rows(name, range(spec.matrix[0])).reshape(spec.shape)

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        return self.files[name].read_rows(name, rows)

    @property
    def name(self) -> str:
        return self.source.name

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes whenever the weights or a side file does: the Hub commit, or a digest of the folder."""
        weights = sorted(path for file in set(self.files.values()) for path in file.paths())
        return self.source.revision or hash_files([*weights, *self.source.side_files()])


def _open_files(source: Source) -> Mapping[str, Store]:
    """The file of each tensor. As in transformers, model.safetensors rules, then the index; strays are ignored."""
    if (source.folder / ORBAX_MANIFEST).exists():
        from conversion.orbax import OrbaxFolder

        converted = OrbaxFolder(source.folder)
        return dict.fromkeys(converted.specs, converted)
    named = source.config.get("transformers_weights")
    if named not in (None, NOT_FOR_TRANSFORMERS, SINGLE_FILE, INDEX_FILE):
        raise InputError(
            f"The config.json of {source.name} names {named} as transformers_weights, which is not supported. "
            f"Rename that file to {SINGLE_FILE} or {INDEX_FILE}, and remove the key."
        )
    if named == INDEX_FILE:
        return _open_shards(source, source.folder / INDEX_FILE)
    for single in (SINGLE_FILE, _PICKLE_FILE):
        index = source.folder / f"{single}.index.json"
        source.fetch([single])
        if (source.home / single).exists():
            file = _open_file(source, single)
            return dict.fromkeys(sorted(file.specs), file)
        if index.exists():
            return _open_shards(source, index)
    fix = "Get its weights; in place of GGUF files, use the full-precision model."
    raise InputError(f"{source.name} has neither {SINGLE_FILE} nor {INDEX_FILE}, nor .bin files. {fix}")


def _open_file(source: Source, name: str) -> Store:
    if not name.endswith(".bin"):
        return TensorFile(source.home / name)
    from conversion.torch_pickle import PickledFile

    return PickledFile(source, source.home / name)


def _open_shards(source: Source, index: Path) -> Mapping[str, Store]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise InputError(f"{index} has no weight_map from tensor names to files. Restore the file.")
    shards = sorted(set(weight_map.values()))
    if outside := [shard for shard in shards if Path(shard).name != shard or not storage.can_be_path(shard)]:
        raise InputError(f"{index} names {list_first(outside)}, outside its folder. Put the shards beside it.")
    source.fetch(shards)
    files = {shard: _open_file(source, shard) for shard in shards}
    tied = [name for name, shard in weight_map.items() if name in getattr(files[shard], "tied", ())]
    weight_map = {name: shard for name, shard in weight_map.items() if name not in tied}
    for name, shard in weight_map.items():
        if name not in files[shard].specs:
            raise InputError(f"{index} puts {name} in {shard}, which lacks it. Get the model again.")
    for shard, file in files.items():  # transformers loads all that a shard holds, whatever the index lists.
        for name in file.specs:
            if weight_map.setdefault(name, shard) != shard:
                raise InputError(f"{name} is in both {weight_map[name]} and {shard} of {source.name}. Get it again.")
    return {name: files[weight_map[name]] for name in sorted(weight_map)}
