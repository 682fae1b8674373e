"""What `frism diagnose` found, as sentences and as a page."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from frism_jax.data.episodes import LABELS, Side
from frism_jax.methods.lsc.contrastive import unit
from frism_jax.methods.lsc.probing import Outcome
from frism_jax.methods.lsc.verdicts import FEWEST, FEWEST_GROUPS, MEASURES
from frism_jax.report.evaluation import points
from frism_jax.report.page import Figure, Section, Table, render, with_interval

VERDICTS = {
    "too_few": f"There are too few episodes for a verdict, which takes {FEWEST} in {FEWEST_GROUPS} groups.",
    "captions": "Captions get no verdict: two with the same words have one mean embedding, so the ceiling is void.",
    "fails_to_see": "It fails to see: its image embeddings do not separate the sides better than chance. A merge of "
    "the language model cannot change them.",
    "alignment_gap": "It has an alignment gap: its answers fall short of what its image embeddings already separate. "
    "Work on the language model can help.",
    "at_ceiling": "Its answers cannot be told from the ceiling. The paper counts this as an alignment gap too, since "
    "the language model adds nothing to a linear probe.",
    "better_separability": "It surpasses the ceiling through better separability: its final states beat it too.",
    "non_linear": "It surpasses the ceiling through non-linear decision logic: its final states separate no better.",
}
_PROJECTED, _SAMPLES = 40, 12


def _percent(estimate: Mapping[str, Any]) -> str:
    return with_interval(estimate, ".1f", 100)


def _models(result: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [result, *([result["against"]] if "against" in result else [])]


def _tested(change: Mapping[str, Any]) -> str:
    rule = f"{'over' if change['significant'] else 'within'} the paper's threshold of {100 * change['threshold']:.1f}"
    return f"{points(change)}, {rule}"


def diagnosis_summary(result: Mapping[str, Any]) -> list[str]:
    lines = []
    for own in _models(result):
        scores = ", ".join(f"{name} {_percent(own['intervals'][name])}%" for name in MEASURES)
        lines += [f"{own['model']}, on {own['n']} episodes: {scores}.", VERDICTS[own["verdict"]]]
        lines += ["Its answer is constant, whatever the query."] * own["constant_answer"]
        lines += [f"  {name} less the ceiling: {_tested(change)}" for name, change in own["against_ceiling"].items()]
        for name, kinds in own.get("winoground", {}).items():
            lines.append(f"  Winoground, {name}: {', '.join(f'{k} {_percent(s)}%' for k, s in kinds.items())}")
    return lines + [f"Difference in {name}: {_tested(own)}." for name, own in result.get("difference", {}).items()]


def _projection(outcomes: Sequence[Outcome]) -> list[str | Figure]:
    from frism_jax.report import plots

    concept = statistics.mode(own.episode.concept for own in outcomes)
    chosen = [own for own in outcomes if own.episode.concept == concept][:_PROJECTED]
    states = unit(np.concatenate([own.states()[[0, -1]] for own in chosen], axis=1))
    labels = [LABELS[own.episode.is_positive != (side == Side.OTHER)] for own in chosen for side in own.sides]
    panels = {}
    for title, own in zip(("after the projector", "final states"), states, strict=True):
        left, values, _ = np.linalg.svd(own - own.mean(axis=0), full_matrices=False)
        panels[title] = (left * values)[:, :2]
    which = f"the concept '{concept}'" if concept else "no named concept"
    return [
        f"Two principal components of the members of {len(chosen)} episodes with {which}.",
        plots.scatter(panels, labels),
    ]


def _tests(own: Mapping[str, Any]) -> Table:
    def row(name: str, change: Mapping[str, Any]) -> list[str]:
        chi = (
            ""
            if change["chi_squared"] is None
            else f"{change['chi_squared']:.2f}, p = {change['chi_squared_p_value']:.2g}"
        )
        return [name, _tested(change), f"{change['mcnemar_p_value']:.2g}", chi]

    header = ["Less the ceiling", "Difference", "McNemar's p", "Chi-squared: right on the same episodes?"]
    return Table(header, [row(*pair) for pair in own["against_ceiling"].items()])


def diagnosis_page(result: Mapping[str, Any], probed: Sequence[Sequence[Outcome]]) -> str:
    from frism_jax.report import plots

    models = _models(result)
    lines = [(own["model"], own["by_layer"], own["generative"]) for own in models]
    sections = [Section("Separability by layer", [plots.separability(lines)])]
    for own, outcomes in zip(models, probed, strict=True):
        parts = {"all": own} | own["categories"]
        rows = [
            [name, str(part["n"]), *(_percent(part["intervals"][m]) for m in MEASURES)] for name, part in parts.items()
        ]
        for kind in ("text", "image", "group") if "winoground" in own else ():
            rows.append([f"Winoground's {kind} score", "", *(_percent(own["winoground"][m][kind]) for m in MEASURES)])
        scores = Table(["Episodes", "Count", *(f"{name.title()}, %" for name in MEASURES)], rows)
        counts = "{positive} replies say cat_2, {negative} say cat_1, and {none} neither.".format(**own["answers"])
        samples = [
            [o.episode.origin, o.episode.concept, LABELS[o.episode.is_positive], o.reply] for o in outcomes[:_SAMPLES]
        ]
        replies = Table(["Episode", "Concept", "Right", "Reply"], samples)
        sections.append(Section(own["model"], [scores, _tests(own), *_projection(outcomes), counts, replies]))
    lead = [line for line in diagnosis_summary(result) if not line.startswith(" ")]
    return render("Linear Separability Ceiling", lead, result["warnings"], sections)
