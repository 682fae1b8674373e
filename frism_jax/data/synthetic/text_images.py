"""Renders a text prompt as an image, so that a model has to read the problem that it is to solve."""

import dataclasses
import random
import textwrap

from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.data.synthetic.drawing import CENTRE, SIZE, draw_text, new_canvas

_REQUESTS = (
    "Answer the question in the image.",
    "Solve this.",
    "Read the task and do it.",
    "What is the answer to the exercise shown?",
    "Please solve what the picture asks.",
    "Give the solution.",
)
_MAX_CHARACTERS = 600
_TEXT_AREA = 0.9 * SIZE
"""The width and height that the text may fill, in pixels."""
_CHARACTER_WIDTH = 0.6
"""The space that a character is allowed, as a multiple of the font size."""
_LINE_HEIGHT = 1.3
"""The distance between lines, as a multiple of the font size."""


def can_render(example: Example) -> bool:
    """Returns whether the question is short enough to be legible, and is ASCII, which the built-in font covers."""
    return example.question.isascii() and len(example.question) <= _MAX_CHARACTERS


def render_as_image(example: Example, seed: int) -> Example:
    """Returns the example with its question drawn as its only image, and a general request as the new question."""
    rng = random.Random(f"{seed} {example.question}")
    image, draw = new_canvas(rng)
    lines, font_size = _fit_text(example.question, max_font_size=rng.randint(36, 64))
    first_y = (SIZE - _LINE_HEIGHT * font_size * (len(lines) - 1)) / 2
    for index, line in enumerate(lines):
        y = round(first_y + index * _LINE_HEIGHT * font_size)
        draw_text(draw, line, (CENTRE, y), font_size)
    return dataclasses.replace(example, question=rng.choice(_REQUESTS), images=(Picture.of(image, example.origin),))


def _fit_text(text: str, max_font_size: int) -> tuple[list[str], int]:
    """Returns the wrapped lines and their font size, which is lowered in steps of two until the lines fit."""
    for font_size in range(max_font_size, 0, -2):
        characters_per_line = int(_TEXT_AREA / (_CHARACTER_WIDTH * font_size))
        lines = []
        for paragraph in text.splitlines():
            lines += textwrap.wrap(paragraph, characters_per_line)
        if len(lines) * _LINE_HEIGHT * font_size <= _TEXT_AREA:
            break
    return lines, font_size
