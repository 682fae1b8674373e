"""VQA accuracy (Antol et al., 2015), as TextVQA and VizWiz use it. Both sides are normalised, as in VLMEvalKit."""

import re
from collections.abc import Sequence

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CONTRACTED = """
    ain't aren't can't could've couldn't didn't doesn't don't hadn't hasn't haven't he'd he's how'd how'll how's isn't
    it'd it'll ma'am mightn't might've mustn't must've needn't not've o'clock oughtn't shan't should've shouldn't
    somebody'll somebody's someone'd someone'll someone's something'd something'll that's there'd there're there's
    they'd they'll they're they've 'twas wasn't we've weren't what'll what're what's what've when's where'd where's
    where've who'd who'll who's who've why'll why're why's won't would've wouldn't y'all you'd you'll you're you've
    couldn't've hadn't've he'd've it'd've mightn't've 'ow's'at she'd've shouldn't've somebody'd've someone'd've
    something'd've there'd've they'd've we'd've who'd've wouldn't've y'all'll y'all'd've you'd've
"""
_SPELLINGS = {word[:at] + word[at + 1 :]: word for word in _CONTRACTED.split() for at, c in enumerate(word) if c == "'"}
NUMBER_WORDS = {word: str(number) for number, word in enumerate(_NUMBERS)} | {"none": "0"}
_SPELLINGS |= NUMBER_WORDS | {"somebody'd": "somebodyd"}


def normalise(text: str) -> str:
    """
    >>> normalise("The Two t-shirts.")
    '2 t shirts'
    """
    before = text = re.sub(r"[\n\t]", " ", text).strip()
    has_thousands = re.search(r"\d,\d", before)
    for mark in _MARKS:
        is_apart = f"{mark} " in before or f" {mark}" in before or has_thousands
        text = text.replace(mark, "" if is_apart else " ")
    words = re.sub(r"\.(?!\d)", "", text).lower().split()
    return " ".join(_SPELLINGS.get(word, word) for word in words if word not in ("a", "an", "the"))


def vqa_accuracy(answer: str, votes: Sequence[str]) -> float:
    """With each vote left out in turn, three of the others make an answer right."""
    said = normalise(answer)
    agree = [normalise(vote) == said for vote in votes]
    return sum(min(3, sum(agree) - left_out) for left_out in agree) / (3 * len(agree))
