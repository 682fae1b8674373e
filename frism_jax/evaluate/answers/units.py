"""Tells units of measure apart, and knows the factors that words such as "million" and "percent" stand for."""

import re
from fractions import Fraction

PERCENT = Fraction(1, 100)
_FACTORS: dict[str, int | Fraction] = {
    **{"%": PERCENT, "percent": PERCENT, "dozen": 12, "hundred": 100, "thousand": 10**3},
    **{"million": 10**6, "billion": 10**9, "trillion": 10**12, "万": 10**4, "亿": 10**8},
}
_FACTOR = re.compile("|".join(_FACTORS), re.IGNORECASE | re.ASCII)
_CLOSING_FACTOR = re.compile(rf"(?<=[\d}}]) ?({_FACTOR.pattern})s?(?![a-z])(?=\D*$)", re.IGNORECASE | re.ASCII)
_SPELLINGS = (
    "mm millimeter millimetre 毫米",
    "cm centimeter centimetre 厘米",
    "m meter metre 米",
    "km kilometer kilometre 千米",
    "in inch inche",
    "ft foot feet",
    "yd yard",
    "mi mile",
    "mg milligram",
    "g gram",
    "kg kilogram",
    "oz ounce",
    "lb pound",
    "ml milliliter millilitre",
    "l liter litre",
    "ms millisecond",
    "s sec second",
    "min minute",
    "h hr hour",
    "day",
    "week",
    "month",
    "year",
    "° degree 度",
    "rad radian",
    "dollar",
    "cent",
)
"""Each line spells one unit, in lower case and without a plural's s."""
_SYMBOLS = {spelling: line.split()[0] for line in _SPELLINGS for spelling in line.split()}


def are_different_units(first: str, second: str) -> bool:
    """Returns whether both texts open with a known unit, and not with the same one. Powers are not compared."""
    symbols = {_symbol(first), _symbol(second)}
    return None not in symbols and len(symbols) == 2


def _symbol(unit: str) -> str | None:
    word = re.match(r"(?:(?:square|sq\.?|cubic) )?(°|[^\W\d]+)", unit.lower())
    return _SYMBOLS.get(word[1], _SYMBOLS.get(word[1].removesuffix("s"))) if word else None


def without_factor(text: str) -> tuple[str, Fraction]:
    """Returns `text` without the "million" or percent sign after its last number, and the factor that this means."""
    match = _CLOSING_FACTOR.search(text)
    if not match:
        return text, Fraction(1)
    return text[: match.start()] + text[match.end() :], Fraction(_FACTORS[match[1].lower()])


def factors_in(prompt: str) -> frozenset[Fraction]:
    """Returns the factors that a prompt names, as "in millions" and "What percentage" do."""
    return frozenset(Fraction(_FACTORS[word.lower()]) for word in _FACTOR.findall(prompt))
