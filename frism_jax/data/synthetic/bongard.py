"""Generates scenes of two shapes, sorted into the classes from which Bongard-style episodes are drawn.

The concepts of the split `test` appear in neither `train` nor `validation`. The split `test_taught` sorts the images
of `test` by the concepts of `train`.
"""

import random
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from conversion.errors import InputError
from frism_jax.data.images import Picture
from frism_jax.data.synthetic.drawing import ALL_SHAPES, CENTRE, COLOURS, draw_shape, jitter, new_canvas

PREFIX = "bongard:"

_DEFAULT_IMAGE_COUNT = 240
_OFFSETS = {"side by side": (125, 0), "stacked": (0, 125), "diagonal": (125, 125), "touching": (0, 0)}
"""For each arrangement, how far both shapes are from the centre in x and in y, in opposite directions."""
_TRAINING_CONCEPTS = (
    ("atomic", ("red", "green", "blue", "yellow")),
    ("atomic", ("circle", "square")),
    ("atomic", ("large", "small")),
    ("relational", ("side by side", "stacked")),
    ("relational", ("like shapes", "unlike shapes")),
)
_TEST_CONCEPTS = (
    ("atomic", ("purple", "orange", "black")),
    ("atomic", ("triangle", "cross")),
    ("atomic", ("solid", "hollow")),
    ("relational", ("diagonal", "touching")),
    ("relational", ("equal sizes", "unequal sizes")),
)
_CONCEPTS = {
    "train": _TRAINING_CONCEPTS,
    "validation": _TRAINING_CONCEPTS,
    "test": _TEST_CONCEPTS,
    "test_taught": _TRAINING_CONCEPTS,
}
"""For each split, the category and the class names of each `Contrast`."""


class Contrast(NamedTuple):
    """Classes of images that exclude one another. An episode sets two of them against each other."""

    category: str
    """What results are grouped by. It is "atomic" or "relational" for generated scenes."""
    classes: Mapping[str, Sequence[Picture]]
    """The images of each class, by its name."""


class _Scene(NamedTuple):
    """The attributes of a pair of shapes."""

    colour: str
    shape: str
    size: str
    fill: str
    arrangement: str

    @property
    def class_names(self) -> set[str]:
        """The classes to which the scene belongs."""
        names = set(self)
        if self.shape != "unlike shapes":
            names.add("like shapes")
        if self.size != "unequal sizes":
            names.add("equal sizes")
        return names


def contrasts(name: str) -> list[Contrast]:
    """Returns the contrasts of `bongard:SPLIT` or `bongard:SPLIT:IMAGES`. They all sort the same set of images."""
    splits = "|".join(_CONCEPTS)
    match = re.fullmatch(rf"{PREFIX}(?P<split>{splits})(?::(?P<images>[1-9]\d{{0,4}}))?", name)
    if not match:
        raise InputError(
            f"'{name}' names no generated scenes. Write bongard:train, validation, test or test_taught[:IMAGES]."
        )
    rng = random.Random(f"bongard/{match['split'].removesuffix('_taught')}")
    scenes = _sample_scenes(rng, int(match["images"] or _DEFAULT_IMAGE_COUNT))
    images = [Picture.of(_draw_scene(rng, scene), f"{name}, scene {index}") for index, scene in enumerate(scenes)]

    def images_in(class_name: str) -> list[Picture]:
        return [image for scene, image in zip(scenes, images, strict=True) if class_name in scene.class_names]

    return [
        Contrast(category, {class_name: images_in(class_name) for class_name in class_names})
        for category, class_names in _CONCEPTS[match["split"]]
    ]


def _sample_scenes(rng: random.Random, count: int) -> list[_Scene]:
    """Returns scenes whose attributes are independent, and in which the values of each are equally frequent."""

    def balanced(*values: str) -> list[str]:
        repeated = [values[index % len(values)] for index in range(count)]
        return rng.sample(repeated, count)

    colours = balanced(*COLOURS)
    shapes = balanced(*ALL_SHAPES, "unlike shapes")
    sizes = balanced("large", "small", "unequal sizes")
    fills = balanced("solid", "hollow")
    arrangements = balanced(*_OFFSETS)
    return list(map(_Scene, colours, shapes, sizes, fills, arrangements))


def _draw_scene(rng: random.Random, scene: _Scene) -> Image.Image:
    image, draw = new_canvas(rng)
    shapes = rng.sample(ALL_SHAPES, 2) if scene.shape == "unlike shapes" else [scene.shape] * 2
    radius_by_size = {"large": rng.randint(88, 102), "small": rng.randint(38, 50)}
    sizes = rng.sample(list(radius_by_size), 2) if scene.size == "unequal sizes" else [scene.size] * 2
    slope = rng.choice([-1, 1])
    centre_x = jitter(rng, CENTRE, 18)
    centre_y = jitter(rng, CENTRE, 18)
    for direction, shape, size in zip((-1, 1), shapes, sizes, strict=True):
        radius = radius_by_size[size]
        offset_x, offset_y = _OFFSETS[scene.arrangement]
        if scene.arrangement == "touching":  # An offset under the radius makes the shapes overlap a little.
            offset_x = 3 * radius // 4
        x = centre_x + direction * offset_x
        y = centre_y + direction * slope * offset_y
        draw_shape(draw, shape, scene.colour, x, y, radius, hollow=scene.fill == "hollow")
    return image
