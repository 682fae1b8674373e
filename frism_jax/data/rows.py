"""Records from JSON, from tables and from `datasets`, each with where it stands. Cells of a table stay text."""

import ast
import base64
import binascii
import contextlib
import datetime
import functools
import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from conversion.errors import InputError, first_line
from conversion.files import check_nesting, read_text, too_deep
from frism_jax.cache import digest
from frism_jax.data.tables import read_table

QUESTION_FIELDS = ("question", "prompt", "query", "text")
_SPACE = re.compile(r"\s*")
_LIST_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[^\s'"\[\]{}(),:]+|\S""")
_LARGEST_JSON = 4 * 10**9
_LONGEST_REFERENCE = 64
"""In VLMEvalKit's tables a shorter `image` cell is another row's index, and a longer one is base64."""

Row = tuple[str, Any]
"""Where a record stands, and the record."""


def json_rows(path: Path) -> Iterator[Row]:
    """A series of JSON objects, or one list of them, whatever the file's suffix."""
    text, decoder = read_text(path, _LARGEST_JSON), json.JSONDecoder()
    end, counted, line = 0, 0, 1
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError as error:
            raise too_deep(f"{path}, line {line}") from error
        except ValueError as error:
            line = getattr(error, "lineno", line) if text[start] == "[" else line
            raise InputError(
                f"{path}, line {line}: not valid JSON ({first_line(error)}). "
                'Write one object a line, like {"image": "cat.jpg", "question": "What is this?"}.'
            ) from error
        check_nesting(value, f"{path}, line {line}")
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def dataset_rows(
    name: str, arguments: Mapping[str, Any], limit: int, config: str | None, split: str | None
) -> list[Row]:
    import datasets

    try:
        splits = datasets.load_dataset(**arguments, **(options := {"name": config, "streaming": True}))
        chosen = split or ("train" if "train" in splits or len(splits) > 1 else next(iter(splits)))
        if chosen not in splits:
            raise InputError(f"{name} has no split '{chosen}'. Set data_split to one of: {', '.join(splits)}.")
        if (stream := splits[chosen]).info.builder_name == "csv":  # pandas would read 007 as 7, and None as nothing.
            texts = datasets.Features(dict.fromkeys(next(iter(stream), ()), datasets.Value("string")))
            stream = datasets.load_dataset(**arguments, **options, features=texts, keep_default_na=False)[chosen]
        kinds, records = stream.features or {}, (stream.decode(False) if stream.features else stream).take(limit)
        rows = [{key: _cell(value, kinds.get(key)) for key, value in row.items()} for row in records]
    except InputError:
        raise
    except Exception as error:  # datasets passes on the errors of its network, file and Arrow libraries.
        raise InputError(
            f"Cannot read '{name}' as a file, a folder or a Hub data set ({first_line(error)}). "
            "Check the name, data_config and the network."
        ) from error
    return [(f"{name}, row {number}", row) for number, row in enumerate(rows, 1)]


def as_text(value: Any) -> str:
    """Returns a field's value as text. A missing value is empty, and so is NaN, which is how pandas writes one."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None or is_nan(value) else str(value).strip()


def as_id(value: Any) -> str:
    """Returns an id as text. pandas writes 7 as 7.0 in a column that has a gap, and that is still 7."""
    return re.sub(r"^(\d+)\.0$", r"\1", as_text(value))


def is_nan(value: Any) -> bool:
    """Returns whether `value` is the floating-point NaN."""
    return isinstance(value, float) and math.isnan(value)


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, the items of a text that spells one in JSON, Python or NumPy, or else the value alone.

    >>> as_list("['sofa' 'couch']")
    ['sofa', 'couch']
    """
    if not (isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]")):
        return list(value) if isinstance(value, list | tuple) else [value]
    for parse in (json.loads, lambda text: ast.literal_eval(_with_commas(text))):  # Neither runs anything.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(parse(value))
    return [value]


def _with_commas(text: str) -> str:
    """Adds the commas that NumPy leaves out of a list. Python would join its adjacent strings into one."""
    pieces = ["["]
    for token in _LIST_TOKEN.findall(text)[1:]:
        if pieces[-1][-1] not in "[{(,:" and token[0] not in "]}),:":
            pieces.append(",")
        pieces.append(token)
    return "".join(pieces)


def table_rows(path: Path, question: str | None = None) -> list[Row]:
    """Returns a table's records. `question` is the name of that column, if it has an unusual one.

    As in VLMEvalKit, an image cell may hold base64, or the index of a row that does.
    """
    rows = list(read_table(path, [question.lower()] if question else QUESTION_FIELDS))
    with_images = [(origin, record) for origin, record in rows if record.get("image")]
    for origin, record in with_images:
        record["image"] = [_decoded(origin, cell) for cell in as_list(record["image"])]
    images = [(record.get("index"), record["image"]) for _, record in with_images if record["image"]]
    by_index = {index: files for index, files in images if isinstance(files[0], Path)}
    for _, record in with_images:
        if record["image"] and isinstance(record["image"][0], str):
            record["image"] = by_index.get(record["image"][0], record["image"])
    return list(rows)


@functools.cache
def _spilled() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="frism-")


def _spill(content: bytes) -> Path:
    """Images go to temporary files as they are read, so that they do not stay in memory."""
    (file := Path(_spilled().name) / digest(content)).write_bytes(content)
    return file


def _cell(value: Any, feature: Any) -> Any:
    """Of a data set: a class by its name, a date as it was written, and an image as a file."""
    if isinstance(value, list):
        return [_cell(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    if isinstance(value, datetime.datetime):  # Arrow takes a text of JSON that looks like a date for one.
        return str(value).removesuffix(" 00:00:00")
    content = value.get("bytes") if isinstance(value, dict) else value
    return _spill(content) if isinstance(content, bytes) else value


def _decoded(origin: str, cell: Any) -> Any:
    """Returns the file of an image that a cell holds in base64, or else the cell."""
    if not isinstance(cell, str) or len(cell) <= _LONGEST_REFERENCE or "." in cell[-6:]:
        return cell
    try:
        text = cell.partition(",")[2] if cell.startswith("data:") else cell
        content = base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise InputError(f"{origin}: the image is neither a file's name nor base64. Restore the cell.") from error
    return _spill(content)
