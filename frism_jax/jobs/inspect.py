"""`frism inspect`: do these models fit together, which base is the donor's, and what would a merge need?"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from conversion.adapter import adapter_base
from conversion.errors import IncompatibleModels, InputError
from conversion.folding import AdaptedCheckpoint
from conversion.layout import Slot
from conversion.output import REPORT_FILE, Output
from conversion.reader import Checkpoint
from conversion.record import write_record
from conversion.source import Source, locate
from conversion.tokens import token_clashes
from frism_jax import progress
from frism_jax.merging import comparison
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.config_checks import check_configs, note_rope
from frism_jax.merging.costs import costs
from frism_jax.merging.lineage import FAR, lineage_faults
from frism_jax.recipes import InspectRecipe, make_recipe
from frism_jax.report.inspection import inspection_page

_CLEAR_MARGIN = 1.1
_NARROW = 1024
_SAMPLED_LAYERS = 4


def inspect(*, out: str | os.PathLike[str] | None = None, overwrite: bool = False, **keys: Any) -> dict[str, Any]:
    """Returns what `frism inspect --json` prints, and writes a report with plots to `out`, if it is given.

    Models that do not fit are a finding, not an error.
    """
    settings = make_recipe(InspectRecipe, keys)
    if not settings.vlm or not settings.donor:
        raise InputError("Name a vlm and a donor.")
    output = None if out is None else Output(out, overwrite=overwrite)
    with progress.kept_warnings() as warnings:
        vlm, donor = locate(settings.vlm), locate(settings.donor, adapters=True)
        names = settings.base or ([adapter_base(donor)] if donor.is_adapter else [])
        bases = [locate(name) for name in dict.fromkeys(names)]
        vlm_base = locate(settings.vlm_base) if settings.vlm_base else None
        if output:
            output.protect(source.home for source in (vlm, donor, *bases, vlm_base) if source)
        result: dict[str, Any] = {"vlm": vlm.name, "donor": donor.name, "fits": True, "problem": None}
        result |= {"bases": [], "base": None, "tokens": None, "matrices": [], "costs": None, "warnings": warnings}
        spectra: dict[Slot, comparison.Spectrum] = {}
        try:
            spectra = _measure(result, settings, vlm, donor, bases, vlm_base)
        except IncompatibleModels as error:
            result |= {"fits": False, "problem": str(error)}
    if output:
        result["report"] = str(output.path / REPORT_FILE)
        with output.writing() as folder:
            (folder / REPORT_FILE).write_text(inspection_page(result, spectra), encoding="utf-8")
            write_record(folder, "inspect", recipe=dataclasses.asdict(settings), result=result)
    return result


def _measure(
    result: dict[str, Any],
    settings: InspectRecipe,
    vlm_source: Source,
    donor: Source,
    bases: Sequence[Source],
    vlm_base: Source | None,
) -> dict[Slot, comparison.Spectrum]:
    """Fills `result` in as far as the models allow."""
    check_configs(vlm_source, [source for source in (donor, vlm_base) if source and not source.is_adapter])
    vlm, ancestor = Checkpoint(vlm_source), Checkpoint(vlm_base) if vlm_base else None
    pairs = _fitting_pairs(result, vlm, donor, bases)
    note_rope(vlm_source, pairs[0][0].source)
    result["tokens"] = _tokens(vlm_source, pairs[0][0].source)
    result["costs"] = costs(Alignment(vlm, pairs[:1]))
    if not bases:
        _note_faults(result, lineage_faults(Alignment(vlm, pairs), has_bases=False))
        return {}
    # Built before the long pass, so that a fault in `layers` or `vlm_base` is told at once.
    layers = settings.layers or _default_layers(Alignment(vlm, pairs))
    sampled = [Alignment(vlm, [pair], ancestor, layers=layers) for pair in pairs]

    found = comparison.energies(Alignment(vlm, [*pairs, *([(ancestor, ancestor)] if ancestor else [])]))
    size, deltas, vlm_deltas = (np.sum(column, axis=0) for column in zip(*found.values(), strict=True))
    candidates = [candidate for candidate in result["bases"] if candidate["fits"]]
    for candidate, delta, distance in zip(candidates, deltas, vlm_deltas, strict=False):
        candidate |= {"donor_distance": _relative(delta, size), "vlm_distance": _relative(distance, size)}
    best = _nearest(candidates, donor)
    result["base"] = candidates[best]["name"]
    _note_faults(result, lineage_faults(sampled[best]))
    if result["fits"] and candidates[best]["vlm_distance"] > FAR:
        progress.warn(
            f"{vlm.name} is very far from {result['base']}. A delta seldom carries over to a model that does not "
            "descend from a relative of its base. Merge with --data, which measures the harm."
        )

    spectra = comparison.spectra(sampled[best], settings.directions)
    for slot, energy in found.items():
        row: dict[str, Any] = {"name": sampled[best].vlm.names[slot], "layer": slot.layer, "module": slot.module}
        row["delta_norm"] = _relative(energy.delta[best], energy.weight)
        row["vlm_delta_norm"] = _relative(energy.vlm_to_base[-1 if ancestor else best], energy.weight)
        if spectrum := spectra.get(slot):
            row |= {"directions_50": spectrum.directions_for(0.5), "directions_90": spectrum.directions_for(0.9)}
            row |= {"overlap": spectrum.overlap, "overlap_by_chance": spectrum.chance}
        result["matrices"].append(row)
    return spectra


def _note_faults(result: dict[str, Any], faults: Sequence[str]) -> None:
    """Models that a merge would refuse do not fit, though their tensors line up."""
    if faults:
        result |= {"fits": False, "problem": " ".join(faults)}


def _relative(energy: Any, size: Any) -> float:
    return float(np.sqrt(energy / size)) if size else 0.0


def _fitting_pairs(
    result: dict[str, Any], vlm: Checkpoint, donor: Source, bases: Sequence[Source]
) -> list[tuple[Checkpoint, Checkpoint]]:
    """The donor with each base that fits, or with the VLM if none is named."""
    whole = None if donor.is_adapter else Checkpoint(donor)
    if whole:
        Alignment(vlm, [(whole, vlm)])
        if not bases:
            return [(whole, vlm)]
    pairs = []
    for source in bases:
        try:
            check_configs(vlm.source, [source])
            base = Checkpoint(source)
            pair = whole or AdaptedCheckpoint(donor, base), base
            Alignment(vlm, [pair])
        except IncompatibleModels as error:
            result["bases"].append({"name": source.name, "fits": False, "problem": str(error)})
        else:
            result["bases"].append({"name": source.name, "fits": True, "problem": None})
            pairs.append(pair)
    if not pairs:
        raise IncompatibleModels(result["bases"][0]["problem"])
    return pairs


def _default_layers(alignment: Alignment) -> str:
    """All layers of a narrow model. A wide one takes about a minute a layer, so a few stand for the rest."""
    depth, side = alignment.vlm.depth, max(min(alignment.vlm.spec(slot).matrix) for slot in alignment.slots)
    layers = np.linspace(0, depth - 1, depth if side <= _NARROW else _SAMPLED_LAYERS)
    return ",".join(str(round(layer)) for layer in layers)


def _nearest(candidates: Sequence[dict[str, Any]], donor: Source) -> int:
    """The candidate nearest the donor, other than the donor itself."""
    distances = [candidate["donor_distance"] for candidate in candidates]
    for candidate in candidates:
        if not candidate["donor_distance"]:
            progress.warn(f"{candidate['name']} equals the donor, so with it as the base there is nothing to inject.")
    if donor.is_adapter:
        if len(candidates) > 1:
            progress.warn("An adapter's weights do not tell which base it was trained on. The first that fits is used.")
        return 0
    best, *others = sorted(range(len(candidates)), key=lambda index: distances[index] or np.inf)
    if others and 0 < distances[others[0]] < _CLEAR_MARGIN * distances[best] and distances[best] <= FAR:
        names = " and ".join(candidates[index]["name"] for index in (best, others[0]))
        progress.warn(f"{names} are about equally near the donor. Check the donor's model card.")
    return best


def _tokens(vlm: Source, donor: Source) -> dict[str, Any] | None:
    if (clashes := token_clashes(vlm, donor)) is None:
        return None
    return {
        "clashes": [
            {"id": id, "vlm": ours, "donor": theirs} for id, ours, theirs in clashes if None not in (ours, theirs)
        ],
        "only_in_vlm": sum(clash.second is None for clash in clashes),
        "only_in_donor": sum(clash.first is None for clash in clashes),
    }
