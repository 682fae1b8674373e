"""Measures how a merge's time per byte and peak memory grow with depth, on synthetic checkpoints of 7B width."""

import math
import os
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import typer
from jaxtyping import Float

from benchmarks.processes import measure_copy, measure_merge
from benchmarks.tables import print_header, print_row
from conversion.files import write_json
from conversion.tensors import FLOAT_DTYPES, TensorSpec
from conversion.writer import LazyTensors, write_weights

# These are the sizes of Qwen2.5-7B.
_WIDTH = 3584
_KV_WIDTH = 512
_MLP_WIDTH = 18944
_VOCAB_SIZE = 152064
_BLOCK_SHAPES = {
    "self_attn.q_proj": (_WIDTH, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _WIDTH),
    "self_attn.k_proj": (_KV_WIDTH, _WIDTH),
    "self_attn.v_proj": (_KV_WIDTH, _WIDTH),
    "mlp.gate_proj": (_MLP_WIDTH, _WIDTH),
    "mlp.up_proj": (_MLP_WIDTH, _WIDTH),
    "mlp.down_proj": (_WIDTH, _MLP_WIDTH),
    "input_layernorm": (_WIDTH,),
    "post_attention_layernorm": (_WIDTH,),
}
_DTYPE = FLOAT_DTYPES["BF16"]
_ROLES = ("base", "donor", "vlm")
_WEIGHT_STD = 0.02
_DELTA_STD = 0.002
_NOISE_LENGTH = 4_000_037
"""Every tensor repeats this many random values, which is much faster than drawing gigabytes of them."""


def _tensor_specs(depth: int) -> dict[str, TensorSpec]:
    specs = {}
    for layer in range(depth):
        for module, shape in _BLOCK_SHAPES.items():
            specs[f"model.layers.{layer}.{module}.weight"] = TensorSpec(shape, _DTYPE)
    specs["model.embed_tokens.weight"] = TensorSpec((_VOCAB_SIZE, _WIDTH), _DTYPE)
    specs["model.norm.weight"] = TensorSpec((_WIDTH,), _DTYPE)
    return specs


def _repeating_tensors(specs: Mapping[str, TensorSpec], values: Float[np.ndarray, " length"]) -> LazyTensors:
    """Returns tensors that repeat `values`, each from an offset that depends on its name."""

    def read(name: str) -> Float[np.ndarray, " size"]:
        offset = zlib.crc32(name.encode())
        return np.resize(np.roll(values, offset), math.prod(specs[name].shape))

    return LazyTensors(specs, read)


def _write_checkpoints(work: Path, depth: int) -> int:
    """Writes a base and two fine-tunes of it under `work`, and returns the size of one in bytes."""
    specs = _tensor_specs(depth)
    base_noise, donor_noise, vlm_noise = np.random.default_rng(0).standard_normal((3, _NOISE_LENGTH), np.float32)
    base_values = _WEIGHT_STD * base_noise
    values_by_role = {
        "base": base_values,
        "donor": base_values + _DELTA_STD * donor_noise,
        "vlm": base_values + _DELTA_STD * vlm_noise,
    }
    for role, values in values_by_role.items():
        folder = work / role
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write_weights(folder, _repeating_tensors(specs, values.astype(_DTYPE)))
        write_json(folder / "config.json", {"model_type": "synthetic", "num_hidden_layers": depth})
    return sum(spec.nbytes for spec in specs.values())


def _evict_from_page_cache(work: Path) -> None:
    """Makes the next command read from the disk. Otherwise only the shallow model would be read from memory."""
    for path in work.glob("*/*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(work: Path, depth: int = 1, methods: str = "task_arithmetic,ties,dare_ties") -> None:
    """Merges models of DEPTH layers, and of ten times as many. WORK needs 25 GB at the default depth.

    Every tensor is merged, including the embedding.
    """
    out = work / "out"
    model_flags = ["--base", work / "base", "--donor", work / "donor", "--vlm", work / "vlm"]
    print_header(["Layers", "Output", "Job", "Seconds a GB", "Peak memory", "Times a copy's time"])
    for layers in (depth, 10 * depth):
        model_gigabytes = _write_checkpoints(work, layers) / 1e9
        _evict_from_page_cache(work)
        copy_cost = measure_copy(work / "vlm", out)
        for method in methods.split(","):
            _evict_from_page_cache(work)
            cost = measure_merge(*model_flags, "--method", method, "--set", "modules=all", out=out)
            cells = [
                str(layers),
                f"{model_gigabytes:.1f} GB",
                f"`{method}`",
                f"{cost.seconds / model_gigabytes:.1f}",
                f"{cost.gigabytes:.2f} GB",
                f"{cost.seconds / copy_cost.seconds:.1f}",
            ]
            print_row(cells)
    for name in (*_ROLES, "out"):
        shutil.rmtree(work / name)


if __name__ == "__main__":
    typer.run(main)
