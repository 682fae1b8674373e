"""Finds the number or formula that a part of a reply gives as its answer."""

import re

from frism_jax.data.answers import LONGEST_FORMULA, UNIT
from frism_jax.evaluate.extraction import DISPLAY_MATH, Candidate, declines, without_fonts
from frism_jax.evaluate.restating import answering_sentence
from frism_jax.evaluate.vqa import NUMBER_WORDS

_NUMBER = (
    r"(?<![a-zA-Z\d_.^])(?<!\^\{)-?"
    r"(?:\d{1,3}(?:[, ]\d{3}(?!\d)){1,9}|(?<![(,])\d+,\d{1,2}(?![\d)]|,\d)|\d+|(?=\.\d))"
    r"(?:\.\d+)?(?:[eE][-+]?\d+| \d+/\d+)?"
    r"(?:%?[-/:.]\d+)*"  # A fraction, a date or a range is kept whole.
    r"(?: ?(?:π|\\pi\b|√\d+))?"
)
_VALUE = re.compile(
    rf"{DISPLAY_MATH}|\$(?!\d[\d.,]* [a-z]{{2}})[^$\n]{{1,400}}\$(?!\d)|\\\([\s\S]{{1,400}}?\\\)|\[[-\d\s.,]+\]"
    r"|(?<!\w)\(-?\d[\d.]{0,20}, -?\d[\d.]{0,20}\)"
    rf"|\\[dt]?frac\{{\d+\}}\{{\d+\}}|√\d+|{_NUMBER}"
)
_JOINT = re.compile(
    rf"(?: ?{UNIT}| [a-z]+(?= or ))?(?:,? \(?(?:or|and|to)|,(?= (?:maybe|possibly|perhaps))|,(?= \S+,? or ))"
    r"(?: maybe| possibly| perhaps| about| it is| it could be)? (?:[a-z] ?= ?)?[$€£]?"
)
"""What stands between the values of a hedge or a range, as in "31 or 32" and "between 31 and 32"."""
_DENIAL = re.compile(r"\b(?:not|than) [$€£]?$")
_BOUND = re.compile(r"\b(?:below|above|under|over|at least|at most|out of|exceeds?) [$€£]?$")
_PROSE = re.compile(r"(?:^|\s)(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b)[a-zA-Z]{2,}\b(?![({^])|[\u4e00-\u9fff]")
_NOT_A_COUNT = re.compile(r"\bnone of\b|\b(?:which|this|that|the|no|each|at least) one\b|\bthe two\b", re.IGNORECASE)
_NUMBER_WORD = re.compile(rf"\b(?a:{'|'.join(NUMBER_WORDS)})\b", re.IGNORECASE)


def quantity(candidate: Candidate, question: str) -> str | None:
    """Returns the value that `candidate` gives, as text. The values of a hedge are returned together.

    A box or a bare formula is taken whole. Of a statement the first value is taken, of a sentence that restates the
    question the first that the question lacks, and of any other text the last.
    """
    if candidate.is_cut:
        opening = re.match(rf"{_NUMBER}(?=\.?\n)", candidate.text)
        return opening[0] if opening else None
    text = candidate.text.rstrip(". ")
    if candidate.is_boxed or _is_formula(text, candidate.is_stated):
        return text
    if candidate.is_stated:
        return _value_in(text, question, last="=" in text)
    if declines(text) and "=" not in text:
        return None
    sentence = answering_sentence(text, question)
    if sentence and "=" not in sentence:
        repeated = re.findall(_NUMBER, question)
        new = [value for value in _values(sentence, question) if value not in repeated]
        if new:
            return new[0]
    restated = sentence and _value_in(sentence, question, last=True)
    return restated or _value_in(text, question, last=True)


def _is_formula(text: str, is_stated: bool) -> bool:
    if len(text) > LONGEST_FORMULA or _PROSE.search(re.sub(rf"(?<=[\d}}i] ){UNIT}\$?$", "", without_fonts(text))):
        return False
    return is_stated or ("\n" not in text and bool(re.search(r"\d|\\|π", text)))


def _value_in(text: str, question: str, last: bool) -> str | None:
    """Returns the first or last value of `text`. Values in digits are preferred to those in words."""
    in_digits = _NUMBER_WORD.sub(lambda word: NUMBER_WORDS[word[0].lower()], _NOT_A_COUNT.sub("", text))
    values = _values(text, question) or _values(in_digits, question)
    if not values:
        return None
    return values[-1] if last else values[0]


def _values(text: str, question: str) -> list[str]:
    """Returns the numbers and formulas of `text`, but for "not 40", "more than 40" and the question's "below 40"."""
    asked = set(re.findall(_NUMBER, question))
    values: list[list[str]] = []
    previous_end = None
    for match in _VALUE.finditer(text):
        before = text[max(0, match.start() - 12) : match.start()]
        is_excluded = _DENIAL.search(before) or (match[0] in asked and _BOUND.search(before))
        if is_excluded or not re.search(r"\d|\\[a-z]", match[0]):
            continue
        joint = None if previous_end is None else _JOINT.match(text, previous_end, match.end() + 5)
        if joint and joint.end() == match.start():
            values[-1] += ["to" if " to " in joint[0] else "and" if " and " in joint[0] else "or", match[0]]
        else:
            values.append([match[0]])
        previous_end = match.end()
    return [" ".join(parts) for parts in values]
