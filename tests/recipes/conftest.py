"""A merge of a mergekit recipe, run in the `folder` of tiny models that the tests provide."""

import pytest

import frism_jax
from tests.helpers import stacks


@pytest.fixture
def merge(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)

    def run(recipe, **keys):
        return frism_jax.merge(stacks.write_recipe(recipe, tmp_path / "recipe.yml"), out=tmp_path / "out", **keys)

    return run
