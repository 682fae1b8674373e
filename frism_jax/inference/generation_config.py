"""Combines a checkpoint's `generation_config.json` with the user's settings, and warns of unsupported fields."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.inference.sampling import Sampling
from frism_jax.recipes import GenerateRecipe, make_recipe

DEFAULT_NEW_TOKENS = 256
_DEFAULT_TOP_K = 50
"""transformers samples with this `top_k` if the config names none."""
_LEGACY_MAX_LENGTH = 20
"""transformers' old default for `max_length`. Many configs have it written out, and none of them means it."""
_NEARLY_GREEDY = {"top_k": 1, "top_p": 0.01, "temperature": 0.01}
"""At or below any of these values, sampling almost always picks the best token."""

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
_RECIPE_KEYS = (*_SAMPLING_KEYS, "repetition_penalty", "max_new_tokens", "min_new_tokens")
"""The keys that a generation config and a `GenerateRecipe` have in common."""
_TOKEN_LIST_KEYS = ("suppress_tokens", "begin_suppress_tokens")
_SUPPORTED_KEYS = (*_RECIPE_KEYS, *_TOKEN_LIST_KEYS, "do_sample", "max_length", "eos_token_id")
_IRRELEVANT_KEYS = (
    "bos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "transformers_version",
    "_from_model_config",
    "use_cache",
    "cache_implementation",
    "cache_config",
    "compile_config",
    "disable_compile",
    "renormalize_logits",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
    "return_dict_in_generate",
)
"""Keys that do not change which tokens are generated."""
_OFF_AT_ONE_KEYS = (
    "num_beams",
    "num_beam_groups",
    "num_return_sequences",
    "typical_p",
    "length_penalty",
    "encoder_repetition_penalty",
)
"""Unsupported keys whose feature is off at the value 1. The others are off at 0, false or an empty value."""


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How tokens are chosen, and how long an answer may be."""

    sampling: Sampling
    max_new_tokens: int | None
    max_length: int | None
    """A limit on the prompt and the answer together. It applies only without `max_new_tokens`."""

    def limit(self, prompt_length: int) -> int:
        """Returns how many tokens may be generated after a prompt of this length."""
        if self.max_new_tokens:
            return self.max_new_tokens
        if not self.max_length:
            return DEFAULT_NEW_TOKENS
        if self.max_length <= prompt_length:
            raise InputError(f"The prompt fills the model's max_length, {self.max_length}. Pass --max-new-tokens.")
        return self.max_length - prompt_length


def resolve_decoding(stored: Mapping[str, Any], settings: GenerateRecipe, label: str) -> Decoding:
    """Returns the checkpoint's generation config `stored`, overridden by the user's `settings`.

    Decoding is greedy unless the user asks for sampling or sets one of its keys, whatever the checkpoint's `do_sample`
    says. `label` names the model in messages.
    """
    import transformers

    known_keys = vars(transformers.GenerationConfig())
    config = {key: value for key, value in stored.items() if key in known_keys and value is not None}
    _warn_of_unsupported_keys(config, label)

    overrides = {key: getattr(settings, key) for key in _RECIPE_KEYS if getattr(settings, key) is not None}
    sample = settings.sample
    if sample is None:
        sample = any(key in overrides for key in _SAMPLING_KEYS)
        if config.get("do_sample") and not sample:
            progress.log.info("The model's generation config asks for sampling. Decoding is greedy; pass --sample.")

    inherited_keys = [key for key in _RECIPE_KEYS if key in config and key not in overrides]
    if not sample:
        inherited_keys = [key for key in inherited_keys if key not in _SAMPLING_KEYS]
    try:
        validated = make_recipe(GenerateRecipe, {key: config[key] for key in inherited_keys})
        token_lists = {key: tuple(map(int, config.get(key, ()))) for key in _TOKEN_LIST_KEYS}
        max_length = None
        if config.get("max_length", _LEGACY_MAX_LENGTH) != _LEGACY_MAX_LENGTH:
            max_length = int(config["max_length"])
    except (TypeError, ValueError) as error:
        raise InputError(f"The generation config of {label} is invalid: {error}") from error
    inherited = {key: getattr(validated, key) for key in inherited_keys}
    if sample:
        _warn_if_nearly_greedy(inherited, label)

    values: dict[str, Any] = {"top_k": _DEFAULT_TOP_K} | inherited | overrides | token_lists
    max_new_tokens = values.pop("max_new_tokens", None)
    sampling = Sampling(sample=sample and values.get("temperature") != 0, **values)
    return Decoding(sampling, max_new_tokens, max_length)


def _warn_of_unsupported_keys(config: Mapping[str, Any], label: str) -> None:
    """Names the keys that switch on a feature that is not implemented, such as beam search."""
    unsupported = []
    for key, value in config.items():
        is_on = value != 1 if key in _OFF_AT_ONE_KEYS else bool(value)
        if is_on and key not in _SUPPORTED_KEYS and key not in _IRRELEVANT_KEYS:
            unsupported.append(key)
    if unsupported:
        progress.warn(f"These fields of the generation config of {label} are not supported: {', '.join(unsupported)}.")


def _warn_if_nearly_greedy(inherited: Mapping[str, Any], label: str) -> None:
    """Warns if the user asked for sampling, and the values taken from the checkpoint defeat it."""
    narrow_keys = [key for key, bound in _NEARLY_GREEDY.items() if key in inherited and 0 < inherited[key] <= bound]
    if narrow_keys:
        progress.warn(
            f"The {' and '.join(narrow_keys)} of {label} make sampling all but greedy. "
            "Override them, as with --temperature 1 --set top_k=0 --set top_p=1."
        )
