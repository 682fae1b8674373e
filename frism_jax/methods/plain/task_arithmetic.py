"""Task arithmetic (arXiv 2212.04089): `W + scale · Σ weight · delta`."""

import dataclasses

from frism_jax.methods.plain.steps import WeightedMerge


@dataclasses.dataclass(frozen=True)
class TaskArithmetic(WeightedMerge):
    """Adds the weighted sum of the deltas."""

    min_fusion_members = 1
