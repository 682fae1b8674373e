"""The demo's table and report."""

from collections.abc import Mapping, Sequence
from typing import Any

from frism_jax.data.example import Example
from frism_jax.report import plots
from frism_jax.report.page import Figure, Section, Table, render, with_interval

_MEASURES = {
    "image_arithmetic": "Sums in an image",
    "text_arithmetic": "Sums as text",
    "perception": "Perception",
}
_SAMPLES = 6


def demo_table(result: Mapping[str, Any]) -> Table:
    header = [
        "Model",
        *(f"{title}\n% of {result['items'][key]}" for key, title in _MEASURES.items()),
        "Held-out KL\nnats a token",
    ]
    rows = [
        [
            row["name"],
            *(with_interval(row[key], ".0f", 100) for key in _MEASURES),
            with_interval(row["kl"], ".3f"),
        ]
        for row in result["rows"]
    ]
    return Table(header, rows)


def demo_summary(result: Mapping[str, Any]) -> list[str]:
    found = result["comparison"]
    test = found["against_vlm"]
    lines = [
        f"On sums in an image, {found['best']} wins {test['won']} items from the VLM and loses {test['lost']} "
        f"(exact McNemar p = {test['p_value']:.2g}). "
        f"Perception changes by {100 * found['perception_change']:+.1f} points."
    ]
    if found["kl_ratio"] is not None:
        which = (
            "least drifting scale that is not significantly less skilled"
            if found["rival_matches"]
            else "most skilled scale; none matches it"
        )
        lines.append(f"Its KL is {found['kl_ratio']:.2g} times that of {found['rival']}, the {which}.")
    return [*lines, f"Intervals are at 95%, on the {result['split']} split.", result["caveat"]]


def demo_page(result: Mapping[str, Any], examples: Sequence[Example], replies: Mapping[str, Sequence[str]]) -> str:
    places = {row["name"]: (row["kl"]["value"], 100 * row["image_arithmetic"]["value"]) for row in result["rows"]}
    found = result["comparison"]
    shown = [name for name in (result["rows"][0]["name"], found["rival"], found["best"]) if name]
    rows: list[list[Any]] = [
        [
            [Figure.thumbnail(example.images[0].open())],
            example.answer or "",
            *(replies[name][index].strip() for name in shown),
        ]
        for index, example in enumerate(examples[:_SAMPLES])
    ]
    sections = [
        Section(
            "Scores",
            [demo_table(result), plots.points(places, "held-out KL a token", "sums in an image, % right")],
        ),
        Section(
            "Replies",
            [
                f"The first {len(rows)} items. The prompt: {examples[0].question}",
                Table(["Image", "Right", *shown], rows),
            ],
        ),
    ]
    return render("FRISM demo", demo_summary(result), [], sections)
