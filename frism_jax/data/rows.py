"""The sources of rows: JSON files, tables, data sets that `datasets` loads, and rows that are held in memory."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conversion.errors import InputError, first_line
from conversion.files import check_nesting, read_text, too_deep_error
from frism_jax.cache import digest
from frism_jax.data import cells
from frism_jax.data.fields import QUESTION_FIELDS, Row, as_list
from frism_jax.data.tables import read_table

if TYPE_CHECKING:
    import datasets

ALL_ROWS = 1 << 62
"""A limit on the number of rows that no data set reaches."""
MEMORY_PREFIX = "memory:rows-"
"""How the names that `in_memory_rows` yields begin."""

_WHITESPACE = re.compile(r"\s*")
_MAX_JSON_BYTES = 4 * 10**9
_NAME_DIGITS = 16
_EXAMPLE_ROW = '{"image": "cat.jpg", "question": "What is this?"}'

_open_rows: dict[object, tuple[str, list[dict[str, Any]]]] = {}
"""The name and records of each open `in_memory_rows` context. Equal rows may be open twice, so the name is no key."""


def json_rows(path: Path) -> Iterator[Row]:
    """Yields the rows of a file that holds a series of JSON objects or one list of them, whatever its suffix."""
    text = read_text(path, _MAX_JSON_BYTES)
    decoder = json.JSONDecoder()
    line = 1
    start = _skip_whitespace(text, 0)
    previous_start = 0
    while start < len(text):
        line += text.count("\n", previous_start, start)
        origin = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError as error:
            raise too_deep_error(origin) from error
        except ValueError as error:
            # The parser may notice an unclosed object only in the next row, so its line is used only inside a list.
            error_line = getattr(error, "lineno", line) if text[start] == "[" else line
            raise InputError(
                f"{path}, line {error_line}: not valid JSON ({first_line(error)}). "
                f"Write one object a line, like {_EXAMPLE_ROW}."
            ) from error
        check_nesting(value, origin)
        if isinstance(value, list):
            yield from (Row(f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield Row(origin, value)
        previous_start = start
        start = _skip_whitespace(text, end)


def _skip_whitespace(text: str, position: int) -> int:
    whitespace = _WHITESPACE.match(text, position)
    return whitespace.end() if whitespace else position


def table_rows(path: Path, question_column: str | None = None) -> list[Row]:
    """Returns the rows of a CSV, TSV or xlsx table. `question_column` is that column's name, if it is unusual.

    As in VLMEvalKit, an image cell may hold base64, or the `index` of another row whose cell does.
    """
    header_names = [question_column.lower()] if question_column else QUESTION_FIELDS
    rows = [Row(origin, record) for origin, record in read_table(path, header_names)]
    for origin, record in rows:
        if record.get("image"):
            record["image"] = [cells.decode_base64_image(origin, cell) for cell in as_list(record["image"])]

    with_images = [record for _, record in rows if record.get("image")]
    decoded_by_index = {
        record.get("index"): record["image"] for record in with_images if isinstance(record["image"][0], Path)
    }
    for record in with_images:
        index_or_name = record["image"][0]
        if isinstance(index_or_name, str) and index_or_name in decoded_by_index:
            record["image"] = decoded_by_index[index_or_name]
    return rows


def dataset_rows(
    name: str, load_arguments: Mapping[str, Any], limit: int, config: str | None, split: str | None
) -> list[Row]:
    """Streams the first `limit` rows of a data set. Its images are not decoded, and go to temporary files.

    Args:
        name: What messages call the data set.
        load_arguments: The arguments of `datasets.load_dataset` that say where the data set is.
        config: The data set's configuration, or None for its default one.
        split: The split to read. By default it is the only one, or else "train".
    """
    try:
        stream = _open_stream(name, load_arguments, config, split)
        records = [
            {column: cells.move_bytes_to_disk(value) for column, value in record.items()}
            for record in _stream_records(stream, limit)
        ]
    except InputError:
        raise
    except Exception as error:  # datasets passes on the errors of its network, file and Arrow libraries.
        raise InputError(
            f"Cannot read '{name}' as a file, a folder or a Hub data set ({first_line(error)}). "
            "Check the name, data_config and the network."
        ) from error
    return _numbered_rows(name, records)


def _open_stream(
    name: str, load_arguments: Mapping[str, Any], config: str | None, split: str | None
) -> "datasets.IterableDataset":
    import datasets

    arguments = {**load_arguments, "name": config, "streaming": True}
    splits = datasets.load_dataset(**arguments)
    if not split:
        split = next(iter(splits)) if len(splits) == 1 else "train"
    if split not in splits:
        raise InputError(f"{name} has no split '{split}'. Set data_split to one of: {', '.join(splits)}.")
    stream = splits[split]
    if stream.info.builder_name != "csv":
        return stream
    # pandas would read 007 as 7, and None as a missing value. So the file is opened again with every column as text.
    columns = next(iter(stream), ())
    text_features = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
    return datasets.load_dataset(**arguments, features=text_features, keep_default_na=False)[split]


def _stream_records(stream: "datasets.IterableDataset", limit: int) -> Iterator[dict[str, Any]]:
    """Yields the first `limit` records of a stream, with each image as the bytes or the path of its file."""
    features = stream.features or {}
    if features:
        stream = stream.decode(False)
    for record in stream.take(limit):
        yield {column: cells.from_dataset(value, features.get(column)) for column, value in record.items()}


def _numbered_rows(name: str, records: Sequence[dict[str, Any]]) -> list[Row]:
    return [Row(f"{name}, row {number}", record) for number, record in enumerate(records, 1)]


@contextlib.contextmanager
def in_memory_rows(rows: "Sequence[Mapping[str, Any]] | datasets.Dataset") -> Iterator[str]:
    """Yields a name for `rows` that every data reader accepts in place of a path, until the context closes.

    The rows are read as the same rows in a JSON Lines file would be, and messages number them from 1. They are copied
    on entry, and nothing is written to disk. The name holds a digest of the rows, so equal rows get the same name in
    every process.

        with in_memory_rows([{"image": photo, "question": "What is this?"}]) as data:
            examples = read_examples(data, limit=10)

    Args:
        rows: A list of dictionaries, or a `datasets.Dataset`. An image is a Pillow image, the bytes of an image file,
            or a path. A relative path starts from the working directory.
    """
    records = _copy_records(rows)
    name = MEMORY_PREFIX + digest(records)[:_NAME_DIGITS]
    handle = object()
    _open_rows[handle] = (name, records)
    try:
        yield name
    finally:
        del _open_rows[handle]


def is_in_memory(data: str) -> bool:
    """Returns whether `data` is a name that `in_memory_rows` has made, whether or not its context is still open."""
    return data.startswith(MEMORY_PREFIX)


def memory_rows(name: str) -> list[Row]:
    """Returns the rows of the open `in_memory_rows` context that has yielded `name`."""
    records_by_name = dict(list(_open_rows.values()))  # Another thread may be opening a context.
    if name not in records_by_name:
        raise InputError(
            f"'{name}' stands for rows that a Python program held in memory, and they were not saved. "
            "Pass the rows again, or give the path of a file that has them."
        )
    return _numbered_rows(name, records_by_name[name])


def _copy_records(rows: Any) -> list[dict[str, Any]]:
    """Checks the argument of `in_memory_rows`, and returns a copy that holds only JSON's types and bytes."""
    records = _as_record_list(rows)
    if not records:
        raise InputError(f"The data has no rows. Give at least one, like {_EXAMPLE_ROW}.")
    encoded_images: cells.EncodedImages = {}
    copies = []
    for number, record in enumerate(records, 1):
        origin = f"The data, row {number}"
        if not isinstance(record, Mapping):
            raise InputError(f"{origin}: expected a dictionary like {_EXAMPLE_ROW}, not {type(record).__name__}.")
        copy = {}
        for name, value in record.items():
            try:
                copy[str(name)] = cells.from_python(value, f'{origin}: the field "{name}"', encoded_images)
            except RecursionError as error:
                raise too_deep_error(origin) from error
        check_nesting(copy, origin)
        copies.append(copy)
    return copies


def _as_record_list(rows: Any) -> Sequence[Any]:
    """Returns the items of a list, or the records of a `datasets.Dataset`. Anything else is refused."""
    if isinstance(rows, list | tuple):
        return rows
    # Importing datasets takes seconds, and a caller who has one of its objects has imported it already.
    library = sys.modules.get("datasets")
    if library and isinstance(rows, library.Dataset):
        return _dataset_records(rows)
    if library and isinstance(rows, library.DatasetDict | library.IterableDatasetDict):
        splits = ", ".join(map(str, rows))
        raise InputError(f"The data is a DatasetDict with the splits {splits}. Pass one of them, as data[SPLIT].")
    if library and isinstance(rows, library.IterableDataset):
        raise InputError("The data is a stream, which may have no end. Pass its first rows, as list(data.take(COUNT)).")
    raise InputError(
        f"The data must be a list of dictionaries or a datasets.Dataset, not {type(rows).__name__}. "
        f"Give rows like [{_EXAMPLE_ROW}]."
    )


def _dataset_records(dataset: "datasets.Dataset") -> list[dict[str, Any]]:
    """Returns the records of a data set, as `dataset_rows` would read them from its Parquet file."""
    if dataset.format["type"] != "custom":  # A format such as "numpy" would turn the images into arrays.
        return list(_stream_records(dataset.with_format(None).to_iterable_dataset(), len(dataset)))
    # The user's `with_transform` decides what the rows are, and it expects decoded images.
    features = dataset.features
    return [
        {column: cells.from_dataset(value, features.get(column)) for column, value in record.items()}
        for record in dataset
    ]
