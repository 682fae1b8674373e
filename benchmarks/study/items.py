"""Writes the study's questions as files that `frism eval` reads. It needs `pip install easy-vqa scikit-image`."""

import collections
import json
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.study.skills import tasks
from frism_jax.data.synthetic.arithmetic import Split
from frism_jax.data.synthetic.drawing import COLOURS
from frism_jax.data.synthetic.scenes import SHAPES, WORDS, calibration_scenes, scene

QUESTIONS_PER_IMAGE = 3
"""A generated scene has this many questions, and as many are taken for each image of easy-vqa."""
_SCENE_KINDS = 3
_SCENE_KIND_BY_CATEGORY = {"counting": 1, "reading": 2}
"""The kinds of generated scene take turns, so a scene's kind is its index modulo `_SCENE_KINDS`."""
_MAX_CHOICES = 26
_CHOICE_LISTS = (tuple(COLOURS), SHAPES, WORDS[:_MAX_CHOICES], WORDS[-_MAX_CHOICES:])
"""There are more words than a question can have options, so two overlapping lists cover them."""
_PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "clock", "coffee", "coins", "moon", "page", "rocket", "text")
_CALIBRATION_SCENE_EXAMPLES = 144
_CALIBRATION_EASY_VQA_EXAMPLES = 48
_CALIBRATION_EASY_VQA_END = 3000
"""Calibration takes the training rows just before this index, far beyond the first rows, which validation takes."""
_DONOR_PROMPTS = 192

Row = dict[str, Any]


def write_rows(path: Path, rows: Iterable[Row]) -> str:
    """Writes rows as JSON Lines, and returns the path."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def easy_vqa_rows(split: str, count: int) -> list[Row]:
    """Returns `count` rows from the "train" or "test" split of Victor Zhou's easy-vqa, three for each first image.

    Questions with "not" are left out. For "is there not a circle?", easy-vqa counts "No, there is no circle" as wrong.
    """
    import easy_vqa

    image_paths = getattr(easy_vqa, f"get_{split}_image_paths")()
    questions, answers, image_ids = getattr(easy_vqa, f"get_{split}_questions")()
    shapes = ["circle", "rectangle", "triangle"]
    yes_or_no = ["yes", "no"]
    colours = [answer for answer in easy_vqa.get_answers() if answer not in shapes + yes_or_no]

    rows_by_image = collections.defaultdict(list)
    for question, answer, image_id in zip(questions, answers, image_ids, strict=True):
        if " not " in question:
            continue
        row = {"image": image_paths[image_id], "question": question, "answer": answer, "category": "easy-vqa"}
        if answer not in yes_or_no:
            row["choices"] = shapes if answer in shapes else colours
        rows_by_image[image_id].append(row)

    rng = random.Random(0)
    sampled_rows = []
    for rows in rows_by_image.values():
        sampled_rows += rng.sample(rows, min(QUESTIONS_PER_IMAGE, len(rows)))
    return sampled_rows[:count]


def _scene_rows(folder: Path, split: Split, count: int) -> Iterator[Row]:
    """Saves counting and reading scenes in turn, and yields `count` questions on them, rounded up to whole scenes.

    An answer that is a word gets `choices`, which the model is not shown. A reply is then right if that answer is the
    first of the choices that it mentions, whatever its style.
    """
    categories = list(_SCENE_KIND_BY_CATEGORY)
    for index in range(math.ceil(count / QUESTIONS_PER_IMAGE)):
        cycle, category_index = divmod(index, len(categories))
        category = categories[category_index]
        examples = scene(f"study/{split}", _SCENE_KINDS * cycle + _SCENE_KIND_BY_CATEGORY[category])
        image_file = f"scene-{split}-{index}.png"
        examples[0].images[0].open().save(folder / image_file)
        for example in examples:
            row: Row = {"image": image_file, "question": example.question, "answer": example.answer}
            row["category"] = category
            for choices in _CHOICE_LISTS:
                if example.answer in choices:
                    row["choices"] = list(choices)
                    break
            yield row


def _write_skill_questions(folder: Path, split: Split, count: int) -> str:
    """Writes `count` arithmetic problems that stand only in their images, and returns the file's path."""
    rows = []
    for index, task in enumerate(tasks(split, count)):
        image, question = task.as_image()
        image_file = f"skill-{split}-{index}.png"
        image.save(folder / image_file)
        rows.append({"image": image_file, "question": question, "answer": str(task.result), "category": task.skill})
    return write_rows(folder / f"skill-{split}.jsonl", rows)


def _write_perception_questions(folder: Path, split: Split, easy_vqa_split: str, count: int) -> str:
    """Writes questions of which half are easy-vqa's and half are on generated scenes, and returns the file's path."""
    easy_vqa_count = count // 2
    rows = [*easy_vqa_rows(easy_vqa_split, easy_vqa_count), *_scene_rows(folder, split, count - easy_vqa_count)]
    return write_rows(folder / f"perception-{split}.jsonl", rows)


def write_suites(folder: Path, test_count: int) -> dict[str, dict[str, Any]]:
    """Writes the questions of both suites, and returns the keys `reasoning` and `perception` of a search.

    Each suite has `test_count` test questions. For every 300 of those, validation has 80 of skill and 120 of
    perception.
    """
    folder.mkdir(parents=True, exist_ok=True)
    return {
        "reasoning": {
            "max_new_tokens": 80,
            "data": _write_skill_questions(folder, "test", test_count),
            "validation": _write_skill_questions(folder, "validation", 80 * test_count // 300),
        },
        "perception": {
            "max_new_tokens": 56,
            "hide_choices": True,
            "data": _write_perception_questions(folder, "test", "test", test_count),
            "validation": _write_perception_questions(folder, "validation", "train", 120 * test_count // 300),
        },
    }


def write_calibration_data(folder: Path) -> str:
    """Writes unlabelled questions on built-in scenes and on easy-vqa's training images, and returns the file's path."""
    rows = []
    for example in calibration_scenes(_CALIBRATION_SCENE_EXAMPLES, seed=0):
        image_file = f"calibration-{example.group}.png"
        example.images[0].open().save(folder / image_file)
        rows.append({"image": image_file, "question": example.question})
    for row in easy_vqa_rows("train", _CALIBRATION_EASY_VQA_END)[-_CALIBRATION_EASY_VQA_EXAMPLES:]:
        rows.append({"image": row["image"], "question": row["question"]})
    return write_rows(folder / "calibration.jsonl", rows)


def write_donor_prompts(folder: Path) -> str:
    """Writes the text questions that the donor answers for the donor objective, and returns the file's path."""
    rows = []
    for task in tasks("prompts", _DONOR_PROMPTS):
        question, _ = task.as_text()
        rows.append({"question": question})
    return write_rows(folder / "prompts.jsonl", rows)


def write_photographs(folder: Path) -> str:
    """Writes ten photographs that scikit-image ships, on which drift is measured, and returns the folder."""
    import skimage.data

    folder.mkdir(exist_ok=True)
    for name in _PHOTOGRAPHS:
        pixels = getattr(skimage.data, name)()
        Image.fromarray(pixels).save(folder / f"{name}.png")
    return str(folder)
