"""Builds the recipe's training-free method, with whatever pass over the models or the data it needs first."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from conversion.errors import InputError
from conversion.layout import Slot
from frism_jax import progress
from frism_jax.jobs.merge.user_hooks import UserHooks, custom_method
from frism_jax.merging.algebra.combine import weighted_sum
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.streaming import Operands, TensorUpdate, read_operands
from frism_jax.methods import frank
from frism_jax.methods.plain import PLAIN, plain_method
from frism_jax.parallel.spread import parallel_map
from frism_jax.recipes import MergeRecipe

if TYPE_CHECKING:
    from frism_jax.jobs.merge.calibration import Calibration


class Prepared(NamedTuple):
    method: TensorUpdate
    findings: Callable[[], dict[str, Any]] = dict
    """What the method adds to the result, once the merge is written."""


def prepare(
    settings: MergeRecipe, alignment: Alignment, customs: UserHooks, calibration: "Calibration | None"
) -> Prepared:
    if settings.method in PLAIN:
        return Prepared(plain_method(settings, alignment))
    if customs.method:
        return Prepared(custom_method(customs.method, settings, alignment))
    if settings.method == "frank":
        return _frank(settings, alignment, calibration)
    from frism_jax.jobs.merge import spectral

    if settings.method == "spectral_band":
        return Prepared(spectral.band_method(settings, alignment))
    return Prepared(*spectral.ip_method(settings, alignment))


@jax.jit
def _energies(operands: Operands, weights: list[float]) -> Array:
    delta = weighted_sum(operands.deltas, weights, normalize=False)
    return jnp.stack([jnp.square(operands.vlm_delta).sum(), jnp.square(delta).sum()])


def _frank(settings: MergeRecipe, alignment: Alignment, calibration: "Calibration | None") -> Prepared:
    weights = {slot: alignment.by_donor("weight", settings.weight, slot) for slot in alignment.slots}

    def measure(slot: Slot) -> list[float]:
        chunks = [_energies(operands, weights[slot]) for operands in read_operands(alignment, slot, whole=False)]
        return np.sum(chunks, axis=0, dtype=float).tolist()

    energies = np.zeros((alignment.vlm.depth, 2))
    for slot, own in zip(alignment.slots, parallel_map(measure, alignment.slots, "Measuring the deltas"), strict=True):
        energies[slot.layer] += own
    if not energies[:, 0].any():
        raise InputError(
            f"{alignment.vlm.checkpoint.name} equals {alignment.vlm_base.checkpoint.name} in every merged tensor, but "
            "FRANK weighs the VLM's own delta. Name an earlier ancestor as --vlm-base, or use another method."
        )
    k, attention = settings.frank_k, None
    if k is None:
        assert calibration
        attention = calibration.image_attention()
        k = frank.fit_decay(attention)
        if k <= 0:
            progress.warn(f"Attention to images does not fall with depth (k is {k:.3g}), as FRANK takes it to.")
    shares = frank.vlm_shares(energies[:, 0], energies[:, 1], k)
    method = TensorUpdate(frank.update, lambda slot: {"weights": weights[slot], "donor_share": 1 - shares[slot.layer]})
    found = {"k": k, "vlm_share": shares.tolist(), "image_attention": None if attention is None else attention.tolist()}
    return Prepared(method, lambda: {"frank": found})
