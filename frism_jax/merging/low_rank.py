"""A merge as a LoRA adapter: each matrix's update, cut to its largest singular directions."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from conversion import hosts, writer
from conversion.adapter import write_adapter
from conversion.shard_cache import ShardCache
from frism_jax import progress
from frism_jax.merging.export import Export, squared_norm
from frism_jax.merging.spectra import decompose_compiled
from frism_jax.merging.streaming import SquaredNorms, StreamingMerger
from frism_jax.recipes.schedules import Schedule


class AdapterExport(Export):
    """Reads as the VLM with the adapter folded in, in float32, and writes the adapter alone."""

    def __init__(self, merger: StreamingMerger, scale: Schedule, rank: int) -> None:
        self._merger, self._scale, self._rank = merger, scale, rank
        self._vlm = merger.alignment.vlm
        self._slots = merger.alignment.targets
        self._uncut: dict[str, float] = {}
        super().__init__(self._vlm.checkpoint, self._slots, self._folded, "float32", writer.MEMORY_BYTES)

    def _factors(self, name: str) -> tuple[Float[np.ndarray, "rows rank"], Float[np.ndarray, "rank columns"]]:
        slot = self._slots[name]
        scale = self._merger.alignment.value("scale", self._scale, slot)
        pieces, parts = zip(*self._merger.pieces(slot, scale, None), strict=True)
        totals = functools.reduce(SquaredNorms.plus, parts)
        basis = decompose_compiled(np.concatenate(pieces), self._rank)
        left, right, values = (np.asarray(part) for part in (basis.left, basis.right, basis.values))
        self._uncut[name] = totals.update
        self.totals[name] = totals._replace(update=squared_norm(values), surviving=squared_norm(values))
        # Each factor takes the root of a singular value, so that neither is tiny in a 16-bit runtime.
        root = np.sqrt(values, where=values > 0, out=np.ones_like(values))
        return (
            (left * root, right / root[:, None])
            if len(left) <= right.shape[1]
            else (left / root, right * root[:, None])
        )

    def _folded(self, name: str, dtype: np.dtype) -> Iterable[tuple[np.ndarray, SquaredNorms]]:
        left, right = self._factors(name)
        return [(self._vlm.checkpoint.read(name).astype(dtype) + left @ right, self.totals[name])]

    def write(self, folder: Path, shelf: ShardCache | None = None) -> dict[str, Any]:
        """An adapter is one file, so the first host makes it."""
        self.totals.clear()
        written = hosts.from_leader(lambda: self._write(folder))
        self.share_totals()
        return written

    def _write(self, folder: Path) -> dict[str, Any]:
        source = self._vlm.checkpoint.source
        shapes = {name: self.specs[name].matrix for name in self._slots}
        with progress.task("Writing the adapter", len(shapes)) as advance:

            def factors(name: str) -> tuple[np.ndarray, np.ndarray]:
                pair = self._factors(name)
                advance(1)
                return pair

            write_adapter(folder, source, shapes, self._rank, factors)
        uncut = sum(self._uncut.values())
        return {"adapter": {"rank": self._rank, "energy_kept": min(1.0, self.total.update / uncut) if uncut else 1.0}}
