"""Reads replies that were saved earlier, by `frism eval` or by another tool, and scores them without a model."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from conversion.errors import InputError, list_first
from frism_jax.data.fields import as_id, as_text, fields_of, first_of
from frism_jax.data.question import Question
from frism_jax.data.question_readers import read_ids
from frism_jax.data.rows import json_rows
from frism_jax.data.tables import check_no_spreadsheet_error, is_table, read_table
from frism_jax.evaluate.answers.markup import ends_in_thinking
from frism_jax.evaluate.answers.scoring import score_reply
from frism_jax.evaluate.metrics import Prediction
from frism_jax.recipes import Benchmark

_ID_FIELDS = ("id", "index", "question_id", "pid", "sample_index")
_REPLY_FIELDS = ("reply", "prediction", "response")
_SPELLINGS_OF_FALSE = ("no", "false", "0")
_ID_SUFFIX = re.compile(r"(?:/\d+)?(?:\+\d+)?$")
"""Matches the "/1+2" of "7/1+2": what a conversation's later question, and a rotation, add to the id of their row."""


class SavedReply(NamedTuple):
    """One row of a file of replies. `token_ids`, `stopped` and `opening` are as in `Prediction`."""

    origin: str
    """The file and the line, for error messages."""
    benchmark: str
    """Empty if the row names none."""
    id: str
    text: str
    token_ids: list[int] | None
    stopped: bool
    opening: str


def read_replies(path: Path) -> list[SavedReply]:
    """Returns the replies in JSON Lines with `id` and `reply`, or in a table with `index` and `prediction`."""
    if not path.is_file():
        raise InputError(f"There is no file '{path}'. Give --predictions a file of replies, such as predictions.jsonl.")
    rows = read_table(path, _REPLY_FIELDS) if is_table(path) else json_rows(path)
    replies = [_parse_reply(origin, record) for origin, record in rows]
    if not replies:
        raise InputError(f"{path} holds no replies. Check that it is the right file.")
    return replies


def _parse_reply(origin: str, record: Any) -> SavedReply:
    """Returns the reply in one row, or raises an `InputError` if the row lacks an id or a text."""
    fields = fields_of(origin, record) if isinstance(record, dict) else {}
    reply_field = next((name for name in _REPLY_FIELDS if name in fields), None)
    # VLMEvalKit's tables may have both an `id` and an `index`, and there the index names a row.
    id_fields = ("index", *_ID_FIELDS) if reply_field == "prediction" else _ID_FIELDS
    reply_id = as_id(first_of(fields, id_fields))
    if reply_field is None or not reply_id:
        missing_field = "reply" if reply_field is None else "id"
        raise InputError(f'{origin}: no "{missing_field}". Write each row like {{"id": 7, "reply": "It is 42."}}.')

    reply = fields[reply_field]
    if isinstance(reply, list | dict):
        raise InputError(f'{origin}: "{reply_field}" is not text. Give one reply for each question.')
    check_no_spreadsheet_error(origin, reply)
    text = reply if isinstance(reply, str) else as_text(reply)  # `as_text` would strip a string's white space.
    opening = as_text(fields.get("opening"))
    token_ids = fields.get("token_ids")
    return SavedReply(
        origin,
        benchmark=as_text(fields.get("benchmark")),
        id=reply_id,
        text=text,
        token_ids=token_ids if isinstance(token_ids, list) else None,
        stopped=_has_stopped(as_text(fields.get("stopped")), opening + text),
        opening=opening,
    )


def _has_stopped(stopped_field: str, reply: str) -> bool:
    """Returns whether a reply ended by itself. If its row does not say, one that is still thinking was truncated."""
    if stopped_field:
        return stopped_field.lower() not in _SPELLINGS_OF_FALSE
    return not ends_in_thinking(reply) or "</answer>" in reply


def score_replies(
    path: Path,
    replies: Sequence[SavedReply],
    benchmark: Benchmark,
    questions: Sequence[Question],
    is_only_benchmark: bool,
) -> list[Prediction]:
    """Returns each of a benchmark's questions with its reply and score. Every question must have exactly one reply.

    `replies` are all those in the file `path`. If `is_only_benchmark`, they need not name their benchmark.
    """
    replies_by_id = _index_by_id(_replies_to_benchmark(path, replies, benchmark.name or "", is_only_benchmark))
    _check_question_ids_differ(questions)
    _check_replies_have_questions(replies_by_id, benchmark, questions)
    _check_questions_have_replies(path, replies_by_id, questions)

    predictions = []
    for question in questions:
        reply = replies_by_id[question.id]
        answer, score = score_reply(question, reply.opening + reply.text, reply.stopped)
        predictions.append(
            Prediction(question, reply.text, reply.token_ids, reply.stopped, answer, score, reply.opening)
        )
    return predictions


def _replies_to_benchmark(
    path: Path, replies: Sequence[SavedReply], name: str, is_only_benchmark: bool
) -> Sequence[SavedReply]:
    names_in_file = sorted({reply.benchmark for reply in replies})
    if is_only_benchmark and len(names_in_file) == 1:
        return replies
    if name not in names_in_file:
        listed_names = list_first(names_in_file) if any(names_in_file) else "no benchmark"
        raise InputError(
            f"{path} has no replies for the benchmark '{name}'. Its rows name {listed_names}. Score one benchmark at "
            'a time, or make each row\'s "benchmark" agree with the key name.'
        )
    return [reply for reply in replies if reply.benchmark == name]


def _index_by_id(replies: Sequence[SavedReply]) -> dict[str, SavedReply]:
    """Returns the replies by id, or raises an `InputError` if two share one."""
    replies_by_id: dict[str, SavedReply] = {}
    for reply in replies:
        if reply.id in replies_by_id:
            earlier = replies_by_id[reply.id]
            raise InputError(
                f"{reply.origin}: the id '{reply.id}' has a reply already ({earlier.origin}). Keep one of them."
            )
        replies_by_id[reply.id] = reply
    return replies_by_id


def _check_question_ids_differ(questions: Sequence[Question]) -> None:
    id_counts = collections.Counter(question.id for question in questions)
    for question in questions:
        if id_counts[question.id] > 1:
            raise InputError(
                f"{question.example.origin}: other questions also have the id '{question.id}', so replies cannot be "
                'matched to them. Give each question a different "id".'
            )


def _check_replies_have_questions(
    replies_by_id: Mapping[str, SavedReply], benchmark: Benchmark, questions: Sequence[Question]
) -> None:
    """Raises an `InputError` for a reply to no row of the data, which suggests that all ids are shifted."""
    known_ids = [question.id for question in questions]
    question_ids = set(known_ids)
    unmatched = [reply for reply in replies_by_id.values() if reply.id not in question_ids]
    if unmatched and (benchmark.limit or benchmark.data_split):  # Replies to the rows that are left out do no harm.
        row_ids = read_ids(benchmark)
        unmatched = [reply for reply in unmatched if row_ids.isdisjoint([reply.id, _ID_SUFFIX.sub("", reply.id)])]
        known_ids = sorted(row_ids, key=lambda row_id: (len(row_id), row_id))  # This puts "9" before "10".
    if unmatched:
        raise InputError(
            f"{unmatched[0].origin}: no question of {benchmark.data} has the id '{unmatched[0].id}' ({len(unmatched)} "
            f"of {len(replies_by_id)} replies have none). Its ids are {list_first(known_ids)}; rows without one are "
            "numbered from 0. Check that the files belong together."
        )


def _check_questions_have_replies(
    path: Path, replies_by_id: Mapping[str, SavedReply], questions: Sequence[Question]
) -> None:
    missing = [question for question in questions if question.id not in replies_by_id]
    if missing:
        raise InputError(
            f"{path} has no reply for {len(missing)} of {len(questions)} questions, such as the id '{missing[0].id}' "
            f'({missing[0].example.origin}). Add them, with "" where the model gave none. If the replies come from a '
            "run with --limit, pass the same limit."
        )
