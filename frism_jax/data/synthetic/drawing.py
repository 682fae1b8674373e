"""Draws coloured shapes and text on the square canvas that all generated images share."""

import random
from typing import Any

from PIL import Image, ImageDraw, ImageFont

SIZE = 512
"""The width and height of a generated image, in pixels."""
CENTRE = SIZE // 2
COLOURS = {
    "red": (215, 30, 30),
    "green": (30, 155, 50),
    "blue": (30, 70, 215),
    "yellow": (245, 210, 20),
    "purple": (135, 45, 175),
    "orange": (250, 135, 15),
    "black": (15, 15, 15),
}
ALL_SHAPES = ("circle", "square", "triangle", "cross")

_OUTLINE_WIDTH = 7


def new_canvas(rng: random.Random) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """Returns an empty image in a random shade of white, and the object that draws on it."""
    background = tuple(rng.randint(230, 255) for _channel in "RGB")
    image = Image.new("RGB", (SIZE, SIZE), background)
    return image, ImageDraw.Draw(image)


def jitter(rng: random.Random, position: int, max_offset: int) -> int:
    """Returns `position` moved by up to `max_offset` pixels in either direction."""
    return position + rng.randint(-max_offset, max_offset)


def draw_text(
    draw: ImageDraw.ImageDraw, text: str, centre: tuple[int, int], font_size: int, colour: str = "black"
) -> None:
    """Draws one line of text in Pillow's built-in font, centred on the point (x, y)."""
    draw.text(centre, text, COLOURS[colour], ImageFont.load_default(font_size), anchor="mm")


def draw_shape(
    draw: ImageDraw.ImageDraw, shape: str, colour: str, x: int, y: int, radius: int, hollow: bool = False
) -> None:
    """Draws one of `ALL_SHAPES` so that it fills the square that reaches `radius` pixels each way from (x, y)."""
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    style: dict[str, Any] = {"fill": COLOURS[colour]}
    if hollow:
        style = {"outline": COLOURS[colour], "width": _OUTLINE_WIDTH}
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), **style)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), **style)
    elif shape == "cross":
        half_thickness = radius // 3
        draw.rectangle((left, y - half_thickness, right, y + half_thickness), **style)
        draw.rectangle((x - half_thickness, top, x + half_thickness, bottom), **style)
    else:
        draw.polygon([(x, top), (left, bottom), (right, bottom)], **style)
