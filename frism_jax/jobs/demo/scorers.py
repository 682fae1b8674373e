"""Decides whether a reply to one of the demo's generated questions is right.

The demo compares models whose replies differ in style, so neither rule depends on the style.
"""

import re

from frism_jax.data.synthetic import scenes

_NUMBER = r"(?<![\d.])-?\d+(?:\.\d+)?"
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_SYNONYMS = {
    **{word: str(number) for number, word in enumerate(_NUMBER_WORDS)},
    **{f"{shape}s": shape for shape in scenes.SHAPES},
    "rectangle": "square",
    "rectangles": "square",
}
_VOCABULARIES = (tuple(scenes.COLOURS), scenes.SHAPES, scenes.WORDS, ("yes", "no"))
"""The possible answers to each kind of question about a scene. An answer in none of them is a number."""


def number_is_right(reply: str, answer: str) -> bool:
    """Compares `answer` with the number after the first "answer is", or else with the reply's last number."""
    stated = re.search(rf"answer is\W*?({_NUMBER})", reply, re.IGNORECASE)
    if stated:
        return float(stated[1]) == float(answer)
    numbers = re.findall(_NUMBER, reply)
    return bool(numbers) and float(numbers[-1]) == float(answer)


def word_is_right(reply: str, answer: str) -> bool:
    """Compares `answer` with the reply's first word of the same kind, so that listing every colour does not pay."""
    words = [_SYNONYMS.get(word, word) for word in re.findall(r"[a-z]+|\d+", reply.lower())]
    vocabulary = next((vocabulary for vocabulary in _VOCABULARIES if answer in vocabulary), None)
    is_of_same_kind = str.isdigit if vocabulary is None else vocabulary.__contains__
    return next(filter(is_of_same_kind, words), None) == answer
