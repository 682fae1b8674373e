"""Compares every merge method, with the same search budget, on one VLM and one donor that the study fine-tunes.

A first search tries four settings of each method. A second one tests the best FRISM setting with two more seeds, and
the strongest other methods at the settings where they show the most skill.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

import frism_jax
from benchmarks.study import items, results, skills
from conversion.checkpoint import Checkpoint
from conversion.record import RECORD_FILE
from conversion.source import locate
from frism_jax.cache import Cache
from frism_jax.cli.running import running
from frism_jax.jobs.demo.donor import BATCH_SIZE, fine_tune_donor
from frism_jax.jobs.search import SEARCH_FILE
from frism_jax.jobs.search.benchmarks import SUITES
from frism_jax.recipes import DemoRecipe, SearchRecipe

Arm = dict[str, Any]
"""An entry of a search's `space`: a name and merge keys, of which those with a list of values are searched."""
Trial = Mapping[str, Any]
"""One setting in a search's result, with its `arm`, its `keys` and its validation `scores`."""

_BASELINE = "Task arithmetic"
_FURTHER_SEEDS = (1, 2)
_RIVAL_COUNT = 3
"""This many other methods are also tested at their most skilled setting, whatever that costs in perception."""


def _method_arms(calibration_data: str, donor_prompts: str, steps: int) -> list[Arm]:
    """Returns the space of the first search, which has four settings for each method."""
    scales = [0.1, 0.25, 0.5, 0.75]
    alphas = [0.25, 0.5, 1, 2]
    frism = {
        "method": "frism",
        "data": calibration_data,
        "steps": steps,
        "batch_size": 3,
        "learning_rate": 0.3,
        "scale": 1,
        "describe": 0,
        "examples": 192,
        "held_out": 0.05,
        "max_new_tokens": 48,
    }
    donor_objective = {"donor_prompts": donor_prompts, "donor_max_new_tokens": 80, "donor_pictured": 0.5, "alpha": 0}
    return [
        {"name": "Linear", "method": "linear", "scale": [0.025, 0.05, 0.1, 0.2]},
        {"name": _BASELINE, "method": "task_arithmetic", "scale": scales},
        {"name": "TIES", "method": "ties", "density": 0.3, "scale": [0.15, 0.3, 0.6, 1]},
        {"name": "DARE", "method": "dare", "density": 0.5, "scale": scales},
        {"name": "IP-Merging", "method": "ip_merging", "ip_top": [0.25, 1], "ip_power": [1, 2]},
        {"name": "FRANK", "method": "frank", "frank_k": [0, 0.05, 0.1, 0.2]},
        {"name": "FRISM as published", **frism, "alpha": alphas},
        {"name": "FRISM, one gate a matrix", **frism, "gating": "matrix", "alpha": alphas},
        {"name": "FRISM, alpha 0", **frism, "alpha": 0, "scale": [0.5, 1, 1.5, 2]},
        {"name": "FRISM with the donor objective", **frism, **donor_objective, "beta": [0.5, 1.5], "scale": [0.6, 1]},
    ]


def _search_once(out: Path, cache_dir: Path, **keys: Any) -> dict[str, Any]:
    """Runs a search that tests the best setting of every arm, unless `out` holds it already. Returns its result."""
    if not (out / RECORD_FILE).exists():
        frism_jax.search(out=out, cache_dir=cache_dir, test_each=True, force=True, **keys)
    return json.loads((out / SEARCH_FILE).read_text())


def _validation_skill(trial: Trial) -> float:
    return trial["scores"]["reasoning"]["accuracy"]


def _is_frism(arm_name: str) -> bool:
    return arm_name.startswith("FRISM")


def _was_tested(trial: Trial, search: Mapping[str, Any]) -> bool:
    """Returns whether the search chose this setting as its arm's best, and so scored it on the test split."""
    return trial["keys"] == search["test"][trial["arm"]]["keys"]


def _best_frism_trial(search: Mapping[str, Any]) -> Trial:
    """Returns the most skilled of the settings that the search chose for the FRISM arms."""
    finalists = [trial for trial in search["trials"] if _is_frism(trial["arm"]) and _was_tested(trial, search)]
    return max(finalists, key=_validation_skill)


def _rival_arms(search: Mapping[str, Any]) -> list[Arm]:
    """Returns the most skilled settings of the baseline and of FRISM's strongest rivals, if they are still untested."""
    most_skilled = {}
    for arm_name in search["test"]:
        if not _is_frism(arm_name):
            trials = [trial for trial in search["trials"] if trial["arm"] == arm_name]
            most_skilled[arm_name] = max(trials, key=_validation_skill)
    strongest = sorted(most_skilled.values(), key=_validation_skill)[-_RIVAL_COUNT:]

    arms = {}  # By name, since the baseline can also be among the strongest.
    for trial in [most_skilled[_BASELINE], *strongest]:
        if not _was_tested(trial, search):
            name = f"{trial['arm']}; most skilled"
            arms[name] = {"name": name, **trial["keys"]}
    return list(arms.values())


def main(
    work: Path,
    vlm: str = DemoRecipe.vlm,
    base: str = DemoRecipe.base,
    count: int = 300,
    donor_steps: int = 200,
    steps: int = 32,
    compute_dtype: str = "float32",
) -> None:
    """Runs the study and prints its tables. COUNT is the number of test questions in each suite.

    WORK keeps the cache, the searches and the plot, study.png, so a rerun resumes.
    """
    cache = Cache(work / "cache")
    data_folder = work / "data"
    search_folder = work / "methods"
    follow_up_folder = work / "seeds"
    model_keys: dict[str, Any] = {"split_images": False, "max_pixels": 512**2, "compute_dtype": compute_dtype}

    with running(str(cache.root)):
        examples = skills.training_examples(donor_steps * BATCH_SIZE)
        donor = fine_tune_donor(Checkpoint(locate(base)), examples, seed=0, cache=cache, dtype=compute_dtype)
        suites = items.write_suites(data_folder, count)
        donor_prompts = items.write_donor_prompts(data_folder)
        calibration_data = items.write_calibration_data(data_folder)
        photographs = items.write_photographs(data_folder / "photographs")
        search_keys = {**model_keys, **suites, "vlm": vlm, "donor": str(donor), "base": base, "drift": photographs}

        method_arms = _method_arms(calibration_data, donor_prompts, steps)
        search = _search_once(search_folder, cache.root, **search_keys, space=method_arms)

        best = _best_frism_trial(search)
        seed_arms = [{"name": f"{best['arm']}; seed {seed}", **best["keys"], "seed": seed} for seed in _FURTHER_SEEDS]
        follow_up = _search_once(follow_up_folder, cache.root, **search_keys, space=seed_arms + _rival_arms(search))

        prompted_scores = {}
        for suite in SUITES:
            prompted_scores[suite] = frism_jax.eval(
                vlm, instruction="Work it out step by step.", cache_dir=cache.root, **suites[suite], **model_keys
            )

    vlm_scores = search["vlm"]["test"]
    test_results = {
        "The VLM": {"scores": vlm_scores},
        "The VLM, prompted": {"scores": prompted_scores},
        **search["test"],
        **follow_up["test"],
    }
    results.print_scores(test_results)
    print(f"\nValidation chose {search['winner']['arm']}.\n")

    frism_models = [best["arm"], *(arm["name"] for arm in seed_arms)]
    baselines = [name for name in test_results if name.startswith(_BASELINE)]
    results.print_comparisons([search_folder, follow_up_folder], frism_models, baselines)

    perception_floor = vlm_scores["perception"]["accuracy"] - SearchRecipe.max_perception_loss
    results.write_plot(work / "study.png", test_results, perception_floor)


if __name__ == "__main__":
    typer.run(main)
