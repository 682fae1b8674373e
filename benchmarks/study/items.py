"""The study's questions, as files that `frism eval` reads. Needs `pip install easy-vqa scikit-image`."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.study.skills import tasks
from frism_jax.data import scenes
from frism_jax.data.arithmetic import Use

_PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "clock", "coffee", "coins", "moon", "page", "rocket", "text")
_A_PICTURE = 3


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def skill_rows(folder: Path, use: Use, count: int) -> Iterable[dict[str, Any]]:
    for index, task in enumerate(tasks(use, count)):
        image, question = task.picture()
        image.save(folder / (name := f"skill-{use}-{index}.png"))
        yield {"image": name, "question": question, "answer": str(task.result), "category": task.skill}


def easy_vqa_rows(split: str, count: int) -> list[dict[str, Any]]:
    """From Victor Zhou's easy-vqa, "train" or "test": three questions on each of its first images.

    Questions with "not" are left out: to "is there not a circle?" it counts "No, there is no circle" as wrong.
    """
    import easy_vqa

    paths, by_image = getattr(easy_vqa, f"get_{split}_image_paths")(), dict[int, list[dict[str, Any]]]()
    shapes, yes_no = ["circle", "rectangle", "triangle"], ["yes", "no"]
    colours = [word for word in easy_vqa.get_answers() if word not in shapes + yes_no]
    for question, answer, image in zip(*getattr(easy_vqa, f"get_{split}_questions")(), strict=True):
        row = {"image": paths[image], "question": question, "answer": answer, "category": "easy-vqa"}
        row |= {} if answer in yes_no else {"choices": shapes if answer in shapes else colours}
        if " not " not in question:
            by_image.setdefault(image, []).append(row)
    rng = random.Random(0)
    return [row for rows in by_image.values() for row in rng.sample(rows, min(_A_PICTURE, len(rows)))][:count]


def scene_rows(folder: Path, use: Use, count: int) -> Iterable[dict[str, Any]]:
    """Counting and reading. A word is right if it is the first of its kind in the answer, whatever the style."""
    kinds = (tuple(scenes.COLOURS), scenes.SHAPES, scenes.WORDS[:26], scenes.WORDS[4:])
    for place in range(-(-count // _A_PICTURE)):
        examples = scenes.scene(f"study/{use}", 3 * (place // 2) + 1 + place % 2)
        examples[0].images[0].open().save(folder / (name := f"scene-{use}-{place}.png"))
        for example in examples:
            row = {"image": name, "question": example.question, "answer": example.answer}
            row |= {"category": "reading" if place % 2 else "counting"}
            yield row | next(({"choices": list(kind)} for kind in kinds if example.answer in kind), {})


def calibration(folder: Path) -> str:
    """Unlabelled: built-in scenes, and a quarter from easy-vqa's training images that validation does not use."""
    rows = []
    for example in scenes.calibration_scenes(144, seed=0):
        example.images[0].open().save(folder / (name := f"calibration-{example.group}.png"))
        rows.append({"image": name, "question": example.question})
    public = [{key: row[key] for key in ("image", "question")} for row in easy_vqa_rows("train", 3000)[-48:]]
    return write_rows(folder / "calibration.jsonl", rows + public)


def photographs(folder: Path) -> str:
    import skimage.data

    folder.mkdir(exist_ok=True)
    for name in _PHOTOGRAPHS:
        Image.fromarray(getattr(skimage.data, name)()).save(folder / f"{name}.png")
    return str(folder)


def suites(folder: Path, items: int) -> dict[str, dict[str, Any]]:
    """`items` test questions a suite, and for 300 of those, 80 of skill and 120 of perception to choose on."""
    folder.mkdir(parents=True, exist_ok=True)
    found: dict[str, dict[str, Any]] = {"reasoning": {"max_new_tokens": 80}}
    found["perception"] = {"max_new_tokens": 56, "hide_choices": True}
    plan: list[tuple[str, Use, str, int, int]] = [("data", "test", "test", items, items)]
    for key, use, public, skill, seen in [
        *plan,
        ("validation", "validation", "train", 4 * items // 15, 2 * items // 5),
    ]:
        found["reasoning"][key] = write_rows(folder / f"skill-{use}.jsonl", skill_rows(folder, use, skill))
        rows = [*easy_vqa_rows(public, seen // 2), *scene_rows(folder, use, seen - seen // 2)]
        found["perception"][key] = write_rows(folder / f"perception-{use}.jsonl", rows)
    return found
