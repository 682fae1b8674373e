"""Time a byte and peak memory on synthetic checkpoints of 7B width, shallow and ten times as deep."""

import math
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import typer

from benchmarks.processes import copy, frism
from conversion.files import write_json
from conversion.reader import FLOAT_DTYPES, TensorSpec
from conversion.writer import LazyTensors, write_weights

WIDTH, KEYS, MLP, VOCABULARY = 3584, 512, 18944, 152064
BLOCK = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (WIDTH, WIDTH)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (KEYS, WIDTH)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (MLP, WIDTH)),
    "mlp.down_proj": (WIDTH, MLP),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
}
MODELS = ("base", "donor", "vlm")
_PERIOD = 4_000_037


def build(work: Path, depth: int) -> int:
    """Writes a base and two fine-tunes of it, and returns the bytes of one. Each tensor repeats a run of noise."""
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in range(depth) for name, shape in BLOCK.items()}
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    specs = {name: TensorSpec(shape, FLOAT_DTYPES["BF16"]) for name, shape in shapes.items()}
    noise = np.random.default_rng(0).standard_normal((3, _PERIOD), np.float32)
    for index, model in enumerate(MODELS):
        run = (0.02 * noise[0] + 0.002 * bool(index) * noise[index]).astype(FLOAT_DTYPES["BF16"])

        def read(name: str, run: np.ndarray = run) -> np.ndarray:
            return np.resize(np.roll(run, zlib.crc32(name.encode())), math.prod(shapes[name]))

        shutil.rmtree(folder := work / model, ignore_errors=True)
        folder.mkdir(parents=True)
        write_weights(folder, LazyTensors(specs, read))
        write_json(folder / "config.json", {"model_type": "synthetic", "num_hidden_layers": depth})
    return sum(spec.nbytes for spec in specs.values())


def forget(work: Path) -> None:
    """Drops the inputs from the page cache, or the shallow model would be read from memory and the deep one not."""
    for path in work.glob("*/*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(work: Path, depth: int = 1, methods: str = "task_arithmetic,ties,dare_ties") -> None:
    """Every tensor is merged, the embedding too. WORK needs 25 GB at the default depth."""
    print("| Layers | Output | Job | Seconds a GB | Peak memory | Times a copy's time |\n" + "|---" * 6 + "|")
    for layers in (depth, 10 * depth):
        size, out = build(work, layers) / 1e9, work / "out"
        forget(work)
        copied = copy(work / "vlm", out)
        for method in methods.split(","):
            forget(work)
            models = [word for model in MODELS for word in (f"--{model}", work / model)]
            cost = frism(*models, "--method", method, "--set", "modules=all", out=out)
            print(
                f"| {layers} | {size:.1f} GB | `{method}` | {cost.seconds / size:.1f} | {cost.gigabytes:.2f} GB "
                f"| {cost.seconds / copied.seconds:.1f} |",
                flush=True,
            )
    for name in (*MODELS, "out"):
        shutil.rmtree(work / name)


if __name__ == "__main__":
    typer.run(main)
