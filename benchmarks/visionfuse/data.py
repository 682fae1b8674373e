"""Generates scenes that no single low-resolution view can answer: large shapes, with small print at the centre."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from frism_jax.data.synthetic.drawing import draw_text, jitter
from frism_jax.data.synthetic.quadrants import quadrant_rows
from frism_jax.data.synthetic.scenes import WORDS
from frism_jax.models.image_features import cropped

_CENTRE_CROP = (0.4375, 0.4375, 0.5625, 0.5625)
CROPS = {"whole": None, "centre": _CENTRE_CROP}
"""The part of a scene that each view shows, as fractions of the left, top, right and bottom edges."""
SCENE_COUNTS = {"train": 80, "validation": 25, "test": 60}
QUESTIONS_PER_VIEW = 2
"""A scene has this many questions on its shapes, and as many on its print."""
_QUADRANT_ROWS_PER_SCENE = 4
_IMAGE_SIDE = 1024
_WORD_Y = 498
_NUMBER_Y = 526
_MAX_X_OFFSET = 9
_FONT_SIZE = 16

QuestionRow = dict[str, str]


class DataFiles(NamedTuple):
    """The paths of the experiment's JSON files."""

    by_split: dict[str, str]
    """Each has all questions on shapes and then all questions on print, both in the order of the scenes."""
    training_by_view: dict[str, str]
    """Each has the training questions that one view can answer, with images that are cropped to that view."""


def write_data(folder: Path) -> DataFiles:
    """Writes the images and the questions of all splits into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    rows_by_split = {split: _write_scenes(folder, split) for split in SCENE_COUNTS}
    by_split = {}
    for split, rows_by_view in rows_by_split.items():
        by_split[split] = _write_rows(folder / f"{split}.json", rows_by_view["whole"] + rows_by_view["centre"])

    training_rows = rows_by_split["train"]
    cropped_rows = [row | {"image": _centre_file(row["image"])} for row in training_rows["centre"]]
    training_by_view = {
        "whole": _write_rows(folder / "whole.json", training_rows["whole"]),
        "centre": _write_rows(folder / "centre.json", cropped_rows),
    }
    return DataFiles(by_split, training_by_view)


def _write_scenes(folder: Path, split: str) -> dict[str, list[QuestionRow]]:
    """Writes a split's images, whole and cropped, and returns its questions by the view that can answer them."""
    quadrant_records = [row.record for row in quadrant_rows(f"quadrants:{split}:{SCENE_COUNTS[split]}")]
    rows_by_view: dict[str, list[QuestionRow]] = {view: [] for view in CROPS}
    for index in range(SCENE_COUNTS[split]):
        first_record = _QUADRANT_ROWS_PER_SCENE * index
        records = quadrant_records[first_record : first_record + QUESTIONS_PER_VIEW]
        image = records[0]["image"].open().resize((_IMAGE_SIDE, _IMAGE_SIDE))
        word, number = _draw_small_print(image, random.Random(f"print/{split}/{index}"))

        image_file = f"{split}-{index}.png"
        image.save(folder / image_file)
        cropped(image, _CENTRE_CROP).save(folder / _centre_file(image_file))

        questions_by_view = {
            "whole": [(record["question"], record["answer"]) for record in records],
            "centre": [("What word is written in the image?", word), ("What number is shown?", number)],
        }
        for view, questions in questions_by_view.items():
            for question, answer in questions:
                row = {"image": image_file, "question": question, "answer": answer, "category": view}
                rows_by_view[view].append(row)
    return rows_by_view


def _draw_small_print(image: Image.Image, rng: random.Random) -> tuple[str, str]:
    """Draws a random word and a two-digit number at the image's centre, and returns both."""
    word = rng.choice(WORDS)
    number = str(rng.randint(10, 99))
    draw = ImageDraw.Draw(image)
    for text, y in ((word.upper(), _WORD_Y), (number, _NUMBER_Y)):
        x = jitter(rng, _IMAGE_SIDE // 2, _MAX_X_OFFSET)
        draw_text(draw, text, (x, y), _FONT_SIZE)
    return word, number


def _centre_file(image_file: str) -> str:
    return image_file.replace(".png", "-centre.png")


def _write_rows(path: Path, rows: Sequence[QuestionRow]) -> str:
    path.write_text(json.dumps(rows))
    return str(path)
