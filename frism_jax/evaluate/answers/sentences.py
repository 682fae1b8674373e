"""Splits a reply into sentences, and recognises a sentence that declines to answer."""

import re

FULL_STOP = (
    r"(?<!\b[SM]t)(?<!\b[DM]r)(?<!\bMrs)(?<!\.[A-Z])"  # Not in "St. Louis", "Dr. Who" or "U.S. flag".
    r"\.(?=\s|$)"
    r"(?!(?<=\b[A-Z]\.)[^.\n]{1,80} or [A-Z]\.)"  # Not in "A. red or B. blue", which is one hedge.
)
"""Matches the full stop of "It is red."."""
_SENTENCE_END = re.compile(rf"{FULL_STOP}|[!?](?:\s|$)|\n")
"""Matches a full stop, the mark of "Yes!" or of "Why?", or a line break."""
_DECLINES = re.compile(
    # "I don't know", "I cannot tell"
    r"\bI (?:(?:don't|do not) know|(?:can't|cannot) (?:tell|say|help|assist|process|view|be (?:sure|certain)))"
    # "I can't see the image", but not "I can't see a dog"
    r"|(?:\bI can't|\bI cannot|unable to|not able to) see\b(?! (?:an?|any) (?!image|picture|photo))"
    # "I'm not sure", "No idea"
    r"|(?:^|\bI am |\bI'm )(?:not (?:\w+ )?(?:sure|certain)|unsure)\b|\bno (?:idea|clue|way to (?:tell|know))\b"
    # "It is unclear"
    r"|\bit(?: is|'s) (?:not clear|unclear)\b"
    # "There is not enough information"
    r"|(?:not|n't) (?:\w+ )?(?:enough|sufficient) (?:\w+ )?(?:information|context)"
    # "It is impossible to determine"
    r"|(?:cannot|can't|(?:unable|not able|impossible|not possible) to) (?:\w+ )?(?:determine|answer|tell|say|view)"
    # "It cannot be determined", "The chart does not give that information"
    r"|(?:cannot|can't) be (?:determined|answered)|(?:not|n't) (?:provide|give|contain) (?:\w+ ){0,2}information"
    # "The question is incomplete"
    r"|\b(?:question|problem|text) (?:does not (?:provide|specify)|is (?:not clear|unclear|incomplete|not valid))",
    re.IGNORECASE,
)


def split_sentences(text: str) -> list[str]:
    """Returns the sentences and lines of `text` that are not empty, without their closing marks."""
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def first_sentence(text: str) -> str:
    """Returns `text` up to the end of its first sentence or line."""
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def unfinished_sentence(text: str) -> str:
    """Returns what follows the last end of a sentence or line in `text`."""
    return _SENTENCE_END.split(text)[-1]


def declines(text: str) -> bool:
    """Returns whether `text` opens by saying that the question cannot be answered."""
    return bool(_DECLINES.search(first_sentence(text)))
