"""DARE (arXiv 2311.03099): drop each entry of a delta at random, and rescale the others."""

import dataclasses

from frism_jax.merging.algebra import sparsify
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.methods.plain.steps import DeltaInTensor, DeltaParameters, MaskAndChance, SparseMerge


@dataclasses.dataclass(frozen=True)
class Dare(SparseMerge):
    """Keeps each entry of a delta with probability `density`, rescales, and sums the deltas."""

    default_rescale = "l1"

    @staticmethod
    def mask(delta: Matrix, parameters: DeltaParameters, window: Window) -> MaskAndChance:
        """Selects every entry with the same probability."""
        chance = parameters["density"]
        return sparsify.random_mask(delta, chance, parameters["key"], window), chance

    def mask_parameters(self, delta: DeltaInTensor, density: float) -> DeltaParameters:
        """Returns the key of the random mask."""
        return {"key": delta.random_key()}


@dataclasses.dataclass(frozen=True)
class DareTies(Dare):
    """Drops entries as `dare` does, and sums those of the elected sign."""

    elects_signs = True
