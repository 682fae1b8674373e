"""A changed checkpoint, computed a tensor at a time. It is measured and written through this one path."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
from jaxtyping import Float

from conversion import writer
from conversion.errors import InputError, suggestion
from conversion.reader import FLOAT_DTYPES, Checkpoint
from frism_jax import progress
from frism_jax.merging.alignment import Alignment, Slot
from frism_jax.models.model import Model

_LEAST_SURVIVING = 0.5
_DTYPES = {dtype.name: dtype for dtype in FLOAT_DTYPES.values()}

Matrix = Float[np.ndarray, "outputs inputs"]
Update = Callable[[Slot, Matrix], Matrix]
"""What a method makes of one matrix's delta."""


def squared_norm(value: np.ndarray) -> float:
    return float(np.square(value).sum(dtype=np.float64))


class Export:
    """The tensors of `original`, with those in `names` replaced and each rounded once to its output dtype.

    `exact` takes a tensor's name and its original value, and returns the new value, both in float32.
    """

    def __init__(
        self,
        original: Checkpoint,
        names: Collection[str],
        exact: Callable[[str, np.ndarray], np.ndarray],
        out_dtype: str | None,
    ) -> None:
        if out_dtype and out_dtype not in _DTYPES:
            raise InputError(f"Unknown out_dtype '{out_dtype}'. {suggestion(out_dtype, _DTYPES)}")
        self._original, self._names, self._exact, self._out_dtype = original, names, exact, out_dtype
        self._energies: dict[str, tuple[float, float]] = {}
        self.specs = {
            name: dataclasses.replace(spec, dtype=_DTYPES[out_dtype]) if out_dtype and spec.is_float else spec
            for name, spec in original.specs.items()
        }
        self.changed = {name for name, spec in self.specs.items() if name in names or spec != original.specs[name]}
        """The names of the tensors that may differ from the original's."""

    def read(self, name: str) -> np.ndarray:
        old, spec = self._original.read(name), self.specs[name]
        if name not in self._names:
            return writer.round_to(name, old, spec.dtype) if spec.is_float else old
        old = old.astype(np.float32)
        exact = self._exact(name, old)
        rounded, update = writer.round_to(name, exact, spec.dtype), exact - old
        self._energies[name] = squared_norm(update), squared_norm(update * (rounded.astype(np.float32) != old))
        return rounded

    def write(self, folder: Path, note: str) -> float:
        """Writes a Hugging Face folder with `note` on its model card. Returns the squared norm of the change."""
        with progress.task("Writing weights", len(self.specs)) as advance:
            writer.write_weights(folder, self, on_tensor=lambda: advance(1))
        writer.copy_side_files(self._original.source, folder, note, self._out_dtype)
        energy, surviving = map(sum, zip(*self._energies.values(), strict=True))
        if surviving < _LEAST_SURVIVING * energy:
            progress.warn(
                f"Only {surviving / energy:.0%} of the change outlives rounding. Raise scale, or set out_dtype=float32."
            )
        return energy


def export_merge(alignment: Alignment, update: Update | None, scale: float, out_dtype: str | None = None) -> Export:
    """The VLM plus `scale · update(delta)`. With no `update` that is task arithmetic."""
    slots = {name: slot for slot, name in alignment.vlm.names.items()}

    def exact(name: str, weight: Matrix) -> Matrix:
        delta = alignment.delta(slots[name])
        change = np.float32(scale) * (update(slots[name], delta) if update else delta)
        return weight - (0 - change)  # Unlike a sum, this keeps a weight of -0.0 where the change is zero.

    return Export(alignment.vlm.checkpoint, slots, exact, out_dtype)


def export_model(model: Model, out_dtype: str | None = None) -> Export:
    """The model's parameters under the names and layouts of the checkpoint that it was loaded from."""
    readers = model.table.from_tree(model.params)
    return Export(model.checkpoint, readers, lambda name, _: readers[name](), out_dtype)
