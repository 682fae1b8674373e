"""Reads training examples, which have answers: from LLaVA's conversations, or from questions as `frism eval` does."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conversion import storage
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.choices import LETTERS
from frism_jax.data.example import Example, check_images
from frism_jax.data.fields import (
    IMAGE_PLACEHOLDER,
    ParsedRow,
    as_text,
    parse_rows,
    system_prompt,
    without_image_placeholder,
)
from frism_jax.data.image_fields import read_images
from frism_jax.data.question import Question
from frism_jax.data.question_formats import as_questions
from frism_jax.data.readers import read_rows
from frism_jax.data.rows import ALL_ROWS
from frism_jax.data.tables import TableRecord
from frism_jax.recipes import Benchmark, TrainRecipe

_SPEAKERS = (("human", "user"), ("gpt", "assistant"))
"""The names of those who ask and of those who answer. LLaVA's name is the first of each."""
_LOGGED_TABLE_ROWS = 3


def read_training_examples(stage: TrainRecipe) -> list[Example]:
    """Returns one example for each answer in the stage's data. It has the turns before that answer as its history."""
    data = stage.data or ""
    all_rows, folder = read_rows(data, ALL_ROWS, stage.data_config, stage.data_split)
    rows = parse_rows(all_rows, stage.data_split if folder else None, data)
    if stage.images:
        folder = storage.as_path(stage.images)

    # The plain questions are converted together, because one row's answer can show how another's is to be read.
    question_rows = [row for row in rows if not _is_conversation(row)]
    questions = iter(as_questions(question_rows, folder, Benchmark(hide_choices=stage.hide_choices)))
    examples: list[Example] = []
    for row in rows:
        if _is_conversation(row):
            examples += _conversation_examples(row, folder)
        else:
            examples.append(_with_target_answer(next(questions), stage.hide_choices))

    if isinstance(rows[0].record, TableRecord):  # A comma outside quotes shifts cells, which only a person can see.
        for example in examples[:_LOGGED_TABLE_ROWS]:
            progress.log.info(
                "%s is read as %.100r, with the answer %.100r.", example.origin, example.question, example.answer
            )
    check_images(examples)
    return examples


def _is_conversation(row: ParsedRow) -> bool:
    return isinstance(row.fields.get("conversations"), list)


def _with_target_answer(question: Question, hide_choices: bool) -> Example:
    """Returns the question with the answer to train on: the most common one, or the right option's letter or text."""
    answer = statistics.mode(question.answers)
    if question.has_empty_right_option:
        raise InputError(f"{question.example.origin}: the right option, {answer}, is empty. Restore its text.")
    if question.choices and hide_choices:
        answer = question.choices[LETTERS.index(answer)]
    return dataclasses.replace(question.example, answer=answer)


def _conversation_examples(row: ParsedRow, folder: Path | None) -> list[Example]:
    """Returns one example for each answer of a LLaVA conversation."""
    images = read_images(row.origin, row.fields, folder)
    system = system_prompt(row.origin, row.fields)
    texts = _checked_turn_texts(row.origin, row.fields["conversations"])
    if not images and any(IMAGE_PLACEHOLDER in question for question in texts[::2]):
        raise InputError(f'{row.origin}: the text has <image>, but the row names none. Add its "image".')
    texts = [without_image_placeholder(text) for text in texts]
    exchanges = tuple(zip(texts[::2], texts[1::2], strict=True))
    return [
        Example(question, images, answer, f"{row.origin}, answer {index + 1}", history=exchanges[:index], system=system)
        for index, (question, answer) in enumerate(exchanges)
    ]


def _checked_turn_texts(origin: str, turns: Sequence[Any]) -> list[str]:
    """Returns the text of each turn but the system's. Questions and answers must alternate, and end with an answer."""
    dialogue = [turn for turn in turns if not (isinstance(turn, dict) and turn.get("from") == "system")]
    texts = []
    for index, turn in enumerate(dialogue):
        speakers = _SPEAKERS[index % 2]
        value = turn.get("value") if isinstance(turn, dict) and turn.get("from") in speakers else None
        if not isinstance(value, str | int | float) or not as_text(value):
            expected = f'{{"from": "{speakers[0]}", "value": "..."}}'
            raise InputError(f"{origin}: turn {index + 1} should be like {expected}. Mend it.")
        texts.append(str(value))
    if not texts or len(texts) % 2:
        raise InputError(f"{origin}: the conversation does not end with an answer. Add one, or drop its last turn.")
    return texts
