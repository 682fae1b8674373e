"""mergekit's slices, modules, `model+adapter` and stages, against its recorded outputs and against transformers."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import frism_jax
from conversion import writer
from conversion.errors import InputError
from frism_jax.recipes import read_recipe
from tests.helpers import stacks, tiny
from tests.helpers.cli import frism, in_a_process
from tests.helpers.processes import launch
from tests.helpers.vocabularies import EMBEDDING

RECIPES = stacks.FORMS | stacks.EXAMPLES
QUICK = (
    *("passthrough", "passthrough, with scales at every level", "passthrough, with a union of tokenizers"),
    *("linear, of other layers of each model", "modules", "a model with an adapter", "stages"),
    "example: orcamini-platy-44layer",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return stacks.build_models(tmp_path_factory.mktemp("forms"))


@pytest.fixture
def merge(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)

    def run(recipe, **keys):
        return frism_jax.merge(stacks.write_recipe(recipe, tmp_path / "recipe.yml"), out=tmp_path / "out", **keys)

    return run


def passthrough(*slices, **keys):
    sources = [[{"model": str(model), "layer_range": list(ends)}] for model, *ends in slices]
    return {"merge_method": "passthrough", "slices": [{"sources": entries} for entries in sources]} | keys


def weight_bytes(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.safetensors")}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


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


def test_a_model_with_an_adapter_keeps_its_dtype(merge, tmp_path):
    half = tiny.edited("a", tmp_path / "c++", lambda tensors: tensors.update({k: v.half() for k, v in tensors.items()}))
    merge({"merge_method": "passthrough", "models": [{"model": f"{half}+lora"}]})
    written, name = stacks.weights_of(tmp_path / "out"), "model.layers.1.self_attn.q_proj"
    lora_a, lora_b = (stacks.weights_of("lora")[f"base_model.model.{name}.lora_{factor}.weight"] for factor in "AB")
    assert {value.dtype.name for value in written.values()} == {"float16"}
    expected = stacks.weights_of(half)[f"{name}.weight"] + 1.5 * lora_b @ lora_a
    np.testing.assert_allclose(written[f"{name}.weight"], expected, atol=2e-3)
    assert "vlm: local:c+++local:lora" in (tmp_path / "out/frism/recipe.yaml").read_text()


def test_passthrough_from_our_keys_takes_the_donors_selected_tensors(folder, tmp_path):
    keys = {"vlm": folder / "a", "donor": folder / "b", "layers": "1-2"}
    frism_jax.merge(method="passthrough", out=tmp_path / "out", **keys)
    vlm, donor = stacks.weights_of(folder / "a"), stacks.weights_of(folder / "b")
    for name, value in stacks.weights_of(tmp_path / "out").items():
        is_selected = "proj" in name and (".1." in name or ".2." in name)
        np.testing.assert_allclose(value, (donor if is_selected else vlm)[name], atol=1e-6)


@pytest.mark.slow
def test_the_manuals_recipes_in_our_keys_do_what_it_says(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"HuggingFaceTB/SmolLM2-135M-Instruct": "a-40", "HuggingFaceTB/SmolLM2-135M": "root-40"}
    for name, model in (names | {"VLM": "c", "DONOR": "a", "OTHER_DONOR": "b", "BASE": "root"}).items():
        shutil.copytree(folder / model, name)
    page = (
        (Path(__file__).parents[2] / "docs/mergekit.md")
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


@pytest.mark.slow
def test_one_slice_of_all_layers_is_an_ordinary_merge(merge, tmp_path):
    sources = [{"model": model, "layer_range": [0, 4]} for model in "ab"]
    result = merge(RECIPES["slerp, of the first layers"] | {"slices": [{"sources": sources}]}, adapter_rank=None)
    assert "stack" not in result and result["energy"] > 0
    assert frism("plan", tmp_path / "recipe.yml", "--topology", "80gb", "--estimate").exit_code == 0


def together(*sources, **keys):
    entries = [{"model": model, "layer_range": list(ends)} for model, *ends in sources]
    return {"merge_method": "linear", "parameters": {"weight": 1}, "slices": [{"sources": entries}]} | keys


MEAN = {"merge_method": "linear", "models": [{"model": "a"}, {"model": "b"}], "parameters": {"weight": 1}}
OF_MEAN = passthrough(("mean", 0, 4), ("c", 3, 4))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (passthrough(("a", 2, 5)), r"\[2, 5\] goes past the end of the decoder of a, which has 4"),
        (passthrough(("a", 3, 1)), "layer_range must be the first layer and the one after the last"),
        (passthrough(("a", 1, 1)), "leave the decoder no layer"),
        (passthrough(("a", 0, 2), ("lora", 0, 2)), "lora is a PEFT adapter"),
        (passthrough(("a+b", 0, 2)), "b is no PEFT adapter"),
        (passthrough(("a", 0, 2), ("base", 0, 2)), "intermediate_size is 6 against 4"),
        (passthrough(("a", 0, 2), ("vl-a", 0, 2)), "layer 0 of the second differs in self_attn.k_proj.bias"),
        (passthrough(("base", 0, 2), ("chat", 0, 2)), "Set tokenizer_source"),
        (passthrough(("a", 0, 2), models=[{"model": "a"}]), "Give one of 'models', 'slices' and 'modules'"),
        (passthrough(("a", 0, 2), input_model_parameters={}), "'input_model_parameters' is not supported"),
        (MEAN | {"parameters": {"weight": 1, "normalize": [True, False]}}, "normalize"),
        (MEAN | {"merge_method": "passthrough"}, "passthrough takes one model at a time"),
        (MEAN | {"models": [{"model": {"model": "a", "override_architecture": "X"}}]}, "'override_architecture' is"),
        (together(("a", 0, 2), ("b", 0, 3)), "2 layers of a and 3 of b"),
        (together(("a", 0, 2), ("a", 2, 4)), "a is named twice"),
        (together(("a", 0, 1), ("b", 1, 2), merge_method="ties", base_model="root"), "root is not among the sources"),
        (together() | {"slices": [{"sources": [], "residual_weight": 1}]}, "'residual_weight' is not supported"),
        ({"merge_method": "linear", "modules": {"audio_tower": {}}}, "'audio_tower' is not supported in modules"),
        ({"merge_method": "passthrough", "modules": {"vision_tower": {"models": [{"model": "a"}]}}}, "a has no vision"),
        ([MEAN, MEAN], "Two merges have no name"),
        ([MEAN | {"name": "a"}, MEAN], "in a circle: a -> a"),
        ([MEAN | {"name": "../mean"}, passthrough(("../mean", 0, 1))], "cannot be that of a merge's folder"),
        ([MEAN | {"name": "spare"}, MEAN], "No other merge uses 'spare'"),
        ([MEAN | {"name": "mean"}, passthrough(("mean", 0, 1), ("./absent", 0, 1))], "no folder './absent'"),
        ([MEAN | {"name": "mean"}, OF_MEAN | {"dtype": "int8"}], "Unknown out_dtype"),
    ],
)
def test_a_bad_recipe_is_refused_before_anything_is_written(merge, tmp_path, recipe, message):
    with pytest.raises(InputError, match=message):
        merge(recipe)
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.yml"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kl_budget": 0.1}, "cannot be made with kl_budget"),
        ({"vlm": "b"}, "cannot be set for all slices"),
        ({"on_step": print}, "functions that are passed from Python"),
        ({"intermediate_dir": "kept"}, "has no intermediate merges"),
    ],
)
def test_options_that_a_stack_cannot_have_are_refused(merge, keys, message):
    with pytest.raises(InputError, match=message):
        merge(RECIPES["passthrough"], **keys)


@pytest.mark.parametrize(("case", "message"), [("passthrough", "slices or modules"), ("stages", "several merges")])
def test_plan_refuses_these_forms_by_name(tmp_path, case, message):
    done = frism("plan", stacks.write_recipe(RECIPES[case], tmp_path / "recipe.yml"), "--topology", "80gb")
    assert done.exit_code == 2 and message in done.stderr


def test_plan_sizes_a_model_with_an_adapter_as_the_model(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    recipe = stacks.write_recipe(RECIPES["a base_model with an adapter"], tmp_path / "recipe.yml")
    with_adapter = frism_jax.plan(recipe, topology="80gb", estimate=True)
    without = frism_jax.plan(recipe, topology="80gb", estimate=True, vlm="b")
    assert with_adapter["storage_bytes"] == without["storage_bytes"]


def test_a_parameter_for_all_models_has_no_effect_under_one(tmp_path, caplog):
    def translate(**parameters):
        models = [{"model": "a", "parameters": {"weight": 1} | parameters}]
        recipe = {"merge_method": "della", "base_model": "root", "models": models}
        return read_recipe(stacks.write_recipe(recipe, tmp_path / "recipe.yml"))

    assert translate(**{"lambda": 0.9, "normalize": False}) == translate()
    assert "no effect under one model, in mergekit or here: lambda, normalize" in caplog.text


def test_the_tokenizers_models_may_have_the_long_form(tmp_path):
    def translate(model):
        tokens = {"x": {"source": model}, "y": {"source": {"kind": "model_token", "model": model, "token": "x"}}}
        recipe = MEAN | {"tokenizer": {"source": model, "tokens": tokens}}
        return read_recipe(stacks.write_recipe(recipe, tmp_path / "recipe.yml"))

    assert translate({"model": {"path": "owner/name", "revision": "v1"}}) == translate("owner/name@v1")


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
