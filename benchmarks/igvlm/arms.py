"""Trains and scores iGVLM, its controls and the paper's ablations on the real SmolVLM."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Bool

import frism_jax
from benchmarks.igvlm.table import QUESTIONS_PER_SCENE, print_results
from benchmarks.smolvlm import cpu_precision, smolvlm_at_resolution, train_once
from frism_jax.cache import Cache
from frism_jax.cli.running import running
from frism_jax.data.question import Question
from frism_jax.data.question_readers import read_questions
from frism_jax.evaluate.runner import BenchmarkData, Evaluator
from frism_jax.inference.generation_config import Decoding
from frism_jax.inference.sampling import Sampling
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, adapter_of
from frism_jax.recipes import Benchmark, ImageOptions

ARMS: dict[str, dict[str, Any]] = {
    "igvlm": {},
    "wrong-question": {},
    "no-question": {"guided_by": "nothing"},
    "two-blocks": {"blocks": 2},
    "one-rate": {"modulation_learning_rate": None},
    "no-adaln": {"conditioning": "none"},
    "no-zero-start": {"zero_start": False},
    "no-static-branch": {"fusion": "dynamic_only"},
    "interleaved": {"fusion": "interleave"},
    "cross-attention": {"conditioning": "cross_attention"},
}
"""The recipe keys that each arm changes. `wrong-question` scores the model of `igvlm`."""


@dataclasses.dataclass(frozen=True)
class Experiment:
    """How all arms are trained, and the questions on which they are scored."""

    recipe: str | None
    keys: dict[str, Any]
    """The keys that override the recipe."""
    tile_side: int
    benchmark: Benchmark
    """Its questions come in groups of four, each about one scene."""
    adjacent_positions: bool = False
    """Whether a tile's patches take the positions of a full tile's top left corner."""


class _MisledAdapter(IGVLMAdapter):
    """An adapter that conditions the tower on another question than the one that the language model is asked."""

    swaps: tuple[tuple[str, str], ...] = struct.field(pytree_node=False, default=())

    def instruction(self, question: str) -> str:
        """Returns the question that stands in for this one."""
        return dict(self.swaps)[question]


def with_wrong_questions(model: frism_jax.Model, questions: Sequence[Question]) -> frism_jax.Model:
    """Returns the model with a tower that gets, for each question, the next one of the same template."""
    swaps: list[tuple[str, str]] = []
    for category in dict.fromkeys(question.category for question in questions):
        texts = sorted({question.example.question for question in questions if question.category == category})
        swaps += zip(texts, [*texts[1:], texts[0]], strict=True)
    adapter = adapter_of(model)
    fields = {field.name: getattr(adapter, field.name) for field in dataclasses.fields(adapter)}
    return model.replace(guide=_MisledAdapter(**fields, swaps=tuple(swaps)))


def _score(folder: str, data: BenchmarkData, is_misled: bool, cache: Cache) -> Bool[np.ndarray, "scenes questions"]:
    """Returns which questions the model answers rightly, as `frism eval` scores them."""
    model = frism_jax.load(folder, dtype=cpu_precision())
    if is_misled:
        model = with_wrong_questions(model, data.questions)
    evaluator = Evaluator(
        model, model.chat_format, Decoding(Sampling(), None, None), {}, ImageOptions(split_images=False), cache
    )
    scores = [prediction.score for prediction in evaluator.evaluate(data, Path(folder).name)]
    return np.reshape(scores, (-1, QUESTIONS_PER_SCENE)) == 1


def run_arms(experiment: Experiment, arms: Sequence[str], seeds: int, work: Path) -> None:
    """Trains and scores each arm with each seed, and prints a table that tests the first arm against the others."""
    cache_dir = work.parent / "cache"
    outcomes = {}
    with running(str(cache_dir)):
        plain = smolvlm_at_resolution(experiment.tile_side, work.parent, experiment.adjacent_positions)
        data = BenchmarkData(experiment.benchmark, read_questions(experiment.benchmark))
        for arm in arms:
            is_misled = arm == "wrong-question"
            keys = {"vlm": plain, "compute_dtype": cpu_precision()} | experiment.keys | ARMS[arm]
            by_seed = []
            for seed in range(seeds):
                out = work / f"{'igvlm' if is_misled else arm}-{seed}"
                folder = train_once(experiment.recipe, out, cache_dir, seed=seed, **keys)
                by_seed.append(_score(folder, data, is_misled, Cache(cache_dir)))
            outcomes[arm] = np.stack(by_seed)
    print_results(outcomes, reference=arms[0])
