"""PEFT LoRA adapters: one read as the model that it makes of its base, and one written from factors."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conversion.errors import InputError, Misfit, some
from conversion.files import hash_files, read_json, write_json
from conversion.layout import loaded_name
from conversion.private import local_name, restore_paths
from conversion.reader import Checkpoint, TensorFile, TensorSpec
from conversion.source import ADAPTER_CONFIG, Source, locate
from conversion.writer import InTurn, write_tensor_file

ADAPTER_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(re.escape(_PREFIX) + r"(.+)\.lora_([AB])\.weight")
_FLOAT32 = np.dtype(np.float32)
_FOLD = "Fold it into its base with peft's merge_and_unload, and use that model."

_PLAIN_KEYS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config", "bias"),
    *("modules_to_save", "ensure_weight_tying"),
}
"""Keys that leave the update at scaling · B A, or whose effect shows as extra tensors. Any other must be off."""
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""Other ways to start an adapter, such as PiSSA and LoftQ, change the base's weights too."""


def adapter_config(source: Source) -> dict[str, Any]:
    """The checked adapter_config.json."""
    config = read_json(source.folder / ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise InputError(f"{source.name} is a {config.get('peft_type')} adapter, not LoRA. {_FOLD}")
    used = [key for key, value in config.items() if value and key not in _PLAIN_KEYS]
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        used.append(f"init_lora_weights={config['init_lora_weights']}")
    if used:
        raise InputError(f"The adapter {source.name} uses {some(used)}, which is not supported. {_FOLD}")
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


def _is_transposed(base: Source) -> bool:
    """Whether the blocks store [inputs, outputs]. peft goes by the kind of layer, whatever `fan_in_fan_out` says."""
    return base.config.get("model_type") == "gpt2"


class _Update(NamedTuple):
    down: str
    up: str
    scaling: float


class Adapted(Checkpoint):
    """A base with an adapter folded in, in float32, as it is read. Its `source` is the base's."""

    def __init__(self, adapter: Source, base: Checkpoint, aliases: Mapping[str, str] | None = None) -> None:
        """`aliases` lead from more of transformers' names for the loaded model's tensors to the stored ones."""
        self.source, self._adapter, self._base = base.source, adapter, base
        config = adapter_config(adapter)
        adapter.fetch([ADAPTER_FILE])
        if not (adapter.home / ADAPTER_FILE).exists():
            raise InputError(f"{adapter.name} has no {ADAPTER_FILE}. Save the adapter with safe_serialization=True.")
        self._file, self._transposed = TensorFile(adapter.home / ADAPTER_FILE), _is_transposed(base.source)
        if others := [name for name in self._file.specs if not _FACTOR.fullmatch(name)]:
            raise InputError(f"The adapter {adapter.name} holds more than LoRA on matrices: {some(others)}. {_FOLD}")

        names = {loaded_name(name, base.source.config.get("model_type")): name for name in base.specs}
        names |= {**(aliases or {}), **{name: name for name in base.specs}}
        self._updates = {}
        for module in sorted({match[1] for name in self._file.specs if (match := _FACTOR.fullmatch(name))}):
            name = names.get(f"{module}.weight", "")
            self._updates[name] = self._update(module, base.specs.get(name), config)
        self.specs = base.specs | {name: TensorSpec(base.specs[name].shape, _FLOAT32) for name in self._updates}

    def _update(self, module: str, weight: TensorSpec | None, config: Mapping[str, Any]) -> _Update:
        down, up = (f"{_PREFIX}{module}.lora_{side}.weight" for side in "AB")
        if not {down, up} <= set(self._file.specs):
            raise InputError(f"The adapter {self.name} lacks one factor of {module}. Get it again.")
        a, b = self._file.specs[down].shape, self._file.specs[up].shape
        shape = weight.shape[:: -1 if self._transposed else 1] if weight else None
        if len(a) != 2 or len(b) != 2 or a[0] != b[1] or shape != (b[0], a[1]):
            raise Misfit(
                f"The adapter {self.name} and {self._base.name} do not fit: the base stores no {module} of its shape. "
                f"Give as --base the model that the adapter was trained on. If the head is tied: {_FOLD}"
            )
        try:
            patterns = config.get("alpha_pattern") or {}
            own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            alpha = float(next(own, config.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise InputError(f"lora_alpha or alpha_pattern of {self.name} is invalid. Restore the file.") from error
        return _Update(down, up, alpha / (math.sqrt(a[0]) if config.get("use_rslora") else a[0]))

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        weight = self._base.read_rows(name, rows)
        if not (update := self._updates.get(name)):
            return weight
        down, up = (self._file.read(factor).astype(np.float32) for factor in (update.down, update.up))
        left, right = (down.T, up.T) if self._transposed else (up, down)
        return weight.astype(np.float32) + np.float32(update.scaling) * (left[rows.start : rows.stop] @ right)

    @property
    def name(self) -> str:
        return self._adapter.name

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._base.fingerprint + hash_files([self._file.path, self._adapter.folder / ADAPTER_CONFIG])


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
    transposed = _is_transposed(base)
    specs, sides, ranks = {}, {}, {}
    for name, shape in shapes.items():
        module = loaded_name(name, base.config.get("model_type")).removesuffix(".weight")
        outputs, inputs = shape[:: -1 if transposed else 1]
        ranks[module] = min(rank, *shape)
        for side, size in (("B", (outputs, ranks[module])), ("A", (ranks[module], inputs))):
            specs[f"{_PREFIX}{module}.lora_{side}.weight"] = TensorSpec(size, _FLOAT32)
            sides[f"{_PREFIX}{module}.lora_{side}.weight"] = name, side
    latest = functools.lru_cache(1)(factors)

    def read(key: str) -> np.ndarray:
        name, side = sides[key]
        left, right = latest(name)
        return {"B": right.T, "A": left.T}[side] if transposed else {"B": left, "A": right}[side]

    write_tensor_file(folder / ADAPTER_FILE, InTurn(specs, read), {"format": "pt"})
    most = max(ranks.values())
    lower = {module: own for module, own in ranks.items() if own != most}
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.name if base.revision else local_name(base.home),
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
