"""Measures what the donors changed outside the selected tensors, so that a merge can say what it left out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from conversion import hosts
from conversion.folding import AdaptedCheckpoint
from conversion.layout import HEAD_SLOT, Slot, plain_name
from conversion.tensors import split_range
from conversion.workers import run_in_threads
from frism_jax import progress
from frism_jax.merging.alignment import AlignedCheckpoint, Alignment
from frism_jax.merging.update import SquaredNorms

_CHUNK_ENTRIES = 1 << 17
"""Small enough for a chunk's float32 copies to stay in the processor's cache."""
_BYTES_PER_THREAD = 16 * _CHUNK_ENTRIES
"""A thread holds about four float32 copies of a chunk."""

_Pair = tuple[AlignedCheckpoint, AlignedCheckpoint]
"""A donor and its base."""


class _Unselected(NamedTuple):
    """A tensor that is not merged, with each donor and base that may differ in it."""

    name: str
    slot: Slot
    pairs: list[_Pair]


def whole_delta_report(alignment: Alignment, norms_by_tensor: Mapping[str, SquaredNorms]) -> dict[str, Any]:
    """Returns the `energy` and `left_out` fields of a merge's result. Every host must call it.

    `norms_by_tensor` holds the squared norms of each merged tensor, by its name in the VLM. The whole delta is the sum
    of the donors' deltas over all their tensors, selected or not. `energy` is the squared norm of what the merge added,
    and `left_out["energy"]` that of the unselected tensors' deltas, each as a fraction of the whole delta's.
    """
    # A stored copy of a tied head is written too, but it is counted once.
    merged_norms = [norms_by_tensor[alignment.vlm.names[slot]] for slot in alignment.slots]
    unselected = _find_unselected(alignment, alignment.pairs)
    energies = hosts.map_over_hosts(_measure_in_threads, unselected)

    by_name = {tensor.name: energy for tensor, energy in zip(unselected, energies, strict=True)}
    changed = {name: energy for name, energy in by_name.items() if energy}
    left_out_energy = math.fsum(changed.values())
    whole_energy = math.fsum(norms.delta for norms in merged_norms) + left_out_energy
    added_energy = math.fsum(norms.update for norms in merged_norms)
    return {
        "energy": added_energy / whole_energy if whole_energy else None,
        "left_out": {
            "tensors": list(changed),
            "energy": left_out_energy / whole_energy if whole_energy else 0.0,
            "not_compared": [name for name, energy in by_name.items() if energy is None],
        },
    }


def changed_but_unselected(alignment: Alignment, donor: AlignedCheckpoint, base: AlignedCheckpoint) -> list[str]:
    """Returns the names of the tensors that are not merged, and in which the donor differs from its base."""
    return [tensor.name for tensor in _find_unselected(alignment, [(donor, base)]) if _delta_energy(tensor)]


def _common_key(slot: Slot) -> str:
    """Returns a key that is the same for one tensor in all models, however they spell its name."""
    return f"/{plain_name(slot.key.removeprefix('/'))}" if slot.kind == "rest" else slot.key


def _find_unselected(alignment: Alignment, pairs: Sequence[_Pair]) -> list[_Unselected]:
    """Returns the donors' tensors that are not merged, without those that are known to have no delta."""
    selected = {_common_key(slot) for slot in alignment.slots}
    unselected: dict[str, _Unselected] = {}
    for donor, base in pairs:
        if donor is base:
            continue
        for slot, name in donor.names.items():
            key = _common_key(slot)
            if key not in selected and _may_have_delta(donor, base, slot):
                tensor = unselected.setdefault(key, _Unselected(name, slot, pairs=[]))
                tensor.pairs.append((donor, base))
    return list(unselected.values())


def _may_have_delta(donor: AlignedCheckpoint, base: AlignedCheckpoint, slot: Slot) -> bool:
    """Returns False for integers, for tensors that an adapter does not touch, and for a copy of the embedding."""
    if not donor.spec(slot).is_float:
        return False
    checkpoint = donor.checkpoint
    if isinstance(checkpoint, AdaptedCheckpoint) and checkpoint.leaves_unchanged(donor.names[slot], base.checkpoint):
        return False
    return not (slot == HEAD_SLOT and donor.is_tied)


def _measure_in_threads(tensors: Sequence[_Unselected]) -> list[float | None]:
    """Returns `_delta_energy` of each tensor, in order."""

    def measure(position: int) -> Iterator[tuple[int, float | None]]:
        yield position, _delta_energy(tensors[position])

    energies: list[float | None] = [None] * len(tensors)
    with progress.task("Measuring what was left out", len(tensors)) as advance:
        for position, energy in run_in_threads(measure, range(len(tensors)), _BYTES_PER_THREAD):
            energies[position] = energy
            advance(1)
    return energies


def _delta_energy(tensor: _Unselected) -> float | None:
    """Returns the squared norm of the sum of the deltas, or None if the tensors do not line up or are not finite.

    Of an embedding or a head, only the rows that all the models have are compared.
    """
    slot = tensor.slot
    models = [model for pair in tensor.pairs for model in pair]
    if not all(model.name(slot) for model in models):
        return None
    first_fixed_axis = 1 if slot.has_token_rows else 0
    if len({model.spec(slot).shape[first_fixed_axis:] for model in models}) > 1:
        return None

    height, width = min(model.spec(slot).matrix for model in models)
    energy = 0.0
    rows_per_chunk = max(1, _CHUNK_ENTRIES // max(1, width))
    for rows in split_range(height, rows_per_chunk):
        delta = np.zeros((len(rows), width), np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            for donor, base in tensor.pairs:
                delta += donor.read(slot, rows).astype(np.float32) - base.read(slot, rows).astype(np.float32)
            energy += float(np.square(delta, out=delta).sum())
    return energy if math.isfinite(energy) else None
