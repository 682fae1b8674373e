"""Examples to prompts. Each image passes through the vision tower once, and its features are cached."""

import functools
from collections.abc import Sequence

import numpy as np

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.cache import Cache, Entry, digest
from frism_jax.data.batching import Prompt
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.models.chat import Chat
from frism_jax.models.model import Model
from frism_jax.models.positions import grid_positions
from frism_jax.recipes import ImageOptions


def encode_prompts(
    model: Model, chat: Chat, examples: Sequence[Example], options: ImageOptions, cache: Cache
) -> list[Prompt]:
    """Entries are keyed by the model's checkpoint, so its vision tower must be as it was loaded."""
    for example in examples:
        chat.check(example)
    pictures = {picture.key: picture for example in examples for picture in example.images}
    entries = {
        key: cache.entry("features", model.checkpoint.fingerprint, options.image_options, key) for key in pictures
    }
    for key in progress.track([key for key, entry in entries.items() if not entry.exists()], "Encoding images"):
        _encode_image(model, chat, pictures[key], options, entries[key])
    return [_prompt(model, chat, example, [entries[image.key] for image in example.images]) for example in examples]


def _encode_image(model: Model, chat: Chat, picture: Picture, options: ImageOptions, entry: Entry) -> None:
    assert model.family.vision
    token_ids, inputs = model.family.vision.prepare(model.config, chat.processor, picture.open(), options)
    (views,) = model.views(**inputs)
    features = model.embed_images(views)
    if (count := list(token_ids).count(model.config.image_token_id or 0)) != len(features):
        raise InputError(
            f"The processor of {model.checkpoint.name} gives an image {count} tokens, and its tower {len(features)}. "
            "Copy the processor's files from the original model."
        )
    entry.write(token_ids=token_ids, features=features, grid=views.grid or ())


def _prompt(model: Model, chat: Chat, example: Example, images: Sequence[Entry]) -> Prompt:
    spans = (entry.read("token_ids") for entry in images)
    image_token = model.config.image_token_id
    plain = chat.prompt_ids(example.question, len(images))
    if sum(token == image_token for token in plain) != len(images):
        raise InputError(f"The chat template of {model.checkpoint.name} does not place images. Restore the template.")
    parts = [next(spans) if token == image_token else [token] for token in plain]
    token_ids = np.concatenate(parts).astype(np.int32)
    if len(token_ids) >= model.config.decoder.max_length:
        raise InputError(
            f"{example.origin}: the prompt has {len(token_ids)} tokens, and the model reads "
            f"{model.config.decoder.max_length}. Shorten it, lower max_pixels or set split_images=false."
        )
    grids = [entry.read("grid").tolist() for entry in images] if model.config.decoder.rope.axes else []
    return Prompt(
        token_ids,
        is_image=token_ids == image_token,
        images=tuple(functools.partial(entry.read, "features") for entry in images),
        key=digest(token_ids, [entry.path.name for entry in images]),
        positions=grid_positions(token_ids == image_token, iter(grids)) if grids else None,
    )
