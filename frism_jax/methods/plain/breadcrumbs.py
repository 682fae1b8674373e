"""Model breadcrumbs (arXiv 2312.06795): drop both the outliers and the small entries of each delta."""

import dataclasses

import numpy as np

from frism_jax.merging.algebra import sparsify
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.methods.plain.steps import DeltaInTensor, DeltaParameters, MaskAndChance, SparseMerge
from frism_jax.recipes.values import DonorFractions


@dataclasses.dataclass(frozen=True)
class Breadcrumbs(SparseMerge):
    """Drops each delta's very largest entries, keeps the next largest, and sums the deltas."""

    gamma: DonorFractions = (0.01,)
    """The fraction of largest entries to drop: one for all donors, or a list. It is lowered where `density + gamma`
    would exceed 1."""

    @staticmethod
    def mask(delta: Matrix, parameters: DeltaParameters, window: Window) -> MaskAndChance:
        """Selects the entries that follow the very largest in magnitude."""
        mask = sparsify.top_k_mask_without_outliers(delta, parameters["drop_count"], parameters["keep_count"], window)
        return mask, parameters["density"]

    def mask_parameters(self, delta: DeltaInTensor, density: float) -> DeltaParameters:
        """Returns the numbers of entries to drop and to keep."""
        drop_count, keep_count = sparsify.trim_counts(delta.entries, density, delta.value("gamma", self.gamma))
        return {"drop_count": np.int32(drop_count), "keep_count": np.int32(keep_count)}


@dataclasses.dataclass(frozen=True)
class BreadcrumbsTies(Breadcrumbs):
    """Drops entries as `breadcrumbs` does, and sums those of the elected sign."""

    elects_signs = True
