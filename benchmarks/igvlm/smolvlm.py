"""Trains iGVLM on the real SmolVLM, and scores it beside the plain model, a control and the paper's ablations."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import typer

import frism_jax
from benchmarks.smolvlm import FULL_TILE_SIDE, smolvlm_at_resolution, train_once
from benchmarks.tables import print_table
from frism_jax.cli.running import running
from frism_jax.data.question_readers import read_questions
from frism_jax.recipes import Benchmark, parse_setting
from frism_jax.report.evaluation import format_accuracy, format_difference

_RECIPE = "igvlm-smolvlm"
_ARMS: dict[str, dict[str, Any]] = {
    "igvlm": {},
    "control": {"guided_by": "nothing"},
    "no-adaln": {"conditioning": "none"},
    "no-zero-start": {"zero_start": False},
    "no-static-branch": {"fusion": "dynamic_only"},
    "interleaved": {"fusion": "interleave"},
    "cross-attention": {"conditioning": "cross_attention"},
}
"""The recipe keys that each arm of the experiment changes. The control has the adapter, but never sees the question."""
_TIMING_REPEATS = 5
_COLUMNS = (
    "Model",
    "Right, %",
    "score(1)",
    "score(2)",
    "score(3)",
    "score(4)",
    "score(3) less iGVLM's",
    "score(4) less iGVLM's",
)
"""Each image has four questions, and score(n) counts the images with at least n correct answers."""


def _forward_seconds(model: frism_jax.Model, inputs: Mapping[str, Any], instructions: list[str] | None) -> float:
    start = time.perf_counter()
    jax.block_until_ready(model.logits(**inputs, instructions=instructions))
    return time.perf_counter() - start


def _adapter_slowdown(folder: str) -> float:
    """Returns the time of a forward pass with the adapter, divided by the time without it.

    The pass runs from the pixels of one image, with its question, to the logits.
    """
    model = frism_jax.load(folder)
    plain_model = model.replace(guide=None)
    example = read_questions(Benchmark("quadrants:test:1", hide_choices=True))[0].example
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": example.question}]}
    text = model.processor.apply_chat_template([turn], add_generation_prompt=True)
    image = example.images[0].open()
    inputs = model.processor(text=[text], images=[[image]], do_image_splitting=False, return_tensors="np")

    ratios = []
    for _ in range(1 + _TIMING_REPEATS):
        with_adapter = _forward_seconds(model, inputs, [example.question])
        without_adapter = _forward_seconds(plain_model, inputs, None)
        ratios.append(with_adapter / without_adapter)
    return float(np.median(ratios[1:]))  # The first passes include compilation.


def _cells(name: str, result: Mapping[str, Any]) -> list[str]:
    """Returns the cells for `_COLUMNS`, from a result of `frism_jax.eval` against the iGVLM arm."""
    group_scores = result["group_scores"]
    counts = [str(score["count"]) for score in group_scores]
    differences = ["" if name == "igvlm" else format_difference(score["difference"]) for score in group_scores[2:]]
    return [name, format_accuracy(result), *counts, *differences]


def main(
    work: Path,
    arms: str = "igvlm,control",
    split: str = "test",
    side: int = FULL_TILE_SIDE,
    key: list[str] | None = None,
) -> None:
    """Trains each arm, and scores it on generated scenes. ARMS must include igvlm. A rerun resumes.

    Each KEY, as name=value, overrides the recipe. Try settings with --split validation, each in a separate WORK.
    """
    overrides = dict(parse_setting(setting) for setting in key or [])
    cache_dir = work.parent / "cache"
    with running(str(cache_dir)):
        plain = smolvlm_at_resolution(side, work.parent)
        models = {"plain": plain}
        for arm in arms.split(","):
            models[arm] = train_once(_RECIPE, work / arm, cache_dir, vlm=plain, **(overrides | _ARMS[arm]))

        results = {}
        for name, model in models.items():
            results[name] = frism_jax.eval(
                model,
                against=models["igvlm"],
                cache_dir=cache_dir,
                data=f"quadrants:{split}",
                split_images=False,
                max_new_tokens=12,
                hide_choices=True,
            )
        slowdown = _adapter_slowdown(models["igvlm"])

    print_table(_COLUMNS, [_cells(name, result) for name, result in results.items()])
    print(f"\nWith the adapter, a forward pass takes {slowdown:.2f} times as long.")


if __name__ == "__main__":
    typer.run(main)
