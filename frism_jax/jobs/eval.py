"""`frism eval`: a model's scores on benchmarks, alone or against another's."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion import storage
from conversion.errors import InputError
from conversion.output import REPORT_FILE
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.example import Example, image_paths
from frism_jax.data.questions import Question, read_questions
from frism_jax.evaluate import groups, metrics, saving
from frism_jax.evaluate.metrics import Prediction
from frism_jax.evaluate.replies import read_replies, score_replies
from frism_jax.evaluate.runner import BenchmarkData
from frism_jax.jobs.candidates import Candidate, Measurement, Name
from frism_jax.recipes import EvalRecipe, make_recipe
from frism_jax.recipes.benchmarks import BENCHMARK_KEYS, read_benchmarks
from frism_jax.report.evaluation import evaluation_page

Predictions = dict[str, list[Prediction]]
_MANY_TRUNCATED = 0.05
_FIRST_ROWS = 3


def eval(
    model: Name | None = None,
    *,
    predictions: Name | None = None,
    benchmark: Name | Sequence[Name] = (),
    against: Name | None = None,
    out: Name | None = None,
    overwrite: bool = False,
    cache_dir: Name | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Returns what `frism eval --json` prints.

    Args:
        model: The model to ask.
        predictions: A file of saved replies, to score in place of a model.
        benchmark: Recipes, or the names of shipped ones. Without any, the key `data` names the questions.
        against: A model to compare with, question by question. With `predictions`, another file of replies.
        out: A folder for the report and every prediction.
        **keys: docs/evaluation.md lists them.
    """
    shared = {key: value for key, value in keys.items() if key in BENCHMARK_KEYS}
    with progress.kept_warnings() as warnings:
        settings = make_recipe(EvalRecipe, {key: value for key, value in keys.items() if key not in shared})
        _check_one_source(model, predictions, settings)
        benchmarks = read_benchmarks(benchmark or {}, shared)
        run = Measurement(model, None if model is None else against, out, overwrite, cache_dir)
        papers = [BenchmarkData(entry, read_questions(entry, need_images=model is not None)) for entry in benchmarks]
        if model is None:
            files = [storage.as_path(name) for name in (predictions, against) if name is not None]
            run.protect([*files, *input_files(papers)])
            labels = [str(path) for path in files]
            scored = [_score_file(path, papers) for path in files]
        else:
            candidates = run.candidates(settings, examples_of(papers), input_files(papers))
            labels = [source.label for source in run.sources]
            scored = [_sit(candidate, papers, run.cache) for candidate in candidates]

        result = _result(labels, scored)
        for paper in papers:
            result["benchmarks"][paper.benchmark.name]["first_rows"] = _first_rows(paper.questions)
        if model is not None:
            warn_of_cuts(result, "replies", "--max-new-tokens")
        recipe = dataclasses.asdict(settings) | {"benchmarks": [*map(dataclasses.asdict, benchmarks)]}
        return run.finish("eval", recipe, result | {"warnings": warnings}, functools.partial(_write, labels, scored))


def _check_one_source(model: Name | None, predictions: Name | None, settings: EvalRecipe) -> None:
    if model is None and predictions is None:
        raise InputError("There is nothing to score. Name a model, or pass --predictions with a file of saved replies.")
    if model is not None and predictions is not None:
        raise InputError("--predictions scores saved replies, and runs no model. Leave out one of the two.")
    model_keys = [key for key, value in dataclasses.asdict(settings).items() if value is not None]
    if model is None and model_keys:
        raise InputError(f"{model_keys[0]} sets how a model is run, and --predictions runs none. Leave it out.")


def _score_file(path: Path, papers: Sequence[BenchmarkData]) -> Predictions:
    replies = read_replies(path)
    return {
        paper.benchmark.name or "": score_replies(path, replies, paper.benchmark, paper.questions, len(papers) == 1)
        for paper in papers
    }


def _result(labels: Sequence[str], scored: Sequence[Predictions]) -> dict[str, Any]:
    """Returns the first model's scores and, if there is a second model, its scores and the differences."""
    result = {"model": labels[0], **_scored(scored[0])}
    if len(scored) == 1:
        return result
    first, second = scored
    result["against"] = {"model": labels[1], **_scored(second)}
    result["difference"] = _compared(pooled(first), pooled(second))
    for name, part in result["benchmarks"].items():
        part["difference"] = metrics.difference(first[name], second[name])
        changes = groups.group_differences(first[name], second[name])
        for score, change in zip(part["group_scores"], changes, strict=True):
            score["difference"] = change
    return result


def _first_rows(questions: Sequence[Question]) -> list[dict[str, Any]]:
    """Returns the first questions as they were read. A shifted column cannot be detected, but a person can see it."""
    return [
        {
            "id": question.id,
            "images": len(question.example.images),
            "question": question.example.question,
            "right": list(dict.fromkeys(question.answers)),
            "kind": question.kind,
            "category": question.category,
        }
        for question in questions[:_FIRST_ROWS]
    ]


def warn_of_cuts(summary: Mapping[str, Any], what: str, key: str) -> None:
    if summary["truncated"] > _MANY_TRUNCATED * summary["replies"]:
        progress.warn(f"{summary['truncated']} of {summary['replies']} {what} were cut. Raise {key}.")


def examples_of(papers: Sequence[BenchmarkData]) -> list[Example]:
    return [question.example for paper in papers for question in paper.questions]


def input_files(papers: Sequence[BenchmarkData]) -> list[Path]:
    """Returns the data files and images that an output must not replace."""
    names = [name for paper in papers for name in (paper.benchmark.data, paper.benchmark.validation) if name]
    return [*(path for path in map(storage.as_path, names) if path.exists()), *image_paths(examples_of(papers))]


def _sit(candidate: Candidate, papers: Sequence[BenchmarkData], cache: Cache) -> Predictions:
    examiner = candidate.examiner(cache)
    return {paper.benchmark.name or "": examiner.sit(paper, Path(candidate.source.label).name) for paper in papers}


def pooled(predictions: Mapping[str, Sequence[Prediction]]) -> list[Prediction]:
    return [prediction for part in predictions.values() for prediction in part]


def _scored(predictions: Predictions) -> dict[str, Any]:
    each = {
        name: metrics.summary(part)
        | {"categories": metrics.by_category(part), "group_scores": groups.group_scores(part)}
        for name, part in predictions.items()
    }
    whole = next(iter(each.values())) if len(each) == 1 else metrics.summary(pooled(predictions))
    return whole | {"benchmarks": each}


def _compared(first: Sequence[Prediction], second: Sequence[Prediction]) -> dict[str, Any]:
    changes = metrics.changed(first, second).items()
    named = {f"{side}_examples": [ours.question.example.origin for ours, _ in pairs] for side, pairs in changes}
    return metrics.difference(first, second) | named


def _write(labels: Sequence[str], scored: Sequence[Predictions], folder: Path, result: Mapping[str, Any]) -> None:
    for prefix, label, predictions in zip(("", "against-"), labels, scored, strict=False):
        saving.write_predictions(folder / f"{prefix}predictions.jsonl", predictions)
        for name, part in predictions.items():
            saving.write_for_vlmevalkit(folder / "vlmevalkit", prefix + Path(label).name, name, part)
    (folder / REPORT_FILE).write_text(evaluation_page(result, *map(pooled, scored)), encoding="utf-8")
