"""PEFT LoRA adapters: their config and their base, and how one is written from factors."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from conversion.errors import InputError, list_first
from conversion.files import read_json, write_json
from conversion.layout import loaded_name
from conversion.private import local_name, restore_paths
from conversion.reader import TensorSpec
from conversion.source import ADAPTER_CONFIG, Source, locate
from conversion.writer import LazyTensors, write_tensor_file

ADAPTER_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
_FLOAT32 = np.dtype(np.float32)
FOLD_WITH_PEFT = "Fold it into its base with peft's merge_and_unload, and use that model."

_SUPPORTED_KEYS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config", "bias"),
    *("modules_to_save", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("use_dora", "lora_bias", "trainable_token_indices"),
}
"""Keys that `conversion.folding` applies, or that do not change the folded weights. Any other must be off."""
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""Other ways to start an adapter, such as PiSSA and LoftQ, change the base's weights too."""


def adapter_config(source: Source) -> dict[str, Any]:
    """The checked adapter_config.json."""
    config = read_json(source.folder / ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise InputError(f"{source.name} is a {config.get('peft_type')} adapter, not LoRA. {FOLD_WITH_PEFT}")
    used = [key for key, value in config.items() if value and key not in _SUPPORTED_KEYS]
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        used.append(f"init_lora_weights={config['init_lora_weights']}")
    if used:
        raise InputError(f"The adapter {source.name} uses {list_first(used)}, which is not supported. {FOLD_WITH_PEFT}")
    if config.get("lora_alpha") == 0 and not config.get("alpha_pattern"):
        raise InputError(
            f"The adapter {source.name} has lora_alpha 0, which multiplies its update by zero. "
            f"Set lora_alpha in its {ADAPTER_CONFIG} to the value that it was trained with."
        )
    return config


def adapter_base(source: Source) -> str:
    """The model that the adapter says it was trained on."""
    config = adapter_config(source)
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"The adapter {source.name} does not name its base. Pass --base.")
    return f"{name}@{config['revision']}" if config.get("revision") else restore_paths(str(name), source.home)


def locate_runnable(model: str | os.PathLike[str]) -> Source:
    """As `locate`. For a PEFT adapter, the base that it names, with the `adapter` noted."""
    if not (source := locate(model, adapters=True)).is_adapter:
        return source
    try:
        return dataclasses.replace(locate(adapter_base(source)), adapter=source)
    except InputError as error:
        fix = f"The adapter {source.name} needs its base, base_model_name_or_path in its {ADAPTER_CONFIG}."
        raise InputError(f"{error} {fix}") from error


def is_transposed(base: Source) -> bool:
    """Whether the blocks store [inputs, outputs]. peft goes by the kind of layer, whatever `fan_in_fan_out` says."""
    return base.config.get("model_type") == "gpt2"


def _public_name(base: Source) -> str:
    return base.name if base.revision or base.in_memory else local_name(base.home)


def write_adapter(
    folder: Path,
    base: Source,
    shapes: Mapping[str, tuple[int, int]],
    rank: int,
    factors: Callable[[str], tuple[np.ndarray, np.ndarray]],
) -> None:
    """Writes an adapter that adds `left @ right`, from `factors(name)`, to each named weight of the base.

    A matrix whose smaller side is below `rank` gets that side as its rank.
    """
    transposed = is_transposed(base)
    specs, sides, ranks = {}, {}, {}
    for name, shape in shapes.items():
        module = loaded_name(name, base.config.get("model_type")).removesuffix(".weight")
        outputs, inputs = shape[:: -1 if transposed else 1]
        ranks[module] = min(rank, *shape)
        for side, size in (("B", (outputs, ranks[module])), ("A", (ranks[module], inputs))):
            specs[f"{PEFT_PREFIX}{module}.lora_{side}.weight"] = TensorSpec(size, _FLOAT32)
            sides[f"{PEFT_PREFIX}{module}.lora_{side}.weight"] = name, side
    latest = functools.lru_cache(1)(factors)

    def read(key: str) -> np.ndarray:
        name, side = sides[key]
        left, right = latest(name)
        return {"B": right.T, "A": left.T}[side] if transposed else {"B": left, "A": right}[side]

    write_tensor_file(folder / ADAPTER_FILE, LazyTensors(specs, read), {"format": "pt"})
    most = max(ranks.values())
    lower = {module: own for module, own in ranks.items() if own != most}
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": _public_name(base),
        "revision": base.revision,
        # A pattern, since peft reads a list as endings of names, which a vision tower's layers may share.
        "target_modules": "|".join(map(re.escape, ranks)),
        "r": most,
        "lora_alpha": most,
        "rank_pattern": lower,
        "alpha_pattern": lower,
        "fan_in_fan_out": transposed,
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)
