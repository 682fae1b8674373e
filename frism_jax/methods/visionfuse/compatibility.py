"""The family check of a fusion: how far apart VLMs' weights are, how alike their tokens, and where each looks."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from PIL import Image, ImageOps

from conversion.names import Tree
from conversion.reader import Checkpoint
from frism_jax.cache import Cache
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.inference.image_features import cropped
from frism_jax.inference.prompts import encode_prompts
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.comparison import energies
from frism_jax.methods.lsc.contrastive import unit
from frism_jax.methods.visionfuse.options import Crop
from frism_jax.models.decoder import PROBES, Decoder
from frism_jax.models.model import Model
from frism_jax.parallel.sharding import to_host
from frism_jax.processing.batching import AnsweredPrompt, Batch
from frism_jax.recipes import ImageOptions
from frism_jax.training.batches import forward_batches
from frism_jax.training.losses import answer_states

_STRANGERS = 1.0
"""Independent weights of one size are √2 of that size apart."""
_MOST_PIXELS, _CELLS, _TOP = 512**2, 32, 0.25


def distances(members: Sequence[Checkpoint], base: Checkpoint | None) -> dict[str, Any]:
    """Over the blocks' matrices, as shares of the first member's norm. Members count from 1."""
    numbers = list(itertools.combinations(range(1, len(members) + 1), 2))
    pairs = [(members[a - 1], members[b - 1]) for a, b in numbers] + [(own, base) for own in members if base]
    if not pairs:
        return {"from_base": [], "pairs": []}
    size, apart, _ = (np.sum(own, axis=0) for own in zip(*energies(Alignment(members[0], pairs)).values(), strict=True))
    found = np.sqrt(apart / size).tolist()
    between = [{"members": list(pair), "distance": own} for pair, own in zip(numbers, found, strict=False)]
    return {"from_base": found[len(numbers) :], "pairs": between}


class ImageAttention(NamedTuple):
    tokens: Float[np.ndarray, "examples width"]
    """The mean of each image's tokens."""
    regions: Bool[np.ndarray, "examples cells cells"]
    """The quarter of its view that the model attends to most, on the whole image."""


def measure_image_attention(
    model: Model, examples: Sequence[Example], crop: Crop | None, max_pixels: int | None, cache: Cache
) -> ImageAttention:
    """Each image is cut to a square and seen as one view, so that every family's tokens form a square grid."""

    def squared(example: Example) -> Example:
        image = example.images[0].open()
        square = ImageOps.fit(image, (min(image.size), min(image.size)))
        return dataclasses.replace(example, images=(Picture.of(cropped(square, crop)),))

    one_view = ImageOptions(min(max_pixels or _MOST_PIXELS, _MOST_PIXELS), split_images=False)
    prompts = encode_prompts(model, model.chat, [*map(squared, examples)], one_view, cache)
    regions = np.zeros((len(prompts), _CELLS, _CELLS), bool)
    for indices, batch in forward_batches(
        model, [AnsweredPrompt(prompt, [0]) for prompt in prompts], "Attention to images"
    ):
        weights = to_host(_attention(model.decoder, model.params["decoder"], batch))
        for index, own in zip(indices, weights, strict=False):
            regions[index] = region(own[np.flatnonzero(prompts[index].is_image)], crop)
    tokens = [prompt.images[0]()[:, : model.config.decoder.width].mean(axis=0) for prompt in prompts]
    return ImageAttention(np.stack(tokens), regions)


@functools.partial(jax.jit, static_argnums=0)
def _attention(decoder: Decoder, params: Tree, batch: Batch) -> Float[Array, "batch length"]:
    """Of each prompt's last position, as a mean over layers and heads."""
    _, probes = decoder.apply({"params": params}, batch, method=answer_states, mutable=PROBES)
    queries, keys, _ = probes[PROBES]["layers"]["attention"][0]
    last = batch.positions[:, :1]
    query = jnp.take_along_axis(queries, last[None, :, None, :, None], axis=3)
    query = query.reshape(*keys.shape[:3], -1, keys.shape[4])
    scores = jnp.einsum("lbhgd,lbhkd->lhgbk", query, keys, preferred_element_type=jnp.float32) * keys.shape[4] ** -0.5
    return jax.nn.softmax(scores, where=jnp.arange(keys.shape[3]) <= last).mean(axis=(0, 1, 2))


def region(weights: Float[np.ndarray, " tokens"], crop: Crop | None) -> Bool[np.ndarray, "cells cells"]:
    """A token beyond the square, such as a newline, has no place."""
    side = math.isqrt(len(weights))
    grid = weights[: side * side].reshape(side, side)
    left, top, right, bottom = np.multiply(crop or (0, 0, 1, 1), _CELLS)
    box = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
    chosen = Image.fromarray(grid > np.quantile(grid, 1 - _TOP) if side > 1 else grid >= 0)
    canvas = Image.new("1", (_CELLS, _CELLS))
    canvas.paste(chosen.resize((box[2] - box[0], box[3] - box[1]), Image.Resampling.NEAREST), box[:2])
    return np.asarray(canvas)


def token_similarity(first: ImageAttention, second: ImageAttention) -> dict[str, float]:
    both, either = ((join(first.regions, second.regions)).sum(axis=(1, 2)) for join in (np.logical_and, np.logical_or))
    return {
        "token_cosine": float((unit(first.tokens) * unit(second.tokens)).sum(axis=1).mean()),
        "token_cosine_by_chance": 2 * first.tokens.shape[1] ** -0.5,
        "attention_overlap": float(np.mean(both / np.maximum(either, 1))),
    }


def weight_faults(found: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each member whose weights show that it does not share the others' base."""
    fix = "Members must share a base: in the paper, fusing models of different bases took TextVQA from 67.6 to 33.0."
    for number, distance in enumerate(found["from_base"], 1):
        if distance > _STRANGERS:
            yield f"Member {number} does not seem to come from this base: its distance is {distance:.2f}. {fix}"
    for pair in found["pairs"]:
        if pair["distance"] > _STRANGERS:
            both = "members {} and {}".format(*pair["members"])
            yield f"The weights of {both} seem unrelated: their distance is {pair['distance']:.2f}. {fix}"


def compatibility_warnings(found: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each pair of members whose visual tokens have nothing in common."""
    for pair in found["pairs"]:
        if "token_cosine" in pair and pair["token_cosine"] < pair["token_cosine_by_chance"]:
            both = "members {} and {}".format(*pair["members"])
            yield f"The visual tokens of {both} are no more alike than random vectors. Measure the fusion before use."
