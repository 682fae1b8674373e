"""Scores one reply against its question's reference answers."""

import re
from typing import NamedTuple

from frism_jax.data.answers import YES_OR_NO, is_digit_pattern, normalize_unicode
from frism_jax.data.choices import LETTERS
from frism_jax.data.question import Question
from frism_jax.evaluate.answers.equivalence import is_case_sensitive, is_same_value
from frism_jax.evaluate.answers.extraction import AnswerSpan, find_answer_spans
from frism_jax.evaluate.answers.markup import after_thinking
from frism_jax.evaluate.answers.multiple_choice import read_chosen_option
from frism_jax.evaluate.answers.quantities import read_quantity, remove_units
from frism_jax.evaluate.answers.sentence_answers import question_sentence, read_yes_or_no
from frism_jax.evaluate.answers.sentences import first_sentence
from frism_jax.evaluate.answers.units import implied_factors_in
from frism_jax.evaluate.answers.vqa import vqa_accuracy
from frism_jax.evaluate.answers.words import find_single_date, is_same_spelling, is_same_text, states_answer

_DECIMAL = re.compile(r"-?\d*\.(?P<decimals>\d{1,15})")
"""Matches "0.33"."""
_FREE_FORM_KINDS = ("text", "math", "vqa")


class ReplyScore(NamedTuple):
    """The answer that was read from a reply, and its score from 0 to 1."""

    answer: str | None
    """None if the reply gave no answer, which scores 0."""
    score: float


def score_reply(question: Question, reply: str, stopped: bool) -> ReplyScore:
    """Returns the answer that `reply` gives, and its score from 0 to 1.

    The likeliest span of the reply that holds an answer of the question's kind is scored. A finished reply that spells
    a free-form reference answer is taken whole. A VQA answer scores by how many of the references give it.
    `stopped` says whether the reply ended with a stop token, and not at the limit.
    """
    spans = _spans_to_score(question, reply, stopped)
    result = ReplyScore(None, 0.0)
    for span in spans:
        span_score = _score_span(question, span)
        if span_score.answer is not None:
            result = span_score
            break

    if question.kind == "math" and result.answer is not None and result.score == 0:
        # In "\boxed{\frac{1}{3}}, so the answer is 0.33", the statement only rounds the box, so the box is scored.
        box = next((span for span in spans if span.is_boxed), None)
        if box is not None and _is_rounding_of(result.answer, box.text):
            return _score_span(question, box)
    return result


def _spans_to_score(question: Question, reply: str, stopped: bool) -> list[AnswerSpan]:
    """Returns the spans that may hold the answer. An exact match is taken whole, even if it looks like markup."""
    if stopped:
        for text in (reply, after_thinking(reply)):
            if _is_exact_match(question, text):
                return [AnswerSpan(text.strip(), is_stated=True)]
    return find_answer_spans(reply, stopped)


def _is_exact_match(question: Question, text: str) -> bool:
    """Returns whether `text` spells a reference answer of a free-form question."""
    if question.kind not in _FREE_FORM_KINDS:
        return False
    if question.kind == "math" and any(is_case_sensitive(reference) for reference in question.answers):
        return text.strip() in question.answers
    return any(is_same_spelling(text, reference) for reference in question.answers)


def _is_rounding_of(answer: str, exact_value: str) -> bool:
    """Returns whether `answer` only repeats `exact_value` as a decimal, as 0.33 does for a third."""
    decimal = _DECIMAL.fullmatch(answer)
    if decimal is None or answer == exact_value:
        return False
    return is_same_value(exact_value, answer, precision=len(decimal["decimals"]))


def _score_span(question: Question, span: AnswerSpan) -> ReplyScore:
    """Reads an answer of the question's kind from `span`, and scores it."""
    if question.kind == "vqa":
        votes = [normalize_unicode(vote) for vote in question.answers]
        return ReplyScore(span.text, vqa_accuracy(normalize_unicode(span.text), votes))
    may_be_cut_number = span.is_truncated and question.kind != "text"  # A truncated "42" may be the start of 420.
    if not may_be_cut_number and _is_exact_match(question, span.text):
        return ReplyScore(span.text, 1.0)
    if question.kind == "text":
        return _score_text(question, span)
    if question.kind == "choice":
        return _score_choice(question, span)
    if question.kind == "math":
        return _score_math(question, span)
    return _score_yes_or_no(question, span)


def _score_text(question: Question, span: AnswerSpan) -> ReplyScore:
    """Scores the whole span, or its first sentence, or a date or a range inside it, by comparing words."""
    if any(is_same_text(span.text, reference) for reference in question.answers):
        return ReplyScore(span.text, 1.0)
    sentence = first_sentence(span.text)
    if any(states_answer(sentence, reference) for reference in question.answers):
        return ReplyScore(sentence, 1.0)

    digit_patterns = [reference for reference in question.answers if _is_date_or_digit_pattern(reference)]
    if digit_patterns:
        value = read_quantity(span, question_sentence(question.example.question))
        spellings: list[str | None] = [value, remove_units(value)] if value else []
        spellings.append(find_single_date(sentence))
        for spelling in spellings:
            if spelling and any(is_same_text(spelling, reference) for reference in digit_patterns):
                return ReplyScore(spelling, 1.0)
    return ReplyScore(sentence, 0.0)


def _is_date_or_digit_pattern(reference: str) -> bool:
    """Returns whether `reference` is a range, time, phone number or date, which can be found inside a sentence."""
    return is_digit_pattern(normalize_unicode(reference)) or find_single_date(reference) == reference


def _score_choice(question: Question, span: AnswerSpan) -> ReplyScore:
    """Scores the chosen letter. Where two options have the correct text, either letter is correct."""
    letter = read_chosen_option(span, question.choices, question.lettered, question_sentence(question.example.question))
    if letter is None:
        return ReplyScore(None, 0.0)
    options = dict(zip(LETTERS, question.choices, strict=False))
    correct_letter = question.answers[0]
    has_correct_text = options[correct_letter] != "" and options.get(letter) == options[correct_letter]
    return ReplyScore(letter, float(letter == correct_letter or has_correct_text))


def _score_math(question: Question, span: AnswerSpan) -> ReplyScore:
    prompt = question.example.question
    value = read_quantity(span, question_sentence(prompt))
    if not value:
        return ReplyScore(value, 0.0)
    factors = implied_factors_in(prompt)
    is_correct = any(is_same_value(value, reference, question.precision, factors) for reference in question.answers)
    return ReplyScore(value, float(is_correct))


def _score_yes_or_no(question: Question, span: AnswerSpan) -> ReplyScore:
    answer = read_yes_or_no(span.text, question_sentence(question.example.question))
    return ReplyScore(answer, float(answer == YES_OR_NO[question.answers[0].lower()]))
