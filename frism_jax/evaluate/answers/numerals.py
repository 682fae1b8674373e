"""Turns numbers that are written in English words into digits."""

import re

_BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY)}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS, 2)} | {"none": 0}
_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}

_BELOW_HUNDRED = rf"(?:(?:{'|'.join(_TENS)})[- ](?:{'|'.join(_BELOW_TWENTY[1:10])})|{'|'.join(_VALUES)})\b"
_BELOW_THOUSAND = rf"{_BELOW_HUNDRED}(?: hundred\b(?:(?: and)? {_BELOW_HUNDRED})?)?"
_NUMERAL = re.compile(
    rf"\b(?P<whole>{_BELOW_THOUSAND}(?: thousand\b(?:(?: and)? {_BELOW_THOUSAND})?)?)"
    rf"(?:[- ](?P<denominator>{'|'.join(_DENOMINATORS)})s?\b)?",
    re.IGNORECASE | re.ASCII,
)


def in_digits(text: str) -> str:
    """Returns `text` with each number below a million in digits.

    >>> in_digits("Forty-two, one hundred and five, and two thirds")
    '42, 105, and 2/3'
    """
    return _NUMERAL.sub(_digits, text)


def _digits(numeral: re.Match[str]) -> str:
    value = 0
    for word in re.split("[- ]", numeral["whole"].lower()):
        if word == "thousand":
            value *= 1000
        elif word == "hundred":
            value += 99 * (value % 1000)  # It multiplies only what follows the thousands.
        elif word != "and":
            value += _VALUES[word]
    denominator = numeral["denominator"]
    return f"{value}/{_DENOMINATORS[denominator.lower()]}" if denominator else str(value)
