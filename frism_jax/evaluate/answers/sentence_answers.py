"""Reads answers that are whole sentences, which repeat the words of the question."""

import re

from frism_jax.data.answers import YES_OR_NO, canonical
from frism_jax.evaluate.answers.extraction import declines, first_sentence, sentences

_AUXILIARIES = ("is", "are", "was", "were", "do", "does", "did", "can", "could", "will", "would", "has", "have", "had")
_FUNCTION_WORDS = frozenset(
    (*_AUXILIARIES, "a", "an", "the", "this", "that", "these", "those", "any", "there", "be", "of", "in", "to", "it")
) | {"what", "which", "who", "when", "where", "how", "many", "much", "s"}
_PLANNING = re.compile(r"\b(?:whether|to (?:find|determine|calculate|answer|solve)|need to|let's|let me)\b", re.I)
_UNSURE = re.compile(r"\b(?:if|may|might|maybe|perhaps|unclear|false|untrue|unlikely|never|neither)\b")
_CONCLUDING = re.compile(r"=|\b(?:therefore|thus|hence|so|finally|actually|wait|total|gives?|leaves?)\b", re.I)
_YES_AND_NO = re.compile(r"\b(?:yes,? ?(?:or|and|/) ?(?:maybe )?no|no,? ?(?:or|and|/) ?(?:maybe )?yes)\b(?! [a-z])")
_BOTH_LISTED = re.compile(r"\(?[A-Z][.)] (?:yes\n\(?[A-Z][.)] no|no\n\(?[A-Z][.)] yes)\b", re.IGNORECASE)
_VERDICT = re.compile(
    r"\W{0,3}(?:(?:so|thus|therefore|hence),? |(?:it|this|that|the statement)(?: is|'s) )?(yes|no|true|false)"
    r"(?:\W{0,3}$|,)",
    re.IGNORECASE | re.ASCII,
)
_NEGATION = re.compile(r"\b(?:no|not|none|nope|nothing|nobody|zero)\b|n't\b")
_ABOUT_THE_IMAGE = {"image", "picture", "photo", "visible", "present", "here", "one"}
"""These words of a question, or of "There is one here", do not say what is looked for."""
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
        if is_concluding(sentence):
            return None
    return None


def is_concluding(text: str) -> bool:
    """Returns whether `text` calculates something or draws a conclusion."""
    return bool(_CONCLUDING.search(text))


def yes_or_no(text: str, question: str) -> str | None:
    """Returns "yes", "no", "yes or no" for a hedge, or None.

    The word that opens `text` counts, or else the word that is its last line, or else what its first sentence means.
    Failing those, later sentences that open with the word count if they agree.
    """
    sentence = first_sentence(text).lower()
    if _YES_AND_NO.search(sentence) or _BOTH_LISTED.match(text):
        return "yes or no"
    opening = re.match(r"[^a-z]*(yes|no)\b(?! (?:idea|clue|way to)\b)", sentence)
    if verdict := opening or _VERDICT.match(sentence) or _VERDICT.fullmatch(text.rpartition("\n")[2]):
        return YES_OR_NO[verdict[1].lower()]
    is_question = text[len(first_sentence(text)) :].startswith("?")
    if not is_question and (meaning := _meaning(sentence, question)):
        return meaning
    later = [part for part in sentences(text)[1:] if not _YES_AND_NO.search(part.lower())]
    verdicts = {YES_OR_NO[verdict[1].lower()] for part in later if (verdict := _VERDICT.match(part))}
    return verdicts.pop() if len(verdicts) == 1 else None


def _meaning(sentence: str, question: str) -> str | None:
    """Returns whether a sentence in lower case means "yes" or "no", or None.

    As in POPE, a negation is no. POPE's script takes anything else for yes. Here the sentence must say yes, or assert
    what `question` asks.
    """
    is_about_clarity = "not clear" in sentence and "clear" in _content_words(question)  # "Is the sky clear?"
    if (declines(sentence) and not is_about_clarity) or _PLANNING.search(sentence):
        return None
    if _NEGATION.search(sentence):
        return "no"
    if said := re.search(r"\byes\b|(?<= is )(?:true|false)$", sentence):
        return YES_OR_NO[said[0]]
    if _UNSURE.search(sentence):
        return None
    return "yes" if _says_there_is(sentence, question) or _asserts(sentence, question) else None


def _says_there_is(sentence: str, question: str) -> bool:
    """Returns whether `sentence` says that there is what `question` looks for, and not that there is something else."""
    if not re.match(r"\W*there(?: is| are|'s)\b", sentence) or " than " in sentence:  # "More" may deny "fewer".
        return False
    asked, said = (set(_content_words(text)) - _ABOUT_THE_IMAGE for text in (question, sentence))
    return not said or len(asked & said) >= _LEAST_SHARED * len(asked)


def _asserts(sentence: str, question: str) -> bool:
    """Returns whether `sentence` has all the content words of a yes-or-no question, in their order."""
    asked = _content_words(question)
    if question.lower().partition(" ")[0] not in _AUXILIARIES or len(asked) < 2:
        return False
    remaining = iter(_content_words(sentence))
    return all(word in remaining for word in asked)
