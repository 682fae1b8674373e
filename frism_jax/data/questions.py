"""Examples with what it takes to score them, from the records of any benchmark."""

import collections
import dataclasses
import math
import random
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion import storage
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.cache import digest
from frism_jax.data.ambiguity import check_not_indices, with_dates_settled, with_decimal_marks_settled
from frism_jax.data.answers import YES_OR_NO, is_math
from frism_jax.data.choices import LETTERS, given_choices, inline_choices, listing, right_letter
from frism_jax.data.example import Example, check_images, check_text_length
from frism_jax.data.fields import (
    QUESTION_FIELDS,
    as_id,
    as_list,
    as_text,
    dialogue_texts,
    first_of,
    parse_rows,
    system_prompt,
)
from frism_jax.data.image_fields import image_values, read_images
from frism_jax.data.images import Picture
from frism_jax.data.readers import read_rows
from frism_jax.data.tables import TableRecord, check_no_error
from frism_jax.recipes.keys import Benchmark, Kind

CHOOSE = "Answer with the option's letter from the given choices directly."
_ID_FIELDS = ("index", "id", "question_id", "pid", "sample_index")
_ANSWER_FIELDS = ("answers", "answer", "label")
_CATEGORY_FIELDS = ("category", "task", "subject", "subfield", "problem_version")
_NAN = ("NaN", "nan")
"""How programs write a missing value in a table."""
_ROTATION_STEP = 10**6
"""MMBench numbers the k-th rotation of a question with its index plus k of these."""
_LEAST_VOTES = 5
"""So many answers are people's votes. Fewer are alternatives."""

Record = tuple[str, Any, dict[str, Any]]
"""Where a row stands, the row as it was read, and its fields under lower-case names."""


@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    example: Example
    """Its `question` is the whole text that the model is given."""
    id: str
    kind: Kind
    answers: tuple[str, ...]
    """For a choice, the right letter."""
    choices: tuple[str, ...] = ()
    lettered: bool = True
    """Whether the model is shown the choices under their letters."""
    precision: int | None = None
    category: str | None = None
    group: str | None = None
    unit: str = ""
    """Rotations of one question share this, and count as one."""
    columns: Mapping[str, Any] | None = None
    """The record less its images. None for a rotation that we made."""

    @property
    def keys(self) -> list[str]:
        """Questions that share one of these are not independent."""
        return [*self.example.keys, self.unit, *filter(None, [self.group])]


def read_questions(benchmark: Benchmark, need_images: bool = True) -> list[Question]:
    """Returns every question, or `limit` of them drawn at random. A row that cannot be scored is refused by name.

    Args:
        need_images: False where saved replies are scored. An image that is not at hand is then known by its name.
    """
    data, names = benchmark.data or "", dict(benchmark.fields)
    rows, folder = read_rows(data, 1 << 62, benchmark.data_config, benchmark.data_split, names.get("question"))
    folder = storage.as_path(benchmark.images) if benchmark.images else folder
    records = parse_rows(rows, benchmark.data_split if folder else None, data)
    for theirs in names.values():
        if not any(theirs in fields for *_, fields in records):
            raise InputError(f"{data} has no field '{theirs}', only {', '.join(records[0][2])}. Check fields.")
    questions = []
    for first, (*_, fields) in zip(as_questions(records, folder, benchmark, need_images), records, strict=True):
        questions += [first, *_later_questions(first, fields, benchmark)]
    for question in filter(has_empty_right_option, questions):
        progress.warn(
            f"{question.example.origin}: the right option, {question.answers[0]}, is empty. Restore its text."
        )
    questions = with_dates_settled(questions)
    if need_images:
        _warn_of_missing_parts(records, questions, benchmark)
    questions, size = _grouped(questions, benchmark)
    names_of = [q.group if size > 1 else q.unit for q in questions]
    if benchmark.limit and (wanted := -(-benchmark.limit // size)) < len(units := list(dict.fromkeys(names_of))):
        drawn = set(random.Random(0).sample(units, wanted))
        questions = [question for question, name in zip(questions, names_of, strict=True) if name in drawn]
    if need_images:
        check_images([question.example for question in questions])
    if not benchmark.circular:
        return questions
    given = collections.Counter(question.unit for question in questions)
    return [turned for q in questions for turned in (_rotations(q) if given[q.unit] == 1 else [q])]


def read_ids(benchmark: Benchmark) -> set[str]:
    """Returns the id of every row of the data, whatever `limit` draws.

    Rows without an id are numbered within `data_split`, so those of other splits have none.
    """
    data, names = benchmark.data or "", dict(benchmark.fields)
    rows, folder = read_rows(data, 1 << 62, benchmark.data_config, benchmark.data_split, names.get("question"))

    def given_ids(split: str | None) -> list[str]:
        return [
            as_id(first_of(_renamed(fields, benchmark), _ID_FIELDS)) for *_, fields in parse_rows(rows, split, data)
        ]

    asked = given_ids(benchmark.data_split if folder else None)
    return {row_id or str(number) for number, row_id in enumerate(asked)} | set(filter(None, given_ids(None)))


def has_empty_right_option(question: Question) -> bool:
    """Returns whether the right option has lost its text, as "None" does in a table that passed through pandas."""
    return bool(question.choices) and not question.choices[LETTERS.index(question.answers[0])]


def _warn_of_missing_parts(records: Sequence[Record], questions: Sequence[Question], benchmark: Benchmark) -> None:
    question_fields = (*QUESTION_FIELDS, *dict(benchmark.fields).values())
    unasked = [origin for origin, _, fields in records if not first_of(fields, question_fields)]
    if unasked:
        progress.warn(
            f"{len(unasked)} rows have an image and no question, such as {unasked[0]}. They are asked as they are."
        )
    text_only = [question.example.origin for question in questions if not question.example.images]
    if len(text_only) == len(questions):
        progress.warn(
            f'No row of {benchmark.data} has an image. If they should, call the field "image", or set fields.'
        )
    elif text_only:
        progress.warn(f"{len(text_only)} rows have no image, such as {text_only[0]}. They are asked without one.")


def _later_questions(first: Question, fields: Mapping[str, Any], benchmark: Benchmark) -> list[Question]:
    """Returns a conversation's questions after the first. Each is asked after the earlier ones and their answers."""
    turns = [as_text(turn) for turn in dialogue_texts(fields)]
    pairs = list(zip(turns[::2], turns[1::2], strict=False))
    questions = []
    for number, (text, answer) in enumerate(pairs[1:], 2):
        origin = f"{first.example.origin}, question {number}"
        asked = _question(0, (origin, {}, {"question": text, "answer": answer}), None, benchmark, need_images=True)
        history = tuple(pairs[: number - 1])
        example = dataclasses.replace(first.example, question=asked.example.question, origin=origin, history=history)
        inherited: dict[str, Any] = {"category": first.category, "group": first.group, "example": example}
        questions.append(
            dataclasses.replace(asked, id=f"{first.id}/{number}", unit=f"{first.unit}/{number}", **inherited)
        )
    return questions


def _grouped(questions: list[Question], benchmark: Benchmark) -> tuple[list[Question], int]:
    """With `group_size`, rows without a group are grouped by image. Also gives the size, or 1 if groups differ."""
    if benchmark.group_size:
        questions = [q if q.group else dataclasses.replace(q, group=q.example.group) for q in questions]
    members: dict[str | None, dict[str, str]] = {}
    for question in questions:
        members.setdefault(question.group, {}).setdefault(question.unit, question.example.origin)
    if None in members:
        if len(members) > 1:
            origin = next(iter(members[None].values()))
            progress.warn(f'{origin}: no "group", which other rows have. So there are no scores by group.')
        return questions, 1
    size = benchmark.group_size or statistics.mode(map(len, members.values()))
    if not (odd := [list(origins.values()) for origins in members.values() if len(origins) != size]):
        return questions, size
    fault = (
        f"{odd[0][0]}: its group has {len(odd[0])} questions, not {size} ({len(odd)} of {len(members)} groups differ)."
    )
    if benchmark.group_size:
        raise InputError(f"{fault} Complete or remove them, or change group_size.")
    progress.warn(f"{fault} So there are no scores by group.")
    return questions, 1


def as_questions(
    records: Sequence[Record], folder: Path | None, benchmark: Benchmark, need_images: bool = True
) -> list[Question]:
    """Returns one question for each record. `folder` is what image paths are relative to."""
    records = [(origin, record, _renamed(fields, benchmark)) for origin, record, fields in records]
    questions = [_question(number, record, folder, benchmark, need_images) for number, record in enumerate(records)]
    check_not_indices(
        [
            (question, record, first_of(fields, ("answer_option", *_ANSWER_FIELDS)))
            for question, (_, record, fields) in zip(questions, records, strict=True)
            if question.choices
        ]
    )
    delimiter = next((record.delimiter for _, record, _ in records if isinstance(record, TableRecord)), None)
    return with_decimal_marks_settled(questions, delimiter) if delimiter else questions


def _renamed(fields: dict[str, Any], benchmark: Benchmark) -> dict[str, Any]:
    """Returns the fields under our names, where the key `fields` maps those to the data's."""
    for ours, theirs in benchmark.fields:
        rivals = {"question": QUESTION_FIELDS, "answer": _ANSWER_FIELDS, "id": _ID_FIELDS}.get(ours, ())
        fields = {key: value for key, value in fields.items() if key not in rivals} | {ours: fields.get(theirs)}
    return fields


def _pictures(origin: str, fields: Mapping[str, Any], folder: Path | None, need_images: bool) -> tuple[Picture, ...]:
    try:
        return read_images(origin, fields, folder)
    except InputError:
        if need_images:
            raise
    # Scoring only needs to know which questions share an image, and the names tell that.
    return tuple(Picture(ascii(name).encode(), origin) for name in image_values(fields))


def _question(number: int, row: Record, folder: Path | None, benchmark: Benchmark, need_images: bool) -> Question:
    origin, record, fields = row
    images, text = _pictures(origin, fields, folder, need_images), first_of(fields, QUESTION_FIELDS)
    if not isinstance(text, str) and not (images and "question" in fields and text is None):
        raise InputError(f'{origin}: no "question" text among the fields {", ".join(fields)}. Add one.')
    text, answers = (text or "").strip(), _answers(origin, fields)
    check_text_length(origin, text, *answers)
    given, is_letter = given_choices(fields, answers[0]), len(answers) == 1 and answers[0] in tuple(LETTERS)
    inline = inline_choices(text) if is_letter or given else ()
    # MathVerse's Vision Only rows have their options in the image, and in this field for the judge.
    choices = given or inline or (inline_choices(as_text(fields.get("question_for_eval"))) if is_letter else ())
    for cell in (text, *answers, *choices, fields.get("hint")):
        check_no_error(origin, cell)
    if isinstance(record, TableRecord) and first_of(fields, _ANSWER_FIELDS) in _NAN and answers[0] not in choices:
        raise InputError(f"{origin}: the answer is NaN. Put its value there, or for that text write ['{answers[0]}'].")
    kind = benchmark.kind or ("choice" if choices else _kind(answers))
    if kind == "choice":
        answers = (right_letter(origin, fields, answers, choices),)
    elif kind == "vqa" and len(answers) < _LEAST_VOTES:
        raise InputError(f"{origin}: VQA accuracy needs {_LEAST_VOTES} answers or more. Add them, or leave out kind.")
    elif kind == "yes_no" and answers[0].lower() not in YES_OR_NO:
        raise InputError(f"{origin}: the answer '{answers[0]}' is neither yes nor no. Mend it, or leave out kind.")
    is_shown = len(inline) >= len(given) and all(option in text for option in given)
    is_listed = kind == "choice" and not benchmark.hide_choices and not is_shown
    if (hint := as_text(fields.get("hint"))) and hint != "nan":
        text = f"Hint: {hint}\nQuestion: {text}"
    instruction = benchmark.instruction
    if instruction is None:
        instruction = CHOOSE if is_listed else ""
    prompt = "\n".join(filter(None, [text, listing(choices) if is_listed else "", instruction]))

    row_id = as_id(first_of(fields, _ID_FIELDS))
    is_numbered = re.fullmatch(r"\d{1,18}", row_id)
    first = digest(int(row_id) % _ROTATION_STEP, text, sorted(choices)) if is_numbered else number
    unit = (as_text(fields.get("g_index")) or first) if benchmark.circular else number
    digits, category = as_text(fields.get("precision")), first_of(fields, _CATEGORY_FIELDS)
    if category is None and isinstance(fields.get("metadata"), dict):
        category = first_of(fields["metadata"], ("task", *_CATEGORY_FIELDS))
    return Question(
        Example(prompt, images, origin=origin, system=system_prompt(origin, fields)),
        row_id or str(number),
        kind,
        answers,
        choices if kind == "choice" else (),
        lettered=not benchmark.hide_choices,
        precision=int(float(digits)) if re.fullmatch(r"\d{1,2}(\.0*)?", digits) else None,
        category=as_text(category) or None,
        group=f"{benchmark.name}/group/{group}" if (group := as_text(fields.get("group"))) else None,
        unit=f"{benchmark.name}/{benchmark.data}/{benchmark.data_config}/{benchmark.data_split}/{unit}",
        columns={k: v for k, v in record.items() if not re.fullmatch(r"(decoded_)?images?(_\d)?", str(k).lower())},
    )


def _answers(origin: str, fields: Mapping[str, Any]) -> tuple[str, ...]:
    value = first_of(fields, _ANSWER_FIELDS)
    items = as_list(value)
    if isinstance(value, str) and not all(isinstance(item, str | dict) for item in items):
        items = [value]  # A text that spells a list of numbers is itself the answer.
    items = [item.get("answer") if isinstance(item, dict) else item for item in items]
    if any(isinstance(item, float) and not math.isfinite(item) for item in items):
        raise InputError(f"{origin}: an answer is NaN or infinite. Put its value there, or its text in quotes.")
    answers = tuple(as_text(item) for item in items)
    if not any(answers) and any(name in fields for name in _ANSWER_FIELDS):
        raise InputError(f'{origin}: the "answer" is empty or NaN. Scoring needs one in every row.')
    if not any(answers):
        raise InputError(f'{origin}: no "answer" among the fields {", ".join(fields)}. Scoring needs one in every row.')
    return answers


def _kind(answers: Sequence[str]) -> Kind:
    if len(answers) >= _LEAST_VOTES:
        return "vqa"
    if answers[0].lower() in YES_OR_NO:
        return "yes_no"
    return "math" if is_math(answers[0]) else "text"


def _rotations(question: Question) -> list[Question]:
    """The question, and copies with each option moved one, two... letters on."""
    choices, text = question.choices, question.example.question
    if not choices or listing(choices) not in text:
        raise InputError(f"{question.example.origin}: circular needs choices in a field or columns of their own.")
    turned = [question]
    for shift in range(1, len(choices)):
        moved, right = choices[-shift:] + choices[:-shift], (LETTERS.index(question.answers[0]) + shift) % len(choices)
        example = dataclasses.replace(question.example, question=text.replace(listing(choices), listing(moved)))
        changes: dict[str, Any] = {"choices": moved, "answers": (LETTERS[right],), "id": f"{question.id}+{shift}"}
        turned.append(dataclasses.replace(question, example=example, columns=None, **changes))
    return turned
