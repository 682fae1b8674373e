"""Measures what the donors changed outside the selected tensors, so that a merge can say what it left out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from conversion import hosts
from conversion.folding import AdaptedCheckpoint
from conversion.layout import HEAD_SLOT, Slot, plain_name
from conversion.reader import split_range
from conversion.workers import run_in_threads
from frism_jax import progress
from frism_jax.merging.alignment import AlignedCheckpoint, Alignment
from frism_jax.merging.streaming import SquaredNorms

_CHUNK_ENTRIES = 1 << 17
"""Small enough for a chunk's float32 copies to stay in the processor's cache."""

Pair = tuple[AlignedCheckpoint, AlignedCheckpoint]


class _Unselected(NamedTuple):
    """A tensor that is not merged, with each donor and base that may differ in it."""

    name: str
    slot: Slot
    pairs: list[Pair]


def whole_delta_report(alignment: Alignment, totals: Mapping[str, SquaredNorms]) -> dict[str, Any]:
    """Returns the `energy` and `left_out` fields of a merge's result. Every host must call it.

    `totals` holds the squared norms of each merged tensor, by its name in the VLM. The whole delta is the sum of the
    donors' deltas over all their tensors, selected or not.
    """
    # A stored copy of a tied head is written too, but it is counted once.
    merged = [totals[alignment.vlm.names[slot]] for slot in alignment.slots]
    unselected = _unselected(alignment, alignment.pairs)
    energies = hosts.map_over_hosts(_measure_side_by_side, unselected)

    by_name = {tensor.name: energy for tensor, energy in zip(unselected, energies, strict=True)}
    changed = {name: energy for name, energy in by_name.items() if energy}
    left_out_energy = math.fsum(changed.values())
    whole_energy = math.fsum(part.delta for part in merged) + left_out_energy
    added_energy = math.fsum(part.update for part in merged)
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
    return [tensor.name for tensor in _unselected(alignment, [(donor, base)]) if _delta_energy(tensor)]


def _identity(slot: Slot) -> str:
    """Returns a key that is the same for one tensor in all models, however they spell its name."""
    return f"/{plain_name(slot.key.removeprefix('/'))}" if slot.kind == "rest" else slot.key


def _unselected(alignment: Alignment, pairs: Sequence[Pair]) -> list[_Unselected]:
    selected = {_identity(slot) for slot in alignment.slots}
    found: dict[str, _Unselected] = {}
    for donor, base in pairs:
        if donor is base:
            continue
        for slot, name in donor.names.items():
            if _identity(slot) in selected or not donor.spec(slot).is_float:
                continue
            if isinstance(donor.checkpoint, AdaptedCheckpoint) and donor.checkpoint.leaves_unchanged(
                name, base.checkpoint
            ):
                continue
            if slot == HEAD_SLOT and donor.is_tied:
                continue
            found.setdefault(_identity(slot), _Unselected(name, slot, [])).pairs.append((donor, base))
    return list(found.values())


def _measure_side_by_side(tensors: Sequence[_Unselected]) -> list[float | None]:
    def measure(position: int) -> Iterator[tuple[int, float | None]]:
        yield position, _delta_energy(tensors[position])

    energies: list[float | None] = [None] * len(tensors)
    with progress.task("Measuring what was left out", len(tensors)) as advance:
        for position, energy in run_in_threads(measure, range(len(tensors)), 16 * _CHUNK_ENTRIES):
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
    for rows in split_range(height, max(1, _CHUNK_ENTRIES // max(1, width))):
        delta = np.zeros((len(rows), width), np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            for donor, base in tensor.pairs:
                delta += donor.read(slot, rows).astype(np.float32) - base.read(slot, rows).astype(np.float32)
            energy += float(np.square(delta, out=delta).sum())
    return energy if math.isfinite(energy) else None
