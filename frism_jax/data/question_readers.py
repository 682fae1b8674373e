"""Reads a benchmark: its questions, their groups, a random subset of them, and rotations of their options."""

import collections
import dataclasses
import math
import random
import statistics
from collections.abc import Sequence
from pathlib import Path

from conversion import storage
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.ambiguity import resolve_date_order
from frism_jax.data.choices import LETTERS, format_choices
from frism_jax.data.example import check_images
from frism_jax.data.fields import QUESTION_FIELDS, ParsedRow, Row, first_of, parse_rows
from frism_jax.data.question import Question
from frism_jax.data.question_formats import as_questions, follow_up_questions, written_id
from frism_jax.data.readers import read_rows
from frism_jax.data.rows import ALL_ROWS
from frism_jax.recipes.keys import Benchmark


def read_questions(benchmark: Benchmark, need_images: bool = True) -> list[Question]:
    """Returns every question, or `benchmark.limit` of them drawn at random. A row that cannot be scored is refused.

    Args:
        need_images: False where saved replies are scored. An image that is not at hand is then known by its name.
    """
    all_rows, folder = _read_benchmark_rows(benchmark)
    if benchmark.images:
        folder = storage.as_path(benchmark.images)
    rows = parse_rows(all_rows, benchmark.data_split if folder else None, benchmark.data or "")
    _check_mapped_fields_exist(rows, benchmark)

    questions = []
    for row, first in zip(rows, as_questions(rows, folder, benchmark, need_images), strict=True):
        questions += [first, *follow_up_questions(first, row.fields, benchmark)]
    _warn_of_empty_right_options(questions)
    questions = resolve_date_order(questions)
    if need_images:
        _warn_of_missing_text(rows, benchmark)
        _warn_of_missing_images(questions, benchmark)

    if benchmark.group_size:
        questions = _group_by_image(questions)
    group_size = _common_group_size(questions, benchmark.group_size)
    if benchmark.limit:
        questions = _sample(questions, benchmark.limit, group_size)
    if need_images:
        check_images([question.example for question in questions])
    return _with_rotations(questions) if benchmark.circular else questions


def read_ids(benchmark: Benchmark) -> set[str]:
    """Returns the id of every row of the data, whatever `benchmark.limit` draws.

    A row without an id gets its position within `data_split`, so such rows of other splits have none.
    """
    data = benchmark.data or ""
    rows, folder = _read_benchmark_rows(benchmark)
    rows_of_split = parse_rows(rows, benchmark.data_split if folder else None, data)
    ids = {written_id(row, benchmark) or str(position) for position, row in enumerate(rows_of_split)}
    ids |= {written_id(row, benchmark) for row in parse_rows(rows, None, data)}
    return ids - {""}


def _read_benchmark_rows(benchmark: Benchmark) -> tuple[list[Row], Path | None]:
    question_column = dict(benchmark.fields).get("question")
    return read_rows(benchmark.data or "", ALL_ROWS, benchmark.data_config, benchmark.data_split, question_column)


def _check_mapped_fields_exist(rows: Sequence[ParsedRow], benchmark: Benchmark) -> None:
    for name in dict(benchmark.fields).values():
        if not any(name in row.fields for row in rows):
            raise InputError(f"{benchmark.data} has no field '{name}', only {', '.join(rows[0].fields)}. Check fields.")


def _warn_of_empty_right_options(questions: Sequence[Question]) -> None:
    for question in questions:
        if question.has_empty_right_option:
            origin = question.example.origin
            progress.warn(f"{origin}: the right option, {question.answers[0]}, is empty. Restore its text.")


def _warn_of_missing_text(rows: Sequence[ParsedRow], benchmark: Benchmark) -> None:
    names = (*QUESTION_FIELDS, *dict(benchmark.fields).values())
    origins = [row.origin for row in rows if not first_of(row.fields, names)]
    if origins:
        progress.warn(
            f"{len(origins)} rows have an image and no question, such as {origins[0]}. They are asked as they are."
        )


def _warn_of_missing_images(questions: Sequence[Question], benchmark: Benchmark) -> None:
    origins = [question.example.origin for question in questions if not question.example.images]
    if len(origins) == len(questions):
        progress.warn(
            f'No row of {benchmark.data} has an image. If they should, call the field "image", or set fields.'
        )
    elif origins:
        progress.warn(f"{len(origins)} rows have no image, such as {origins[0]}. They are asked without one.")


def _group_by_image(questions: Sequence[Question]) -> list[Question]:
    """Puts each question that has no group into the group of its images."""
    return [
        question if question.group else dataclasses.replace(question, group=question.example.group)
        for question in questions
    ]


def _common_group_size(questions: Sequence[Question], required_size: int | None) -> int:
    """Returns the number of questions that every group has, counting rotations once, or 1 if there is no such number.

    Groups of unequal sizes get a warning, or an InputError if the user has set `required_size`.
    """
    origins_by_group: dict[str | None, dict[str, str]] = collections.defaultdict(dict)
    for question in questions:
        origins_by_group[question.group].setdefault(question.unit, question.example.origin)
    groups = {name: list(origin_by_unit.values()) for name, origin_by_unit in origins_by_group.items()}
    if None in groups:
        if len(groups) > 1:
            progress.warn(f'{groups[None][0]}: no "group", which other rows have. So there are no scores by group.')
        return 1

    size = required_size or statistics.mode(map(len, groups.values()))
    irregular = [origins for origins in groups.values() if len(origins) != size]
    if not irregular:
        return size
    origins = irregular[0]
    fault = (
        f"{origins[0]}: its group has {len(origins)} questions, not {size} "
        f"({len(irregular)} of {len(groups)} groups differ)."
    )
    if required_size:
        raise InputError(f"{fault} Complete or remove them, or change group_size.")
    progress.warn(f"{fault} So there are no scores by group.")
    return 1


def _sample(questions: list[Question], limit: int, group_size: int) -> list[Question]:
    """Returns `limit` random questions, rounded up to whole groups, in their original order.

    The seed is fixed, so that every model is asked the same questions. The rotations of a question stay together.
    """
    keys = [question.group if group_size > 1 else question.unit for question in questions]
    distinct_keys = list(dict.fromkeys(keys))
    count = math.ceil(limit / group_size)
    if count >= len(distinct_keys):
        return questions
    drawn = set(random.Random(0).sample(distinct_keys, count))
    return [question for question, key in zip(questions, keys, strict=True) if key in drawn]


def _with_rotations(questions: Sequence[Question]) -> list[Question]:
    """Adds the rotations of circular evaluation after each question for which the data does not already have some."""
    rows_per_unit = collections.Counter(question.unit for question in questions)
    expanded = []
    for question in questions:
        expanded.append(question)
        if rows_per_unit[question.unit] == 1:
            expanded += _rotations(question)
    return expanded


def _rotations(question: Question) -> list[Question]:
    """Returns copies of the question in which every option has moved on by one letter, by two, and so on."""
    choices = question.choices
    prompt = question.example.question
    if not choices or format_choices(choices) not in prompt:
        raise InputError(f"{question.example.origin}: circular needs choices in a field or in columns A, B...")
    right_index = LETTERS.index(question.answers[0])
    rotations = []
    for shift in range(1, len(choices)):
        rotated = choices[-shift:] + choices[:-shift]
        rotated_prompt = prompt.replace(format_choices(choices), format_choices(rotated))
        rotations.append(
            dataclasses.replace(
                question,
                example=dataclasses.replace(question.example, question=rotated_prompt),
                id=f"{question.id}+{shift}",
                answers=(LETTERS[(right_index + shift) % len(choices)],),
                choices=rotated,
                columns=None,
            )
        )
    return rotations
