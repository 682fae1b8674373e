"""Writes predictions to files: to JSON Lines, and to a table that VLMEvalKit can score."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from frism_jax.cache import digest
from frism_jax.data.choices import LETTERS
from frism_jax.evaluate.metrics import Prediction

_MAX_STEM_BYTES = 240
"""Most file systems allow 255 bytes, which leaves space for a digest and the suffix."""
_DIGEST_LENGTH = 8
_UNSAFE_IN_FILE_NAME = re.compile(r"[^\w.-]")
"""Matches the slash and the space of "org/my model"."""
_OPENS_LIKE_FORMULA = re.compile(r"(?![-+][\d.]*$)[-+=@\t\r]")
"""Matches the start of "=A1+1" and "-x", but not of the number "-5"."""


def write_predictions(path: Path, by_benchmark: Mapping[str, Sequence[Prediction]]) -> None:
    """Writes one line of JSON for each reply, which `frism eval --predictions` reads."""
    lines = []
    for benchmark, predictions in by_benchmark.items():
        lines += [json.dumps(_json_record(benchmark, prediction)) + "\n" for prediction in predictions]
    path.write_text("".join(lines), encoding="utf-8")


def _json_record(benchmark: str, prediction: Prediction) -> dict[str, Any]:
    question = prediction.question
    return {
        "question": question.example.question,
        "reply": prediction.reply,
        "token_ids": prediction.token_ids,
        "stopped": prediction.stopped,
        "answer": prediction.answer,
        "score": prediction.score,
        "opening": prediction.opening,
        "benchmark": benchmark,
        "id": question.id,
        "origin": question.example.origin,
        "kind": question.kind,
        "category": question.category,
        "right": question.answers,
    }


def write_for_vlmevalkit(folder: Path, model: str, benchmark: str, predictions: Sequence[Prediction]) -> None:
    """Writes `MODEL_BENCHMARK.tsv` into `folder`, with the data's columns except the images, and `prediction`.

    Rotations that were generated for circular evaluation have no row in the data, and are left out.
    """
    rows = [_table_row(prediction) for prediction in predictions if prediction.question.columns is not None]
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    table = io.StringIO()
    writer = csv.DictWriter(table, column_names, delimiter="\t", quoting=csv.QUOTE_ALL)
    writer.writerow({name: _escape_formula(name) for name in column_names})
    for row in rows:
        writer.writerow({name: _escape_formula(cell) for name, cell in row.items()})

    folder.mkdir(exist_ok=True)
    path = _unused_table_path(folder, f"{model}_{benchmark}")
    path.write_bytes(table.getvalue().encode(errors="replace"))  # UTF-8 cannot encode half of an emoji.


def _table_row(prediction: Prediction) -> dict[str, Any]:
    """Returns the question's columns, with those that VLMEvalKit needs added, and the reply."""
    question = prediction.question
    data_columns = question.columns or {}
    answer = question.answers[0] if len(question.answers) == 1 else list(question.answers)
    row: dict[str, Any] = {"index": question.id, "question": question.example.question, "answer": answer}
    row.update(data_columns)
    if "index" not in data_columns:
        # The data is not in VLMEvalKit's format, which has a column for each option and a letter as the answer.
        row.update(zip(LETTERS, question.choices, strict=False))
        row["answer"] = answer
    row["prediction"] = prediction.reply
    return row


def _escape_formula(cell: Any) -> Any:
    """Puts a space before text that a spreadsheet would run as a formula. The space changes nothing for a judge."""
    if isinstance(cell, str) and _OPENS_LIKE_FORMULA.match(cell):
        return f" {cell}"
    return cell


def _unused_table_path(folder: Path, name: str) -> Path:
    """Returns a path for a table. A name that is too long, or taken, is shortened and ends in a digest of the whole."""
    stem = _UNSAFE_IN_FILE_NAME.sub("-", name)
    if len(stem.encode()) > _MAX_STEM_BYTES or (folder / f"{stem}.tsv").exists():
        shortened = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        stem = f"{shortened}-{digest(name)[:_DIGEST_LENGTH]}"
    return folder / f"{stem}.tsv"
