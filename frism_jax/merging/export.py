"""A changed checkpoint, computed as it is asked for. It is measured and written through this one path."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from conversion import hosts, writer
from conversion.errors import InputError, list_first, suggestion
from conversion.model_files import copy_model_files, files_left_out, forget_weights_file
from conversion.reader import BUFFERS, FLOAT_DTYPES, Checkpoint, TensorSpec
from conversion.shard_cache import ShardCache
from conversion.source import Source
from frism_jax import progress
from frism_jax.merging.streaming import CHUNK_ENTRIES, SquaredNorms, StreamingMerger
from frism_jax.recipes.schedules import Schedule

if TYPE_CHECKING:
    from frism_jax.models.model import Model

LEAST_SURVIVING = 0.5
"""The share of a change's squared norm that must outlive rounding to the output's dtype."""
_DTYPES = {dtype.name: dtype for dtype in FLOAT_DTYPES.values()}

Change = Callable[[str, np.dtype], Iterable[tuple[np.ndarray, SquaredNorms]]]
"""From a tensor's name and its output dtype to its new rows, in pieces."""


def squared_norm(value: np.ndarray) -> float:
    return float(np.square(value).sum(dtype=np.float64))


def _specs(original: Checkpoint, out_dtype: str | None) -> dict[str, TensorSpec]:
    if out_dtype and out_dtype not in _DTYPES:
        raise InputError(f"Unknown out_dtype '{out_dtype}'. {suggestion(out_dtype, _DTYPES)}")
    return {
        name: dataclasses.replace(spec, dtype=_DTYPES[out_dtype]) if out_dtype and spec.is_float else spec
        for name, spec in original.specs.items()
    }


def stored_bytes(original: Checkpoint, out_dtype: str | None = None) -> int:
    return sum(spec.nbytes for spec in _specs(original, out_dtype).values())


class Export:
    """The tensors of `original`, with those in `names` replaced. The others pass through as bytes."""

    def __init__(
        self, original: Checkpoint, names: Collection[str], change: Change, out_dtype: str | None, memory: int
    ) -> None:
        self._original, self._names, self._change, self._out_dtype = original, names, change, out_dtype
        self.memory, self.specs = memory, _specs(original, out_dtype)
        self.size = sum(spec.nbytes for spec in self.specs.values())
        self.changed = {name for name, spec in self.specs.items() if name in names or spec != original.specs[name]}
        """The names of the tensors that may differ from the original's."""
        self.totals: dict[str, SquaredNorms] = {}
        """Of each replaced tensor that has been read or written."""

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        spec = self.specs[name]
        if name in self._names:
            totals = SquaredNorms()
            for piece, part in self._change(name, spec.dtype):
                totals = totals.plus(part)
                yield piece
            self.totals[name] = totals
            return
        for rows in spec.chunks(CHUNK_ENTRIES):
            stored = self._original.read_rows(name, rows)
            is_weight = spec.is_float and not name.endswith(BUFFERS)  # A stored mask may hold infinity.
            yield writer.round_to(name, stored, spec.dtype) if is_weight else stored.astype(spec.dtype, copy=False)

    def read(self, name: str) -> np.ndarray:
        return np.concatenate(list(self.pieces(name))).reshape(self.specs[name].shape)

    @property
    def total(self) -> SquaredNorms:
        return functools.reduce(SquaredNorms.plus, (self.totals[name] for name in self._names), SquaredNorms())

    def share_totals(self) -> None:
        """Each host knows only of the tensors that it made."""
        self.totals = {name: SquaredNorms(*own) for part in hosts.gather(self.totals) for name, own in part.items()}

    def write(self, folder: Path, shelf: ShardCache | None = None) -> dict[str, Any]:
        """Writes a Hugging Face folder, all but its card. Returns what there is to report of it."""
        self.totals.clear()
        with progress.task("Writing weights", self.size // hosts.count()) as advance:
            writer.write_weights(folder, self, on_bytes=advance, shelf=shelf, notes=self.totals)
        hosts.from_leader(lambda: copy_side_files(self._original.source, folder, self._out_dtype))
        hosts.from_leader(lambda: forget_weights_file(folder))
        self.share_totals()
        return {}


def copy_side_files(source: Source, folder: Path, out_dtype: str | None = None) -> None:
    """Copies the files that the model needs beside its weights, and names those that are left out."""
    copy_model_files(source, folder, out_dtype)
    if left_out := files_left_out(source):
        progress.warn(
            f"These files of {source.name} are no part of a model, and are not copied: {list_first(left_out, 20)}."
        )


def export_merge(merger: StreamingMerger, scale: Schedule, out_dtype: str | None = None) -> Export:
    """The VLM plus the method's update."""
    alignment, slots = merger.alignment, merger.alignment.targets

    def change(name: str, dtype: np.dtype) -> Iterable[tuple[np.ndarray, SquaredNorms]]:
        return merger.pieces(slots[name], alignment.value("scale", scale, slots[name]), dtype)

    return Export(alignment.vlm.checkpoint, slots, change, out_dtype, merger.memory)


def export_model(model: "Model", out_dtype: str | None = None, only: Collection[str] | None = None) -> Export:
    """The model's parameters under the names and layouts of the checkpoint that it was loaded from.

    With `only`, the paths of some leaves, the others' tensors are copied from the checkpoint.
    """
    readers = model.table.from_tree(model.params)
    readers = {name: read for name, read in readers.items() if only is None or model.table.slots[name][0].path in only}

    def change(name: str, dtype: np.dtype) -> Iterable[tuple[np.ndarray, SquaredNorms]]:
        old, exact = model.checkpoint.read(name).astype(np.float32), readers[name]()
        rounded, update = writer.round_to(name, exact, dtype), exact - old
        return [
            (rounded, SquaredNorms(squared_norm(update), squared_norm(update * (rounded.astype(np.float32) != old))))
        ]

    return Export(model.checkpoint, readers, change, out_dtype, writer.MEMORY_BYTES)


def export_keeping_change(model: "Model", out_dtype: str | None = None, only: Collection[str] | None = None) -> Export:
    """As `export_model`. With no `out_dtype`, it is float32 if rounding would erase most of the change."""
    export = export_model(model, out_dtype, only)
    is_float32 = all(spec.dtype.itemsize >= 4 for spec in export.specs.values() if spec.is_float)
    if out_dtype or is_float32:
        return export
    for name in export.changed:
        export.read(name)
    total = export.total
    if total.surviving >= LEAST_SURVIVING * total.update:
        return export
    progress.warn(
        f"Only {total.surviving / total.update:.0%} of the change would outlive rounding to the checkpoint's dtype, so "
        "the model is written in float32. Set out_dtype to choose another."
    )
    return export_model(model, "float32", only)
