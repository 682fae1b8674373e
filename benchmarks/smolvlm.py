"""What the experiments on the real SmolVLM share: a cheaper copy of it, resumable training, and their table."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import frism_jax
from conversion.errors import InputError
from conversion.files import read_json, write_json
from conversion.model_files import copy_model_files
from conversion.reader import Checkpoint, TensorSpec
from conversion.record import RECORD_FILE, read_record
from conversion.source import locate
from conversion.writer import LazyTensors, write_weights
from frism_jax.recipes import TrainRecipe, make_recipe, read_recipe
from frism_jax.recipes.training import read_stages

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_POSITIONS = "model.vision_model.embeddings.position_embedding.weight"


def at_lower_resolution(side: int, root: Path) -> str:
    """SmolVLM for tiles of `side` pixels. Each patch takes the position that its corner had in a full tile."""
    if side == 512:
        return VLM
    if ((out := root / f"smolvlm-{side}") / "config.json").exists():
        return str(out)
    old = Checkpoint(source := locate(VLM))
    config = json.loads(json.dumps(source.config))
    tower = config["vision_config"]
    full, kept = tower["image_size"] // tower["patch_size"], side // tower["patch_size"]
    chosen = np.arange(kept) * full // kept
    table = old.read(_POSITIONS)[(chosen[:, None] * full + chosen).ravel()]
    specs = old.specs | {_POSITIONS: TensorSpec(table.shape, table.dtype)}
    out.mkdir(parents=True, exist_ok=True)
    write_weights(out, LazyTensors(specs, lambda name: table if name == _POSITIONS else old.read(name)))
    copy_model_files(source, out)
    changes = {
        "preprocessor_config.json": {"max_image_size": {"longest_edge": side}},
        "processor_config.json": {"image_seq_len": (kept // config["scale_factor"]) ** 2},
        "config.json": {"vision_config": tower | {"image_size": side}},
    }
    for name, own in changes.items():
        write_json(out / name, read_json(out / name) | own)
    return str(out)


def trained(recipe: str | None, out: Path, cache_dir: Path, **keys: Any) -> str:
    """Trains, unless `out` holds this very training."""
    if not (out / RECORD_FILE).exists():
        frism_jax.train(recipe, out=out, cache_dir=cache_dir, **keys)
    elif [make_recipe(TrainRecipe, own) for own in read_record(out)["stages"]] != read_stages(
        read_recipe(recipe), keys
    ):
        raise InputError(f"{out} was trained with other settings. Name another WORK.")
    return str(out)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
