"""Stacks of layers from several models, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

import frism_jax
from conversion import writer
from tests.helpers import stacks
from tests.helpers.cli import frism, in_a_process
from tests.helpers.mergekit_recipes import RECIPES, config_of, passthrough, together
from tests.helpers.vocabularies import EMBEDDING


@pytest.mark.parametrize(
    ("kind", "config", "dropped_key"),
    [
        ("llama", {}, None),
        ("qwen3", {"head_dim": 2, "use_sliding_window": True, "sliding_window": 2, "max_window_layers": 2}, None),
        ("gemma2", {"head_dim": 2, "sliding_window": 2, "tie_word_embeddings": False}, "layer_types"),
        ("smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": False, "pad_token_id": 0}, None),
    ],
)
def test_transformers_runs_a_stack_as_it_runs_the_layers_that_it_is_made_of(merge, tmp_path, kind, config, dropped_key):
    folders = [stacks.build_llm(tmp_path / name, kind, **config) for name in "ab"]
    for model in folders:  # Earlier releases of transformers derived this key, and did not save it.
        kept = {key: value for key, value in config_of(model).items() if key != dropped_key}
        (model / "config.json").write_text(json.dumps(kept))
    merge(passthrough((folders[0], 1, 4), (folders[1], 1, 3), (folders[1], 0, 1)))

    def load(model):
        return transformers.AutoModelForCausalLM.from_pretrained(model, output_loading_info=True)

    stacked, loading = load(tmp_path / "out")
    assert not any(loading.values())
    (first, _), (second, _) = map(load, folders)
    first.model.layers = torch.nn.ModuleList(
        [*first.model.layers[1:], *second.model.layers[1:3], second.model.layers[0]]
    )
    first.model.norm, first.lm_head, first.config.num_hidden_layers = second.model.norm, second.lm_head, 6
    if hasattr(first.config, "layer_types"):
        first.config.layer_types = [first.config.layer_types[layer] for layer in (1, 2, 3, 1, 2, 0)]
    tokens = torch.tensor([[1, 4, 2, 3, 1, 2]])
    torch.testing.assert_close(stacked(tokens).logits, first(tokens, use_cache=False).logits)
    assert stacked.generate(tokens, max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (1, 8)


@pytest.mark.parametrize(
    ("first", "last", "head"), [("tied-a", "b", "lm_head.weight"), ("a", "tied-b", "model.embed_tokens.weight")]
)
def test_the_head_is_that_of_the_last_slice_if_one_model_is_untied(merge, tmp_path, first, last, head):
    merge(passthrough((first, 0, 2), (last, 2, 4)))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not model.config.tie_word_embeddings
    np.testing.assert_array_equal(model.lm_head.weight.detach(), stacks.weights_of(last)[head])


def test_a_token_that_a_slices_model_lacks_gets_its_row_from_another_slice(merge, tmp_path):
    merge(passthrough(("base", 0, 2), ("chat", 0, 2), tokenizer_source="union"))
    merged, chat = (
        stacks.weights_of(model)[EMBEDDING][transformers.AutoTokenizer.from_pretrained(model).vocab["<|im_end|>"]]
        for model in (tmp_path / "out", "chat")
    )
    np.testing.assert_array_equal(merged, chat)


def test_a_head_from_fewer_models_than_the_last_slice_has_is_named(merge):
    recipe = together(("b", 2, 4), ("c", 2, 4))
    result = merge(recipe | {"slices": passthrough(("a", 0, 2))["slices"] + recipe["slices"]})
    assert any("the head, comes from b alone" in warning for warning in result["warnings"])


def test_a_vlm_gains_a_layer_and_keeps_the_modules_that_the_recipe_leaves_out(merge, tmp_path):
    merge(passthrough(("vl-a", 0, 2), ("vl-b", 1, 2)))
    model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(loading.values()) and len(model.model.language_model.layers) == 3
    written = stacks.weights_of(tmp_path / "out")
    for name, value in stacks.weights_of("vl-a").items():
        assert "visual" not in name or np.array_equal(written[name], value)


def test_a_slice_of_all_the_decoders_layers_leaves_the_other_modules_alone(merge, tmp_path):
    recipe = together(("vl-a", 0, 2), ("vl-b", 0, 2))
    recipe["modules"] = {"text_decoder": {"slices": recipe.pop("slices")}}
    merge(recipe)
    written, first, second = map(stacks.weights_of, (tmp_path / "out", "vl-a", "vl-b"))
    for name, value in first.items():
        np.testing.assert_allclose(written[name], value if "visual" in name else (value + second[name]) / 2, atol=1e-6)


def test_the_towers_config_follows_its_layers(merge, tmp_path):
    tower = {"slices": passthrough(("vl-a", 1, 3), ("vl-b", 0, 2))["slices"]}
    merge({"merge_method": "passthrough", "modules": {"vision_tower": tower}})
    config = config_of(tmp_path / "out")["vision_config"]
    assert (config["depth"], config["fullatt_block_indexes"]) == (4, [0, 3])


def test_passthrough_from_our_keys_takes_the_donors_selected_tensors(folder, tmp_path):
    keys = {"vlm": folder / "a", "donor": folder / "b", "layers": "1-2"}
    frism_jax.merge(method="passthrough", out=tmp_path / "out", **keys)
    vlm, donor = stacks.weights_of(folder / "a"), stacks.weights_of(folder / "b")
    for name, value in stacks.weights_of(tmp_path / "out").items():
        is_selected = "proj" in name and (".1." in name or ".2." in name)
        np.testing.assert_allclose(value, (donor if is_selected else vlm)[name], atol=1e-6)


@pytest.mark.slow
def test_one_slice_of_all_layers_is_an_ordinary_merge(merge, tmp_path):
    sources = [{"model": model, "layer_range": [0, 4]} for model in "ab"]
    result = merge(RECIPES["slerp, of the first layers"] | {"slices": [{"sources": sources}]}, adapter_rank=None)
    assert "stack" not in result and result["energy"] > 0
    assert frism("plan", tmp_path / "recipe.yml", "--topology", "80gb", "--estimate").exit_code == 0


def test_keys_for_layers_that_are_only_copied_are_named(merge, tmp_path):
    (warning,) = merge(passthrough(("a", 0, 3)), scale=0.5)["warnings"]
    assert warning.startswith("No slice has a donor") and warning.endswith("no effect: scale.")
    (warning,) = frism_jax.merge(out=tmp_path / "other", stack=[{"vlm": "a", "method": "slerp"}])["warnings"]
    assert warning.startswith("Slice 1 has no donor") and warning.endswith("no effect: method.")


def test_an_interrupted_stack_keeps_its_finished_shards(merge, tmp_path, monkeypatch):
    recipe, written, write = RECIPES["linear, of other layers of each model"], [], writer.write_tensor_file

    def write_or_stop(path, *arguments, **options):
        written.append(path.name)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write(path, *arguments, **options)

    monkeypatch.setattr(writer, "SHARD_BYTES", 1000)
    monkeypatch.setattr(writer, "write_tensor_file", write_or_stop)
    with pytest.raises(KeyboardInterrupt):
        merge(recipe)
    merge(recipe)
    assert written.count(written[0]) == 1 and written.count(written[2]) == 2
    with np.load(stacks.RECORDED) as recorded:
        expected = recorded["linear, of other layers of each model"]
    np.testing.assert_allclose(stacks.describe(tmp_path / "out")[0], expected, atol=1e-5)


@pytest.mark.slow
def test_memory_does_not_grow_with_depth(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
    a, b = (str(stacks.build_llm(tmp_path / name, **sizes)) for name in "ab")
    code = (
        "import re, sys, frism_jax; frism_jax.merge(sys.argv[1], out=sys.argv[2]); "
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    peaks = []
    for repeats in (2, 16):  # The second output is 470 MB larger.
        recipe = together((a, 0, 2), (b, 0, 2))
        path = stacks.write_recipe(recipe | {"slices": recipe["slices"] * repeats}, tmp_path / "recipe.yml")
        peaks.append(1024 * int(in_a_process(code, path, tmp_path / f"out-{repeats}").stdout))
    print(peaks)
    assert peaks[1] - peaks[0] < 100e6
