"""Reads what the tensors of a PEFT LoRA adapter mean, from their names and the adapter's config."""

import dataclasses
import math
import re

from conversion.adapter import ADAPTER_FILE, FOLD_WITH_PEFT, PEFT_PREFIX, adapter_config
from conversion.errors import InputError
from conversion.layout import without_wrappers
from conversion.reader import BUFFERS, TensorFile
from conversion.source import ADAPTER_CONFIG, Source

_LORA_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<part>[^.]+(\.bias)?)(\.weight)?")
_LORA_PARTS = {"A", "B", "B.bias", "embedding_A", "embedding_B", "magnitude_vector"}
_TOKENS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")


@dataclasses.dataclass(frozen=True)
class SavedTensor:
    """A tensor that the adapter holds whole: a trained bias, a resized embedding, or one of `modules_to_save`."""

    name: str
    """The tensor's name in the model that the adapter was trained on."""
    key: str
    """Its name in the adapter's file."""
    is_copy: bool
    """Whether peft trained a copy of the module, which then shares no weights with the rest of the model."""


@dataclasses.dataclass(frozen=True)
class LoRA:
    """The update `scaling · up @ down` of the tensor `name`. The other strings are names in the adapter's file."""

    name: str
    scaling: float
    up: str
    down: str | None = None
    """None for the update of a bias, which is `scaling · up`."""
    magnitude: str | None = None
    """DoRA's norm of each output's weights."""
    is_embedding: bool = False


@dataclasses.dataclass(frozen=True)
class TrainedTokens:
    """New values for the rows `ids` of the tensor `name`, from `trainable_token_indices`."""

    name: str
    key: str
    ids: tuple[int, ...]


class AdapterWeights:
    """An adapter's file, sorted into the tensors that replace the base's and the updates that change them."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self.config = adapter_config(source)
        source.fetch([ADAPTER_FILE])
        if not (source.home / ADAPTER_FILE).exists():
            raise InputError(f"{source.name} has no {ADAPTER_FILE}. Save the adapter with safe_serialization=True.")
        self.file = TensorFile(source.home / ADAPTER_FILE)
        self._alpha_patterns = self._compile_alpha_patterns()
        self.saved: list[SavedTensor] = []
        self.updates: list[LoRA | TrainedTokens] = []

        parts_by_module: dict[str, dict[str, str]] = {}
        for key in sorted(self.file.specs):
            name = without_wrappers(without_wrappers(key).removeprefix(PEFT_PREFIX))
            if match := _LORA_KEY.fullmatch(name):
                parts_by_module.setdefault(match["module"], {})[match["part"]] = key
            elif name.endswith(_TOKENS_SUFFIX):
                module = name.removesuffix(_TOKENS_SUFFIX)
                self.updates.append(TrainedTokens(f"{module}.weight", key, self._token_ids(module)))
            elif ".original_module." not in name and not name.endswith(BUFFERS):
                name = _PEFT_WRAPPERS.sub("", name)
                self.saved.append(SavedTensor(name, key, self._is_in_modules_to_save(name)))
        for module, parts in parts_by_module.items():
            self.updates += self._lora_updates(module, parts)
        if not self.saved and not self.updates:
            raise InputError(f"The {ADAPTER_FILE} of {source.name} holds no weights. Save the adapter again.")

    def _lora_updates(self, module: str, parts: dict[str, str]) -> list[LoRA]:
        if unknown := sorted(parts.keys() - _LORA_PARTS):
            raise InputError(f"The adapter {self._name} holds {parts[unknown[0]]}, which is unknown. {FOLD_WITH_PEFT}")
        is_embedding = "embedding_A" in parts
        down = parts.get("embedding_A" if is_embedding else "A")
        up = parts.get("embedding_B" if is_embedding else "B")
        magnitude = parts.get("magnitude_vector")
        if not down or not up or bool(magnitude) != bool(self.config.get("use_dora")):
            raise InputError(f"The adapter {self._name} lacks one factor of {module}, or its config. Get it again.")

        down_shape, up_shape = self.file.specs[down].shape, self.file.specs[up].shape
        if min(len(down_shape), len(up_shape)) < 2 or not 0 < down_shape[0] == math.prod(up_shape[1:]):
            raise InputError(f"The factors of {module} in {self._name} differ in rank. Get the adapter again.")
        rank = down_shape[0]
        scaling = self._alpha(module) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

        updates = [LoRA(f"{module}.weight", scaling, up, down, magnitude, is_embedding)]
        if "B.bias" in parts:
            updates.append(LoRA(f"{module}.bias", scaling, parts["B.bias"]))
        return updates

    def _compile_alpha_patterns(self) -> list[tuple[re.Pattern[str], float]]:
        """Returns each pattern of module names with its alpha. The last one, `lora_alpha`, matches every module."""
        try:
            alphas = [*(self.config.get("alpha_pattern") or {}).items(), (".*", self.config.get("lora_alpha", 8))]
            return [(re.compile(rf"(.*\.)?({pattern})"), float(alpha)) for pattern, alpha in alphas]
        except (AttributeError, TypeError, ValueError, OverflowError, re.error) as error:
            raise self._invalid("lora_alpha or alpha_pattern") from error

    def _alpha(self, module: str) -> float:
        return next(alpha for pattern, alpha in self._alpha_patterns if pattern.fullmatch(module))

    def _token_ids(self, module: str) -> tuple[int, ...]:
        """The config holds one list for the input embedding, or a list for each ending of a module's name."""
        ids = self.config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((listed for ending, listed in ids.items() if module.endswith(ending)), None)
        if not isinstance(ids, list) or not ids or not all(isinstance(id, int) and id >= 0 for id in ids):
            raise self._invalid("trainable_token_indices")
        return tuple(ids)

    def _is_in_modules_to_save(self, name: str) -> bool:
        endings = self.config.get("modules_to_save") or []
        if not isinstance(endings, list):
            raise self._invalid("modules_to_save")
        return any(f"{ending}." in name for ending in endings)

    def _invalid(self, key: str) -> InputError:
        return InputError(f"{key} in the {ADAPTER_CONFIG} of {self._name} is invalid. Restore the file.")
