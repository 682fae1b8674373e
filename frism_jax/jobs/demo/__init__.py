"""`frism demo`: teach a small LLM arithmetic, merge it into a small VLM in several ways, and compare."""

import dataclasses
import functools
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

from conversion.output import REPORT_FILE, Output
from conversion.private import private_folder
from conversion.reader import Checkpoint
from conversion.record import write_record
from conversion.source import locate
from conversion.storage import require_local
from frism_jax import progress, stats
from frism_jax.api import load
from frism_jax.cache import Cache
from frism_jax.data.arithmetic import problems
from frism_jax.jobs.demo.donor import make_donor
from frism_jax.jobs.demo.scoring import IMAGES, MAX_NEW_TOKENS, Exam, Scores
from frism_jax.jobs.merge import merge
from frism_jax.jobs.merge.examples import BUILT_IN
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.config_checks import check_configs
from frism_jax.merging.export import export_merge, stored_bytes
from frism_jax.merging.streaming import StreamingMerger
from frism_jax.methods.loading import load_model
from frism_jax.methods.plain import plain_method
from frism_jax.models.loading import identify
from frism_jax.models.model import Model
from frism_jax.processing.chat import Chat
from frism_jax.recipes import DemoRecipe, MergeRecipe, make_recipe
from frism_jax.report.demo import demo_page

CAVEAT = (
    "This is a small stand-in for the paper's experiment, not a reproduction of it: the models are small, the "
    "donor was taught one skill by this program, and the images are generated. It uses one seed."
)
_VLM = "The VLM"
_FRISM = {"frism": "FRISM as published", "frism-donor-objective": "FRISM with the donor objective"}
_SKILL = "image_arithmetic"


def demo(
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Writes the donor, both FRISM merges and a report to `out`, and returns what `frism demo --json` prints."""
    began = time.monotonic()
    settings, cache, output = (
        make_recipe(DemoRecipe, keys),
        Cache(cache_dir),
        Output(out, overwrite=overwrite),
    )
    sources = locate(settings.vlm), locate(settings.base)
    output.protect([cache.root], "the cache")
    output.protect(source.home for source in sources)
    require_local(output.path, "The demo's output")
    require_local(cache.root, "The demo's cache")
    check_configs(sources[0], [sources[1]])
    chat = Chat(sources[0], *identify(sources[0]))
    vlm, base = (Checkpoint(source) for source in sources)
    progress.log.info("%s Each step is cached in %s.", CAVEAT, cache.root)

    with output.writing(len(_FRISM) * stored_bytes(vlm) + stored_bytes(base)) as folder:
        donor = Checkpoint(locate(make_donor(base, settings.donor_steps, settings.seed, cache)))
        merges = {name: _merge(name, settings, vlm, donor, base, cache) for name in _FRISM}
        model = load_model(vlm)
        exam = Exam(model, chat, settings, cache)
        scores = {_VLM: exam.score(_VLM, vlm.fingerprint, lambda: model)}
        alignment = Alignment(vlm, [(donor, base)])
        for scale in settings.scales:
            label, key = (
                f"Task arithmetic {scale:g}",
                (vlm.fingerprint, donor.fingerprint, base.fingerprint, scale),
            )
            scores[label] = exam.score(label, key, functools.partial(_task_arithmetic, model, alignment, scale))
        for name, path in merges.items():
            weights = Checkpoint(locate(path)).fingerprint
            scores[_FRISM[name]] = exam.score(_FRISM[name], weights, functools.partial(load, path))

        result = {
            "out": str(output.path),
            "report": str(output.path / REPORT_FILE),
            "caveat": CAVEAT,
            "split": settings.split,
            "items": {name: len(measure.examples) for name, measure in exam.measures.items()},
            "rows": [_row(label, row) for label, row in scores.items()],
            "comparison": _compare(scores),
            "seconds": round(time.monotonic() - began, 1),
        }
        for name, path in {"donor": donor.source.folder, **merges}.items():
            shutil.copytree(path, folder / name)
        for name, path in merges.items():
            shutil.copytree(private_folder(path), private_folder(folder / name))
        replies = {label: row.replies[_SKILL] for label, row in scores.items()}
        page = demo_page(result, exam.measures[_SKILL].examples, replies)
        (folder / REPORT_FILE).write_text(page, encoding="utf-8")
        answers = {label: row.replies for label, row in scores.items()}
        inputs = {"vlm": vlm.source.pinned, "base": base.source.pinned}
        write_record(folder, "demo", recipe=dataclasses.asdict(settings), inputs=inputs, result=result, replies=answers)
    return result


def _merge(name: str, settings: DemoRecipe, vlm: Checkpoint, donor: Checkpoint, base: Checkpoint, cache: Cache) -> Path:
    """Runs `frism merge` into the cache, unless it is there."""
    keys = dataclasses.asdict(IMAGES) | {
        key: getattr(settings, key) for key in ("examples", "steps", "learning_rate", "alpha", "seed")
    }
    keys |= {
        "data": BUILT_IN,
        "held_out": 0.15,
        "max_new_tokens": MAX_NEW_TOKENS,
        "batch_size": 3,
        "scale": 1,
        "force": True,  # The demo scores each merge, good or bad.
    }
    questions = []
    if name == "frism-donor-objective":
        keys |= {"alpha": settings.donor_alpha, "beta": settings.beta, "donor_max_new_tokens": MAX_NEW_TOKENS}
        keys |= {"donor_pictured": 0}  # No sum is shown as an image in training.
        questions = [problem.as_text().question for problem in problems("prompts", settings.examples)]
    path = cache.folder("demo-merge", keys, questions, vlm.fingerprint, donor.fingerprint, base.fingerprint)
    if not path.exists():
        if questions:
            keys["donor_prompts"] = donor_prompts = path.with_suffix(".jsonl")
            path.parent.mkdir(parents=True, exist_ok=True)
            donor_prompts.write_text("".join(json.dumps({"question": q}) + "\n" for q in questions), encoding="utf-8")
        progress.log.info("Merging: %s.", _FRISM[name])
        keys |= {"vlm": vlm.source.pinned, "donor": donor.source.pinned, "base": base.source.pinned}
        merge(out=path, cache_dir=cache.root, **keys)
    return path


def _task_arithmetic(vlm: Model, alignment: Alignment, scale: float) -> Model:
    merged = export_merge(
        StreamingMerger(alignment, plain_method(MergeRecipe(method="task_arithmetic"), alignment)), scale
    )
    return vlm.with_tensors(merged, merged.changed)


def _row(label: str, scores: Scores) -> dict[str, Any]:
    measures = {**scores.accuracy, "kl": scores.kl}
    return {"name": label} | {name: dataclasses.asdict(estimate) for name, estimate in measures.items()}


def _compare(scores: dict[str, Scores]) -> dict[str, Any]:
    """The better FRISM against the VLM, and against the task arithmetic that matches its skill."""

    def skill(label: str) -> float:
        return scores[label].accuracy[_SKILL].value

    def against(label: str) -> stats.Paired:
        return stats.paired(scores[best].right[_SKILL], scores[label].right[_SKILL])

    best = max(_FRISM.values(), key=skill)
    plain = [label for label in scores if label != _VLM and label not in _FRISM.values()]
    # The reading that favours the baseline: a scale matches unless it is significantly worse.
    matching = [label for label in plain if skill(label) >= skill(best) or against(label).p_value >= 0.05]
    rival = min(matching, key=lambda label: scores[label].kl.value) if matching else max(plain, key=skill, default=None)
    return {
        "best": best,
        "against_vlm": dataclasses.asdict(against(_VLM)),
        "perception_change": scores[best].accuracy["perception"].value - scores[_VLM].accuracy["perception"].value,
        "rival": rival,
        "rival_matches": bool(matching),
        "kl_ratio": scores[best].kl.value / scores[rival].kl.value if rival and scores[rival].kl.value else None,
    }
