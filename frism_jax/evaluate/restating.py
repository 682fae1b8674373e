"""Reads answers that are whole sentences, which repeat the words of the question."""

import re

from frism_jax.data.answers import canonical
from frism_jax.evaluate.extraction import declines, first_sentence, sentences

_AUXILIARIES = ("is", "are", "was", "were", "do", "does", "did", "can", "could", "will", "would", "has", "have", "had")
_FUNCTION_WORDS = frozenset(
    (*_AUXILIARIES, "a", "an", "the", "this", "that", "these", "those", "any", "there", "be", "of", "in", "to", "it")
) | {"what", "which", "who", "when", "where", "how", "many", "much", "s"}
_PLANNING = re.compile(r"\b(?:whether|to (?:find|determine|calculate|answer|solve)|need to|let's|let me)\b", re.I)
_UNSURE = re.compile(r"\b(?:if|may|might|maybe|perhaps|unclear|false|untrue|unlikely|never|neither)\b")
_CONCLUDING = re.compile(r"=|\b(?:therefore|thus|hence|so|finally|actually|wait|total|gives?|leaves?)\b", re.I)
_YES_AND_NO = re.compile(r"\b(?:yes,? ?(?:or|and|/) ?(?:maybe )?no|no,? ?(?:or|and|/) ?(?:maybe )?yes)\b(?! [a-z])")
_BOTH_LISTED = re.compile(r"\(?[A-Z][.)] (?:yes\n\(?[A-Z][.)] no|no\n\(?[A-Z][.)] yes)\b", re.IGNORECASE)
_LEAST_SHARED = 0.7
"""A sentence restates a question if it has this share of the question's content words."""


def _content_words(text: str) -> list[str]:
    """Returns the words in lower case and without a final s, so that "grows" is the question's "grow"."""
    words = re.findall(r"\w+", text.lower())
    return [word.removesuffix("s") for word in words if word not in _FUNCTION_WORDS]


def question_in(prompt: str) -> str:
    """Returns the prompt's last sentence that ends with a question mark, or an empty text."""
    asked = sentences(canonical(prompt).rpartition("?")[0])
    return asked[-1].removeprefix("Question: ") if asked else ""


def answering_sentence(text: str, question: str) -> str | None:
    """Returns the last sentence that restates `question`, unless a calculation or a conclusion comes after it."""
    asked = set(_content_words(question))
    if len(asked) < 2:
        return None
    for sentence in reversed(sentences(text)):
        shared = asked.intersection(_content_words(sentence))
        if len(shared) >= _LEAST_SHARED * len(asked) and not _PLANNING.search(sentence):
            return sentence
        if _CONCLUDING.search(sentence):
            return None
    return None


def yes_or_no(text: str, question: str) -> str | None:
    """Returns "yes", "no", "yes or no" for a hedge, or None, by the first sentence of `text`.

    As in POPE, a negation is no. POPE's script takes anything else for yes. Here the sentence must say yes, or assert
    what `question` asks.
    """
    sentence = first_sentence(text).lower()
    words = re.findall(r"[a-z']+", sentence)
    if _YES_AND_NO.search(sentence) or _BOTH_LISTED.match(text):
        return "yes or no"
    if words[:1] in (["yes"], ["no"]):
        return words[0]
    is_question = text[len(first_sentence(text)) :].startswith("?")
    if is_question or declines(text) or _PLANNING.search(sentence):
        return None
    if any(word in ("no", "not") or word.endswith("n't") for word in words):
        return "no"
    if "yes" in words:
        return "yes"
    if _UNSURE.search(sentence):
        return None
    is_comparison = "than" in words  # "There are more..." may deny that there are fewer.
    says_there_is = words[:2] in (["there", "is"], ["there", "are"]) and not is_comparison
    return "yes" if says_there_is or _asserts(sentence, question) else None


def _asserts(sentence: str, question: str) -> bool:
    """Returns whether `sentence` has all the content words of a yes-or-no question, in their order."""
    asked = _content_words(question)
    if question.lower().partition(" ")[0] not in _AUXILIARIES or len(asked) < 2:
        return False
    remaining = iter(_content_words(sentence))
    return all(word in remaining for word in asked)
