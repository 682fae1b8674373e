"""Our generated scenes in the style of MM4, which they are not: four multiple-choice questions on each image."""

import random
import re
from typing import Any

from conversion.errors import InputError
from frism_jax.data import scenes
from frism_jax.data.fields import Row
from frism_jax.data.images import Picture

PREFIX = "quadrants:"
_COUNTS = {"train": 1000, "validation": 100, "test": 180}
_PLACES = ("top left", "top right", "bottom left", "bottom right")
_SHAPES = (*scenes.SHAPES, "cross")
_QUESTIONS = (
    ("What color is the shape at the {place}?", "colour"),
    ("Which shape is at the {place}?", "shape"),
    ("What color is the {shape}?", "colour"),
    ("Where is the {colour} shape?", "place"),
)


def quadrant_rows(name: str) -> list[Row]:
    """For `quadrants:SPLIT`, or `quadrants:SPLIT:IMAGES`. Each split is its own series of scenes."""
    if not (match := re.fullmatch(rf"{PREFIX}({'|'.join(_COUNTS)})(?::([1-9]\d{{0,5}}))?", name)):
        raise InputError(f"'{name}' names no generated scenes. Write quadrants:train, validation or test[:IMAGES].")
    return [
        (f"{name}, scene {index}, question {number + 1}", row | {"id": 4 * index + number})
        for index in range(int(match[2] or _COUNTS[match[1]]))
        for number, row in enumerate(_scene(f"{match[1]}/{index}"))
    ]


def _scene(name: str) -> list[dict[str, Any]]:
    """Three questions on three objects, and the first again with its options reordered. Each letter is right once.

    Every option is in the image, so knowing only what it holds is no better than chance.
    """
    rng = random.Random(f"quadrants/{name}")
    image, draw = scenes.blank(rng)
    facts = {"place": _PLACES, "shape": rng.sample(_SHAPES, 4), "colour": rng.sample(list(scenes.COLOURS), 4)}
    for cell in range(4):
        y, x = (128 + 256 * place + rng.randint(-24, 24) for place in divmod(cell, 2))
        scenes.draw_shape(draw, facts["shape"][cell], facts["colour"][cell], x, y, rng.randint(60, 90))
    asked = list(zip(rng.sample(_QUESTIONS, 3), rng.sample(range(4), 3), strict=True))
    picture, rows = Picture.of(image), []
    for ((wording, wanted), cell), letter in zip([*asked, asked[0]], rng.sample(range(4), 4), strict=True):
        choices = rng.sample([fact for other, fact in enumerate(facts[wanted]) if other != cell], 3)
        choices.insert(letter, facts[wanted][cell])
        question = wording.format(**{kind: own[cell] for kind, own in facts.items()})
        row = {"image": picture, "question": question, "choices": choices, "answer": facts[wanted][cell]}
        rows.append(row | {"group": name, "category": re.sub(r"\{\w+\}", "…", wording)})
    return rows
