"""Finds the spans of a reply that may hold its answer. Nothing here sees the reference answer.

A cue is a phrase such as "The answer is", and a statement is what follows a cue, up to the end of its sentence.
"""

import re
from typing import NamedTuple

from frism_jax.data.answers import normalize_unicode
from frism_jax.evaluate.answers import markup
from frism_jax.evaluate.answers.latex import DISPLAY_MATH, Box, last_box
from frism_jax.evaluate.answers.sentences import FULL_STOP, first_sentence, unfinished_sentence

_CUE = re.compile(
    r"\b(?:(?:answer|(?:correct|right|best) (?:option letter|option|choice|letter|one))"
    r"(?: to (?:the|this|your) question)? ?(?:(?:is|(?:would|should|must|seems to|appears to) be)\b"
    r"(?:,? (?:therefore|thus|then|hence|(?:most )?likely|probably|clearly)\b,?)? ?:?|:)"
    r"|final answer(?=\n)|I (?:pick|choose)\b)"
    r"|(?:答案|正确选项)(?:应该?)?(?:[是为] ?:?| ?:)(?:选项)?|故选:?",
    re.IGNORECASE,
)
"""Matches "answer is", "Answer:", "correct option would be", "I pick" and "答案是"."""
_STATEMENT = re.compile(rf"(?!\n1\. |\s*not\b|\s*Step 1[:.])\s*(?P<answer>{DISPLAY_MATH}|\S.*?)(?:{FULL_STOP}|\n|$)")
"""Matches " 42 apples." after a cue, but not " not A" or the first step of a derivation."""
_COUNTERFACTUAL = re.compile(r"\b(?:if\b.{0,100}\b(?:were|was|had)|otherwise)\b", re.IGNORECASE)
"""Matches "if it were" and "otherwise"."""
_ANNOUNCES_STEPS = re.compile(r"\b(?:to|let's) (?:find|get|work out|calculate|determine) the answer:$", re.IGNORECASE)
"""Matches "Let's work out the answer:"."""
_EMPHATIC_CUE = re.compile(r"(?:(?i:final answer)|Answer|答案)(?: is)?\W{0,3}$")
"""Matches "final answer is" and "Answer:", but not a plain "answer is"."""
_OPENS_WITH_VALUE = re.compile(r"[-$€£(\[]*(?:\d|\\|[A-Z]\b(?! [a-z])|[A-Z] (?:because|since|or)\b)")
r"""Matches the start of "$42", "\frac{1}{2}", "(B)" and "B because", but not of "A pear"."""
_OPENS_WITH_DELIBERATION = re.compile(
    r"\W*(?:okay|alright|so|let me|let's|hmm|first|maybe|wait|(?:I|we) need)\b", re.IGNORECASE
)
"""Matches the start of "Okay, so I need to", which is thinking without a tag."""
_OR_OPENS_SENTENCE = re.compile(r"\.\sOr\b,?")
"""Matches the ". Or" of "It is 31. Or 32.", which is one hedge."""

_MAX_CLAUSE_LENGTH = 200
"""This many characters on each side of a cue are searched for words that qualify it."""
_MAX_STATEMENTS = 8
"""Only this many of a reply's last statements are read, which bounds the work on a reply that loops."""


class AnswerSpan(NamedTuple):
    """A part of a reply that may hold its answer."""

    text: str
    is_stated: bool
    """Whether the reply marks this as its answer, with a cue or a box. Otherwise it is running text."""
    is_truncated: bool = False
    """Whether the token limit cut off its end, so that only its start can be an answer."""
    is_boxed: bool = False


def find_answer_spans(reply: str, stopped: bool) -> list[AnswerSpan]:
    """Returns the spans that may hold the answer, the likeliest first. A reply that is still thinking has none.

    Boxes and statements come first, and of those the later before the earlier. The running text comes last. `stopped`
    says whether the reply ended with a stop token, and not at the token limit.

    >>> [span.text for span in find_answer_spans("<think>7?</think>The answer is **42**. Done", stopped=True)]
    ['42', 'The answer is 42. Done']
    """
    if not stopped and markup.ends_in_thinking(reply):
        return []
    text = markup.remove_special_tokens(markup.after_thinking(reply))
    enclosed = markup.enclosed_answer(text)
    if enclosed is not None:
        text = enclosed
        stopped = True  # The answer was closed, even if the reply was cut off later.
    text = markup.remove_markdown(normalize_unicode(text))
    text = _OR_OPENS_SENTENCE.sub(" or", text)

    box = last_box(text)
    if box is not None:
        return _spans_around_box(text, box, stopped)
    statements = _find_statements(text, stopped)
    is_empty = not text.replace("\\boxed{}", "").strip()
    is_still_thinking = not stopped and _OPENS_WITH_DELIBERATION.match(text)
    if is_empty or is_still_thinking:
        return statements
    return [*statements, AnswerSpan(text, is_stated=False, is_truncated=not stopped)]


def _spans_around_box(text: str, box: Box, stopped: bool) -> list[AnswerSpan]:
    """Returns the statements after the box, the box, the statements before it, and the running text after it."""
    before_box = text[: box.start]
    after_box = text[box.end :].strip()
    spans = _find_statements(after_box, stopped, follows_box=True)
    spans.append(AnswerSpan(box.content, is_stated=True, is_boxed=True))
    # A sentence that runs on into the box is unfinished here, as it would be at the token limit.
    spans += _find_statements(before_box, stopped=False)
    if after_box and stopped:
        spans.append(AnswerSpan(after_box, is_stated=False))
    return spans


def _find_statements(text: str, stopped: bool, follows_box: bool = False) -> list[AnswerSpan]:
    """Returns the statement after each cue, the last first. Unless `stopped`, its sentence must have ended."""
    spans = []
    for cue in reversed(list(_CUE.finditer(text))[-_MAX_STATEMENTS:]):
        statement = _STATEMENT.match(text, cue.end())
        if statement is None:
            continue
        has_closing_mark = statement.end() > statement.end("answer")
        if not stopped and not has_closing_mark:
            continue
        if _is_counterfactual(text, cue) or _is_first_step(text, cue, statement):
            continue
        if follows_box and _is_remark(text, cue, statement):
            continue
        spans.append(AnswerSpan(statement["answer"].strip(), is_stated=True))
    return spans


def _is_counterfactual(text: str, cue: re.Match[str]) -> bool:
    """Returns whether a statement is about another question, as "if it were red, the answer would be A" is."""
    if "would" not in cue[0]:
        return False
    before = unfinished_sentence(text[max(0, cue.start() - _MAX_CLAUSE_LENGTH) : cue.start()])
    after = first_sentence(text[cue.end() : cue.end() + _MAX_CLAUSE_LENGTH])
    return bool(_COUNTERFACTUAL.search(f"{before} {after}"))


def _is_first_step(text: str, cue: re.Match[str], statement: re.Match[str]) -> bool:
    """Returns whether a statement only starts a derivation, as the line after "Let's work out the answer:" does."""
    if not _ANNOUNCES_STEPS.search(text, max(0, cue.start() - _MAX_CLAUSE_LENGTH), cue.end()):
        return False
    return statement.end() < len(text) and not _OPENS_WITH_VALUE.match(statement["answer"])


def _is_remark(text: str, cue: re.Match[str], statement: re.Match[str]) -> bool:
    """Returns whether a statement only comments on an answer, as "the answer is clear" and "check the answer:" do."""
    if _EMPHATIC_CUE.search(text, max(0, cue.start() - len("final ")), cue.end()):
        return False
    return cue[0] == "answer:" or not _OPENS_WITH_VALUE.match(statement["answer"])
