"""Reads rows from a folder: plain images, or a data set in one of the Hub's layouts."""

from collections.abc import Sequence
from pathlib import Path

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.fields import QUESTION_FIELDS, Row, fields_of
from frism_jax.data.images import IMAGE_SUFFIXES, Picture
from frism_jax.data.rows import dataset_rows, json_rows, table_rows
from frism_jax.data.synthetic.scenes import DESCRIPTION_PROMPTS
from frism_jax.data.tables import NoHeader

_JSON_METADATA = "metadata.jsonl"
_CSV_METADATA = "metadata.csv"
_METADATA_FILES = (_JSON_METADATA, _CSV_METADATA)
_GENERAL_QUESTIONS = (
    "What is the main subject of this image?",
    "What colors stand out in this image?",
    "How many objects can you see?",
    "Is there any text in this image? If so, what does it say?",
    "What is in the center of the image?",
)


def folder_rows(
    root: Path, limit: int, config: str | None, split: str | None, question_column: str | None
) -> tuple[list[Row], Path]:
    """Returns the rows of a folder, and the folder that their image paths are relative to.

    The layouts are tried in this order: a metadata file at the top, Parquet files, a subfolder for the split, and
    images alone. `limit` and `config` apply only to Parquet files.
    """
    if any((root / name).is_file() for name in _METADATA_FILES):
        return _image_folder_rows(root, question_column), root

    images = image_files(root)
    parquet_files = list(root.rglob("*.parquet"))
    if not images and not parquet_files:
        return [], root
    if _is_parquet_dataset(root, parquet_files, len(images)):
        return dataset_rows(str(root), {"path": str(root)}, limit, config, split), root

    split_folder = _find_split_folder(root, images, split)
    if split_folder:
        return _image_folder_rows(split_folder, question_column), split_folder
    return _rows_with_general_questions(images), root


def image_files(folder: Path) -> list[Path]:
    """Returns the sorted paths of the images in a folder and its subfolders, without hidden ones."""

    def is_hidden(path: Path) -> bool:
        return any(part.startswith(".") for part in path.relative_to(folder).parts)

    paths = sorted(folder.rglob("*"))
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and not (path.is_dir() or is_hidden(path))]


def _is_parquet_dataset(root: Path, parquet_files: Sequence[Path], image_count: int) -> bool:
    """Returns whether to read the folder's Parquet files, and not its images.

    A folder may have both. A data set can include a few images for its README, and a folder of images can include a
    stray Parquet file.
    """
    has_hub_layout = any(path.parent == root / "data" or path.stem == "metadata" for path in parquet_files)
    return has_hub_layout or len(parquet_files) >= image_count


def _find_split_folder(root: Path, images: Sequence[Path], split: str | None) -> Path | None:
    """Returns the subfolder that holds the split, or None if the whole of `root` is to be read as plain images."""
    with_metadata = sorted({path.parent.name for name in _METADATA_FILES for path in root.glob(f"*/{name}")})
    has_split_layout = all(path.relative_to(root).parts[0] in with_metadata for path in images)
    if has_split_layout:
        if split and split not in with_metadata:
            raise InputError(f"{root} has no split '{split}'. Set data_split to one of: {', '.join(with_metadata)}.")
        if not split and len(with_metadata) == 1:
            split = with_metadata[0]
        elif not split and "train" in with_metadata:
            split = "train"
    if split and (root / split).is_dir():
        return root / split
    if with_metadata:
        progress.warn(f"The metadata in {root / with_metadata[0]} is not read. To use it, name that folder.")
    return None


def _image_folder_rows(folder: Path, question_column: str | None) -> list[Row]:
    """Returns the rows of the folder's metadata file. If no such file has questions, each image gets general ones."""
    json_file = folder / _JSON_METADATA
    if json_file.is_file():
        rows = list(json_rows(json_file))
        if any(_has_question_field(row, question_column) for row in rows):
            return rows
        progress.warn(f'{json_file} has no "question" field, so it is not read.')
    table = folder / _CSV_METADATA
    if table.is_file():
        try:
            # The column may not be called "text" or "prompt" here, because such a column of metadata.csv is a caption.
            return table_rows(table, question_column or "question")
        except NoHeader:
            progress.warn(f'{table} has no "question" column, so it is not read.')
    return _rows_with_general_questions(image_files(folder))


def _has_question_field(row: Row, question_column: str | None) -> bool:
    fields = fields_of(row.origin, row.record)
    return any(name in fields for name in (*QUESTION_FIELDS, question_column))


def _rows_with_general_questions(images: Sequence[Path]) -> list[Row]:
    """Returns two rows for each image: a short general question, and a request to describe it."""
    rows = []
    for index, path in enumerate(images):
        for questions in (_GENERAL_QUESTIONS, DESCRIPTION_PROMPTS):
            rows.append(Row(str(path), {"image": Picture(path), "question": questions[index % len(questions)]}))
    return rows
