"""mergekit's `model+adapter`."""

import numpy as np

import frism_jax
from tests.helpers import stacks, tiny
from tests.helpers.mergekit_recipes import RECIPES


def test_a_model_with_an_adapter_keeps_its_dtype(merge, tmp_path):
    half = tiny.edited("a", tmp_path / "c++", lambda tensors: tensors.update({k: v.half() for k, v in tensors.items()}))
    merge({"merge_method": "passthrough", "models": [{"model": f"{half}+lora"}]})
    written, name = stacks.weights_of(tmp_path / "out"), "model.layers.1.self_attn.q_proj"
    lora_a, lora_b = (stacks.weights_of("lora")[f"base_model.model.{name}.lora_{factor}.weight"] for factor in "AB")
    assert {value.dtype.name for value in written.values()} == {"float16"}
    expected = stacks.weights_of(half)[f"{name}.weight"] + 1.5 * lora_b @ lora_a
    np.testing.assert_allclose(written[f"{name}.weight"], expected, atol=2e-3)
    assert "vlm: local:c+++local:lora" in (tmp_path / "out/frism/recipe.yaml").read_text()


def test_plan_sizes_a_model_with_an_adapter_as_the_model(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    recipe = stacks.write_recipe(RECIPES["a base_model with an adapter"], tmp_path / "recipe.yml")
    with_adapter = frism_jax.plan(recipe, topology="80gb", estimate=True)
    without = frism_jax.plan(recipe, topology="80gb", estimate=True, vlm="b")
    assert with_adapter["storage_bytes"] == without["storage_bytes"]
