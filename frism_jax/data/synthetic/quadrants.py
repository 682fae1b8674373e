"""Generates images with a shape in each quadrant, and four multiple-choice questions on each image.

The data imitates the form of the MM4 benchmark, but contains none of it.
"""

import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from conversion.errors import InputError
from frism_jax.data.fields import Row
from frism_jax.data.images import Picture
from frism_jax.data.synthetic.drawing import ALL_SHAPES, COLOURS, SIZE, draw_shape, jitter, new_canvas

PREFIX = "quadrants:"

_DEFAULT_IMAGE_COUNTS = {"train": 1000, "validation": 100, "test": 180}
_POSITIONS = ("top left", "top right", "bottom left", "bottom right")
_QUADRANTS = range(len(_POSITIONS))
_QUADRANT_SIZE = SIZE // 2
_QUESTIONS_PER_IMAGE = 4

_Attributes = Mapping[str, Sequence[str]]
"""The "position", the "shape" and the "colour" of the object in each quadrant."""


class _Template(NamedTuple):
    text: str
    asked_attribute: str


_TEMPLATES = (
    _Template("What color is the shape at the {position}?", "colour"),
    _Template("Which shape is at the {position}?", "shape"),
    _Template("What color is the {shape}?", "colour"),
    _Template("Where is the {colour} shape?", "position"),
)


def quadrant_rows(name: str) -> list[Row]:
    """Returns the rows of `quadrants:SPLIT` or `quadrants:SPLIT:IMAGES`. Each split has different scenes."""
    splits = "|".join(_DEFAULT_IMAGE_COUNTS)
    match = re.fullmatch(rf"{PREFIX}(?P<split>{splits})(?::(?P<images>[1-9]\d{{0,5}}))?", name)
    if not match:
        raise InputError(f"'{name}' names no generated scenes. Write quadrants:train, validation or test[:IMAGES].")
    image_count = int(match["images"] or _DEFAULT_IMAGE_COUNTS[match["split"]])
    rows: list[Row] = []
    for index in range(image_count):
        for number, record in enumerate(_scene_records(f"{match['split']}/{index}"), 1):
            rows.append(Row(f"{name}, scene {index}, question {number}", record | {"id": len(rows)}))
    return rows


def _scene_records(scene_name: str) -> list[dict[str, Any]]:
    """Returns three questions about three objects of one image, and the first again with its options reordered.

    Each of the four letters is right once. Every option is in the image, so a model that knows only which things the
    image holds does no better than chance.
    """
    rng = random.Random(f"quadrants/{scene_name}")
    image, attributes = _draw_scene(rng)
    templates = rng.sample(_TEMPLATES, _QUESTIONS_PER_IMAGE - 1)
    quadrants = rng.sample(_QUADRANTS, _QUESTIONS_PER_IMAGE - 1)
    templates.append(templates[0])
    quadrants.append(quadrants[0])
    answer_indices = rng.sample(range(_QUESTIONS_PER_IMAGE), _QUESTIONS_PER_IMAGE)

    records = []
    for template, quadrant, answer_index in zip(templates, quadrants, answer_indices, strict=True):
        asked_object = {attribute: values[quadrant] for attribute, values in attributes.items()}
        answer = asked_object[template.asked_attribute]
        distractors = [value for value in attributes[template.asked_attribute] if value != answer]
        choices = rng.sample(distractors, len(distractors))
        choices.insert(answer_index, answer)
        records.append(
            {
                "image": image,
                "question": template.text.format(**asked_object),
                "choices": choices,
                "answer": answer,
                "group": scene_name,
                "category": re.sub(r"\{\w+\}", "…", template.text),
            }
        )
    return records


def _draw_scene(rng: random.Random) -> tuple[Picture, _Attributes]:
    """Draws four objects that all differ in shape and in colour."""
    image, draw = new_canvas(rng)
    shapes = rng.sample(ALL_SHAPES, len(_QUADRANTS))
    colours = rng.sample(list(COLOURS), len(_QUADRANTS))
    for quadrant in _QUADRANTS:
        row, column = divmod(quadrant, 2)
        y = jitter(rng, _QUADRANT_SIZE * row + _QUADRANT_SIZE // 2, 24)
        x = jitter(rng, _QUADRANT_SIZE * column + _QUADRANT_SIZE // 2, 24)
        draw_shape(draw, shapes[quadrant], colours[quadrant], x, y, radius=rng.randint(60, 90))
    return Picture.of(image), {"position": _POSITIONS, "shape": shapes, "colour": colours}
