"""Predictions as files: ours in JSON Lines, and VLMEvalKit's table."""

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

_LONGEST_NAME = 240
"""In bytes. Most file systems allow 255."""


def write_predictions(path: Path, by_benchmark: Mapping[str, Sequence[Prediction]]) -> None:
    """Writes one line of JSON for each reply, which `frism eval --predictions` reads."""

    def line(benchmark: str, prediction: Prediction) -> str:
        question = prediction.question
        asked = {"benchmark": benchmark, "id": question.id, "origin": question.example.origin}
        asked |= {"question": question.example.question, "kind": question.kind}
        return json.dumps(prediction._asdict() | asked | {"category": question.category, "right": question.answers})

    lines = (line(name, prediction) for name, predictions in by_benchmark.items() for prediction in predictions)
    path.write_text("".join(f"{text}\n" for text in lines), encoding="utf-8")


def write_for_vlmevalkit(folder: Path, model: str, benchmark: str, predictions: Sequence[Prediction]) -> None:
    """`MODEL_BENCHMARK.tsv`: the data's columns but the images, and `prediction`."""
    rows = [_columns(prediction) for prediction in predictions if prediction.question.columns is not None]
    table = csv.DictWriter(
        text := io.StringIO(),
        list(dict.fromkeys(key for row in rows for key in row)),
        delimiter="\t",
        quoting=csv.QUOTE_ALL,
    )
    table.writerow({key: _as_text(key) for key in table.fieldnames})
    table.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
    folder.mkdir(exist_ok=True)
    _table_path(folder, f"{model}_{benchmark}").write_bytes(text.getvalue().encode(errors="replace"))


def _table_path(folder: Path, name: str) -> Path:
    """Returns a free path for a table. A name that is too long, or taken, is cut and ends in a digest of the whole."""
    stem = re.sub(r"[^\w.-]", "-", name)
    if len(stem.encode()) > _LONGEST_NAME or (folder / f"{stem}.tsv").exists():
        stem = f"{stem.encode()[:_LONGEST_NAME].decode(errors='ignore')}-{digest(name)[:8]}"
    return folder / f"{stem}.tsv"


def _as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula. A space stops that, and changes nothing for a judge."""
    return f" {cell}" if isinstance(cell, str) and re.match(r"(?![-+][\d.]*$)[-+=@\t\r]", cell) else cell


def _columns(prediction: Prediction) -> dict[str, Any]:
    question, columns = prediction.question, dict(prediction.question.columns or {})
    answer = question.answers[0] if len(question.answers) == 1 else list(question.answers)
    usual = {"index": question.id, "question": question.example.question, "answer": answer}
    if "index" not in columns:  # Not VLMEvalKit's own file, so the options go where it looks for them.
        columns |= dict(zip(LETTERS, question.choices, strict=False)) | {"answer": answer}
    return usual | columns | {"prediction": prediction.reply}
