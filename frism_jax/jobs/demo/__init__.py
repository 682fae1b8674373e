"""`frism demo`: teaches a small LLM arithmetic, merges it into a small VLM in several ways, and compares the merges."""

import dataclasses
import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conversion.checkpoint import Checkpoint
from conversion.private import private_folder
from conversion.record import REPORT_FILE, write_record
from conversion.source import locate
from conversion.storage import require_local
from frism_jax import progress, stats
from frism_jax.api import load
from frism_jax.cache import digest
from frism_jax.jobs.demo.donor import make_donor
from frism_jax.jobs.demo.merges import FRISM_LABELS, Parents, frism_merges, task_arithmetic
from frism_jax.jobs.demo.scoring import EVAL_SETTINGS, Scorer, Scores
from frism_jax.jobs.measurement import Candidate
from frism_jax.jobs.preamble import PathLike, start_job
from frism_jax.jobs.runnable import RunnableModel
from frism_jax.merging.config_checks import check_configs
from frism_jax.merging.export import stored_bytes
from frism_jax.recipes import DemoRecipe, make_recipe
from frism_jax.report.demo import demo_page

CAVEAT = (
    "This is a small stand-in for the paper's experiment, not a reproduction of it: the models are small, the "
    "donor was taught one skill by this program, and the images are generated. It uses one seed."
)
_VLM_LABEL = "The VLM"
_MAIN_TASK = "image_arithmetic"
_SIGNIFICANCE_LEVEL = 0.05


def demo(*, out: PathLike, overwrite: bool = False, cache_dir: PathLike | None = None, **keys: Any) -> dict[str, Any]:
    """Writes the donor, both FRISM merges and a report to `out`, and returns what `frism demo --json` prints.

    docs/demo.md lists the `keys`.
    """
    with start_job() as job:
        keys = job.name_inputs(keys)
        settings = job.resolve(lambda: make_recipe(DemoRecipe, keys))
        cache = job.open_cache(cache_dir)
        output = job.open_output(out, overwrite, multi_host=False)
        vlm_source = locate(settings.vlm)
        base_source = locate(settings.base)
        output.protect([vlm_source.weights_folder, base_source.weights_folder])
        require_local(output.path, "The demo's output")
        require_local(cache.root, "The demo's cache")
        check_configs(vlm_source, [base_source])
        candidate = Candidate(RunnableModel(vlm_source.pinned), EVAL_SETTINGS)
        vlm = Checkpoint(vlm_source)
        base = Checkpoint(base_source)
        progress.log.info("%s Each step is cached in %s.", CAVEAT, cache.root)

        with output.writing(len(FRISM_LABELS) * stored_bytes(vlm) + stored_bytes(base)) as folder:
            donor_folder = make_donor(base, settings.donor_steps, settings.seed, cache)
            parents = Parents(vlm, Checkpoint(locate(donor_folder)), base)
            merge_folders = frism_merges(parents, settings, cache)
            scorer = Scorer(candidate, settings, cache)
            scores = _score_all(scorer, parents, settings, merge_folders)
            result = {
                "out": str(output.path),
                "report": str(output.path / REPORT_FILE),
                "caveat": CAVEAT,
                "split": settings.split,
                "items": {name: len(task.examples) for name, task in scorer.tasks.items()},
                "rows": [_table_row(label, model_scores) for label, model_scores in scores.items()],
                "comparison": _compare(scores),
                "seconds": job.seconds,
            }

            _copy_models(donor_folder, merge_folders, folder)
            replies = {label: model_scores.replies for label, model_scores in scores.items()}
            shown_replies = {label: by_task[_MAIN_TASK] for label, by_task in replies.items()}
            page = demo_page(result, scorer.tasks[_MAIN_TASK].examples, shown_replies)
            (folder / REPORT_FILE).write_text(page, encoding="utf-8")
            inputs = {"vlm": vlm_source.pinned, "base": base_source.pinned}
            recipe = dataclasses.asdict(settings)
            write_record(folder, "demo", recipe=recipe, inputs=inputs, result=result, replies=replies)
    return result


def _score_all(
    scorer: Scorer, parents: Parents, settings: DemoRecipe, merge_folders: Mapping[str, Path]
) -> dict[str, Scores]:
    """Returns the scores of the VLM, of task arithmetic at each scale and of the FRISM merges, by their labels."""
    scores = {_VLM_LABEL: scorer.score(_VLM_LABEL, scorer.vlm.fingerprint, lambda: scorer.vlm)}
    for scale in settings.scales:
        label = f"Task arithmetic {scale:g}"
        fingerprint = digest(*parents.fingerprints, scale)
        scores[label] = scorer.score(label, fingerprint, functools.partial(task_arithmetic, scorer.vlm, parents, scale))
    for variant, path in merge_folders.items():
        label = FRISM_LABELS[variant]
        fingerprint = Checkpoint(locate(path)).fingerprint
        scores[label] = scorer.score(label, fingerprint, functools.partial(load, path, mesh=scorer.vlm.mesh))
    return scores


def _copy_models(donor_folder: Path, merge_folders: Mapping[str, Path], destination: Path) -> None:
    """Copies the donor and the merges, with their private folders, out of the cache."""
    shutil.copytree(donor_folder, destination / "donor")
    for variant, path in merge_folders.items():
        shutil.copytree(path, destination / variant)
        shutil.copytree(private_folder(path), private_folder(destination / variant))


def _table_row(label: str, scores: Scores) -> dict[str, Any]:
    estimates = {**scores.accuracy, "kl": scores.kl}
    return {"name": label} | {name: dataclasses.asdict(estimate) for name, estimate in estimates.items()}


def _compare(scores: Mapping[str, Scores]) -> dict[str, Any]:
    """Compares the more accurate of the two FRISM merges with the VLM, and with a baseline under the key `rival`.

    Accuracy here is that on sums in an image. The baseline is task arithmetic, at the scale with the lowest KL among
    the scales that match FRISM's accuracy. To favour the baseline, a scale matches unless it is significantly less
    accurate. If no scale matches, the most accurate one is the baseline.
    """

    def accuracy(label: str) -> float:
        return scores[label].accuracy[_MAIN_TASK].value

    def kl(label: str) -> float:
        return scores[label].kl.value

    best = max(FRISM_LABELS.values(), key=accuracy)

    def best_against(label: str) -> stats.PairedTest:
        return stats.mcnemar_test(scores[best].right[_MAIN_TASK], scores[label].right[_MAIN_TASK])

    def matches_best(label: str) -> bool:
        return accuracy(label) >= accuracy(best) or best_against(label).p_value >= _SIGNIFICANCE_LEVEL

    task_arithmetic_labels = [label for label in scores if label != _VLM_LABEL and label not in FRISM_LABELS.values()]
    matching = [label for label in task_arithmetic_labels if matches_best(label)]
    baseline = min(matching, key=kl) if matching else max(task_arithmetic_labels, key=accuracy, default=None)
    perception = {label: scores[label].accuracy["perception"].value for label in (best, _VLM_LABEL)}
    return {
        "best": best,
        "against_vlm": dataclasses.asdict(best_against(_VLM_LABEL)),
        "perception_change": perception[best] - perception[_VLM_LABEL],
        "rival": baseline,
        "rival_matches": bool(matching),
        "kl_ratio": kl(best) / kl(baseline) if baseline and kl(baseline) else None,
    }
