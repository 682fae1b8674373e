"""Finds the options of a multiple-choice question, and which of them is right."""

import itertools
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.errors import InputError
from frism_jax.data.answers import normalize_unicode
from frism_jax.data.fields import as_list, as_text, first_of

LETTERS = string.ascii_uppercase
CHOICE_INSTRUCTION = "Answer with the option's letter from the given choices directly."
"""The default instruction after a list of options."""

_MARKERS = [re.compile(rf"(?:^|(?<=[\s,]))\(?{letter}[).:](?!,)\s*") for letter in LETTERS]
"""For each letter, what introduces its option: "(A) ", "A) ", "A. " or "A: "."""
_COLUMN_PREFIX = re.compile(r"^(?:option|choice)[ _-]?(?=[a-z]$)")
_MAX_LIST_STARTS = 8
"""How many markers of an option A are tried as the start of the list. It bounds the time that a long text takes."""


def choices_in_fields(fields: Mapping[str, Any], answer: str) -> tuple[str, ...]:
    """Returns the options in the field `choices` or `options`, or in columns such as A, B or `option_a`, `option_b`."""
    listed = first_of(fields, ("choices", "options"))
    if listed is None:
        return _choices_in_columns(fields, answer)
    return _without_markers([as_text(item) for item in as_list(listed)])


def _without_markers(options: Sequence[str]) -> tuple[str, ...]:
    """Removes "A. ", "B. " and so on from the options, but only if every option has its marker and text after it."""
    if len(options) > len(_MARKERS):
        return tuple(options)
    texts = []
    for marker, option in zip(_MARKERS, options, strict=False):
        match = marker.match(option)
        if not match or match.end() == len(option):
            return tuple(options)
        texts.append(option[match.end() :])
    return tuple(texts)


def _choices_in_columns(fields: Mapping[str, Any], answer: str) -> tuple[str, ...]:
    """Returns the options in the columns for A, B and so on, up to the last one that has text or is the answer.

    An empty column before that keeps its letter, because pandas drops options such as "None" from a table.
    """
    columns = {_COLUMN_PREFIX.sub("", name): value for name, value in fields.items()}
    options = {}
    for name in itertools.takewhile(lambda letter: letter in columns, string.ascii_lowercase):
        text = as_text(columns[name])
        options[name.upper()] = "" if text == "nan" else text
    if not any(options.values()):
        return ()
    # A column that is called just "a" may hold anything, so the answer has to confirm that these are options.
    answer_names_an_option = re.fullmatch(r"\(?[A-Za-z][).]?", answer) or answer in options.values()
    if "a" in fields and not answer_names_an_option:
        return ()
    last_letter = max(letter for letter, text in options.items() if text or letter == answer)
    return tuple(text for letter, text in options.items() if letter <= last_letter)


def choices_in_text(text: str) -> tuple[str, ...]:
    """Returns the options that a question's text lists, from the last `(A)`, `A.` or `A:` that a B follows."""
    list_starts = list(_MARKERS[0].finditer(text))[-_MAX_LIST_STARTS:]
    for list_start in reversed(list_starts):
        markers = [list_start]
        for pattern in _MARKERS[1:]:
            marker = pattern.search(text, markers[-1].end())
            if not marker:
                break
            markers.append(marker)
        if len(markers) > 1:
            starts = [marker.end() for marker in markers]
            ends = [marker.start() for marker in markers[1:]] + [len(text)]
            first_lines = (text[start:end].split("\n")[0] for start, end in zip(starts, ends, strict=True))
            return tuple(line.strip(" ,") for line in first_lines)
    return ()


def right_letter(origin: str, fields: Mapping[str, Any], answers: Sequence[str], choices: Sequence[str]) -> str:
    """Returns the letter of the right option. The answer may be that letter or the option's text.

    The field `answer_option` decides if there is one. Otherwise an answer that could be either is read as a letter,
    except beside a field `choices`, where MathVista gives the text.
    """
    if not 2 <= len(choices) <= len(LETTERS):
        raise InputError(f"{origin}: {len(choices)} choices were found. Give 2 to 26, as a list or in columns A, B...")
    if len(set(answers)) > 1:
        raise InputError(f"{origin}: {len(answers)} answers are given. A choice has one right option: keep one.")
    answer = answers[0]
    options = dict(zip(LETTERS, choices, strict=False))
    exact_matches = [letter for letter, option in options.items() if option == answer]
    loose_answer = normalize_unicode(answer).lower()
    loose_matches = [letter for letter, option in options.items() if normalize_unicode(option).lower() == loose_answer]
    by_text = exact_matches + loose_matches
    by_letter = [answer.strip("().").upper()]
    candidates = by_text + by_letter if "choices" in fields else by_letter + by_text
    for letter in (as_text(fields.get("answer_option")), *candidates):
        if letter in options:
            return letter
    fix = " If it is an index, write the option's letter instead." if could_be_index(answer, choices) else ""
    raise InputError(
        f"{origin}: the answer '{answer}' is not one of the choices, nor a letter up to {max(options)}.{fix}"
    )


def could_be_index(answer: str, choices: Sequence[str]) -> bool:
    """Returns whether `answer` could be the position of an option, counted from 0 or from 1."""
    return answer in map(str, range(len(choices) + 1))


def format_choices(choices: Sequence[str]) -> str:
    """Returns the options as the model is shown them, one per line after its letter. Empty ones are left out."""
    return "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False) if choice)
