"""The tiny models that the recipes name, and a merge that runs in their folder."""

import pytest

import frism_jax
from tests.helpers import stacks


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return stacks.build_models(tmp_path_factory.mktemp("forms"))


@pytest.fixture
def merge(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)

    def run(recipe, **keys):
        return frism_jax.merge(stacks.write_recipe(recipe, tmp_path / "recipe.yml"), out=tmp_path / "out", **keys)

    return run
