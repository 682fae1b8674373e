"""iGVLM on the real SmolVLM beside the plain model, a control without the question, and ablations. It resumes."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import typer

import frism_jax
from benchmarks.smolvlm import at_lower_resolution, print_table, trained
from frism_jax.cli.running import running
from frism_jax.data.questions import read_questions
from frism_jax.recipes import Benchmark, parse_setting
from frism_jax.report.evaluation import percent, points

RECIPE = "igvlm-smolvlm"
ARMS: dict[str, dict[str, Any]] = {
    "igvlm": {},
    "control": {"guided_by": "nothing"},
    "no-adaln": {"conditioning": "none"},
    "no-zero-start": {"zero_start": False},
    "no-static-branch": {"fusion": "dynamic_only"},
    "interleaved": {"fusion": "interleave"},
    "cross-attention": {"conditioning": "cross_attention"},
}


def time_ratio(folder: str, repeats: int = 5) -> float:
    """Of a forward pass over one image and its question, from pixels to logits, with the adapter and without."""
    model, example = frism_jax.load(folder), read_questions(Benchmark("quadrants:test:1", hide_choices=True))[0].example
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": example.question}]}
    text, image = model.processor.apply_chat_template([turn], add_generation_prompt=True), example.images[0].open()
    inputs = model.processor(text=[text], images=[[image]], do_image_splitting=False, return_tensors="np")
    sides = (model, [example.question]), (model.replace(guide=None), None)
    seconds = np.zeros((repeats + 1, 2))
    for repeat, side in np.ndindex(seconds.shape):
        began = time.perf_counter()
        jax.block_until_ready(sides[side][0].logits(**inputs, instructions=sides[side][1]))
        seconds[repeat, side] = time.perf_counter() - began
    return float(np.median(seconds[1:, 0] / seconds[1:, 1]))


def main(
    work: Path, arms: str = "igvlm,control", split: str = "test", side: int = 512, key: list[str] | None = None
) -> None:
    """Each KEY, as name=value, overrides the recipe. Try settings with --split validation, each in its own WORK."""
    keys, cache = dict(map(parse_setting, key or ())), work.parent / "cache"
    with running(str(cache)):
        models = {"plain": at_lower_resolution(side, work.parent)}
        for name in arms.split(","):
            models[name] = trained(RECIPE, work / name, cache_dir=cache, vlm=models["plain"], **keys | ARMS[name])
        asked: dict[str, Any] = {"data": f"quadrants:{split}", "split_images": False, "max_new_tokens": 12}
        asked["hide_choices"] = True
        found = {
            name: frism_jax.eval(model, against=models["igvlm"], cache_dir=cache, **asked)
            for name, model in models.items()
        }
        ratio = time_ratio(models["igvlm"])
    header = ["Model", "Right, %", *(f"score({n})" for n in range(1, 5)), *(f"score({n}) less iGVLM's" for n in (3, 4))]
    rows = []
    for name, own in found.items():
        changes = ["" if name == "igvlm" else points(score["difference"]) for score in own["group_scores"][2:]]
        rows.append([name, percent(own), *(str(score["count"]) for score in own["group_scores"]), *changes])
    print_table(header, rows)
    print(f"\nWith the adapter, a forward pass takes {ratio:.2f} times as long.")


if __name__ == "__main__":
    typer.run(main)
