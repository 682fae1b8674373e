"""Marks one reply."""

import math
import re
import threading
from fractions import Fraction
from typing import NamedTuple

from frism_jax.data.questions import Question
from frism_jax.evaluate import extraction
from frism_jax.evaluate.vqa import normalise, vqa_accuracy

_LONGEST_FORMULA = 300
_SECONDS = 5


class Mark(NamedTuple):
    answer: str | None
    """What was read from the reply. None if it gave no answer, which scores 0."""
    score: float


def mark(question: Question, reply: str, stopped: bool) -> Mark:
    if (final := extraction.final_answer(reply, stopped)) is None:
        return Mark(None, 0.0)
    if question.kind == "vqa":
        return Mark(final.text, vqa_accuracy(final.text, question.answers))
    if question.kind == "text":
        answer = extraction.first_sentence(final.text)
        return Mark(answer, float(any(_says(answer, right) for right in question.answers)))
    if question.kind == "math":
        found = extraction.quantity(final)
        return Mark(found, float(any(found and _same_value(found, r, question.precision) for r in question.answers)))
    if question.kind == "choice":
        found = extraction.chosen(final, question.choices, question.lettered)
    else:
        found = extraction.yes_or_no(final)
    return Mark(found, float(found is not None and found.lower() == question.answers[0].lower()))


def _says(sentence: str, right: str) -> bool:
    """The answer alone, or after "is" or "are" at the sentence's end."""
    said, wanted = normalise(sentence), normalise(right)
    if not wanted:  # Normalising drops articles, and "A" can be an answer.
        return sentence.strip().lower() == right.lower()
    return said == wanted or said.endswith((f" is {wanted}", f" are {wanted}"))


def _plain(text: str) -> Fraction | None:
    """A number with, at most, a currency sign before it and a unit after it."""
    match = re.fullmatch(
        rf"[\\$€£\s]*({extraction.NUMBER})\s*(?:\\?%|°|(?!pi\b)[a-zA-Z]{{2}}[a-zA-Z ]*|m)?[$.\s]*", text
    )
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
    if found.replace(" ", "") == right.replace(" ", ""):
        return True
    if len(found) > _LONGEST_FORMULA:
        return False
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit is an alarm, which only the main thread has. Its LaTeX grammar, alone, evaluates no Python.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    formulas = [re.sub(r"^\\[(\[]|\\[)\]]$", "", text.strip().strip("$")) for text in (right, found)]
    wanted, given = (parse(f"${text}$", [LatexExtractionConfig()], parsing_timeout=seconds) for text in formulas)
    return verify(wanted, given, float_rounding=6 if precision is None else precision, timeout_seconds=seconds)
