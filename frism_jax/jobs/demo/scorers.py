"""Scorers for the generated questions. Neither depends on the style of a reply."""

import re

from frism_jax.data import scenes

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_SYNONYMS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)} | {
    **{f"{shape}s": shape for shape in scenes.SHAPES},
    **{"rectangle": "square", "rectangles": "square"},
}
_CLASSES = (tuple(scenes.COLOURS), scenes.SHAPES, scenes.WORDS, ("yes", "no"))


def number_is_right(reply: str, answer: str) -> bool:
    """Takes the number after the first "answer is", and otherwise the reply's last number."""
    number = r"(?<![\d.])-?\d+(?:\.\d+)?"
    found = re.findall(rf"answer is\W*?({number})", reply, re.IGNORECASE)[:1] or re.findall(number, reply)[-1:]
    return bool(found) and float(found[0]) == float(answer)


def word_is_right(reply: str, answer: str) -> bool:
    """Takes the reply's first word of the answer's kind (colour, shape, number...): listing all does not pay."""
    words = [_SYNONYMS.get(word, word) for word in re.findall(r"[a-z]+|\d+", reply.lower())]
    kind = next((kind for kind in _CLASSES if answer in kind), None)
    return next((word for word in words if (word in kind if kind else word.isdigit())), None) == answer
