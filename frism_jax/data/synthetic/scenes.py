"""Generates simple scenes with questions and answers. They are the built-in calibration data."""

import math
import random

from PIL import ImageDraw

from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.data.synthetic.drawing import COLOURS, SIZE, draw_shape, draw_text, jitter, new_canvas

SHAPES = ("circle", "square", "triangle")
WORDS = (
    *("apple", "bridge", "castle", "coffee", "doctor", "engine", "forest", "garden", "harbor", "island"),
    *("jacket", "kitchen", "lemon", "market", "museum", "ocean", "pencil", "rabbit", "river", "school"),
    *("station", "ticket", "tower", "valley", "window", "winter", "exit", "open", "hotel", "bakery"),
)
DESCRIPTION_PROMPTS = (
    "Describe this image in detail.",
    "What do you see in this image? Describe it fully.",
    "Write a detailed caption for this picture.",
    "Explain what this image shows.",
)
"""Prompts that suit any image and get long answers."""

_QUESTIONS_PER_SCENE = 3
_LEFT_AND_RIGHT = (130, 380)
"""The x coordinates of two shapes that stand side by side."""
_GRID_CENTRES = (96, 256, 416)
"""The coordinates of the rows, and of the columns, of a 3 by 3 grid."""
_TOP_AND_BOTTOM = (170, 340)
"""The y coordinates of two lines of text."""
_TEXT_COLOURS = ("red", "green", "blue", "black")

_QuestionsAndAnswers = list[tuple[str, str]]


def scene(name: str, index: int) -> list[Example]:
    """Returns three questions, with their answers, about one image.

    `name` selects an endless series of scenes, and `index` a scene in it. The three kinds of scene take turns.
    """
    scene_kinds = (_draw_two_shapes, _draw_repeated_shape, _draw_word_and_number)
    draw_scene = scene_kinds[index % len(scene_kinds)]
    rng = random.Random(f"{name}/{index}")
    canvas, draw = new_canvas(rng)
    questions = draw_scene(draw, rng)
    image = Picture.of(canvas)
    return [Example(question, (image,), answer, f"Generated scene {index}") for question, answer in questions]


def calibration_scenes(count: int, seed: int) -> list[Example]:
    """Returns `count` examples without answers: for each scene, two short questions and a request to describe it."""
    rng = random.Random(seed)
    examples = []
    for index in range(math.ceil(count / _QUESTIONS_PER_SCENE)):
        first, second = rng.sample(scene(f"calibration/{seed}", index), 2)
        for question in (first.question, second.question, rng.choice(DESCRIPTION_PROMPTS)):
            examples.append(Example(question, first.images, origin=first.origin))
    return examples[:count]


def _draw_two_shapes(draw: ImageDraw.ImageDraw, rng: random.Random) -> _QuestionsAndAnswers:
    """Draws two different shapes side by side, and asks about colour, shape and presence."""
    *shapes, absent_shape = rng.sample(SHAPES, 3)
    colours = rng.sample(list(COLOURS), 2)
    columns = rng.sample(_LEFT_AND_RIGHT, 2)
    for shape, colour, column in zip(shapes, colours, columns, strict=True):
        x = jitter(rng, column, 25)
        y = rng.randint(120, 390)
        draw_shape(draw, shape, colour, x, y, radius=rng.randint(55, 95))
    asked_shape = rng.choice([shapes[0], absent_shape])
    return [
        (f"What color is the {shapes[0]}?", colours[0]),
        (f"What shape is the {colours[1]} object?", shapes[1]),
        (f"Is there a {asked_shape} in the image?", "no" if asked_shape == absent_shape else "yes"),
    ]


def _draw_repeated_shape(draw: ImageDraw.ImageDraw, rng: random.Random) -> _QuestionsAndAnswers:
    """Draws two to five copies of a shape in the cells of a grid, and asks about their number, colour and shape."""
    shape = rng.choice(SHAPES)
    colour = rng.choice(list(COLOURS))
    count = rng.randint(2, 5)
    cells = [(x, y) for x in _GRID_CENTRES for y in _GRID_CENTRES]
    for cell_x, cell_y in rng.sample(cells, count):
        x = jitter(rng, cell_x, 18)
        y = jitter(rng, cell_y, 18)
        draw_shape(draw, shape, colour, x, y, radius=rng.randint(38, 56))
    return [
        (f"How many {shape}s are there?", str(count)),
        (f"What color are the {shape}s?", colour),
        ("Which shape is repeated in the image?", shape),
    ]


def _draw_word_and_number(draw: ImageDraw.ImageDraw, rng: random.Random) -> _QuestionsAndAnswers:
    """Writes a word and a number, one above the other, and asks for both and for their colour."""
    word = rng.choice(WORDS)
    number = str(rng.randint(10, 999))
    colour = rng.choice(_TEXT_COLOURS)
    rows = rng.sample(_TOP_AND_BOTTOM, 2)
    for text, row in zip((word.upper(), number), rows, strict=True):
        x = jitter(rng, SIZE // 2, 30)
        y = jitter(rng, row, 30)
        draw_text(draw, text, (x, y), font_size=rng.randint(60, 90), colour=colour)
    return [
        ("What word is written in the image?", word),
        ("What number is shown?", number),
        ("What color is the text?", colour),
    ]
