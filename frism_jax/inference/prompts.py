"""Turns examples into prompts. Each image passes through the image encoder once, and its features are cached."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from conversion import hosts
from conversion.errors import InputError
from frism_jax.cache import Cache, digest
from frism_jax.data.example import Example
from frism_jax.models.family import Family
from frism_jax.models.image_features import read_layout
from frism_jax.models.model import Model
from frism_jax.models.pooled_images import pooled_layout, read_pooled_features
from frism_jax.processing.batching import LazyArray, Prompt
from frism_jax.processing.chat import ChatFormat
from frism_jax.processing.prompt_layout import ImageLayout, check_prompt_lengths, expand_images
from frism_jax.recipes import ImageOptions


def encode_prompts(
    model: Model,
    chat: ChatFormat,
    examples: Sequence[Example],
    options: ImageOptions,
    cache: Cache,
    any_length: bool = False,
    pool_images: bool = False,
) -> list[Prompt]:
    """Returns a prompt for each example, whose image features are read from the cache when a batch needs them.

    Args:
        any_length: Whether prompts that are too long for the model are returned. By default they raise an InputError.
        pool_images: Whether each image is one token, the mean of its features.
    """
    encoder = model.image_encoder
    examples = as_shown(model.family, examples)
    for example in examples:
        chat.check(example)
    encoder.check_examples(examples)

    pictures = {}
    for example in examples:
        for picture in example.images:
            pictures[encoder.feature_key(picture, example.question)] = picture
    entries = encoder.cache_features(model, chat, pictures, options, cache)
    # Each host reads some of the layouts. They travel between hosts as plain lists.
    stored_layouts = hosts.map_over_hosts(lambda part: [read_layout(entry) for entry in part], list(entries.values()))
    layouts = {key: ImageLayout(*fields) for key, fields in zip(entries, stored_layouts, strict=True)}

    # Prompts on one image get the same reader, by which generation knows that they can share its keys and values.
    readers: dict[tuple[str, ...], LazyArray] = {
        key: functools.partial(entry.read, "features") for key, entry in entries.items()
    }
    if pool_images:
        layouts = dict.fromkeys(layouts, pooled_layout(model.config))
        readers = {key: functools.partial(read_pooled_features, entry) for key, entry in entries.items()}
    before, after = _soft_prompt_readers(model)

    prompts = []
    for example in examples:
        keys = [encoder.feature_key(picture, example.question) for picture in example.images]
        prompt = build_prompt(model, chat, example, [layouts[key] for key in keys])
        features = (*before, *(readers[key] for key in keys), *after)
        image_keys = tuple(entries[key].path.name for key in keys)
        prompt_key = digest(prompt.token_ids, list(image_keys))
        prompts.append(dataclasses.replace(prompt, images=features, key=prompt_key, image_keys=image_keys))

    if not any_length:
        origins = [example.origin for example in examples]
        check_prompt_lengths(prompts, origins, model.config.decoder.max_length, encoder.advice_for_long_prompts)
    return prompts


def as_shown(family: Family, examples: Sequence[Example]) -> list[Example]:
    """Returns the examples with their images as `Family.as_shown` marks them."""
    return [dataclasses.replace(example, images=family.as_shown(example.images)) for example in examples]


def build_prompt(model: Model, chat: ChatFormat, example: Example, images: Sequence[ImageLayout]) -> Prompt:
    """Returns the example in the chat template, with positions reserved for its images and the model's soft prompt."""
    image_token_id = model.config.image_token_id
    if example.is_bare and image_token_id is not None:
        token_ids = chat.bare_prompt_ids([*example.image_prefixes, example.question], image_token_id)
    else:
        token_ids = chat.prompt_ids(
            example.question,
            len(images),
            example.history,
            example.image_prefixes,
            example.system,
            example.images_per_turn,
        )
    if sum(token == image_token_id for token in token_ids) != len(images):
        raise InputError(f"The chat template of {model.checkpoint.name} does not place images. Restore the template.")
    soft_prompt_lengths = model.soft.lengths if model.soft else (0, 0)
    return expand_images(token_ids, images, image_token_id, model.config.uses_grid_positions, soft_prompt_lengths)


def _soft_prompt_readers(model: Model) -> tuple[list[LazyArray], list[LazyArray]]:
    """Returns the soft prompt's vectors that stand before and after the images. They enter the decoder as those do."""
    if not model.soft:
        return [], []
    prefix, postfix = model.soft.widened(model.config.decoder.feature_width)
    return [functools.partial(np.asarray, prefix)], [functools.partial(np.asarray, postfix)]
