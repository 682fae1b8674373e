"""Generated scenes with questions and answers: calibration data that needs no download."""

import random
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from frism_jax.data.example import Example
from frism_jax.data.images import Picture

SIZE = 512
COLOURS = {
    "red": (215, 30, 30),
    "green": (30, 155, 50),
    "blue": (30, 70, 215),
    "yellow": (245, 210, 20),
    "purple": (135, 45, 175),
    "orange": (250, 135, 15),
    "black": (15, 15, 15),
}
SHAPES = ("circle", "square", "triangle")
WORDS = (
    *("apple", "bridge", "castle", "coffee", "doctor", "engine", "forest", "garden", "harbor", "island"),
    *("jacket", "kitchen", "lemon", "market", "museum", "ocean", "pencil", "rabbit", "river", "school"),
    *("station", "ticket", "tower", "valley", "window", "winter", "exit", "open", "hotel", "bakery"),
)
DESCRIBE = (
    "Describe this image in detail.",
    "What do you see in this image? Describe it fully.",
    "Write a detailed caption for this picture.",
    "Explain what this image shows.",
)
"""Prompts that draw long answers and suit any image."""

Questions = list[tuple[str, str]]


def blank(rng: random.Random) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (SIZE, SIZE), (rng.randint(230, 255), rng.randint(230, 255), rng.randint(230, 255)))
    return image, ImageDraw.Draw(image)


def write(draw: ImageDraw.ImageDraw, text: str, centre: tuple[int, int], size: int, colour: str = "black") -> None:
    draw.text(centre, text, COLOURS[colour], ImageFont.load_default(size), anchor="mm")


def draw_shape(
    draw: ImageDraw.ImageDraw, shape: str, colour: str, x: int, y: int, radius: int, hollow: bool = False
) -> None:
    box = (x - radius, y - radius, x + radius, y + radius)
    ink: dict[str, Any] = {"outline": COLOURS[colour], "width": 7} if hollow else {"fill": COLOURS[colour]}
    if shape == "circle":
        draw.ellipse(box, **ink)
    elif shape == "square":
        draw.rectangle(box, **ink)
    elif shape == "cross":
        draw.rectangle((x - radius, y - radius // 3, x + radius, y + radius // 3), **ink)
        draw.rectangle((x - radius // 3, y - radius, x + radius // 3, y + radius), **ink)
    else:
        draw.polygon([(x, y - radius), (x - radius, y + radius), (x + radius, y + radius)], **ink)


def _two_shapes(draw: ImageDraw.ImageDraw, rng: random.Random) -> Questions:
    shapes, colours = rng.sample(SHAPES, 3), rng.sample(list(COLOURS), 2)
    for shape, colour, x in zip(shapes, colours, rng.sample([130, 380], 2), strict=False):
        draw_shape(draw, shape, colour, x + rng.randint(-25, 25), rng.randint(120, 390), rng.randint(55, 95))
    asked = rng.choice([shapes[0], shapes[2]])
    return [
        (f"What color is the {shapes[0]}?", colours[0]),
        (f"What shape is the {colours[1]} object?", shapes[1]),
        (f"Is there a {asked} in the image?", "yes" if asked == shapes[0] else "no"),
    ]


def _several(draw: ImageDraw.ImageDraw, rng: random.Random) -> Questions:
    shape, colour, count = rng.choice(SHAPES), rng.choice(list(COLOURS)), rng.randint(2, 5)
    for cell in rng.sample(range(9), count):
        x, y = (96 + 160 * place + rng.randint(-18, 18) for place in divmod(cell, 3))
        draw_shape(draw, shape, colour, x, y, rng.randint(38, 56))
    return [
        (f"How many {shape}s are there?", str(count)),
        (f"What color are the {shape}s?", colour),
        ("Which shape is repeated in the image?", shape),
    ]


def _sign(draw: ImageDraw.ImageDraw, rng: random.Random) -> Questions:
    word, number, colour = (
        rng.choice(WORDS),
        str(rng.randint(10, 999)),
        rng.choice(["red", "green", "blue", "black"]),
    )
    for text, y in zip((word.upper(), number), rng.sample([170, 340], 2), strict=True):
        write(draw, text, (256 + rng.randint(-30, 30), y + rng.randint(-30, 30)), rng.randint(60, 90), colour)
    return [
        ("What word is written in the image?", word),
        ("What number is shown?", number),
        ("What color is the text?", colour),
    ]


_KINDS: tuple[Callable[[ImageDraw.ImageDraw, random.Random], Questions], ...] = (_two_shapes, _several, _sign)


def scene(name: str, index: int) -> list[Example]:
    """Three questions with answers about one image. Each `name` has its own endless series of scenes."""
    rng = random.Random(f"{name}/{index}")
    image, draw = blank(rng)
    questions = _KINDS[index % len(_KINDS)](draw, rng)
    picture = Picture.of(image)
    return [Example(question, (picture,), answer, f"Generated scene {index}") for question, answer in questions]


def calibration_scenes(count: int, seed: int) -> list[Example]:
    """`count` unlabelled examples: for each scene, two short questions and a request to describe it."""
    rng = random.Random(seed)
    examples = []
    for index in range(-(-count // 3)):
        first, second = rng.sample(scene(f"calibration/{seed}", index), 2)
        for question in (first.question, second.question, rng.choice(DESCRIBE)):
            examples.append(Example(question, first.images, origin=first.origin))
    return examples[:count]
