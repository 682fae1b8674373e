"""Scores one reply against its question's right answers."""

import re
from typing import NamedTuple

from frism_jax.data.answers import YES_OR_NO, canonical, is_code
from frism_jax.data.choices import LETTERS
from frism_jax.data.questions import Question
from frism_jax.evaluate.answers.equivalence import depends_on_case, is_same_value
from frism_jax.evaluate.answers.extraction import Candidate, candidates, first_sentence
from frism_jax.evaluate.answers.markup import after_thinking
from frism_jax.evaluate.answers.multiple_choice import chosen_option
from frism_jax.evaluate.answers.quantities import quantity, without_units
from frism_jax.evaluate.answers.sentence_answers import question_in, yes_or_no
from frism_jax.evaluate.answers.units import factors_in
from frism_jax.evaluate.answers.vqa import vqa_accuracy
from frism_jax.evaluate.answers.words import is_same_spelling, is_same_text, only_date, says


class ReplyScore(NamedTuple):
    answer: str | None
    """What was read from the reply. None if it gave no answer, which scores 0."""
    score: float


def score_reply(question: Question, reply: str, stopped: bool) -> ReplyScore:
    """Returns the answer that `reply` gives, and its score from 0 to 1.

    A reply that is a right answer, to the letter, is right. Otherwise the likeliest part of it that holds an answer of
    the question's kind is scored.

    Args:
        stopped: Whether the reply ended by itself, and not at a limit.
    """
    exact = [text.strip() for text in (reply, after_thinking(reply)) if stopped and _is_exact(question, text)]
    found = [Candidate(exact[0], is_stated=True)] if exact else candidates(reply, stopped)
    marks = (_mark(question, candidate) for candidate in found)
    first = next((result for result in marks if result.answer is not None), ReplyScore(None, 0.0))
    box = next((candidate for candidate in found if candidate.is_boxed), None)
    if box and question.kind == "math" and not first.score and _is_rounded_from(first.answer, box.text):
        return _mark(question, box)
    return first


def _is_rounded_from(answer: str | None, exact: str) -> bool:
    """Returns whether `answer` only repeats `exact` as a decimal, as 0.33 does for a third."""
    decimal = re.fullmatch(r"-?\d*\.(\d{1,15})", answer or "")
    return bool(decimal and decimal[0] != exact and is_same_value(exact, decimal[0], precision=len(decimal[1])))


def _is_exact(question: Question, text: str) -> bool:
    if question.kind == "math" and any(map(depends_on_case, question.answers)):
        return text.strip() in question.answers
    is_free_form = question.kind in ("text", "math", "vqa")
    return is_free_form and any(is_same_spelling(text, right) for right in question.answers)


def _mark(question: Question, candidate: Candidate) -> ReplyScore:
    if question.kind == "vqa":
        votes = [canonical(vote) for vote in question.answers]
        return ReplyScore(candidate.text, vqa_accuracy(canonical(candidate.text), votes))
    if _is_exact(question, candidate.text) and (question.kind == "text" or not candidate.is_cut):
        return ReplyScore(candidate.text, 1.0)
    asked = question_in(question.example.question)
    if question.kind == "text":
        return _mark_text(question, candidate, asked)
    if question.kind == "choice":
        return _mark_choice(question, candidate, asked)
    if question.kind == "math":
        return _mark_math(question, candidate, asked)
    word = yes_or_no(candidate.text, asked)
    return ReplyScore(word, float(word == YES_OR_NO[question.answers[0].lower()]))


def _mark_math(question: Question, candidate: Candidate, asked: str) -> ReplyScore:
    value = quantity(candidate, asked)
    implied = factors_in(question.example.question)
    is_right = value and any(is_same_value(value, right, question.precision, implied) for right in question.answers)
    return ReplyScore(value, float(bool(is_right)))


def _mark_text(question: Question, candidate: Candidate, asked: str) -> ReplyScore:
    if any(is_same_text(candidate.text, right) for right in question.answers):
        return ReplyScore(candidate.text, 1.0)
    sentence = first_sentence(candidate.text)
    if any(says(sentence, right) for right in question.answers):
        return ReplyScore(sentence, 1.0)
    codes = [right for right in question.answers if is_code(canonical(right)) or only_date(right) == right]
    value = (quantity(candidate, asked) if codes else None) or ""
    for spelling in filter(None, [value, without_units(value), only_date(sentence)]):
        if any(is_same_text(spelling, right) for right in codes):
            return ReplyScore(spelling, 1.0)
    return ReplyScore(sentence, 0.0)


def _mark_choice(question: Question, candidate: Candidate, asked: str) -> ReplyScore:
    letter = chosen_option(candidate, question.choices, question.lettered, asked)
    options = dict(zip(LETTERS, question.choices, strict=False))
    right = question.answers[0]
    repeats_right_option = bool(options[right]) and options.get(letter or "") == options[right]
    return ReplyScore(letter, float(letter == right or repeats_right_option))
