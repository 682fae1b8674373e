"""Examples to prompts. Each image passes through the vision tower once, and its features are cached."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from conversion import hosts
from conversion.errors import InputError
from frism_jax.cache import Cache, Entry, digest, missing
from frism_jax.data.batching import Prompt
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.models.chat import Chat
from frism_jax.models.model import Model
from frism_jax.models.positions import grid_positions
from frism_jax.parallel.spread import spread
from frism_jax.recipes import ImageOptions

_one_at_a_time = threading.Lock()
"""A tokenizer cannot be called from two threads at once."""


class _Image(NamedTuple):
    entry: Entry
    token_ids: list[int]
    grid: tuple[int, int]


def encode_prompts(
    model: Model, chat: Chat, examples: Sequence[Example], options: ImageOptions, cache: Cache
) -> list[Prompt]:
    """Entries are keyed by the model's checkpoint, so its vision tower must be as it was loaded."""
    for example in examples:
        chat.check(example)
    pictures = {picture.key: picture for example in examples for picture in example.images}
    entries = {key: cache.entry("features", model.fingerprint, options.image_options, key) for key in pictures}
    jobs = [(pictures[key], entry) for key, entry in entries.items()]
    if new := [jobs[place] for place in missing(list(entries.values()))]:
        towers = model.towers()
        spread(functools.partial(_encode_image, towers, chat, options), new, "Encoding images", list(towers))
    read = hosts.share_out(lambda own: [[e.read(n).tolist() for n in ("token_ids", "grid")] for _, e in own], jobs)
    images = {key: _Image(entry, *layout) for (key, entry), layout in zip(entries.items(), read, strict=True)}
    return [_prompt(model, chat, example, [images[image.key] for image in example.images]) for example in examples]


def _encode_image(towers: Mapping[Any, Model], chat: Chat, options: ImageOptions, job: tuple[Picture, Entry]) -> None:
    model, (picture, entry) = towers[jax.default_device.value], job
    assert model.family.vision
    image = picture.open()
    with _one_at_a_time:
        token_ids, inputs = model.family.vision.prepare(model.config, chat.processor, image, options)
    (views,) = model.views(**inputs)
    features = np.asarray(model.embed_images(views), np.float32)
    if (count := list(token_ids).count(model.config.image_token_id or 0)) != len(features):
        raise InputError(
            f"The processor of {model.checkpoint.name} gives an image {count} tokens, and its tower {len(features)}. "
            "Copy the processor's files from the original model."
        )
    entry.write(token_ids=token_ids, features=features, grid=views.grid or ())


def _prompt(model: Model, chat: Chat, example: Example, images: Sequence[_Image]) -> Prompt:
    spans = (image.token_ids for image in images)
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
    grids = [image.grid for image in images] if model.config.decoder.rope.axes else []
    return Prompt(
        token_ids,
        is_image=token_ids == image_token,
        images=tuple(functools.partial(image.entry.read, "features") for image in images),
        key=digest(token_ids, [image.entry.path.name for image in images]),
        positions=grid_positions(token_ids == image_token, iter(grids)) if grids else None,
    )
