"""FRANK (arXiv 2505.16151): in each block, a mean of the VLM's delta and the donor's that favours vision early.

    W = W_vlm_base + λ Δ_vlm + (1 - λ) τ,   λ = w n_vlm / (w n_vlm + (1 - w) n_donor),   w = softmax(-k · layer)

where n is a delta's squared norm over the block.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from frism_jax.merging.algebra.combine import weighted_sum
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.streaming import Operands

ByLayer = Float[np.ndarray, " layers"]


def vlm_shares(vlm_energy: ByLayer, donor_energy: ByLayer, k: float) -> ByLayer:
    """λ of each block. A block that the donor did not change stays the VLM's."""
    logits = -k * np.arange(len(vlm_energy))
    prior = np.exp(logits - np.logaddexp.reduce(logits))
    vision, reasoning = prior * vlm_energy, (1 - prior) * donor_energy
    return np.divide(vision, vision + reasoning, out=np.ones(len(prior)), where=reasoning > 0)


def fit_decay(attention: ByLayer) -> float:
    """k of `attention ≈ C · exp(-k · layer)`, by least squares on the logarithms."""
    return -float(np.polyfit(np.arange(len(attention)), np.log(np.maximum(attention, 1e-30)), 1)[0])


def update(operands: Operands, scale: Array, numbers: dict[str, Any], window: Window) -> Matrix:
    """W - W_vlm. Several donors' deltas are summed with their weights."""
    delta = weighted_sum(operands.deltas, numbers["weights"], normalize=False)
    return scale * numbers["donor_share"] * (delta - operands.vlm_delta)
