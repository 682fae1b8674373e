"""Trains the real SmolVLM with the remedies of the LSC paper, and diagnoses each on six-shot episodes.

The design was fixed on `bongard:validation`, before any test episode was scored.

- The model reads tiles of 256 pixels, and trains as the recipe `lsc-smolvlm-pooled` says.
- Each test has 1,000 episodes on 240 new images: `held-out` with concepts that no training episode has, and `taught`
  with those of the training.
- There are two primary comparisons, each by a paired test at the 2.5% level. On held-out concepts, LoRA's generative
  accuracy is compared with the untouched model's. On taught ones, it is compared with the ceiling.
- The untouched model gets its chat template, the question and all of an image's tokens, since it has never seen a bare
  prompt. The control that has LoRA's inputs and training is `shuffled`.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

import frism_jax
from benchmarks.smolvlm import cpu_precision, smolvlm_at_resolution, train_once
from benchmarks.tables import print_header, print_row
from conversion.record import RECORD_FILE
from frism_jax.cli.running import running
from frism_jax.methods.lsc.verdicts import MEASURES, compare
from frism_jax.recipes import read_recipe
from frism_jax.report.evaluation import format_difference
from frism_jax.report.page import format_estimate

_RECIPE = "lsc-smolvlm-pooled"
_TILE_SIDE = 256
_UNTOUCHED = "untouched"
_DRILLS, _CONCEPTS = read_recipe(_RECIPE)["stages"]
_ARMS: dict[str, dict[str, Any]] = {
    "shuffled": {"shuffle_labels": True},
    "lora": {},
    "drills": {"stages": [_DRILLS]},
    "combined": {"stages": [_DRILLS, _CONCEPTS | {"contrastive": 0.4, "centroid": "tokens"}]},
    # Episodes with a postfix share no tokens, and take five times as long. So this arm has a tenth as many.
    "postfix": {
        "llm_tuning": "frozen",
        "as_adapter": False,
        "postfix": 8,
        "queries": 2,
        "batch_size": 16,
        "stages": [{"episodes": 1344, "learning_rate": 1e-2, "hold": 0.3}],
    },
}
"""The recipe keys that each arm of the experiment changes."""
_TESTS = {"held-out": "bongard:test", "taught": "bongard:test_taught", "validation": "bongard:validation"}
_COLUMNS = (
    *("Test", "Model", *MEASURES),
    *("Less the untouched's", "Less the shuffled's", "Less the ceiling", "cat_2, cat_1, neither", "Verdict"),
)


def _read_outcomes(diagnosis: Path) -> dict[str, Any]:
    """Returns each episode's outcome in the folder of a diagnosis, by the episode's origin."""
    rows = map(json.loads, (diagnosis / "episodes.jsonl").read_text(encoding="utf-8").splitlines())
    return {row["origin"]: row for row in rows}


def _gain(diagnosis: Path, baseline: Path) -> str:
    """Returns the paired difference in generative accuracy, on the episodes that both diagnoses have."""
    if diagnosis == baseline or not (baseline / RECORD_FILE).exists():
        return ""
    ours, theirs = _read_outcomes(diagnosis), _read_outcomes(baseline)
    origins = [origin for origin in ours if origin in theirs]
    first, second = ([outcomes[origin]["generative"] for origin in origins] for outcomes in (ours, theirs))
    return format_difference(compare(first, second, [ours[origin]["group"] for origin in origins]))


def _cells(result: Mapping[str, Any], gains: Sequence[str]) -> list[str]:
    """Returns the cells after the first two of `_COLUMNS`, from a result of `frism_jax.diagnose`."""
    accuracies = [format_estimate(result["intervals"][measure], ".1f", 100) for measure in MEASURES]
    against_ceiling = format_difference(result["against_ceiling"]["generative"])
    answer_counts = "{positive}, {negative}, {none}".format(**result["answers"])
    return [*accuracies, *gains, against_ceiling, answer_counts, result["verdict"]]


def main(
    work: Path,
    arms: str = ",".join([_UNTOUCHED, *_ARMS]),
    tests: str = "held-out,taught",
    episodes: int = 1000,
    seed: int = 0,
    cache_dir: Path | None = None,
) -> None:
    """Trains each arm with SEED, and diagnoses it on each test. A rerun resumes.

    A test is held-out, taught or validation, or a folder of episodes such as Bongard-RWR's `dataset`.
    """
    cache_dir = cache_dir or work.parent / "cache"
    with running(str(cache_dir)) as stdout, contextlib.redirect_stdout(stdout):
        precision = cpu_precision()
        shared_keys: dict[str, Any] = {"episodes": episodes, "split_images": False, "compute_dtype": precision}
        untouched = smolvlm_at_resolution(_TILE_SIDE, work.parent)
        print_header(_COLUMNS)
        for arm in arms.split(","):
            name, model = arm, untouched
            if arm != _UNTOUCHED:
                name = f"{arm}-{seed}"
                keys = {"vlm": untouched, "seed": seed, "compute_dtype": precision, **_ARMS[arm]}
                model = train_once(_RECIPE, work / name, cache_dir, **keys)
            for test in tests.split(","):
                folder = work / "diagnoses" / Path(test).name
                data = _TESTS.get(test, test)
                # A diagnosis is always made again, from cached replies, so that no row can be stale.
                result = frism_jax.diagnose(
                    model, out=folder / name, data=data, overwrite=True, cache_dir=cache_dir, **shared_keys
                )
                gains = [_gain(folder / name, folder / baseline) for baseline in (_UNTOUCHED, f"shuffled-{seed}")]
                print_row([folder.name, name, *_cells(result, gains)])


if __name__ == "__main__":
    typer.run(main)
