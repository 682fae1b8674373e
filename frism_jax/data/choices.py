"""Finds the options of a multiple-choice question, and which of them is right."""

import itertools
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.errors import InputError
from frism_jax.data.answers import canonical
from frism_jax.data.fields import as_list, as_text, first_of

LETTERS = string.ascii_uppercase
_MARK = r"(?:^|(?<=[\s,]))\(?{}[).:](?!,)\s*"
_COLUMN_PREFIX = re.compile(r"^(?:option|choice)[ _-]?(?=[a-z]$)")


def given_choices(fields: Mapping[str, Any], answer: str) -> tuple[str, ...]:
    """Returns the options in the field `choices`, or in the columns A, B and so on, or `option_a`, `option_b`...

    An empty column keeps its letter: tables that passed through pandas have lost options such as "None".
    """
    if (listed := first_of(fields, ("choices", "options"))) is not None:
        items = [as_text(item) for item in as_list(listed)]
        marks = [re.match(_MARK.format(letter) + r"(?=\S)", item) for letter, item in zip(LETTERS, items, strict=False)]
        is_marked = len(marks) == len(items) and all(marks)
        return tuple(item[m.end() :] for item, m in zip(items, marks, strict=True) if m) if is_marked else tuple(items)
    by_name = {_COLUMN_PREFIX.sub("", name): value for name, value in fields.items()}
    columns = itertools.takewhile(by_name.__contains__, string.ascii_lowercase)
    cells = {key.upper(): "" if (cell := as_text(by_name[key])) == "nan" else cell for key in columns}
    last = max((letter for letter, cell in cells.items() if cell or letter == answer), default="")
    names_an_option = re.fullmatch(r"\(?[A-Za-z][).]?", answer) or answer in cells.values()
    is_choice = any(cells.values()) and (names_an_option or "a" not in fields)  # A column "a" may hold anything.
    return tuple(cell for letter, cell in cells.items() if letter <= last) if is_choice else ()


def inline_choices(text: str) -> tuple[str, ...]:
    """Returns the options that stand in a question, after the last `(A)`, `A.` or `A:` that has a B to follow."""
    for first in reversed(list(re.finditer(_MARK.format("A"), text))[-8:]):
        marks = [first]
        while len(marks) < len(LETTERS) and (
            mark := re.compile(_MARK.format(LETTERS[len(marks)])).search(text, marks[-1].end())
        ):
            marks.append(mark)
        if len(marks) > 1:
            ends = [mark.start() for mark in marks[1:]] + [len(text)]
            return tuple(text[m.end() : end].split("\n")[0].strip(" ,") for m, end in zip(marks, ends, strict=True))
    return ()


def right_letter(origin: str, fields: Mapping[str, Any], answers: Sequence[str], choices: Sequence[str]) -> str:
    """Returns the right option's letter.

    Beside a field `choices` the answer is an option's text before it is a letter, as in MathVista.
    """
    if not 2 <= len(choices) <= len(LETTERS):
        raise InputError(f"{origin}: {len(choices)} choices were found. Give 2 to 26, as a list or in columns A, B...")
    if len(set(answers)) > 1:
        raise InputError(f"{origin}: {len(answers)} answers are given. A choice has one right option: keep one.")
    options, answer = dict(zip(LETTERS, choices, strict=False)), answers[0]
    by_text = [letter for letter, option in options.items() if option == answer]
    by_text += [letter for letter, option in options.items() if canonical(option).lower() == canonical(answer).lower()]
    by_letter = [answer.strip("().").upper()]
    tried = [as_text(fields.get("answer_option")), *(by_text if "choices" in fields else []), *by_letter, *by_text]
    right = next((letter for letter in tried if letter in options), None)
    if right is None:
        fix = " If it is an index, write the option's letter instead." if could_be_index(answer, choices) else ""
        raise InputError(
            f"{origin}: the answer '{answer}' is not one of the choices, nor a letter up to {max(options)}.{fix}"
        )
    return right


def could_be_index(answer: str, choices: Sequence[str]) -> bool:
    """Returns whether `answer` could be the place of an option, counted from 0 or from 1."""
    return answer in map(str, range(len(choices) + 1))


def listing(choices: Sequence[str]) -> str:
    """Returns the options as the model is shown them, one a line under its letter."""
    return "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False) if choice)
