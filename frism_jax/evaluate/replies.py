"""Reads replies that were saved earlier, by `frism eval` or by another tool, and scores them without a model."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from conversion.errors import InputError, list_first
from frism_jax.data.questions import Question, read_ids
from frism_jax.data.readers import fields_of, first_of
from frism_jax.data.rows import as_id, as_text, json_rows
from frism_jax.data.tables import check_no_error, is_table, read_table
from frism_jax.evaluate.answers.markup import ends_in_thinking
from frism_jax.evaluate.metrics import Prediction
from frism_jax.evaluate.scoring import score_reply
from frism_jax.recipes import Benchmark

_ID_FIELDS = ("id", "index", "question_id", "pid", "sample_index")
_REPLY_FIELDS = ("reply", "prediction", "response")
_PART_OF_ROW = re.compile(r"(?:/\d+)?(?:\+\d+)?$")
"""What a conversation's later question, or a rotation, adds to the id of its row."""


class SavedReply(NamedTuple):
    """One row of a file of replies."""

    origin: str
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
    replies = [_saved_reply(origin, record) for origin, record in rows]
    if not replies:
        raise InputError(f"{path} holds no replies. Check that it is the right file.")
    return replies


def _saved_reply(origin: str, record: Any) -> SavedReply:
    fields = fields_of(origin, record) if isinstance(record, dict) else {}
    reply_field = next((name for name in _REPLY_FIELDS if name in fields), None)
    # VLMEvalKit's tables may have both, and there `index` is what names a row.
    reply_id = as_id(first_of(fields, ("index", *_ID_FIELDS) if reply_field == "prediction" else _ID_FIELDS))
    if not reply_field or not reply_id:
        raise InputError(
            f'{origin}: no "{"id" if reply_field else "reply"}". Write each row like {{"id": 7, "reply": "It is 42."}}.'
        )
    reply = fields[reply_field]
    if isinstance(reply, list | dict):
        raise InputError(f'{origin}: "{reply_field}" is not text. Give one reply for each question.')
    check_no_error(origin, reply)
    text, opening = reply if isinstance(reply, str) else as_text(reply), as_text(fields.get("opening"))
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


def _has_stopped(stated: str, reply: str) -> bool:
    """Returns whether a reply ended by itself. Unless its row says so, one that is still thinking was cut short."""
    if stated:
        return stated.lower() not in ("no", "false", "0")
    return not ends_in_thinking(reply) or "</answer>" in reply


def score_replies(
    path: Path, replies: Sequence[SavedReply], benchmark: Benchmark, questions: Sequence[Question], is_only: bool
) -> list[Prediction]:
    """Returns each question with its reply and score. Every question must have exactly one reply.

    Args:
        is_only: Whether no other benchmark is scored. The replies then need not name theirs.
    """
    by_id: dict[str, SavedReply] = {}
    for reply in _of_benchmark(path, replies, benchmark.name or "", is_only):
        if reply.id in by_id:
            raise InputError(
                f"{reply.origin}: the id '{reply.id}' has a reply already ({by_id[reply.id].origin}). Keep one of them."
            )
        by_id[reply.id] = reply
    _check_ids(path, by_id, benchmark, questions)

    predictions = []
    for question in questions:
        reply = by_id[question.id]
        answer, score = score_reply(question, reply.opening + reply.text, reply.stopped)
        predictions.append(
            Prediction(question, reply.text, reply.token_ids, reply.stopped, answer, score, reply.opening)
        )
    return predictions


def _of_benchmark(path: Path, replies: Sequence[SavedReply], name: str, is_only: bool) -> Sequence[SavedReply]:
    names = sorted({reply.benchmark for reply in replies})
    if is_only and len(names) == 1:
        return replies
    if name not in names:
        found = f"Its rows name {list_first(names)}" if any(names) else "Its rows name no benchmark"
        raise InputError(
            f"{path} has no replies for the benchmark '{name}'. {found}. Score one benchmark at a time, or make each "
            'row\'s "benchmark" agree with the key name.'
        )
    return [reply for reply in replies if reply.benchmark == name]


def _check_ids(path: Path, by_id: dict[str, SavedReply], benchmark: Benchmark, questions: Sequence[Question]) -> None:
    counts = collections.Counter(question.id for question in questions)
    if repeated := [question for question in questions if counts[question.id] > 1]:
        raise InputError(
            f"{repeated[0].example.origin}: other questions also have the id '{repeated[0].id}', so replies cannot be "
            'matched to them. Give each question its own "id".'
        )
    unknown = [reply for reply in by_id.values() if reply.id not in counts]
    known = list(counts)
    if unknown and (benchmark.limit or benchmark.data_split):  # Replies to the rows that are left out do no harm.
        row_ids = read_ids(benchmark)
        unknown = [reply for reply in unknown if row_ids.isdisjoint([reply.id, _PART_OF_ROW.sub("", reply.id)])]
        known = sorted(row_ids, key=lambda row_id: (len(row_id), row_id))
    if unknown:
        raise InputError(
            f"{unknown[0].origin}: no question of {benchmark.data} has the id '{unknown[0].id}' ({len(unknown)} of "
            f"{len(by_id)} replies have none). Its ids are {list_first(known)}; rows without one are numbered from 0. "
            "Check that the files belong together."
        )
    if missing := [question for question in questions if question.id not in by_id]:
        raise InputError(
            f"{path} has no reply for {len(missing)} of {len(questions)} questions, such as the id '{missing[0].id}' "
            f'({missing[0].example.origin}). Add them, with "" where the model gave none. If the replies come from a '
            "run with --limit, pass the same limit."
        )
