"""Trains the real SmolVLM with the remedies of the LSC paper, and diagnoses each on episodes of held-out concepts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

import frism_jax
from benchmarks.smolvlm import FULL_TILE_SIDE, smolvlm_at_resolution, train_once
from benchmarks.tables import print_table
from frism_jax.cli.running import running
from frism_jax.methods.lsc.verdicts import MEASURES
from frism_jax.recipes import parse_setting, read_recipe
from frism_jax.report.evaluation import format_difference
from frism_jax.report.page import format_estimate

_RECIPE = "lsc-smolvlm-drills"
_ARMS: dict[str, dict[str, Any]] = {
    "postfix": {"llm_tuning": "frozen", "postfix": 16, "contrastive": 0, "as_adapter": False, "learning_rate": 1e-2},
    "copies": {"stages": read_recipe(_RECIPE)["stages"][:1]},
    "lora": {"contrastive": 0},
    "combined": {},
}
"""The recipe keys that each arm of the experiment changes."""
_DIAGNOSIS_KEYS = ("shots", "layout", "query_first", "split_images", "compute_dtype")
"""The keys of the training recipe that the diagnosis uses too."""
_COLUMNS = (
    "Model",
    *MEASURES,
    "Generative less the untouched's",
    "Less the ceiling",
    "cat_2, cat_1, neither",
    "Verdict",
)
"""No arm trains the vision tower, so all models have the same linear separability ceiling."""


def _cells(name: str, result: Mapping[str, Any]) -> list[str]:
    """Returns the cells for `_COLUMNS`, from a result of `frism_jax.diagnose`."""
    accuracies = [format_estimate(result["intervals"][measure], ".1f", 100) for measure in MEASURES]
    against_untouched = format_difference(result["difference"]["generative"]) if "difference" in result else ""
    against_ceiling = format_difference(result["against_ceiling"]["generative"])
    answer_counts = "{positive}, {negative}, {none}".format(**result["answers"])
    return [name, *accuracies, against_untouched, against_ceiling, answer_counts, result["verdict"]]


def main(
    work: Path,
    arms: str = ",".join(_ARMS),
    split: str = "test",
    episodes: int = 200,
    side: int = FULL_TILE_SIDE,
    key: list[str] | None = None,
) -> None:
    """Trains each arm, and diagnoses it beside the untouched model. A rerun resumes.

    Each KEY, as name=value, overrides the recipe. Try settings with --split validation, each in a separate WORK.
    """
    overrides = dict(parse_setting(setting) for setting in key or [])
    cache_dir = work.parent / "cache"
    recipe = read_recipe(_RECIPE) | overrides
    diagnosis_keys = {name: value for name, value in recipe.items() if name in _DIAGNOSIS_KEYS}
    diagnosis_keys |= {"data": f"bongard:{split}", "episodes": episodes, "cache_dir": cache_dir}

    with running(str(cache_dir)):
        untouched = smolvlm_at_resolution(side, work.parent)
        results = {"untouched": frism_jax.diagnose(untouched, **diagnosis_keys)}
        for arm in arms.split(","):
            if not arm:  # An empty --arms diagnoses the untouched model alone.
                continue
            model = train_once(_RECIPE, work / arm, cache_dir, vlm=untouched, **(overrides | _ARMS[arm]))
            out = work / f"{arm}-{split}"
            results[arm] = frism_jax.diagnose(model, against=untouched, out=out, overwrite=True, **diagnosis_keys)

    print_table(_COLUMNS, [_cells(name, result) for name, result in results.items()])


if __name__ == "__main__":
    typer.run(main)
