"""Turns numbers that are written in English words into digits."""

import re

_BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_VALUE_OF_WORD = {
    **{word: value for value, word in enumerate(_BELOW_TWENTY)},
    **{word: 10 * tens for tens, word in enumerate(_TENS, start=2)},
    "none": 0,
}
_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}

_TENS_AND_ONES = rf"(?:{'|'.join(_TENS)})[- ](?:{'|'.join(_BELOW_TWENTY[1:10])})"
"""Matches "forty-two"."""
_BELOW_HUNDRED = rf"(?:{_TENS_AND_ONES}|{'|'.join(_VALUE_OF_WORD)})\b"
"""Matches "forty-two", "forty" and "twelve"."""
_BELOW_THOUSAND = rf"{_BELOW_HUNDRED}(?: hundred\b(?:(?: and)? {_BELOW_HUNDRED})?)?"
"""Matches "one hundred and five"."""
_NUMERAL = re.compile(
    rf"\b(?P<integer>{_BELOW_THOUSAND}(?: thousand\b(?:(?: and)? {_BELOW_THOUSAND})?)?)"
    rf"(?:[- ](?P<denominator>{'|'.join(_DENOMINATORS)})s?\b)?",
    re.IGNORECASE | re.ASCII,
)
"""Matches "two thousand one hundred and five" and "two thirds"."""


def words_to_digits(text: str) -> str:
    """Returns `text` with each number below a million in digits.

    >>> words_to_digits("Forty-two, one hundred and five, and two thirds")
    '42, 105, and 2/3'
    """
    return _NUMERAL.sub(_numeral_to_digits, text)


def _numeral_to_digits(numeral: re.Match[str]) -> str:
    value = 0
    for word in numeral["integer"].lower().replace("-", " ").split():
        if word == "thousand":
            value *= 1000
        elif word == "hundred":
            thousands, hundreds = divmod(value, 1000)
            value = 1000 * thousands + 100 * hundreds
        elif word != "and":
            value += _VALUE_OF_WORD[word]
    denominator = numeral["denominator"]
    if denominator:
        return f"{value}/{_DENOMINATORS[denominator.lower()]}"
    return str(value)
