"""Finds the decoder in a checkpoint from its tensors' names, so that different models' tensors can be paired."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from conversion.errors import InputError
from conversion.tensors import BUFFERS, TensorSpec

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
KINDS = ("projections", "biases", "norms", "embedding", "head", "rest")
TEXT_CONFIG_KEYS = ("text_config", "llm_config")
"""Where a VLM's config holds that of its language model."""

_EMBEDDINGS = ("embed_tokens", "tok_embeddings", "word_embeddings", "embed_in", "wte", "embeddings")
_BLOCK = r"(?:layers|h|blocks)\.(\d+)\.(.+)"
_LLAVA_LIKE = (
    *("llava", "llava_next", "llava_next_video", "llava_onevision", "video_llava", "vipllava"),
    *("aya_vision", "fuyu", "gemma3", "got_ocr2", "internvl", "mistral3", "mllama", "paligemma"),
)
_HEAD = re.compile(r"(?P<parent>(?:.+\.)?)(?:lm_head|embed_out|output)\.(?P<part>weight|bias)")
_WRAPPERS = re.compile(r"^(?:module\.)+|(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_CONTAINERS = re.compile(r"^(?:(?:model|language_model|text_model|transformer)\.)+")


@dataclasses.dataclass(frozen=True)
class Slot:
    """A tensor's place, whatever prefix its checkpoint puts before it."""

    key: str
    """Such as `layers.3.mlp.up_proj.weight`, `norm.weight` or `lm_head.weight`."""
    kind: str = dataclasses.field(compare=False)
    """One of `KINDS`. Projections are the blocks' matrices, and the rest is what lies outside the decoder."""
    layer: int | None = dataclasses.field(default=None, compare=False)

    @property
    def module(self) -> str:
        """Such as `up_proj`."""
        return self.key.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]

    @property
    def has_token_rows(self) -> bool:
        return self.key in (EMBEDDING, HEAD)


EMBEDDING_SLOT, HEAD_SLOT = Slot(EMBEDDING, "embedding"), Slot(HEAD, "head")


def without_wrappers(name: str) -> str:
    """Removes what torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to a name."""
    while (shorter := _WRAPPERS.sub("", name)) != name:
        name = shorter
    return name


def plain_name(name: str) -> str:
    """Returns a spelling of a tensor's name that is the same in every release of transformers.

    transformers 4.52 moved the parts of a VLM: `language_model.model.layers` and `model.layers` became
    `model.language_model.layers`, and `visual` became `model.visual`. Later, `vision_tower.vision_model` became
    `vision_tower`.
    """
    name = _CONTAINERS.sub("", without_wrappers(name))
    return name.replace(".vision_model.", ".", 1)


def is_head_name(name: str) -> bool:
    """Returns whether this is the weight of the language modelling head, in any spelling."""
    return plain_name(name) in ("lm_head.weight", "embed_out.weight", "output.weight")


class NameIndex:
    """Finds the tensors of a checkpoint by their names in any spelling."""

    def __init__(self, names: Iterable[str]) -> None:
        self._spellings: dict[str, list[str]] = {}
        for name in names:
            self._spellings.setdefault(plain_name(name), []).append(name)

    def find(self, name: str) -> str | None:
        """Returns the stored name, or None if there is no such tensor or the name could mean several."""
        found = self._spellings.get(plain_name(name), [])
        if name in found:
            return name
        return found[0] if len(found) == 1 else None


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the language model, which a VLM's config holds under a key."""
    nested = (config[key] for key in TEXT_CONFIG_KEYS if isinstance(config.get(key), dict) and config[key])
    return next(nested, config)


def declared_tying(config: dict[str, Any]) -> bool | None:
    """Returns whether the config ties the head to the embedding, or None if it does not say."""
    values = [level.get("tie_word_embeddings") for level in (config, text_config(config))]
    declared = [value for value in values if value is not None]
    return any(declared) if declared else None


def find_slots(specs: Mapping[str, TensorSpec], label: str) -> dict[Slot, str]:
    """The name of each tensor by its slot, in the order of the layers."""
    embedding, prefix = _find_decoder([without_wrappers(name) for name in specs], label)
    block = re.compile(re.escape(prefix) + _BLOCK)
    slots = {}
    for stored_name, spec in specs.items():
        name = without_wrappers(stored_name)
        if name.endswith(BUFFERS):
            continue
        vector = "biases" if name.endswith("bias") else "norms"
        head = _HEAD.fullmatch(name)
        if name == embedding:
            slot = EMBEDDING_SLOT
        elif head and (prefix.startswith(head["parent"]) or not _CONTAINERS.sub("", head["parent"])):
            slot = Slot(f"lm_head.{head['part']}", "head")
        elif match := block.fullmatch(name):
            kind = "projections" if len(spec.shape) > 1 and vector == "norms" else vector
            slot = Slot(f"layers.{match[1]}.{match[2]}", kind, int(match[1]))
        elif name.startswith(prefix) and name.count(".") == embedding.count("."):
            slot = Slot(name.removeprefix(prefix), "embedding" if len(spec.shape) > 1 else vector)
        else:
            slot = Slot(f"/{stored_name}", "rest")
        slots[slot] = stored_name
    return dict(sorted(slots.items(), key=lambda item: (-1 if item[0].layer is None else item[0].layer, item[0].key)))


def _find_decoder(names: Sequence[str], label: str) -> tuple[str, str]:
    """The token embedding's name, and the prefix that it shares with numbered blocks."""
    for word in _EMBEDDINGS:
        found = [
            (name, prefix)
            for name in names
            if f".{name}".endswith(f".{word}.weight")
            for prefix in [name.removesuffix(f"{word}.weight")]
            if any(re.fullmatch(re.escape(prefix) + _BLOCK, other) for other in names)
        ]
        if len(found) > 1:
            raise InputError(f"{label} has several stacks of layers ({found[0][1]}, {found[1][1]}). Use a decoder.")
        if found:
            return found[0]
    raise InputError(
        f"{label} has no decoder that can be found by name: a token embedding such as embed_tokens, "
        "beside blocks such as layers.0. Use a decoder-only language model, or a VLM built on one."
    )


def loaded_name(name: str, model_type: object) -> str:
    """What transformers calls a decoder's tensor in a model loaded for generation. It renames older files' tensors."""
    if model_type in _LLAVA_LIKE and name.startswith("language_model.model."):
        return name.replace("language_model.model.", "model.language_model.", 1)
    if model_type in ("qwen2_vl", "qwen2_5_vl") and name.startswith("model.layers."):
        return name.replace("model.", "model.language_model.", 1)
    return {"h": "transformer.", "layers": "model."}.get(name.partition(".")[0], "") + name
