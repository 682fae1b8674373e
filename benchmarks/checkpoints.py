"""Three real checkpoints of one shape, and recipes for them in mergekit's format."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from conversion.model_files import copy_model_files
from conversion.reader import Checkpoint
from conversion.source import locate
from conversion.writer import LazyTensors, write_weights

VLMS = {"135M": "SmolVLM-256M-Instruct", "360M": "SmolVLM-500M-Instruct"}
WEIGHTS, DENSITY, GAMMA = (0.6, 0.4), 0.5, 0.01


def prepare(size: str, work: Path) -> list[Path]:
    """SmolLM2, its Instruct model, and the language model of the SmolVLM of that size, as local folders."""
    base, instruct, vlm = (
        Checkpoint(locate(f"HuggingFaceTB/{name}"))
        for name in (f"SmolLM2-{size}", f"SmolLM2-{size}-Instruct", VLMS[size])
    )
    tower = LazyTensors(
        base.specs, lambda name: vlm.read(name.replace("model.", "model.text_model."))[: base.specs[name].shape[0]]
    )
    models = {
        "base": LazyTensors(base.specs, base.read),
        "instruct": LazyTensors(instruct.specs, instruct.read),
        "tower": tower,
    }
    for name, tensors in models.items():
        shutil.rmtree(folder := work / size / name, ignore_errors=True)
        folder.mkdir(parents=True)
        write_weights(folder, tensors)
        copy_model_files((instruct if name == "instruct" else base).source, folder)
    return [work / size / name for name in models]


def write_recipe(method: str, folders: list[Path]) -> Path:
    base, *donors = map(str, folders)
    recipe: dict[str, Any] = {"merge_method": method, "base_model": base, "dtype": "float32", "out_dtype": "bfloat16"}
    recipe["models"] = [{"model": donor, "parameters": {"weight": w}} for donor, w in zip(donors, WEIGHTS, strict=True)]
    if method == "linear":
        recipe["parameters"] = {"weight": 0.5}
    elif method == "slerp":
        t = [{"filter": "self_attn", "value": [0, 0.5, 0.3, 0.7, 1]}, {"value": 0.4}]
        recipe |= {"models": [{"model": donors[1]}], "parameters": {"t": t}}
    elif method == "model_stock":
        recipe["models"] = [{"model": donor} for donor in donors]
    elif method != "task_arithmetic":
        recipe["parameters"] = {"density": DENSITY} | ({"gamma": GAMMA} if "breadcrumbs" in method else {})
    path = folders[0].parent / f"{method}.yaml"
    path.write_text(yaml.safe_dump(recipe))
    return path
