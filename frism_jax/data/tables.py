"""Reads CSV, TSV and xlsx tables as spreadsheets and people save them. Every cell stays text."""

import csv
import datetime
import decimal
import itertools
import math
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from conversion.errors import InputError, first_line, list_first
from conversion.files import read_text
from frism_jax import progress

_DELIMITERS = "\t,;"
_TITLE_LINES = 10
_LONGEST_CELL = 1 << 28
_USUAL_COLUMNS = {"image", "file_name", "answer"}
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_SPREADSHEET_ERROR = re.compile(
    r"#(?:N/[ADB]|NV|¿?(?:NAME|NOM|NOME|NOMBRE|NAAM)\?"
    r"|¡?(?:VALUE|REF|DIV/0|NUM|NULL|SPILL|CALC|WERT|BEZUG|ZAHL|VALEUR|NOMBRE|VALORE?|RIF|WAARDE|VERW)!)"
)
"""Excel saves its errors in the user's language. These are the usual ones of Western Europe's."""


class NoHeader(InputError):
    """A table has none of the wanted columns."""


class TableRecord(dict[str, Any]):
    """A row of a table, by column name. A cell's text does not say whether it was meant as a number."""

    delimiter: str | None = None
    """None in a workbook."""


TableRow = tuple[str, TableRecord]
"""Where a record stands, and the record."""


def is_table(path: Path) -> bool:
    """Returns whether a file is a table, and not JSON. Its suffix decides, or for `.txt` its first character."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_SPREADSHEETS:
        raise InputError(f"{path} is a kind of spreadsheet that is not read. Save it as .xlsx or as CSV.")
    if suffix == ".txt":
        return not re.match(r"\s*[\[{]", read_text(path, math.inf))
    return suffix in (".csv", ".tsv", ".tab", ".xlsx", ".xlsm")


def read_table(path: Path, wanted: Sequence[str]) -> Iterator[TableRow]:
    """Yields the rows that are not empty. The header is the first line that has one of the `wanted` columns."""
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    return _workbook_rows(path, wanted) if is_workbook else _delimited_rows(path, wanted)


def check_no_error(origin: str, cell: Any) -> None:
    """Refuses what a spreadsheet writes where a formula has failed, such as #N/A."""
    if isinstance(cell, str) and _SPREADSHEET_ERROR.fullmatch(cell.strip()):
        raise InputError(f"{origin}: a cell holds the spreadsheet error {cell.strip()}. Put its value there.")


def _no_header(path: Path, wanted: Sequence[str]) -> NoHeader:
    return NoHeader(f'{path} has no header with a "{wanted[0]}" column. Add one.')


def _has_any(cells: Sequence[str], names: Collection[str]) -> bool:
    return any(cell.strip().lower() in names for cell in cells)


def _header(path: Path, cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    lowered = [name.lower() for name in names]
    if twice := [name for name in lowered if name and lowered.count(name) > 1]:
        raise InputError(f"{path} has two columns named '{twice[0]}'. Rename one.")
    return ["image" if name.lower() == "image" else name for name in names]


def _record(origin: str, header: Sequence[str], cells: Sequence[str], delimiter: str | None) -> TableRecord:
    last_named = max(place for place, name in enumerate(header) if name)
    if delimiter and any(cell.strip() for cell in cells[len(header) :]):
        raise InputError(f"{origin}: more cells than columns. Put text that has {delimiter!r} in quotes.")
    record = TableRecord(zip(header[: last_named + 1], cells, strict=False))
    record.delimiter = delimiter
    return record


def _delimited_rows(path: Path, wanted: Sequence[str]) -> Iterator[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = read_text(path, math.inf).split("\n")
    position, delimiter, header = _find_header(path, lines, wanted)
    has_warned = False
    while position < len(lines):
        origin = f"{path}, line {position + 1}"
        cells, line_count = _cells_at(origin, lines, position, delimiter, len(header))
        if not has_warned and _may_join_rows(lines[position : position + line_count], cells, delimiter, len(header)):
            progress.warn(
                f"{origin}: quotes make one row of {line_count} lines that each look like a row. If they are rows, "
                "put each cell that has a quote in quotes, and write the quote twice."
            )
            has_warned = True
        position += line_count
        if any(cell.strip() for cell in cells):
            yield origin, _record(origin, header, cells, delimiter)


def _find_header(path: Path, lines: Sequence[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """Returns the number of the header's line, the delimiter and the column names."""
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        delimiters = sorted(_DELIMITERS, key=line.count, reverse=True)
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in delimiters}
        for delimiter, cells in splits.items():
            if _has_any(cells, wanted):
                return number, delimiter, _header(path, cells)
        if any(_has_any(cells, _USUAL_COLUMNS) for cells in splits.values()):
            break  # This is the header, and a cell below it that says "text" or "query" is a value.
    raise _no_header(path, wanted)


def _cells_at(origin: str, lines: Sequence[str], start: int, delimiter: str, width: int) -> tuple[list[str], int]:
    """Returns the cells of the row that begins at `lines[start]`, and the number of lines that it takes.

    A quote at the start of a cell opens a quoted cell, which may have several lines. But many programs write TSV with
    no quoting at all, so there it is text if the quoting is malformed, or would swallow lines that look like rows.
    """
    following = (lines[number] + "\n" for number in range(start, len(lines)))
    reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
    unquoted = lines[start].split(delimiter)
    try:
        cells = next(reader)
    except csv.Error as error:
        if delimiter == "\t" and _looks_like_row(lines[start], delimiter, width):
            return unquoted, 1
        raise InputError(f"{origin}: {error}. Check its quotes.") from error
    if delimiter == "\t" and _may_join_rows(lines[start : start + reader.line_num], cells, delimiter, width):
        return unquoted, 1
    return cells, reader.line_num


def _looks_like_row(line: str, delimiter: str, width: int) -> bool:
    """Returns whether `line` has a cell for each column. An empty last cell is often left out."""
    cell_count = line.count(delimiter) + 1
    return cell_count == width or 1 < cell_count == width - 1


def _may_join_rows(lines: Sequence[str], cells: Sequence[str], delimiter: str, width: int) -> bool:
    """Returns whether `lines`, which quotes make into the one row `cells`, may be several rows with stray quotes."""
    has_swallowed = any("\n" in cell and delimiter in cell for cell in cells)
    quotes_other_cells = any(f'"{delimiter}"' in line for line in lines)
    if not has_swallowed or quotes_other_cells:
        return False
    filled = [line for line in lines if line.strip()]
    has_whole_row = any(line.count(delimiter) + 1 == width for line in filled)
    return has_whole_row and all(_looks_like_row(line, delimiter, width) for line in filled)


def _workbook_rows(path: Path, wanted: Sequence[str]) -> Iterator[TableRow]:
    tables = {}
    for title, rows in _sheets(path).items():
        headers = (number for number, cells in enumerate(rows[:_TITLE_LINES]) if _has_any(cells, wanted))
        if (above := next(headers, None)) is not None:
            tables[title] = above, rows
    if not tables:
        raise _no_header(path, wanted)
    if len(tables) > 1:
        raise InputError(
            f"{path} has rows on several sheets: {list_first(list(tables))}. Join them, or hide all but one."
        )
    ((above, rows),) = tables.values()
    header = _header(path, rows[above])
    for number, cells in enumerate(rows[above + 1 :], above + 2):
        origin = f"{path}, row {number}"
        if any(cell.strip() for cell in cells):
            yield origin, _record(origin, header, cells + [""] * (len(header) - len(cells)), None)


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    """Returns the text of each visible sheet, by title."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # It warns of styles that it skips.
            computed, typed = (openpyxl.load_workbook(file, data_only=values) for values in (True, False))
    except Exception as error:  # openpyxl passes on the errors of its zip and XML libraries.
        raise InputError(f"Cannot read {path} as a workbook ({first_line(error)}). Save it again as .xlsx.") from error
    sheets = {}
    for sheet in computed.worksheets:
        if sheet.sheet_state != "visible":
            continue
        pairs = zip(sheet.iter_rows(), typed[sheet.title].iter_rows(values_only=True), strict=True)
        rows = [[_shown(cell, entry) for cell, entry in zip(cells, entries, strict=True)] for cells, entries in pairs]
        for merged in sheet.merged_cells.ranges:  # A cell that spans several rows holds for each of them.
            top, left = merged.min_row - 1, merged.min_col - 1
            for row in itertools.islice(rows, top + 1, merged.max_row):
                row[left] = rows[top][left]
        sheets[sheet.title] = rows
    return sheets


def _shown(cell: Any, typed: Any) -> str:
    """Returns a cell's value as text. `typed` is what was entered, which differs for a formula."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None and isinstance(typed, str) and cell.data_type == "n":
        # No spreadsheet has computed this formula. pandas stores any text that starts with "=" in this way.
        return "#N/A" if re.search(r"\b[A-Z]{1,3}\$?\d|[A-Z]{2}\(", typed) else typed
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        return value.isoformat("seconds" if value.second else "minutes")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else unescape(str(value))
    if cell.number_format.endswith("%"):
        return f"{_digits(100 * value)}%"
    is_padded = re.fullmatch("00+", cell.number_format)
    return _digits(value).zfill(len(cell.number_format) if is_padded else 0)


def _digits(number: float) -> str:
    """Returns a number without an exponent, and to the 15 significant digits that a spreadsheet shows."""
    return str(number) if isinstance(number, int) else format(decimal.Decimal(f"{number:.15g}"), "f")
