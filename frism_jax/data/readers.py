"""Reads examples from JSON Lines, a folder of images, or a data set that `datasets` loads."""

import glob
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from conversion import storage
from conversion.errors import InputError, first_line
from conversion.files import read_text
from conversion.source import split_hub_id
from frism_jax.data.example import Example
from frism_jax.data.images import Picture, is_file
from frism_jax.data.scenes import DESCRIBE

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
_FILE_SUFFIXES = (".json", ".jsonl", ".parquet", ".csv", ".tsv", ".txt")
_IMAGE_FIELDS = ("image", "images", "image_path", "file_name")
_QUESTION_FIELDS = ("question", "prompt", "query")
_FOLDER_QUESTIONS = (
    "What is the main subject of this image?",
    "What colors stand out in this image?",
    "How many objects can you see?",
    "Is there any text in this image? If so, what does it say?",
    "What is in the center of the image?",
)
_SPACE = re.compile(r"\s*")

Row = tuple[str, Any]
"""Where a record stands, and the record."""


def read_examples(data: str, limit: int, config: str | None = None, split: str | None = None) -> list[Example]:
    """All examples of a file or folder, or the first `limit` of a streamed data set."""
    path = storage.as_path(data)
    if (path / "metadata.jsonl").is_file():
        path /= "metadata.jsonl"
    if path.is_dir() and not (path / "metadata.parquet").exists() and (images := _image_files(path)):
        examples = _general_questions(images)
    elif path.is_dir() and any(path.rglob("*.parquet")):
        examples = [_example(*row, path) for row in _dataset_rows(data, {"path": str(path)}, limit, config, split)]
    elif path.is_dir():
        examples = []
    elif path.is_file() and path.suffix.lower() == ".parquet":
        table = {"path": "parquet", "data_files": glob.escape(str(path))}
        examples = [_example(*row, path.parent) for row in _dataset_rows(data, table, limit, config, split)]
    elif path.is_file():
        examples = [_example(*row, path.parent) for row in _json_rows(path)]
    elif (hub_id := split_hub_id(data)) and path.suffix.lower() not in _FILE_SUFFIXES:
        hub = {"path": hub_id[0], "revision": hub_id[1]}
        examples = [_example(*row, None) for row in _dataset_rows(data, hub, limit, config, split)]
    else:
        raise InputError(f"There is no file or folder '{data}'. Check the path.")
    if not examples:
        raise InputError(f"{data} holds no examples. Give JSON Lines, a folder of images or a Hub data set.")
    return examples


def _image_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def _general_questions(paths: list[Path]) -> list[Example]:
    """Each image gets one general question, and one request to describe it."""
    examples = []
    for index, path in enumerate(paths):
        images = (Picture(path),)
        for questions in (_FOLDER_QUESTIONS, DESCRIBE):
            examples.append(Example(questions[index % len(questions)], images, origin=str(path)))
    return examples


def _json_rows(path: Path) -> Iterator[Row]:
    """A series of JSON objects, or one list of them, whatever the file's suffix."""
    text, decoder = read_text(path), json.JSONDecoder()
    end, counted, line = 0, 0, 1
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {line}: not valid JSON ({first_line(error)}). "
                'Write one object a line, like {"image": "cat.jpg", "question": "What is this?"}.'
            ) from error
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _dataset_rows(
    name: str, arguments: Mapping[str, Any], limit: int, config: str | None, split: str | None
) -> list[Row]:
    import datasets

    try:
        splits = datasets.load_dataset(**arguments, name=config, streaming=True)
        chosen = split or ("train" if "train" in splits or len(splits) > 1 else next(iter(splits)))
        if chosen not in splits:
            raise InputError(f"{name} has no split '{chosen}'. Set data_split to one of: {', '.join(splits)}.")
        rows = list(splits[chosen].decode(False).take(limit) if splits[chosen].features else splits[chosen].take(limit))
    except InputError:
        raise
    except Exception as error:  # datasets passes on the errors of its network, file and Arrow libraries.
        raise InputError(
            f"Cannot read '{name}' as a file, a folder or a Hub data set ({first_line(error)}). "
            "Check the name, data_config and the network."
        ) from error
    return [(f"{name}, row {number}", row) for number, row in enumerate(rows, 1)]


def _example(origin: str, record: Any, folder: Path | None) -> Example:
    """`folder` is what image paths are relative to. A Hub data set has none, and may not name local files."""
    if not isinstance(record, dict):
        raise InputError(f'{origin}: expected an object with "image" and "question".')
    fields = {str(key).strip().lower(): value for key, value in record.items() if value not in (None, "", [])}
    question = next((fields[key] for key in _QUESTION_FIELDS if key in fields), None)
    if not isinstance(question, str) or not question.strip():
        raise InputError(f'{origin}: no "question" text among the fields {", ".join(map(str, record))}. Add one.')
    if videos := [key for key in ("video", "videos", "video_path") if key in fields]:
        raise InputError(f'{origin}: Video input ("{videos[0]}") is not implemented. Name frames under "image".')
    named: Any = next((fields[key] for key in _IMAGE_FIELDS if key in fields), [])
    images = tuple(_picture(origin, item, folder) for item in (named if isinstance(named, list) else [named]))
    return Example(question.strip(), images, origin=origin)


def _picture(origin: str, value: Any, folder: Path | None) -> Picture:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return Picture(value, origin)
    if isinstance(value, Image.Image):
        return Picture.of(value, origin)
    if not isinstance(value, str):
        raise InputError(f'{origin}: "image" must be a path or a list of paths.')
    if folder is None and value.startswith(("hf://", "zip://")):
        return Picture(_hub_bytes(origin, value), origin)
    if folder is None or "://" in value:
        raise InputError(f"{origin}: the image {value[:200]} is not fetched. Download it and name it in JSON Lines.")
    path = folder / os.path.expanduser(value)
    picture = Picture(path if is_file(path) else folder / value.replace("\\", "/"), origin)
    picture.check_exists()
    return picture


def _hub_bytes(origin: str, address: str) -> bytes:
    """An image that a Hub data set keeps as a file of its repository, or inside an archive there."""
    from datasets.utils.file_utils import xopen

    if not address.split("::")[-1].startswith("hf://"):
        raise InputError(f"{origin}: the image {address[:200]} is outside the Hub, and is not fetched.")
    try:
        with xopen(address, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{origin}: cannot fetch {address} ({first_line(error)}). Check the network.") from error
