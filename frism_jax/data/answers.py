"""Tells what an answer is: a number, a formula, a code such as a date or a range, or plain text."""

import re
import unicodedata

UNIT_PATTERN = (
    r"(?:(?:square|sq\.?|cubic) )?"
    r"(?:(?:centi|milli|kilo)?(?:met(?:re|er)|lit(?:re|er)|gram)s?|units?|inch(?:es)?|feet|foot|miles?|yards?"
    r"|degrees?|radians?|percent|dollars?|cents?|pounds?|ounces?|seconds?|minutes?|hours?|days?|years?"
    r"|[ckm]?m|[km]?g|m?[sL]|ml|[km]?[NJWV]|K|mA|Ω|mol|ms|ft|in|yd|mi|oz|lbs?|mph|min|hrs?"
    r"|k?Hz|k?Pa|[厘毫千分]?米|度|元|[%€£]|° ?[CFT]?)"
    r"(?: ?/ ?[a-z]{1,4})?(?: ?\^ ?\{?[23]\}?)?"
)
"""A common unit of measure, as `normalize_unicode` spells it."""
MULTIPLIER_PATTERN = r"(?:dozen|hundred|thousand|[mb]illion|trillion|[万亿])"
"""A word that multiplies the number before it."""
MAX_FORMULA_LENGTH = 300
"""A text with more characters than this is never parsed as mathematics."""
YES_OR_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
"""The answers of a yes-or-no question, in lower case, and what each means."""

_PLAIN_SPELLINGS = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),  # Hyphens, dashes and the minus sign.
    **dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u00ad\u200b\u200e\u200f\ufeff", ""),  # Invisible characters.
    "\u3002": ". ",  # The Chinese full stop.
    "\u3001": ", ",  # The Chinese comma.
    "\u00ba": "°",  # The ordinal indicator, which is often typed for degrees.
    "\u2044": "/",  # The fraction slash.
}
_TO_PLAIN_SPELLING = str.maketrans(_PLAIN_SPELLINGS)
_SUPERSCRIPTS = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b]+")
_BEFORE_FRACTION_SIGN = re.compile("(?<=\\d)(?=[\u00bc-\u00be\u2150-\u215e])")
"""The position between a whole number and a one-character fraction, as in 1½."""
_NON_ASCII_DIGIT = re.compile(r"[^\D0-9]")

_AMOUNT = rf"[$€£]?\d+(?:[.,]\d+)*(?: ?{UNIT_PATTERN})?"
_AMOUNTS = rf"{_AMOUNT}(?:[/: ]{_AMOUNT})*"
_CODE = re.compile(
    "|".join(
        [
            rf"[-+]?{_AMOUNTS}(?: ?(?:-+|~|to) ?-?{_AMOUNTS})+",  # 2020-01-05, 10-20, 3-1
            r"\d+(?:/\d+){2,}|\d+/0\d+|0\d+/\d+",  # 1/2/2020, 12/05
            r"\d+(?: ?: ?\d+)+",  # 10:30, 1:64
            r"(?![1-9]\d{0,2}(?:\.\d{3})+$)\d+(?:\.\d+){2,}",  # 05.01.2020, 1.2.3
            r"(?:\+\d+ ?)?\(\d+\) ?\d[\d -]+|\+\d+(?: \d+)+",  # (555) 123-4567, +44 20 7946
            r"(?![1-9]\d{0,2}(?: \d{3})+$)\d+(?: \d+)+",  # 555 1234
        ]
    )
)
"""Digits that are not a value to compute. The lookaheads leave out numbers with separated thousands."""
_NUMERIC = re.compile(
    rf"(?!0\d)[-+]?[$€£(\[]?[-+]?\.?\d[\d\s.,/+\-*^()\[\]{{}}]*(?:[eE][-+]?\d+)?"
    rf"(?: ?{MULTIPLIER_PATTERN})?(?: ?{UNIT_PATTERN})?"
)
"""A number or an arithmetic expression without variables, perhaps with a unit. A leading zero marks a code."""
_MATH_SIGN = re.compile(r"[\\^=√π]|^\$.*\$$", re.DOTALL)
"""A character that only formulas have, or the dollar signs of LaTeX."""
_OPERATION = re.compile(r"^-.*\w|[+<>≤≥] ?[-(.]*\w|[a-z] ?- ?\d|^(?i:([a-z]) ?[-/] ?\1)$")
"""An operator beside a variable, as in -x, a + b or n - 1. Prose may match too."""


def normalize_unicode(text: str) -> str:
    """Returns `text` with one spelling for each character that Unicode can write in several ways.

    >>> normalize_unicode("\u22125\u00a0m\u00b2")
    '-5 m^{2}'
    """
    # NFKC alone would turn ten squared into 102, and one and a half into 11/2.
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", text)
    text = _BEFORE_FRACTION_SIGN.sub(" ", text)
    # The table is applied twice: NFKC would change some of its characters, and produces others.
    text = text.translate(_TO_PLAIN_SPELLING)
    text = unicodedata.normalize("NFKC", text)
    text = text.translate(_TO_PLAIN_SPELLING)
    text = _NON_ASCII_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0])), text)
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if line)


def is_digit_pattern(text: str) -> bool:
    """Returns whether `text` is a date, range, score, time or phone number, which is never evaluated.

    It must have been through `normalize_unicode`.
    """
    return len(text) <= MAX_FORMULA_LENGTH and bool(_CODE.fullmatch(text))


def is_math(text: str) -> bool:
    """Returns whether `text` is a number or a formula, so that an equal value is as good as the same spelling."""
    text = normalize_unicode(text)
    if len(text) > MAX_FORMULA_LENGTH or is_digit_pattern(text.strip("$")):
        return False
    if _NUMERIC.fullmatch(text) or _MATH_SIGN.search(text):
        return True
    has_words = re.search("[a-zA-Z]{3}", text)
    return bool(_OPERATION.search(text)) and not has_words
