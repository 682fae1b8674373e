"""Merges whose models are the outputs of earlier merges in the same recipe."""

import shutil

import numpy as np
import pytest

import frism_jax
from conversion.errors import InputError
from tests.helpers import stacks
from tests.helpers.mergekit_recipes import MEAN, OF_MEAN, config_of, passthrough, weight_bytes
from tests.helpers.processes import launch


def test_finished_stages_are_kept_until_their_inputs_change(merge, tmp_path):
    model = shutil.copytree("a", tmp_path / "model")
    stages = [MEAN | {"name": "mean", "models": [{"model": str(model)}, {"model": "b"}]}]
    with pytest.raises(InputError, match="goes past the end"):
        merge([*stages, passthrough(("mean", 0, 5))])
    assert merge([*stages, OF_MEAN])["reused"] == ["mean"]
    assert not (tmp_path / "out.stages").exists()

    def rerun():
        return merge([*stages, OF_MEAN], intermediate_dir=tmp_path / "kept", overwrite=True)["reused"]

    assert (rerun(), rerun()) == ([], ["mean"])
    before = weight_bytes(tmp_path / "out")
    shutil.copy("c/model.safetensors", model)
    assert rerun() == [] and weight_bytes(tmp_path / "out") != before
    (tmp_path / "kept/mean/model.safetensors").unlink()
    assert rerun() == []


def test_an_output_that_has_taken_a_stages_folder_is_not_replaced(merge, tmp_path):
    stages, kept = [MEAN | {"name": "mean"}, OF_MEAN], tmp_path / "kept"
    merge(stages, intermediate_dir=kept)
    shutil.rmtree(kept / "mean")
    (tmp_path / "out").rename(kept / "mean")
    before = weight_bytes(kept / "mean")
    with pytest.raises(InputError, match="mean exists already"):
        merge(stages, intermediate_dir=kept)
    assert weight_bytes(kept / "mean") == before


def test_stages_from_python_may_name_their_models_by_path_objects(folder, tmp_path):
    mean = {"method": "linear", "scale": 0.5, "vlm": folder / "a", "donor": [folder / "b"]}
    keys = mean | {"donor": "stage:1", "intermediates": [mean | {"name": "mean"}], "intermediate_dir": tmp_path}
    frism_jax.merge(out=tmp_path / "out", **keys)
    name = "model.layers.1.mlp.up_proj.weight"
    a, b, written = (stacks.weights_of(model)[name] for model in (folder / "a", folder / "b", tmp_path / "out"))
    np.testing.assert_allclose(written, 0.75 * a + 0.25 * b, atol=1e-6)

    keys |= {"vlm": tmp_path / "out", "intermediates": [mean | {"name": "out"}]}
    with pytest.raises(InputError, match="would replace an input"):
        frism_jax.merge(out=tmp_path / "again", overwrite=True, **keys)


@pytest.mark.parametrize("last", [OF_MEAN, MEAN | {"models": [{"model": "mean"}, {"model": "c"}]}])
def test_the_card_names_the_models_and_licences_behind_a_stage(merge, tmp_path, last):
    model = shutil.copytree("b", tmp_path / "restricted")
    (model / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    merge([MEAN | {"name": "mean", "models": [{"model": "a"}, {"model": str(model)}]}, last])
    card = (tmp_path / "out/README.md").read_text()
    assert "| earlier merge | `restricted` | `cc-by-nc-4.0` |" in card and card.count("`c`") == 1


@pytest.mark.slow
def test_a_stack_of_stages_has_the_same_bytes_on_any_devices_and_hosts(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48}
    root = stacks.build_llm(tmp_path / "root", distance=0, **sizes)
    a, b = (stacks.build_llm(tmp_path / name, **sizes) for name in "ab")
    slices = [
        {"sources": [{"model": str(model), "layer_range": ends} for model in models]}
        for ends, models in (([0, 3], (root, "grown", b)), ([1, 2], (root,)), ([1, 4], (root, a)))
    ]
    final = {"merge_method": "dare_ties", "base_model": str(root), "parameters": {"weight": [0.3, 0.8], "density": 0.5}}
    grown = passthrough((a, 0, 4), (b, 3, 4), name="grown", parameters={"scale": [1, 0.9]})
    recipe = stacks.write_recipe([grown, final | {"slices": slices}], tmp_path / "recipe.yml")

    outputs = []
    for devices, hosts in ((1, 1), (8, 1), (1, 2)):
        out = tmp_path / f"out-{devices}-{hosts}"
        for process in launch([["merge", recipe, "--out", out]], devices, hosts):
            process.results()
        outputs.append((weight_bytes(out), config_of(out)))
    assert len(outputs[0][0]) > 1 and outputs[0] == outputs[1] == outputs[2]
