"""Writes Hugging Face folders, holding a few tensors at a time."""

import contextlib
import dataclasses
import errno
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from conversion import hosts, storage
from conversion.errors import InputError
from conversion.files import write_json
from conversion.reader import DTYPE_NAMES, INDEX_FILE, SINGLE_FILE, TensorFile, TensorSpec
from conversion.shard_cache import SHARD_BYTES, ShardCache
from conversion.workers import MEMORY_BYTES, run_in_threads

_SYNC_BYTES = 1 << 26


class Stream(Protocol):
    """Named tensors that arrive in pieces. Several may be asked for at once, from different threads."""

    @property
    def specs(self) -> Mapping[str, TensorSpec]: ...

    def pieces(self, name: str) -> Iterable[np.ndarray]:
        """Arrays whose entries, one after another, are the tensor's."""

    @property
    def memory(self) -> int:
        """About how many bytes it takes to make one tensor, at most."""


@dataclasses.dataclass(frozen=True)
class LazyTensors:
    """A `Stream` of tensors that are made whole, one at a time and in order."""

    specs: Mapping[str, TensorSpec]
    read: Callable[[str], np.ndarray]
    memory: int = MEMORY_BYTES

    def pieces(self, name: str) -> Iterable[np.ndarray]:
        return [self.read(name)]


def round_to(name: str, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`value` in `dtype`. Refuses a result that is not finite."""
    with np.errstate(over="ignore"):
        rounded = value.astype(dtype, copy=False)
    if not is_finite(rounded):
        raise not_finite(name, dtype, overflow=is_finite(value))
    return rounded


def not_finite(name: str, dtype: np.dtype, overflow: bool) -> InputError:
    if overflow:
        return InputError(f"{name} overflows {dtype.name}. Use a smaller scale or a wider out_dtype.")
    return InputError(f"{name} holds NaN or infinity. Check the weights that it comes from.")


def is_finite(value: np.ndarray) -> bool:
    if value.dtype.itemsize != 2:
        return bool(np.isfinite(value).all())
    # NumPy has no fast test for 16-bit floats. Within a sign, their bits sort as their magnitudes do.
    infinity = int(np.array(np.inf, value.dtype).view(np.uint16))
    return bool(
        value.view(np.int16).max(initial=0) < infinity and value.view(np.uint16).max(initial=0) < infinity + 0x8000
    )


def write_tensor_file(
    path: Path,
    tensors: Stream,
    metadata: Mapping[str, str],
    names: Iterable[str] | None = None,
    on_bytes: Callable[[int], None] = lambda count: None,
) -> None:
    """Streams one safetensors file. The library's own writer needs every tensor in memory at once.

    Each tensor's place is known from the header, so several are read, computed and written side by side.
    """
    specs = {name: tensors.specs[name] for name in (tensors.specs if names is None else names)}
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):  # Keeps each tensor aligned.
        spec = specs[name]
        span = [offset, offset + spec.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": span}
        offset += spec.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)

    def write(name: str) -> Iterator[int]:
        start, end = (8 + len(encoded) + place for place in header[name]["data_offsets"])
        with local.open("r+b") as file:
            file.seek(start)
            for piece in tensors.pieces(name):
                if piece.dtype != specs[name].dtype or file.tell() + piece.nbytes > end:
                    raise ValueError(f"{name} has a piece {piece.dtype}{piece.shape}, but is {specs[name]}")
                yield file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
            if file.tell() != end:
                raise ValueError(f"{name} has fewer entries than {specs[name]}")

    with storage.staged(path) as local, local.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.flush()
        unsynced = 0
        with contextlib.closing(run_in_threads(write, list(specs), tensors.memory)) as written:
            for count in written:
                on_bytes(count)
                if (unsynced := unsynced + count) >= _SYNC_BYTES:
                    os.fsync(file.fileno())  # The disk works while the other threads compute.
                    unsynced = 0
        os.fsync(file.fileno())
        if TensorFile(local).specs != specs:
            raise OSError(errno.EIO, "The names or shapes that were read back are not those written", str(path))


def write_weights(
    folder: Path,
    tensors: Stream,
    shard_bytes: int | None = None,
    on_bytes: Callable[[int], None] = lambda count: None,
    shelf: ShardCache | None = None,
    notes: dict[str, Any] | None = None,
) -> None:
    """Writes `model.safetensors`, or numbered shards and their index. Each shard is made by one host.

    Shards are made on the `shelf`, and those that it holds are not made again. `notes` is where
    `tensors` keeps a JSON value for each tensor that it makes. They are shelved and restored with their shard.
    """
    shards = _split(tensors.specs, shard_bytes or SHARD_BYTES)
    files = {
        SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors": names
        for number, names in enumerate(shards, 1)
    }

    shelf, noted, own = (
        shelf if len(files) > 1 else None,
        {} if notes is None else notes,
        hosts.local_share(list(files)),
    )

    def write_own() -> None:
        for file in own:
            inputs = shelf.digest_inputs(files[file]) if shelf else ""
            if shelf and (earlier := shelf.notes(file, inputs)) is not None:
                noted.update(earlier)
                on_bytes(sum(tensors.specs[name].nbytes for name in files[file]))
                continue
            path = shelf.begin(file) if shelf else folder / file
            write_tensor_file(path, tensors, {"format": "pt"}, files[file], on_bytes)
            if shelf:
                shelf.finish(file, inputs, {name: noted[name] for name in files[file] if name in noted})

    if shelf:
        shelf.prepare()
    hosts.run_on_all(write_own)
    if shelf:
        for file in own:
            storage.link_file(shelf.folder / file, folder / file)
    if len(shards) > 1 and hosts.is_leader():
        weight_map = {name: file for file, names in files.items() for name in names}
        total = sum(spec.nbytes for spec in tensors.specs.values())
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _split(specs: Mapping[str, TensorSpec], shard_bytes: int) -> Sequence[list[str]]:
    shards: list[list[str]] = [[]]
    used = 0
    for name, spec in specs.items():
        if shards[-1] and used + spec.nbytes > shard_bytes:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += spec.nbytes
    return shards
