"""The report of one merge."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from frism_jax.data.example import Example
from frism_jax.merging.alignment import Slot
from frism_jax.merging.gates import Gates
from frism_jax.merging.survey import Survey
from frism_jax.models.decoder import PROJECTIONS
from frism_jax.recipes import MergeRecipe
from frism_jax.report import plots
from frism_jax.report.page import Figure, Section, Table, render, with_interval
from frism_jax.training.state import History

_SAMPLES = 12
_CURVES = {"loss": "Loss", "kl": "KL a token", "energy": "Energy gated in", "donor": "Donor cross-entropy"}


class Sample(NamedTuple):
    example: Example
    before: str
    after: str


def merge_summary(result: Mapping[str, Any]) -> list[str]:
    """The result in a few sentences, for the report and the terminal."""
    lines = [
        f"Method {result['method']} at scale {result['scale']:.3g} let in {result['energy']:.1%} of the delta's energy."
    ]
    if "held_out_kl" in result:
        kl, count = with_interval(result["held_out_kl"], ".3g"), result["examples"]["test"]
        lines.append(f"Held-out KL from the VLM is {kl} nats a token, on {count} examples.")
    else:
        lines.append("Drift from the VLM was not measured; pass --data (or --data builtin) for that.")
    if result["whole_delta_fits"]:
        lines.append(f"The whole delta fits the KL budget of {result['kl_budget']:g}, so no direction was held back.")
    elif result["kl_budget"]:
        count = result["examples"]["validation"]
        lines.append(f"The merge was fitted to its KL budget of {result['kl_budget']:g} on {count} other examples.")
    return lines


def merge_page(
    recipe: MergeRecipe,
    result: Mapping[str, Any],
    history: History,
    gates: Gates | None,
    survey: Survey,
    samples: Sequence[Sample],
) -> str:
    sections = []
    if history:
        series = {title: [step[key] for step in history] for key, title in _CURVES.items()}
        shown = {title: values for title, values in series.items() if title != _CURVES["donor"] or any(values)}
        text = f"{result['gate_count']:,} gate parameters, {len(history)} steps. Each point is one training batch."
        sections.append(Section("Training", [text, plots.curves(shown)]))
    if gates:
        text = (
            "A row is a layer, and a column one singular direction of the donor's delta. "
            "Blue directions went in; red ones were kept out."
        )
        sections.append(Section("Gates", [text, plots.gate_maps(_by_module(gates.openness), _by_module(gates.values))]))
    if samples:
        sections += [_free_running(result["free_running"], recipe.max_new_tokens), _answers(samples)]
    norms = {name: values.tolist() for name, values in _by_module(survey.relative_norms).items()}
    sections.append(Section("The donor's delta", [plots.layer_lines(norms, "norm, over the VLM weight's")]))
    keys = [(key, _plain(value)) for key, value in dataclasses.asdict(recipe).items() if value is not None]
    sections.append(Section("Recipe", [Table(("Key", "Value"), keys)]))
    lead = [
        *merge_summary(result),
        "Intervals are at 95%, clustered by image. KL measures drift, not reasoning.",
    ]
    return render("Merge report", lead, result["warnings"], sections)


def _plain(value: object) -> str:
    return ", ".join(value) if isinstance(value, tuple) else str(value)


def _by_module(by_slot: Mapping[Slot, Any]) -> dict[str, np.ndarray]:
    return {name: np.stack([value for slot, value in by_slot.items() if slot.module == name]) for name in PROJECTIONS}


def _free_running(behaviours: Mapping[str, Mapping[str, float]], limit: int) -> Section:
    rows = [
        (title, f"{b['stop_rate']:.0%}", f"{b['repetition']:.1%}", f"{b['mean_length']:.1f}")
        for title, b in (("The VLM", behaviours["vlm"]), ("Merged", behaviours["merged"]))
    ]
    text = f"Both models answered the held-out prompts on their own, greedily, in at most {limit} tokens."
    return Section(
        "Free-running check",
        [text, Table(("Model", "Ended in time", "Repeated 4-grams", "Mean tokens"), rows)],
    )


def _answers(samples: Sequence[Sample]) -> Section:
    changed = sum(sample.before != sample.after for sample in samples)
    rows = [
        (
            [Figure.thumbnail(image.open()) for image in example.images],
            example.question,
            before.strip(),
            after.strip(),
        )
        for example, before, after in samples[:_SAMPLES]
    ]
    text = f"{changed} of the {len(samples)} held-out answers changed. These are the first {len(rows)}, changed or not."
    return Section("Answers before and after", [text, Table(("Image", "Question", "The VLM", "Merged"), rows)])
