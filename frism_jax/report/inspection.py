"""What `frism inspect` found, as sentences and as a page."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conversion.disk_space import format_bytes
from conversion.layout import Slot
from frism_jax.merging.comparison import Spectrum
from frism_jax.report import plots
from frism_jax.report.page import Figure, Section, Table, render

_LISTED_CLASHES = 200


def inspection_summary(result: Mapping[str, Any]) -> list[str]:
    if not result["fits"]:
        return [result["problem"]]
    lines = [f"{result['donor']} fits {result['vlm']}."]
    for base in result["bases"]:
        if base["fits"]:
            distances = f"{base['donor_distance']:.1%} from the donor and {base['vlm_distance']:.1%} from the VLM"
            lines.append(f"Base {base['name']} is {distances}, in norm.")
        else:
            lines.append(f"Base {base['name']} is ruled out. {base['problem']}")
    if len(result["bases"]) > 1:
        lines.append(f"The likeliest base is {result['base']}.")
    elif not result["bases"]:
        lines.append("Name one or more --base to measure the donor's delta.")
    if rows := [row for row in result["matrices"] if "overlap" in row]:
        half, overlap, chance = (
            np.median([row[key] for row in rows]) for key in ("directions_50", "overlap", "overlap_by_chance")
        )
        lines.append(
            f"In the median matrix, {half:g} directions hold half of the delta's energy, and the leading ones overlap "
            f"the VLM's own by {overlap:.3f} (by chance, {chance:.3f})."
        )
    if (tokens := result["tokens"]) is None:
        lines.append("The tokenizers cannot be compared from their files.")
    else:
        shown = ", ".join(f"{c['id']} is {c['vlm']!r} against {c['donor']!r}" for c in tokens["clashes"][:3])
        lines.append(
            f"Token ids: {len(tokens['clashes'])} clash{f' ({shown})' if shown else ''}, "
            f"{tokens['only_in_vlm']} are the VLM's alone and {tokens['only_in_donor']} the donor's."
        )
    disk, memory = (
        {key: format_bytes(count) for key, count in result["costs"][kind].items()} for kind in ("disk", "memory")
    )
    return [
        *lines,
        f"Disk: {disk['model']} for the output. FRISM adds {disk['gates']} of gates, and as much again in the cache.",
        f"Memory, estimated: {memory['chunked']} for task arithmetic, TIES and the like; {memory['whole_matrix']} for "
        f"IP-Merging, a band or an adapter; {memory['frism']} for FRISM, and more with long examples.",
    ]


def _by_layer(rows: Sequence[Mapping[str, Any]], key: str, quantity: str) -> Figure:
    """A line for each module. Experts share a module's name, and are averaged."""
    series: dict[str, dict[int, list[float]]] = {}
    for row in rows:
        series.setdefault(row["module"], {}).setdefault(row["layer"], []).append(row[key])
    lines = {module: {layer: float(np.mean(v)) for layer, v in own.items()} for module, own in series.items()}
    return plots.layer_lines(lines, quantity)


def inspection_page(result: Mapping[str, Any], spectra: Mapping[Slot, Spectrum]) -> str:
    sections = []
    if rows := result["matrices"]:
        text = f"Each delta's norm, over that of the VLM's weight. The donor's is taken from {result['base']}."
        figures = [
            _by_layer(rows, "delta_norm", "the donor's delta"),
            _by_layer(rows, "vlm_delta_norm", "the VLM's own delta"),
        ]
        sections.append(Section("Norms", [text, *figures]))
    if spectra:
        rows = [row for row in rows if "overlap" in row]
        values: dict[str, dict[int, np.ndarray]] = {}
        for slot, spectrum in spectra.items():
            values.setdefault(slot.module, {})[slot.layer or 0] = spectrum.values
        text = "The singular values of the donor's delta, a line a layer. If steep, few directions carry it."
        figure = _by_layer(rows, "directions_50", "directions for half the energy")
        sections.append(Section("Spectra", [text, plots.spectra(values), figure]))
        low, high = (pick(row["overlap_by_chance"] for row in rows) for pick in (min, max))
        text = (
            "The mean squared cosine between the leading input directions of the donor's delta and of the VLM's own: "
            f"1 for one subspace, and {low:.3f} to {high:.3f}, by module, for random ones."
        )
        sections.append(Section("Subspace overlap", [text, _by_layer(rows, "overlap", "overlap")]))
    if clashes := (result["tokens"] or {}).get("clashes"):
        table = [(str(clash["id"]), clash["vlm"], clash["donor"]) for clash in clashes[:_LISTED_CLASHES]]
        text = f"These rows of the embedding and the head are never merged. {len(table)} of {len(clashes)} are listed."
        sections.append(Section("Token clashes", [text, Table(("Id", "The VLM", "The donor"), table)]))
    return render("Inspection", inspection_summary(result), result["warnings"], sections)
