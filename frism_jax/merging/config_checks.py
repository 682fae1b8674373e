"""Whether models can fit together, from their configs alone: before any weights are downloaded."""

from collections.abc import Sequence
from typing import Any

from conversion.errors import IncompatibleModels, InputError, list_first
from conversion.layout import text_config
from conversion.reader import Checkpoint
from conversion.source import Source
from conversion.tokens import Clash, token_clashes
from frism_jax import progress

_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_LISTED_TOKENS = 20
ADVICE = "The donor and its base must have the architecture of the VLM's language model."


def _rope_theta(config: dict[str, Any]) -> Any:
    nested = config.get("rope_parameters")
    return config.get("rope_theta") or (nested.get("rope_theta") if isinstance(nested, dict) else None)


def check_configs(vlm: Source, others: Sequence[Source]) -> None:
    ours = text_config(vlm.config)
    for other in others:
        theirs = text_config(other.config)
        clashes = [
            f"{key} is {ours[key]} against {theirs[key]}"
            for key in _SIZES
            if ours.get(key) and theirs.get(key) and ours[key] != theirs[key]
        ]
        if clashes:
            raise IncompatibleModels(f"{vlm.name} and {other.name} do not fit: {', '.join(clashes)}. {ADVICE}")


def note_rope(vlm: Source, donor: Source) -> None:
    donor_theta, vlm_theta = _rope_theta(text_config(donor.config)), _rope_theta(text_config(vlm.config))
    if donor_theta and vlm_theta and donor_theta != vlm_theta:
        progress.warn(
            f"{donor.name} uses rope theta {donor_theta} and {vlm.name} {vlm_theta}. The output keeps {vlm_theta}."
        )


def has_vision_tower(source: Source) -> bool:
    return "vision_config" in source.config or "visual" in source.config


def reported_clashes(vlm: Checkpoint, other: Checkpoint) -> list[Clash] | None:
    """As `token_clashes`. It warns of ids that the two use differently, and of tokens that the VLM lacks."""
    clashes = token_clashes(vlm.source, other.source)
    tokens_of_other = [clash for clash in clashes or () if clash.second is not None]
    if used := [clash for clash in tokens_of_other if clash.first is not None]:
        progress.warn(
            f"The tokenizers of {vlm.name} and {other.name} disagree on {len(used)} ids, such as {used[0].id} "
            f"({used[0].first!r} against {used[0].second!r}). Those rows are not merged."
        )
    if added := [f"{clash.second!r} ({clash.id})" for clash in tokens_of_other if clash.first is None]:
        progress.warn(
            f"{other.name} has tokens at ids that {vlm.name} does not use: {list_first(added, _LISTED_TOKENS)}. "
            "The output keeps the VLM's tokenizer, so it lacks these tokens, and their rows are not merged."
        )
    return clashes


def nothing_to_inject(donor: str, base: str) -> InputError:
    return InputError(
        f"The donor {donor} equals its base {base} in every merged matrix, so there is nothing "
        "to inject. Give as --base the model that the donor was fine-tuned from."
    )
