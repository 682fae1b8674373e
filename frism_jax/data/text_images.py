"""A text prompt as a picture of itself, so that a model has to read what it is to reason about."""

import dataclasses
import random
import textwrap

from frism_jax.data import scenes
from frism_jax.data.example import Example
from frism_jax.data.images import Picture

_REQUESTS = (
    "Answer the question in the image.",
    "Solve this.",
    "Read the task and do it.",
    "What is the answer to the exercise shown?",
    "Please solve what the picture asks.",
    "Give the solution.",
)
_LONGEST = 600
_WIDE, _HIGH = 0.6, 1.3
"""A letter's room, over the font's size."""


def can_render(example: Example) -> bool:
    """The built-in font has only ASCII for sure, and a longer text would be too small to read."""
    return example.question.isascii() and len(example.question) <= _LONGEST


def render_as_image(example: Example, seed: int) -> Example:
    """Its question is a general request with no content, and its image is the old question."""
    rng = random.Random(f"{seed} {example.question}")
    (image, draw), room = scenes.blank(rng), 0.9 * scenes.SIZE
    for size in range(rng.randint(36, 64), 0, -2):
        wrapped = (textwrap.wrap(line, int(room / (_WIDE * size))) for line in example.question.splitlines())
        if len(lines := [line for own in wrapped for line in own]) * _HIGH * size <= room:
            break
    top = (scenes.SIZE - _HIGH * size * (len(lines) - 1)) / 2
    for number, line in enumerate(lines):
        scenes.write(draw, line, (scenes.SIZE // 2, round(top + number * _HIGH * size)), size)
    return dataclasses.replace(example, question=rng.choice(_REQUESTS), images=(Picture.of(image, example.origin),))
