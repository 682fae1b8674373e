"""What earlier releases wrote still opens, and means the same. The archives are never made again."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import frism_jax
from conversion.record import read_record
from frism_jax.models import fusion
from frism_jax.recipes import MergeRecipe, make_recipe, read_recipe
from tests import tiny
from tests.stored import make


@pytest.fixture(params=sorted(Path(make.__file__).parent.glob("*.zip")), ids=lambda path: path.stem)
def expected(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["adapter", "orbax", "guided"])
def test_a_model_gives_the_logits_that_it_gave(expected, name):
    np.testing.assert_allclose(make.logits(name), expected["logits"][name], atol=1e-4)


def test_a_fused_model_gives_the_logits_that_it_gave(expected, monkeypatch):
    """Its members share a tower, so all copies of a token tie, and rounding chose the two that were dropped."""

    def error(gone):
        def without(tokens, count):
            np.testing.assert_array_equal(tokens[:4], tokens[4:])
            return np.delete(np.arange(count + 2), gone)

        monkeypatch.setattr(fusion, "least_redundant", without)
        return np.abs(make.logits("fused") - expected["logits"]["fused"]).max()

    assert sum(error(gone) < 1e-4 for gone in itertools.combinations(range(4, 8), 2)) == 1


def test_gates_give_the_weights_that_they_gave(expected):
    frism_jax.merge(out="again", gates="frism")
    torch.testing.assert_close(tiny.tensors_of("again"), tiny.tensors_of("frism"), rtol=2**-7, atol=0)
    assert make_recipe(MergeRecipe, read_recipe("frism/frism/recipe.yaml")).steps == 2


def test_a_converted_folder_gives_its_files_back(expected):
    frism_jax.convert("orbax", "again", to="hf")
    assert all(Path("again", path.name).read_bytes() == path.read_bytes() for path in Path("base").iterdir())


def test_a_search_is_read(expected):
    assert read_record(Path("search"))["recipe"]["scale"] == 0.5
    assert json.loads(Path("search/frism/search.json").read_text())["winner"]["keys"]["scale"] == 0.5


def test_an_interrupted_training_goes_on(expected, caplog):
    with caplog.at_level("INFO", "frism_jax"):
        frism_jax.train(out="stopped", **make.TUNING)
    assert "Resuming after step 2" in caplog.text
    losses = [[step["loss"] for step in own["history"][0]] for own in (read_record(Path("stopped")), expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_the_earliest_form_of_a_record_is_read(expected):
    record = json.loads((path := Path("frism/frism/record.json")).read_text())
    del record["inputs"]["trained_on"]
    path.write_text(json.dumps(record | {"recipe": record["recipe"] | {"donor": "donor"}}))
    found = read_record(Path("frism"))
    assert (found["recipe"]["donor"], found["inputs"]["trained_on"]) == (["donor"], [])
