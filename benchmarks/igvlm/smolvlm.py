"""Trains the recipe `igvlm-smolvlm` on the real SmolVLM, and scores it beside its controls and the paper's ablations.

The design was fixed before the test split was scored: the recipe as shipped, on tiles of 256 pixels, and the 180 test
scenes. The primary comparison is of iGVLM with the adapter that gets no question. With all 16 tokens of a tile there
is no bottleneck, so a tie is expected. `--key pool_tokens=true` makes one.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer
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
from frism_jax.recipes import Benchmark, ImageOptions, parse_setting

_RECIPE = "igvlm-smolvlm"
_ARMS: dict[str, dict[str, Any]] = {
    "igvlm": {},
    "wrong-question": {},
    "no-question": {"guided_by": "nothing"},
    "one-rate": {"modulation_learning_rate": None},
    "no-adaln": {"conditioning": "none"},
    "no-zero-start": {"zero_start": False},
    "no-static-branch": {"fusion": "dynamic_only"},
    "interleaved": {"fusion": "interleave"},
    "cross-attention": {"conditioning": "cross_attention"},
}
"""The recipe keys that each arm changes. `wrong-question` scores the model of `igvlm`."""


class _MisledAdapter(IGVLMAdapter):
    """An adapter that conditions the tower on another question than the one that the language model is asked."""

    swaps: tuple[tuple[str, str], ...] = struct.field(pytree_node=False, default=())

    def instruction(self, question: str) -> str:
        """Returns the question that stands in for this one."""
        return dict(self.swaps)[question]


def _misled(model: frism_jax.Model, questions: Sequence[Question]) -> frism_jax.Model:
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
        model = _misled(model, data.questions)
    evaluator = Evaluator(
        model, model.chat_format, Decoding(Sampling(), None, None), {}, ImageOptions(split_images=False), cache
    )
    scores = [prediction.score for prediction in evaluator.evaluate(data, Path(folder).name)]
    return np.reshape(scores, (-1, QUESTIONS_PER_SCENE)) == 1


def main(
    work: Path,
    arms: str = "igvlm,wrong-question,no-question",
    split: str = "test",
    side: int = 256,
    seeds: int = 1,
    key: list[str] | None = None,
) -> None:
    """Trains each arm, and scores it on generated scenes. The first of ARMS is tested against the others.

    Each KEY, as name=value, overrides the recipe. Try settings with --split validation, each in a separate WORK. A
    rerun resumes.
    """
    cache_dir = work.parent / "cache"
    outcomes = {}
    with running(str(cache_dir)):
        overrides = {"compute_dtype": cpu_precision()} | dict(parse_setting(setting) for setting in key or [])
        plain = smolvlm_at_resolution(side, work.parent)
        benchmark = Benchmark(f"quadrants:{split}", name="quadrants", hide_choices=True, max_new_tokens=12)
        data = BenchmarkData(benchmark, read_questions(benchmark))
        for arm in arms.split(","):
            is_misled = arm == "wrong-question"
            by_seed = []
            for seed in range(seeds):
                out = work / f"{'igvlm' if is_misled else arm}-{seed}"
                folder = train_once(_RECIPE, out, cache_dir, vlm=plain, seed=seed, **(overrides | _ARMS[arm]))
                by_seed.append(_score(folder, data, is_misled, Cache(cache_dir)))
            outcomes[arm] = np.stack(by_seed)
    print_results(outcomes, reference=next(iter(outcomes)))


if __name__ == "__main__":
    typer.run(main)
