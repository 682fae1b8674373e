"""TIES (arXiv 2306.01708): trim each delta, elect each entry's sign, and average the deltas that have it."""

import dataclasses

import numpy as np

from frism_jax.merging.algebra import sparsify
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.methods.plain.steps import DeltaInTensor, DeltaParameters, MaskAndChance, SparseMerge


@dataclasses.dataclass(frozen=True)
class Ties(SparseMerge):
    """Keeps each delta's largest entries, and averages those of the elected sign."""

    elects_signs = True
    default_normalize = True

    @staticmethod
    def mask(delta: Matrix, parameters: DeltaParameters, window: Window) -> MaskAndChance:
        """Selects the entries of largest magnitude."""
        return sparsify.top_k_mask(delta, parameters["keep_count"], window), parameters["density"]

    def mask_parameters(self, delta: DeltaInTensor, density: float) -> DeltaParameters:
        """Returns the number of entries to keep."""
        _, keep_count = sparsify.trim_counts(delta.entries, density, 0.0)
        return {"keep_count": np.int32(keep_count)}
