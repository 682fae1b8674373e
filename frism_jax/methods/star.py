"""STAR (arXiv 2502.10339): truncate each delta's spectrum, and rescale it to its former nuclear norm.

r = the smallest rank for which s_1 + ... + s_r ≥ eta · Σ s
W = W_vlm + scale · Σ weight · (Σ s / (s_1 + ... + s_r)) · U[:, :r] diag(s[:r]) Vᵀ[:r]
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from conversion.layout import Slot
from frism_jax.merging.algebra.combine import sum_arrays
from frism_jax.merging.algebra.sparsify import safe_divide
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.spectra import decompose_compiled, fold_compiled
from frism_jax.merging.update import Operands, TensorUpdate
from frism_jax.methods.base import DirectMerge, Needs, donor_weights
from frism_jax.recipes import MergeOptions
from frism_jax.recipes.values import Fraction


@dataclasses.dataclass(frozen=True)
class Star(DirectMerge):
    """STAR keeps each delta's leading singular directions, and rescales them to the delta's nuclear norm."""

    star_eta: Fraction = 0.4
    """The fraction of a delta's nuclear norm that the kept directions must reach, from 0 to 1."""

    def needs(self, options: MergeOptions) -> Needs:
        """Asks for whole matrices."""
        return Needs(donor_weights=True, tensors="matrices", whole_tensors=True)

    def tensor_update(self, alignment: Alignment, options: MergeOptions) -> TensorUpdate:
        """Returns the weighted sum of the truncated deltas."""

        def truncated(delta: Matrix, factor: Float[Array, ""]) -> Matrix:
            basis = decompose_compiled(delta, None)
            return fold_compiled(basis, factor * direction_gains(basis.values, self.star_eta))

        def update(operands: Operands, scale: Float[Array, ""], slot: Slot, window: Window) -> Matrix:
            weighted = zip(donor_weights(alignment, options, slot), operands.deltas, strict=True)
            return sum_arrays(truncated(delta, scale * weight) for weight, delta in weighted)

        return TensorUpdate(update, lambda slot: slot, whole=True)


@jax.jit
def direction_gains(values: Float[Array, " rank"], eta: float) -> Float[Array, " rank"]:
    """Returns the factor on each singular value: one common factor up to rank r, and zero beyond it.

    `values` are sorted from the largest. The first is always kept.
    """
    running_sum = jnp.cumsum(values)
    nuclear_norm = running_sum[-1]
    last_kept = jnp.sum(running_sum < eta * nuclear_norm)
    gain = safe_divide(nuclear_norm, running_sum[last_kept])
    return jnp.where(jnp.arange(len(values)) <= last_kept, gain, 0)
