"""`frism diagnose`: does a model fail to see, or fail to reason?"""

import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conversion import hosts
from conversion.adapter import locate_runnable
from conversion.output import REPORT_FILE, Output, write_record
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.episodes import LABELS
from frism_jax.data.example import image_paths
from frism_jax.evaluate import separability
from frism_jax.evaluate.probing import Outcome, probe
from frism_jax.jobs.eval import Candidate, Name, donors_of
from frism_jax.recipes import DiagnoseRecipe, make_recipe
from frism_jax.report.diagnosis import VERDICTS, diagnosis_page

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
    began = time.monotonic()
    with progress.kept_warnings() as warnings:
        settings, cache = make_recipe(DiagnoseRecipe, keys), Cache(cache_dir)
        output = None if out is None else Output(out, overwrite=overwrite, together=True)
        sources = hosts.in_step(lambda: [locate_runnable(name) for name in (model, against) if name is not None])
        cache.check_shared()
        episodes = read_episodes(settings, settings.seed)
        examples = [episode.example(settings, settings.step_by_step) for episode in episodes]
        if output:
            output.protect([cache.root, *(home for source in sources for home in source.homes)])
            output.protect([*filter(Path.exists, [Path(settings.data or "")]), *image_paths(examples)])
        if separability.are_too_few(groups := [episode.group for episode in episodes]):
            progress.warn(f"{VERDICTS['too_few']} These are {len(groups)} in {len(set(groups))}.")
        if abs((share := sum(episode.is_positive for episode in episodes) / len(episodes)) - 0.5) > _UNBALANCED:
            progress.warn(f"{share:.0%} of the queries are positive, so a constant answer can score well above 50%.")
        candidates = [Candidate(source, settings, examples, donors_of(source)) for source in sources]
        probed = [probe(own.examiner(cache), episodes, settings, Path(own.source.label).name) for own in candidates]

        result, *other = (_summary(source.label, own) for source, own in zip(sources, probed, strict=True))
        if other:
            result |= {"against": other[0], "difference": separability.differences(*probed)}
        result |= {"warnings": warnings, "seconds": round(time.monotonic() - began, 1)}
        if output:
            result |= {"out": str(output.path), "report": str(output.path / REPORT_FILE)}
            with output.writing() as folder:
                if hosts.is_leader():
                    for prefix, own in zip(("", "against-"), probed, strict=False):
                        (folder / f"{prefix}episodes.jsonl").write_text("".join(map(_line, own)), encoding="utf-8")
                    (folder / REPORT_FILE).write_text(diagnosis_page(result, probed), encoding="utf-8")
                    inputs = dict(zip(("model", "against"), (source.pinned for source in sources), strict=False))
                    write_record(folder, "diagnose", recipe=dataclasses.asdict(settings), inputs=inputs, result=result)
    return result


def _summary(name: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    found = separability.summary(outcomes)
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
