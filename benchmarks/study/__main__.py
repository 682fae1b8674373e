"""Every method, with the same search budget, on one VLM and one taught donor. Run it again to go on."""

import json
from pathlib import Path
from typing import Any

import typer

import frism_jax
from benchmarks.study import items, results, skills
from conversion.reader import Checkpoint
from conversion.record import RECORD_FILE
from conversion.source import locate
from frism_jax.cache import Cache
from frism_jax.cli.running import running
from frism_jax.jobs.demo.donor import BATCH_SIZE, taught_donor
from frism_jax.jobs.search import SEARCH_FILE
from frism_jax.jobs.search.benchmarks import SUITES
from frism_jax.recipes import DemoRecipe, SearchRecipe

_IMAGES: dict[str, Any] = {"split_images": False, "max_pixels": 512**2}
_CALIBRATION = {"describe": 0, "examples": 192, "held_out": 0.05, "max_new_tokens": 48}
_SCALES = [0.1, 0.25, 0.5, 0.75]
_BASELINE = "Task arithmetic"
_RIVALS = 3
"""So many other methods are also tested at their most skilled setting, whatever it costs in perception."""


def _space(data: str, prompts: str, steps: int) -> list[dict[str, Any]]:
    """Four settings a method."""
    frism = {"method": "frism", "data": data, "steps": steps, "batch_size": 3, "learning_rate": 0.3, "scale": 1}
    frism |= _CALIBRATION
    donor = {"donor_prompts": prompts, "donor_max_new_tokens": 80, "donor_pictured": 0.5, "alpha": 0}
    return [
        {"name": "Linear", "method": "linear", "scale": [0.025, 0.05, 0.1, 0.2]},
        {"name": _BASELINE, "method": "task_arithmetic", "scale": _SCALES},
        {"name": "TIES", "method": "ties", "density": 0.3, "scale": [0.15, 0.3, 0.6, 1]},
        {"name": "DARE", "method": "dare", "density": 0.5, "scale": _SCALES},
        {"name": "IP-Merging", "method": "ip_merging", "ip_top": [0.25, 1], "ip_power": [1, 2]},
        {"name": "FRANK", "method": "frank", "frank_k": [0, 0.05, 0.1, 0.2]},
        {"name": "FRISM as published", **frism, "alpha": [0.25, 0.5, 1, 2]},
        {"name": "FRISM, one gate a matrix", **frism, "gating": "matrix", "alpha": [0.25, 0.5, 1, 2]},
        {"name": "FRISM, alpha 0", **frism, "alpha": 0, "scale": [0.5, 1, 1.5, 2]},
        {"name": "FRISM with the donor objective", **frism, **donor, "beta": [0.5, 1.5], "scale": [0.6, 1]},
    ]


def _searched(out: Path, cache: Cache, **keys: Any) -> dict[str, Any]:
    if not (out / RECORD_FILE).exists():
        frism_jax.search(out=out, cache_dir=cache.root, test_each=True, force=True, **keys)
    return json.loads((out / SEARCH_FILE).read_text())


def _skill(trial: dict[str, Any]) -> float:
    """On validation."""
    return trial["scores"]["reasoning"]["accuracy"]


def _most_skilled(trials: list[dict[str, Any]]) -> dict[str, Any]:
    return max(trials, key=_skill)


def main(
    work: Path,
    vlm: str = DemoRecipe.vlm,
    base: str = DemoRecipe.base,
    count: int = 300,
    donor_steps: int = 200,
    steps: int = 32,
    compute_dtype: str = "float32",
) -> None:
    """WORK keeps the cache, the searches and the plot, study.png. COUNT is the test items a suite."""
    cache = Cache(work / "cache")
    with running(str(cache.root)):
        lessons, options = skills.lessons(donor_steps * BATCH_SIZE), _IMAGES | {"compute_dtype": compute_dtype}
        donor = taught_donor(Checkpoint(locate(base)), lessons, 0, cache, compute_dtype)
        suites = items.suites(work / "data", count)
        questions = ({"question": task.lesson()[0]} for task in skills.tasks("prompts", 192))
        prompts = items.write_rows(work / "data/prompts.jsonl", questions)
        space = _space(items.calibration(work / "data"), prompts, steps)
        common = options | suites | {"vlm": vlm, "donor": str(donor), "base": base}
        common["drift"] = items.photographs(work / "data/photographs")
        found = _searched(work / "methods", cache, **common, space=space)
        finalists = [trial for trial in found["trials"] if trial["keys"] == found["test"][trial["arm"]]["keys"]]
        best = _most_skilled([trial for trial in finalists if trial["arm"].startswith("FRISM")])
        seeds = [{"name": f"{best['arm']}; seed {seed}", **best["keys"], "seed": seed} for seed in (1, 2)]
        others = [name for name in found["test"] if not name.startswith("FRISM")]
        peaks = {name: _most_skilled([trial for trial in found["trials"] if trial["arm"] == name]) for name in others}
        rivals = {
            f"{own['arm']}; most skilled": own["keys"]
            for own in [peaks[_BASELINE], *sorted(peaks.values(), key=_skill)[-_RIVALS:]]
            if own["keys"] != found["test"][own["arm"]]["keys"]
        }
        space = [*seeds, *({"name": name, **keys} for name, keys in rivals.items())]
        again = _searched(work / "seeds", cache, **common, space=space)
        asked: dict[str, Any] = {"instruction": "Work it out step by step.", "cache_dir": cache.root, **options}
        prompted = {suite: frism_jax.eval(vlm, **suites[suite], **asked) for suite in SUITES}

    rows = {"The VLM": {"scores": found["vlm"]["test"]}, "The VLM, prompted": {"scores": prompted}}
    rows |= found["test"] | again["test"]
    results.print_rows(rows)
    print(f"\nValidation chose {found['winner']['arm']}.\n")
    ours = [best["arm"], *(own["name"] for own in seeds)]
    results.print_comparisons([work / "methods", work / "seeds"], ours, [n for n in rows if n.startswith(_BASELINE)])
    floor = found["vlm"]["test"]["perception"]["accuracy"] - SearchRecipe.max_perception_loss
    results.draw(work / "study.png", rows, floor)


if __name__ == "__main__":
    typer.run(main)
