"""`frism diagnose`: does a model fail to see, or fail to reason?"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion import storage
from conversion.output import REPORT_FILE
from frism_jax import progress
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.episodes import LABELS
from frism_jax.data.example import image_paths
from frism_jax.jobs.candidates import Measurement, Name
from frism_jax.methods.lsc import verdicts
from frism_jax.methods.lsc.probing import Outcome, probe
from frism_jax.methods.lsc.report import VERDICTS, diagnosis_page
from frism_jax.recipes import DiagnoseRecipe, make_recipe

_MANY_UNANSWERED, _UNBALANCED = 0.05, 0.1


def diagnose(
    model: Name,
    *,
    against: Name | None = None,
    out: Name | None = None,
    overwrite: bool = False,
    cache_dir: Name | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Returns what `frism diagnose --json` prints.

    Args:
        against: A model to compare with, on the same episodes.
        out: A folder for the report and every episode's outcome.
        **keys: `data` names the episodes. docs/diagnose.md lists the others.
    """
    with progress.kept_warnings() as warnings:
        settings, run = make_recipe(DiagnoseRecipe, keys), Measurement(model, against, out, overwrite, cache_dir)
        episodes = read_episodes(settings, settings.seed)
        examples = [episode.example(settings, settings.step_by_step) for episode in episodes]
        if verdicts.are_too_few(groups := [episode.group for episode in episodes]):
            progress.warn(f"{VERDICTS['too_few']} These are {len(groups)} in {len(set(groups))}.")
        if abs((share := sum(episode.is_positive for episode in episodes) / len(episodes)) - 0.5) > _UNBALANCED:
            progress.warn(f"{share:.0%} of the queries are positive, so a constant answer can score well above 50%.")
        files = [*filter(Path.exists, [storage.as_path(settings.data or "")]), *image_paths(examples)]
        candidates = run.candidates(settings, examples, files)
        probed = [probe(own.examiner(run.cache), episodes, settings, Path(own.source.label).name) for own in candidates]

        result, *other = (_summary(source.label, own) for source, own in zip(run.sources, probed, strict=True))
        if other:
            result |= {"against": other[0], "difference": verdicts.differences(*probed)}
        recipe = dataclasses.asdict(settings)
        return run.finish("diagnose", recipe, result | {"warnings": warnings}, functools.partial(_write, probed))


def _write(probed: Sequence[Sequence[Outcome]], folder: Path, result: Mapping[str, Any]) -> None:
    for prefix, own in zip(("", "against-"), probed, strict=False):
        (folder / f"{prefix}episodes.jsonl").write_text("".join(map(_line, own)), encoding="utf-8")
    (folder / REPORT_FILE).write_text(diagnosis_page(result, probed), encoding="utf-8")


def _summary(name: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    found = verdicts.summary(outcomes)
    if found["constant_answer"]:
        label = LABELS[found["answers"]["positive"] > found["answers"]["negative"]]
        progress.warn(f"{name} gives a constant answer, {label}, so its generative accuracy only counts the labels.")
    if (silent := found["answers"]["none"]) > _MANY_UNANSWERED * found["n"]:
        cut = f" {found['truncated']} of them were cut: raise --max-new-tokens." * bool(found["truncated"])
        progress.warn(f"{silent} of the {found['n']} replies of {name} name no one label, and count as wrong.{cut}")
    return {"model": name, **found}


def _line(own: Outcome) -> str:
    about = {key: getattr(own.episode, key) for key in ("origin", "concept", "category")}
    said = {"label": LABELS[own.episode.is_positive], "reply": own.reply, "answer": LABELS.get(own.answer)}  # type: ignore[arg-type]
    return json.dumps(about | said | own.right | {"margins": own.margins}) + "\n"
