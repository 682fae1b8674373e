"""Recipes with slices, modules, adapters and stages, against mergekit's recorded outputs and against the manual."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import frism_jax
from tests.helpers import stacks, tiny
from tests.helpers.cli import frism
from tests.helpers.mergekit_recipes import RECIPES, config_of, weight_bytes

QUICK = (
    *("passthrough", "passthrough, with scales at every level", "passthrough, with a union of tokenizers"),
    *("linear, of other layers of each model", "modules", "a model with an adapter", "stages"),
    "example: orcamini-platy-44layer",
)


@pytest.mark.parametrize("case", tiny.mostly_slow(RECIPES, *QUICK))
def test_the_output_is_mergekits_and_the_saved_recipe_repeats_it(merge, folder, tmp_path, monkeypatch, case):
    result = merge(RECIPES[case])
    assert not [warning for warning in result["warnings"] if "effect" in warning or "filters" in warning]
    weights, facts = stacks.describe(tmp_path / "out")
    with np.load(stacks.RECORDED) as recorded:
        assert json.loads(facts) == json.loads(recorded[f"{case}: facts"].tobytes())
        np.testing.assert_allclose(weights, recorded[case], atol=1e-5, rtol=0)

    for file in (tmp_path / "out").rglob("*.*"):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    monkeypatch.chdir(tmp_path)
    frism_jax.merge("out/frism/recipe.yaml", out="again")
    assert weight_bytes("again") == weight_bytes("out")
    assert config_of(tmp_path / "again") == config_of(tmp_path / "out")
    assert not list(tmp_path.glob("*.stages"))


@pytest.mark.slow
def test_the_manuals_recipes_in_our_keys_do_what_it_says(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"HuggingFaceTB/SmolLM2-135M-Instruct": "a-40", "HuggingFaceTB/SmolLM2-135M": "root-40"}
    for name, model in (names | {"VLM": "c", "DONOR": "a", "OTHER_DONOR": "b", "BASE": "root"}).items():
        shutil.copytree(folder / model, name)
    page = (
        (Path(__file__).parents[3] / "docs/mergekit.md")
        .read_text()
        .partition("## Stacking")[2]
        .partition("## Tokens")[0]
    )
    for out, block in zip(("stack", "stages"), re.findall(r"```yaml\n(.*?)```", page, re.DOTALL), strict=True):
        Path("recipe.yaml").write_text(block)
        done = frism("merge", "recipe.yaml", "--out", out)
        assert done.exit_code == 0, done.output
        assert out != "stack" or "182 tensors were merged by slerp, and 181 were copied." in done.stdout

    stacked, source = stacks.weights_of("stack"), stacks.weights_of(folder / "a-40")
    name = "model.layers.{}.mlp.up_proj.weight"
    np.testing.assert_allclose(stacked[name.format(20)], source[name.format(10)], atol=1e-6)
    assert not np.allclose(stacked[name.format(39)], source[name.format(29)], atol=1e-2)
    a, b, c, root = (stacks.weights_of(folder / model)[name.format(1)] for model in ("a", "b", "c", "root"))
    np.testing.assert_allclose(stacks.weights_of("stages")[name.format(1)], c + 0.2 * ((a + b) / 2 - root), atol=1e-6)
