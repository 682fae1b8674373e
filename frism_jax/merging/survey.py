"""One pass over the inputs, before any long work: are they finite, and is there a delta?"""

import dataclasses

import numpy as np
import xxhash
from jaxtyping import Float

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.merging.alignment import Alignment, DecoderWeights, Slot, nothing_to_inject
from frism_jax.merging.export import squared_norm

_UNRELATED = 0.7
"""A delta above this share of the base's norm is hardly a fine-tune: unrelated weights give about 1.4."""


@dataclasses.dataclass(frozen=True)
class Survey:
    fingerprint: str
    """A digest of the deltas' values. It does not depend on where the models are stored."""
    energy: float
    """The squared norm of the whole delta."""
    relative_norms: dict[Slot, float]
    """The norm of each matrix's delta over the norm of the VLM's weight."""


def _finite(weights: DecoderWeights, slot: Slot) -> Float[np.ndarray, "outputs inputs"]:
    value = weights.read(slot)
    if not np.isfinite(value).all():
        name, model = weights.names[slot], weights.checkpoint.source.name
        raise InputError(f"{name} of {model} holds NaN or infinity. Use an undamaged checkpoint.")
    return value


def survey(alignment: Alignment) -> Survey:
    digest = xxhash.xxh3_128()
    energy, relative_norms = 0.0, {}
    moved, size = np.zeros((2, len(alignment.pairs)))
    for slot in progress.track(alignment.slots, "Checking weights"):
        weight = _finite(alignment.vlm, slot)
        total = np.zeros_like(weight)
        for index, (donor, base) in enumerate(alignment.pairs):
            start = _finite(base, slot)
            delta = _finite(donor, slot) - start
            moved[index] += squared_norm(delta)
            size[index] += squared_norm(start)
            total += delta
        digest.update(total.data)
        energy += (own := squared_norm(total))
        relative_norms[slot] = (own / (squared_norm(weight) or 1.0)) ** 0.5
    for (donor, base), change, whole in zip(alignment.pairs, moved, size, strict=True):
        sources = donor.checkpoint.source, base.checkpoint.source
        if change == 0:
            raise nothing_to_inject(*sources)
        if change > _UNRELATED**2 * whole:
            progress.warn(
                f"{sources[0].name} is very far from {sources[1].name}. Check that it was fine-tuned from it."
            )
    if energy == 0:
        raise InputError("The donors' deltas cancel, so there is nothing to inject. Check the order of the bases.")
    return Survey(digest.hexdigest(), energy, relative_norms)
