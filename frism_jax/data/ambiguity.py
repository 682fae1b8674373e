"""Finds answers that one row leaves ambiguous. The other rows of the file settle them, or the user is told."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.choices import LETTERS, could_be_index
from frism_jax.data.fields import as_text
from frism_jax.data.tables import TableRecord

if TYPE_CHECKING:
    from frism_jax.data.questions import Question

_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:,\d{3})+)\.\d+|[-+]?\d{1,3}(?:,\d{3}){2,}")
_NUMERIC_DATE = re.compile(r"\d\d?/\d\d?/\d\d(?:\d\d)?|\d\d?-\d\d?-\d{4}")
_DATE_ORDERS = ("%d/%m", "%m/%d")


def check_not_indices(rows: Sequence[tuple["Question", Any, Any]]) -> None:
    """Refuses a file in which every choice's answer is a number that could be an option's text or an option's index.

    Args:
        rows: Each multiple-choice question, with its record and its answer as the file has it.
    """
    for question, record, answer in rows:
        is_number = isinstance(record, TableRecord) or type(answer) is int
        if not is_number or not could_be_index(as_text(answer), question.choices):
            return
    places = [LETTERS.index(question.answers[0]) for question, _, _ in rows]
    indices = [int(answer) for _, _, answer in rows]
    if rows and places != indices:
        question, _, answer = rows[0]
        raise InputError(
            f"{question.example.origin}: the answer {answer} is the text of option {question.answers[0]}, but it may "
            'be an index. Write the right option\'s letter, as the answer or in a field "answer_option".'
        )


def with_decimal_marks_settled(questions: Sequence["Question"], delimiter: str) -> list["Question"]:
    """Rewrites a table's answers such as 1,234 and 1.234 where the other answers show that the decimal mark is a comma.

    Spreadsheets separate cells by semicolons in the countries that write a decimal comma. So in such a file 1,234 is
    refused unless another answer shows which is meant.
    """
    numbers = [answer for question in questions if question.kind == "math" for answer in question.answers]
    clear = [number for number in numbers if not _EITHER_WAY.fullmatch(number)]
    has_comma = any(map(_DECIMAL_COMMA.fullmatch, clear))
    has_point = any(map(_DECIMAL_POINT.fullmatch, clear))
    if has_point and not has_comma:
        return list(questions)

    def settled(question: "Question", answer: str) -> str:
        if question.kind != "math" or not _EITHER_WAY.fullmatch(answer):
            return answer
        if has_comma and not has_point:
            return answer.replace(".", "").replace(",", ".")
        if "," in answer and delimiter == ";":
            raise InputError(
                f"{question.example.origin}: in a table with semicolons the answer {answer} may be "
                f"{answer.replace(',', '.')} or {answer.replace(',', '')}. Write the one that is meant."
            )
        return answer

    return [
        dataclasses.replace(question, answers=tuple(settled(question, answer) for answer in question.answers))
        for question in questions
    ]


def with_dates_settled(questions: Sequence["Question"]) -> list["Question"]:
    """Gives each answer such as 05/01/2020 its ISO date as an alternative, if it is clear which day is meant.

    A spreadsheet respells all the dates of a column alike, so a 24/03/2021 in another row shows that the day comes
    first. Where nothing shows the order, the row is warned of.
    """
    readings = [_date_readings(question) for question in questions]
    shown_orders = {order for days in readings if len(days) == 1 for order in days}
    settled, unclear = [], []
    for question, days in zip(questions, readings, strict=True):
        meant = {day for order, day in days.items() if order in shown_orders} or set(days.values())
        if len(meant) > 1:
            unclear.append((question, sorted(meant)))
        alternatives = tuple(meant) if len(meant) == 1 else ()
        settled.append(dataclasses.replace(question, answers=question.answers + alternatives))
    if unclear:
        question, (earlier, later) = unclear[0]
        progress.warn(
            f"{question.example.origin}: the answer {question.answers[0]} may be {earlier} or {later}, so only a reply "
            f"in the same spelling is right (rows with such a date: {len(unclear)}). Write the one that is meant."
        )
    return settled


def _date_readings(question: "Question") -> dict[str, str]:
    """Returns the ISO date of the question's answer, for each order of day and month in which it is a date."""
    answer, *alternatives = question.answers
    if alternatives or not _NUMERIC_DATE.fullmatch(answer):
        return {}
    year = "%Y" if answer[-4:].isdigit() else "%y"
    readings = {}
    for order in _DATE_ORDERS:
        with contextlib.suppress(ValueError):
            readings[order] = datetime.datetime.strptime(answer.replace("-", "/"), f"{order}/{year}").date().isoformat()
    return readings
