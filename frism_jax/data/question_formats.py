"""Converts rows to `Question`s. It knows the field names and conventions of the common benchmarks."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion.errors import InputError
from frism_jax.cache import digest
from frism_jax.data.ambiguity import ChoiceRow, check_not_indices, resolve_decimal_marks
from frism_jax.data.answers import YES_OR_NO, is_math
from frism_jax.data.choices import (
    CHOICE_INSTRUCTION,
    LETTERS,
    choices_in_fields,
    choices_in_text,
    format_choices,
    right_letter,
)
from frism_jax.data.example import Example, check_text_length
from frism_jax.data.fields import (
    QUESTION_FIELDS,
    ParsedRow,
    as_id,
    as_list,
    as_text,
    dialogue_texts,
    first_of,
    system_prompt,
)
from frism_jax.data.image_fields import image_values, read_images
from frism_jax.data.images import Picture
from frism_jax.data.question import Question
from frism_jax.data.tables import TableRecord, check_no_spreadsheet_error
from frism_jax.recipes.keys import Benchmark, Kind

_ID_FIELDS = ("index", "id", "question_id", "pid", "sample_index")
_ANSWER_FIELDS = ("answers", "answer", "label")
_CATEGORY_FIELDS = ("category", "task", "subject", "subfield", "problem_version")
_SYNONYMS = {"question": QUESTION_FIELDS, "answer": _ANSWER_FIELDS, "id": _ID_FIELDS}
_IMAGE_COLUMN = re.compile(r"(decoded_)?images?(_\d)?")
_NAN_SPELLINGS = ("NaN", "nan")
"""How programs write a missing value in a table."""
_ROTATION_ID_STEP = 10**6
"""MMBench gives the k-th rotation of a question the question's index plus k times this."""
_MIN_VQA_ANSWERS = 5
"""This many answers or more are people's votes, as in VQA. Fewer are alternatives, each of which is right."""


def as_questions(
    rows: Sequence[ParsedRow], folder: Path | None, benchmark: Benchmark, need_images: bool = True
) -> list[Question]:
    """Returns one question for each row. For a conversation it is the first; `follow_up_questions` has the others.

    Args:
        folder: What image paths are relative to.
        need_images: Whether a missing image is an error. It is none where saved replies are scored.
    """
    rows = [row._replace(fields=_apply_field_names(row.fields, benchmark)) for row in rows]
    questions = []
    choice_rows = []
    for position, row in enumerate(rows):
        question = _as_question(row, position, _row_images(row, folder, need_images), benchmark)
        questions.append(question)
        if question.choices:
            written_answer = first_of(row.fields, ("answer_option", *_ANSWER_FIELDS))
            choice_rows.append(ChoiceRow(question, written_answer, is_from_table=isinstance(row.record, TableRecord)))
    check_not_indices(choice_rows)
    delimiter = next((row.record.delimiter for row in rows if isinstance(row.record, TableRecord)), None)
    return resolve_decimal_marks(questions, delimiter) if delimiter else questions


def follow_up_questions(first: Question, fields: Mapping[str, Any], benchmark: Benchmark) -> list[Question]:
    """Returns a conversation's questions after the first. Each has the earlier ones and their answers as history."""
    texts = [as_text(text) for text in dialogue_texts(fields)]
    exchanges = list(zip(texts[::2], texts[1::2], strict=False))
    questions = []
    for number, (text, answer) in enumerate(exchanges[1:], start=2):
        origin = f"{first.example.origin}, question {number}"
        row = ParsedRow(origin, record={}, fields={"question": text, "answer": answer})
        question = _as_question(row, position=0, images=(), benchmark=benchmark)
        history = tuple(exchanges[: number - 1])
        example = dataclasses.replace(first.example, question=question.example.question, origin=origin, history=history)
        questions.append(
            dataclasses.replace(
                question,
                example=example,
                id=f"{first.id}/{number}",
                unit=f"{first.unit}/{number}",
                category=first.category,
                group=first.group,
            )
        )
    return questions


def written_id(row: ParsedRow, benchmark: Benchmark) -> str:
    """Returns the id that the data gives a row, or an empty string."""
    return as_id(first_of(_apply_field_names(row.fields, benchmark), _ID_FIELDS))


def _apply_field_names(fields: dict[str, Any], benchmark: Benchmark) -> dict[str, Any]:
    """Applies the recipe key `fields`, which maps our names to the data's.

    A mapped name's synonyms are dropped, or one of them could be preferred to it.
    """
    for our_name, name_in_data in benchmark.fields:
        value = fields.get(name_in_data)
        synonyms = _SYNONYMS.get(our_name, ())
        fields = {name: content for name, content in fields.items() if name not in synonyms}
        fields[our_name] = value
    return fields


def _row_images(row: ParsedRow, folder: Path | None, need_images: bool) -> tuple[Picture, ...]:
    try:
        return read_images(row.origin, row.fields, folder)
    except InputError:
        if need_images:
            raise
    # Scoring only needs to know which questions share an image, so each image's name stands in for its content.
    return tuple(Picture(ascii(name).encode(), row.origin) for name in image_values(row.fields))


def _as_question(row: ParsedRow, position: int, images: tuple[Picture, ...], benchmark: Benchmark) -> Question:
    """Returns the question of the row at `position`, counted from 0. A row that cannot be scored is refused."""
    origin, record, fields = row
    text = _question_text(origin, fields, has_images=bool(images))
    answers = _answers(origin, fields)
    check_text_length(origin, text, *answers)
    choices, are_in_text = _find_choices(fields, text, answers)
    _check_cells(row, text, answers, choices)

    kind = benchmark.kind or _infer_kind(answers, choices)
    _check_answers_suit_kind(origin, answers, kind)
    if kind == "choice":
        answers = (right_letter(origin, fields, answers, choices),)

    text = _with_hint(text, fields)
    lists_choices = kind == "choice" and not benchmark.hide_choices and not are_in_text
    prompt = _prompt(text, choices if lists_choices else (), benchmark.instruction)

    row_id = as_id(first_of(fields, _ID_FIELDS))
    rotation_key = _rotation_key(fields, row_id, text, choices) if benchmark.circular else None
    source = f"{benchmark.name}/{benchmark.data}/{benchmark.data_config}/{benchmark.data_split}"
    group = as_text(fields.get("group"))
    return Question(
        example=Example(prompt, images, origin=origin, system=system_prompt(origin, fields)),
        id=row_id or str(position),
        kind=kind,
        answers=answers,
        choices=choices if kind == "choice" else (),
        lettered=not benchmark.hide_choices,
        precision=_precision(fields),
        category=_category(fields),
        group=f"{benchmark.name}/group/{group}" if group else None,
        unit=f"{source}/{rotation_key or position}",
        columns={name: value for name, value in record.items() if not _is_image_column(name, value)},
    )


def _question_text(origin: str, fields: Mapping[str, Any], has_images: bool) -> str:
    """Returns the row's question. The field `question` may be empty if there is an image, which then poses it."""
    text = first_of(fields, QUESTION_FIELDS)
    if isinstance(text, str):
        return text.strip()
    if text is None and has_images and "question" in fields:
        return ""
    raise InputError(f'{origin}: no "question" text among the fields {", ".join(fields)}. Add one.')


def _answers(origin: str, fields: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the row's answers as text. They may be one value, a list, or VQA's list of {"answer": ...}."""
    value = first_of(fields, _ANSWER_FIELDS)
    items = as_list(value)
    if isinstance(value, str) and not all(isinstance(item, str | dict) for item in items):
        items = [value]  # A text that spells a list of numbers is itself the answer.
    items = [item.get("answer") if isinstance(item, dict) else item for item in items]
    if any(isinstance(item, float) and not math.isfinite(item) for item in items):
        raise InputError(f"{origin}: an answer is NaN or infinite. Put its value there, or its text in quotes.")
    answers = tuple(as_text(item) for item in items)
    if any(answers):
        return answers
    if any(name in fields for name in _ANSWER_FIELDS):
        raise InputError(f'{origin}: the "answer" is empty or NaN. Scoring needs one in every row.')
    raise InputError(f'{origin}: no "answer" among the fields {", ".join(fields)}. Scoring needs one in every row.')


def _find_choices(fields: Mapping[str, Any], text: str, answers: Sequence[str]) -> tuple[tuple[str, ...], bool]:
    """Returns the row's options, if it has any, and whether the model needs no list of them besides `text`."""
    listed = choices_in_fields(fields, answers[0])
    if listed:
        are_in_text = len(choices_in_text(text)) >= len(listed) and all(option in text for option in listed)
        return listed, are_in_text
    is_letter = len(answers) == 1 and answers[0] in tuple(LETTERS)
    if not is_letter:
        return (), True
    choices = choices_in_text(text)
    if not choices:  # MathVerse's Vision Only rows have their options in the image, and in this field for the judge.
        choices = choices_in_text(as_text(fields.get("question_for_eval")))
    return choices, True


def _check_cells(row: ParsedRow, text: str, answers: Sequence[str], choices: Sequence[str]) -> None:
    """Refuses what a spreadsheet or pandas has written in place of a value."""
    for cell in (text, *answers, *choices, row.fields.get("hint")):
        check_no_spreadsheet_error(row.origin, cell)
    is_nan_cell = isinstance(row.record, TableRecord) and first_of(row.fields, _ANSWER_FIELDS) in _NAN_SPELLINGS
    if is_nan_cell and answers[0] not in choices:
        raise InputError(
            f"{row.origin}: the answer is NaN. Put its value there, or for that text write ['{answers[0]}']."
        )


def _infer_kind(answers: Sequence[str], choices: Sequence[str]) -> Kind:
    if choices:
        return "choice"
    if len(answers) >= _MIN_VQA_ANSWERS:
        return "vqa"
    if answers[0].lower() in YES_OR_NO:
        return "yes_no"
    return "math" if is_math(answers[0]) else "text"


def _check_answers_suit_kind(origin: str, answers: Sequence[str], kind: Kind) -> None:
    if kind == "vqa" and len(answers) < _MIN_VQA_ANSWERS:
        raise InputError(
            f"{origin}: VQA accuracy needs {_MIN_VQA_ANSWERS} answers or more. Add them, or leave out kind."
        )
    if kind == "yes_no" and answers[0].lower() not in YES_OR_NO:
        raise InputError(f"{origin}: the answer '{answers[0]}' is neither yes nor no. Mend it, or leave out kind.")


def _with_hint(text: str, fields: Mapping[str, Any]) -> str:
    hint = as_text(fields.get("hint"))
    if hint in ("", "nan"):
        return text
    return f"Hint: {hint}\nQuestion: {text}"


def _prompt(text: str, choices_to_list: Sequence[str], instruction: str | None) -> str:
    """Joins the question, its options and the instruction. By default only listed options get an instruction."""
    if instruction is None:
        instruction = CHOICE_INSTRUCTION if choices_to_list else ""
    parts = [text, format_choices(choices_to_list), instruction]
    return "\n".join(part for part in parts if part)


def _rotation_key(fields: Mapping[str, Any], row_id: str, text: str, choices: Sequence[str]) -> str | None:
    """Returns a key that is the same for the rotations of one question, where the data has a row for each.

    VLMEvalKit links them by `g_index`, and MMBench by its numbering. Returns None for a row that has neither.
    """
    group_index = as_text(fields.get("g_index"))
    if group_index:
        return group_index
    if re.fullmatch(r"\d{1,18}", row_id):
        return digest(int(row_id) % _ROTATION_ID_STEP, text, sorted(choices))
    return None


def _precision(fields: Mapping[str, Any]) -> int | None:
    """Returns MathVista's field `precision`, which pandas may have written as 2.0."""
    text = as_text(fields.get("precision"))
    return int(float(text)) if re.fullmatch(r"\d{1,2}(\.0*)?", text) else None


def _category(fields: Mapping[str, Any]) -> str | None:
    category = first_of(fields, _CATEGORY_FIELDS)
    if category is None and isinstance(fields.get("metadata"), dict):  # MathVista has it there.
        category = first_of(fields["metadata"], ("task", *_CATEGORY_FIELDS))
    return as_text(category) or None


def _is_image_column(name: Any, value: Any) -> bool:
    """Returns whether a column has an image's name or, as rows in memory may under any name, an image's bytes."""
    items = value if isinstance(value, list) else [value]
    return bool(_IMAGE_COLUMN.fullmatch(str(name).lower())) or any(isinstance(item, bytes) for item in items)
