"""The report of one merge. Plots are drawn only for a merge that trained or has gates."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from conversion.layout import Slot
from frism_jax.merging.streaming import SquaredNorms
from frism_jax.recipes.schedules import format_schedule
from frism_jax.report.left_out import left_out_summary
from frism_jax.report.page import Section, Table, render, with_interval

if TYPE_CHECKING:
    from frism_jax.methods.frism.gates import Gates
    from frism_jax.report.calibration import Sample
    from frism_jax.training.state import History


def merge_summary(result: Mapping[str, Any]) -> list[str]:
    """The result in a few sentences, for the report and the terminal."""
    energy = "" if result["energy"] is None else f" and let in {_percent(result['energy'])} of the delta's energy"
    lines = [
        f"Method {result['method']} at scale {format_schedule(result['scale'])} merged {result['tensors']} tensors{energy}."
    ]
    lines += left_out_summary(result["left_out"])
    if adapter := result.get("adapter"):
        lines.append(
            f"The adapter of rank {adapter['rank']} keeps {_percent(adapter['energy_kept'])} of the update's energy."
        )
    if found := result.get("ip_merging"):
        lines.append(f"IP-Merging chose {' and '.join(str(len(own['chosen'])) for own in found)} of the matrices.")
        if ratios := [donor["ratio"][name] for donor in found for name in donor["chosen"]]:
            lines.append(f"There the VLM had moved {min(ratios):.3g} to {max(ratios):.3g} times as far as the donor.")
    if found := result.get("frank"):
        how, shares = "fitted on images" if found["image_attention"] else "as given", found["vlm_share"]
        lines.append(
            f"With k = {found['k']:.3g}, {how}, the VLM's share runs from {shares[0]:.2f} to {shares[-1]:.2f}."
        )
    if "held_out_kl" in result:
        kl, count = with_interval(result["held_out_kl"], ".3g"), result["examples"]["test"]
        lines.append(f"Held-out KL from the VLM is {kl} nats a token, on {count} examples.")
    else:
        lines.append("Drift was not measured. For a VLM that frism runs, --data (or --data builtin) measures it.")
    if result["whole_delta_fits"]:
        lines.append(f"The whole delta fits the KL budget of {result['kl_budget']:g}, so no direction was held back.")
    elif result["kl_budget"]:
        count = result["examples"]["validation"]
        lines.append(f"The merge was fitted to its KL budget of {result['kl_budget']:g} on {count} other examples.")
    return lines


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else f"{100 * share:.2g}%"


def measured_sections(
    result: Mapping[str, Any], history: "History", gates: "Gates | None", max_new_tokens: int
) -> list[Section]:
    """Returns the sections on training and on running the model. None of them shows the user's data."""
    if not gates and "free_running" not in result:
        return []
    from frism_jax.report import calibration

    return calibration.sections(result, history, gates, max_new_tokens)


def merge_page(
    recipe: Mapping[str, Any],
    result: Mapping[str, Any],
    measured: Sequence[Section],
    changes: Mapping[Slot, SquaredNorms],
    samples: "Sequence[Sample]" = (),
) -> str:
    """Returns the report as HTML. `samples` are held-out examples, which only the private report may show."""
    sections, lead = list(measured), merge_summary(result)
    if samples:
        from frism_jax.report.calibration import answers_section

        sections.append(answers_section(samples))
    if "held_out_kl" in result:
        lead.append("Intervals are at 95%, clustered by image. KL measures drift, not reasoning.")
    if found := result.get("frank"):
        sections.append(_frank(found))
    sections += [
        _ip_merging(found, donor) for found, donor in zip(result.get("ip_merging", ()), recipe["donor"], strict=False)
    ]
    keys = [(key, _plain(value)) for key, value in recipe.items() if value not in (None, ())]
    sections += [_changes(changes), Section("Recipe", [Table(("Key", "Value"), keys)])]
    return render("Merge report", lead, result.get("warnings", ()), sections)


def _plain(value: Any) -> str:
    if not isinstance(value, tuple):
        return str(value)
    return ", ".join(item if isinstance(item, str) else format_schedule(item) for item in value)


def _changes(changes: Mapping[Slot, SquaredNorms]) -> Section:
    sums: dict[tuple[int | None, str], SquaredNorms] = {}
    for slot, totals in changes.items():
        place = slot.layer, slot.module if slot.kind == "projections" else slot.kind
        sums[place] = sums.get(place, SquaredNorms()).plus(totals)
    cells = {place: f"{100 * (t.update / t.weight) ** 0.5:.2f}" if t.weight else "" for place, t in sums.items()}
    columns = sorted({column for layer, column in cells if layer is not None})
    layers = sorted({layer for layer, _ in cells if layer is not None})
    outside = [(column, cell) for (layer, column), cell in cells.items() if layer is None]
    tables = [
        Table(("Layer", *columns), [(str(n), *(cells.get((n, column), "") for column in columns)) for n in layers]),
        Table(("Outside the blocks", "Change"), outside),
    ]
    text = "The norm of what was added, in percent of the norm of the weight that it was added to."
    return Section("What changed", [text, *(table for table in tables if table.rows)])


def _frank(found: Mapping[str, Any]) -> Section:
    attention = [f"{share:.3f}" for share in found["image_attention"] or ()]
    rows = [
        (str(layer), f"{share:.3f}", *attention[layer : layer + 1]) for layer, share in enumerate(found["vlm_share"])
    ]
    return Section("FRANK", [Table(("Layer", "The VLM's share", "Attention on images")[: len(rows[0])], rows)])


def _ip_merging(found: Mapping[str, Any], donor: str) -> Section:
    rows = [(name, f"{found['similarity'][name]:.3f}", f"{found['ratio'][name]:.3g}") for name in found["chosen"]]
    scores = found["similarity"].values()
    text = f"For {donor}, the highest similarity of a matrix runs from {min(scores):.3f} to {max(scores):.3f}."
    table = Table(("Chosen", "Similarity", "The VLM's delta over the donor's"), rows)
    return Section("IP-Merging's matrices", [text, table] if rows else [text])
