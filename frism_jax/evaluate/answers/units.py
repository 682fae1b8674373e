"""Tells units of measure apart, and knows the factors that words such as "million" and "percent" stand for."""

import re
from fractions import Fraction

PERCENT = Fraction(1, 100)

_FACTOR_OF_WORD: dict[str, int | Fraction] = {
    "%": PERCENT,
    "percent": PERCENT,
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "万": 10**4,
    "亿": 10**8,
}
_FACTOR_WORD = re.compile("|".join(_FACTOR_OF_WORD), re.IGNORECASE | re.ASCII)
"""Matches the "million" of "in millions"."""
_TRAILING_FACTOR = re.compile(
    rf"(?<=[\d}}]) ?(?P<word>{_FACTOR_WORD.pattern})s?(?![a-z])(?=\D*$)", re.IGNORECASE | re.ASCII
)
"""Matches the " million" of "3.5 million dollars", if no other number follows."""
_UNIT_NAME = re.compile(r"(?:(?:square|sq\.?|cubic) )?(?P<name>°|[^\W\d]+)")
"""Matches "square metres" and the "cm" of "cm^2"."""

_SPELLINGS_OF_UNIT = {
    "mm": ("millimeter", "millimetre", "毫米"),
    "cm": ("centimeter", "centimetre", "厘米"),
    "m": ("meter", "metre", "米"),
    "km": ("kilometer", "kilometre", "千米"),
    "in": ("inch", "inche"),
    "ft": ("foot", "feet"),
    "yd": ("yard",),
    "mi": ("mile",),
    "mg": ("milligram",),
    "g": ("gram",),
    "kg": ("kilogram",),
    "oz": ("ounce",),
    "lb": ("pound",),
    "ml": ("milliliter", "millilitre"),
    "l": ("liter", "litre"),
    "ms": ("millisecond",),
    "s": ("sec", "second"),
    "min": ("minute",),
    "h": ("hr", "hour"),
    "day": (),
    "week": (),
    "month": (),
    "year": (),
    "°": ("degree", "度"),
    "rad": ("radian",),
    "dollar": (),
    "cent": (),
}
"""The other spellings of each unit, in lower case and without a plural's s, so that "inches" is "inche"."""
_UNIT_OF_SPELLING = {spelling: unit for unit, others in _SPELLINGS_OF_UNIT.items() for spelling in (unit, *others)}


def are_different_units(first: str, second: str) -> bool:
    """Returns whether both texts open with a known unit, and not with the same one. Powers are not compared."""
    first_unit = _known_unit(first)
    second_unit = _known_unit(second)
    return first_unit is not None and second_unit is not None and first_unit != second_unit


def _known_unit(text: str) -> str | None:
    """Returns the short name of the unit that opens `text`, such as "km" for "kilometres", or None."""
    match = _UNIT_NAME.match(text.lower())
    if match is None:
        return None
    name = match["name"]
    if name in _UNIT_OF_SPELLING:  # The s of "ms" is no plural.
        return _UNIT_OF_SPELLING[name]
    return _UNIT_OF_SPELLING.get(name.removesuffix("s"))


def split_off_factor(text: str) -> tuple[str, Fraction]:
    """Returns `text` without the "million" or percent sign after its last number, and the factor that this means.

    >>> split_off_factor("3.5 million dollars")
    ('3.5 dollars', Fraction(1000000, 1))
    """
    match = _TRAILING_FACTOR.search(text)
    if match is None:
        return text, Fraction(1)
    rest = text[: match.start()] + text[match.end() :]
    return rest, Fraction(_FACTOR_OF_WORD[match["word"].lower()])


def implied_factors_in(prompt: str) -> frozenset[Fraction]:
    """Returns the factors that a prompt names, as "in millions" and "What percentage" do."""
    return frozenset(Fraction(_FACTOR_OF_WORD[word.lower()]) for word in _FACTOR_WORD.findall(prompt))
