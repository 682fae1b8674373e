"""Parses plain numbers into exact fractions, and rounds them."""

import math
import re
from fractions import Fraction

from frism_jax.evaluate.answers.numerals import words_to_digits

_POWER_OF_TEN = re.compile(r"^(?P<sign>-?)10\^\{(?P<exponent>-?\d+)\}$")
"""Matches `10^{-7}`."""
_TIMES_POWER_OF_TEN = re.compile(r" ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^\{?(?P<exponent>-?\d+)\}?$")
r"""Matches the end of `5 \times 10^{-5}`."""
_TRAILING_LATEX_FRACTION = re.compile(r" ?\\frac\{(?P<numerator>-?\d+)\}\{(?P<denominator>\d+)\}$")
r"""Matches `\frac{1}{2}`, also at the end of `1\frac{1}{2}`."""
_GROUPED_DIGITS = {
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?"),  # 1,234.5
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})"),  # 1.234,5 and 1.234.567
    " ": re.compile(r"[-+]?[1-9]\d{0,2}(?: \d{3})+(?:[.,]\d+)?"),  # 12 000
}
"""For each thousands separator, the pattern of a number that uses it."""
_MIXED_NUMBER = re.compile(r"(?P<sign>-?)(?P<integer>\d+) (?P<fraction>\d+/[1-9]\d*)")
"""Matches "1 1/2"."""
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+/[1-9]\d*|(?:\d+(?:\.\d*|,\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?)")
"""Matches "-3/4", "1234,5", ".5" and "1.5E-05"."""


def parse_number(text: str) -> Fraction | None:
    """Returns the exact value of a plain number, such as 1,234.5, 1.234,5, 12 000, 1.5E-05 or "three", or None.

    >>> parse_number("-1 1/2")
    Fraction(-3, 2)
    """
    text = text.replace("€", "").replace("£", "").strip()
    text = words_to_digits(text)
    text = _POWER_OF_TEN.sub(r"\g<sign>1e\g<exponent>", text)
    text = _TRAILING_LATEX_FRACTION.sub(r" \g<numerator>/\g<denominator>", text)
    text = text.strip().replace("- ", "-")
    text = _TIMES_POWER_OF_TEN.sub(r"e\g<exponent>", text)
    text = _remove_thousands_separators(text)

    mixed = _MIXED_NUMBER.fullmatch(text)
    if mixed:
        magnitude = int(mixed["integer"]) + Fraction(mixed["fraction"])
        return -magnitude if mixed["sign"] else magnitude
    if _PLAIN_NUMBER.fullmatch(text):
        return Fraction(text.replace(",", "."))
    return None


def _remove_thousands_separators(text: str) -> str:
    for separator, pattern in _GROUPED_DIGITS.items():
        if pattern.fullmatch(text):
            return text.replace(separator, "")
    return text


def round_half_up(value: Fraction, decimals: int) -> Fraction:
    """Rounds `value` to `decimals` places. A half is rounded away from zero, which `round` does not do."""
    scale = Fraction(10) ** decimals
    magnitude = math.floor(abs(value) * scale + Fraction(1, 2)) / scale
    return magnitude if value >= 0 else -magnitude


def as_latex_fraction(number: Fraction) -> str:
    r"""Returns `number` as `\frac{numerator}{denominator}`."""
    return rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
