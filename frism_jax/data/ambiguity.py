"""Finds answers that one row leaves ambiguous. The other rows of the file resolve them, or the user is told."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.choices import LETTERS, could_be_index
from frism_jax.data.fields import as_text
from frism_jax.data.question import Question

_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""A number such as 1,234 or 1.234, whose mark may separate either thousands or decimals."""
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+")
"""A number such as 2,5 or 1.234,5."""
_DECIMAL_POINT = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:,\d{3})+)\.\d+|[-+]?\d{1,3}(?:,\d{3}){2,}")
"""A number such as 2.5, 1,234.5 or 1,234,567."""
_NUMERIC_DATE = re.compile(r"\d\d?/\d\d?/\d\d(?:\d\d)?|\d\d?-\d\d?-\d{4}")
_DATE_ORDERS = ("%d/%m", "%m/%d")


class ChoiceRow(NamedTuple):
    """A multiple-choice question, with its answer as the data has it."""

    question: Question
    written_answer: Any
    is_from_table: bool

    @property
    def may_hold_index(self) -> bool:
        """Whether the answer may be an option's index. In JSON a quoted number is text, but a table has no types."""
        may_be_integer = self.is_from_table or type(self.written_answer) is int
        return may_be_integer and could_be_index(as_text(self.written_answer), self.question.choices)


def check_not_indices(rows: Sequence[ChoiceRow]) -> None:
    """Refuses data in which every answer has been read as an option's text, but could be another option's index."""
    if not all(row.may_hold_index for row in rows):
        return
    if all(LETTERS.index(row.question.answers[0]) == int(row.written_answer) for row in rows):
        return  # Both readings give the same options.
    question, answer, _ = rows[0]
    raise InputError(
        f"{question.example.origin}: the answer {answer} is the text of option {question.answers[0]}, but it may "
        'be an index. Write the right option\'s letter, as the answer or in a field "answer_option".'
    )


def resolve_decimal_marks(questions: Sequence[Question], delimiter: str) -> list[Question]:
    """Rewrites a table's answers such as 1,234 and 1.234 where the other answers show that the decimal mark is a comma.

    Spreadsheets separate cells by semicolons in the countries that write a decimal comma. So in such a file 1,234 is
    refused unless another answer shows which is meant.
    """
    numbers = [answer for question in questions if question.kind == "math" for answer in question.answers]
    unambiguous = [number for number in numbers if not _AMBIGUOUS_NUMBER.fullmatch(number)]
    uses_comma = any(map(_DECIMAL_COMMA.fullmatch, unambiguous))
    uses_point = any(map(_DECIMAL_POINT.fullmatch, unambiguous))
    if uses_point and not uses_comma:
        return list(questions)

    def resolve(question: Question, answer: str) -> str:
        if question.kind != "math" or not _AMBIGUOUS_NUMBER.fullmatch(answer):
            return answer
        if uses_comma and not uses_point:
            return answer.replace(".", "").replace(",", ".")
        if "," in answer and delimiter == ";":
            raise InputError(
                f"{question.example.origin}: in a table with semicolons the answer {answer} may be "
                f"{answer.replace(',', '.')} or {answer.replace(',', '')}. Write the one that is meant."
            )
        return answer

    resolved = []
    for question in questions:
        answers = tuple(resolve(question, answer) for answer in question.answers)
        resolved.append(dataclasses.replace(question, answers=answers))
    return resolved


def resolve_date_order(questions: Sequence[Question]) -> list[Question]:
    """Gives each answer such as 05/01/2020 its ISO date as an alternative, if it is clear which day is meant.

    A spreadsheet writes all the dates of a column alike, so a 24/03/2021 in another row shows that the day comes
    first. Where nothing shows the order, there is a warning.
    """
    readings = [_date_readings(question) for question in questions]
    orders_in_use = {next(iter(date_by_order)) for date_by_order in readings if len(date_by_order) == 1}
    resolved = []
    ambiguous = []
    for question, date_by_order in zip(questions, readings, strict=True):
        dates = {date for order, date in date_by_order.items() if order in orders_in_use}
        if not dates:
            dates = set(date_by_order.values())
        if len(dates) == 1:
            question = dataclasses.replace(question, answers=(*question.answers, *dates))
        elif len(dates) > 1:
            ambiguous.append((question, sorted(dates)))
        resolved.append(question)
    if ambiguous:
        question, (earlier, later) = ambiguous[0]
        progress.warn(
            f"{question.example.origin}: the answer {question.answers[0]} may be {earlier} or {later}, so only a reply "
            f"in the same spelling is right (rows with such a date: {len(ambiguous)}). Write the one that is meant."
        )
    return resolved


def _date_readings(question: Question) -> dict[str, str]:
    """Returns the ISO date of the question's answer, for each order of day and month in which it is a date."""
    answer, *alternatives = question.answers
    if alternatives or not _NUMERIC_DATE.fullmatch(answer):
        return {}
    year_format = "%Y" if answer[-4:].isdigit() else "%y"
    readings = {}
    for order in _DATE_ORDERS:
        with contextlib.suppress(ValueError):
            parsed = datetime.datetime.strptime(answer.replace("-", "/"), f"{order}/{year_format}")
            readings[order] = parsed.date().isoformat()
    return readings
