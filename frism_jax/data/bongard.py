"""Our generated scenes of two shapes, and the concepts that sort them. The concepts of `test` are held out."""

import random
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from conversion.errors import InputError
from frism_jax.data import scenes
from frism_jax.data.images import Picture

PREFIX = "bongard:"
_POOL = 240
_SHAPES = (*scenes.SHAPES, "cross")
_DIRECTIONS = {"side by side": (125, 0), "stacked": (0, 125), "diagonal": (125, 125), "touching": (0, 0)}
_TRAITS: dict[str, Sequence[str]] = {
    "colour": tuple(scenes.COLOURS),
    "shape": (*_SHAPES, "unlike shapes"),
    "size": ("large", "small", "unequal sizes"),
    "fill": ("solid", "hollow"),
    "place": tuple(_DIRECTIONS),
}
_TAUGHT = (
    ("atomic", "red", "green", "blue", "yellow"),
    ("atomic", "circle", "square"),
    ("atomic", "large", "small"),
    ("relational", "side by side", "stacked"),
    ("relational", "like shapes", "unlike shapes"),
)
_CONCEPTS = {
    "train": _TAUGHT,
    "validation": _TAUGHT,
    "test": (
        ("atomic", "purple", "orange", "black"),
        ("atomic", "triangle", "cross"),
        ("atomic", "solid", "hollow"),
        ("relational", "diagonal", "touching"),
        ("relational", "equal sizes", "unequal sizes"),
    ),
}


class Contrast(NamedTuple):
    """An episode sets two of these classes against each other."""

    category: str
    classes: Mapping[str, Sequence[Picture]]


def contrasts(name: str) -> list[Contrast]:
    """For `bongard:SPLIT`, or `bongard:SPLIT:IMAGES`."""
    if not (match := re.fullmatch(rf"{PREFIX}({'|'.join(_CONCEPTS)})(?::([1-9]\d{{0,4}}))?", name)):
        raise InputError(f"'{name}' names no generated scenes. Write bongard:train, validation or test[:IMAGES].")
    count, rng = int(match[2] or _POOL), random.Random(f"bongard/{match[1]}")
    columns = [rng.sample([values[n % len(values)] for n in range(count)], count) for values in _TRAITS.values()]
    pool = []
    for number, (colour, shape, size, fill, place) in enumerate(zip(*columns, strict=True)):
        facts = {colour, shape, size, fill, place}
        facts |= {like for like in ("like shapes", "equal sizes") if f"un{like}" not in facts}
        pool.append((facts, Picture.of(_scene(rng, colour, shape, size, fill, place), f"{name}, scene {number}")))
    return [
        Contrast(category, {own: [picture for facts, picture in pool if own in facts] for own in classes})
        for category, *classes in _CONCEPTS[match[1]]
    ]


def _scene(rng: random.Random, colour: str, shape: str, size: str, fill: str, place: str) -> Image.Image:
    image, draw = scenes.blank(rng)
    shapes = [shape] * 2 if shape in _SHAPES else rng.sample(_SHAPES, 2)
    large, small = rng.randint(88, 102), rng.randint(38, 50)
    radii = {"large": [large] * 2, "small": [small] * 2}.get(size) or rng.sample([large, small], 2)
    (across, down), flip = _DIRECTIONS[place], rng.choice([-1, 1])
    x, y = (256 + rng.randint(-18, 18) for _ in "xy")
    for sign, own, radius in zip((-1, 1), shapes, radii, strict=True):
        reach = across if across or down else 3 * radius // 4
        scenes.draw_shape(draw, own, colour, x + sign * reach, y + sign * flip * down, radius, fill == "hollow")
    return image
