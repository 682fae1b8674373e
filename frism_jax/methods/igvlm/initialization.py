"""The parameters from which a new iGVLM adapter is trained."""

from collections.abc import Sequence

import jax
import numpy as np

from conversion.names import Tree
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, encode_instructions
from frism_jax.methods.igvlm.layers import init_adapter_params
from frism_jax.models.family import LanguageModel
from frism_jax.parallel.sharding import to_host

_SAMPLED_INSTRUCTIONS = 64
_MIN_STANDARD_DEVIATION = 0.1
"""This keeps the norm's scale at or below 10 where the instructions hardly differ."""


def initial_adapter_params(module: LanguageModel, adapter: IGVLMAdapter, questions: Sequence[str], seed: int) -> Tree:
    """Returns a new adapter's parameters, on the host. `adapter` must hold its text encoder's weights.

    A text encoder maps all questions to nearly the same vector, so the branch would first learn what they have in
    common. To prevent that, the LayerNorm on the pooled instruction starts with the scale and the bias that give a
    sample of `questions` zero mean and unit variance.
    """
    text_width = adapter.text.module.blocks.width
    params = to_host(init_adapter_params(module, adapter.options, text_width, jax.random.key(seed)))
    instructions = list(dict.fromkeys(map(adapter.instruction, questions)))
    if adapter.options.conditioning != "adaln" or len(instructions) < 2:
        return params

    sampled_indices = np.random.default_rng(seed).permutation(len(instructions))[:_SAMPLED_INSTRUCTIONS]
    tokens = adapter.text.tokenize([instructions[index] for index in sampled_indices])
    pooled = to_host(encode_instructions(adapter, tokens).pooled).astype(np.float32)
    normalized = (pooled - pooled.mean(axis=1, keepdims=True)) / pooled.std(axis=1, keepdims=True)
    standard_deviation = float(normalized.var(axis=0).mean()) ** 0.5
    scale = 1 / max(_MIN_STANDARD_DEVIATION, standard_deviation)
    text_norm = {"scale": np.full_like(normalized[0], scale), "bias": -scale * normalized.mean(axis=0)}
    return params | {"text_norm": text_norm}
