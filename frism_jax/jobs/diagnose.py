"""`frism diagnose` tells whether a model fails to see or fails to reason, by the Linear Separability Ceiling."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from conversion.errors import InputError
from conversion.record import RECORD_FILE, REPORT_FILE, read_record
from conversion.source import Source
from frism_jax import progress
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.episodes import LABELS, Episode
from frism_jax.data.example import image_paths
from frism_jax.jobs.measurement import Measurement
from frism_jax.jobs.preamble import PathLike, existing_paths, start_job
from frism_jax.jobs.runnable import ModelLike
from frism_jax.methods.lsc import verdicts
from frism_jax.methods.lsc.probing import Outcome, probe
from frism_jax.methods.lsc.report import VERDICTS, diagnosis_page
from frism_jax.recipes import DiagnoseRecipe, make_recipe

_MAX_UNANSWERED = 0.05
"""If a larger fraction of the replies names no label, the user is warned."""
_MAX_IMBALANCE = 0.1
"""The user is also warned if the fraction of positive queries is further than this from a half."""
_KEYS_FROM_TRAINING = ("pool_images", "bare_prompt")


def diagnose(
    model: ModelLike,
    *,
    against: ModelLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    cache_dir: PathLike | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Compares the model's answers on episodes with a linear probe, and returns what `frism diagnose --json` prints.

    Args:
        against: A model to compare with, on the same episodes.
        out: A folder for the report and every episode's outcome.
        **keys: `data` names the episodes. docs/recipes.md lists the others.
    """
    with start_job() as job:
        keys = job.name_inputs(keys)
        settings = job.resolve(lambda: make_recipe(DiagnoseRecipe, keys))
        measurement = Measurement(job, model, against, out, overwrite, cache_dir)
        settings_by_model = [_as_trained(settings, keys.keys(), model.source) for model in measurement.models]
        episodes = read_episodes(settings, settings.seed)
        _warn_about_episodes(episodes)
        examples = [episode.example(shown, shown.step_by_step) for shown in settings_by_model for episode in episodes]
        data_files = [*existing_paths([settings.data]), *image_paths(examples)]
        candidates = measurement.candidates(settings, examples, data_files)

        outcomes_by_model = [
            probe(candidate.evaluator(measurement.cache), episodes, shown, candidate.short_label)
            for candidate, shown in zip(candidates, settings_by_model, strict=True)
        ]
        result = _summarize(candidates[0].label, outcomes_by_model[0], settings_by_model[0])
        if len(candidates) > 1:
            result["against"] = _summarize(candidates[1].label, outcomes_by_model[1], settings_by_model[1])
            result["difference"] = verdicts.differences(*outcomes_by_model)
        write = functools.partial(_write_files, outcomes_by_model)
        return measurement.finish("diagnose", dataclasses.asdict(settings), result, write)


def _as_trained(settings: DiagnoseRecipe, given_keys: Set[str], source: Source) -> DiagnoseRecipe:
    """Returns the settings for one model, with the `_KEYS_FROM_TRAINING` that it was trained with and are not given."""
    folders = reversed(source.input_folders)  # An adapter's folder comes before its base's.
    records = [read_record(folder) for folder in folders if (folder / RECORD_FILE).is_file()]
    last_stages = [record["stages"][-1] for record in records if record.get("command") == "train"]
    trained: dict[str, Any] = next((stage for stage in last_stages if stage.get("method") == "lsc"), {})
    adopted: dict[str, Any] = {key: True for key in _KEYS_FROM_TRAINING if trained.get(key) and key not in given_keys}
    if adopted:
        progress.log.info("%s is shown episodes as in its training, with %s.", source.label, " and ".join(adopted))
    shown = dataclasses.replace(settings, **adopted)
    if shown.bare_prompt and shown.system:
        raise InputError("A bare prompt has no chat template, and so no system prompt. Leave system out.")
    return shown


def _warn_about_episodes(episodes: Sequence[Episode]) -> None:
    """Warns if the episodes are too few for a verdict, or if their labels are unbalanced."""
    groups = [episode.group for episode in episodes]
    if verdicts.are_too_few(groups):
        progress.warn(f"{VERDICTS['too_few']} These are {len(groups)} in {len(set(groups))}.")
    positive_fraction = sum(episode.is_positive for episode in episodes) / len(episodes)
    if abs(positive_fraction - 0.5) > _MAX_IMBALANCE:
        progress.warn(
            f"{positive_fraction:.0%} of the queries are positive, so a constant answer can score well above 50%."
        )


def _summarize(name: str, outcomes: Sequence[Outcome], shown: DiagnoseRecipe) -> dict[str, Any]:
    """Returns one model's part of the result, and warns if its replies make the generative accuracy misleading."""
    summary = verdicts.summary(outcomes)
    answers = summary["answers"]
    if summary["constant_answer"]:
        label = LABELS[answers["positive"] > answers["negative"]]
        progress.warn(f"{name} gives a constant answer, {label}, so its generative accuracy only counts the labels.")
    if answers["none"] > _MAX_UNANSWERED * summary["n"]:
        warning = f"{answers['none']} of the {summary['n']} replies of {name} name no one label, and count as wrong."
        if summary["truncated"]:
            warning += f" {summary['truncated']} of them were cut: raise --max-new-tokens."
        progress.warn(warning)
    return {"model": name, "shown_with": [key for key in _KEYS_FROM_TRAINING if getattr(shown, key)], **summary}


def _write_files(outcomes_by_model: Sequence[Sequence[Outcome]], folder: Path, result: Mapping[str, Any]) -> None:
    for name, outcomes in zip(("episodes.jsonl", "against-episodes.jsonl"), outcomes_by_model, strict=False):
        lines = [json.dumps(_as_row(outcome)) + "\n" for outcome in outcomes]
        (folder / name).write_text("".join(lines), encoding="utf-8")
    (folder / REPORT_FILE).write_text(diagnosis_page(result, outcomes_by_model), encoding="utf-8")


def _as_row(outcome: Outcome) -> dict[str, Any]:
    episode = outcome.episode
    return {
        "origin": episode.origin,
        "concept": episode.concept,
        "category": episode.category,
        "group": episode.group,
        "label": LABELS[episode.is_positive],
        "reply": outcome.reply,
        "answer": None if outcome.answer is None else LABELS[outcome.answer],
        **outcome.correct,
        "margins": outcome.margins,
    }
