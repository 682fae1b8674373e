"""`frism eval`: a model's scores on benchmarks, alone or against another's."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion.output import REPORT_FILE
from conversion.source import Source
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.example import Example, image_paths
from frism_jax.data.questions import read_questions
from frism_jax.evaluate import groups, saving, scores
from frism_jax.evaluate.scores import Prediction
from frism_jax.evaluate.sitting import Paper
from frism_jax.jobs.candidates import Candidate, Measurement, Name
from frism_jax.recipes import EvalRecipe, make_recipe
from frism_jax.recipes.benchmarks import BENCHMARK_KEYS, read_benchmarks
from frism_jax.report.evaluation import evaluation_page

Predictions = dict[str, list[Prediction]]
_MANY_TRUNCATED = 0.05


def eval(
    model: Name,
    *,
    benchmark: Name | Sequence[Name] = (),
    against: Name | None = None,
    out: Name | None = None,
    overwrite: bool = False,
    cache_dir: Name | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Returns what `frism eval --json` prints.

    Args:
        benchmark: Recipes, or the names of shipped ones. Without any, the key `data` names the questions.
        against: A model to compare with, question by question.
        out: A folder for the report and every prediction.
        **keys: docs/evaluation.md lists them.
    """
    shared = {key: value for key, value in keys.items() if key in BENCHMARK_KEYS}
    with progress.kept_warnings() as warnings:
        settings = make_recipe(EvalRecipe, {key: value for key, value in keys.items() if key not in shared})
        benchmarks, run = (
            read_benchmarks(benchmark or {}, shared),
            Measurement(model, against, out, overwrite, cache_dir),
        )
        papers, sources = [Paper(own, read_questions(own)) for own in benchmarks], run.sources
        sat = [
            _sit(own, papers, run.cache) for own in run.candidates(settings, examples_of(papers), input_files(papers))
        ]

        result = {"model": sources[0].label, **_scored(sat[0])}
        if against is not None:
            result["against"] = {"model": sources[1].label, **_scored(sat[1])}
            result["difference"] = _compared(pooled(sat[0]), pooled(sat[1]))
            for name, own in result["benchmarks"].items():
                own["difference"] = scores.difference(sat[0][name], sat[1][name])
                changes = groups.group_differences(sat[0][name], sat[1][name])
                for score, change in zip(own["group_scores"], changes, strict=True):
                    score["difference"] = change
        warn_of_cuts(result, "replies", "--max-new-tokens")
        recipe = dataclasses.asdict(settings) | {"benchmarks": [*map(dataclasses.asdict, benchmarks)]}
        return run.finish("eval", recipe, result | {"warnings": warnings}, functools.partial(_write, sources, sat))


def warn_of_cuts(summary: Mapping[str, Any], what: str, key: str) -> None:
    if summary["truncated"] > _MANY_TRUNCATED * summary["replies"]:
        progress.warn(f"{summary['truncated']} of {summary['replies']} {what} were cut. Raise {key}.")


def examples_of(papers: Sequence[Paper]) -> list[Example]:
    return [question.example for paper in papers for question in paper.questions]


def input_files(papers: Sequence[Paper]) -> list[Path]:
    named = (Path(name) for paper in papers for name in (paper.benchmark.data, paper.benchmark.validation) if name)
    return [*filter(Path.exists, named), *image_paths(examples_of(papers))]


def _sit(candidate: Candidate, papers: Sequence[Paper], cache: Cache) -> Predictions:
    examiner = candidate.examiner(cache)
    return {paper.benchmark.name or "": examiner.sit(paper, Path(candidate.source.label).name) for paper in papers}


def pooled(predictions: Mapping[str, Sequence[Prediction]]) -> list[Prediction]:
    return [prediction for own in predictions.values() for prediction in own]


def _scored(predictions: Predictions) -> dict[str, Any]:
    each = {
        name: scores.summary(own) | {"categories": scores.by_category(own), "group_scores": groups.group_scores(own)}
        for name, own in predictions.items()
    }
    whole = next(iter(each.values())) if len(each) == 1 else scores.summary(pooled(predictions))
    return whole | {"benchmarks": each}


def _compared(first: Sequence[Prediction], second: Sequence[Prediction]) -> dict[str, Any]:
    changes = scores.changed(first, second).items()
    named = {f"{side}_examples": [ours.question.example.origin for ours, _ in pairs] for side, pairs in changes}
    return scores.difference(first, second) | named


def _write(sources: Sequence[Source], sat: Sequence[Predictions], folder: Path, result: Mapping[str, Any]) -> None:
    for prefix, source, predictions in zip(("", "against-"), sources, sat, strict=False):
        saving.write_predictions(folder / f"{prefix}predictions.jsonl", predictions)
        for name, own in predictions.items():
            saving.write_for_vlmevalkit(folder / "vlmevalkit", prefix + Path(source.label).name, name, own)
    (folder / REPORT_FILE).write_text(evaluation_page(result, *map(pooled, sat)), encoding="utf-8")
