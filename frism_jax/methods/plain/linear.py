"""Linear interpolation of weights: `(1 - scale) · W + scale · Σ weight · W_donor / Σ weight`."""

import dataclasses
from collections.abc import Sequence, Set
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from conversion.errors import InputError
from frism_jax.merging.algebra import combine
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.update import Operands, TensorUpdate
from frism_jax.methods.base import DirectMerge, Needs, donor_weights
from frism_jax.methods.plain.steps import require_scale, warn_if_weight_cancels
from frism_jax.recipes import MergeOptions


@dataclasses.dataclass(frozen=True)
class Linear(DirectMerge):
    """Moves from the VLM toward the weighted mean of the donors. It needs no base."""

    normalize: bool | None = None
    """For `linear`: divide by the sum of the weights. If unset, true."""

    @property
    def averages(self) -> bool:
        """The key `normalize` with its default filled in."""
        return self.normalize is not False

    def check(self, options: MergeOptions, given: Set[str]) -> None:
        """Asks for a scale, and warns of a weight that has no effect."""
        require_scale(options, given)
        if self.averages:
            warn_if_weight_cancels(options)

    def needs(self, options: MergeOptions) -> Needs:
        """Asks for each donor minus the VLM as its delta."""
        return Needs(donor_weights=True, base=False)

    def tensor_update(self, alignment: Alignment, options: MergeOptions) -> TensorUpdate:
        """Returns the update with the donors' weights for every tensor."""
        weights_by_slot = {}
        for slot in alignment.slots:
            weights = donor_weights(alignment, options, slot)
            if self.averages and sum(weights) == 0:
                name = alignment.vlm.names[slot]
                raise InputError(f"The weights of {name} add up to zero, so they cannot be normalised. Change weight.")
            weights_by_slot[slot] = [np.float32(weight) for weight in weights]
        return TensorUpdate(_toward_mean if self.averages else _toward_sum, weights_by_slot.__getitem__)

    def fusion_keys(self, members: Sequence[str], base: str | None, options: MergeOptions) -> dict[str, Any]:
        """Makes every member a donor. The first has weight 1, and the key `weight` is for the others."""
        other_weights = list(options.weight)
        if len(other_weights) == 1:
            other_weights *= len(members) - 1
        return {"vlm": members[0], "donor": members, "modules": "all", "weight": [1, *other_weights]}


def _toward_mean(operands: Operands, scale: Float[Array, ""], weights: list[Array], window: Window) -> Matrix:
    return scale * combine.weighted_sum(operands.deltas, weights, normalize=True)


def _toward_sum(operands: Operands, scale: Float[Array, ""], weights: list[Array], window: Window) -> Matrix:
    """Uses `Σ weight · W_donor - W = Σ weight · (W_donor - W) + (Σ weight - 1) · W`."""
    summed_deltas = combine.weighted_sum(operands.deltas, weights, normalize=False)
    return scale * (summed_deltas + (combine.sum_arrays(weights) - 1) * operands.weight)
