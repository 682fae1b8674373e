"""Finds the number or formula that a span of a reply gives as its answer."""

import re

from frism_jax.data.answers import MAX_FORMULA_LENGTH, MULTIPLIER_PATTERN, UNIT_PATTERN
from frism_jax.evaluate.answers.extraction import AnswerSpan
from frism_jax.evaluate.answers.latex import DISPLAY_MATH, remove_fonts
from frism_jax.evaluate.answers.numerals import words_to_digits
from frism_jax.evaluate.answers.sentence_answers import is_concluding, restating_sentence
from frism_jax.evaluate.answers.sentences import declines

# Values.

_NUMBER = re.compile(
    r"(?<![a-zA-Z\d_.^])(?<!\^\{)-?"  # The sign. The digits of "x_1" and "m^{2}" are no numbers.
    r"(?:\d{1,3}(?:[, ]\d{3}(?!\d)){1,9}|(?<![(,])\d+,\d{1,2}(?![\d)]|,\d)|\d+|(?=\.\d))"  # "1,234", "12,5", "42"
    r"(?:\.\d+)?(?:[eE][-+]?\d+| \d+/\d+)?"  # "1.5", "1.5E-05", "1 1/2"
    r"(?:%?[-/:.]\d+)*"  # A fraction, a date or a range is kept whole: "1/2", "2020-01-05".
    r"(?: ?(?:π|\\pi\b|√\d+))?"  # "2π", "2√3"
)
_FORMULA_CHARACTER = r"[-+*/^\\{}√πa-zA-Z\d]"
r"""Matches each character of `2\sqrt{3}`."""
_BARE_FORMULA = (
    rf"(?<!{_FORMULA_CHARACTER}|[.])(?:\d{{1,20}} )?"
    rf"(?=(?:{_FORMULA_CHARACTER}|[.(]){{0,40}}?(?:sqrt|frac|[√π]|(?<![a-z])pi\b|\d\^))"
    rf"(?:{_FORMULA_CHARACTER}|\.\d|\([^()\s]{{1,40}}\)){{1,80}}"
)
r"""Matches `2\sqrt{3}` and `pi/3`, which stand in a sentence without delimiters or spaces."""
_INLINE_MATH = r"\$(?!\d[\d.,]* [a-z]{2})[^$\n]{1,400}\$(?!\d)|\\\([\s\S]{1,400}?\\\)"
r"""Matches `$x + 1$` and `\(x + 1\)`, but nothing in "$31 or $32"."""
_NUMBER_LIST = r"\[[-\d\s.,]+\]"
"""Matches "[2007, 2008]"."""
_COORDINATES = r"(?<!\w)\(-?\d[\d.]{0,20}, -?\d[\d.]{0,20}\)"
"""Matches "(1, -2.5)"."""
_SQUARE_ROOT = r"√\d+"
"""Matches "√3"."""
_VALUE = re.compile(
    "|".join([DISPLAY_MATH, _INLINE_MATH, _NUMBER_LIST, _COORDINATES, _BARE_FORMULA, _SQUARE_ROOT, _NUMBER.pattern])
)
"""Matches any of the above, such as "42" or `$x + 1$`."""
_DIGIT_OR_COMMAND = re.compile(r"\d|\\[a-z]")
r"""Matches in `$x + 1$` and `$\pi$`, but not in `$x$`, which only names a variable."""
_MATH_CHARACTER = re.compile(r"\d|\\|π")
"""Matches the "1" of "x+1"."""
_NUMBER_ON_FIRST_LINE = re.compile(rf"{_NUMBER.pattern}(?=\.?\n)")
"""Matches the "42" of "42." if a line break follows."""

# Units.

_OPTIONAL_UNITS = re.compile(rf"(?: ?{MULTIPLIER_PATTERN})?(?: ?(?!in\b){UNIT_PATTERN}(?![a-zA-Z\d]))?")
"""Matches " million dollars", " cm" or nothing. In "5 in all", "in" is no unit."""
_UNITS_AFTER_DIGIT = re.compile(rf"(?<=\d){_OPTIONAL_UNITS.pattern}")
"""Matches each " cm" of "10 cm to 20 cm"."""
_UNIT_AFTER_FORMULA = re.compile(rf"(?<=[\d}}i] ){UNIT_PATTERN}\$?$")
r"""Matches the "metres" of `2\pi metres`."""
_NUMBER_WITH_UNITS = re.compile(rf"[$€£]?{_NUMBER.pattern}{_OPTIONAL_UNITS.pattern}")
"""Matches "$3.5 million" and "42 cm"."""

# The words around a value.

_BETWEEN_VALUES = re.compile(
    r"(?: [a-z]+(?= or ))?(?:,? \(?(?:or|and|to)|,(?= (?:maybe|possibly|perhaps))|,(?= \S+,? or ))"
    r"(?: maybe| possibly| perhaps| about| it is| it could be)? (?:[a-z] ?= ?)?[$€£]?"
)
"""Matches what separates the values of a hedge or a range, as in "31 or maybe 32" and "between 31 and 32"."""
_DENIAL_BEFORE_VALUE = re.compile(r"(?:\bnot|n't|\bthan) [$€£]?$")
"""Matches the "not " of "not 40" and the "than " of "more than 40"."""
_BOUND_BEFORE_VALUE = re.compile(r"\b(?:below|above|under|over|at least|at most|out of|exceeds?) [$€£]?$")
"""Matches the "below " of "below 40"."""
_PROSE = re.compile(r"(?:^|\s)(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b)[a-zA-Z]{2,}\b(?![({^])|[\u4e00-\u9fff]")
"""Matches the word in "42 apples" and any Chinese character, but nothing in "2 sin x"."""
_NOT_A_COUNT = re.compile(r"\bnone of\b|\b(?:which|this|that|the|no|each|at least) one\b|\bthe two\b", re.IGNORECASE)
"""Matches "which one" and "none of", whose number words count nothing."""
_DECORATION = re.compile('["\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]')
"""Matches a double quotation mark, or an emoji such as ✅."""
_REASON = re.compile(r",? \(?(?:because|since|given that)\b|, (?:as|where)\b")
"""Matches the " because" of "12 because 12/3 = 4"."""
_ASIDE = re.compile(
    r"(?<=[\w%°$]) \((?!(?:or|maybe|possibly|perhaps)\b)"
    r"(?:(?!sqrt|sin|cos|tan|log)[a-zA-Z]{3}[^()]*|\d[\d.,]* ?(?:[-+*/\u00d7÷]|x ) ?\d[-+*/\u00d7÷=\d., ]*)\)$"
)
"""Matches the parentheses of "12 (rounded)" and "12 (8 + 4)", but not of "12 (x + 1)" or "12 (or 13)"."""
_SIGN_IN_WORDS = re.compile(r"(?:\b[Nn]egative|(?:^|(?<=\bis ))[Mm]inus) (?=\d)")
"""Matches the word in "negative 42" and "it is minus 42", but not in "50 minus 42", where it subtracts."""
_INTRODUCES_LIST = re.compile(r"(?:There (?:is|are)|I (?:can )?(?:count|see))\b.*:$")
"""Matches "There are 4 dogs:"."""
_LIST_ITEM = re.compile(r"(?:[-*•]|\d+[.)]) ")
"""Matches the start of "- a poodle" and of "1. a poodle"."""
_CORRECTION = re.compile(r"\b(?:wait|actually|correction)\b", re.IGNORECASE)
"""Matches the "Wait" of "Wait, there are 42"."""

_LOOK_BEHIND = 12
"""This many characters before a value are searched for a denial or a bound."""
_LOOK_AHEAD = 5
"""`_BETWEEN_VALUES` may look this far past a value, to see the " or " of "31, 32 or 33"."""


def read_quantity(span: AnswerSpan, question: str) -> str | None:
    """Returns the value that `span` gives, as text with its unit, or None. The values of a hedge are returned together.

    A box or a bare formula is taken whole. Of a statement the first value is taken, or the last if it is a calculation.
    `question` is the sentence that asks the question, whose numbers a reply may only repeat.

    >>> read_quantity(AnswerSpan("12 cm, because 12/3 = 4", is_stated=True), "How long is it")
    '12 cm'
    """
    if span.is_truncated:
        opening = _NUMBER_ON_FIRST_LINE.match(span.text)
        return opening[0] if opening else None
    text = _DECORATION.sub("", span.text).strip().rstrip(". ")
    text = _SIGN_IN_WORDS.sub("-", text)
    if span.is_boxed:
        return text
    if span.is_stated:
        return _value_of_statement(text, question)
    return _value_of_running_text(text, question)


def remove_units(value: str) -> str:
    """Returns `value` without the unit after each of its numbers."""
    return _UNITS_AFTER_DIGIT.sub("", value)


def _value_of_statement(statement: str, question: str) -> str | None:
    """Returns the value of what follows "The answer is", without the reason or the aside after it."""
    before_reason = _REASON.split(statement, maxsplit=1)[0]
    claim = _ASIDE.sub("", before_reason)
    if not _values_in_digits_or_words(claim, question):
        claim = statement
    if _is_free_of_prose(claim):
        return claim
    values = _values_in_digits_or_words(claim, question)
    if not values:
        return None
    return values[-1] if "=" in claim else values[0]


def _value_of_running_text(text: str, question: str) -> str | None:
    """Returns the value of a reply that marks no answer.

    If a line heads the reply or a sentence restates the question, this is its first value that the question lacks.
    Otherwise it is the last value.
    """
    if _is_free_of_prose(text) and "\n" not in text and _MATH_CHARACTER.search(text):
        return text
    if declines(text) and "=" not in text:
        return None

    sentence = _headline(text)
    if sentence is None:
        sentence = restating_sentence(text, question)
    if sentence is not None:
        if "=" not in sentence:
            question_numbers = _NUMBER.findall(question)
            for value in _values_in_digits(sentence, question):
                if remove_units(value) not in question_numbers:
                    return value
        values = _values_in_digits_or_words(sentence, question)
        if values:
            return values[-1]
    values = _values_in_digits_or_words(text, question)
    return values[-1] if values else None


def _headline(text: str) -> str | None:
    """Returns the first line if the rest only explains it: it is a number alone, or it introduces a list."""
    first_line, *other_lines = text.split("\n")
    if not other_lines or _CORRECTION.search(text):
        return None
    if _NUMBER_WITH_UNITS.fullmatch(first_line) and _PROSE.search(other_lines[0]):
        return first_line
    is_plain_list = all(_LIST_ITEM.match(line) and not is_concluding(line) for line in other_lines)
    return first_line if is_plain_list and _INTRODUCES_LIST.match(first_line) else None


def _is_free_of_prose(text: str) -> bool:
    """Returns whether `text` could be one formula: it is short, and has no words but a closing unit."""
    if len(text) > MAX_FORMULA_LENGTH:
        return False
    without_unit = _UNIT_AFTER_FORMULA.sub("", remove_fonts(text))
    return not _PROSE.search(without_unit)


def _values_in_digits_or_words(text: str, question: str) -> list[str]:
    """Returns the values that `text` has in digits or, if there are none, those that it has in words."""
    values = _values_in_digits(text, question)
    if values:
        return values
    return _values_in_digits(words_to_digits(_NOT_A_COUNT.sub("", text)), question)


def _values_in_digits(text: str, question: str) -> list[str]:
    """Returns the numbers and formulas of `text` with their units. A hedge or a range, such as "31 or 32", is one."""
    question_numbers = set(_NUMBER.findall(question))
    groups: list[list[str]] = []
    previous_end = None
    for match in _VALUE.finditer(text):
        if not _may_be_answer(text, match, question_numbers):
            continue
        units = _OPTIONAL_UNITS.match(text, match.end())
        value = match[0] + (units[0] if units else "")
        conjunction = None if previous_end is None else _conjunction_before(text, previous_end, match)
        if conjunction is None:
            groups.append([value])
        else:
            groups[-1] += [conjunction, value]
        previous_end = match.start() + len(value)
    return [" ".join(group) for group in groups]


def _may_be_answer(text: str, value: re.Match[str], question_numbers: set[str]) -> bool:
    """Returns False for the value of "not 40" or "more than 40", the question's "below 40", and a lone variable."""
    before = text[max(0, value.start() - _LOOK_BEHIND) : value.start()]
    if _DENIAL_BEFORE_VALUE.search(before):
        return False
    if value[0] in question_numbers and _BOUND_BEFORE_VALUE.search(before):
        return False
    return bool(_DIGIT_OR_COMMAND.search(value[0]))


def _conjunction_before(text: str, previous_end: int, value: re.Match[str]) -> str | None:
    """Returns "to", "and" or "or" if that is all that separates `value` from the previous one, and otherwise None."""
    separator = _BETWEEN_VALUES.match(text, previous_end, value.end() + _LOOK_AHEAD)
    if separator is None or separator.end() != value.start():
        return None
    if " to " in separator[0]:
        return "to"
    if " and " in separator[0]:
        return "and"
    return "or"
