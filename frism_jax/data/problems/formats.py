"""Converts a user's rows to `Problem`s. It adds the conventions of sets of math problems to those of benchmarks."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from conversion.errors import InputError
from frism_jax.cache import digest
from frism_jax.data.answers import normalize_unicode
from frism_jax.data.choices import LETTERS, choices_in_fields
from frism_jax.data.fields import QUESTION_FIELDS, ParsedRow, as_text, first_of
from frism_jax.data.image_fields import image_values, read_images
from frism_jax.data.images import Picture
from frism_jax.data.problems.problem import Problem
from frism_jax.data.question import Question
from frism_jax.data.question_formats import as_questions
from frism_jax.recipes.keys import Benchmark

_ANSWER_FIELDS = ("answers", "answer", "label")
_IMAGE_TEXT_FIELDS = ("image_text", "table")
_FINAL_ANSWER = re.compile(r"(?:^|\s)#### *(?P<answer>[^\s#].*)\Z")
"""Matches the "#### 18" that ends a worked solution in GSM8K."""
_WORD_OR_SIGN = re.compile(r"\w+|\S")
_WITHOUT_INSTRUCTION = Benchmark(instruction="")
"""A benchmark asks for an option's letter alone, which would keep the donor from showing its steps."""


class ProblemRow(NamedTuple):
    """A row, with what can be known of its problem without looking at the answer."""

    row: ParsedRow
    """The row, with its whole question under `question`."""
    key: str
    image_text: str
    """What the image shows, in words. A row may have this without an image."""
    context: str
    """Identifies the table or story that other problems may be about too. It is `key` if there is none."""
    story: str
    """The row's `Body`, without regard to case or spacing. It is empty if there is none."""


def as_problem_row(row: ParsedRow) -> ProblemRow:
    """Returns the row with its key. A row whose image the donor could not be told in words is refused."""
    fields = row.fields
    image_text = _image_text(row)
    story = as_text(fields.get("body"))  # SVAMP has the story apart from the question about it.
    question = first_of(fields, ("question", "problem", *QUESTION_FIELDS))
    if isinstance(question, str):
        fields = fields | {"question": f"{story} {question.strip()}".strip()}
    elif not (question is None and image_text and "question" in fields):  # An image may pose the whole problem.
        raise InputError(
            f'{row.origin}: no "question" or "problem" text among the fields {", ".join(fields)}. Add one.'
        )

    parts = (image_text, story, as_text(question), as_text(fields.get("hint")))
    options = sorted(map(_normalized, choices_in_fields(fields, LETTERS[0])))
    key = digest(_normalized(" ".join(parts)), options)
    context = _normalized(image_text or story)
    return ProblemRow(
        row._replace(fields=fields), key, image_text, digest(context) if context else key, _normalized(story)
    )


def read_image(problem_row: ProblemRow, folder: Path | None) -> Picture | None:
    """Returns the row's image, if it has one. `folder` is what its path is relative to."""
    images = read_images(problem_row.row.origin, problem_row.row.fields, folder)
    return images[0] if images else None


def as_problems(rows: Sequence[ProblemRow], images: Mapping[str, Picture]) -> dict[str, tuple[Problem, str | None]]:
    """Returns the problem and the category of each row, by key. `images` has the images of the rows, by key.

    The rows are converted together, because one row's answer can show how another's is to be read.
    """
    problems = {}
    for has_answer in (True, False):
        chosen = [row for row in rows if bool(as_text(first_of(row.row.fields, _ANSWER_FIELDS))) == has_answer]
        question_rows = [_as_question_row(row, images.get(row.key), has_answer) for row in chosen]
        for row, question in zip(chosen, as_questions(question_rows, None, _WITHOUT_INSTRUCTION), strict=True):
            problem = _as_problem(row, question)
            problems[row.key] = (problem if has_answer else _without_answer(problem), question.category)
    return problems


def _normalized(text: str) -> str:
    """Returns `text` in a form that does not depend on its case, its spacing or how Unicode spells it."""
    return " ".join(_WORD_OR_SIGN.findall(normalize_unicode(text).casefold()))


def _image_text(row: ParsedRow) -> str:
    """Returns the text form of the row's image, after TabMWP's `table_title` if there is one."""
    text = first_of(row.fields, _IMAGE_TEXT_FIELDS)
    if isinstance(text, list | dict | bytes | Path):
        raise InputError(f'{row.origin}: "image_text" or "table" is not text. Write it out as one string.')
    image_count = len(image_values(row.fields))
    if image_count > 1:
        raise InputError(f"{row.origin}: there are {image_count} images, and a problem can have one. Join them.")
    if image_count and not as_text(text):
        raise InputError(
            f'{row.origin}: there is an image but no "image_text", and the donor reads no images. '
            "Write out in that field what the image shows, or remove the row."
        )
    return f"{as_text(row.fields.get('table_title'))}\n{as_text(text)}".strip()


def _as_question_row(problem_row: ProblemRow, image: Picture | None, has_answer: bool) -> ParsedRow:
    """Returns the row as a benchmark would have it. That needs an answer, so the first option's letter stands in."""
    fields: dict[str, Any] = dict(problem_row.row.fields)
    if image:
        fields["decoded_image"] = image  # This field is read first, so the image is not fetched again.
    final_answer = _FINAL_ANSWER.search(as_text(fields.get("answer")))
    if final_answer:
        fields["answer"] = final_answer["answer"]
    if not has_answer:
        fields["answers"] = LETTERS[0]
    return problem_row.row._replace(fields=fields)


def _as_problem(row: ProblemRow, question: Question) -> Problem:
    prompt = question.example.question
    images = question.example.images
    return Problem(
        key=row.key,
        text=f"{row.image_text}\n{prompt}".strip(),
        answer=question.answers[0],
        figure=images[0] if images else None,
        question=prompt if images else "",
        scoring=question.kind,
        choices=question.choices,
        origin=row.row.origin,
        other_answers=question.answers[1:],
        precision=question.precision,
    )


def _without_answer(problem: Problem) -> Problem:
    return dataclasses.replace(problem, answer=None, scoring="choice" if problem.choices else "math")
