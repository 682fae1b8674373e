"""Data files and recipes as people, spreadsheets and other programs write them."""

import datetime
import json

import datasets
import openpyxl
import pytest

from frism_jax import InputError, progress
from frism_jax.data.choices import CHOICE_INSTRUCTION
from frism_jax.data.question_readers import read_questions
from frism_jax.data.readers import read_examples
from frism_jax.data.training_examples import read_training_examples
from frism_jax.evaluate.answers.scoring import score_reply
from frism_jax.jobs.train.settings import read_stages
from frism_jax.methods.recipe import parse_merge_recipe
from frism_jax.recipes import Benchmark, TrainRecipe, read_recipe
from frism_jax.recipes.benchmarks import read_benchmarks
from tests.helpers import tiny


@pytest.fixture
def write(tmp_path):
    """Returns a function that writes text, or rows as JSON Lines, beside the image a.png, and returns the path."""
    tiny.noise_image(0).save(tmp_path / "a.png")

    def write(name, content, encoding="utf-8"):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return write


def read(path, **keys):
    return [(question.example.question, *question.answers) for question in read_questions(Benchmark(str(path), **keys))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.txt", "\t")])
def test_excels_text_formats(write, name, delimiter, encoding):
    rows = [("Où est-il ?", "à côté"), ("Price?", "5 €"), ("Who?", "McDonald\u2019s"), ("Angle?", "60°")]
    text = "".join(delimiter.join(row) + "\r\n" for row in [("question", "answer"), *rows])
    assert read(write(name, text, encoding)) == rows


def test_utf8_is_never_taken_for_another_encoding_and_a_txt_file_may_hold_json(write):
    assert read(write("a.csv", "question,answer\nx?,\u22125 ≤ √2 ≥ ∞ ∠\n")) == [("x?", "\u22125 ≤ √2 ≥ ∞ ∠")]
    assert read(write("a.txt", [{"question": "x?", "answer": "y"}])) == [("x?", "y")]


def test_a_workbook_is_read_as_it_is_shown(tmp_path, write):
    cells = [
        (42, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00005, "General", "0.00005"),
        (0.13, "0%", "13%"),
        (7, "000", "007"),
        (datetime.datetime(2020, 1, 5), "yyyy-mm-dd", "2020-01-05"),
        (datetime.time(10, 30), "h:mm", "10:30"),
        ("=\\frac{7}{4}", "General", "=\\frac{7}{4}"),
        ("None", "General", "None"),
    ]
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Questions")
    for row in (["My benchmark"], [], ["Image", "Question", "Answer"]):
        sheet.append(row)
    for value, number_format, _ in cells:
        sheet.append(["a.png", "What?", value])
        sheet.cell(sheet.max_row, 3).number_format = number_format
    sheet.merge_cells("A4:A6")
    book.save(path := tmp_path / "a.xlsx")
    questions = read_questions(Benchmark(str(path)))
    assert [(len(q.example.images), *q.answers) for q in questions] == [(1, shown) for *_, shown in cells]

    for failed in ("#DIV/0!", "=SUM(A1:A3)"):
        sheet["C5"] = failed
        book.save(path)
        with pytest.raises(InputError, match="row 5: a cell holds the spreadsheet error"):
            read(path)
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="several sheets: Questions, Questions Copy"):
        read(path)
    with pytest.raises(InputError, match="as a workbook"):
        read(write("b.xlsx", "question,answer\n"))


def test_lists_as_datasets_writes_them_to_csv(tmp_path):
    options = [f'it\'s option number {number}, "quoted"' for number in range(6)]
    datasets.Dataset.from_dict({"question": ["?"], "answers": [["sofa", "couch"]]}).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv") == [("?", "sofa", "couch")]
    columns = {"question": ["?"], "choices": [options], "answer": [options[2]]}
    datasets.Dataset.from_dict(columns).to_csv(tmp_path / "b.csv")
    (question,) = read_questions(Benchmark(str(tmp_path / "b.csv")))
    assert (question.choices, question.answers) == (tuple(options), ("C",))


def test_a_stray_quote_does_not_join_rows(write):
    rows = [("Sign?", '"Stop'), ("Colour?", "red"), ("Length?", '5"'), ('"Go" means?', "walk")]
    lines = [("question", "answer"), *rows]
    assert read(write("a.tsv", "".join("\t".join(line) + "\n" for line in lines))) == rows
    with progress.collect_warnings() as warnings:
        read(write("a.csv", "".join(",".join(line) + "\n" for line in lines[:4])))
    assert "line 2: quotes make one row of 3 lines" in warnings[0]
    short_first_row = 'question\tanswer\thint\n"Stop\ta\nmid\tb\t\nis it 5"\tc\t\n'
    assert read(write("c.tsv", short_first_row)) == [('"Stop', "a"), ("mid", "b"), ('is it 5"', "c")]
    assert read(write("b.tsv", 'question\tanswer\n"Two\nlines?"\tyes\n')) == [("Two\nlines?", "yes")]


def test_decimal_commas_in_a_table_with_semicolons(write):
    path = write("a.csv", "question;answer\na;1234,5\nb;1,234\nc;1.234\n")
    pairs = zip(read_questions(Benchmark(path)), ["1234.5", "1.234", "1234"], strict=True)
    assert [score_reply(question, reply, True).score for question, reply in pairs] == [1, 1, 1]
    assert read(write("b.csv", "question;answer\na;0.5\nb;1,234\n"))[1] == ("b", "1,234")
    with pytest.raises(InputError, match=r"line 2: .* may be 1\.234 or 1234"):
        read(write("c.csv", "question;answer\nb;1,234\n"))


def test_an_answer_that_may_be_an_index_is_refused(write):
    row = {"question": "?", "choices": ["1", "2", "3"], "answer": 2}
    for path in (write("a.jsonl", [row]), write("a.csv", "question,A,B,C,answer\n?,1,2,3,2\n")):
        with pytest.raises(InputError, match="the text of option B, but it may be an index"):
            read(path)
    with pytest.raises(InputError, match="If it is an index"):
        read(write("a.jsonl", [row | {"choices": ["x", "y", "z"]}]))
    not_an_index = {"question": "?", "choices": [10, 20], "answer": 20}
    for rows in ([row | {"answer": "2"}], [row | {"answer_option": "B"}], [row, not_an_index]):
        assert read(write("a.jsonl", rows))[0][1] == "B"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '\n{"question": "?", "answer": NaN}'),
        ("a.jsonl", '\n{"question": "?", "answers": ["a", NaN]}'),
        ("a.jsonl", '\n{"question": "?", "answer": Infinity}'),
        ("a.csv", "question,answer\n?,#N/A"),
        ("a.csv", "question,answer\n#REF!,1"),
        ("a.csv", "question;answer\n?;#NV"),
        ("a.csv", "question;answer\n?;#WERT!"),
        ("a.csv", "question,answer\n?,NaN"),
        ("a.csv", "question,answer\n?,nan"),
        ("a.csv", "question,A,B,answer\n?,x,#VALUE!,A"),
    ],
)
def test_a_missing_value_is_refused_by_row(write, name, text):
    with pytest.raises(InputError, match=r"line 2: .*(NaN|spreadsheet error)"):
        read(write(name, text))


@pytest.mark.parametrize("column", ["img", "Picture", "scan"])
def test_an_image_column_under_another_name_is_refused(write, column):
    path = write("a.csv", f"{column},question,answer\na.png,Which file?,b.png\n")
    for reader in (
        read,
        lambda data: read_training_examples(TrainRecipe(data=data)),
        lambda data: read_examples(data, 9),
    ):
        with pytest.raises(InputError, match=f'line 2: "{column.lower()}" seems to hold the image'):
            reader(path)
    (question,) = read_questions(Benchmark(path, fields=(("image", column.lower()),)))
    assert len(question.example.images) == 1
    assert read(write("b.csv", "question,answer\nWhich file?,b.png\n")) == [("Which file?", "b.png")]


@pytest.mark.parametrize(("line", "ending"), [('instruction: ""', "B. y"), ("instruction: null", CHOICE_INSTRUCTION)])
def test_an_empty_instruction_is_no_instruction(write, line, ending):
    data = write("a.jsonl", [{"question": "?", "choices": ["x", "y"], "answer": "x"}])
    (question,) = read_questions(*read_benchmarks(write("b.yaml", f"data: {data}\n{line}\n"), {}))
    assert question.example.question.endswith(ending)


def test_letter_case_of_enumerated_values_does_not_matter(write):
    recipe = read_recipe(write("a.yaml", "method: FRISM\nout_dtype: BFloat16\nmodules: [MLP, A_log]\nmesh: 1X2X1\n"))
    found = parse_merge_recipe(recipe)
    assert (found.method, found.out_dtype, found.modules, found.mesh) == (
        "frism",
        "bfloat16",
        ("mlp", "A_log"),
        (1, 2, 1),
    )
    (stage,) = read_stages({"vlm": "a", "data": "b", "method": "Finetune", "llm_tuning": "LoRA"}, {})
    assert (stage.method, stage.llm_tuning) == ("finetune", "lora")
    mergekit = "merge_method: TIES\nbase_model: a\nmodels: [{model: b, parameters: {weight: 1, density: 1}}]\n"
    assert read_recipe(write("b.yaml", mergekit))["method"] == "ties"


def test_every_question_of_a_conversation_is_asked(write):
    said = [("system", "Be brief."), ("human", "<image>Who?"), ("gpt", "Ann"), ("human", "How old?"), ("gpt", "7")]
    row = {"id": "x", "image": "a.png", "conversations": [{"from": role, "value": text} for role, text in said]}
    first, second = read_questions(Benchmark(write("a.jsonl", [row])))
    assert (first.id, first.answers, second.id, second.answers, second.kind) == ("x", ("Ann",), "x/2", ("7",), "math")
    assert (second.example.history, second.example.system) == ((("Who?", "Ann"),), "Be brief.")
    assert second.example.images == first.example.images != ()


def test_a_lost_right_option_is_not_taught(write):
    with pytest.raises(InputError, match="line 2: the right option, B, is empty"):
        read_training_examples(TrainRecipe(data=write("a.csv", "question,A,B,C,answer\n?,x,,z,B\n")))


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("columns", [["answer", "question"], ["id", "question", "answer"]])
def test_a_correctly_quoted_table_is_read(tmp_path, delimiter, columns):
    texts = ["Which is larger?\nA. 1,000\nB. 2,000", "We multiply 6 by 7.\nSo, the answer is 42", "Two\nlines of 5"]
    table = datasets.Dataset.from_dict({"id": [0, 1, 2], "question": texts, "answer": ["B"] * 3})
    table.select_columns(columns).to_csv(tmp_path / "a.csv", sep=delimiter)
    assert read(tmp_path / "a.csv") == [(text, "B") for text in texts]


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_other_rows_show_the_decimal_mark_whatever_the_delimiter(write, delimiter):
    def first_answer(other):
        return read(write("a.csv", f'question{delimiter}answer\na{delimiter}"1,234"\nb{delimiter}"{other}"\n'))[0][1]

    assert [first_answer(other) for other in ("2,5", "2.5", "2")] == ["1.234", "1,234", "1,234"]


def test_nan_may_be_meant_as_text(write):
    assert read(write("a.csv", "question,A,B,answer\n0/0?,0,NaN,NaN\n"))[0][1] == "B"
    assert read(write("b.csv", "question,answer\n0/0?,['NaN']\n")) == [("0/0?", "NaN")]
    assert read(write("c.jsonl", [{"question": "0/0?", "answer": "NaN"}])) == [("0/0?", "NaN")]


@pytest.mark.parametrize("header", ["option_a,option_b", "Choice A,Choice B"])
def test_options_in_columns_with_longer_names(write, header):
    assert read(write("a.csv", f"question,{header},answer\nWhich?,x,y,B\n")) == [
        (f"Which?\nA. x\nB. y\n{CHOICE_INSTRUCTION}", "B")
    ]
    with pytest.raises(InputError, match="line 2: the answer 'z' is not one of the choices"):
        read(write("b.csv", f"question,{header},answer\nWhich?,x,y,z\n"))


@pytest.mark.parametrize(
    ("other", "scores"), [("24/03/2021", [1, 1, 0]), ("03/24/2021", [1, 0, 1]), ("02/02/2021", [1, 0, 0])]
)
def test_other_rows_show_the_order_of_a_date_or_it_is_warned_of(write, other, scores):
    with progress.collect_warnings() as warnings:
        question, _ = read_questions(Benchmark(write("a.csv", f"question,answer\na,05/01/2020\nb,{other}\n")))
    assert [score_reply(question, reply, True).score for reply in ("05/01/2020", "2020-01-05", "2020-05-01")] == scores
    is_warned = any("line 2: the answer 05/01/2020 may be 2020-01-05 or 2020-05-01" in text for text in warnings)
    assert is_warned == (scores == [1, 0, 0])
