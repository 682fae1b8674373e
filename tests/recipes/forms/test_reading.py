"""Which of mergekit's forms are accepted, and how the others are refused."""

import pytest

from conversion.errors import InputError
from frism_jax.recipes import read_recipe
from tests.helpers import stacks
from tests.helpers.cli import frism
from tests.helpers.mergekit_recipes import MEAN, OF_MEAN, RECIPES, passthrough, together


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
