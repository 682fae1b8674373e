"""Decides whether two numbers or formulas have the same value."""

import math
import re
import string
import threading
from collections.abc import Collection
from fractions import Fraction
from typing import NamedTuple

from frism_jax.data.answers import LONGEST_FORMULA, UNIT, canonical, is_code
from frism_jax.evaluate.answers.extraction import without_fonts
from frism_jax.evaluate.answers.numerals import in_digits
from frism_jax.evaluate.answers.units import PERCENT, are_different_units, without_factor
from frism_jax.evaluate.answers.words import is_same_text

_SECONDS = 5
_DECIMALS = 6
"""A decimal with this many places may stand for a fraction that it rounds."""
_TINY = Fraction(1, 1000)
"""Rounding to `_DECIMALS` places would leave too little of a smaller number."""
_RESPELLINGS = (
    (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle)\b|\\!", ""),
    (r"(?<=\d) ?~ ?(?=\d)", "-"),
    (r"\\[,;: ]|~|\\q?quad\b", " "),
    (r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree", "°"),
    (r"\\%", "%"),
    (r"\\Omega$", "Ω"),
    (r"\{,\}", ","),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\approx\b", "≈"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    (r"√(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"(?:√|(?<!\\)sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
    ("√", r"\\sqrt"),
    (r"\s+", " "),
)
_FUNCTIONS = r"(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|exp)\b"
_WORD = rf"(?<![\\a-zA-Z])(?!{_FUNCTIONS})[a-zA-Z]{{3,}}"
_TRAILING_UNIT = re.compile(
    rf"(?:(?<=[\d}}).])|(?<=\\pi)) ?({UNIT})$|(?<=[a-z]) ((?=[a-z]{{2}}){UNIT})$"
    rf"|(?<=\d) (?!(?:and|not|plus|minus|squared|cubed)\b)({_WORD})(?: (?!or\b)[a-zA-Z]+)*$"
    r"|(?<=\d) ?(?![或到至])[\u4e00-\u9fff]{1,4}$"
)
_NAME_OF_SEVERAL_LETTERS = re.compile(r"(\\[a-zA-Z]+|[a-zA-Z]{3,})")
_MONTH_OF_YEAR = re.compile(r"(?:[1-9]|1[0-2])/(?:19|20)\d\d")
_NAME = re.compile(r"[^\W\d][\w.' ]*(?:_\{\w+\})?(?:\([a-z, ]+\))?|\([a-z, ]+\)|m? ?(?:\\angle|∠) ?\w+|")
_JOINT = re.compile(r",? \(?(?:or|and) ")


class _Formula(NamedTuple):
    """An answer such as `Volume = 36 cm^3`, taken apart."""

    whole: str
    name: str
    value: str
    unit: str
    factor: Fraction
    """What a percent sign or a word such as "million" multiplies the value by."""


def is_same_value(given: str, right: str, precision: int | None = None, implied: Collection[Fraction] = ()) -> bool:
    """Returns whether `given` has the value of `right`, after rounding both to `precision` decimal places.

    Where either lists several values, each must have its equal in the other. So a hedge such as "31 or 32" is wrong,
    while "0.5 or 1/2" is right.

    Args:
        implied: The factors that the question names. If it asks "in millions", 3.5 stands for 3.5 million.
    """
    if max(len(given), len(right)) > LONGEST_FORMULA:
        return given.split() == right.split()
    given, right = _respelled(given), _respelled(right)
    given, right = _with_cases_apart(given, right)
    if _compact(given) == _compact(right) != "" and not (is_code(given) or is_code(right)):
        return True
    given_parts, right_parts = _JOINT.split(given), _JOINT.split(right)
    equal = [[_is_same_part(ours, theirs, precision, implied) for theirs in right_parts] for ours in given_parts]
    return all(map(any, equal)) and all(map(any, zip(*equal, strict=True)))


def _respelled(text: str) -> str:
    """Returns `text` as LaTeX without delimiters, fonts and spacing commands."""
    text = without_fonts(canonical(text))
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text.strip().removesuffix(".").strip()


def _variables(formula: str) -> set[str]:
    return set(_NAME_OF_SEVERAL_LETTERS.sub("", formula)) & set(string.ascii_letters)


def depends_on_case(formula: str) -> bool:
    """Returns whether `formula` has one letter in both cases, as R - r has. Elsewhere X and x are one variable."""
    variables = _variables(formula)
    return any(letter.swapcase() in variables for letter in variables)


def _with_cases_apart(given: str, right: str) -> tuple[str, str]:
    """Renames each capital whose small letter stands in the same formula. Math-Verify would take R and r for one."""
    used = f"{given}{right}".lower()
    unused = [letter for letter in "uvwzqpkjfb" if letter not in used]
    capitals = {
        letter
        for variables in (_variables(given), _variables(right))
        for letter in variables
        if letter.isupper() and letter.lower() in variables
    }
    renaming = str.maketrans(dict(zip(sorted(capitals), unused, strict=False)))

    def renamed(formula: str) -> str:
        pieces = _NAME_OF_SEVERAL_LETTERS.split(formula)
        pieces[::2] = [piece.translate(renaming) for piece in pieces[::2]]
        return "".join(pieces)

    return renamed(given), renamed(right)


def _compact(text: str) -> str:
    """Removes the spaces of `text`, but for those between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text).casefold()


def _without_unit(text: str) -> tuple[str, str]:
    """Returns `text` without the unit or noun at its end, and the unit. The m of `3m + 2m` is a variable, and stays."""
    match = _TRAILING_UNIT.search(text)
    if not match:
        return text, ""
    rest, unit = text[: match.start()].strip(), match[1] or match[2] or match[3] or ""
    is_variable = re.match(r"[a-zA-Z]\b", unit) and re.search(rf"(?<![a-zA-Z]){unit[0]}\b", rest.rpartition("=")[2])
    return (text, "") if is_variable else (rest, unit)


def _taken_apart(text: str) -> _Formula:
    text, factor = without_factor(text)
    text, unit = _without_unit(text)
    left, equals, right = (part.strip() for part in text.partition("="))
    if equals and _NAME.fullmatch(left):
        return _Formula(text.removeprefix("="), left, right, unit, factor)
    if equals and re.fullmatch("[a-zA-Z]", right):
        return _Formula(text, right, left, unit, factor)
    return _Formula(text, "", text, unit, factor)


def _is_same_part(given_text: str, right_text: str, precision: int | None, implied: Collection[Fraction]) -> bool:
    given, right = _taken_apart(given_text), _taken_apart(right_text)
    if are_different_units(given.unit, right.unit):
        return False
    if given.factor != right.factor:
        if _is_same_when_multiplied(given, right, precision):
            return True
        if not _may_leave_out_factor(given, right, implied):
            return False
    if {given.name, right.name} == {"x", "y"}:  # These are equations of lines, and x = 0 is not y = 0.
        return _is_same_formula(given.whole, right.whole, precision)
    if "=" in right.value:
        return _is_same_formula(given.whole, right.whole, precision)
    if any(_is_same_formula(value, right.value, precision) for value in _results(given.value)):
        return True
    return bool(right.name) and "=" in given.value and _is_same_formula(given.whole, right.whole, precision)


def _is_same_when_multiplied(given: _Formula, right: _Formula, precision: int | None) -> bool:
    """Returns whether two numbers are equal with their factors, as 25% and 1/4 are."""
    number = _number(_results(given.value)[-1])
    if number is None or (precision is not None and _number(right.value) == 0):  # Any small share would round to 0.
        return False
    return _is_same_formula(_as_latex(number * given.factor / right.factor), right.value, precision)


def _may_leave_out_factor(given: _Formula, right: _Formula, implied: Collection[Fraction]) -> bool:
    """Returns whether the factor that only one side has goes without saying.

    It does if the question names it. So does a percent sign, unless the right answer looks like a share, as 0.25 does.
    """
    if 1 not in (given.factor, right.factor):
        return False
    number = _number(right.value)
    is_share = right.factor == 1 and number is not None and 0 < abs(number) < 1
    factor = given.factor * right.factor
    return factor in implied or (factor == PERCENT and not is_share)


def _results(calculation: str) -> list[str]:
    """Returns the end of a chain of equations, and its roundings: `3 * 12 pi = 36 pi ≈ 113.1` has two results."""
    if re.search(r"[,;] ?[a-zA-Z]\w* ?=", calculation):  # This is a list, such as x = 3, x = 5.
        return [calculation]
    return [_taken_apart(value.strip()).value for value in calculation.rpartition("=")[2].split("≈")]


def _is_same_formula(given: str, right: str, precision: int | None) -> bool:
    are_months = any(map(_MONTH_OF_YEAR.fullmatch, (given, right))) and "/" in given and "/" in right
    if is_code(given) or is_code(right) or are_months:
        return is_same_text(given, right)
    ours, theirs = _number(given), _number(right)
    if ours is not None and theirs is not None:
        if precision is not None:
            return _rounded(ours, precision) == _rounded(theirs, precision)
        return ours == theirs or _is_rounding(given, ours, right, theirs) or _is_rounding(right, theirs, given, ours)
    if _compact(given) == _compact(right):
        return bool(given)
    if re.search(rf"{_WORD}| (?:or|to) ", f"{given} {right}"):  # Math-Verify would compare only a part of a sentence.
        return False
    return _is_equal_by_math_verify(given, right, precision)


def _number(text: str) -> Fraction | None:
    """Returns the exact value of a plain number, such as 1,234.5, 1.234,5, 12 000, 1.5E-05, 1 1/2 or "three"."""
    text = re.sub("[€£]", "", text).strip()
    text = in_digits(text)
    text = re.sub(r"^(-?)10\^\{(-?\d+)\}$", r"\g<1>1e\2", text)
    text = re.sub(r" ?\\frac\{(-?\d+)\}\{(\d+)\}$", r" \1/\2", text).strip().replace("- ", "-")
    text = re.sub(r" ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^\{?(-?\d+)\}?$", r"e\1", text)
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"[-+]?[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})", text):
        text = text.replace(".", "")
    elif re.fullmatch(r"[-+]?[1-9]\d{0,2}(?: \d{3})+(?:[.,]\d+)?", text):
        text = text.replace(" ", "")
    if mixed := re.fullmatch(r"(-?)(\d+) (\d+/[1-9]\d*)", text):
        return (int(mixed[2]) + Fraction(mixed[3])) * (-1 if mixed[1] else 1)
    if re.fullmatch(r"[-+]?(?:\d+/[1-9]\d*|(?:\d+(?:\.\d*|,\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?)", text):
        return Fraction(text.replace(",", "."))
    return None


def _rounded(value: Fraction, places: int) -> int:
    """Returns `value` in units of its last decimal place. A half is rounded away from zero, as at school."""
    size = math.floor(abs(value) * 10**places + Fraction(1, 2))
    return size if value >= 0 else -size


def _is_rounding(decimal_text: str, decimal: Fraction, fraction_text: str, fraction: Fraction) -> bool:
    """Returns whether a long decimal, such as 0.333333, is a rounding of a fraction."""
    places = re.fullmatch(rf"-?\d*\.(\d{{{_DECIMALS},}})", decimal_text)
    if not places or not decimal or not re.search("/|frac", fraction_text):
        return False
    compared = min(len(places[1]), 12)  # The last digits of a printed float are noise.
    return _rounded(decimal, compared) == _rounded(fraction, compared)


def _exact_if_tiny(text: str) -> str:
    """Returns a tiny number as a fraction, which Math-Verify does not round, and any other text as it is."""
    number = _number(text)
    return _as_latex(number) if number is not None and abs(number) < _TINY else text


def _as_latex(number: Fraction) -> str:
    return rf"\frac{{{number.numerator}}}{{{number.denominator}}}"


def _is_equal_by_math_verify(given: str, right: str, precision: int | None) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit is an alarm, which only the main thread has. Its LaTeX grammar, alone, evaluates no Python.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    formulas = (text if precision is not None else _exact_if_tiny(text) for text in (right, given))
    formulas = (text.replace("°", r"^\circ") for text in formulas)
    wanted, found = (parse(f"${text}$", [LatexExtractionConfig()], parsing_timeout=seconds) for text in formulas)
    return verify(wanted, found, float_rounding=_DECIMALS if precision is None else precision, timeout_seconds=seconds)
