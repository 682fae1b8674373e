"""Reads examples from JSON, a table, a folder of images, or a data set that `datasets` loads."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from conversion import hosts, storage
from conversion.errors import InputError, first_line
from conversion.source import split_hub_id
from frism_jax import progress
from frism_jax.data import quadrants
from frism_jax.data.example import Example
from frism_jax.data.images import Picture, is_file
from frism_jax.data.rows import QUESTION_FIELDS, Row, as_list, dataset_rows, is_nan, json_rows, table_rows
from frism_jax.data.scenes import DESCRIBE
from frism_jax.data.tables import NoHeader, check_no_error, is_table

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
_FILE_SUFFIXES = (".json", ".jsonl", ".parquet", ".csv", ".tsv", ".txt", ".xlsx")
_METADATA = ("metadata.jsonl", "metadata.csv")
_IMAGE_FIELDS = ("decoded_image", "image", "images", "image_path", "file_name")
_TEXT_FIELDS = (
    *QUESTION_FIELDS,
    "answer",
    "answers",
    "label",
    "choices",
    "options",
    "hint",
    "group",
    "id",
    *"abcdefghij",
)
"""These may name an image file without meaning to show it."""
_IMAGE_LIKE_NAME = re.compile(r"(?:img|image|pic|picture|photo)s?(?:[ _-]?(?:file|path|url|name|base64|\d)s?)?")
_ENCODED_IMAGE = ("data:image/", "iVBORw0KGgo", "/9j/")
"""How a data URL starts, and PNG and JPEG in base64."""
_FOLDER_QUESTIONS = (
    "What is the main subject of this image?",
    "What colors stand out in this image?",
    "How many objects can you see?",
    "Is there any text in this image? If so, what does it say?",
    "What is in the center of the image?",
)


def read_examples(data: str, limit: int, config: str | None = None, split: str | None = None) -> list[Example]:
    """All examples of a file or folder, or the first `limit` of a streamed data set."""

    def read() -> list[Example]:
        rows, folder = read_rows(data, limit, config, split)
        records = in_split(rows, split if folder and storage.as_path(data).is_file() else None, data)
        return [_example(origin, fields, folder) for origin, _, fields in records]

    return hosts.run_on_all(read)


def read_rows(
    data: str, limit: int, config: str | None = None, split: str | None = None, question: str | None = None
) -> tuple[list[Row], Path | None]:
    """The records, and the folder that their images are relative to. A Hub data set has none."""
    if data.startswith(quadrants.PREFIX):
        return quadrants.quadrant_rows(data), None
    path = storage.as_path(data)
    folder: Path | None = path.parent
    if path.is_dir():
        rows, folder = _folder_rows(path, limit, config, split, question)
    elif path.is_file() and path.suffix.lower() == ".parquet":
        table = {"path": "parquet", "data_files": glob.escape(str(path))}
        rows = dataset_rows(data, table, 1 << 62 if split else limit, config, None)
        if split not in (None, "train") and rows and "split" not in fields_of(*rows[0]):
            progress.warn(f'{data} has no "split" column, so data_split has no effect: all its rows are used.')
    elif path.is_file():
        rows = table_rows(path, question) if is_table(path) else list(json_rows(path))
    elif (hub_id := split_hub_id(data)) and path.suffix.lower() not in _FILE_SUFFIXES:
        rows, folder = dataset_rows(data, {"path": hub_id[0], "revision": hub_id[1]}, limit, config, split), None
    else:
        raise InputError(f"There is no file or folder '{data}'. Check the path.")
    if not rows:
        raise InputError(f"{data} holds no examples. Give JSON Lines, a folder of images or a Hub data set.")
    return rows, folder


def _folder_rows(
    root: Path, limit: int, config: str | None, split: str | None, question: str | None
) -> tuple[list[Row], Path]:
    """In the Hub's layouts: images with their metadata, at the top or in a folder for each split; or Parquet files."""
    images = None
    if not any((root / name).is_file() for name in _METADATA):
        images, tables = image_files(root), [*root.rglob("*.parquet")]
        if len(tables) >= len(images) or any(own.parent == root / "data" or own.stem == "metadata" for own in tables):
            return (dataset_rows(str(root), {"path": str(root)}, limit, config, split) if tables else []), root
        described = sorted({own.parent.name for name in _METADATA for own in root.glob(f"*/{name}")})
        is_by_split = all(own.relative_to(root).parts[0] in described for own in images)
        if split and is_by_split and split not in described:
            raise InputError(f"{root} has no split '{split}'. Set data_split to one of: {', '.join(described)}.")
        if not split and is_by_split and (len(described) == 1 or "train" in described):
            split = "train" if "train" in described else described[0]
        if split and (root / split).is_dir():
            root, images = root / split, None
        elif described:
            progress.warn(f"The metadata in {root / described[0]} is not read. To use it, name that folder.")
    if (root / _METADATA[0]).is_file():
        return list(json_rows(root / _METADATA[0])), root
    if (table := root / _METADATA[1]).is_file():
        try:
            return table_rows(table, question or "question"), root  # There, "text" is a caption.
        except NoHeader:
            progress.warn(f'{table} has no "question" column, so it is not read.')
    return _general_questions(images or image_files(root)), root


def in_split(rows: Sequence[Row], split: str | None, data: str) -> list[tuple[str, Any, dict[str, Any]]]:
    """Each row's origin, record and fields. If the rows of a file have a `split`, only those of this one."""
    records = [(origin, record, fields_of(origin, record)) for origin, record in rows]
    if not split or not any("split" in fields for *_, fields in records):
        return records
    if unsplit := [origin for origin, _, fields in records if "split" not in fields]:
        raise InputError(f'{unsplit[0]}: no "split", which other rows have. Add one, or leave out data_split.')
    if not (kept := [row for row in records if row[2]["split"] == split]):
        raise InputError(f"No row of {data} has the split '{split}'. Check data_split.")
    return kept


def image_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def _general_questions(paths: list[Path]) -> list[Row]:
    """Each image gets one general question, and one request to describe it."""
    return [
        (str(path), {"image": Picture(path), "question": questions[index % len(questions)]})
        for index, path in enumerate(paths)
        for questions in (_FOLDER_QUESTIONS, DESCRIBE)
    ]


def fields_of(origin: str, record: Any) -> dict[str, Any]:
    """Returns the record under lower-case names. A LLaVA conversation adds its first question and answer."""
    if not isinstance(record, dict):
        raise InputError(f'{origin}: expected an object with "image" and "question".')
    fields = {str(key).strip().lower(): None if is_nan(value) else value for key, value in record.items()}
    return dict(zip(("question", "answer"), spoken_turns(fields), strict=False)) | fields


def spoken_turns(fields: Mapping[str, Any]) -> list[Any]:
    """Returns the questions and answers of a LLaVA conversation, in turn and without their image marks."""
    said = [turn.get("value") for turn in _turns(fields) if turn.get("from") != "system"]
    return [text.replace("<image>", "").strip() if isinstance(text, str) else text for text in said]


def system_prompt(origin: str, fields: Mapping[str, Any]) -> str | None:
    """Returns a conversation's system turn or, as in ShareGPT's format, the field `system` beside the conversation."""
    turns = _turns(fields)
    if any(turn.get("from") == "system" for turn in turns[1:]):
        raise InputError(f"{origin}: a system turn stands inside the conversation. Make it the first turn.")
    if not turns:
        return None
    text = turns[0].get("value") if turns[0].get("from") == "system" else fields.get("system")
    if not isinstance(text, str | None):
        raise InputError(f"{origin}: the system turn is not text. Mend it.")
    return (text or "").strip() or None


def _turns(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    turns = fields.get("conversations")
    return [turn for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []


def first_of(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The first of the named fields that is not empty, or None."""
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def pictures_of(origin: str, fields: Mapping[str, Any], folder: Path | None) -> tuple[Picture, ...]:
    """`folder` is what image paths are relative to. A Hub data set has none, and may not name local files."""
    if videos := [key for key in ("video", "videos", "video_path") if first_of(fields, [key])]:
        raise InputError(f'{origin}: Video input ("{videos[0]}") is not implemented. Name frames under "image".')
    if not any(name in fields for name in (*_IMAGE_FIELDS, "image_1")):
        _check_no_other_image_field(origin, fields)
    return tuple(picture_of(origin, item, folder) for item in named_images(fields))


def named_images(fields: Mapping[str, Any]) -> list[Any]:
    """Returns a record's images as it gives them: paths, bytes or a data set's cells."""
    numbered = [fields[key] for n in range(1, 10) if first_of(fields, [key := f"image_{n}"])]
    return as_list(first_of(fields, _IMAGE_FIELDS) or numbered)


def _check_no_other_image_field(origin: str, fields: Mapping[str, Any]) -> None:
    """Refuses a record whose image stands under a name that is not read, since it would be used without the image."""
    for name, value in fields.items():
        if name in _TEXT_FIELDS or value in (None, "", []):
            continue
        if _IMAGE_LIKE_NAME.fullmatch(name) or any(map(_looks_like_image, as_list(value))):
            raise InputError(
                f'{origin}: "{name}" seems to hold the image, but images are read from "image". Rename it, or for eval '
                f'pass --set "fields={{image: {name}}}". To go without images, remove it.'
            )


def _looks_like_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower().endswith(IMAGE_SUFFIXES) or value.startswith(_ENCODED_IMAGE)
    return isinstance(value, Path | Image.Image) or (isinstance(value, dict) and value.keys() == {"bytes", "path"})


def _example(origin: str, fields: Mapping[str, Any], folder: Path | None) -> Example:
    question = first_of(fields, QUESTION_FIELDS)
    if not isinstance(question, str) or not question.strip():
        raise InputError(f'{origin}: no "question" text among the fields {", ".join(fields)}. Add one.')
    check_no_error(origin, question)
    pictures = pictures_of(origin, fields, folder)
    return Example(question.strip(), pictures, origin=origin, system=system_prompt(origin, fields))


def picture_of(origin: str, value: Any, folder: Path | None) -> Picture:
    if isinstance(value, Picture):
        return value
    if isinstance(value, Path):
        return Picture(value, origin)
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
    if folder is not None and storage.is_remote(folder):
        # A request for each row would take long. Those that are used are checked later.
        if storage.bucket_of(value) == storage.bucket_of(folder):
            return Picture(storage.address(value), origin)
        if "://" not in value:
            return Picture(folder / value.replace("\\", "/"), origin)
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
