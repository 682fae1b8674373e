"""The merged checkpoint, computed a tensor at a time. It is measured and written through this one path."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Float

from conversion import writer
from conversion.reader import FLOAT_DTYPES, Tensors
from conversion.source import Source
from frism_jax import progress
from frism_jax.merging.alignment import Alignment, Slot

Update = Callable[[Slot, Float[np.ndarray, "outputs inputs"]], Float[np.ndarray, "outputs inputs"]]
"""What a method makes of one matrix's delta."""


def whole_delta(slot: Slot, delta: Float[np.ndarray, "outputs inputs"]) -> Float[np.ndarray, "outputs inputs"]:
    """Task arithmetic."""
    return delta


class Merged:
    """The VLM's tensors with `scale · update` added to the selected ones, in float32, rounded once."""

    def __init__(self, alignment: Alignment, update: Update, scale: float, out_dtype: str | None = None) -> None:
        self._alignment, self._update, self._scale = alignment, update, np.float32(scale)
        self._vlm = alignment.vlm.checkpoint
        self._slots = {name: slot for slot, name in alignment.vlm.names.items()}
        self._energies: dict[str, np.ndarray] = {}
        dtype = next((dtype for dtype in FLOAT_DTYPES.values() if dtype.name == out_dtype), None)
        self.specs = {
            name: dataclasses.replace(spec, dtype=dtype) if dtype is not None and spec.is_float else spec
            for name, spec in self._vlm.specs.items()
        }
        self.changed = {
            name for name, spec in self.specs.items() if name in self._slots or spec != self._vlm.specs[name]
        }
        """The names of the tensors that may differ from the VLM's."""

    def read(self, name: str) -> np.ndarray:
        original, spec = self._vlm.read(name), self.specs[name]
        if name not in self._slots:
            return writer.round_to(name, original, spec.dtype) if spec.is_float else original
        weight, delta = original.astype(np.float32), self._alignment.delta(self._slots[name])
        update = self._scale * self._update(self._slots[name], delta)
        # Subtracting 0 - update keeps a weight of -0.0 where the update is zero; adding would not.
        merged = writer.round_to(name, weight - (0 - update), spec.dtype)
        parts = (delta, update, update * (merged.astype(np.float32) != weight))
        self._energies[name] = np.array([np.square(part).sum(dtype=np.float64) for part in parts])
        return merged

    def shares(self) -> tuple[float, float]:
        """Of the tensors read so far: the update's energy over the delta's, and how much of it outlived rounding."""
        delta, update, kept = np.sum(list(self._energies.values()), axis=0)
        return float(update / delta) if delta else 0.0, float(kept / update) if update else 1.0


def write_model(folder: Path, tensors: Tensors, like: Source, note: str, dtype: str | None = None) -> None:
    """A Hugging Face folder of `tensors`, with the side files of `like` and `note` on its model card."""
    with progress.task("Writing weights", len(tensors.specs)) as advance:
        writer.write_weights(folder, tensors, on_tensor=lambda: advance(1))
    writer.copy_side_files(like, folder, note, dtype)
