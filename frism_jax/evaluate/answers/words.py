"""Compares answers as text."""

import contextlib
import datetime
import re
import unicodedata

from frism_jax.data.answers import canonical
from frism_jax.evaluate.answers.vqa import NUMBER_WORDS

_TOKEN = re.compile(
    r"(?:(?<![\w)%°-])-)?(?:\d+(?:[.:]\d+)*|\.\d+)"  # A number keeps its sign.
    r"|[^\W\d_]+(?:-(?=\s*$))?"  # A word, or a grade such as B-.
    r"|\S"
)
_ARTICLES = ("a", "an", "the")
_MEANINGFUL_PUNCTUATION = "%#&*"
_DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"\b(?:(?:{_MONTH} {_DAY}|{_DAY}(?: of)? {_MONTH}),? \d{{4}}|\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}})\b", re.IGNORECASE
)


def is_same_spelling(first: str, second: str) -> bool:
    """Returns whether two texts differ at most in Unicode form, letter case, spacing and a closing full stop."""
    first, second = (" ".join(canonical(text).casefold().split()) for text in (first, second))
    return bool(first) and first in (second, f"{second}.")


def words_of(text: str) -> tuple[str, ...]:
    """Returns the words, numbers and symbols of `text` that bear on its meaning.

    Articles and punctuation are dropped and small numbers become digits, as in VQA. Unlike there, signs and operators
    are kept, so that -5 is not 5 and C++ is not C.

    >>> words_of("The two t-shirts, at -5.")
    ('2', 't', 'shirts', 'at', '-5')
    """
    text = canonical(text).casefold()
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|(?<=[^\W\d])[.'](?=[^\W\d])", "", text)  # 1,000, U.S. and it's
    text = re.sub(r"(?<=[\d%°]) ?(?:-+|~|to) ?(?=\d)", " ", text)  # A range's dash is not a sign.
    tokens = [token for token in _TOKEN.findall(text) if not _is_punctuation(token)]
    kept = [token for token in tokens[:-1] if token not in _ARTICLES] + tokens[-1:]
    return tuple(NUMBER_WORDS.get(token, token) for token in kept)


def _is_punctuation(token: str) -> bool:
    if len(token) > 1 or token in _MEANINGFUL_PUNCTUATION:
        return False
    return token in "$`" or unicodedata.category(token).startswith("P")


def is_same_text(first: str, second: str) -> bool:
    """Returns whether two texts have the same words, or are the same day in two formats."""
    if is_same_spelling(first, second) or words_of(first) == words_of(second) != ():
        return True
    day = _date(first)
    return day is not None and day == _date(second)


def _date(text: str) -> datetime.date | None:
    """Returns the day that `text` names. One such as 05/01/2020, which could be either of two days, gives None."""
    text = canonical(text).removesuffix(".")
    spaced = " ".join(re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|\bof\b|[-/.,]", " ", text).split())
    has_day_first = re.fullmatch(r"\d+\.\d+\.\d{4}", text)  # The countries that write dots put the day first.
    days = set()
    for date_format in ["%d %m %Y"] if has_day_first else _DATE_FORMATS:
        with contextlib.suppress(ValueError):
            days.add(datetime.datetime.strptime(spaced, date_format).date())
    return days.pop() if len(days) == 1 else None


def only_date(text: str) -> str | None:
    """Returns the date that `text` gives, unless it gives several, hedges or denies it."""
    dates = set(_DATE.findall(text))
    is_qualified = re.search(r"\b(?:or|not|before|after)\b|n't\b", text)
    return dates.pop() if len(dates) == 1 and not is_qualified else None


def says(sentence: str, answer: str) -> bool:
    """Returns whether `sentence` is the answer, or ends with "is" and the answer and offers no alternative."""
    if is_same_text(sentence, answer):
        return True
    said, wanted = words_of(sentence), words_of(answer)
    if not wanted or len(said) <= len(wanted) or said[-len(wanted) :] != wanted:
        return False
    lead = said[: -len(wanted)]
    return lead[-1] in ("is", "are", "was", "were") and "or" not in lead
