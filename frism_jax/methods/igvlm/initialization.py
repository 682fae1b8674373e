"""iGVLM's first parameters, and where its branch changes the features. The branch itself is `models.guide`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from conversion.names import Tree
from frism_jax.methods.igvlm.adapter import (
    IGVLMAdapter,
    encode_instructions,
    init_adapter_params,
    run_dynamic_branch,
    run_static_branch,
)
from frism_jax.models.family import LanguageModel
from frism_jax.parallel.sharding import to_host

_SAMPLED_INSTRUCTIONS = 64


def initial_adapter_params(module: LanguageModel, guide: IGVLMAdapter, questions: Sequence[str], seed: int) -> Tree:
    """On the host. The norm of the instruction starts out centring a sample of these questions.

    A text encoder puts questions close together, so that without this the branch first learns what they share.
    """
    params = to_host(init_adapter_params(module, guide.options, guide.text.module.blocks.width, jax.random.key(seed)))
    distinct = list(dict.fromkeys(map(guide.instruction, questions)))
    if guide.options.conditioning != "adaln" or len(distinct) < 2:
        return params
    sample = [distinct[n] for n in np.random.default_rng(seed).permutation(len(distinct))[:_SAMPLED_INSTRUCTIONS]]
    pooled = to_host(encode_instructions(guide, guide.text.words(sample)).pooled).astype(np.float32)
    normed = (pooled - pooled.mean(axis=1, keepdims=True)) / pooled.std(axis=1, keepdims=True)
    scale = 1 / max(0.1, float(normed.var(axis=0).mean()) ** 0.5)
    return params | {"text_norm": {"scale": np.full_like(normed[0], scale), "bias": -scale * normed.mean(axis=0)}}


def change_maps(
    module: LanguageModel, params: Tree, guide: IGVLMAdapter, view: Any, questions: Sequence[str]
) -> Float[np.ndarray, "2 questions rows columns"]:
    """For each patch of one view, over its plain feature's norm: the whole change, and the question's own part of it.

    That part is what is left when the mean change over these questions is taken away.
    """
    tower, seen = module.config.vision, run_static_branch(module, guide.options, params, view)
    assert tower
    ends = [
        run_dynamic_branch(module, params, seen, guide, encode_instructions(guide, guide.words([q])))[-1][-1]
        for q in questions
    ]
    plain, *steered = (to_host(x)[0].astype(np.float32) for x in (seen.outputs[-1], *ends))
    change = np.stack(steered) - plain
    sizes = np.linalg.norm([change, change - change.mean(axis=0)], axis=-1) / np.linalg.norm(plain, axis=-1)
    if not tower.frames:
        side = (tower.image_size or 0) // tower.patch_size
        return sizes[..., int(tower.class_token) :].reshape(2, -1, side, side)
    maps, real = np.zeros((2, len(questions), *view.shape[0]), np.float32), view.real[0]
    maps[..., *view.places[0, real].T] = sizes[..., real]
    return maps
