"""Reads answers that are whole sentences, which repeat the words of the question, and answers of yes or no."""

import re

from frism_jax.data.answers import YES_OR_NO, normalize_unicode
from frism_jax.evaluate.answers.sentences import declines, first_sentence, split_sentences

_AUXILIARIES = ("is", "are", "was", "were", "do", "does", "did", "can", "could", "will", "would", "has", "have", "had")
_FUNCTION_WORDS = {
    *_AUXILIARIES,
    *("a", "an", "the", "this", "that", "these", "those", "any", "there", "be", "of", "in", "to", "it"),
    *("what", "which", "who", "when", "where", "how", "many", "much"),
    "s",  # This is what an apostrophe splits off "it's".
}
_WORDS_ABOUT_THE_IMAGE = {"image", "picture", "photo", "visible", "present", "here", "one"}
"""These words of a question, or of "There is one here", do not say what is looked for."""
_MIN_WORD_OVERLAP = 0.7
"""A sentence restates a question if it has this fraction of the question's content words."""
_MIN_CONTENT_WORDS = 2
"""A question with fewer content words is too vague to be recognised in a reply."""

_WORD = re.compile(r"\w+")
"""Matches "dog" and "42"."""
_PLANNING = re.compile(
    r"\b(?:whether|to (?:find|determine|calculate|answer|solve)|need to|let's|let me)\b", re.IGNORECASE
)
"""Matches the "To find" of "To find how many dogs there are", which restates a question and does not answer it."""
_DOUBT = re.compile(r"\b(?:if|may|might|maybe|perhaps|unclear|false|untrue|unlikely|never|neither)\b")
"""Matches the "might" of "there might be a dog"."""
_CONCLUSION = re.compile(r"=|\b(?:therefore|thus|hence|so|finally|actually|wait|total|gives?|leaves?)\b", re.IGNORECASE)
"""Matches an equals sign, and the "So" of "So there are 4"."""
_YES_AND_NO = re.compile(r"\b(?:yes,? ?(?:or|and|/) ?(?:maybe )?no|no,? ?(?:or|and|/) ?(?:maybe )?yes)\b(?! [a-z])")
"""Matches "yes and no" and "yes/no", but not "yes, and no cat"."""
_YES_AND_NO_LISTED = re.compile(r"\(?[A-Z][.)] (?:yes\n\(?[A-Z][.)] no|no\n\(?[A-Z][.)] yes)\b", re.IGNORECASE)
"""Matches "(A) yes" with "(B) no" on the next line, which only copies out the options."""
_OPENS_WITH_YES_OR_NO = re.compile(r"[^a-z]*(?P<word>yes|no)\b(?! (?:idea|clue|way to)\b)")
"""Matches the start of "no dog is there", but not of "no idea"."""
_VERDICT = re.compile(
    r"\W{0,3}(?:(?:so|thus|therefore|hence),? |(?:it|this|that|the statement)(?: is|'s) )?(?P<word>yes|no|true|false)"
    r"(?:\W{0,3}$|,)",
    re.IGNORECASE | re.ASCII,
)
"""Matches "So yes.", "The statement is false" and the start of "No, it is red"."""
_VERDICT_INSIDE_SENTENCE = re.compile(r"\byes\b|(?<= is )(?:true|false)$")
"""Matches the last word of "i would say yes" and of "that claim is true"."""
_NEGATION = re.compile(r"\b(?:no|not|none|nope|nothing|nobody|zero)\b|n't\b")
"""Matches the "nothing" of "there is nothing" and the end of "isn't"."""
_OPENS_WITH_THERE_IS = re.compile(r"\W*there(?: is| are|'s)\b")
"""Matches the start of "there's a dog"."""


def question_sentence(prompt: str) -> str:
    """Returns the prompt's last sentence that ends with a question mark, without the mark, or an empty string."""
    before_question_mark = normalize_unicode(prompt).rpartition("?")[0]
    sentences = split_sentences(before_question_mark)
    return sentences[-1].removeprefix("Question: ") if sentences else ""


def _content_words(text: str) -> list[str]:
    """Returns the words in lower case and without a final s, so that "grows" is the question's "grow"."""
    return [word.removesuffix("s") for word in _WORD.findall(text.lower()) if word not in _FUNCTION_WORDS]


def restating_sentence(text: str, question: str) -> str | None:
    """Returns the last sentence that restates `question`, unless a calculation or a conclusion comes after it."""
    question_words = set(_content_words(question))
    if len(question_words) < _MIN_CONTENT_WORDS:
        return None
    for sentence in reversed(split_sentences(text)):
        common_words = question_words.intersection(_content_words(sentence))
        if len(common_words) >= _MIN_WORD_OVERLAP * len(question_words) and not _PLANNING.search(sentence):
            return sentence
        if is_concluding(sentence):
            return None
    return None


def is_concluding(text: str) -> bool:
    """Returns whether `text` calculates something or draws a conclusion."""
    return bool(_CONCLUSION.search(text))


def read_yes_or_no(text: str, question: str) -> str | None:
    """Returns "yes", "no", "yes or no" for a hedge, or None.

    The word that opens `text` counts, or else the word that is its last line, or else what its first sentence means.
    Failing those, later sentences that open with the word count if they agree.
    """
    opening = first_sentence(text)
    sentence = opening.lower()
    if _YES_AND_NO.search(sentence) or _YES_AND_NO_LISTED.match(text):
        return "yes or no"

    last_line = text.rpartition("\n")[2]
    for verdict in (_OPENS_WITH_YES_OR_NO.match(sentence), _VERDICT.match(sentence), _VERDICT.fullmatch(last_line)):
        if verdict:
            return YES_OR_NO[verdict["word"].lower()]

    opens_with_question = text.startswith("?", len(opening))  # A reply may only echo the question.
    if not opens_with_question:
        meaning = _meaning_of_sentence(sentence, question)
        if meaning is not None:
            return meaning

    later_verdicts = set()
    for later_sentence in split_sentences(text)[1:]:
        verdict = _VERDICT.match(later_sentence)
        if verdict and not _YES_AND_NO.search(later_sentence.lower()):
            later_verdicts.add(YES_OR_NO[verdict["word"].lower()])
    return later_verdicts.pop() if len(later_verdicts) == 1 else None


def _meaning_of_sentence(sentence: str, question: str) -> str | None:
    """Returns whether a sentence in lower case means "yes" or "no", or None.

    As in POPE, a negation is no. POPE's script takes anything else for yes. Here the sentence must say yes, or assert
    what `question` asks.
    """
    is_about_clarity = "not clear" in sentence and "clear" in _content_words(question)  # "Is the sky clear?"
    if (declines(sentence) and not is_about_clarity) or _PLANNING.search(sentence):
        return None
    if _NEGATION.search(sentence):
        return "no"
    verdict = _VERDICT_INSIDE_SENTENCE.search(sentence)
    if verdict:
        return YES_OR_NO[verdict[0]]
    if _DOUBT.search(sentence):
        return None
    if _confirms_presence(sentence, question) or _asserts_question(sentence, question):
        return "yes"
    return None


def _confirms_presence(sentence: str, question: str) -> bool:
    """Returns whether `sentence` says that there is what `question` looks for, and not that there is something else."""
    if not _OPENS_WITH_THERE_IS.match(sentence):
        return False
    if " than " in sentence:  # "There are more cats than dogs" has the words of "Are there fewer cats than dogs?".
        return False
    question_words = set(_content_words(question)) - _WORDS_ABOUT_THE_IMAGE
    sentence_words = set(_content_words(sentence)) - _WORDS_ABOUT_THE_IMAGE
    if not sentence_words:  # "There is one."
        return True
    return len(question_words & sentence_words) >= _MIN_WORD_OVERLAP * len(question_words)


def _asserts_question(sentence: str, question: str) -> bool:
    """Returns whether `sentence` has all the content words of a yes-or-no question, in their order."""
    question_words = _content_words(question)
    first_word = question.lower().partition(" ")[0]
    if first_word not in _AUXILIARIES or len(question_words) < _MIN_CONTENT_WORDS:
        return False
    # Each `in` consumes the iterator up to the word that it finds, which enforces the order.
    remaining_words = iter(_content_words(sentence))
    return all(word in remaining_words for word in question_words)
