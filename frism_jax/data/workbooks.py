"""Reads the cells of an xlsx workbook as text, much as a spreadsheet shows them."""

import datetime
import decimal
import re
import warnings
from pathlib import Path
from typing import Any

from conversion.errors import InputError, first_line

_REFERENCE_OR_CALL = re.compile(r"\b[A-Z]{1,3}\$?\d|[A-Z]{2}\(")
"""What marks a real formula: a reference to a cell, such as B$2, or a call, such as SUM(."""


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Returns the rows of each visible sheet, by its title. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # It warns of styles that it skips.
            with_values = openpyxl.load_workbook(file, data_only=True)
            with_formulas = openpyxl.load_workbook(file, data_only=False)
    except Exception as error:  # openpyxl passes on the errors of its zip and XML libraries.
        raise InputError(f"Cannot read {path} as a workbook ({first_line(error)}). Save it again as .xlsx.") from error
    visible_sheets = [sheet for sheet in with_values.worksheets if sheet.sheet_state == "visible"]
    return {sheet.title: _sheet_rows(sheet, with_formulas[sheet.title]) for sheet in visible_sheets}


def _sheet_rows(with_values: Any, with_formulas: Any) -> list[list[str]]:
    """Returns the text of a sheet, which openpyxl has loaded both ways. A merged cell counts for each of its rows."""
    rows = []
    for cells, entries in zip(with_values.iter_rows(), with_formulas.iter_rows(values_only=True), strict=True):
        rows.append([_cell_text(cell, entry) for cell, entry in zip(cells, entries, strict=True)])
    for merged in with_values.merged_cells.ranges:
        top = merged.min_row - 1  # openpyxl counts from 1.
        left = merged.min_col - 1
        for row in rows[top + 1 : merged.max_row]:
            row[left] = rows[top][left]
    return rows


def _cell_text(cell: Any, entry: Any) -> str:
    """Returns the value of an openpyxl cell as text. `entry` is what was typed into it, which differs for a formula."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None and isinstance(entry, str) and cell.data_type == "n":
        # No spreadsheet has computed this formula. pandas stores any text that starts with "=" in this way.
        return "#N/A" if _REFERENCE_OR_CALL.search(entry) else entry
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        return value.isoformat("seconds" if value.second else "minutes")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return unescape(str(value))
    if cell.number_format.endswith("%"):
        return f"{_number_text(100 * value)}%"
    if re.fullmatch("00+", cell.number_format):  # The format 000 shows 7 as 007.
        return _number_text(value).zfill(len(cell.number_format))
    return _number_text(value)


def _number_text(number: float) -> str:
    """Returns a number without an exponent, and to the 15 significant digits that a spreadsheet shows."""
    if isinstance(number, int):
        return str(number)
    return format(decimal.Decimal(f"{number:.15g}"), "f")
