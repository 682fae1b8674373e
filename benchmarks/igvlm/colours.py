"""Writes scenes of up to four shapes, with a question on the colour of each, for the experiment with one token."""

import random
from pathlib import Path

from PIL import Image

from conversion.files import write_json
from frism_jax.data.synthetic import drawing

_QUADRANT_CENTRES = [(x, y) for y in (128, 384) for x in (128, 384)]
_MAX_OFFSET = 24
_RADII = (60, 90)


def write_colour_questions(folder: Path, split: str, scenes: int, shapes: int) -> str:
    """Writes a split's images and questions into `folder`, and returns the path of the questions' file.

    The shapes of a scene differ, and so do their colours. So with four shapes, a model that knows only which colours a
    scene has is right for a quarter of the questions.
    """
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{split}-{shapes}"
    rows = []
    for index in range(scenes):
        image_file = f"{name}-{index}.png"
        image, colour_by_shape = _draw_scene(random.Random(image_file), shapes)
        image.save(folder / image_file)
        for shape, colour in colour_by_shape.items():
            rows.append({"image": image_file, "question": f"What color is the {shape}?", "answer": colour})
    path = folder / f"{name}.json"
    write_json(path, rows)
    return str(path)


def _draw_scene(rng: random.Random, count: int) -> tuple[Image.Image, dict[str, str]]:
    """Draws `count` shapes, each in another quadrant. Returns the image and each shape's colour."""
    image, draw = drawing.new_canvas(rng)
    shapes = rng.sample(drawing.ALL_SHAPES, count)
    colours = rng.sample(list(drawing.COLOURS), count)
    centres = rng.sample(_QUADRANT_CENTRES, count)
    for shape, colour, centre in zip(shapes, colours, centres, strict=True):
        x, y = (drawing.jitter(rng, coordinate, _MAX_OFFSET) for coordinate in centre)
        drawing.draw_shape(draw, shape, colour, x, y, radius=rng.randint(*_RADII))
    return image, dict(zip(shapes, colours, strict=True))
