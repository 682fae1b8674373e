"""Measurements that compare models without merging them: distances, and the spectra of deltas."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from conversion.layout import Slot
from frism_jax import progress
from frism_jax.merging.alignment import VLM_INDEX, Alignment
from frism_jax.merging.spectra import Basis, decompose_compiled
from frism_jax.merging.streaming import CHUNK_ENTRIES, read_operands
from frism_jax.merging.update import Operands


class Energies(NamedTuple):
    """Squared Frobenius norms of one tensor. All but `weight` have an entry for each (donor, base) pair."""

    weight: Float[np.ndarray, ""]
    """The squared norm of the VLM's tensor."""
    delta: Float[np.ndarray, " pairs"]
    """The squared norm of `donor - base`."""
    vlm_to_base: Float[np.ndarray, " pairs"]
    """The squared norm of `vlm - base`."""


def measure_energies(alignment: Alignment) -> dict[Slot, Energies]:
    """Returns the squared norms of each selected tensor. It reads every model once, in chunks."""
    by_slot = {}
    for slot in progress.track(alignment.slots, "Measuring distances"):
        by_chunk = []
        for stored in alignment.finite_chunks(slot, CHUNK_ENTRIES):
            pairs = [(stored[donor], stored[base]) for donor, base in alignment.roles.pairs]
            by_chunk.append(jax.device_get(_chunk_energies(stored[VLM_INDEX], pairs)))
        by_slot[slot] = _sum_energies(by_chunk)
    return by_slot


def total_energies(by_slot: Mapping[Slot, Energies]) -> Energies:
    """Returns the squared norms of all the tensors together."""
    return _sum_energies(list(by_slot.values()))


def _sum_energies(parts: Sequence[Sequence[np.ndarray]]) -> Energies:
    """Adds up several `Energies`, field by field, in float64."""
    return Energies._make(np.sum(field, axis=0, dtype=np.float64) for field in zip(*parts, strict=True))


@jax.jit
def _chunk_energies(
    weight: Float[Array, "rows columns"], pairs: Sequence[tuple[Array, Array]]
) -> tuple[Float[Array, ""], Float[Array, " pairs"], Float[Array, " pairs"]]:
    """Returns the fields of `Energies` for some rows of the VLM, and the same rows of each donor and base."""

    def squared_distance(first: Array, second: Array) -> Float[Array, ""]:
        return jnp.square(first.astype(jnp.float32) - second.astype(jnp.float32)).sum()

    donor_to_base = jnp.stack([squared_distance(donor, base) for donor, base in pairs])
    vlm_to_base = jnp.stack([squared_distance(weight, base) for _, base in pairs])
    return squared_distance(weight, jnp.zeros(())), donor_to_base, vlm_to_base


class Spectrum(NamedTuple):
    """The spectrum of the donor's delta in one matrix, and how far it lies in the same subspace as the VLM's delta."""

    values: Float[np.ndarray, " rank"]
    """The singular values of the donor's delta, largest first."""
    overlap: float
    """The mean squared cosine between the leading input subspaces of the two deltas: 1 if they are the same."""
    overlap_by_chance: float
    """The expected overlap of two random subspaces of that size."""

    def directions_for(self, fraction: float) -> int:
        """Returns how many of the largest singular directions it takes to hold this fraction of the squared norm."""
        cumulative_energy = np.cumsum(np.square(self.values, dtype=np.float64))
        total_energy = cumulative_energy[-1]
        if not total_energy:
            return 0
        return int(np.searchsorted(cumulative_energy, fraction * total_energy)) + 1


def measure_spectra(alignment: Alignment, directions: int) -> dict[Slot, Spectrum]:
    """Returns the first donor's `Spectrum` for each selected matrix. `directions` is the size of the subspaces."""
    matrices = [slot for slot in alignment.slots if len(alignment.vlm.spec(slot).shape) == 2]
    spectra = {}
    for slot in progress.track(matrices, "Taking spectra"):
        (operands,) = read_operands(alignment, slot, whole=True)
        spectra[slot] = _spectrum(operands, directions)
    return spectra


def _spectrum(operands: Operands, directions: int) -> Spectrum:
    vlm_basis = decompose_compiled(operands.vlm_delta, directions)
    donor_basis = decompose_compiled(operands.deltas[0], None)
    inputs = operands.weight.shape[1]
    return Spectrum(
        values=np.asarray(donor_basis.values),
        overlap=float(_subspace_overlap(vlm_basis, donor_basis)),
        overlap_by_chance=len(vlm_basis.values) / inputs,
    )


@jax.jit
def _subspace_overlap(first: Basis, second: Basis) -> Float[Array, ""]:
    """Returns ‖V₁ᵀ V₂‖² / k, for the k input directions of `first` and the leading k of `second`."""
    rank = len(first.values)
    cosines = jnp.matmul(first.input_directions, second.input_directions[:rank].T, precision="highest")
    return jnp.square(cosines).sum() / rank
