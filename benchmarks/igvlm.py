"""iGVLM on the real SmolVLM beside the plain model, a control without the question, and ablations. It resumes."""

import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import typer

import frism_jax
from conversion.files import read_json, write_json
from conversion.output import RECORD_FILE
from conversion.reader import Checkpoint, TensorSpec
from conversion.source import locate
from conversion.writer import InTurn, copy_as_they_are, write_weights
from frism_jax.cli.running import running
from frism_jax.data.questions import read_questions
from frism_jax.recipes import Benchmark, parse_setting, read_recipe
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
_POSITIONS = "model.vision_model.embeddings.position_embedding.weight"


def at_lower_resolution(vlm: str, side: int, out: Path) -> Path:
    """SmolVLM for tiles of `side` pixels. Each patch takes the position that its corner had in a full tile."""
    if (out / "config.json").exists():
        return out
    old = Checkpoint(source := locate(vlm))
    config = json.loads(json.dumps(source.config))
    tower = config["vision_config"]
    full, kept = tower["image_size"] // tower["patch_size"], side // tower["patch_size"]
    chosen = np.arange(kept) * full // kept
    table = old.read(_POSITIONS)[(chosen[:, None] * full + chosen).ravel()]
    specs = old.specs | {_POSITIONS: TensorSpec(table.shape, table.dtype)}
    out.mkdir(parents=True, exist_ok=True)
    write_weights(out, InTurn(specs, lambda name: table if name == _POSITIONS else old.read(name)))
    copy_as_they_are(source, out)
    changes = {
        "preprocessor_config.json": {"max_image_size": {"longest_edge": side}},
        "processor_config.json": {"image_seq_len": (kept // config["scale_factor"]) ** 2},
        "config.json": {"vision_config": tower | {"image_size": side}},
    }
    for name, own in changes.items():
        write_json(out / name, read_json(out / name) | own)
    return out


def time_ratio(folder: Path, repeats: int = 5) -> float:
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
        vlm = read_recipe(RECIPE)["vlm"]
        models = {"plain": vlm if side == 512 else at_lower_resolution(vlm, side, work.parent / f"smolvlm-{side}")}
        for name in arms.split(","):
            models[name] = work / name
            if not (work / name / RECORD_FILE).exists():
                frism_jax.train(RECIPE, out=work / name, cache_dir=cache, vlm=models["plain"], **keys | ARMS[name])
        asked: dict[str, Any] = {"data": f"quadrants:{split}", "split_images": False, "max_new_tokens": 12}
        asked["hide_choices"] = True
        found = {
            name: frism_jax.eval(model, against=models["igvlm"], cache_dir=cache, **asked)
            for name, model in models.items()
        }
        ratio = time_ratio(models["igvlm"])
    header = ["Model", "Right, %", *(f"score({n})" for n in range(1, 5)), *(f"score({n}) less iGVLM's" for n in (3, 4))]
    print("|", " | ".join(header), "|")
    print("|---" * 8 + "|")
    for name, own in found.items():
        changes = ["" if name == "igvlm" else points(score["difference"]) for score in own["group_scores"][2:]]
        print("|", " | ".join([name, percent(own), *(str(s["count"]) for s in own["group_scores"]), *changes]), "|")
    print(f"\nWith the adapter, a forward pass takes {ratio:.2f} times as long.")


if __name__ == "__main__":
    typer.run(main)
