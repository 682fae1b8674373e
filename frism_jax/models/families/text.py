"""Llama, Mistral, Qwen2 and Qwen3: as language models, and as the decoders of the VLMs."""

from typing import Any

import numpy as np

from conversion.errors import InputError
from frism_jax.models.decoder import DecoderConfig, decoder_rules
from frism_jax.models.family import Family, LanguageModel, ModelConfig
from frism_jax.nn import rope

LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3")
_KINDS = {kind: kind for kind in LANGUAGE_MODELS}
_KINDS |= {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
_SECTIONS = {"qwen2_vl_text": (16, 24, 24), "qwen2_5_vl_text": (16, 24, 24), "qwen3_vl_text": (24, 20, 20)}
"""The models with multimodal rope, and by default how many frequencies follow time, height and width."""


def decoder_config(config: Any, tied: bool = False, deep_layers: int = 0) -> DecoderConfig:
    if not (kind := _KINDS.get(config.model_type)):
        experts = " (a mixture of experts)" if "moe" in config.model_type or config.model_type == "mixtral" else ""
        raise InputError(
            f"the language model '{config.model_type}'{experts} is not implemented; {', '.join(LANGUAGE_MODELS)} are"
        )
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise InputError("sliding attention in some of the layers (use_sliding_window, layer_types) is not implemented")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    biased = kind in ("llama", "qwen3") and config.attention_bias
    return DecoderConfig(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        mlp_width=config.intermediate_size,
        max_length=config.max_position_embeddings,
        rope=_rope(config, head_size),
        norm_epsilon=config.rms_norm_eps,
        activation=config.hidden_act,
        qkv_bias=biased or kind == "qwen2",
        output_bias=biased,
        mlp_bias=kind == "llama" and config.mlp_bias,
        head_norms=kind == "qwen3",
        window=config.sliding_window if kind == "mistral" else None,
        deep_layers=deep_layers,
        tied=bool(tied or getattr(config, "tie_word_embeddings", False)),
    )


def _rope(config: Any, head_size: int) -> rope.Rope:
    settings = config.rope_parameters
    if settings.get("partial_rotary_factor", 1) not in (1, None):
        raise InputError("partial_rotary_factor is not implemented")
    frequencies = rope.frequencies(head_size, float(settings["rope_theta"]))
    if settings["rope_type"] == "llama3":
        keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        frequencies = rope.llama3_scaled(frequencies, *(settings[key] for key in keys))
    elif settings["rope_type"] == "linear":
        frequencies = frequencies / settings["factor"]
    elif settings["rope_type"] not in ("default", "dynamic"):  # Dynamic rope differs only past max_length.
        raise InputError(
            f"the rope type '{settings['rope_type']}' is not implemented; default, linear, dynamic and llama3 are"
        )
    if config.model_type not in _SECTIONS:
        return rope.Rope(tuple(frequencies.tolist()))
    sections = np.array(settings.get("mrope_section", _SECTIONS[config.model_type]))
    if sections.shape != (3,) or sections.sum() != len(frequencies):
        raise InputError(f"mrope_section must be three numbers that add up to {len(frequencies)}")
    axes = np.repeat(np.arange(3), sections)
    if config.model_type == "qwen3_vl_text":  # The coordinates take turns, and time has what is left.
        turn, axes = np.divmod(np.arange(len(frequencies)), 3)
        axes = np.where(turn < sections[axes], axes, 0)
    return rope.Rope(tuple(frequencies.tolist()), tuple(axes.tolist()))


FAMILY = Family(
    LanguageModel, lambda config: ModelConfig(decoder_config(config)), decoder_rules("model."), older={"model.": ("",)}
)
