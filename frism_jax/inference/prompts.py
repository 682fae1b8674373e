"""Examples to prompts. Each image passes through a vision tower once, and its features are cached."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from conversion import hosts
from conversion.errors import InputError
from frism_jax.cache import Cache, digest
from frism_jax.data.example import Example
from frism_jax.data.images import ImageLike, Picture, as_pictures
from frism_jax.inference.image_features import FeatureKey, ImageLayout, cached_image_features, embed_fused
from frism_jax.models.model import Model
from frism_jax.processing.batching import SOFT, TEXT, DecoderInputs, LazyArray, Prompt, stack_prompts
from frism_jax.processing.chat import Chat
from frism_jax.processing.positions import grid_positions
from frism_jax.recipes import ImageOptions


def encode_prompts(
    model: Model, chat: Chat, examples: Sequence[Example], options: ImageOptions, cache: Cache, any_length: bool = False
) -> list[Prompt]:
    """Entries are keyed by the model's checkpoint, so its vision tower and its guide must be as they were loaded.

    Prompts that are too long for the model are refused, or with `any_length` left to the caller.
    """
    for example in examples:
        chat.check(example)
    if guide := model.guide:
        guide.warn_of_long(examples)

    def key(picture: Picture, example: Example) -> FeatureKey:
        return (picture.key, guide.instruction(example.question)) if guide else (picture.key,)

    pictures = {key(picture, example): picture for example in examples for picture in example.images}
    entries = cached_image_features(model, chat, pictures, options, cache)
    read = hosts.map_over_hosts(
        lambda own: [[e.read(n).tolist() for n in ImageLayout._fields] for e in own], [*entries.values()]
    )
    layouts = {own: ImageLayout(*layout) for own, layout in zip(entries, read, strict=True)}

    def prompt(example: Example) -> Prompt:
        own = [key(picture, example) for picture in example.images]
        plain = build_prompt(model, chat, example, [layouts[name] for name in own])
        stored = [functools.partial(entries[name].read, "features") for name in own]
        named = digest(plain.token_ids, [entries[name].path.name for name in own])
        return dataclasses.replace(plain, images=_with_soft_prompt(model, stored), key=named)

    prompts = [prompt(example) for example in examples]
    if not any_length:
        _check_lengths(model, prompts, [example.origin for example in examples])
    return prompts


def _check_lengths(model: Model, prompts: Sequence[Prompt], origins: Sequence[str]) -> None:
    most = model.config.decoder.max_length
    if long := [(origin, len(own)) for origin, own in zip(origins, prompts, strict=True) if len(own) >= most]:
        count = f" {len(long)} of {len(prompts)} prompts are too long." * (len(prompts) > 1)
        raise InputError(
            f"{long[0][0]}: the prompt has {long[0][1]} tokens, and the model reads {most}. Shorten it, lower "
            f"max_pixels or set split_images=false{', or fuse again with max_tokens' * bool(model.fusion)}.{count}"
        )


def _with_soft_prompt(model: Model, images: Sequence[LazyArray]) -> tuple[LazyArray, ...]:
    if not model.soft:
        return tuple(images)
    prefix, postfix = (functools.partial(np.asarray, x) for x in model.soft.widened(model.config.decoder.feature_width))
    return prefix, *images, postfix


def build_prompt(model: Model, chat: Chat, example: Example, images: Sequence[ImageLayout]) -> Prompt:
    """The prompt with room for its images and its soft prompt, and without their features."""
    plain = chat.prompt_ids(example.question, len(images), example.history, example.leads, example.system)
    if plain.count(model.config.image_token_id) != len(images):  # type: ignore[arg-type]
        raise InputError(f"The chat template of {model.checkpoint.name} does not place images. Restore the template.")
    return _spliced(model, plain, images)


def _spliced(model: Model, plain: Sequence[int], images: Sequence[ImageLayout]) -> Prompt:
    image_token, spans = model.config.image_token_id, (image.token_ids for image in images)
    parts = [next(spans) if token == image_token else [token] for token in plain]
    token_ids = np.concatenate(parts).astype(np.int32)
    numbers = np.repeat(np.cumsum([token == image_token for token in plain]) - 1, [*map(len, parts)])
    soft = model.soft.counts if model.soft else (0, 0)
    owners = np.pad(np.where(token_ids == image_token, numbers, TEXT), soft, constant_values=SOFT)
    positions = None
    if model.config.decoder.rope.axes and (grids := {n: own.grid for n, own in enumerate(images) if own.grid}):
        on_grid = np.zeros(len(owners), bool)
        for number, (rows, columns) in grids.items():  # Tokens beyond the grid are other members', and count as text.
            on_grid[np.flatnonzero(owners == number)[: rows * columns]] = True
        positions = grid_positions(on_grid, ((rows, columns) for rows, columns in grids.values()))
    token_ids = np.pad(token_ids, soft, constant_values=image_token or 0)
    return Prompt(token_ids, owners != TEXT, positions=positions, owners=owners)


def fused_inputs(
    model: Model, input_ids: np.ndarray, mask: Any, images: Sequence[ImageLike] = (), **more: Any
) -> DecoderInputs:
    """`Model.inputs` for a fused model. `more` may hold the image keys."""
    rows = (
        input_ids.tolist()
        if mask is None
        else [row[own != 0].tolist() for row, own in zip(input_ids, mask, strict=True)]
    )
    counts, pictures = [row.count(model.config.image_token_id) for row in rows], as_pictures(images)
    if sum(counts) != len(pictures) or not more.keys() <= {field.name for field in dataclasses.fields(ImageOptions)}:
        raise InputError(
            "Each member of a fused model prepares the images itself. Pass images=[...], and input_ids from the "
            "tokenizer, with one image token for each."
        )
    embedded, prompts = (embed_fused(model, picture, ImageOptions(**more)) for picture in pictures), []
    for number, (row, count) in enumerate(zip(rows, counts, strict=True), 1):
        own = [next(embedded) for _ in range(count)]
        prompt = _spliced(model, row, [layout for layout, _ in own])
        _check_lengths(model, [prompt], [f"Row {number}"])
        stored = [functools.partial(np.asarray, features) for _, features in own]
        prompts.append(dataclasses.replace(prompt, images=_with_soft_prompt(model, stored)))
    return stack_prompts(prompts, len(prompts), max(map(len, prompts)), model.config.decoder.feature_width)
