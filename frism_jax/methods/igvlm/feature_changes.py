"""Measures where in an image each of several questions changes an iGVLM model's features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from frism_jax.methods.igvlm.adapter import adapter_of, encode_instructions, run_dynamic_branch, run_static_branch
from frism_jax.models.model import Model
from frism_jax.parallel.sharding import to_host

ChangeMaps = Float[np.ndarray, "2 questions rows columns"]
"""For each patch: the whole change, and the part of it that is specific to the question."""


def change_maps(model: Model, view: Any, questions: Sequence[str]) -> ChangeMaps:
    """Returns how far each question moves each patch's feature, as a fraction of the frozen feature's norm.

    `view` is the tower's input for one view. The part that is specific to a question is what is left when the mean
    change over `questions` is subtracted.
    """
    adapter = adapter_of(model)
    tower = model.config.tower
    static = run_static_branch(model.module, adapter.options, model.params, view)
    frozen_features = _single_view(static.outputs[-1])  # A projector may read several blocks. The map is of the last.
    conditioned_features = []
    for question in questions:
        text_features = encode_instructions(adapter, adapter.tokenize([question]))
        outputs_by_branch = run_dynamic_branch(model.module, model.params, static, adapter, text_features)
        conditioned_outputs = outputs_by_branch[-1]  # With `fusion: interleave`, the frozen branch's come first.
        conditioned_features.append(_single_view(conditioned_outputs[-1]))

    change = np.stack(conditioned_features) - frozen_features
    specific_change = change - change.mean(axis=0)
    by_patch = np.linalg.norm([change, specific_change], axis=-1) / np.linalg.norm(frozen_features, axis=-1)

    if not tower.frames:  # The patches are those of a square tile, row by row, after any class token.
        side = (tower.image_size or 0) // tower.patch_size
        return by_patch[..., int(tower.class_token) :].reshape(2, -1, side, side)
    maps = np.zeros((2, len(questions), *view.shape[0]), np.float32)
    is_real = view.visible[0]
    rows, columns = view.positions[0, is_real].T
    maps[..., rows, columns] = by_patch[..., is_real]
    return maps


def _single_view(states: Any) -> Float[np.ndarray, "patches width"]:
    return to_host(states)[0].astype(np.float32)
