"""From images to their tokens' features, through one tower or a fused model's several, and into the cache."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from conversion.errors import InputError
from frism_jax.cache import Cache, Entry, missing
from frism_jax.data.images import Picture
from frism_jax.methods.igvlm.text_encoder import TokenizedText
from frism_jax.methods.visionfuse import tokens as fusion
from frism_jax.models.family import TowerInputs
from frism_jax.models.model import Model
from frism_jax.parallel.spread import parallel_map
from frism_jax.processing.chat import Chat
from frism_jax.recipes import ImageOptions
from frism_jax.recipes.fusion import Crop

FeatureKey = tuple[str, ...]
"""An image's key and, under a guide, the instruction that it is seen with."""


class ImageLayout(NamedTuple):
    """How an image stands in a prompt."""

    token_ids: Sequence[int]
    grid: Sequence[int]
    """The rows and columns of its first tokens, where the decoder's rope follows them."""


Embedded = tuple[ImageLayout, fusion.Tokens]


def cached_image_features(
    model: Model, chat: Chat, pictures: Mapping[FeatureKey, Picture], options: ImageOptions, cache: Cache
) -> dict[FeatureKey, Entry]:
    """Each entry holds a `ImageLayout` and `features`. A member's own are kept too, and serve every fusion of it."""
    if not (how := model.fusion):
        return _of_one_tower(model, chat, pictures, options, cache, None)
    each = [
        _of_one_tower(member, member.chat if number else chat, pictures, options, cache, how.crop(number))
        for number, member in enumerate([model, *model.members])
    ]
    entries = {key: cache.entry("features", how, [own[key].path.name for own in each]) for key in pictures}

    def store(key: FeatureKey) -> None:
        layout = ImageLayout(*(each[0][key].read(name).tolist() for name in ImageLayout._fields))
        layout, features = _fused(model, layout, [own[key].read("features") for own in each], key[0])
        entries[key].write(features=features, **layout._asdict())

    keys = list(entries)
    parallel_map(store, [keys[place] for place in missing(list(entries.values()))], "Joining the members' tokens")
    return entries


def _of_one_tower(
    model: Model,
    chat: Chat,
    pictures: Mapping[FeatureKey, Picture],
    options: ImageOptions,
    cache: Cache,
    crop: Crop | None,
) -> dict[FeatureKey, Entry]:
    entries = {
        key: cache.entry("features", model.tower_fingerprint, options.image_options, crop, *key) for key in pictures
    }
    keys, jobs = list(entries), dict[str, tuple[Picture, list[tuple[TokenizedText | None, Entry]]]]()
    for key in (keys[place] for place in missing(list(entries.values()))):
        words = model.guide.text.words(key[1:]) if model.guide else None
        jobs.setdefault(key[0], (pictures[key], []))[1].append((words, entries[key]))
    if jobs:
        towers = model.towers()
        parallel_map(
            functools.partial(_store, towers, chat, options, crop), [*jobs.values()], "Encoding images", [*towers]
        )
    return entries


def _store(
    towers: Mapping[Any, Model],
    chat: Chat,
    options: ImageOptions,
    crop: Crop | None,
    job: tuple[Picture, Sequence[tuple[TokenizedText | None, Entry]]],
) -> None:
    model, (picture, asked) = towers[jax.default_device.value], job
    layout, views = prepare_image(model, chat, picture, options, crop)
    for features, (_, entry) in zip(model.embed_asked(views, [words for words, _ in asked]), asked, strict=True):
        check_tokens(model, layout, len(features))
        entry.write(features=np.asarray(features, np.float32), **layout._asdict())


def cropped(image: Image.Image, crop: Crop | None) -> Image.Image:
    if not crop:
        return image
    box = np.multiply(crop, image.size * 2)
    return image.crop((*np.floor(box[:2]), *np.ceil(box[2:])))


def prepare_image(
    model: Model, chat: Chat, picture: Picture, options: ImageOptions, crop: Crop | None = None
) -> tuple[ImageLayout, TowerInputs]:
    """All that is done to an image on the host. No weights are needed."""
    assert model.family.vision
    image, copies = cropped(picture.open(), crop), model.copies
    with chat.one_at_a_time:
        token_ids, inputs = model.family.vision.prepare(model.config, chat.processor, image, options)
    (views,) = model.views(**inputs)
    repeated = np.repeat(token_ids, np.where(np.equal(token_ids, model.config.image_token_id or 0), copies, 1))
    return ImageLayout(repeated.tolist(), (views.grid[0], copies * views.grid[1]) if views.grid else ()), views


def check_tokens(model: Model, layout: ImageLayout, from_tower: int) -> None:
    if (count := layout.token_ids.count(model.config.image_token_id)) != from_tower:
        raise InputError(
            f"The processor of {model.checkpoint.name} gives an image {count} tokens, and its tower {from_tower}. "
            "Copy the processor's files from the original model."
        )


def embed_fused(model: Model, picture: Picture, options: ImageOptions) -> Embedded:
    """Without the cache, so with the parameters as they are now."""
    assert model.fusion
    members = [model, *model.members]
    prepared = [prepare_image(own, own.chat, picture, options, model.fusion.crop(n)) for n, own in enumerate(members)]
    parts = [np.asarray(own.embed_images(views), np.float32) for own, (_, views) in zip(members, prepared, strict=True)]
    return _fused(model, prepared[0][0], parts, picture.key)


def _fused(model: Model, first: ImageLayout, parts: Sequence[fusion.Tokens], key: str) -> Embedded:
    """If the first member loses a token its grid has a hole, and all count as text."""
    assert model.fusion and model.config.image_token_id is not None
    tokens = fusion.join(parts, model.fusion)
    places, own = fusion.kept(tokens, model.fusion, key), len(parts[0])
    token_ids = fusion.token_ids(first.token_ids, model.config.image_token_id, len(tokens), places)
    return ImageLayout(token_ids, first.grid if (places < own).sum() == own else ()), tokens[places]
