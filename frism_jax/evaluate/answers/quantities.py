"""Finds the number or formula that a part of a reply gives as its answer."""

import re

from frism_jax.data.answers import FACTOR, LONGEST_FORMULA, UNIT
from frism_jax.evaluate.answers.extraction import DISPLAY_MATH, Candidate, declines, without_fonts
from frism_jax.evaluate.answers.numerals import in_digits
from frism_jax.evaluate.answers.sentence_answers import answering_sentence, is_concluding

_NUMBER = (
    r"(?<![a-zA-Z\d_.^])(?<!\^\{)-?"
    r"(?:\d{1,3}(?:[, ]\d{3}(?!\d)){1,9}|(?<![(,])\d+,\d{1,2}(?![\d)]|,\d)|\d+|(?=\.\d))"
    r"(?:\.\d+)?(?:[eE][-+]?\d+| \d+/\d+)?"
    r"(?:%?[-/:.]\d+)*"  # A fraction, a date or a range is kept whole.
    r"(?: ?(?:π|\\pi\b|√\d+))?"
)
_FORMULA_CHARACTER = r"[-+*/^\\{}√πa-zA-Z\d]"
_BARE_FORMULA = (
    rf"(?<!{_FORMULA_CHARACTER}|[.])(?:\d{{1,20}} )?"
    rf"(?=(?:{_FORMULA_CHARACTER}|[.(]){{0,40}}?(?:sqrt|frac|[√π]|(?<![a-z])pi\b|\d\^))"
    rf"(?:{_FORMULA_CHARACTER}|\.\d|\([^()\s]{{1,40}}\)){{1,80}}"
)
r"""A formula that stands in a sentence without delimiters or spaces, such as 2\sqrt{3} or pi/3."""
_UNITS = re.compile(rf"(?: ?{FACTOR})?(?: ?(?!in\b){UNIT}(?![a-zA-Z\d]))?")
_VALUE = re.compile(
    rf"{DISPLAY_MATH}|\$(?!\d[\d.,]* [a-z]{{2}})[^$\n]{{1,400}}\$(?!\d)|\\\([\s\S]{{1,400}}?\\\)|\[[-\d\s.,]+\]"
    r"|(?<!\w)\(-?\d[\d.]{0,20}, -?\d[\d.]{0,20}\)"
    rf"|{_BARE_FORMULA}|√\d+|{_NUMBER}"
)
_JOINT = re.compile(
    r"(?: [a-z]+(?= or ))?(?:,? \(?(?:or|and|to)|,(?= (?:maybe|possibly|perhaps))|,(?= \S+,? or ))"
    r"(?: maybe| possibly| perhaps| about| it is| it could be)? (?:[a-z] ?= ?)?[$€£]?"
)
"""What stands between the values of a hedge or a range, as in "31 or 32" and "between 31 and 32"."""
_DENIAL = re.compile(r"(?:\bnot|n't|\bthan) [$€£]?$")
_BOUND = re.compile(r"\b(?:below|above|under|over|at least|at most|out of|exceeds?) [$€£]?$")
_PROSE = re.compile(r"(?:^|\s)(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b)[a-zA-Z]{2,}\b(?![({^])|[\u4e00-\u9fff]")
_NOT_A_COUNT = re.compile(r"\bnone of\b|\b(?:which|this|that|the|no|each|at least) one\b|\bthe two\b", re.IGNORECASE)
_DECORATION = re.compile('["\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]')
"""Quotation marks and emoji."""
_REASON = re.compile(r",? \(?(?:because|since|given that)\b|, (?:as|where)\b")
_ASIDE = re.compile(
    r"(?<=[\w%°$]) \((?!(?:or|maybe|possibly|perhaps)\b)"
    r"(?:(?!sqrt|sin|cos|tan|log)[a-zA-Z]{3}[^()]*|\d[\d.,]* ?(?:[-+*/\u00d7÷]|x ) ?\d[-+*/\u00d7÷=\d., ]*)\)$"
)
"""A remark or a check after a value, as in "12 (rounded)" and "12 (8 + 4)"."""
_SIGN_IN_WORDS = re.compile(r"(?:\b[Nn]egative|(?:^|(?<=\bis ))[Mm]inus) (?=\d)")
"""After a value, "minus" subtracts."""
_LIST_ITEM = re.compile(r"(?:[-*•]|\d+[.)]) ")
_CORRECTION = re.compile(r"\b(?:wait|actually|correction)\b", re.IGNORECASE)


def quantity(candidate: Candidate, question: str) -> str | None:
    """Returns the value that `candidate` gives, as text. The values of a hedge are returned together.

    A box or a bare formula is taken whole. Of a statement the first value is taken, of a sentence that restates the
    question or that heads a list the first that the question lacks, and of any other text the last.
    """
    if candidate.is_cut:
        opening = re.match(rf"{_NUMBER}(?=\.?\n)", candidate.text)
        return opening[0] if opening else None
    text = _DECORATION.sub("", candidate.text).strip().rstrip(". ")
    text = _SIGN_IN_WORDS.sub("-", text)
    if candidate.is_stated and not candidate.is_boxed:
        text = _without_reason(text, question)
    if candidate.is_boxed or _is_formula(text, candidate.is_stated):
        return text
    if candidate.is_stated:
        return _value_in(text, question, last="=" in text)
    if declines(text) and "=" not in text:
        return None
    sentence = _headline(text) or answering_sentence(text, question)
    if sentence and "=" not in sentence:
        repeated = re.findall(_NUMBER, question)
        new = [value for value in _values(sentence, question) if without_units(value) not in repeated]
        if new:
            return new[0]
    restated = sentence and _value_in(sentence, question, last=True)
    return restated or _value_in(text, question, last=True)


def without_units(value: str) -> str:
    """Returns `value` without the unit after each of its numbers."""
    return re.sub(rf"(?<=\d){_UNITS.pattern}", "", value)


def _without_reason(statement: str, question: str) -> str:
    """Returns a statement without the reason or the aside that follows its value."""
    claim = _ASIDE.sub("", _REASON.split(statement, maxsplit=1)[0])
    return claim if _value_in(claim, question, last=False) else statement


def _headline(text: str) -> str | None:
    """Returns the first line if the rest only explains it: it is a number alone, or it heads a list."""
    first, *rest = text.split("\n")
    if not rest or _CORRECTION.search(text):
        return None
    if re.fullmatch(rf"[$€£]?{_NUMBER}{_UNITS.pattern}", first) and _PROSE.search(rest[0]):
        return first
    heads_list = re.match(r"(?:There (?:is|are)|I (?:can )?(?:count|see))\b.*:$", first)
    only_lists = all(_LIST_ITEM.match(line) and not is_concluding(line) for line in rest)
    return first if heads_list and only_lists else None


def _is_formula(text: str, is_stated: bool) -> bool:
    if len(text) > LONGEST_FORMULA or _PROSE.search(re.sub(rf"(?<=[\d}}i] ){UNIT}\$?$", "", without_fonts(text))):
        return False
    return is_stated or ("\n" not in text and bool(re.search(r"\d|\\|π", text)))


def _value_in(text: str, question: str, last: bool) -> str | None:
    """Returns the first or last value of `text`. Values in digits are preferred to those in words."""
    values = _values(text, question) or _values(in_digits(_NOT_A_COUNT.sub("", text)), question)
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
        units = _UNITS.match(text, match.end())
        value = match[0] + (units[0] if units else "")
        joint = None if previous_end is None else _JOINT.match(text, previous_end, match.end() + 5)
        if joint and joint.end() == match.start():
            values[-1] += ["to" if " to " in joint[0] else "and" if " and " in joint[0] else "or", value]
        else:
            values.append([value])
        previous_end = match.start() + len(value)
    return [" ".join(parts) for parts in values]
