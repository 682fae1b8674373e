"""Reads what the tensors of a PEFT LoRA adapter mean, from their names and the adapter's config.

Here a `name` is that of a tensor in the model that the adapter was trained on, and a `key` is that of a tensor in the
adapter's file.
"""

import dataclasses
import math
import re

from conversion.adapter import FOLD_WITH_PEFT, PEFT_PREFIX, adapter_config
from conversion.errors import InputError
from conversion.filenames import ADAPTER_CONFIG, ADAPTER_FILE
from conversion.layout import without_wrappers
from conversion.source import Source
from conversion.tensor_file import TensorFile
from conversion.tensors import BUFFERS

_LORA_NAME = re.compile(r"(?P<module>.+)\.lora_(?P<part>[^.]+(\.bias)?)(\.weight)?")
_LORA_PARTS = {"A", "B", "B.bias", "embedding_A", "embedding_B", "magnitude_vector"}
_TOKENS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")
_DEFAULT_ALPHA = 8
"""peft's default for `lora_alpha`."""


@dataclasses.dataclass(frozen=True)
class SavedTensor:
    """A tensor that the adapter holds whole: a trained bias, a resized embedding, or one of `modules_to_save`."""

    name: str
    key: str
    is_copy: bool
    """Whether peft trained a copy of the module, which then shares no weights with the rest of the model."""


@dataclasses.dataclass(frozen=True)
class LoRA:
    """The update `scaling · B A` of a weight. With DoRA, each output's weights are then scaled to a trained norm."""

    name: str
    scaling: float
    b_key: str
    a_key: str
    magnitude_key: str | None
    """The key of DoRA's norms, or None for plain LoRA."""
    is_embedding: bool


@dataclasses.dataclass(frozen=True)
class LoRABias:
    """The update `scaling · b` of a bias, where `b` is the bias that `lora_bias` gives the factor B."""

    name: str
    scaling: float
    key: str


@dataclasses.dataclass(frozen=True)
class TrainedTokens:
    """New values for the rows `ids` of an embedding or a head, from `trainable_token_indices`."""

    name: str
    key: str
    ids: tuple[int, ...]


Update = LoRA | LoRABias | TrainedTokens


class AdapterWeights:
    """An adapter's file, sorted into two kinds of tensor.

    Attributes:
        saved: The tensors that replace the base's.
        updates: The changes to the base's tensors, or to those that replace them.
    """

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.config = adapter_config(source)
        source.fetch([ADAPTER_FILE])
        if not (source.weights_folder / ADAPTER_FILE).exists():
            raise InputError(f"{source.name} has no {ADAPTER_FILE}. Save the adapter with safe_serialization=True.")
        self.file = TensorFile(source.weights_folder / ADAPTER_FILE)
        self._alpha_patterns = self._compile_alpha_patterns()
        self.saved: list[SavedTensor] = []
        self.updates: list[Update] = []

        lora_keys_by_module: dict[str, dict[str, str]] = {}
        for key in sorted(self.file.specs):
            # A trainer may have wrapped the model that peft wraps, as well as peft's model.
            name = without_wrappers(without_wrappers(key).removeprefix(PEFT_PREFIX))
            lora_match = _LORA_NAME.fullmatch(name)
            if lora_match:
                lora_keys_by_module.setdefault(lora_match["module"], {})[lora_match["part"]] = key
            elif name.endswith(_TOKENS_SUFFIX):
                module = name.removesuffix(_TOKENS_SUFFIX)
                self.updates.append(TrainedTokens(f"{module}.weight", key, self._token_ids(module)))
            elif ".original_module." not in name and not name.endswith(BUFFERS):
                name = _PEFT_WRAPPERS.sub("", name)
                self.saved.append(SavedTensor(name, key, is_copy=self._is_in_modules_to_save(name)))
        for module, key_by_part in lora_keys_by_module.items():
            self.updates += self._lora_updates(module, key_by_part)
        if not self.saved and not self.updates:
            raise InputError(f"The {ADAPTER_FILE} of {source.name} holds no weights. Save the adapter again.")

    def shape(self, key: str) -> tuple[int, ...]:
        """Returns the shape of a tensor in the adapter's file."""
        return self.file.specs[key].shape

    def _lora_updates(self, module: str, key_by_part: dict[str, str]) -> list[Update]:
        """Returns the update of a module's weight, and that of its bias if there is one."""
        unknown_parts = sorted(key_by_part.keys() - _LORA_PARTS)
        if unknown_parts:
            unknown_key = key_by_part[unknown_parts[0]]
            raise InputError(f"The adapter {self.name} holds {unknown_key}, which is unknown. {FOLD_WITH_PEFT}")
        is_embedding = "embedding_A" in key_by_part
        a_key = key_by_part.get("embedding_A" if is_embedding else "A")
        b_key = key_by_part.get("embedding_B" if is_embedding else "B")
        magnitude_key = key_by_part.get("magnitude_vector")
        if not a_key or not b_key or bool(magnitude_key) != bool(self.config.get("use_dora")):
            raise InputError(f"The adapter {self.name} lacks one factor of {module}, or its config. Get it again.")

        # A is [rank, inputs] and B is [outputs, rank]. For a convolution, B has further axes of length 1.
        a_shape = self.shape(a_key)
        b_shape = self.shape(b_key)
        if len(a_shape) < 2 or len(b_shape) < 2 or a_shape[0] == 0 or a_shape[0] != math.prod(b_shape[1:]):
            raise InputError(f"The factors of {module} in {self.name} differ in rank. Get the adapter again.")
        rank = a_shape[0]
        scaling = self._alpha(module) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

        updates: list[Update] = [LoRA(f"{module}.weight", scaling, b_key, a_key, magnitude_key, is_embedding)]
        if "B.bias" in key_by_part:
            updates.append(LoRABias(f"{module}.bias", scaling, key_by_part["B.bias"]))
        return updates

    def _compile_alpha_patterns(self) -> list[tuple[re.Pattern[str], float]]:
        """Returns each pattern of module names with its alpha. The last one, `lora_alpha`, matches every module."""
        try:
            alpha_by_pattern = self.config.get("alpha_pattern") or {}
            alphas = [*alpha_by_pattern.items(), (".*", self.config.get("lora_alpha", _DEFAULT_ALPHA))]
            return [(re.compile(rf"(.*\.)?({pattern})"), float(alpha)) for pattern, alpha in alphas]
        except (AttributeError, TypeError, ValueError, OverflowError, re.error) as error:
            raise self._invalid_config("lora_alpha or alpha_pattern") from error

    def _alpha(self, module: str) -> float:
        return next(alpha for pattern, alpha in self._alpha_patterns if pattern.fullmatch(module))

    def _token_ids(self, module: str) -> tuple[int, ...]:
        """Returns the tokens whose rows of `module` were trained.

        The config holds one list for the input embedding, or a list for each ending of a module's name.
        """
        ids = self.config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((listed for ending, listed in ids.items() if module.endswith(ending)), None)
        is_valid = isinstance(ids, list) and all(isinstance(token_id, int) and token_id >= 0 for token_id in ids)
        if not ids or not is_valid:
            raise self._invalid_config("trainable_token_indices")
        return tuple(ids)

    def _is_in_modules_to_save(self, name: str) -> bool:
        endings = self.config.get("modules_to_save") or []
        if not isinstance(endings, list):
            raise self._invalid_config("modules_to_save")
        return any(f"{ending}." in name for ending in endings)

    def _invalid_config(self, key: str) -> InputError:
        return InputError(f"{key} in the {ADAPTER_CONFIG} of {self.name} is invalid. Restore the file.")
