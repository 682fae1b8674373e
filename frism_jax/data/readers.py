"""Decides what kind of source the value of `--data` names, and reads its rows or its unlabelled examples."""

import glob
from pathlib import Path

from conversion import hosts, storage
from conversion.errors import InputError
from conversion.hub import split_hub_id
from frism_jax import progress
from frism_jax.data.example import Example
from frism_jax.data.fields import QUESTION_FIELDS, ParsedRow, Row, fields_of, first_of, parse_rows, system_prompt
from frism_jax.data.folders import folder_rows
from frism_jax.data.image_fields import read_images
from frism_jax.data.rows import ALL_ROWS, dataset_rows, is_in_memory, json_rows, memory_rows, table_rows
from frism_jax.data.synthetic import quadrants
from frism_jax.data.tables import check_no_spreadsheet_error, is_table

_DATA_FILE_SUFFIXES = (".json", ".jsonl", ".parquet", ".csv", ".tsv", ".txt", ".xlsx")
"""A name such as `folder/data.jsonl` is a missing file, although it has the form of a Hub id."""


def read_examples(data: str, limit: int, config: str | None = None, split: str | None = None) -> list[Example]:
    """Returns the questions and images in `data`, without answers. The arguments are those of `read_rows`.

    Every host reads the data, and bad input that one host finds is raised on all of them.
    """

    def read() -> list[Example]:
        rows, folder = read_rows(data, limit, config, split)
        # `read_rows` has already selected the split of a folder or a Hub data set.
        has_all_splits = folder is not None and (is_in_memory(data) or storage.as_path(data).is_file())
        return [_as_example(row, folder) for row in parse_rows(rows, split if has_all_splits else None, data)]

    return hosts.run_on_all(read)


def read_rows(
    data: str, limit: int, config: str | None = None, split: str | None = None, question_column: str | None = None
) -> tuple[list[Row], Path | None]:
    """Returns the rows of `data`, and the folder that their image paths are relative to.

    The folder is None for a Hub data set and for generated rows.

    Args:
        data: A file, a folder, a Hub data set, `quadrants:SPLIT`, or a name from `in_memory_rows`.
        limit: The number of rows to read from Parquet files or the Hub, which are streamed. Other data is read whole.
        config: The configuration of a data set.
        split: The split of a data set or a folder. To select a file's rows by their field `split`, use `parse_rows`.
        question_column: The name of a table's question column, if it is unusual. The header is found by it.
    """
    if is_in_memory(data):
        return memory_rows(data), Path()
    if data.startswith(quadrants.PREFIX):
        return quadrants.quadrant_rows(data), None

    path = storage.as_path(data)
    hub_id = split_hub_id(data)
    folder: Path | None
    if path.is_dir():
        rows, folder = folder_rows(path, limit, config, split, question_column)
    elif path.is_file():
        rows = _file_rows(data, path, limit, config, split, question_column)
        folder = path.parent
    elif hub_id and path.suffix.lower() not in _DATA_FILE_SUFFIXES:
        repository, revision = hub_id
        rows = dataset_rows(data, {"path": repository, "revision": revision}, limit, config, split)
        folder = None
    else:
        raise InputError(f"There is no file or folder '{data}'. Check the path.")
    if not rows:
        raise InputError(f"{data} holds no examples. Give JSON Lines, a folder of images or a Hub data set.")
    return rows, folder


def _file_rows(
    data: str, path: Path, limit: int, config: str | None, split: str | None, question_column: str | None
) -> list[Row]:
    """Returns the rows of a Parquet file, a table or a JSON file."""
    if path.suffix.lower() != ".parquet":
        return table_rows(path, question_column) if is_table(path) else list(json_rows(path))
    load_arguments = {"path": "parquet", "data_files": glob.escape(str(path))}
    # The rows of a split may stand anywhere in the file.
    rows = dataset_rows(data, load_arguments, ALL_ROWS if split else limit, config, split=None)
    if split not in (None, "train") and rows and "split" not in fields_of(*rows[0]):
        progress.warn(f'{data} has no "split" column, so data_split has no effect: all its rows are used.')
    return rows


def _as_example(row: ParsedRow, folder: Path | None) -> Example:
    question = first_of(row.fields, QUESTION_FIELDS)
    if not isinstance(question, str) or not question.strip():
        raise InputError(f'{row.origin}: no "question" text among the fields {", ".join(row.fields)}. Add one.')
    check_no_spreadsheet_error(row.origin, question)
    images = read_images(row.origin, row.fields, folder)
    return Example(question.strip(), images, origin=row.origin, system=system_prompt(row.origin, row.fields))
