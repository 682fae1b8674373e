"""The parts of a merge's report that come from training and from running the model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from frism_jax.data.example import Example
from frism_jax.methods.frism.gates import ByDelta, Gates
from frism_jax.models.decoder import PROJECTIONS
from frism_jax.report import plots
from frism_jax.report.page import Figure, Section, Table
from frism_jax.training.state import History

_SAMPLES = 12
_CURVES = {"loss": "Loss", "kl": "KL a token", "energy": "Energy gated in", "donor": "Donor cross-entropy"}


class Sample(NamedTuple):
    example: Example
    before: str
    after: str


def sections(result: Mapping[str, Any], history: History, gates: Gates | None, max_new_tokens: int) -> list[Section]:
    parts = []
    if history:
        series = {title: [step[key] for step in history] for key, title in _CURVES.items()}
        shown = {title: values for title, values in series.items() if title != _CURVES["donor"] or any(values)}
        text = f"{result['gate_count']:,} gate parameters, {len(history)} steps. Each point is one training batch."
        parts.append(Section("Training", [text, plots.curves(shown)]))
    if gates:
        text = (
            "A row is a layer, and a column one singular direction of the donor's delta. "
            "The bluer a direction, the more of it went in; the redder, the less. Each starts half open."
        )
        donors = sorted({donor for _, donor in gates.values})
        for donor in donors:
            figure = plots.gate_maps(_by_module(gates.openness, donor, np.nan), _by_module(gates.values, donor, 0))
            parts.append(Section(f"Gates of donor {donor + 1}" if len(donors) > 1 else "Gates", [text, figure]))
    if "free_running" in result:
        parts.append(_free_running(result["free_running"], max_new_tokens))
    return parts


def _by_module(by_delta: ByDelta, donor: int, blank: float) -> dict[str, np.ndarray]:
    """An array of layers by directions for each projection. Layers that were not selected are `blank`."""
    rows = {(slot.module, slot.layer or 0): value for (slot, own), value in by_delta.items() if own == donor}
    ranks, depth = {module: len(value) for (module, _), value in rows.items()}, 1 + max(layer for _, layer in rows)
    return {
        module: np.stack([rows.get((module, layer), np.full(ranks[module], blank)) for layer in range(depth)])
        for module in PROJECTIONS
        if module in ranks
    }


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


def answers_section(samples: Sequence[Sample]) -> Section:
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
