"""Trains iGVLM on the real SmolVLM with one image token, so that the question has to choose what that token says.

The settings below were chosen for iGVLM on training and validation scenes, before any test scene was scored. The
primary comparisons are iGVLM against `no-question` and against `wrong-question`, in accuracy and in `score(4)`.
"""

from typing import Annotated, Any

import typer

from benchmarks.igvlm.arms import Experiment, run_arms
from benchmarks.igvlm.colours import write_colour_questions
from benchmarks.igvlm.options import DEFAULT_ARMS, Arms, Keys, Seeds, Split, Work, parse_arms, parse_keys
from frism_jax.recipes import Benchmark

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

_StepFactor = Annotated[int, typer.Option(min=1, help="Multiplies each stage's steps. Use a separate WORK for it.")]


def main(
    work: Work,
    arms: Arms = DEFAULT_ARMS,
    split: Split = "test",
    seeds: Seeds = 1,
    step_factor: _StepFactor = 1,
    key: Keys = None,
) -> None:
    """Trains each arm, and scores it on scenes of four shapes. A rerun resumes."""
    chosen_arms = parse_arms(arms)
    overrides = parse_keys(key)
    folder = work.parent / "colours"
    stages = []
    for stage in _CURRICULUM:
        data = write_colour_questions(folder, "train", stage["scenes"], stage["shapes"])
        stages.append({"data": data, "steps": step_factor * stage["steps"]})
    keys = _RECIPE | {"stages": stages} | overrides
    questions = write_colour_questions(folder, split, _SCORED_SCENES[split], shapes=4)
    benchmark = Benchmark(questions, name="colours", max_new_tokens=4)
    experiment = Experiment(None, keys, _TILE_SIDE, benchmark, adjacent_positions=True)
    run_arms(experiment, chosen_arms, seeds, work)


if __name__ == "__main__":
    typer.run(main)
