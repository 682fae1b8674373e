"""Reads rows as a user's file of questions."""

import json

import pytest

from frism_jax.data.question_readers import read_questions
from frism_jax.recipes import Benchmark


@pytest.fixture
def ask(tmp_path):
    """Returns a function from rows to their questions."""

    def ask(*rows, **keys):
        path = tmp_path / "data.jsonl"
        path.write_text("".join(json.dumps({"question": "What?"} | row) + "\n" for row in rows))
        return read_questions(Benchmark(str(path), **keys))

    return ask
