"""Compares answers as text, and dates as days."""

import contextlib
import datetime
import re
import unicodedata

from frism_jax.data.answers import normalize_unicode
from frism_jax.evaluate.answers.vqa import ARTICLES, NUMBER_WORDS

_TOKEN = re.compile(
    r"(?:(?<![\w)%°-])-)?(?:\d+(?:[.:]\d+)*|\.\d+)"  # A number with its sign: "-5", "10:30".
    r"|[^\W\d_]+(?:-(?=\s*$))?"  # A word, or a closing grade: "red", "b-".
    r"|\S"  # Any other character: "+".
)
_MARK_INSIDE_TOKEN = re.compile(r"(?<=\d),(?=\d{3}(?!\d))|(?<=[^\W\d])[.'](?=[^\W\d])")
"""Matches the comma of "1,000", the first dot of "U.S." and the apostrophe of "it's"."""
_RANGE_SEPARATOR = re.compile(r"(?<=[\d%°]) ?(?:-+|~|to) ?(?=\d)")
"""Matches the dash of "10-20", which is no minus sign, and the " to " of "10 to 20"."""
_MEANINGFUL_PUNCTUATION = "%#&*"
_MEANINGLESS_SYMBOLS = "$`"
_COPULAS = ("is", "are", "was", "were")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
"""Matches "jan." and "january"."""
_DAY = r"\d\d?(?:st|nd|rd|th)?"
"""Matches "05" and "5th"."""
_DATE = re.compile(
    rf"\b(?:(?:{_MONTH} {_DAY}|{_DAY}(?: of)? {_MONTH}),? \d{{4}}|\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}})\b", re.IGNORECASE
)
"""Matches "January 5, 2020", "5th of January 2020" and "2020-01-05"."""
_DATE_FILLER = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b|\bof\b|[-/.,]")
"""Matches the "th", the "of" and the comma of "5th of January, 2020"."""
_DOTTED_DATE = re.compile(r"\d+\.\d+\.\d{4}")
"""Matches "05.01.2020". The countries that write dots put the day first."""
_DATE_QUALIFIER = re.compile(r"\b(?:or|not|before|after)\b|n't\b")
"""Matches the "before" of "It was before 5 May 2020"."""
_DAY_FIRST_FORMAT = "%d %m %Y"
_DATE_FORMATS = ("%Y %m %d", _DAY_FIRST_FORMAT, "%m %d %Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")


def is_same_spelling(answer: str, reference: str) -> bool:
    """Returns whether two texts differ at most in Unicode form, case, spacing and a full stop after `answer`."""
    answer = _fold_case_and_spacing(answer)
    reference = _fold_case_and_spacing(reference)
    return answer != "" and answer in (reference, f"{reference}.")


def _fold_case_and_spacing(text: str) -> str:
    return " ".join(normalize_unicode(text).casefold().split())


def is_same_text(answer: str, reference: str) -> bool:
    """Returns whether two texts have the same words, or are the same day in two formats."""
    if is_same_spelling(answer, reference):
        return True
    answer_words = significant_words(answer)
    if answer_words and answer_words == significant_words(reference):
        return True
    day = _parse_date(answer)
    return day is not None and day == _parse_date(reference)


def states_answer(sentence: str, reference: str) -> bool:
    """Returns whether `sentence` is the reference answer, or ends with "is" and the answer and offers no other."""
    if is_same_text(sentence, reference):
        return True
    sentence_words = significant_words(sentence)
    reference_words = significant_words(reference)
    start = len(sentence_words) - len(reference_words)
    if not reference_words or start <= 0 or sentence_words[start:] != reference_words:
        return False
    words_before = sentence_words[:start]
    return words_before[-1] in _COPULAS and "or" not in words_before


def significant_words(text: str) -> tuple[str, ...]:
    """Returns the words, numbers and symbols of `text` that bear on its meaning.

    Articles and punctuation are dropped and small numbers become digits, as in VQA. Unlike there, signs and operators
    are kept, so that -5 is not 5 and C++ is not C.

    >>> significant_words("The two t-shirts, at -5.")
    ('2', 't', 'shirts', 'at', '-5')
    """
    text = normalize_unicode(text).casefold()
    text = _MARK_INSIDE_TOKEN.sub("", text)
    text = _RANGE_SEPARATOR.sub(" ", text)
    tokens = [token for token in _TOKEN.findall(text) if not _is_punctuation(token)]
    # The last token is never an article, as "vitamin A" shows.
    without_articles = [token for token in tokens[:-1] if token not in ARTICLES] + tokens[-1:]
    return tuple(NUMBER_WORDS.get(token, token) for token in without_articles)


def _is_punctuation(token: str) -> bool:
    if len(token) > 1 or token in _MEANINGFUL_PUNCTUATION:
        return False
    return token in _MEANINGLESS_SYMBOLS or unicodedata.category(token).startswith("P")


def _parse_date(text: str) -> datetime.date | None:
    """Returns the day that `text` names. One such as 05/01/2020, which could be either of two days, gives None."""
    text = normalize_unicode(text).removesuffix(".")
    date_formats = (_DAY_FIRST_FORMAT,) if _DOTTED_DATE.fullmatch(text) else _DATE_FORMATS
    space_separated = " ".join(_DATE_FILLER.sub(" ", text).split())
    days = set()
    for date_format in date_formats:
        with contextlib.suppress(ValueError):
            days.add(datetime.datetime.strptime(space_separated, date_format).date())
    return days.pop() if len(days) == 1 else None


def find_single_date(text: str) -> str | None:
    """Returns the date in `text` as it is written there, or None if `text` gives several, hedges or denies it."""
    dates = set(_DATE.findall(text))
    if len(dates) != 1 or _DATE_QUALIFIER.search(text):
        return None
    return dates.pop()
