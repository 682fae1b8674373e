"""Reads CSV, TSV and xlsx tables as spreadsheets and people save them. Every cell stays text."""

import csv
import math
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from conversion.errors import InputError, list_first
from conversion.files import read_text
from frism_jax import progress
from frism_jax.data.workbooks import read_sheets

_DELIMITERS = "\t,;"
_MAX_HEADER_LINE = 10
"""The header is looked for in this many first lines, since a title may stand above it."""
_MAX_CELL_LENGTH = 1 << 28
"""A cell may hold an image in base64, which is far over the default limit of the `csv` module."""
_COMMON_COLUMNS = {"image", "file_name", "answer"}
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_SPREADSHEET_ERROR = re.compile(
    r"#(?:N/[ADB]|NV|¿?(?:NAME|NOM|NOME|NOMBRE|NAAM)\?"
    r"|¡?(?:VALUE|REF|DIV/0|NUM|NULL|SPILL|CALC|WERT|BEZUG|ZAHL|VALEUR|NOMBRE|VALORE?|RIF|WAARDE|VERW)!)"
)
"""Excel saves its errors in the user's language. These are the usual ones in the languages of Western Europe."""


class NoHeader(InputError):
    """A table has none of the required columns."""


class TableRecord(dict[str, Any]):
    """A row of a table, by column name. It is a distinct type because a cell does not say whether it is a number."""

    delimiter: str | None = None
    """The character between the file's cells, or None in a workbook."""


TableRow = tuple[str, TableRecord]
"""Where a row is, for messages, and its cells."""


class _Header(NamedTuple):
    line_index: int
    """The header's position among the lines of the file or the rows of the sheet, from 0."""
    columns: list[str]


def is_table(path: Path) -> bool:
    """Returns whether a file is a table, and not JSON. Its suffix decides, or for `.txt` its first character."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path} is a kind of spreadsheet that is not read. Save it as .xlsx or as CSV.")
    if suffix == ".txt":
        return not re.match(r"\s*[\[{]", read_text(path, math.inf))
    return suffix in (*_DELIMITED_SUFFIXES, *_WORKBOOK_SUFFIXES)


def read_table(path: Path, header_names: Sequence[str]) -> Iterator[TableRow]:
    """Yields the rows that are not empty. The header is the first line that has one of the lower-case names."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _workbook_rows(path, header_names)
    return _delimited_rows(path, header_names)


def check_no_spreadsheet_error(origin: str, cell: Any) -> None:
    """Refuses what a spreadsheet writes where a formula has failed, such as #N/A."""
    if isinstance(cell, str) and _SPREADSHEET_ERROR.fullmatch(cell.strip()):
        raise InputError(f"{origin}: a cell holds the spreadsheet error {cell.strip()}. Put its value there.")


def _no_header_error(path: Path, header_names: Sequence[str]) -> NoHeader:
    return NoHeader(f'{path} has no header with a "{header_names[0]}" column. Add one.')


def _has_any_name(cells: Sequence[str], names: Collection[str]) -> bool:
    return any(cell.strip().lower() in names for cell in cells)


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _column_names(path: Path, header_cells: Sequence[str]) -> list[str]:
    """Returns the names as they are written, but `image` in lower case, which is how its cells are looked up."""
    names = [cell.strip() for cell in header_cells]
    lowered = [name.lower() for name in names]
    for name in lowered:
        if name and lowered.count(name) > 1:
            raise InputError(f"{path} has two columns named '{name}'. Rename one.")
    return ["image" if name.lower() == "image" else name for name in names]


def _as_record(columns: Sequence[str], cells: Sequence[str], delimiter: str | None) -> TableRecord:
    """Pairs the cells with their columns, and leaves out the unnamed columns at the end."""
    last_named = max(index for index, name in enumerate(columns) if name)
    record = TableRecord(zip(columns[: last_named + 1], cells, strict=False))
    record.delimiter = delimiter
    return record


def _workbook_rows(path: Path, header_names: Sequence[str]) -> Iterator[TableRow]:
    """Yields the rows of the one visible sheet that has a header."""
    sheets = read_sheets(path)
    header_indices: dict[str, int] = {}
    for title, rows in sheets.items():
        for index, cells in enumerate(rows[:_MAX_HEADER_LINE]):
            if _has_any_name(cells, header_names):
                header_indices.setdefault(title, index)
    if not header_indices:
        raise _no_header_error(path, header_names)
    if len(header_indices) > 1:
        titles = list_first(list(header_indices))
        raise InputError(f"{path} has rows on several sheets: {titles}. Join them, or hide all but one.")

    title, header_index = header_indices.popitem()
    rows = sheets[title]
    columns = _column_names(path, rows[header_index])
    for index in range(header_index + 1, len(rows)):
        if not _is_blank(rows[index]):
            padding = [""] * (len(columns) - len(rows[index]))
            yield f"{path}, row {index + 1}", _as_record(columns, rows[index] + padding, delimiter=None)


def _delimited_rows(path: Path, header_names: Sequence[str]) -> Iterator[TableRow]:
    """Yields the rows of a file whose cells are separated by commas, semicolons or tabs."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    lines = read_text(path, math.inf).split("\n")
    header, delimiter = _find_header(path, lines, header_names)
    column_count = len(header.columns)
    has_warned = False
    start = header.line_index + 1
    while start < len(lines):
        origin = f"{path}, line {start + 1}"
        cells, line_count = _parse_row(origin, lines, start, delimiter, column_count)
        if not has_warned and _may_join_rows(lines[start : start + line_count], cells, delimiter, column_count):
            progress.warn(
                f"{origin}: quotes make one row of {line_count} lines that each look like a row. If they are rows, "
                "put each cell that has a quote in quotes, and write the quote twice."
            )
            has_warned = True
        if not _is_blank(cells[column_count:]):
            raise InputError(f"{origin}: more cells than columns. Put text that has {delimiter!r} in quotes.")
        if not _is_blank(cells):
            yield origin, _as_record(header.columns, cells, delimiter)
        start += line_count


def _find_header(path: Path, lines: Sequence[str], header_names: Sequence[str]) -> tuple[_Header, str]:
    """Returns the header and the delimiter. The delimiter that a line has most often is tried first."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        cells_by_delimiter = {
            delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
        }
        for delimiter, cells in cells_by_delimiter.items():
            if _has_any_name(cells, header_names):
                return _Header(index, _column_names(path, cells)), delimiter
        if any(_has_any_name(cells, _COMMON_COLUMNS) for cells in cells_by_delimiter.values()):
            break  # This is the header, and a cell below it that says "text" or "query" is a value.
    raise _no_header_error(path, header_names)


def _parse_row(
    origin: str, lines: Sequence[str], start: int, delimiter: str, column_count: int
) -> tuple[list[str], int]:
    """Returns the cells of the row that begins at `lines[start]`, and the number of lines that it takes.

    A quote at the start of a cell opens a quoted cell, which may have several lines. But many programs write TSV with
    no quoting at all, so there it is text if the quoting is malformed, or would swallow lines that look like rows.
    """
    remaining_lines = (lines[index] + "\n" for index in range(start, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    is_tsv = delimiter == "\t"
    try:
        cells = next(reader)
    except csv.Error as error:
        if is_tsv and _looks_like_row(lines[start], delimiter, column_count):
            return lines[start].split(delimiter), 1
        raise InputError(f"{origin}: {error}. Check its quotes.") from error
    if is_tsv and _may_join_rows(lines[start : start + reader.line_num], cells, delimiter, column_count):
        return lines[start].split(delimiter), 1
    return cells, reader.line_num


def _looks_like_row(line: str, delimiter: str, column_count: int) -> bool:
    """Returns whether `line` has a cell for each column. An empty last cell is often left out."""
    cell_count = line.count(delimiter) + 1
    lacks_last_cell = cell_count == column_count - 1 and cell_count > 1
    return cell_count == column_count or lacks_last_cell


def _may_join_rows(lines: Sequence[str], cells: Sequence[str], delimiter: str, column_count: int) -> bool:
    """Returns whether `lines`, which quotes make into the one row `cells`, may be several rows with stray quotes."""
    has_swallowed_cells = any("\n" in cell and delimiter in cell for cell in cells)
    quotes_other_cells = any(f'"{delimiter}"' in line for line in lines)
    if not has_swallowed_cells or quotes_other_cells:
        return False
    filled_lines = [line for line in lines if line.strip()]
    has_whole_row = any(line.count(delimiter) + 1 == column_count for line in filled_lines)
    return has_whole_row and all(_looks_like_row(line, delimiter, column_count) for line in filled_lines)
