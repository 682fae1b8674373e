"""Seeded mutations of sound inputs: each is read, or refused with a message. FRISM_FUZZ_SECONDS prolongs each test."""

import copy
import io
import itertools
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest
import yaml

import frism_jax
from conversion.checkpoint import Checkpoint
from conversion.errors import InputError
from conversion.folding import AdaptedCheckpoint
from conversion.integrity import checksum_files
from conversion.source import locate
from conversion.tensor_file import TensorFile
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.data.question_readers import Question, read_questions
from frism_jax.data.readers import read_examples
from frism_jax.data.training_examples import read_training_examples
from frism_jax.evaluate.answers.scoring import score_reply
from frism_jax.jobs.fuse.settings import resolve_fusion
from frism_jax.jobs.merge.settings import resolve_recipe
from frism_jax.jobs.train.settings import read_stages
from frism_jax.merging.config_checks import check_configs, warn_if_rope_differs
from frism_jax.merging.thinking_tags import tags_merged_into
from frism_jax.recipes import Benchmark, EpisodeOptions, TrainRecipe, read_recipe, shipped_recipes
from frism_jax.recipes.benchmarks import read_benchmarks
from tests.helpers import tiny

ODD = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    float("nan"),
    float("inf"),
    "",
    " ",
    "A",
    "²",
    "../x",
    "\0",
    "\ud83d",
    "9" * 5000,
]
ODD += [[], [[]], [None], [-1, 2], ["a", 1], {}, {"a": None}, [{}], "[1,", "[{}]", "1e999", "null", "~root/", "x" * 300]
SIGNS = [*(bytes([code]) for code in b'\0\t\n\r "#&*,-0:;<[\\]{|}\xff'), b"\xef\xbb\xbf", b"&a ", b"*a", b"<<: ", b"? "]


def rounds(name, count):
    """A generator of random numbers for each round."""
    end = time.monotonic() + float(os.environ.get("FRISM_FUZZ_SECONDS", 0))
    for number in itertools.takewhile(lambda n: n < count or time.monotonic() < end, itertools.count()):
        yield random.Random(f"{name}/{number}")


def changed(value, rng):
    """With one part, at any depth, replaced or removed."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.07:
        return rng.choice(ODD)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = changed(value[key], rng)
    return value


def garbled(content, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) + 1)
        inserted = rng.choice([b"", rng.choice(SIGNS), rng.randbytes(1), content[rng.randrange(at + 1) :][:20]])
        content = content[:at] + inserted + content[at + rng.choice([0, 1, 1, 9, 10**6]) :]
    return content


def mutated(value, rng):
    return json.dumps(changed(value, rng)).encode() if rng.random() < 0.7 else garbled(json.dumps(value).encode(), rng)


def fuzz(path, make, read, count=150):
    """Both outcomes must occur, or the mutations would be missing the reader."""
    outcomes, crashes = set(), {}
    for rng in rounds(path.name, count):
        path.write_bytes(content := make(rng))
        try:
            read()
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
        except Exception as error:
            crashes.setdefault(repr(error)[:90], content[:600])
    assert not crashes, "\n".join(f"{error}: {content}" for error, content in crashes.items())
    assert outcomes == {"read", "refused"}


def fuzz_json(path, read, count=150):
    value = json.loads(path.read_text())
    fuzz(path, lambda rng: mutated(value, rng), read, count)


def read_all(checkpoint):
    return [checkpoint.read(name) for name in checkpoint.specs]


def test_a_header(tmp_path):
    header = {"__metadata__": {"a": "b"}, "w": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}}
    header |= {"empty": {"dtype": "F32", "shape": [0, 3], "data_offsets": [8, 8]}}

    def make(rng):
        text = mutated(header, rng)
        whole = len(text).to_bytes(8, "little") + text + bytes(8)
        return whole if rng.random() < 0.9 else garbled(whole, rng)

    fuzz(path := tmp_path / "model.safetensors", make, lambda: read_all(TensorFile(path)), 400)


def test_an_index(models, tmp_path):
    folder = shutil.copytree(models.vlm, tmp_path / "vlm")
    fuzz_json(folder / "model.safetensors.index.json", lambda: read_all(Checkpoint(locate(folder))), 100)


def test_a_config(models, tmp_path):
    folder, donor = shutil.copytree(models.vlm, tmp_path / "vlm"), locate(models.donor)
    fuzz_json(
        folder / "config.json",
        lambda: [check_configs(locate(folder), [donor]), warn_if_rope_differs(locate(folder), donor)],
    )


def test_an_adapters_config(models, tmp_path):
    frism_jax.merge(out=tmp_path / "a", **models._asdict(), method="task_arithmetic", adapter_rank=2, modules="q_proj")
    base = Checkpoint(locate(models.vlm))
    fuzz_json(
        tmp_path / "a/adapter_config.json", lambda: AdaptedCheckpoint(locate(tmp_path / "a", adapters=True), base)
    )


def test_a_manifest(tmp_path):
    frism_jax.convert(tiny.build_llm(tmp_path / "llm", num_hidden_layers=1), tmp_path / "out", to="orbax")
    fuzz_json(tmp_path / "out/orbax/manifest.json", lambda: read_all(Checkpoint(locate(tmp_path / "out"))), 60)


def test_a_record(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored/format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    record = json.loads((path := tmp_path / "frism/frism/record.json").read_text())
    path.write_text(json.dumps(record | checksum_files(path.parent.parent) | {"history": []}))

    def read():
        resolve_recipe(None, {"gates": "frism"}, ())
        return tags_merged_into(locate("frism")), frism_jax.verify("frism", files_only=True)

    fuzz_json(path, read, 100)


MERGEKIT = {"merge_method": "ties", "base_model": "a", "dtype": "float16", "parameters": {"normalize": True}}
SOURCE = {"model": "b", "layer_range": [0, 3], "parameters": {"weight": [{"filter": "mlp", "value": [0, 1]}]}}
MERGE = {"vlm": "a", "donor": ["b"], "base": ["c"], "layers": "1-2", "scale": [0, 1], "mesh": "1x1x1", "band": "0-3"}
RECIPES = {
    "merge": (MERGE | {"weight": [[1, 2]], "modules": ["mlp"]}, lambda path: resolve_recipe(path, {}, ())),
    "mergekit": (MERGEKIT | {"slices": [{"sources": [SOURCE]}]}, lambda path: resolve_recipe(path, {}, ())),
    "train": (
        {"vlm": "a", "data": "b", "blocks": 2, "stages": [{"steps": 1}, {"llm_tuning": "lora"}]},
        lambda path: read_stages(read_recipe(path), {}),
    ),
    "fuse": (
        {"member": ["a", "b"], "base": "c", "crops": [[0, 0, 1, 1], [0, 0, 0.5, 1]], "max_tokens": 9},
        lambda path: resolve_fusion(read_recipe(path)),
    ),
    "benchmark": (read_recipe(shipped_recipes("eval")["mathvista"]), lambda path: read_benchmarks(path, {})),
}


@pytest.mark.parametrize("kind", RECIPES)
def test_a_recipe(tmp_path, kind):
    (recipe, read), path = RECIPES[kind], tmp_path / f"{kind}.yaml"

    def make(rng):
        return mutated(recipe, rng) if rng.random() < 0.6 else garbled(yaml.safe_dump(recipe).encode(), rng)

    fuzz(path, make, lambda: read(path))


TURNS = [{"from": "human", "value": "<image> Who?"}, {"from": "gpt", "value": "I"}]
ROWS = [
    {"index": 1, "image": "a.png", "question": "Which?", "choices": ["x", "y"], "answer": "B", "precision": 1},
    {"image": ["a.png"], "conversations": TURNS, "metadata": {"task": "t"}, "hint": "h", "split": "test"},
    {"image": {"path": "a.png"}, "question": "(A) 1 (B) 2", "answers": [{"answer": "A"}], "group": "g"},
]
CROP = {"im_path": "a.png", "crop_bbox": [0, 0, 9, 9]}
EPISODES = [
    {"positives": ["a.png"], "negatives": ["a.png"], "query": "a.png", "label": "positive", "concept": "c"},
    [[CROP, CROP], [CROP, CROP], "ride"],
    {"caption_0": "a", "caption_1": "b", "image_0": "a", "image_1": "a.png"},
]
READERS = {
    "examples": lambda path: read_examples(path, 9),
    "questions": lambda path: read_questions(Benchmark(path, limit=2)),
    "rotated": lambda path: read_questions(Benchmark(path, circular=True, data_split="test")),
    "lessons": lambda path: read_training_examples(TrainRecipe(data=path)),
    "episodes": lambda path: read_episodes(EpisodeOptions(data=path), 0),
}


@pytest.mark.parametrize("reader", READERS)
def test_json_rows(tmp_path, reader):
    tiny.noise_image(0, (12, 12)).save(tmp_path / "a.png")
    rows, path = {"episodes": EPISODES, "rotated": ROWS[:1]}.get(reader, ROWS), tmp_path / f"{reader}.json"
    fuzz(path, lambda rng: mutated(rows, rng), lambda: READERS[reader](str(path)))


@pytest.mark.parametrize("reader", ["examples", "questions"])
def test_a_table(tmp_path, reader):
    tiny.noise_image(0, (12, 12)).save(tmp_path / "a.png")
    table = (
        b'Title\nindex,image,question,A,B,answer\n1,a.png,"Which,\nthen?",x,y,B\n2,"[\'a.png\']",Why?,,,"[\'a\', 1]"\n'
    )
    fuzz(path := tmp_path / f"{reader}.csv", lambda rng: garbled(table, rng), lambda: READERS[reader](str(path)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "GIF"])
def test_an_image(tmp_path, kind):
    tiny.noise_image(0, (4, 4)).save(buffer := io.BytesIO(), kind)
    path = tmp_path / kind
    fuzz(path, lambda rng: garbled(buffer.getvalue(), rng), lambda: [Picture(path).open(), Picture(path).geometry()])


PIECES = [
    "<think>",
    "</think>",
    "<answer>",
    "</answer>",
    "\\boxed{",
    "}",
    "{",
    "$",
    "\\(",
    "\\)",
    "**",
    "\n",
    ". ",
    " ",
]
PIECES += [
    "The answer is ",
    "B",
    "(A)",
    "yes",
    "not",
    "1,000",
    "-3/0",
    "9" * 400,
    "0.5",
    "²",
    "٣",
    "two",
    "%",
    "=",
    "\0",
]


@pytest.mark.parametrize(
    ("kind", "right"), [("choice", "B"), ("math", "0.5"), ("yes_no", "yes"), ("text", "two"), ("vqa", "two")]
)
def test_a_reply(kind, right, monkeypatch):
    """Whatever was thought, a boxed answer after it is the answer. Math-Verify's parser is its own."""
    monkeypatch.setattr("math_verify.parse", lambda *args, **kwargs: [])
    question = Question(Example("?"), "1", kind, (right,) * 10, ("1", "0.5", "(") * (kind == "choice"), precision=1)
    for rng in rounds(kind, 150):
        reply = "".join(rng.choices(PIECES, k=rng.randint(0, 12)))
        answer, score = score_reply(question, reply, rng.random() < 0.7)
        assert 0 <= score <= (answer is not None), reply
        assert score_reply(question, f"{reply}</think>\\boxed{{{right}}}", True).score == 1, reply
