"""Presents the result of `frism demo`, as a table and lines for the terminal, and as a page."""

from collections.abc import Mapping, Sequence
from typing import Any

from frism_jax.data.example import Example
from frism_jax.report import plots
from frism_jax.report.page import Figure, Section, Table, format_estimate, render

_TASK_TITLES = {
    "image_arithmetic": "Sums in an image",
    "text_arithmetic": "Sums as text",
    "perception": "Perception",
}
_SHOWN_EXAMPLES = 6


def demo_table(result: Mapping[str, Any]) -> Table:
    """Returns a row for each model, with its accuracy on each task and its KL from the VLM."""
    task_columns = [f"{title}\n% of {result['items'][task]}" for task, title in _TASK_TITLES.items()]
    rows = []
    for model in result["rows"]:
        accuracies = [format_estimate(model[task], ".0f", 100) for task in _TASK_TITLES]
        rows.append([model["name"], *accuracies, format_estimate(model["kl"], ".3f")])
    return Table(["Model", *task_columns, "Held-out KL\nnats per token"], rows)


def demo_summary(result: Mapping[str, Any]) -> list[str]:
    """Returns sentences that compare one FRISM merge with the VLM and with the baseline.

    Of the demo's two FRISM merges, `best` is the more accurate on sums in an image. The baseline, whose key is `rival`,
    is task arithmetic at one of the scales that were tried.
    """
    comparison = result["comparison"]
    test = comparison["against_vlm"]
    lines = [
        f"On sums in an image, {comparison['best']} wins {test['won']} items from the VLM and loses {test['lost']} "
        f"(exact McNemar p = {test['p_value']:.2g}). "
        f"Perception changes by {100 * comparison['perception_change']:+.1f} points."
    ]
    if comparison["kl_ratio"] is not None:
        if comparison["rival_matches"]:
            why_chosen = "the scale with the lowest KL among those that are not significantly less accurate"
        else:
            why_chosen = "the most accurate scale, though even that is significantly less accurate"
        lines.append(f"Its KL is {comparison['kl_ratio']:.2g} times that of {comparison['rival']}, {why_chosen}.")
    return [*lines, f"Intervals are at 95%, on the {result['split']} split.", result["caveat"]]


def demo_page(result: Mapping[str, Any], examples: Sequence[Example], replies: Mapping[str, Sequence[str]]) -> str:
    """Returns the report as HTML. `examples` are the sums in an image, and `replies` has each model's, by its name."""
    kl_and_accuracy = {
        model["name"]: (model["kl"]["value"], 100 * model["image_arithmetic"]["value"]) for model in result["rows"]
    }
    best = [result["comparison"]["best"]]
    figure = plots.method_scatter(
        kl_and_accuracy, "held-out KL per token", "sums in an image, % right", highlighted=best
    )
    sections = [Section("Scores", [demo_table(result), figure]), _replies_section(result, examples, replies)]
    return render("FRISM demo", demo_summary(result), [], sections)


def _replies_section(
    result: Mapping[str, Any], examples: Sequence[Example], replies: Mapping[str, Sequence[str]]
) -> Section:
    """Shows the first sums with the replies of the VLM, the baseline and the more accurate FRISM merge."""
    vlm = result["rows"][0]["name"]
    models = [name for name in (vlm, result["comparison"]["rival"], result["comparison"]["best"]) if name]
    rows: list[list[Any]] = []
    for index, example in enumerate(examples[:_SHOWN_EXAMPLES]):
        thumbnail = Figure.thumbnail(example.images[0].open())
        rows.append([[thumbnail], example.answer or "", *(replies[name][index].strip() for name in models)])
    introduction = f"The first {len(rows)} items. The prompt: {examples[0].question}"
    return Section("Replies", [introduction, Table(["Image", "Right", *models], rows)])
