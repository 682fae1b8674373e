"""Llama and the models in its layout, such as SmolLM2."""

from typing import Any

from conversion.errors import InputError
from frism_jax.models.decoder import DecoderConfig, decoder_rules
from frism_jax.models.family import Family, LanguageModel, ModelConfig


def decoder_config(config: Any, tied: bool = False) -> DecoderConfig:
    if config.model_type != "llama":
        raise InputError(f"the language model '{config.model_type}' is not implemented; 'llama' is")
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        raise InputError(f"the rope type '{rope['rope_type']}' is not implemented; 'default' is")
    return DecoderConfig(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        mlp_width=config.intermediate_size,
        max_length=config.max_position_embeddings,
        rope_theta=float(rope["rope_theta"]),
        norm_epsilon=config.rms_norm_eps,
        activation=config.hidden_act,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied=tied or config.tie_word_embeddings,
    )


FAMILY = Family(LanguageModel, lambda config: ModelConfig(decoder_config(config)), decoder_rules("model."))
