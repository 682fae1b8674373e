"""The training-free methods that decompose each matrix: a spectral band, and IP-Merging."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from conversion import hosts
from conversion.errors import InputError
from conversion.layout import Slot
from frism_jax.merging.algebra.combine import add_up
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.refusal import refuse
from frism_jax.merging.spectra import Basis, decompose_compiled, fold_compiled
from frism_jax.merging.streaming import Operands, TensorUpdate, read_operands
from frism_jax.methods import ip_merging
from frism_jax.parallel.spread import parallel_map
from frism_jax.recipes import MergeRecipe
from frism_jax.recipes.schedules import indices

_MOST_GAIN = 4
"""IP-Merging may let a direction in at up to this multiple of the donor's change, unless a KL budget sets the scale."""


def band_method(settings: MergeRecipe, alignment: Alignment) -> TensorUpdate:
    """Each donor's delta, with only the singular directions in `band`."""
    band = settings.band or ""
    most = max(min(alignment.vlm.spec(slot).shape) for slot in alignment.slots)
    if not indices(band, most):
        raise InputError(f"The band {band} is empty: no merged matrix has directions past {most - 1}. Lower it.")

    def update(operands: Operands, scale: Array, slot: Slot, window: Window) -> Matrix:
        if not (chosen := indices(band, min(operands.weight.shape))):
            return jnp.zeros_like(operands.weight)
        gates = np.isin(np.arange(chosen[-1] + 1), chosen).astype(np.float32)
        weights = alignment.by_donor("weight", settings.weight, slot)
        return add_up(
            fold_compiled(decompose_compiled(delta, len(gates)), scale * weight * gates)
            for weight, delta in zip(weights, operands.deltas, strict=True)
        )

    return TensorUpdate(update, lambda slot: slot, whole=True)


def ip_method(settings: MergeRecipe, alignment: Alignment) -> tuple[TensorUpdate, Callable[[], dict[str, Any]]]:
    """The method, and its findings. A threshold is applied as the merge goes; a top share needs a pass first."""
    donors = range(len(alignment.pairs))
    scores: list[dict[Slot, float]] = [{} for _ in donors]
    ratios: list[dict[Slot, float]] = [{} for _ in donors]
    faults: list[str] = []
    sharpness = ip_merging.Sharpness(settings.ip_temperature, settings.ip_power)

    def scored(operands: Operands, slot: Slot) -> Iterator[tuple[int, Basis, Basis]]:
        vlm_basis = decompose_compiled(operands.vlm_delta, settings.ip_rank)
        for donor, delta in enumerate(operands.deltas):
            donor_basis = decompose_compiled(delta, settings.ip_rank)
            scores[donor][slot] = float(ip_merging.similarities(vlm_basis, donor_basis).max())
            ratios[donor][slot] = float(ip_merging.size_ratio(vlm_basis, donor_basis))
            yield donor, vlm_basis, donor_basis

    def compare(slot: Slot) -> None:
        for operands in read_operands(alignment, slot, whole=True):
            list(scored(operands, slot))

    def share_scores() -> None:
        """In the order of the slots, whichever host or thread found them."""
        for table in (*scores, *ratios):
            parts = hosts.gather({slot.key: value for slot, value in table.items()})
            gathered = {key: value for part in parts for key, value in part.items()}
            table.clear()
            table.update({slot: gathered[slot.key] for slot in alignment.slots})

    def check_gain(gain: float, donor: int, slot: Slot) -> None:
        """Refuses at the first such matrix, since this method cannot resume."""
        if gain <= _MOST_GAIN or settings.kl_budget:
            return
        fault = (
            f"IP-Merging would add {gain:.3g} times the donor's change along one direction of "
            f"{alignment.vlm.names[slot]}, because the VLM has moved {ratios[donor][slot]:.3g} times as far from its "
            f"base as the donor. Check --vlm-base, and pass --scale {1 / ratios[donor][slot]:.2g} or a --kl-budget."
        )
        faults.append(fault)
        if not settings.force:
            refuse([fault], force=False)

    top: list[set[Slot]] = []
    if settings.ip_top is not None:
        parallel_map(compare, alignment.slots, "Comparing subspaces")
        share_scores()
        top = [ip_merging.top_share(by_slot, settings.ip_top) for by_slot in scores]

    def is_chosen(donor: int, slot: Slot) -> bool:
        return slot in top[donor] if top else scores[donor][slot] >= settings.ip_threshold

    def update(operands: Operands, scale: Array, slot: Slot, window: Window) -> Matrix:
        weights, updates = alignment.by_donor("weight", settings.weight, slot), []
        if slot not in scores[-1] or any(is_chosen(donor, slot) for donor in donors):
            for donor, vlm_basis, donor_basis in scored(operands, slot):
                if is_chosen(donor, slot):
                    factor = scale * weights[donor]
                    gains = ip_merging.direction_gains(vlm_basis, donor_basis, sharpness)
                    check_gain(float(jnp.abs(factor * gains).max()), donor, slot)
                    updates.append(factor * ip_merging.projected(vlm_basis, donor_basis, sharpness))
        return add_up(updates) if updates else jnp.zeros_like(operands.weight)

    def findings() -> dict[str, Any]:
        share_scores()
        refuse(sorted(faults)[:1], settings.force)
        names = {slot: alignment.vlm.names[slot] for slot in alignment.slots}
        by_donor = [
            {
                "chosen": [name for slot, name in names.items() if is_chosen(donor, slot)],
                "similarity": {name: scores[donor][slot] for slot, name in names.items()},
                "ratio": {name: ratios[donor][slot] for slot, name in names.items()},
            }
            for donor in donors
        ]
        return {"ip_merging": by_donor}

    return TensorUpdate(update, lambda slot: slot, whole=True), findings
