"""A merge that is known to be bad is refused, `force` writes it, and the defaults stay clear of such merges."""

import json
import re

import jax
import numpy as np
import pytest

import frism_jax
from frism_jax.evaluate import free_running
from frism_jax.jobs.merge import calibration, faults
from frism_jax.jobs.merge.settings import resolve_recipe
from frism_jax.methods.calibration import Calibration
from frism_jax.stats import Estimate
from tests.helpers import oracle, tiny
from tests.helpers.cli import flags, frism

STOP = (0,)
ENDED, ENDLESS, LOOPING = [5, 6, 7, 0], [5, 6, 7, 8], [5, 5, 5, 5, 5, 5, 0]


def refused_then_forced(out, message, **keys):
    """Returns the result of the forced merge, whose warnings give the reason for the refusal."""
    with pytest.raises(frism_jax.InputError, match=f"{message}.*--force"):
        frism_jax.merge(out=out, **keys)
    assert not out.exists() and not out.with_suffix(".private").exists()
    result = frism_jax.merge(out=out, force=True, **keys)
    assert any(re.search(message, warning) for warning in result["warnings"])
    return result


@pytest.mark.parametrize("data", [None, "builtin:scenes"])
def test_a_scale_of_200_is_refused(keys, tmp_path, data):
    changes = {"method": "task_arithmetic", "scale": 200, "data": data}
    done = frism("merge", *flags({k: v for k, v in (keys | changes).items() if v is not None}), "--out", tmp_path / "o")
    assert done.exit_code == 2 and "times as large as the weights" in done.stderr and not list(tmp_path.iterdir())


def test_a_merge_that_drifts_far_is_refused_and_its_training_is_kept(keys, tmp_path, caplog):
    caplog.set_level("INFO", "frism_jax")
    result = refused_then_forced(tmp_path / "out", "The held-out KL is", **keys | {"scale": 2, "alpha": 50})
    assert result["held_out_kl"]["value"] > faults.MAX_KL
    assert "Resuming after step 6" in caplog.text


def test_the_flag_insists(models, tmp_path):
    arguments = [
        "merge",
        *flags(models._asdict()),
        "--method",
        "task_arithmetic",
        "--scale",
        1e-3,
        "--out",
        tmp_path / "o",
    ]
    assert [frism(*arguments).exit_code, frism(*arguments, "--force").exit_code] == [2, 0]


@pytest.mark.parametrize(
    ("kl", "budget", "is_refused"),
    [
        ((0.07, 0.051, 0.09), 0.05, True),
        ((0.07, 0.049, 0.09), 0.05, False),
        ((0.07, None, None), 0.05, False),
        ((0.9, None, None), 0.05, True),
        ((11.5, 0.0, 24.3), 0.05, True),
        ((0.9, 0.8, 1.0), 1.0, False),
        ((0.45, 0.1, 0.8), None, True),
        ((0.35, 0.1, 0.6), None, False),
    ],
)
def test_which_kl_is_too_high(kl, budget, is_refused):
    assert bool(faults.kl_faults(Estimate(*kl), budget)) == is_refused


def test_a_kl_wholly_over_its_budget_is_refused(keys, tmp_path, monkeypatch):
    """The validation split is made to see no drift, as if it did not stand for the test split."""
    monkeypatch.setattr(Calibration, "validation_kl", lambda self, merged: 0.0)
    changes = {"method": "task_arithmetic", "kl_budget": 0.001, "scale": 0.3, "examples": 60, "held_out": 0.4}
    refused_then_forced(tmp_path / "out", "whole interval is over the budget", **keys | changes)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([ENDED] * 10, []),
        ([ENDLESS] * 6 + [ENDED] * 4, [True]),
        ([ENDLESS] * 2 + [ENDED] * 8, [False]),
        ([LOOPING] * 10, [True]),
    ],
)
def test_a_regression_must_be_more_than_chance(after, expected):
    found = free_running.regressions([ENDED] * 10, after, STOP, range(10))
    assert [regression.is_significant for regression in found] == expected


def test_a_model_that_loops_is_refused(keys, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "generate_all", lambda model, prompts, *rest: [[5] * 40] * len(prompts))
    changes = {"method": "task_arithmetic", "scale": 0.2, "held_out": 0.4, "examples": 60}
    refused_then_forced(tmp_path / "out", "repeats 97% of its phrases", **keys | changes)


def test_a_change_that_rounding_erases_is_refused_and_float32_keeps_it(models, tmp_path):
    keys = {**models._asdict(), "method": "task_arithmetic", "scale": 1e-3}
    refused_then_forced(tmp_path / "out", "outlives rounding. Set out_dtype", **keys)
    assert not frism_jax.merge(out=tmp_path / "wide", out_dtype="float32", **keys)["warnings"]


@pytest.mark.parametrize(
    ("step", "out_dtype", "expected"),
    [(1e-5, None, "float32"), (1e-5, "bfloat16", "bfloat16"), (0.1, None, "bfloat16")],
)
def test_saving_widens_the_dtype_to_keep_a_small_change(models, tmp_path, step, out_dtype, expected):
    model = frism_jax.load(models.base)
    moved = model.replace(params=jax.tree.map(lambda x: x + step, model.params))
    frism_jax.save(moved, tmp_path / "out", out_dtype=out_dtype)
    assert {str(value.dtype) for value in tiny.tensors_of(tmp_path / "out").values()} == {f"torch.{expected}"}


def test_a_training_that_rounding_would_erase_is_written_in_float32(models, tmp_path):
    (tmp_path / "rows.json").write_text(
        json.dumps([{"question": f"{n} + {n}?", "answer": str(2 * n)} for n in range(4)])
    )
    keys = {"method": "finetune", "llm_tuning": "full", "steps": 2, "batch_size": 2, "learning_rate": 1e-6}
    frism_jax.train(out=tmp_path / "out", vlm=models.base, data=tmp_path / "rows.json", **keys)
    name = "model.layers.0.mlp.up_proj.weight"
    change = tiny.tensors_of(tmp_path / "out")[name] - tiny.tensors_of(models.base)[name].float()
    assert (change != 0).float().mean() > 0.9


def test_a_merge_that_adds_nothing_is_refused_unless_its_scale_is_zero(models, tmp_path):
    keys = {**models._asdict(), "method": "task_arithmetic"}
    refused_then_forced(tmp_path / "out", "adds nothing", weight=0, **keys)
    assert frism_jax.merge(out=tmp_path / "zero", scale=0, **keys)["energy"] == 0


@pytest.mark.parametrize("method", ["linear", "slerp"])
def test_a_mean_of_weights_asks_for_its_scale(method):
    keys = {"vlm": "v", "donor": "d", "method": method}
    with pytest.raises(frism_jax.InputError, match="needs a scale"):
        resolve_recipe(None, keys, ())
    assert resolve_recipe(None, keys | {"scale": 1}, ()).scale == 1
    assert resolve_recipe(None, keys | {"kl_budget": 0.1}, ()).kl_budget == 0.1


@pytest.mark.parametrize(
    ("given", "functions", "budget"),
    [
        ({}, (), 0.05),
        ({"alpha": 2}, (), 0.05),
        ({"kl_budget": 0.2}, (), 0.2),
        ({"scale": 1}, (), None),
        ({"kl_budget": "null"}, (), None),
        ({"donor_prompts": "p"}, (), None),
        ({}, ("loss",), None),
        ({"method": "ties"}, (), None),
    ],
)
def test_frism_has_a_budget_unless_the_recipe_says_how_much_goes_in(given, functions, budget):
    keys = {"vlm": "v", "donor": "d", "objective": "paper", **given}
    assert resolve_recipe(None, keys, functions).kl_budget == budget


def test_the_default_merge_keeps_its_budget(keys, tmp_path):
    result = frism_jax.merge(out=tmp_path / "out", **{key: value for key, value in keys.items() if key != "scale"})
    assert result["kl_budget"] == 0.05 and result["scale"] < 1 and result["held_out_kl"]["low"] <= 0.05


def test_donor_prompts_that_all_exceed_max_length_are_refused(keys, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"question": "1 + 1?"}\n')
    changes = {"donor_prompts": tmp_path / "prompts.jsonl", "donor_max_new_tokens": 90, "max_length": 90, "steps": 1}
    refused_then_forced(tmp_path / "out", "None of the donor's 1 answers", **keys | changes | {"scale": 0.3})


def test_data_with_no_image_to_hold_out_is_refused(keys, tmp_path):
    tiny.noise_image(0).save(tmp_path / "a.png")
    (tmp_path / "data.json").write_text(json.dumps([{"image": "a.png", "question": f"{n}?"} for n in range(6)]))
    changes = {"data": tmp_path / "data.json", "method": "task_arithmetic", "scale": 0.1}
    refused_then_forced(tmp_path / "out", "too few images to hold any out", **keys | changes)


def test_a_generous_budget_does_not_skip_the_users_objective(keys, tmp_path):
    result = frism_jax.merge(
        out=tmp_path / "out", **keys | {"steps": 30}, kl_budget=100, loss=lambda terms: (terms.energy - 0.1) ** 2
    )
    assert result["selected_energy"] == pytest.approx(0.1, abs=0.03)


def test_ip_merging_reports_the_ratio_and_refuses_to_amplify(models, tmp_path):
    """The VLM has moved 17 times as far as the donor, and in the same direction."""
    base = tiny.tensors_of(models.base)
    step = {name: value.float() - base[name].float() for name, value in tiny.tensors_of(models.donor).items()}

    def moved(times):
        return lambda tensors: tensors.update({name: base[name].float() + times * step[name] for name in tensors})

    vlm, donor = (tiny.edited(models.base, tmp_path / str(times), moved(times)) for times in (1.7, 0.1))
    keys = {"vlm": vlm, "donor": donor, "base": models.base, "method": "ip_merging", "ip_rank": 1, "modules": "q_proj"}
    keys["ip_max_ratio"] = None
    result = refused_then_forced(tmp_path / "out", "17 times the donor's change.*--scale 0.059", **keys)
    np.testing.assert_allclose(list(result["ip_merging"][0]["ratio"].values()), 17, rtol=1e-3)
    assert frism_jax.merge(out=tmp_path / "capped", scale=0.059, **keys)["energy"] < 1


def test_a_recipe_with_a_custom_loss_needs_it_again(keys, tmp_path):
    def loss(terms):
        return (terms.energy - 0.1) ** 2

    frism_jax.merge(out=tmp_path / "out", **keys | {"steps": 2}, loss=loss)
    recipe = tmp_path / "out/frism/recipe.yaml"
    with_comment = recipe.with_name("format-1.yaml")
    text = recipe.read_text().replace("custom_functions:\n- loss\n", "")
    with_comment.write_text("# A custom loss was used, which this file cannot hold.\n" + text)
    for path in (recipe, with_comment):
        with pytest.raises(frism_jax.InputError, match="made with a custom loss"):
            frism_jax.merge(path, out=tmp_path / "again")
    assert resolve_recipe(with_comment, {}, ("loss",)).custom_functions == ("loss",)
    frism_jax.merge(recipe, out=tmp_path / "again", loss=loss)
    assert not oracle.changed_tensors(tmp_path / "again", tmp_path / "out")


def test_a_search_scores_a_bad_candidate_and_goes_on(models, tmp_path):
    suites = {"reasoning": "quadrants:test:4", "perception": "quadrants:validation:4"}
    keys = {suite: {"data": data, "max_new_tokens": 1} for suite, data in suites.items()}
    keys |= {**models._asdict(), "method": "ip_merging", "ip_top": 1, "ip_rank": 1, "modules": "q_proj"}
    keys |= {"split_images": False, "max_perception_loss": 1}
    with pytest.raises(frism_jax.InputError, match="IP-Merging would add"):
        frism_jax.search(out=tmp_path / "bad", space={"scale": [50]}, **keys)
    result = frism_jax.search(out=tmp_path / "out", space={"scale": [0.1, 50]}, **keys)
    assert [trial["keys"]["scale"] for trial in result["trials"]] == [0.1, 50]
    assert result["winner"]["keys"]["scale"] == 0.1


def test_a_search_refuses_an_unrelated_base_before_its_first_trial(models, more, tmp_path, caplog):
    caplog.set_level("INFO", "frism_jax")
    keys = {
        "reasoning": {"data": "quadrants:test:4"},
        "perception": {"data": "quadrants:train:4"},
        "method": "task_arithmetic",
    }
    with pytest.raises(frism_jax.InputError, match="weights are unrelated"):
        frism_jax.search(out=tmp_path / "out", space={"scale": [0.1]}, **models._asdict() | {"base": more.base}, **keys)
    assert "Trial" not in caplog.text


def test_members_that_share_no_base_are_not_fused(models, vlms, tmp_path):
    keys = {"member": [models.vlm, vlms("llava")], "base": models.base, "check": "weights", "split_images": False}
    with pytest.raises(frism_jax.InputError, match=r"must share a base.*--force"):
        frism_jax.fuse(out=tmp_path / "out", **keys)
    assert frism_jax.fuse(out=tmp_path / "out", force=True, **keys)["warnings"]
