"""The summary and the HTML report of `frism diagnose`."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from frism_jax.data.episodes import LABELS, Side
from frism_jax.methods.lsc.contrastive import l2_normalize
from frism_jax.methods.lsc.probing import Outcome
from frism_jax.methods.lsc.verdicts import MEASURES, MIN_EPISODES, MIN_GROUPS
from frism_jax.report.evaluation import format_difference
from frism_jax.report.page import Figure, Opening, Section, Table, format_estimate, render

VERDICTS = {
    "too_few": f"There are too few episodes for a verdict, which takes {MIN_EPISODES} in {MIN_GROUPS} groups.",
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
_ONE_SENTENCE = {
    "too_few": "There are too few episodes to tell whether the model fails to see or fails to reason.",
    "captions": "Episodes of captions cannot tell whether the model fails to see or fails to reason.",
    "fails_to_see": "The model fails to see what these episodes ask about.",
    "alignment_gap": "The model sees more than its answers show, so work on its language model can help.",
    "at_ceiling": "The model's answers cannot be told from those of a linear classifier on its image features.",
    "better_separability": "The model's answers beat a linear classifier on its image features.",
    "non_linear": "The model's answers beat a linear classifier on its image features.",
}
_BY_LAYER_CAPTION = (
    "The probe is a linear classifier on each layer's states. It gives an image to the side whose mean is nearer."
)
_TESTS_CAPTION = (
    "The paper counts a difference only if it is over its threshold, in points. McNemar's test asks whether two "
    "accuracies differ, and the chi-squared test whether the two measures are right on the same episodes."
)
_PLOTTED_EPISODES = 40
_SHOWN_REPLIES = 12

ModelResult = Mapping[str, Any]
"""One model's part of the result of `frism diagnose`."""


def _percent(estimate: Mapping[str, Any]) -> str:
    return format_estimate(estimate, ".1f", 100)


def _model_results(result: Mapping[str, Any]) -> list[ModelResult]:
    return [result, result["against"]] if "against" in result else [result]


def _describe_difference(difference: Mapping[str, Any]) -> str:
    relation = "over" if difference["significant"] else "within"
    return f"{format_difference(difference)}, {relation} the paper's threshold of {100 * difference['threshold']:.1f}"


def _headline(model: ModelResult) -> list[str]:
    """Returns the sentences with a model's accuracies and its verdict."""
    scores = ", ".join(f"{measure} {_percent(model['intervals'][measure])}%" for measure in MEASURES)
    lines = [f"{model['model']}, on {model['n']} episodes: {scores}.", VERDICTS[model["verdict"]]]
    if model["constant_answer"]:
        lines.append("Its answer is constant, whatever the query.")
    if model["shown_with"]:
        lines.append(f"It was shown the episodes with {' and '.join(model['shown_with'])}.")
    return lines


def _details(model: ModelResult) -> list[str]:
    """Returns the indented lines for the terminal. The report has tables in their place."""
    lines = [
        f"  {measure} less the ceiling: {_describe_difference(difference)}"
        for measure, difference in model["against_ceiling"].items()
    ]
    for measure, scores in model.get("winoground", {}).items():
        listed = ", ".join(f"{kind} {_percent(score)}%" for kind, score in scores.items())
        lines.append(f"  Winoground, {measure}: {listed}")
    return lines


def _comparison(result: Mapping[str, Any]) -> list[str]:
    differences = result.get("difference", {})
    return [f"Difference in {measure}: {_describe_difference(value)}." for measure, value in differences.items()]


def diagnosis_summary(result: Mapping[str, Any]) -> list[str]:
    """Returns the lines that `frism diagnose` prints."""
    lines = []
    for model in _model_results(result):
        lines += _headline(model) + _details(model)
    return lines + _comparison(result)


def diagnosis_page(result: Mapping[str, Any], outcomes_by_model: Sequence[Sequence[Outcome]]) -> str:
    """Returns the report: the probe's accuracy by layer, and then a section for each model."""
    models = _model_results(result)
    summary = []
    sections = [Section("Separability by layer", [_BY_LAYER_CAPTION, _accuracy_by_layer(models)])]
    for model, outcomes in zip(models, outcomes_by_model, strict=True):
        summary += _headline(model)
        counts = "{positive} replies say cat_2, {negative} say cat_1, and {none} neither.".format(**model["answers"])
        tables = [_scores_table(model), _tests_table(model)]
        blocks = [*tables, _TESTS_CAPTION, *_projection(outcomes), counts, _replies_table(outcomes)]
        sections.append(Section(model["model"], blocks))
    roles = [(role, model["model"]) for role, model in zip(("Model", "Compared with"), models, strict=False)]
    opening = Opening(_ONE_SENTENCE[result["verdict"]], roles, summary + _comparison(result))
    return render("Linear Separability Ceiling", opening, result["warnings"], sections)


def _accuracy_by_layer(models: Sequence[ModelResult]) -> Figure:
    from frism_jax.report import plots

    def as_array(layers: Sequence[Mapping[str, Any]]) -> Float[np.ndarray, "layers 3"]:
        return np.array([(layer["value"], layer["low"], layer["high"]) for layer in layers], float)

    return plots.probe_accuracy(
        [model["model"] for model in models],
        [as_array(model["by_layer"]) for model in models],
        [model["generative"] for model in models],
    )


def _scores_table(model: ModelResult) -> Table:
    rows = []
    for name, subset in ({"all": model} | model["categories"]).items():
        rows.append([name, str(subset["n"]), *(_percent(subset["intervals"][measure]) for measure in MEASURES)])
    if "winoground" in model:
        for kind in ("text", "image", "group"):
            scores = [_percent(model["winoground"][measure][kind]) for measure in MEASURES]
            rows.append([f"Winoground's {kind} score", "", *scores])
    return Table(["Episodes", "Count", *(f"{measure.title()}, %" for measure in MEASURES)], rows)


def _tests_table(model: ModelResult) -> Table:
    rows = []
    for measure, difference in model["against_ceiling"].items():
        chi_squared = ""
        if difference["chi_squared"] is not None:
            chi_squared = f"{difference['chi_squared']:.2f}, p = {difference['chi_squared_p_value']:.2g}"
        rows.append([measure, _describe_difference(difference), f"{difference['mcnemar_p_value']:.2g}", chi_squared])
    return Table(["Minus the ceiling", "Difference", "McNemar's p", "Chi-squared: right on the same episodes?"], rows)


def _replies_table(outcomes: Sequence[Outcome]) -> Table:
    rows = [
        [outcome.episode.origin, outcome.episode.concept, LABELS[outcome.episode.is_positive], outcome.reply]
        for outcome in outcomes[:_SHOWN_REPLIES]
    ]
    return Table(["Episode", "Concept", "Right", "Reply"], rows)


def _projection(outcomes: Sequence[Outcome]) -> list[str | Figure]:
    """Returns a PCA plot, with its caption, of the members of the episodes that have the most common concept."""
    from frism_jax.report import plots

    concept = statistics.mode(outcome.episode.concept for outcome in outcomes)
    plotted = [outcome for outcome in outcomes if outcome.episode.concept == concept][:_PLOTTED_EPISODES]
    first_layer, last_layer = l2_normalize(np.concatenate([outcome.states()[[0, -1]] for outcome in plotted], axis=1))
    labels = []
    for outcome in plotted:
        is_positive = outcome.episode.is_positive
        labels += [LABELS[not is_positive if side == Side.OTHER else is_positive] for side in outcome.sides]
    panels = {"after the projector": _two_components(first_layer), "final states": _two_components(last_layer)}
    subject = f"the concept '{concept}'" if concept else "no named concept"
    caption = f"Two principal components of the members of {len(plotted)} episodes with {subject}."
    return [caption, plots.embedding_scatter(panels, labels)]


def _two_components(vectors: Float[np.ndarray, "members width"]) -> Float[np.ndarray, "members 2"]:
    u, singular_values, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    return (u * singular_values)[:, :2]
