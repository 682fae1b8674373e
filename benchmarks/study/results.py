"""Reports the study's test scores as a table, as paired comparisons and as a plot."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.tables import print_table
from frism_jax import stats
from frism_jax.jobs.search import PREDICTIONS_FILE
from frism_jax.jobs.search.benchmarks import SUITES
from frism_jax.report.evaluation import format_accuracy, format_difference
from frism_jax.report.page import format_estimate
from frism_jax.report.search import trade_off

TestResults = Mapping[str, Mapping[str, Any]]
"""Each model's result by its name, as under `test` in a search's result. A model that is no merge has only `scores`."""

_SEARCHED_KEYS = ("scale", "ip_top", "ip_power", "frank_k", "alpha", "beta")
_COLUMNS = (
    "Model",
    "Settings",
    "Skill, %",
    "Perception, %",
    "Skill less the VLM's",
    "Perception less the VLM's",
    "Tokens a reply on perception",
    "KL on photographs",
)


def print_scores(results: TestResults) -> None:
    """Prints a table with a row for each model."""
    print_table(_COLUMNS, [_cells(name, result) for name, result in results.items()])


def _cells(name: str, result: Mapping[str, Any]) -> list[str]:
    """Returns a model's cells for `_COLUMNS`."""
    keys = result.get("keys", {})
    is_merge = bool(keys)
    scores = result["scores"]
    settings = ", ".join(f"{key} {keys[key]}" for key in _SEARCHED_KEYS if key in keys)
    accuracies = [format_accuracy(scores[suite]) for suite in SUITES]
    differences = [format_difference(result["against_vlm"][suite]) if is_merge else "" for suite in SUITES]
    reply_length = f"{scores['perception']['mean_tokens']:.0f}"
    kl = format_estimate(result["kl"], ".3f") if is_merge else ""
    return [name, settings, *accuracies, *differences, reply_length, kl]


def print_comparisons(search_folders: Sequence[Path], models: Sequence[str], baselines: Sequence[str]) -> None:
    """Prints each model's accuracy on the skill minus each baseline's, with a paired test."""
    scores = _read_scores(search_folders)
    rows = []
    for model in models:
        model_scores = scores[f"{model}/reasoning"]
        differences = [_format_difference(model_scores, scores[f"{baseline}/reasoning"]) for baseline in baselines]
        rows.append([model, *differences])
    print_table(["Skill, less that of", *baselines], rows)


def _read_scores(search_folders: Sequence[Path]) -> dict[str, dict[str, float]]:
    """Returns the searches' test scores, by "MODEL/SUITE" and then by question."""
    scores: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for folder in search_folders:
        for line in (folder / PREDICTIONS_FILE).read_text().splitlines():
            prediction = json.loads(line)
            scores[prediction["benchmark"]][prediction["origin"]] = prediction["score"]
    return dict(scores)


def _format_difference(first: Mapping[str, float], second: Mapping[str, float]) -> str:
    """Formats `first - second`. No two skill questions have the same image, so each is a separate cluster."""
    questions = list(first)
    first_scores = [first[question] for question in questions]
    second_scores = [second[question] for question in questions]
    return format_difference(dataclasses.asdict(stats.difference(first_scores, second_scores, groups=questions)))


def write_plot(path: Path, results: TestResults, perception_floor: float) -> None:
    """Plots skill against perception. Models whose names agree up to a semicolon are one method, with one marker."""
    scores_by_method = collections.defaultdict(list)
    for name, result in results.items():
        method, _, _ = name.partition(";")
        scores_by_method[method].append(result["scores"])
    path.write_bytes(trade_off(scores_by_method, perception_floor).png)
