"""Decides whether an answer and a reference answer, each a number or a formula, have the same value.

Both are split into their alternatives, and each alternative into a name, a value, a factor and a unit. Plain numbers
are compared exactly, dates and ranges as text, and all other formulas by Math-Verify.
"""

import re
import string
import threading
from collections.abc import Collection
from fractions import Fraction
from typing import NamedTuple

from frism_jax.data.answers import MAX_FORMULA_LENGTH, UNIT_PATTERN, is_digit_pattern
from frism_jax.evaluate.answers.exact_numbers import as_latex_fraction, parse_number, round_half_up
from frism_jax.evaluate.answers.latex import normalise_formula
from frism_jax.evaluate.answers.units import PERCENT, are_different_units, split_off_factor
from frism_jax.evaluate.answers.words import is_same_text

_MATH_VERIFY_TIMEOUT_SECONDS = 5
_DEFAULT_DECIMALS = 6
"""A decimal with this many places may stand for a fraction that it rounds."""
_MAX_COMPARED_DECIMALS = 12
"""The later digits of a printed float are noise."""
_TINY = Fraction(1, 1000)
"""Rounding to `_DEFAULT_DECIMALS` places would leave too little of a smaller number."""
_SPARE_VARIABLES = "uvwzqpkjfb"

_FUNCTION_NAME = r"(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|exp)\b"
"""Matches "sqrt" and "arctan"."""
_WORD = rf"(?<![\\a-zA-Z])(?!{_FUNCTION_NAME})[a-zA-Z]{{3,}}"
r"""Matches "apples", but not "sin" or `\frac`."""
_PROSE = re.compile(rf"{_WORD}| (?:or|to) ")
"""Matches in "42 apples" and "10 to 20"."""
_TRAILING_UNIT = re.compile(
    rf"(?:(?<=[\d}}).])|(?<=\\pi)) ?({UNIT_PATTERN})$"  # The end of "36 cm^3".
    rf"|(?<=[a-z]) ((?=[a-z]{{2}}){UNIT_PATTERN})$"  # The end of "2x cm".
    rf"|(?<=\d) (?!(?:and|not|plus|minus|squared|cubed)\b)({_WORD})(?: (?!or\b)[a-zA-Z]+)*$"  # Of "42 red apples".
    r"|(?<=\d) ?(?![或到至])[\u4e00-\u9fff]{1,4}$"  # The end of "42个", which names no unit.
)
_ONE_LETTER_UNIT = re.compile(r"[a-zA-Z]\b")
"""Matches the start of "m" and "m/s"."""
_ONE_LETTER = re.compile("[a-zA-Z]")
"""Matches "x"."""
_COMMAND_OR_WORD = re.compile(r"(\\[a-zA-Z]+|[a-zA-Z]{3,})")
r"""Matches `\pi` and "Volume", whose letters are no variables."""
_NAME_OF_QUANTITY = re.compile(r"[^\W\d][\w.' ]*(?:_\{\w+\})?(?:\([a-z, ]+\))?|\([a-z, ]+\)|m? ?(?:\\angle|∠) ?\w+|")
"""Matches the left sides "Volume", "x_{1}", "f(x)", "(x, y)" and "m∠ABC", or an empty one."""
_FURTHER_EQUATION = re.compile(r"[,;] ?[a-zA-Z]\w* ?=")
"""Matches the ", x =" of "x = 3, x = 5"."""
_BETWEEN_ALTERNATIVES = re.compile(r",? \(?(?:or|and) ")
"""Matches the " or " of "x = 2 or x = 3"."""
_INSIGNIFICANT_SPACE = re.compile(r"(?<!\d) | (?!\d)")
"""Matches the spaces of "x + 1", but not that of "1 1/2"."""
_MONTH_AND_YEAR = re.compile(r"(?:[1-9]|1[0-2])/(?:19|20)\d\d")
"""Matches "5/2020"."""
_LONG_DECIMAL = re.compile(rf"-?\d*\.(?P<decimals>\d{{{_DEFAULT_DECIMALS},}})")
"""Matches "0.333333"."""


class _Quantity(NamedTuple):
    """An answer such as `Volume = 36 cm^3`, taken apart."""

    equation: str
    """The name and the value together: `Volume = 36`."""
    name: str
    value: str
    unit: str
    factor: Fraction
    """What a percent sign or a word such as "million" multiplies the value by."""


def is_same_value(
    answer: str, reference: str, precision: int | None = None, implied_factors: Collection[Fraction] = ()
) -> bool:
    """Returns whether `answer` has the value of `reference`.

    Where either lists several values, each must have its equal in the other. So a hedge such as "31 or 32" is wrong,
    while "0.5 or 1/2" is correct.

    Args:
        answer: The value that was read from a reply.
        reference: The correct value.
        precision: If given, both are first rounded to this many decimal places.
        implied_factors: The factors that the question names. If it asks "in millions", 3.5 stands for 3.5 million.
    """
    if max(len(answer), len(reference)) > MAX_FORMULA_LENGTH:
        return answer.split() == reference.split()
    answer, reference = _rename_clashing_capitals(normalise_formula(answer), normalise_formula(reference))
    are_written_alike = _compact(answer) != "" and _compact(answer) == _compact(reference)
    if are_written_alike and not is_digit_pattern(answer) and not is_digit_pattern(reference):
        return True

    answers = [_parse_quantity(part) for part in _BETWEEN_ALTERNATIVES.split(answer)]
    references = [_parse_quantity(part) for part in _BETWEEN_ALTERNATIVES.split(reference)]
    equal_pairs = []
    for quantity in answers:
        equal_pairs.append([_is_same_quantity(quantity, other, precision, implied_factors) for other in references])
    every_answer_has_equal = all(any(row) for row in equal_pairs)
    every_reference_has_equal = all(any(column) for column in zip(*equal_pairs, strict=True))
    return every_answer_has_equal and every_reference_has_equal


def is_case_sensitive(formula: str) -> bool:
    """Returns whether `formula` has one letter in both cases, as R - r has. Elsewhere X and x are one variable."""
    return bool(_clashing_capitals(formula))


def _clashing_capitals(formula: str) -> set[str]:
    """Returns the capital variables of `formula` whose small letter is a variable too."""
    variables = set(_COMMAND_OR_WORD.sub("", formula))
    return {letter for letter in string.ascii_uppercase if letter in variables and letter.lower() in variables}


def _rename_clashing_capitals(answer: str, reference: str) -> tuple[str, str]:
    """Gives an unused letter to each clashing capital of both formulas. Math-Verify would take R and r for one."""
    used_letters = f"{answer}{reference}".lower()
    unused_letters = [letter for letter in _SPARE_VARIABLES if letter not in used_letters]
    capitals = sorted(_clashing_capitals(answer) | _clashing_capitals(reference))
    renaming = str.maketrans(dict(zip(capitals, unused_letters, strict=False)))

    def rename(formula: str) -> str:
        # The split keeps the commands and words, at the odd indices.
        pieces = _COMMAND_OR_WORD.split(formula)
        pieces[::2] = [piece.translate(renaming) for piece in pieces[::2]]
        return "".join(pieces)

    return rename(answer), rename(reference)


def _compact(text: str) -> str:
    """Returns `text` in lower case and without spaces, but for those between digits."""
    return _INSIGNIFICANT_SPACE.sub("", text).casefold()


def _parse_quantity(text: str) -> _Quantity:
    """Takes apart a value that may have a name on either side, as in `V = 36` and `7 = s`, a factor and a unit."""
    text, factor = split_off_factor(text)
    text, unit = _split_off_unit(text)
    if "=" in text:
        left_side, right_side = (side.strip() for side in text.split("=", maxsplit=1))
        if _NAME_OF_QUANTITY.fullmatch(left_side):
            return _Quantity(text.removeprefix("="), name=left_side, value=right_side, unit=unit, factor=factor)
        if _ONE_LETTER.fullmatch(right_side):
            return _Quantity(text, name=right_side, value=left_side, unit=unit, factor=factor)
    return _Quantity(text, name="", value=text, unit=unit, factor=factor)


def _split_off_unit(text: str) -> tuple[str, str]:
    """Returns `text` without the unit or noun at its end, and the unit. The m of `3m + 2m` is a variable, and stays."""
    match = _TRAILING_UNIT.search(text)
    if match is None:
        return text, ""
    rest = text[: match.start()].strip()
    unit = "".join(match.groups(default=""))  # At most one of the pattern's groups takes part in a match.
    if _ONE_LETTER_UNIT.match(unit):
        letter_as_variable = rf"(?<![a-zA-Z]){unit[0]}\b"
        value = rest.rpartition("=")[2]
        if re.search(letter_as_variable, value):
            return text, ""
    return rest, unit


def _is_same_quantity(
    answer: _Quantity, reference: _Quantity, precision: int | None, implied_factors: Collection[Fraction]
) -> bool:
    """Compares one alternative of each side. Either may leave out the name and the unit."""
    if are_different_units(answer.unit, reference.unit):
        return False
    if answer.factor != reference.factor:
        if _is_same_with_factors(answer, reference, precision):
            return True
        if not _may_omit_factor(answer, reference, implied_factors):
            return False

    are_lines = {answer.name, reference.name} == {"x", "y"}  # The line x = 0 is not the line y = 0.
    if are_lines or "=" in reference.value:
        return _is_same_formula(answer.equation, reference.equation, precision)
    if any(_is_same_formula(result, reference.value, precision) for result in _results(answer.value)):
        return True
    if reference.name and "=" in answer.value:  # The answer may be rearranged, as y - 2x = 1 is for y = 2x + 1.
        return _is_same_formula(answer.equation, reference.equation, precision)
    return False


def _is_same_with_factors(answer: _Quantity, reference: _Quantity, precision: int | None) -> bool:
    """Returns whether two numbers are equal once their factors are applied, as 25% and 1/4 are."""
    number = parse_number(_results(answer.value)[-1])
    if number is None:
        return False
    if precision is not None and parse_number(reference.value) == 0:  # Any small percentage would round to 0.
        return False
    rescaled = number * answer.factor / reference.factor
    return _is_same_formula(as_latex_fraction(rescaled), reference.value, precision)


def _may_omit_factor(answer: _Quantity, reference: _Quantity, implied_factors: Collection[Fraction]) -> bool:
    """Returns whether the factor that only one side has goes without saying.

    It does if the question names it. So does a percent sign, unless the reference is a proportion such as 0.25.
    """
    if answer.factor != 1 and reference.factor != 1:
        return False
    factor = reference.factor if answer.factor == 1 else answer.factor
    if factor in implied_factors:
        return True
    number = parse_number(reference.value)
    is_proportion = reference.factor == 1 and number is not None and 0 < abs(number) < 1
    return factor == PERCENT and not is_proportion


def _results(calculation: str) -> list[str]:
    """Returns the end of a chain of equations, and its roundings: `3 * 12 pi = 36 pi ≈ 113.1` has two results."""
    if _FURTHER_EQUATION.search(calculation):  # This is a list of solutions, and no chain.
        return [calculation]
    last_side = calculation.rpartition("=")[2]
    return [_parse_quantity(result.strip()).value for result in last_side.split("≈")]


def _is_same_formula(answer: str, reference: str, precision: int | None) -> bool:
    """Compares two values without their units, by the cheapest method that can decide."""
    if is_digit_pattern(answer) or is_digit_pattern(reference) or _are_months(answer, reference):
        return is_same_text(answer, reference)

    answer_number = parse_number(answer)
    reference_number = parse_number(reference)
    if answer_number is not None and reference_number is not None:
        if precision is not None:
            return round_half_up(answer_number, precision) == round_half_up(reference_number, precision)
        if answer_number == reference_number:
            return True
        return _is_rounded_fraction(answer, reference) or _is_rounded_fraction(reference, answer)

    if _compact(answer) == _compact(reference):
        return answer != ""
    if _PROSE.search(f"{answer} {reference}"):  # Math-Verify would compare only a part of a sentence.
        return False
    return _is_equal_by_math_verify(answer, reference, precision)


def _are_months(first: str, second: str) -> bool:
    """Returns whether both have a slash and one is a month such as 5/2020, which 10/4040 must not equal."""
    if "/" not in first or "/" not in second:
        return False
    return bool(_MONTH_AND_YEAR.fullmatch(first) or _MONTH_AND_YEAR.fullmatch(second))


def _is_rounded_fraction(decimal_text: str, fraction_text: str) -> bool:
    """Returns whether a long decimal, such as 0.333333, is a rounding of a fraction, such as 1/3."""
    long_decimal = _LONG_DECIMAL.fullmatch(decimal_text)
    is_fraction = "/" in fraction_text or "frac" in fraction_text
    if long_decimal is None or not is_fraction:
        return False
    decimal = parse_number(decimal_text)
    fraction = parse_number(fraction_text)
    if decimal is None or fraction is None or decimal == 0:  # Any tiny fraction would round to 0.000000.
        return False
    places = min(len(long_decimal["decimals"]), _MAX_COMPARED_DECIMALS)
    return round_half_up(decimal, places) == round_half_up(fraction, places)


def _is_equal_by_math_verify(answer: str, reference: str, precision: int | None) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit is an alarm signal, which only the main thread can set.
    is_main_thread = threading.current_thread() is threading.main_thread()
    timeout = _MATH_VERIFY_TIMEOUT_SECONDS if is_main_thread else None

    def parse_formula(text: str) -> object:
        if precision is None:
            text = _as_fraction_if_tiny(text)
        text = text.replace("°", r"^\circ")
        # Of its grammars, only that for LaTeX evaluates no Python.
        return parse(f"${text}$", [LatexExtractionConfig()], parsing_timeout=timeout)

    decimals = _DEFAULT_DECIMALS if precision is None else precision
    return verify(parse_formula(reference), parse_formula(answer), float_rounding=decimals, timeout_seconds=timeout)


def _as_fraction_if_tiny(text: str) -> str:
    """Returns a tiny number as a fraction, which Math-Verify does not round, and any other text as it is."""
    number = parse_number(text)
    if number is not None and abs(number) < _TINY:
        return as_latex_fraction(number)
    return text
