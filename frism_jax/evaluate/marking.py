"""Marks one reply."""

import math
import re
import threading
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from frism_jax.data.questions import LETTERS, Question, is_math
from frism_jax.evaluate import extraction
from frism_jax.evaluate.vqa import normalise, vqa_accuracy

_LONGEST_FORMULA = 300
_SECONDS = 5
_UNIT = (
    r"\s*(?:\\?%|°|\^\{?\\circ\}?)|(?:\s*(?:[ckm]?m|[km]?g|m?[sL]|[NJWVK])|\s+(?!pi\b)[a-zA-Z]{2}[a-zA-Z ]*)"
    r"(?:/[a-z]+)?(?:[²³]|\^\{?[23]\}?)?"
)
"""Letters that touch a number are a unit only if they are a common one: 2xy is a product."""


class Mark(NamedTuple):
    answer: str | None
    """What was read from the reply. None if it gave no answer, which scores 0."""
    score: float


def mark(question: Question, reply: str, stopped: bool) -> Mark:
    """By the likeliest part of the reply that holds an answer of the question's kind."""
    marks = (_mark(question, final) for final in extraction.finals(reply, stopped))
    return next((own for own in marks if own.answer is not None), Mark(None, 0.0))


def _mark(question: Question, final: extraction.Final) -> Mark:
    if question.kind == "vqa":
        return Mark(final.text, vqa_accuracy(final.text, question.answers))
    if question.kind == "text":
        parts = final.text, extraction.first_sentence(final.text)
        is_whole = any(normalise(parts[0]) == normalise(right) != "" for right in question.answers)
        return Mark(parts[not is_whole], float(is_whole or any(_says(parts[1], right) for right in question.answers)))
    if question.kind == "math":
        found = extraction.quantity(final)
        return Mark(found, float(any(found and _same_value(found, r, question.precision) for r in question.answers)))
    if question.kind == "choice":
        found = extraction.chosen(final, question.choices, question.lettered) or _equal_option(final, question.choices)
    else:
        found = extraction.yes_or_no(final)
    return Mark(found, float(found is not None and found.lower() == question.answers[0].lower()))


def _equal_option(final: extraction.Final, choices: Sequence[str]) -> str | None:
    if not final.is_stated or not (value := extraction.quantity(final)):
        return None
    equal = [letter for letter, c in zip(LETTERS, choices, strict=False) if is_math(c) and _same_value(value, c, None)]
    return equal[0] if len(equal) == 1 else None


def _says(sentence: str, right: str) -> bool:
    """The answer alone, or after "is" or "are" at the sentence's end."""
    said, wanted = normalise(sentence), normalise(right)
    if not wanted:  # Normalising drops articles, and "A" can be an answer.
        return sentence.strip().lower() == right.lower()
    return said == wanted or said.endswith((f" is {wanted}", f" are {wanted}"))


def _bare(text: str) -> str:
    """Without the marks around a formula."""
    return re.sub(r"^\\[(\[]|\\[)\]]$", "", text.strip().strip("$")).strip()


def _plain(text: str) -> Fraction | None:
    """A number with, at most, a currency sign before it and a unit after it."""
    match = re.fullmatch(rf"[\\$€£\s]*({extraction.NUMBER})(?:{_UNIT})?[$.\s]*", _bare(text))
    try:
        return Fraction(match[1].replace(",", "")) if match and len(match[1]) < _LONGEST_FORMULA else None
    except (ValueError, ZeroDivisionError):
        return None


def _same_value(found: str, right: str, precision: int | None) -> bool:
    ours, theirs = _plain(found), _plain(right)
    if ours is None and normalise(found).isdecimal() and found.strip(". ").isalpha():
        ours = Fraction(normalise(found))
    if ours is not None and theirs is not None:
        if precision is not None:
            return round(float(ours), precision) == round(float(theirs), precision)
        return ours == theirs or (theirs.denominator > 1 and math.isclose(ours, theirs, rel_tol=0, abs_tol=5e-7))
    if _bare(found).replace(" ", "") == _bare(right).replace(" ", ""):
        return True
    if len(found) > _LONGEST_FORMULA:
        return False
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit is an alarm, which only the main thread has. Its LaTeX grammar, alone, evaluates no Python.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    formulas = _bare(right), _bare(found)
    wanted, given = (parse(f"${text}$", [LatexExtractionConfig()], parsing_timeout=seconds) for text in formulas)
    return verify(wanted, given, float_rounding=6 if precision is None else precision, timeout_seconds=seconds)
