"""Runs a model's vision tower over images once, and keeps the features of their tokens in the cache."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array
from PIL import Image

from conversion.errors import InputError
from conversion.workers import map_in_threads
from frism_jax.cache import Cache, DiskForecast, Entry, missing_indices
from frism_jax.data.images import Picture
from frism_jax.models.family import TowerInputs
from frism_jax.parallel.spread import parallel_map
from frism_jax.processing.chat import ChatFormat
from frism_jax.processing.model_batch import token_repeats
from frism_jax.processing.prompt_layout import ImageLayout
from frism_jax.recipes import ImageOptions

if TYPE_CHECKING:
    from frism_jax.models.model import Model

FeatureKey = tuple[str, ...]
"""A picture's key, followed by anything else that its features depend on, such as an instruction."""

CropBox = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the image's width and height."""

EmbedImage = Callable[["Model", TowerInputs, Sequence[FeatureKey]], Sequence[Array]]
"""Takes a model, one image's tower inputs and keys of that image. Returns [tokens, features] for each key."""


def _embed_plainly(model: "Model", views: TowerInputs, keys: Sequence[FeatureKey]) -> Sequence[Array]:
    return [model.embed_images(views)] * len(keys)


def cache_tower_features(
    model: "Model",
    chat: ChatFormat,
    pictures: Mapping[FeatureKey, Picture],
    options: ImageOptions,
    cache: Cache,
    *,
    crop: CropBox | None = None,
    embed: EmbedImage = _embed_plainly,
    embed_key: Sequence[str] = (),
) -> dict[FeatureKey, Entry]:
    """Returns a cache entry for each key, with the image's `features` and the fields of its `ImageLayout`.

    Missing entries are computed, with the images spread over all hosts and devices. An image is prepared once, however
    many keys it has.

    Args:
        crop: The part of each image that the tower is shown.
        embed: Computes the features, in place of the plain tower and projector.
        embed_key: Whatever `embed` depends on beyond the model's tower and the feature keys.
    """
    if not pictures:  # The tower's fingerprint would read all its weights.
        return {}
    shared_key = (model.tower_fingerprint, options.image_options, crop, *embed_key)
    entries = {key: cache.entry("features", *shared_key, *key) for key in pictures}
    keys = list(entries)
    keys_by_picture = collections.defaultdict(list)
    for index in missing_indices(list(entries.values())):
        keys_by_picture[keys[index][0]].append(keys[index])
    if not keys_by_picture:
        return entries

    towers = model.tower_per_device()
    forecast = DiskForecast(cache, len(keys_by_picture))

    def encode(picture_keys: list[FeatureKey]) -> None:
        tower = towers[jax.default_device.value]
        layout, views = prepare_image(tower, chat, pictures[picture_keys[0]], options, crop)
        features_by_key = embed(tower, views, picture_keys)
        for key, features in zip(picture_keys, features_by_key, strict=True):
            check_token_count(tower, layout, len(features))
            entries[key].write(features=features, **layout._asdict())
        forecast.add(sum(features.nbytes for features in features_by_key))

    parallel_map(encode, list(keys_by_picture.values()), "Encoding images", list(towers))
    return entries


def read_layout(entry: Entry) -> ImageLayout:
    """Returns the layout that is stored beside an image's features."""
    return ImageLayout(entry.read("token_ids").tolist(), entry.read("grid").tolist())


def cropped(image: Image.Image, crop: CropBox | None) -> Image.Image:
    """Returns the part of the image inside `crop`, rounded outwards to whole pixels."""
    if not crop:
        return image
    box = np.multiply(crop, [image.width, image.height, image.width, image.height])
    return image.crop((*np.floor(box[:2]), *np.ceil(box[2:])))


def prepare_image(
    model: "Model", chat: ChatFormat, picture: Picture, options: ImageOptions, crop: CropBox | None = None
) -> tuple[ImageLayout, TowerInputs]:
    """Opens and preprocesses one image. Returns its layout in a prompt and the tower's inputs. No weights are read."""
    image = cropped(picture.open(), crop)
    with chat.tokenizer_lock:
        return _preprocess(model, chat, image, picture.options(options))


def prepare_images(
    model: "Model", chat: ChatFormat, pictures: Sequence[Picture], options: ImageOptions
) -> list[tuple[ImageLayout, TowerInputs]]:
    """Returns `prepare_image` of each picture, computed on several threads."""

    def prepare(picture: Picture) -> tuple[ImageLayout, TowerInputs]:
        return _preprocess(model, chat, picture.open(), picture.options(options))

    # Threads can share a tokenizer as long as no call changes its padding or truncation. Only the first picture's call
    # may do that, so it runs alone.
    with chat.tokenizer_lock:
        first = [prepare(picture) for picture in pictures[:1]]
        return first + map_in_threads(prepare, pictures[1:])


def _preprocess(
    model: "Model", chat: ChatFormat, image: Image.Image, options: ImageOptions
) -> tuple[ImageLayout, TowerInputs]:
    """The caller must hold the tokenizer's lock."""
    token_ids, image_inputs = model.family.image_processing().prepare(model.config, chat.processor, image, options)
    (views,) = model.views(**image_inputs)

    is_image = np.asarray(token_ids) == model.config.image_token_id
    pooled = int(is_image.sum()) // views.view_count if model.image_encoder.pools_tiles else 1
    repeats = token_repeats(is_image, model.tokens_per_tower_token, pooled)
    grid = (views.grid[0], model.tokens_per_tower_token * views.grid[1]) if views.grid else ()
    return ImageLayout(np.repeat(token_ids, repeats).tolist(), grid), views


def check_token_count(model: "Model", layout: ImageLayout, from_tower: int) -> None:
    """Raises an InputError unless the processor reserves as many image tokens as the tower gives."""
    from_processor = layout.token_ids.count(model.config.image_token_id)
    if from_processor != from_tower:
        raise InputError(
            f"The processor of {model.checkpoint.name} gives an image {from_processor} tokens, and its tower "
            f"{from_tower}. Copy the processor's files from the original model."
        )
