"""Whether models can fit together, from their configs alone: before any weights are downloaded."""

from collections.abc import Sequence
from typing import Any

from conversion.errors import InputError, Misfit
from conversion.source import Source
from frism_jax import progress

_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads", "num_key_value_heads")
ADVICE = "The donor and its base must have the architecture of the VLM's language model."


def _text_config(source: Source) -> dict[str, Any]:
    nested = source.config.get("text_config") or source.config.get("llm_config")
    return nested if isinstance(nested, dict) else source.config


def _rope_theta(config: dict[str, Any]) -> Any:
    return config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta")


def check_configs(vlm: Source, others: Sequence[Source]) -> None:
    ours = _text_config(vlm)
    for other in others:
        theirs = _text_config(other)
        clashes = [
            f"{key} is {ours[key]} against {theirs[key]}"
            for key in _SIZES
            if ours.get(key) and theirs.get(key) and ours[key] != theirs[key]
        ]
        if clashes:
            raise Misfit(f"{vlm.name} and {other.name} do not fit: {', '.join(clashes)}. {ADVICE}")


def note_rope(vlm: Source, donor: Source) -> None:
    theta, own = _rope_theta(_text_config(donor)), _rope_theta(_text_config(vlm))
    if theta and own and theta != own:
        progress.warn(f"{donor.name} uses rope theta {theta} and {vlm.name} {own}. The output keeps {own}.")


def nothing_to_inject(donor: str, base: str) -> InputError:
    return InputError(
        f"The donor {donor} equals its base {base} in every merged matrix, so there is nothing "
        "to inject. Give as --base the model that the donor was fine-tuned from."
    )
