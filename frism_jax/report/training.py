"""What `frism train` and `frism look` found, as sentences and as pages."""

from collections.abc import Mapping, Sequence
from typing import Any

from frism_jax.report.page import Figure, Section, Table, render

_CHANGES = (
    "How far each patch's feature moved, as a share of its norm. The upper row is the whole change. The lower is what "
    "is left when the mean change over these questions is taken away."
)


def training_summary(result: Mapping[str, Any]) -> list[str]:
    return [
        f"Stage {number}: {own['steps']} steps on {own['examples']} examples trained {own['trained_parameters']:,} "
        f"parameters, to a loss of {own['loss']:.3g}."
        if own["steps"]
        else f"Stage {number}: nothing was trained."
        for number, own in enumerate(result["stages"], 1)
    ]


def training_page(
    result: Mapping[str, Any],
    stages: Sequence[Mapping[str, Any]],
    histories: Sequence[Sequence[Mapping[str, float]]],
    changes: Figure | None,
) -> str:
    from frism_jax.report import plots

    sections = [
        Section(f"Stage {n}", [plots.curves({key: [step[key] for step in own] for key in own[0]})])
        for n, own in enumerate(histories, 1)
        if own
    ]
    sections += [Section("Where the features change", [_CHANGES, changes])] if changes else []
    rows = [
        [key, *(str(stage[key]) for stage in stages)] for key in stages[0] if any(s[key] is not None for s in stages)
    ]
    sections.append(Section("Recipe", [Table(["Key", *(f"Stage {n + 1}" for n in range(len(stages)))], rows)]))
    lead = [*training_summary(result), "These are training losses. frism eval tells whether the model got better."]
    return render(f"Training: {result['method']}", lead, result.get("warnings", ()), sections)


def look_summary(result: Mapping[str, Any]) -> list[str]:
    return [
        f"{own['question']!r}: the mean patch moved by {own['change']:.1%}, and {own['own_change']:.1%} is its own."
        for own in result["questions"]
    ]


def look_page(result: Mapping[str, Any], changes: Figure, warnings: Sequence[str]) -> str:
    return render(
        "Where the features change", look_summary(result), warnings, [Section("By patch", [_CHANGES, changes])]
    )
