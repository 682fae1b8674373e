"""Lines up the decoders of a VLM, its donors and their bases, by tensor name. No Flax model is needed."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from conversion.errors import InputError
from conversion.reader import Checkpoint
from conversion.source import Source
from frism_jax import progress
from frism_jax.models.decoder import PROJECTIONS

_SIZES = (
    "hidden_size",
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_ADVICE = "The donor and its base must have the architecture of the VLM's language model."


@dataclasses.dataclass(frozen=True)
class Slot:
    """One matrix that is merged."""

    layer: int
    module: str

    def name(self, prefix: str) -> str:
        return f"{prefix}layers.{self.layer}.{PROJECTIONS[self.module]}.weight"


def _text_config(source: Source) -> dict[str, Any]:
    nested = source.config.get("text_config") or source.config.get("llm_config")
    return nested if isinstance(nested, dict) else source.config


def _rope_theta(config: dict[str, Any]) -> Any:
    return config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta")


def check_configs(vlm: Source, others: Sequence[Source]) -> None:
    """Refuses models that cannot fit, before their weights are downloaded."""
    ours = _text_config(vlm)
    for other in others:
        theirs = _text_config(other)
        clashes = [
            f"{key} is {ours[key]} against {theirs[key]}"
            for key in _SIZES
            if ours.get(key) and theirs.get(key) and ours[key] != theirs[key]
        ]
        if clashes:
            raise InputError(f"{vlm.name} and {other.name} do not fit: {', '.join(clashes)}. {_ADVICE}")


def check_pair(vlm: Source, donor: Source, base: Source) -> None:
    check_configs(vlm, [donor, base])
    if donor.folder == base.folder:
        raise nothing_to_inject(donor, base)
    theta, own = _rope_theta(_text_config(donor)), _rope_theta(_text_config(vlm))
    if theta and own and theta != own:
        progress.warn(f"{donor.name} uses rope theta {theta} and the VLM {own}. The output keeps the VLM's.")


def nothing_to_inject(donor: Source, base: Source) -> InputError:
    return InputError(
        f"The donor {donor.name} equals its base {base.name} in every merged matrix, so there is nothing "
        "to inject. Give as --base the model that the donor was fine-tuned from."
    )


class DecoderWeights:
    """The projections of a checkpoint's decoder, under whatever prefix they stand."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        label = checkpoint.source.name
        prefixes = [
            name.removesuffix("embed_tokens.weight")
            for name in checkpoint.specs
            if name.endswith("embed_tokens.weight")
        ]
        block = re.compile(re.escape(prefixes[0]) + r"layers\.(\d+)\.") if len(prefixes) == 1 else None
        layers = [int(match[1]) for name in checkpoint.specs if block and (match := block.match(name))]
        if not layers:
            raise InputError(f"{label} has no decoder in the Llama layout (embed_tokens, layers.N). {_ADVICE}")
        self.depth = max(layers) + 1
        slots = [Slot(layer, module) for layer in range(self.depth) for module in PROJECTIONS]
        self.names = {slot: slot.name(prefixes[0]) for slot in slots}
        for name in self.names.values():
            if name not in checkpoint.specs:
                raise InputError(f"{label} has no tensor {name}. Fused and expert layers cannot be merged.")
            if not checkpoint.specs[name].is_float:
                raise InputError(f"{name} of {label} is quantised. Use the full-precision model.")

    def shape(self, slot: Slot) -> tuple[int, ...]:
        return self.checkpoint.specs[self.names[slot]].shape

    def read(self, slot: Slot) -> Float[np.ndarray, "outputs inputs"]:
        return self.checkpoint.read(self.names[slot]).astype(np.float32)


class Alignment:
    """A VLM and its (donor, base) pairs, checked from their headers to have the same matrices."""

    def __init__(self, vlm: Checkpoint, pairs: Sequence[tuple[Checkpoint, Checkpoint]]) -> None:
        self.vlm = DecoderWeights(vlm)
        self.pairs = [(DecoderWeights(donor), DecoderWeights(base)) for donor, base in pairs]
        self.slots = list(self.vlm.names)
        for other in (weights for pair in self.pairs for weights in pair):
            both = f"{vlm.source.name} and {other.checkpoint.source.name} do not fit"
            if other.depth != self.vlm.depth:
                raise InputError(f"{both}: they have {self.vlm.depth} and {other.depth} layers. {_ADVICE}")
            for slot, name in self.vlm.names.items():
                if self.vlm.shape(slot) != other.shape(slot):
                    raise InputError(f"{both}: {name} is {self.vlm.shape(slot)} against {other.shape(slot)}. {_ADVICE}")

    def delta(self, slot: Slot) -> Float[np.ndarray, "outputs inputs"]:
        """The sum over donors of `donor - base`, in the checkpoints' layout."""
        first, *others = (donor.read(slot) - base.read(slot) for donor, base in self.pairs)
        return sum(others, first)
