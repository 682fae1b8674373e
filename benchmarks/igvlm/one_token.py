"""Trains iGVLM on the real SmolVLM with one image token, so that the question has to choose what that token says.

The settings below were chosen on the validation scenes with seed 0, before any test scene was scored. The primary
comparisons are iGVLM against `no-question` and against `wrong-question`, in accuracy and in `score(4)`.
"""

from pathlib import Path
from typing import Any

import typer

from benchmarks.igvlm.arms import DEFAULT_ARMS, Experiment, run_arms
from benchmarks.igvlm.colours import write_colour_questions
from frism_jax.recipes import Benchmark, parse_setting

_TILE_SIDE = 128
_RECIPE: dict[str, Any] = {
    "method": "igvlm",
    "split_images": False,
    "cache_tower": True,
    "pool_tokens": True,
    "blocks": 8,
    "llm_tuning": "lora",
    "batch_size": 16,
    "learning_rate": 4e-4,
    "modulation_learning_rate": 2e-5,
    "hold": 0.7,
}
_CURRICULUM = (
    {"shapes": 1, "scenes": 320, "steps": 60},
    {"shapes": 2, "scenes": 400, "steps": 100},
    {"shapes": 4, "scenes": 400, "steps": 100},
)
_SCORED_SCENES = {"validation": 60, "test": 100}


def main(
    work: Path, arms: str = DEFAULT_ARMS, split: str = "test", seeds: int = 1, key: list[str] | None = None
) -> None:
    """Trains each arm, and scores it on scenes of four shapes. The first of ARMS is tested against the others.

    Each KEY, as name=value, overrides the recipe. Try settings with --split validation, each in a separate WORK. A
    rerun resumes.
    """
    folder = work.parent / "colours"
    stages = [
        {"data": write_colour_questions(folder, "train", stage["scenes"], stage["shapes"]), "steps": stage["steps"]}
        for stage in _CURRICULUM
    ]
    keys = _RECIPE | {"stages": stages} | dict(parse_setting(setting) for setting in key or [])
    questions = write_colour_questions(folder, split, _SCORED_SCENES[split], shapes=4)
    benchmark = Benchmark(questions, name="colours", max_new_tokens=4)
    experiment = Experiment(None, keys, _TILE_SIDE, benchmark, adjacent_positions=True)
    run_arms(experiment, arms.split(","), seeds, work)


if __name__ == "__main__":
    typer.run(main)
