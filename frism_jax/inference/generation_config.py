"""A checkpoint's generation config: what is honoured, and what is not."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.inference.sampling import Sampling
from frism_jax.recipes import GenerateRecipe, make_recipe

DEFAULT_NEW_TOKENS = 256
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_SHARED = (*_SAMPLING, "repetition_penalty", "max_new_tokens", "min_new_tokens")
"""Keys of both the generation config and our recipe."""
_TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens")
_HANDLED = (*_SHARED, *_TOKEN_LISTS, "do_sample", "max_length", "eos_token_id")
_NO_EFFECT = (
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "_from_model_config"),
    *("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile", "renormalize_logits"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
)
_NEUTRAL_AT_ONE = (
    *("num_beams", "num_beam_groups", "num_return_sequences"),
    *("typical_p", "length_penalty", "encoder_repetition_penalty"),
)


@dataclasses.dataclass(frozen=True)
class Decoding:
    how: Sampling
    max_new_tokens: int | None
    max_length: int | None

    def limit(self, prompt_length: int) -> int:
        if self.max_new_tokens or not self.max_length:
            return self.max_new_tokens or DEFAULT_NEW_TOKENS
        if self.max_length <= prompt_length:
            raise InputError(f"The prompt fills the model's max_length, {self.max_length}. Pass --max-new-tokens.")
        return self.max_length - prompt_length


def decoding(stored: Mapping[str, Any], settings: GenerateRecipe, label: str) -> Decoding:
    """The user's settings over the checkpoint's. Sampling is off unless the user asks for it."""
    import transformers

    fields = vars(transformers.GenerationConfig())
    own = {key: value for key, value in stored.items() if key in fields and value is not None}
    idle = [key for key in own if key not in (*_HANDLED, *_NO_EFFECT) and (own[key] or 0) != (key in _NEUTRAL_AT_ONE)]
    if idle:
        progress.warn(f"These fields of the generation config of {label} are not supported: {', '.join(idle)}.")

    given = {key: value for key in _SHARED if (value := getattr(settings, key)) is not None}
    sample = any(key in given for key in _SAMPLING) if settings.sample is None else settings.sample
    if own.get("do_sample") and not sample and settings.sample is None:
        progress.log.info("The model's generation config asks for sampling. Decoding is greedy; pass --sample.")
    wanted = [key for key in _SHARED if key in own and (sample or key not in _SAMPLING)]
    try:
        checked = make_recipe(GenerateRecipe, {key: own[key] for key in wanted if key not in given})
        lists = {key: tuple(map(int, own.get(key, ()))) for key in _TOKEN_LISTS}
        max_length = int(own["max_length"]) if own.get("max_length", 20) != 20 else None  # 20 is an old default.
    except (TypeError, ValueError) as error:
        raise InputError(f"The generation config of {label} is invalid: {error}") from error
    values: dict[str, Any] = {"top_k": 50} | {key: getattr(checked, key) for key in wanted} | given | lists
    least = {"top_k": 1, "top_p": 0.01, "temperature": 0.01}
    if narrow := [key for key in least if sample and key not in given and 0 < values.get(key, 1) <= least[key]]:
        progress.warn(
            f"The {' and '.join(narrow)} of {label} make sampling all but greedy. "
            "Override them, as with --temperature 1 --set top_k=0 --set top_p=1."
        )
    limit = values.pop("max_new_tokens", None)
    return Decoding(Sampling(sample and values.get("temperature") != 0, **values), limit, max_length)
