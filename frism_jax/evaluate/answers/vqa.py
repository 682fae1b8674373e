"""VQA accuracy (Antol et al., 2015), as TextVQA and VizWiz use it. Both sides are normalised, as in VLMEvalKit."""

import re
from collections.abc import Sequence

ARTICLES = ("a", "an", "the")
_SMALL_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
NUMBER_WORDS = {word: str(number) for number, word in enumerate(_SMALL_NUMBERS)} | {"none": "0"}
"""The words that VQA turns into digits."""

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_CONTRACTIONS = """
    ain't aren't can't could've couldn't didn't doesn't don't hadn't hasn't haven't he'd he's how'd how'll how's isn't
    it'd it'll ma'am mightn't might've mustn't must've needn't not've o'clock oughtn't shan't should've shouldn't
    somebody'll somebody's someone'd someone'll someone's something'd something'll that's there'd there're there's
    they'd they'll they're they've 'twas wasn't we've weren't what'll what're what's what've when's where'd where's
    where've who'd who'll who's who've why'll why're why's won't would've wouldn't y'all you'd you'll you're you've
    couldn't've hadn't've he'd've it'd've mightn't've 'ow's'at she'd've shouldn't've somebody'd've someone'd've
    something'd've there'd've they'd've we'd've who'd've wouldn't've y'all'll y'all'd've you'd've
"""
_COMMA_IN_NUMBER = re.compile(r"\d,\d")
"""Matches the "1,0" of "1,000"."""
_PERIOD = re.compile(r"\.(?!\d)")
"""Matches the full stop of "Red.", but not the point of "3.5"."""
_VOTES_FOR_FULL_SCORE = 3


def _restored_apostrophes() -> dict[str, str]:
    """Returns a map from each contraction that lacks one apostrophe, such as "dont", to the contraction."""
    restored = {}
    for contraction in _CONTRACTIONS.split():
        for index, character in enumerate(contraction):
            if character == "'":
                restored[contraction[:index] + contraction[index + 1 :]] = contraction
    return restored


# The official table has the entry for "somebody'd" the wrong way round, and the scores must agree with it.
_STANDARD_SPELLINGS = _restored_apostrophes() | NUMBER_WORDS | {"somebody'd": "somebodyd"}


def normalise(text: str) -> str:
    """Returns `text` in lower case, without articles and punctuation, and with small numbers in digits.

    >>> normalise("The Two t-shirts.")
    '2 t shirts'
    """
    original = text.replace("\n", " ").replace("\t", " ").strip()
    has_comma_in_number = _COMMA_IN_NUMBER.search(original)
    text = original
    for mark in _PUNCTUATION:
        is_beside_space = f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if is_beside_space or has_comma_in_number else " ")
    words = _PERIOD.sub("", text).lower().split()
    return " ".join(_STANDARD_SPELLINGS.get(word, word) for word in words if word not in ARTICLES)


def vqa_accuracy(answer: str, votes: Sequence[str]) -> float:
    """Returns `min(1, matching votes / 3)`, averaged over all ways to leave out one of the annotators' `votes`."""
    normalised = normalise(answer)
    matches = [normalise(vote) == normalised for vote in votes]
    match_count = sum(matches)
    counts = [min(_VOTES_FOR_FULL_SCORE, match_count - int(left_out)) for left_out in matches]
    return sum(counts) / (_VOTES_FOR_FULL_SCORE * len(votes))
