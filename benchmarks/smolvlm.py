"""What the experiments on the real SmolVLM have in common: a cheaper copy of the model, and resumable training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import frism_jax
from conversion.checkpoint import Checkpoint
from conversion.files import read_json, write_json
from conversion.model_files import copy_model_files
from conversion.private import full_record
from conversion.record import RECORD_FILE
from conversion.source import locate
from conversion.tensors import TensorSpec
from conversion.writer import LazyTensors, write_weights
from frism_jax.jobs.train.settings import read_stages
from frism_jax.methods.training_methods import train_recipe_class
from frism_jax.models.placement import prefer_mixed
from frism_jax.recipes import DeviceOptions, make_recipe, read_recipe

_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FULL_TILE_SIDE = 512
"""The side of the published model's image tiles, in pixels."""
_POSITION_EMBEDDING = "model.vision_model.embeddings.position_embedding.weight"


def cpu_precision() -> str:
    """Returns the faster `compute_dtype` for this CPU: `mixed` if it multiplies in bfloat16, and otherwise float32."""
    return prefer_mixed(DeviceOptions()).compute_dtype or "float32"


def smolvlm_at_resolution(side: int, root: Path, adjacent_positions: bool = False) -> str:
    """Returns the Hub id or the folder of a SmolVLM whose tiles are `side` pixels wide.

    For any side but the published one, a copy of the model is written under `root`, unless it is there already. Its
    patches take positions that are spread over a full tile, or with `adjacent_positions` those of its top left corner.
    """
    if side == FULL_TILE_SIDE:
        return _VLM
    out = root / (f"smolvlm-{side}-adjacent" if adjacent_positions else f"smolvlm-{side}")
    if not (out / "config.json").exists():
        _write_resized(Checkpoint(locate(_VLM)), side, adjacent_positions, out)
    return str(out)


def _write_resized(checkpoint: Checkpoint, side: int, adjacent_positions: bool, out: Path) -> None:
    """Writes a copy of SmolVLM whose position embedding and config files are for tiles of `side` pixels."""
    config = checkpoint.source.config
    vision_config = config["vision_config"]
    full_grid = vision_config["image_size"] // vision_config["patch_size"]
    grid = side // vision_config["patch_size"]
    coordinates = np.arange(grid) if adjacent_positions else np.arange(grid) * full_grid // grid
    patch_indices = coordinates[:, None] * full_grid + coordinates
    positions = checkpoint.read(_POSITION_EMBEDDING)[patch_indices.ravel()]

    def read(name: str) -> np.ndarray:
        return positions if name == _POSITION_EMBEDDING else checkpoint.read(name)

    specs = {**checkpoint.specs, _POSITION_EMBEDDING: TensorSpec(positions.shape, positions.dtype)}
    out.mkdir(parents=True, exist_ok=True)
    write_weights(out, LazyTensors(specs, read))
    copy_model_files(checkpoint.source, out)

    tokens_per_tile = (grid // config["scale_factor"]) ** 2
    _update_json(out / "preprocessor_config.json", {"max_image_size": {"longest_edge": side}})
    _update_json(out / "processor_config.json", {"image_seq_len": tokens_per_tile})
    _update_json(out / "config.json", {"vision_config": {**vision_config, "image_size": side}})


def _update_json(path: Path, changes: Mapping[str, Any]) -> None:
    write_json(path, {**read_json(path), **changes})


def train_once(recipe: str | None, out: Path, cache_dir: Path, **keys: Any) -> str:
    """Trains a model into `out` unless it is there already, and returns that folder.

    A folder that was trained with other settings is refused, so that no table reports a stale model.
    """
    if not (out / RECORD_FILE).exists():
        frism_jax.train(recipe, out=out, cache_dir=cache_dir, **keys)
        return str(out)
    stored_stages = [make_recipe(train_recipe_class(), stage) for stage in full_record(out)["stages"]]
    if stored_stages != read_stages(read_recipe(recipe), keys):
        raise frism_jax.InputError(f"{out} was trained with other settings. Name another WORK.")
    return str(out)
