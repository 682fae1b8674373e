"""Task arithmetic on a band of singular directions: `W + scale · Σ weight · U[:, band] diag(s[band]) Vᵀ[band]`."""

import dataclasses
from collections.abc import Set

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from conversion.errors import InputError
from conversion.layout import Slot
from frism_jax.merging.algebra.combine import sum_arrays
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.spectra import decompose_compiled, fold_compiled
from frism_jax.merging.update import Operands, TensorUpdate
from frism_jax.methods.base import DirectMerge, Needs, donor_weights
from frism_jax.recipes import MergeOptions
from frism_jax.recipes.schedules import expand_ranges
from frism_jax.recipes.values import Band


@dataclasses.dataclass(frozen=True)
class SpectralBand(DirectMerge):
    """Adds only some singular directions of each delta."""

    band: Band | None = None
    """The singular directions to keep, counted from the largest, such as `0-15`."""

    def check(self, options: MergeOptions, given: Set[str]) -> None:
        """Asks for a band."""
        if not self.band:
            raise InputError("spectral_band needs the directions to keep, largest first. Pass --set band=0-15, say.")

    def needs(self, options: MergeOptions) -> Needs:
        """Asks for whole matrices."""
        return Needs(donor_weights=True, tensors="matrices", whole_tensors=True, delta_fingerprint=True)

    def tensor_update(self, alignment: Alignment, options: MergeOptions) -> TensorUpdate:
        """Returns the update. A matrix that has no direction in the band stays as it is."""
        band = self.band or ""
        largest_rank = max(min(alignment.vlm.spec(slot).shape) for slot in alignment.slots)
        if not expand_ranges(band, largest_rank):
            raise InputError(
                f"The band {band} is empty: no merged matrix has directions past {largest_rank - 1}. Lower it."
            )

        def update(operands: Operands, scale: Float[Array, ""], slot: Slot, window: Window) -> Matrix:
            directions = expand_ranges(band, min(operands.weight.shape))
            if not directions:
                return jnp.zeros_like(operands.weight)
            rank = directions[-1] + 1
            gates = np.isin(np.arange(rank), directions).astype(np.float32)
            return sum_arrays(
                fold_compiled(decompose_compiled(delta, rank), scale * weight * gates)
                for weight, delta in zip(donor_weights(alignment, options, slot), operands.deltas, strict=True)
            )

        return TensorUpdate(update, lambda slot: slot, whole=True)
