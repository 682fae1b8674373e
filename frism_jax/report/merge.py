"""The summary and the report of one merge. Its method supplies the sentences and sections on its findings."""

from collections.abc import Mapping, Sequence
from typing import Any

from conversion.layout import Slot
from frism_jax.merging.update import SquaredNorms
from frism_jax.recipes.schedules import format_schedule
from frism_jax.report.left_out import left_out_summary
from frism_jax.report.page import Section, Table, format_estimate, render


def merge_summary(result: Mapping[str, Any], method_sentences: Sequence[str] = ()) -> list[str]:
    """Returns a merge's result in a few sentences, for the report and the terminal."""
    scale = format_schedule(result["scale"])
    energy = "" if result["energy"] is None else f" and let in {_percent(result['energy'])} of the delta's energy"
    lines = [f"Method {result['method']} at scale {scale} merged {result['tensors']} tensors{energy}."]
    lines += left_out_summary(result["left_out"])
    if "adapter" in result:
        adapter = result["adapter"]
        lines.append(
            f"The adapter of rank {adapter['rank']} keeps {_percent(adapter['energy_kept'])} of the update's energy."
        )
    lines += method_sentences

    if "held_out_kl" in result:
        kl = format_estimate(result["held_out_kl"], ".3g")
        lines.append(f"Held-out KL from the VLM is {kl} nats per token, on {result['examples']['test']} examples.")
    else:
        lines.append("Drift was not measured. For a VLM that frism runs, --data (or --data builtin) measures it.")
    if result["whole_delta_fits"]:
        lines.append(f"The whole delta fits the KL budget of {result['kl_budget']:g}, so no direction was held back.")
    elif result["kl_budget"]:
        count = result["examples"]["validation"]
        lines.append(f"The merge was fitted to its KL budget of {result['kl_budget']:g} on {count} other examples.")
    return lines


def merge_page(
    recipe: Mapping[str, Any],
    result: Mapping[str, Any],
    method_sentences: Sequence[str],
    sections: Sequence[Section],
    norms: Mapping[Slot, SquaredNorms],
) -> str:
    """Returns the report as HTML: the summary, `sections`, how much each tensor changed, and the recipe."""
    summary = merge_summary(result, method_sentences)
    if "held_out_kl" in result:
        summary.append("Intervals are at 95%, clustered by image. KL measures drift, not reasoning.")
    recipe_rows = [(key, _format_value(value)) for key, value in recipe.items() if value not in (None, ())]
    recipe_section = Section("Recipe", [Table(("Key", "Value"), recipe_rows)])
    warnings = result.get("warnings", ())  # The public report has none, since they quote paths.
    return render("Merge report", summary, warnings, [*sections, _changes_section(norms), recipe_section])


def _percent(fraction: float) -> str:
    """Formats a percentage with one decimal, or with two digits if it would otherwise show as zero."""
    return f"{fraction:.1%}" if fraction >= 0.001 else f"{100 * fraction:.2g}%"


def _format_value(value: Any) -> str:
    if not isinstance(value, tuple):
        return str(value)
    return ", ".join(item if isinstance(item, str) else format_schedule(item) for item in value)


def _changes_section(norms: Mapping[Slot, SquaredNorms]) -> Section:
    """Returns tables of the relative change, by layer and by projection or kind of tensor."""
    sums: dict[tuple[int | None, str], SquaredNorms] = {}
    for slot, tensor_norms in norms.items():
        column = slot.module if slot.kind == "projections" else slot.kind
        sums[slot.layer, column] = sums.get((slot.layer, column), SquaredNorms()).plus(tensor_norms)
    cells = {place: _relative_change(summed) for place, summed in sums.items()}

    columns = sorted({column for layer, column in cells if layer is not None})
    block_rows = []
    for layer in sorted({layer for layer, _ in cells if layer is not None}):
        block_rows.append([str(layer), *(cells.get((layer, column), "") for column in columns)])
    other_rows = [(column, cell) for (layer, column), cell in cells.items() if layer is None]
    tables = [Table(("Layer", *columns), block_rows), Table(("Outside the blocks", "Change"), other_rows)]
    text = "Each cell is the norm of what was added, in percent of the norm of the weight that it was added to."
    return Section("What changed", [text, *(table for table in tables if table.rows)])


def _relative_change(norms: SquaredNorms) -> str:
    return f"{100 * (norms.update / norms.weight) ** 0.5:.2f}" if norms.weight else ""
