"""Writes Hugging Face folders, holding one tensor at a time."""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from conversion.errors import InputError
from conversion.files import write_json
from conversion.output import REPORT_FILE
from conversion.reader import DTYPES, INDEX_FILE, SINGLE_FILE, Tensors, TensorSpec
from conversion.source import Source

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def round_to(name: str, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`value` in `dtype`. Refuses a result that is not finite."""
    with np.errstate(over="ignore"):
        rounded = value.astype(dtype, copy=False)
    if not np.isfinite(rounded).all():
        if np.isfinite(value).all():
            raise InputError(f"{name} overflows {dtype.name}. Use a smaller scale or a wider out_dtype.")
        raise InputError(f"{name} holds NaN or infinity. Check the weights that it comes from.")
    return rounded


def write_tensor_file(
    path: Path,
    specs: Mapping[str, TensorSpec],
    read: Callable[[str], np.ndarray],
    metadata: Mapping[str, str],
) -> None:
    """Streams one safetensors file. The library's own writer needs every tensor in memory at once."""
    names = sorted(specs, key=lambda name: -specs[name].dtype.itemsize)  # Keeps each tensor aligned.
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in names:
        spec = specs[name]
        span = [offset, offset + spec.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": span}
        offset += spec.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            value = read(name)
            if TensorSpec(value.shape, value.dtype) != specs[name]:
                raise ValueError(f"{name} is {value.dtype}{value.shape}, not {specs[name]}")
            file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())


def write_weights(
    folder: Path,
    tensors: Tensors,
    shard_bytes: int = SHARD_BYTES,
    on_tensor: Callable[[], None] = lambda: None,
) -> None:
    """Writes `model.safetensors`, or numbered shards and their index."""

    def read(name: str) -> np.ndarray:
        value = tensors.read(name)
        on_tensor()
        return value

    shards = _split(tensors.specs, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_tensor_file(folder / file, {name: tensors.specs[name] for name in names}, read, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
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


def copy_side_files(source: Source, folder: Path, note: str, dtype: str | None = None) -> None:
    """Copies side files byte for byte, but for `note` on the model card and a changed `dtype` in the config."""
    for path in source.side_files():
        if path.name != REPORT_FILE:
            target = folder / path.relative_to(source.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
    if dtype and (config := _with_dtype(source.config, dtype)) != source.config:
        write_json(folder / "config.json", config)
    _add_to_card(folder / "README.md", note)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    def rewrite(key: str, value: Any) -> Any:
        if key in ("dtype", "torch_dtype") and value:
            return dtype
        return _with_dtype(value, dtype) if isinstance(value, dict) else value

    return {key: rewrite(key, value) for key, value in config.items()}


def _add_to_card(path: Path, note: str) -> None:
    """Puts `note` above the original card, whose licence and credits still apply."""
    card = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    front = ""
    if card.startswith("---\n") and (end := card.find("\n---\n")) > 0:
        front, card = card[: end + 5], card[end + 5 :]
    original = f"\nThe card of the original model follows.\n\n---\n{card}" if card.strip() else ""
    path.write_text(f"{front}{note}\n{original}", encoding="utf-8")
