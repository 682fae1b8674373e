"""`frism eval`: a model's scores on benchmarks, alone or against another's."""

import dataclasses
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion import hosts
from conversion.adapter import locate_runnable
from conversion.errors import InputError
from conversion.output import RECORD_FILE, REPORT_FILE, Output, read_record, write_record
from conversion.source import Source, locate
from conversion.tokens import thinking_tokens
from frism_jax import progress
from frism_jax.cache import Cache, digest
from frism_jax.data.example import Example, image_paths
from frism_jax.data.questions import read_questions
from frism_jax.evaluate import groups, saving, scores
from frism_jax.evaluate.scores import Prediction
from frism_jax.evaluate.sitting import Examiner, Paper
from frism_jax.models.chat import Chat, generation_settings
from frism_jax.models.loading import identify, open_checkpoint
from frism_jax.models.placement import place
from frism_jax.models.settings import decoding
from frism_jax.recipes import EvalRecipe, GenerateRecipe, make_recipe
from frism_jax.recipes.benchmarks import BENCHMARK_KEYS, read_benchmarks
from frism_jax.report.evaluation import evaluation_page

Name = str | os.PathLike[str]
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
    began, shared = time.monotonic(), {key: value for key, value in keys.items() if key in BENCHMARK_KEYS}
    with progress.kept_warnings() as warnings:
        settings = make_recipe(EvalRecipe, {key: value for key, value in keys.items() if key not in shared})
        benchmarks, cache = read_benchmarks(benchmark or {}, shared), Cache(cache_dir)
        output = None if out is None else Output(out, overwrite=overwrite, together=True)
        sources = hosts.in_step(lambda: [locate_runnable(name) for name in (model, against) if name is not None])
        cache.check_shared()
        papers = [Paper(own, read_questions(own)) for own in benchmarks]
        if output:
            output.protect([cache.root, *(home for source in sources for home in source.homes), *input_files(papers)])
        candidates = [Candidate(source, settings, examples_of(papers), donors_of(source)) for source in sources]
        sat = [_sit(candidate, papers, cache) for candidate in candidates]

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
        result |= {"warnings": warnings, "seconds": round(time.monotonic() - began, 1)}
        if output:
            result |= {"out": str(output.path), "report": str(output.path / REPORT_FILE)}
            with output.writing() as folder:
                if hosts.is_leader():
                    _write(folder, sources, sat, result)
                    recipe = dataclasses.asdict(settings) | {"benchmarks": [*map(dataclasses.asdict, benchmarks)]}
                    inputs = dict(zip(("model", "against"), (source.pinned for source in sources), strict=False))
                    write_record(folder, "eval", recipe=recipe, inputs=inputs, result=result)
    return result


def warn_of_cuts(summary: Mapping[str, Any], what: str, key: str) -> None:
    if summary["truncated"] > _MANY_TRUNCATED * summary["replies"]:
        progress.warn(f"{summary['truncated']} of {summary['replies']} {what} were cut. Raise {key}.")


class Candidate:
    """A model that is known to run and to take every question. Its weights are not read yet."""

    def __init__(
        self, source: Source, settings: EvalRecipe, examples: Sequence[Example], donors: Iterable[str], *batch: int
    ) -> None:
        """`batch` is the size and the parts of a training batch, if the mesh is to suit one."""
        family, config = identify(source)
        self.source, self._settings, self._placement = source, settings, place(settings, config, *batch)
        self._chat = Chat(source, family, config, settings.system)
        for example in examples:
            self._chat.check(example)
        asked = digest([(example.question, example.group) for example in examples])
        hosts.check_same(**dataclasses.asdict(settings), model=source.pinned, questions=asked)
        greedy = GenerateRecipe(sample=False, repetition_penalty=settings.repetition_penalty)
        self._rules = decoding(generation_settings(source), greedy, source.name)
        self._thinking = {} if settings.think_end is not None else _donors_tags(donors)
        self._thinking |= thinking_tokens(source)
        self._thinking |= {} if settings.think_end is None else {settings.think_end: "</think>"}

    def examiner(self, cache: Cache) -> Examiner:
        model = self._placement.load(open_checkpoint(self.source))
        return Examiner(model, self._chat, self._rules, self._thinking, self._settings, cache)


def examples_of(papers: Sequence[Paper]) -> list[Example]:
    return [question.example for paper in papers for question in paper.questions]


def donors_of(source: Source) -> list[str]:
    records = [read_record(home) for home in source.homes if (home / RECORD_FILE).is_file()]
    return [name for own in records if own.get("command") == "merge" for name in own.get("recipe", {}).get("donor", ())]


def _donors_tags(donors: Iterable[str]) -> dict[int, str]:
    """A merged model thinks in its donor's ids."""
    tags: dict[int, str] = {}
    for donor in donors:
        try:
            tags |= thinking_tokens(locate(donor, adapters=True))
        except InputError:
            progress.warn(f"The donor {donor} is not at hand. If its thinking ends with a token, set think_end to it.")
    return tags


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


def _write(folder: Path, sources: Sequence[Source], sat: Sequence[Predictions], result: Mapping[str, Any]) -> None:
    for prefix, source, predictions in zip(("", "against-"), sources, sat, strict=False):
        saving.write_predictions(folder / f"{prefix}predictions.jsonl", predictions)
        for name, own in predictions.items():
            saving.write_for_vlmevalkit(folder / "vlmevalkit", prefix + Path(source.label).name, name, own)
    (folder / REPORT_FILE).write_text(evaluation_page(result, *map(pooled, sat)), encoding="utf-8")
