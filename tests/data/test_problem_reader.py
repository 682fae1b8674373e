"""Reading a user's problems: their formats, tasks and splits."""

import collections
import csv
import dataclasses
import json
import random

import pytest
from PIL import Image

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.problems.reader import read_tasks
from frism_jax.data.rows import in_memory_rows
from frism_jax.evaluate.answers.scoring import score_reply

SPLITS = ("train", "validation", "test")


def sums(count, start=0, **fields):
    return [{"question": f"What is {n} + 7?", "answer": str(n + 7), **fields} for n in range(start, start + count)]


def read(rows, seed=0, limit=1000, split=None):
    with in_memory_rows(rows) as data:
        return read_tasks(data, limit, None, split, seed)


def problems_of(tasks, splits=SPLITS):
    return [problem for task in tasks for split in splits for problem in task.problems(split, 1000)]


def read_one(row):
    """Returns the problem of `row`, which is read among enough others."""
    (problem,) = [problem for problem in problems_of(read([row, *sums(40)])) if problem.origin.endswith(", row 1")]
    return problem


def score(problem, reply):
    return score_reply(problem.as_question(problem.as_text()), reply, stopped=True).score


def read_table(path, rows, delimiter=","):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return read_tasks(str(path), 1000, None, None, 0)


@pytest.mark.parametrize(
    ("row", "text", "right", "wrong"),
    [
        ({"question": "How much?", "answer": "3 * 400 = <<3*400=1200>>1200\n#### 1,200"}, "How much?", "1200", "3"),
        ({"Body": "Al has 5 hats.", "Question": "How many?", "Answer": 5.0}, "Al has 5 hats. How many?", "5", "50"),
        ({"problem": "Halve 1.", "solution": "Easy.", "answer": r"\frac{1}{2}"}, "Halve 1.", "0.5", "2"),
        ({"question": "Pet?", "choices": ["cat", "ox"], "answer": "ox"}, "Pet?\nA. cat\nB. ox", "B", "A"),
        ({"question": "Seat?", "answers": ["sofa", "couch"]}, "Seat?", "couch", "chair"),
        ({"question": "A third?", "answer": 0.33, "precision": 2}, "A third?", "0.3333", "0.34"),
        ({"question": "Sum?", "table_title": "Hats", "table": "Al | 2", "answer": 2}, "Hats\nAl | 2\nSum?", "2", "3"),
    ],
    ids=["GSM8K", "SVAMP", "MATH", "choices", "alternatives", "precision", "table"],
)
def test_formats(row, text, right, wrong):
    problem = read_one(row)
    assert (problem.text, problem.figure) == (text, None)
    assert score(problem, f"The answer is {right}.") == 1
    assert score(problem, f"The answer is {wrong}.") == 0


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (None, "math", ())),
        ({"answer": " "}, (None, "math", ())),
        ({"answer": 0}, ("0", "math", ())),
        ({"answer": None, "options": ["few", "many"]}, (None, "choice", ("few", "many"))),
    ],
)
def test_a_row_may_have_no_answer(fields, expected):
    problem = read_one({"question": "How many?", **fields})
    assert (problem.answer, problem.scoring, problem.choices) == expected


def test_a_table_may_call_its_questions_problems(tmp_path):
    rows = [{"Problem": row["question"], "Answer": row["answer"]} for row in sums(40)]
    problems = problems_of(read_table(tmp_path / "set.csv", rows))
    assert {problem.text: problem.answer for problem in problems} == {row["Problem"]: row["Answer"] for row in rows}
    with pytest.raises(InputError, match='no header with a "question" column'):
        read_table(tmp_path / "set.csv", [{"riddle": "What?", "answer": "1"}])


def test_problems_about_one_image_keep_it_and_share_a_split(tmp_path):
    rows = []
    for number in range(60):
        Image.new("RGB", (4, 4), (number // 3, 0, 0)).save(tmp_path / f"{number}.png")
        rows.append({"image": f"{number}.png", "image_text": f"Note {number}", "question": "Which?", "answer": number})
    (tmp_path / "set.json").write_text(json.dumps(rows))

    splits = collections.defaultdict(list)
    for problem in problems_of(read_tasks(str(tmp_path / "set.json"), 1000, None, None, 0)):
        red = problem.figure.open().getpixel((0, 0))[0]
        assert (problem.text, problem.question) == (f"Note {problem.answer}\nWhich?", "Which?")
        assert red == int(problem.answer) // 3
        splits[red].append(problem.split)
    assert [(len(found), len(set(found))) for found in splits.values()] == [(3, 1)] * 20


@pytest.mark.parametrize("field", ["table", "Body", "group"])
def test_problems_that_share_a_context_share_a_split(field):
    rows = [row | {field: f"Set {number % 30}.", "answer": number % 30} for number, row in enumerate(sums(90))]
    assert len({(problem.answer, problem.split) for problem in problems_of(read(rows))}) == 30


def test_problems_about_one_story_share_a_split_whatever_their_tables():
    rows = [
        row | {"Body": f"Story {n % 40}.", "table": f"n | {n}", "answer": n % 40} for n, row in enumerate(sums(120))
    ]
    assert len({(problem.answer, problem.split) for problem in problems_of(read(rows))}) == 40


def test_a_duplicate_links_the_groups_that_it_is_in():
    first = [row | {"group": f"a{number}", "answer": number} for number, row in enumerate(sums(40))]
    duplicates = [row | {"group": f"b{row['answer']}"} for row in first]
    others = [row | {"group": f"b{number}", "answer": number} for number, row in enumerate(sums(40, 100))]
    problems = problems_of(read([*first, *duplicates, *others]))
    assert (len(problems), len({(problem.answer, problem.split) for problem in problems})) == (80, 40)


def test_many_problems_in_too_few_groups_for_a_verdict_are_refused():
    with pytest.raises(InputError, match="independent problems, and a verdict needs 6"):
        read([row | {"group": number % 15} for number, row in enumerate(sums(120))])


def test_large_categories_are_tasks_and_small_ones_are_pooled():
    rows = [*sums(40, category="big"), *sums(39, 100, category="small"), *sums(10, 200)]
    sizes = [(task.name, len(problems_of([task]))) for task in read(rows)]
    assert sizes == [("big", 40), ("other problems", 49)]
    assert [task.name for task in read(rows[40:])] == ["your problems"]


def test_spellings_of_a_category_are_one_task():
    rows = [*sums(30, category="Géo"), *sums(5, 100, category="géo."), *sums(5, 200, category="Ge\u0301o")]
    assert [task.name for task in read(rows)] == ["Géo"]


def test_a_rest_that_cannot_fill_the_splits_is_left_out_with_a_warning():
    with progress.collect_warnings() as warnings:
        assert [task.name for task in read([*sums(40, category="big"), *sums(2, 100)])] == ["big"]
    assert "are not used" in warnings[0]


def test_duplicates_are_dropped_whatever_their_spelling_or_answer():
    repeats = [{"question": " what IS\u00a03+7 ?", "answer": "11"}, {"question": "What is 3 - 7?", "answer": "-4"}]
    answers = sorted(int(problem.answer) for problem in problems_of(read([*sums(40), *repeats])))
    assert answers == [-4, *range(7, 47)]


def test_the_seed_chooses_the_order_and_the_sample_but_not_the_splits():
    def texts(rows, **arguments):
        return [problem.text for problem in problems_of(read(rows, **arguments), ["train"])]

    rows = sums(80)
    assert texts(rows) == texts(rows[::-1])
    assert texts(rows) != texts(rows, seed=1)
    assert set(texts(rows)) == set(texts(rows, seed=1))
    assert len(problems_of(read(rows, limit=50))) == 50
    assert texts(rows, limit=50) == texts(rows)[: len(texts(rows, limit=50))]


def test_the_split_of_the_source_selects_rows():
    assert len(problems_of(read([*sums(45, split="dev"), *sums(50, 100, split="train")], split="dev"))) == 45


def test_the_answers_of_test_problems_change_no_other_problem(tmp_path):
    rows = [row | {"answer": f"1.{number:03}"} for number, row in enumerate(sums(60))]
    before = read_table(tmp_path / "set.csv", rows, ";")
    test_texts = {problem.text for problem in problems_of(before, ["test"])}
    rng = random.Random(0)
    for row in rows:
        if row["question"] in test_texts:
            row["answer"] = rng.choice(["2,5", "yes", "Paris", ""])
    after = read_table(tmp_path / "set.csv", rows, ";")

    assert problems_of(after, SPLITS[:2]) == problems_of(before, SPLITS[:2])
    assert [dataclasses.replace(problem, answer=None, scoring="math") for problem in problems_of(after, ["test"])] == [
        dataclasses.replace(problem, answer=None) for problem in problems_of(before, ["test"])
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (sums(39) * 2, r"too few distinct problems .*: 39\. Give at least 40"),
        (sums(40, table="Al | 2"), r"falls in the \w+ split.* such sets is 1\."),
        ([*sums(40), {"question": "What?", "image": "a.png"}], r'row 41: there is an image but no "image_text"'),
        ([{"question": "What?", "image": ["a.png", "b.png"], "table": "x"}], "row 1: there are 2 images"),
        ([{"question": "What?", "image": b"damaged", "table": "x"}], "row 1: the image is not in an image format"),
        ([{"question": "What?", "table": {"rows": []}}], "row 1: .* is not text"),
        ([{"riddle": "What?"}], r'row 1: no "question" or "problem" text among the fields riddle\.'),
    ],
)
def test_refusals(rows, message):
    with pytest.raises(InputError, match=message):
        read(rows)
