"""Reads what a reply says of its options as it goes through them: which it rules out, and which it concludes on."""

import functools
import re
from collections.abc import Mapping

Options = Mapping[str, str]
"""Each option's text, by its letter."""

_DENIAL = r"(?P<verdict>\b(?i:not)|n't) (?:be )?(?:an? |the )?"
"""Matches the "not a " of "not a pear"."""
_END_OF_MENTION = r"(?![\w/]|[.,]\d)"
"""Matches after the "3" of "not 3", but not after that of "not 3.5" or "not 3/4"."""
_REJECTION = (
    r"(?: is| are|:| -|,)? (?P<verdict>(?i:incorrect|wrong|too(?= \w)|(?:not|isn't) (?:correct|right|it|the answer)"
    r"|(?<=[-:] )no(?=[,.\n]|$)))\b"
)
"""Matches the " is too" of "A is too small" and the ": no" of "A: no"."""
_INFERENCE = r"\b(?i:so|thus|therefore|hence),? (?:(?:(?! or | if )[^.\n]){0,80}(?:\bis|'s|\bbe|\bchoose) )?"
"""Matches what stands before the letter in "Thus, C" and "So the fruit is C"."""
_CLAUSE_START = r"(?:\. |\n|\b(?i:actually), )"
"""Matches the ". " before a sentence, a line break, and "Actually, "."""
_ENDORSEMENT = r" is (?:correct|the (?:correct|right|best) (?:answer|option|choice|one))"
"""Matches " is correct" and " is the best choice"."""
_END_OF_REPLY = r"[.! ]{0,3}$"
"""Matches a closing "." or "!"."""

_MAX_CONCLUSION_LENGTH = 400
_RULED_OUT = "_ruled_out_"
"""This stands where an option was ruled out, so that the next option does not seem to open the reply."""


def _mention_by_letter(letter: str, option: str) -> str:
    """Returns a pattern for an option's letter with or without its text, as in "option B" and "(B) pear"."""
    text = re.escape(option.rstrip("."))
    return rf"(?:\b(?i:option|choice) )?(?:\({letter}\)|\b{letter}\b\)?)(?:[.:,]? (?i:{text}|\({text}\)))?"


def _mention_by_text(letter: str, option: str) -> str:
    """Returns a pattern for an option's text with or without its letter, as in "pears" and "pear (B)"."""
    text = re.escape(option.rstrip("."))
    return rf"(?<![\w.-])(?i:{text}s?)(?: \({letter}\))?"


def remove_rejected_options(text: str, options: Options) -> str:
    """Returns `text` without the options that it rules out, as "not a pear" and "option A is too small" do."""
    replace = functools.partial(_replace_rejection, options)
    for letter, option in options.items():
        mention = _mention_by_letter(letter, option)
        if option:
            mention += f"|{_mention_by_text(letter, option)}"
        denied_mention = rf"{_DENIAL}(?:{mention}){_END_OF_MENTION}"
        rejected_mention = rf"(?:{mention}){_REJECTION}"
        text = re.sub(denied_mention, replace, text)
        text = re.sub(rejected_mention, replace, text)
    return text


def _replace_rejection(options: Options, rejection: re.Match[str]) -> str:
    """Returns the placeholder, unless the rejecting word only quotes an option, as "B: no" and "not red" may."""
    verdict_as_word = rf"\b{rejection['verdict'].lower()}\b"
    quotes_an_option = any(re.search(verdict_as_word, option.lower()) for option in options.values())
    return rejection[0] if quotes_an_option else _RULED_OUT


def concluded_option(text: str, options: Options) -> str | None:
    """Returns the letter that `text` ends by concluding on, as "So it is (C) plum" and "Option C is correct" do."""
    # The line break lets the first words of a short text count as the start of a clause.
    ending = f"\n{text}"[-_MAX_CONCLUSION_LENGTH:]
    for letter, option in options.items():
        mention = _mention_by_letter(letter, option)
        inferred = rf"{_INFERENCE}{mention}(?:{_ENDORSEMENT})?"
        endorsed = rf"{_CLAUSE_START}{mention}{_ENDORSEMENT}"
        if re.search(rf"(?:{inferred}|{endorsed}){_END_OF_REPLY}", ending):
            return letter
    return None
