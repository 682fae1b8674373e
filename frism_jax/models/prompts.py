"""Examples to prompts. Each image passes through the vision tower once, and its features are cached."""

import dataclasses
import functools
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
from frism_jax.models.family import Views
from frism_jax.models.model import Model
from frism_jax.models.positions import grid_positions
from frism_jax.models.text_encoder import Words
from frism_jax.parallel.spread import spread
from frism_jax.recipes import ImageOptions


class Layout(NamedTuple):
    """How an image stands in a prompt."""

    token_ids: Sequence[int]
    grid: Sequence[int]
    """Its rows and columns of tokens, where the decoder's rope follows them."""


def encode_prompts(
    model: Model, chat: Chat, examples: Sequence[Example], options: ImageOptions, cache: Cache
) -> list[Prompt]:
    """Entries are keyed by the model's checkpoint, so its vision tower and its guide must be as they were loaded."""
    for example in examples:
        chat.check(example)
    if guide := model.guide:
        guide.warn_of_long(examples)

    def key(picture: Picture, example: Example) -> tuple[str, ...]:
        return (picture.key, guide.instruction(example.question)) if guide else (picture.key,)

    pictures = {picture.key: picture for example in examples for picture in example.images}
    keys = list(dict.fromkeys(key(picture, example) for example in examples for picture in example.images))
    entries = {own: cache.entry("features", model.fingerprint, options.image_options, *own) for own in keys}
    jobs: dict[str, list[tuple[Words | None, Entry]]] = {}
    for own in (keys[place] for place in missing(list(entries.values()))):
        jobs.setdefault(own[0], []).append((guide.text.words(own[1:]) if guide else None, entries[own]))
    if jobs:
        towers, new = model.towers(), [(pictures[name], asked) for name, asked in jobs.items()]
        spread(functools.partial(_encode_image, towers, chat, options), new, "Encoding images", list(towers))
    read = hosts.share_out(lambda own: [[entries[k].read(n).tolist() for n in Layout._fields] for k in own], keys)
    layouts = {own: Layout(*layout) for own, layout in zip(keys, read, strict=True)}

    def prompt(example: Example) -> Prompt:
        own = [key(picture, example) for picture in example.images]
        plain = splice(model, chat, example, [layouts[name] for name in own])
        if len(plain) >= model.config.decoder.max_length:
            raise InputError(
                f"{example.origin}: the prompt has {len(plain)} tokens, and the model reads "
                f"{model.config.decoder.max_length}. Shorten it, lower max_pixels or set split_images=false."
            )
        stored = tuple(functools.partial(entries[name].read, "features") for name in own)
        named = digest(plain.token_ids, [entries[name].path.name for name in own])
        return dataclasses.replace(plain, images=stored, key=named)

    return [prompt(example) for example in examples]


def prepare(model: Model, chat: Chat, picture: Picture, options: ImageOptions) -> tuple[Layout, Views]:
    """All that is done to an image on the host. No weights are needed."""
    assert model.family.vision
    image, copies = picture.open(), model.guide.copies if model.guide else 1
    with chat.one_at_a_time:
        token_ids, inputs = model.family.vision.prepare(model.config, chat.processor, image, options)
    (views,) = model.views(**inputs)
    repeated = np.repeat(token_ids, np.where(np.equal(token_ids, model.config.image_token_id or 0), copies, 1))
    return Layout(repeated.tolist(), (views.grid[0], copies * views.grid[1]) if views.grid else ()), views


def _encode_image(
    towers: Mapping[Any, Model],
    chat: Chat,
    options: ImageOptions,
    job: tuple[Picture, Sequence[tuple[Words | None, Entry]]],
) -> None:
    model, (picture, asked) = towers[jax.default_device.value], job
    layout, views = prepare(model, chat, picture, options)
    for features, (_, entry) in zip(model.embed_asked(views, [words for words, _ in asked]), asked, strict=True):
        check_tokens(model, layout, len(features))
        entry.write(features=np.asarray(features, np.float32), **layout._asdict())


def check_tokens(model: Model, layout: Layout, from_tower: int) -> None:
    if (count := layout.token_ids.count(model.config.image_token_id)) != from_tower:
        raise InputError(
            f"The processor of {model.checkpoint.name} gives an image {count} tokens, and its tower {from_tower}. "
            "Copy the processor's files from the original model."
        )


def splice(model: Model, chat: Chat, example: Example, images: Sequence[Layout]) -> Prompt:
    """The prompt with room for its images, and without their features."""
    spans = (image.token_ids for image in images)
    image_token = model.config.image_token_id
    plain = chat.prompt_ids(example.question, len(images), example.history)
    if sum(token == image_token for token in plain) != len(images):
        raise InputError(f"The chat template of {model.checkpoint.name} does not place images. Restore the template.")
    parts = [next(spans) if token == image_token else [token] for token in plain]
    token_ids = np.concatenate(parts).astype(np.int32)
    grids = [(image.grid[0], image.grid[1]) for image in images] if model.config.decoder.rope.axes else []
    positions = grid_positions(token_ids == image_token, iter(grids)) if grids else None
    return Prompt(token_ids, token_ids == image_token, positions=positions)
