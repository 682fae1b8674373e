"""Compares our forward pass with transformers' on the user's own checkpoint."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from conversion.errors import InputError
from conversion.reader import ORBAX_MANIFEST, Checkpoint
from conversion.source import Source
from frism_jax import progress
from frism_jax.data.example import Example
from frism_jax.data.images import ImageLike, as_pictures
from frism_jax.data.scenes import calibration_scenes
from frism_jax.jobs.verify.blockwise import our_stages
from frism_jax.jobs.verify.reference import their_stages
from frism_jax.methods.loading import load_model
from frism_jax.models.loading import identify, plan_model
from frism_jax.models.model import Model
from frism_jax.processing.chat import Chat
from frism_jax.recipes import VerifyRecipe

_WHOLE_BYTES = 6 * 10**9
"""A model that is larger than this in float32 is compared block by block."""


def compare(source: Source, images: Sequence[ImageLike] | ImageLike, settings: VerifyRecipe) -> dict[str, Any]:
    pictures, (family, config) = as_pictures(images), identify(source)
    if source.attached:
        progress.warn(f"transformers does not load the part '{source.attached[0]}', so both run without it.")
    chat = Chat(source, family, config)
    chat.check(Example(settings.prompt, pictures))
    opened = [picture.open() for picture in pictures] or ([_sample_image()] if family.vision else [])
    plan = plan_model(checkpoint := Checkpoint(source))
    inputs = _inputs(plan, chat, settings, opened)

    size = 4 * sum(math.prod(spec.shape) for spec in checkpoint.specs.values())
    blockwise = size > _WHOLE_BYTES if settings.blockwise is None else settings.blockwise
    needs_our_reader = bool(source.attached) or (source.folder / ORBAX_MANIFEST).exists()
    theirs = their_stages(plan, inputs, streamed=blockwise or needs_our_reader)
    with jax.default_matmul_precision("highest"):  # Accelerators multiply float32 in fewer bits by default.
        if blockwise:
            ours = our_stages(plan, inputs)
        else:  # transformers knows nothing of what is attached to a model.
            plain = load_model(checkpoint).replace(guide=None, soft=None, members=(), fusion=None)
            ours = {"logits": np.asarray(plain.logits(**inputs))}
    errors = {name: _relative_error(value, theirs[name]) for name, value in ours.items()}
    return {
        "agrees": all(error is not None and error <= settings.tolerance for error in errors.values()),
        "blockwise": blockwise,
        "tokens": inputs["input_ids"].shape[1],
        "logit_error": float(np.nan_to_num(np.abs(ours["logits"] - theirs["logits"]).max(), nan=np.inf)),
        "same_best_token": float(np.mean(ours["logits"].argmax(-1) == theirs["logits"].argmax(-1))),
        "tolerance": settings.tolerance,
        "relative_errors": errors,
    }


def _sample_image() -> Image.Image:
    """A generated scene that is not square and spans several attention windows."""
    return calibration_scenes(1, seed=0)[0].images[0].open().resize((310, 200))


def _inputs(plan: Model, chat: Chat, settings: VerifyRecipe, images: Sequence[Image.Image]) -> dict[str, np.ndarray]:
    """The prompt as our own commands prepare it, in the form that transformers' model takes."""
    vision, token = plan.family.vision, plan.config.image_token_id
    prepared = [vision.prepare(plan.config, chat.processor, image, settings) for image in images] if vision else []
    spans = (ids for ids, _ in prepared)
    plain = chat.prompt_ids(settings.prompt, len(images))
    inputs = {
        "input_ids": np.concatenate([next(spans) if id == token else [id] for id in plain]).astype(np.int64)[None]
    }
    if plan.config.decoder.rope.axes:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == token).astype(np.int64)
    for name in prepared[0][1] if prepared else ():
        parts = [own[name] for _, own in prepared]
        if name == "grids":
            if any(tuple(part) != plan.config.projector.grids for part in parts):
                raise InputError("transformers always tiles this model's images in full. Leave out the image keys.")
        else:
            most = max(part.shape[1] for part in parts)  # Images may differ in their number of tiles.
            padding = [[(0, (axis == 1) * (most - part.shape[1])) for axis in range(part.ndim)] for part in parts]
            inputs[name] = np.concatenate([np.pad(part, pad) for part, pad in zip(parts, padding, strict=True)])
    return inputs


def _relative_error(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """The worst token's distance, over the norm of transformers' vector for it. None if it is not finite."""
    distances = np.linalg.norm(ours - theirs, axis=-1) / np.maximum(np.linalg.norm(theirs, axis=-1), 1e-30)
    return float(distances.max()) if np.isfinite(distances).all() else None
