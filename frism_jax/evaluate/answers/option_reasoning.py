"""Reads what a reply says of its options as it goes through them: which it rules out, and which it concludes on."""

import functools
import re
from collections.abc import Mapping

Options = Mapping[str, str]
"""Each option's text, by its letter."""

_DENIAL = r"(?P<verdict>\b(?i:not)|n't) (?:be )?(?:an? |the )?"
_REJECTION = (
    r"(?: is| are|:| -|,)? (?P<verdict>(?i:incorrect|wrong|too(?= \w)|(?:not|isn't) (?:correct|right|it|the answer)"
    r"|(?<=[-:] )no(?=[,.\n]|$)))\b"
)
_INFERENCE = r"\b(?i:so|thus|therefore|hence),? (?:(?:(?! or | if )[^.\n]){0,80}(?:\bis|'s|\bbe|\bchoose) )?"
_ENDORSEMENT = r" is (?:correct|the (?:correct|right|best) (?:answer|option|choice|one))"
_LONGEST_CONCLUSION = 400
_RULED_OUT = "_ruled_out_"
"""This stands where an option was ruled out, so that the next option does not seem to open the reply."""


def _by_letter(letter: str, option: str) -> str:
    """Returns a pattern for an option's letter with or without its text, as in "option B" and "(B) pear"."""
    text = re.escape(option.rstrip("."))
    return rf"(?:\b(?i:option|choice) )?(?:\({letter}\)|\b{letter}\b\)?)(?:[.:,]? (?i:{text}|\({text}\)))?"


def without_rejected(text: str, options: Options) -> str:
    """Returns `text` without the options that it rules out, as "not a pear" and "option A is too small" do."""
    for letter, option in options.items():
        mention = _by_letter(letter, option)
        if option:
            mention += rf"|(?<![\w.-])(?i:{re.escape(option.rstrip('.'))}s?)(?: \({letter}\))?"
        replace = functools.partial(_replacement, options)
        text = re.sub(rf"{_DENIAL}(?:{mention})(?![\w/]|[.,]\d)", replace, text)
        text = re.sub(rf"(?:{mention}){_REJECTION}", replace, text)
    return text


def _replacement(options: Options, rejection: re.Match[str]) -> str:
    """Keeps what only looks like a rejection, because the words are an option's: "B: no", or "not red"."""
    verdict = rejection["verdict"].lower()
    is_quoted = any(re.search(rf"\b{verdict}\b", option.lower()) for option in options.values())
    return rejection[0] if is_quoted else _RULED_OUT


def concluded(text: str, options: Options) -> str | None:
    """Returns the letter that `text` ends by concluding on, as "So it is (C) plum" and "Option C is correct" do."""
    ending = "\n" + text if len(text) < _LONGEST_CONCLUSION else text[-_LONGEST_CONCLUSION:]
    for letter, option in options.items():
        mention = _by_letter(letter, option)
        inferred = rf"{_INFERENCE}{mention}(?:{_ENDORSEMENT})?"
        endorsed = rf"(?:\. |\n|\b(?i:actually), ){mention}{_ENDORSEMENT}"
        if re.search(rf"(?:{inferred}|{endorsed})[.! ]{{0,3}}$", ending):
            return letter
    return None
