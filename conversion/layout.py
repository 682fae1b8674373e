"""Finds the decoder in a checkpoint from its tensors' names, so that different models' tensors can be paired."""

import dataclasses
import re
from collections.abc import Mapping

from conversion.errors import InputError
from conversion.reader import BUFFERS, TensorSpec

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
KINDS = ("projections", "biases", "norms", "embedding", "head", "rest")

_EMBEDDINGS = ("embed_tokens", "tok_embeddings", "word_embeddings", "embed_in", "wte", "embeddings")
_BLOCK = r"(?:layers|h|blocks)\.(\d+)\.(.+)"
_LLAVA_LIKE = (
    *("llava", "llava_next", "llava_next_video", "llava_onevision", "video_llava", "vipllava"),
    *("aya_vision", "fuyu", "gemma3", "got_ocr2", "internvl", "mistral3", "mllama", "paligemma"),
)
_HEAD = re.compile(r"(?:(?:model\.)?language_model\.)?(?:lm_head|embed_out|output)\.(weight|bias)")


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


def find_slots(specs: Mapping[str, TensorSpec], label: str) -> dict[Slot, str]:
    """The name of each tensor by its slot, in the order of the layers."""
    embedding, prefix = _find_decoder(specs, label)
    block = re.compile(re.escape(prefix) + _BLOCK)
    slots = {}
    for name, spec in specs.items():
        if name.endswith(BUFFERS):
            continue
        vector = "biases" if name.endswith("bias") else "norms"
        if name == embedding:
            slot = Slot(EMBEDDING, "embedding")
        elif match := _HEAD.fullmatch(name):
            slot = Slot(f"lm_head.{match[1]}", "head")
        elif match := block.fullmatch(name):
            kind = "projections" if len(spec.shape) > 1 and vector == "norms" else vector
            slot = Slot(f"layers.{match[1]}.{match[2]}", kind, int(match[1]))
        elif name.startswith(prefix) and name.count(".") == embedding.count("."):
            slot = Slot(name.removeprefix(prefix), "embedding" if len(spec.shape) > 1 else vector)
        else:
            slot = Slot(f"/{name}", "rest")
        slots[slot] = name
    return dict(sorted(slots.items(), key=lambda item: (-1 if item[0].layer is None else item[0].layer, item[0].key)))


def _find_decoder(specs: Mapping[str, TensorSpec], label: str) -> tuple[str, str]:
    """The token embedding's name, and the prefix that it shares with numbered blocks."""
    for word in _EMBEDDINGS:
        found = [
            (name, prefix)
            for name in specs
            if f".{name}".endswith(f".{word}.weight")
            for prefix in [name.removesuffix(f"{word}.weight")]
            if any(re.fullmatch(re.escape(prefix) + _BLOCK, other) for other in specs)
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
