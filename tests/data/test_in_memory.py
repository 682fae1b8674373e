"""Rows that are passed from Python in place of a file."""

import dataclasses
import datetime
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from conversion.errors import InputError
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.question_readers import read_questions
from frism_jax.data.readers import read_examples
from frism_jax.data.rows import in_memory_rows
from frism_jax.data.training_examples import read_training_examples
from frism_jax.recipes import Benchmark, EpisodeOptions, TrainRecipe
from tests.helpers.tiny import noise_image

IMAGE_FORMS = {"text": str, "path": Path, "bytes": lambda name: Path(name).read_bytes(), "pillow": Image.open}


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(3):
        noise_image(index).save(f"{index}.png")


def question_rows(image):
    turns = [("human", "<image>Who?"), ("gpt", "Ann"), ("human", "How old?"), ("gpt", "7")]
    return [
        {"Image": image("0.png"), "question": "Which?", "choices": ("x", "y"), "answer": "y", "split": "test"},
        {"image": image("1.png"), "question": "Left out?", "answer": True, "split": "train"},
        {"images": [image("1.png"), image("2.png")], "question": "How many?", "answer": 2, "split": "test"},
        {"image": image("2.png"), "conversations": [{"from": f, "value": v} for f, v in turns], "split": "test"},
    ]


def episode_rows(image):
    return [{"positives": [image("0.png")], "negatives": [image("1.png")], "query": image("2.png"), "label": "no"}]


def content(example):
    """Returns an example with its images as pixels, and without the origin, which names the source."""
    return dataclasses.replace(example, origin="", images=tuple(image.open().tobytes() for image in example.images))


def read_with_every_reader(questions, episodes):
    return [
        [content(example) for example in read_examples(questions, 1, split="test")],
        [(content(q.example), q.id, q.answers) for q in read_questions(Benchmark(questions, data_split="test"))],
        [content(example) for example in read_training_examples(TrainRecipe(data=questions, data_split="test"))],
        [content(episode.example(EpisodeOptions())) for episode in read_episodes(EpisodeOptions(data=episodes), 0)],
    ]


def name_of(rows):
    with in_memory_rows(rows) as name:
        return name


@pytest.fixture
def nothing_is_written(monkeypatch):
    """Returns a function after which a reader fails if it moves an image to a temporary file."""
    return lambda: monkeypatch.setattr(Path, "write_bytes", lambda path, _: pytest.fail(f"{path} was written"))


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_rows_give_what_their_file_gives(form, nothing_is_written):
    Path("questions.json").write_text(json.dumps(question_rows(str)))
    Path("episodes.json").write_text(json.dumps(episode_rows(str)))
    expected = read_with_every_reader("questions.json", "episodes.json")
    assert list(map(len, expected)) == [3, 4, 4, 1]
    nothing_is_written()
    image = IMAGE_FORMS[form]
    with in_memory_rows(question_rows(image)) as questions, in_memory_rows(episode_rows(image)) as episodes:
        assert read_with_every_reader(questions, episodes) == expected


def test_a_dataset_gives_what_its_parquet_file_gives(nothing_is_written):
    columns = {"image": [noise_image(0), noise_image(1)], "question": ["a", "b"], "label": [1, 0]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    dataset.to_parquet("data.parquet")

    def read(data):
        return [(q.example.question, q.answers, q.example.keys) for q in read_questions(Benchmark(data))]

    expected = read("data.parquet")
    assert [answers for _, answers, _ in expected] == [("dog",), ("cat",)]
    nothing_is_written()
    for rows, wanted in ((dataset, expected), (dataset.select([1]).with_format("numpy"), expected[1:])):
        with in_memory_rows(rows) as data:
            assert read(data) == wanted
    transformed = dataset.with_transform(lambda batch: batch | {"question": [q.upper() for q in batch["question"]]})
    with in_memory_rows(transformed) as data:
        assert [found[:2] for found in read(data)] == [("A", ("dog",)), ("B", ("cat",))]


def test_values_of_numpy_and_dates_are_read_as_json_would_have_them():
    rows = [{"question": np.str_("?"), "answer": np.int64(3), "choices": np.arange(3, 6), "id": datetime.date.min}]
    assert name_of(rows) == name_of([{"question": "?", "answer": 3, "choices": [3, 4, 5], "id": "0001-01-01"}])


def test_the_name_follows_the_content():
    def rows(seed, question):
        return [{"image": noise_image(seed), "question": question}]

    assert name_of(rows(0, "a")) == name_of(rows(0, "a"))
    assert len({name_of(rows(0, "a")), name_of(rows(1, "a")), name_of(rows(0, "b"))}) == 3


def test_a_name_is_valid_in_any_thread_until_its_last_context_closes():
    rows = [{"question": "a"}]
    with in_memory_rows(rows) as name:
        assert name_of(rows) == name
        rows[0]["question"] = "changed afterwards"
        with ThreadPoolExecutor() as executor:
            assert executor.submit(read_examples, name, 1).result()[0].question == "a"
    for read in (lambda: read_examples(name, 1), lambda: read_episodes(EpisodeOptions(data=name), seed=0)):
        with pytest.raises(InputError, match=f"'{name}' stands for rows that a Python program held in memory"):
            read()


def truncated_image():
    return Image.open(io.BytesIO(Path("0.png").read_bytes()[:200]))


def list_that_holds_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make_fields", "message"),
    [
        (lambda: {"image": "absent.png"}, "absent.png does not exist"),
        (lambda: {"image": b"no image"}, "not in an image format"),
        (lambda: {"image": truncated_image()}, "cannot be decoded"),
        (lambda: {"image": np.zeros((4, 4, 3))}, "PIL.Image.fromarray"),
        (lambda: {"scan": noise_image(0)}, '"scan" seems to hold the image'),
        (lambda: {"note": object()}, '"note" holds a value of type object'),
        (lambda: {"note": list_that_holds_itself()}, "nested more than"),
        (lambda: {"answer": None}, '"answer" is empty'),
    ],
)
def test_a_bad_row_is_named_by_its_number(make_fields, message):
    row = {"question": "?", "answer": "a"}
    with pytest.raises(InputError, match=f"row 2.*{message}"), in_memory_rows([row, row | make_fields()]) as data:
        read_questions(Benchmark(data))


def test_what_is_not_a_list_of_rows_is_refused():
    dataset = datasets.Dataset.from_dict({"question": ["a"]})
    for rows, message in (
        ([], "no rows"),
        (["a.jsonl", "b.jsonl"], "row 1: expected a dictionary .* not str"),
        ({"question": ["a"]}, "a list of dictionaries or a datasets.Dataset, not dict"),
        (datasets.DatasetDict(train=dataset, test=dataset), "DatasetDict with the splits train, test"),
        (dataset.to_iterable_dataset(), "stream"),
    ):
        with pytest.raises(InputError, match=message):
            name_of(rows)
