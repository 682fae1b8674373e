"""What `frism search` found, as sentences and as a page."""

from collections.abc import Mapping, Sequence
from typing import Any

from frism_jax.recipes.schedules import format_schedule
from frism_jax.report.evaluation import percent, points
from frism_jax.report.page import Figure, Section, Table, render

_SUITES = ("reasoning", "perception")


def _keys(keys: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in keys.items())


def search_summary(result: Mapping[str, Any]) -> list[str]:
    winner = result["winner"]
    test = result["test"][winner["arm"]]
    lines = [f"Of {len(result['trials'])} candidates, validation chose {winner['arm']} ({_keys(winner['keys'])})."]
    if result["merge"]["kl_budget"]:
        lines.append(f"Its KL budget set the scale to {format_schedule(result['merge']['scale'])}.")
    lines += ["It does not keep perception above the floor."] * (not winner["meets_floor"])
    return lines + [
        f"Test, {suite}: {percent(test['scores'][suite])}% of {test['scores'][suite]['n']} against the VLM's "
        f"{percent(result['vlm']['test'][suite])}%: {points(test['against_vlm'][suite])}."
        for suite in _SUITES
    ]


def _row(name: str, keys: Mapping[str, Any], scores: Mapping[str, Any]) -> list[str]:
    tokens, cut = (" / ".join(f"{scores[s][key]:.0f}" for s in _SUITES) for key in ("mean_tokens", "truncated"))
    return [name, _keys(keys), *(percent(scores[suite]) for suite in _SUITES), tokens, cut]


def trade_off(named: Mapping[str, Sequence[Mapping[str, Any]]], floor: float) -> Figure:
    """For each name, its models' scores by suite."""
    from frism_jax.report import plots

    def place(scores: Mapping[str, Any]) -> Any:
        return tuple([100 * scores[suite][key] for key in ("accuracy", "low", "high")] for suite in _SUITES[::-1])

    places = {name: [place(scores) for scores in own] for name, own in named.items()}
    spots = [(x[0], y[0]) for own in places.values() for x, y in own]
    edge = [a for a in spots if not any(b != a and b[0] >= a[0] and b[1] >= a[1] for b in spots)]
    return plots.front(places, edge, 100 * floor)


def search_page(result: Mapping[str, Any]) -> str:
    trials, vlm = result["trials"], result["vlm"]
    named = {"the VLM": [vlm["validation"]]}
    for trial in trials:
        named.setdefault(trial["arm"], []).append(trial["scores"])
    header = ["Merge", "Keys", "Reasoning, %", "Perception, %", "Mean tokens", "Cut short"]
    tested = [
        [*_row(name, own["keys"], own["scores"]), points(own["against_vlm"]["reasoning"])]
        for name, own in result["test"].items()
    ]
    tried = [[*_row(t["arm"], t["keys"], t["scores"]), "yes" * t["on_front"]] for t in trials]
    sections = [
        Section(
            "Test", [Table([*header, "Reasoning less the VLM's"], [[*_row("The VLM", {}, vlm["test"]), ""], *tested])]
        ),
        Section(
            "Validation",
            [
                "These scores chose the winner, so its own are too high. Intervals are at 95%, clustered by image.",
                trade_off(named, result["floor"]),
                Table([*header, "On the front"], [[*_row("The VLM", {}, vlm["validation"]), ""], *tried]),
            ],
        ),
    ]
    return render("Search", search_summary(result), result.get("warnings", ()), sections)
