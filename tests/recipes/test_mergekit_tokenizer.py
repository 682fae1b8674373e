"""mergekit's keys for tokenizers and chat templates, against what mergekit 0.1.5 wrote for them.

`PYTHON_WITH_MERGEKIT -m tests.helpers.vocabularies` records its outputs again.
"""

import json

import numpy as np
import pytest
import yaml

import frism_jax
from conversion.errors import InputError
from tests.helpers import vocabularies
from tests.helpers.tiny import mostly_slow

RECIPES = yaml.safe_load(vocabularies.RECIPES.read_text())
BASE_TOKENS = 9
QUICK = ("tokens from other tokens", "tokens from a model", "ties, padded", "linear without a base", "a tied donor")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vocabularies.build_stand_ins(tmp_path_factory.mktemp("vocabularies"))


@pytest.mark.parametrize("case", mostly_slow(RECIPES, *QUICK, "auto", "mistral"))
def test_the_output_is_mergekits(merge, tmp_path, case):
    merge(RECIPES[case])
    ours = vocabularies.describe(tmp_path / "out", with_chats="chat_template" in RECIPES[case])
    theirs = json.loads(vocabularies.RECORDED.read_text())[case]

    # mergekit numbers the tokens of a union in no fixed order, and without a base it starts from any of the models.
    assert sorted(ours["tokens"]) == sorted(theirs["tokens"])
    has_base = bool(RECIPES[case].get("base_model"))
    section = RECIPES[case].get("tokenizer") or {"source": RECIPES[case].get("tokenizer_source")}
    is_union = section.get("source", "union") == "union"
    fixed_ids = slice(BASE_TOKENS * has_base if is_union else None)
    assert ours["tokens"][fixed_ids] == theirs["tokens"][fixed_ids]
    padding = range(len(ours["tokens"]), ours["vocab_size"])
    order = [*map(theirs["tokens"].index, ours["tokens"]), *padding]
    assert ours["token_rows"].keys() == theirs["token_rows"].keys()
    for name, rows in ours["token_rows"].items():
        np.testing.assert_allclose(rows, np.array(theirs["token_rows"][name])[order], rtol=0, atol=1e-5)
    np.testing.assert_allclose(ours["other_weights"], theirs["other_weights"], rtol=0, atol=1e-5)

    same = ["vocab_size", "tied", "special", "chats"]
    if has_base or not is_union:
        same += ["split", "eos_token"]
    if has_base and "chat_template" not in RECIPES[case]:
        same += ["template"]
    assert {key: ours[key] for key in same} == {key: theirs[key] for key in same}

    # mergekit keeps the base's ids in the config, even where they now mean other tokens.
    assert ours["config_tokens"][0] == "<s>"
    if has_base and case != "a model with tokens that no input has":
        assert ours["config_tokens"] == theirs["config_tokens"]


def test_the_saved_recipe_repeats_the_merge_and_shows_no_path(merge, folder, tmp_path, monkeypatch):
    recipe = RECIPES["tokens from other tokens"]
    merge(recipe | {"tokenizer": recipe["tokenizer"] | {"source": "tied_chat"}})
    for name in ("frism/recipe.yaml", "frism/record.json", "README.md", "report.html"):
        assert str(folder) not in (tmp_path / "out" / name).read_text()
    assert "tied_chat" in (tmp_path / "out/README.md").read_text()
    monkeypatch.chdir(tmp_path)
    frism_jax.merge("out/frism/recipe.yaml", out="again")
    for name in ("model.safetensors", "tokenizer.json", "config.json", "generation_config.json"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()


def token(source):
    return {"tokenizer": {"tokens": {"<x>": {"source": source}}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer_source": "base"}, "not both"),
        ({"tokenizer": {"sorce": "base"}}, "Did you mean 'source'"),
        ({"tokenizer": {"source": "/no/such/folder"}}, "There is no folder"),
        ({"tokenizer": {"tokens": ["<think>"]}}, "must map each token"),
        ({"tokenizer": {"pad_to_multiple_of": 0}}, "pad_to_multiple_of must be 1 or more"),
        (token("chat"), "chat, which has no token '<x>'"),
        (token(None), "which no model of the merge has"),
        (token({"kind": "mean"}), "The kind 'mean' is not supported"),
        (token({"kind": "zero", "model": "chat"}), "'model' is not supported"),
        (token({"kind": "model_token", "token": "a"}), "needs a 'model'"),
        (token({"kind": "model_token", "model": "chat", "token_id": 11}), "Give one below 11"),
        (token({"kind": "model_token", "model": "chat", "token": "a", "token_id": 1}), "Give one of them"),
        ({"chat_template": "chatlm"}, "Did you mean 'chatml'"),
        ({"chat_template": "{% for m in messages %}"}, "not valid Jinja"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(merge, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        merge(RECIPES["union"] | changes)
    assert not list(tmp_path.glob("out*"))
