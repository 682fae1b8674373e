"""Measurements that compare models: distances, and the spectra of deltas."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from conversion.layout import Slot
from frism_jax import progress
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.spectra import Basis, decompose_compiled
from frism_jax.merging.streaming import CHUNK_ENTRIES, Operands, read_operands


class Energies(NamedTuple):
    """Squared norms of one matrix. All but `weight` have an entry for each (donor, base) pair."""

    weight: Float[np.ndarray, ""]
    delta: Float[np.ndarray, " pairs"]
    vlm_to_base: Float[np.ndarray, " pairs"]


@jax.jit
def _energies(weight: Array, pairs: Sequence[tuple[Array, Array]]) -> tuple[Array, Array, Array]:
    def distance(first: Array, second: Array) -> Array:
        return jnp.square(first.astype(jnp.float32) - second.astype(jnp.float32)).sum()

    deltas, own = zip(*((distance(donor, base), distance(weight, base)) for donor, base in pairs), strict=True)
    return distance(weight, jnp.zeros(())), jnp.stack(deltas), jnp.stack(own)


def energies(alignment: Alignment) -> dict[Slot, Energies]:
    found = {}
    for slot in progress.track(alignment.slots, "Measuring distances"):
        parts = []
        for stored in alignment.finite_chunks(slot, CHUNK_ENTRIES):
            parts.append(jax.device_get(_energies(stored[0], [(stored[d], stored[b]) for d, b in alignment.roles[0]])))
        found[slot] = Energies(*jax.tree.map(lambda *column: np.sum(column, axis=0, dtype=np.float64), *parts))
    return found


class Spectrum(NamedTuple):
    values: Float[np.ndarray, " rank"]
    """The singular values of the donor's delta."""
    overlap: float
    """The mean squared cosine between the leading input subspaces of the donor's delta and the VLM's."""
    chance: float
    """The overlap of two random subspaces of that size."""

    def directions_for(self, share: float) -> int:
        """How many of the largest directions hold this share of the energy."""
        held = np.cumsum(np.square(self.values, dtype=np.float64))
        return int(np.searchsorted(held, share * held[-1])) + 1 if held[-1] else 0


@jax.jit
def _overlap(first: Basis, second: Basis) -> Array:
    count = len(first.values)
    cosines = jnp.matmul(first.input_directions, second.input_directions[:count].T, precision="highest")
    return jnp.square(cosines).sum() / count


def spectrum(operands: Operands, directions: int) -> Spectrum:
    own, donor = decompose_compiled(operands.vlm_delta, directions), decompose_compiled(operands.deltas[0], None)
    return Spectrum(np.asarray(donor.values), float(_overlap(own, donor)), len(own.values) / operands.weight.shape[1])


def spectra(alignment: Alignment, directions: int) -> dict[Slot, Spectrum]:
    matrices = [slot for slot in alignment.slots if len(alignment.vlm.spec(slot).shape) == 2]
    return {
        slot: spectrum(next(read_operands(alignment, slot, whole=True)), directions)
        for slot in progress.track(matrices, "Taking spectra")
    }
