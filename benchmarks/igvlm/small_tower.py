"""Tests iGVLM where the image tokens are a bottleneck, on a small VLM that is trained here.

The design was fixed on the validation split, before the test split was scored.

- A scene has 16 letters, each in one of 7 colours. A question asks for one letter's colour.
- The tower is pretrained to name each patch's letter and colour, and is then frozen, like SigLIP's text encoder.
- The adapter, the projector and a decoder of width 32 are trained together, for 1,000 steps of 32 questions about
  10,000 scenes, with the seeds 0, 1 and 2. The decoder reads either one pooled token or all 16.
- Each model answers 4 questions about each of 1,000 new scenes.
- The primary comparison, with one token, is of iGVLM with the adapter that gets no question, and with iGVLM when its
  tower gets another of the scene's questions. It succeeds if iGVLM leads both in accuracy and in score(4), with
  p < 0.05 in a paired test for every seed. All other rows are secondary.
"""

import enum
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.igvlm import letters
from benchmarks.igvlm.small_vlm import Frozen, Questions, SmallVLM, load_frozen
from benchmarks.igvlm.table import QUESTIONS_PER_SCENE, Outcomes, print_results
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.cli.running import running

_RECIPE = {
    "pool_tokens": True,
    "steps": 1000,
    "batch_size": 32,
    "learning_rate": 3e-3,
    "modulation_learning_rate": 3e-4,
}
_IGVLM = "iGVLM"
_WRONG_QUESTION = "iGVLM, wrong question"
_TABLES: dict[str, dict[str, dict[str, Any]]] = {
    "One pooled token": {
        _IGVLM: {},
        "No question": {"guided_by": "nothing"},
        "No question, 3,000 steps": {"guided_by": "nothing", "steps": 3000},
        "No AdaLN": {"conditioning": "none"},
        "No zero start": {"zero_start": False},
        "No static branch": {"fusion": "dynamic_only"},
        "Interleaved": {"fusion": "interleave"},
        "Cross-attention": {"conditioning": "cross_attention"},
        "One rate, 3e-3": {"modulation_learning_rate": None},
        "One rate, 3e-4": {"modulation_learning_rate": None, "learning_rate": 3e-4},
    },
    "All 16 tokens": {
        _IGVLM: {"pool_tokens": False},
        "No question": {"pool_tokens": False, "guided_by": "nothing"},
    },
}
"""For each table, the recipe keys that each of its arms changes."""
_TRAINING_SCENES = 10_000
_SCORED_SCENES = 1000
_DATA_SEEDS = {"train": 1, "validation": 2, "test": 3}


class Split(enum.StrEnum):
    """The scenes that are scored."""

    VALIDATION = "validation"
    TEST = "test"


class _Experiment:
    """Holds the data and the pretrained parts, and keeps each run's outcomes in `cache`."""

    def __init__(self, frozen: Frozen, split: str, cache: Cache) -> None:
        self._frozen = frozen
        self._split = split
        self._cache = cache
        self._training_scenes = letters.draw_scenes(_TRAINING_SCENES, np.random.default_rng(_DATA_SEEDS["train"]))
        rng = np.random.default_rng(_DATA_SEEDS[split])
        self._scored_scenes = letters.draw_scenes(_SCORED_SCENES, rng)
        cells = rng.random(self._scored_scenes.letters.shape).argsort(axis=1)[:, :QUESTIONS_PER_SCENE]
        indices = np.arange(_SCORED_SCENES).repeat(QUESTIONS_PER_SCENE)
        self._questions = Questions.about(self._scored_scenes, indices, cells.ravel())

    def run(self, keys: dict[str, Any], seeds: int) -> tuple[Outcomes, Outcomes]:
        """Returns an arm's outcomes when its tower gets the right question, and when it gets a wrong one."""
        entries = [self._cache.entry("outcomes", keys, self._split, seed) for seed in range(seeds)]
        missing_seeds = [seed for seed, entry in enumerate(entries) if not entry.exists()]
        if missing_seeds:
            model = SmallVLM(self._frozen, keys)
            training_states = model.run_tower(self._training_scenes)
            scored_states = model.run_tower(self._scored_scenes)
            others = np.roll(self._questions.asked.reshape(-1, QUESTIONS_PER_SCENE), 1, axis=1)
            mismatched = self._questions._replace(instructed=others.ravel())
            for seed in missing_seeds:
                trained = model.train(self._training_scenes, training_states, seed)
                right = model.score(trained, scored_states, self._questions)
                entries[seed].write(right=right, wrong=model.score(trained, scored_states, mismatched))

        def read(name: str) -> Outcomes:
            return np.stack([entry.read(name).reshape(-1, QUESTIONS_PER_SCENE) for entry in entries])

        return read("right"), read("wrong")


def main(work: Path, split: Split = Split.TEST, seeds: int = 3) -> None:
    """Trains and scores every arm, and prints the tables. A rerun with the same WORK resumes."""
    tables: dict[str, dict[str, Outcomes]] = {title: {} for title in _TABLES}
    with running(str(work)):
        cache = Cache(work)
        frozen, tower_accuracy = load_frozen(cache)
        experiment = _Experiment(frozen, split.value, cache)
        for title, arms in _TABLES.items():
            for name, keys in arms.items():
                progress.log.info("%s: %s", title, name)
                tables[title][name], with_wrong_question = experiment.run(_RECIPE | keys, seeds)
                if name == _IGVLM:
                    tables[title][_WRONG_QUESTION] = with_wrong_question

    print(f"The frozen tower names the letter and the colour of {tower_accuracy:.1%} of patches.")
    for title, outcomes in tables.items():
        print(f"\n{title}\n")
        print_results(outcomes, _IGVLM)


if __name__ == "__main__":
    typer.run(main)
