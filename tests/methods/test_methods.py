"""Each training-free method through `merge`, against float64 references, with all the bases different."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import frism_jax
from frism_jax.jobs.merge.examples import gather_examples
from frism_jax.methods import MERGE_METHODS
from frism_jax.methods.frank import fit_decay
from frism_jax.methods.recipe import parse_merge_recipe
from tests.helpers import oracle, reference, tiny
from tests.helpers.reference import arrays, elect, trim


@pytest.fixture
def run(models, more, tmp_path):
    """Merges both donors, in float32, and returns each projection's update and the result."""

    def merge(**keys):
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        pairs = {"vlm": models.vlm, "donor": [models.donor, more.donor], "base": [models.base, more.base]}
        result = frism_jax.merge(out=out, **pairs | {"vlm_base": more.vlm_base, "out_dtype": "float32"} | keys)
        new, old = arrays(out), arrays(models.vlm)
        return {name: new[name] - old[name] for name in arrays(models.base) if "_proj" in name}, result

    return merge


@pytest.fixture(scope="module")
def deltas(models, more):
    """By name: the two donors' deltas, and the VLM's."""
    pairs = (models.donor, models.base), (more.donor, more.base), (models.vlm, more.vlm_base)
    first, second, vlm = (reference.deltas(*pair) for pair in pairs)
    return {name: (first[name], second[name], vlm[name]) for name in first}


W = [0.5, 0.25]
CASES = {
    "task_arithmetic": ({"weight": W}, lambda a, b, v: 0.5 * a + 0.25 * b),
    "ties": ({"weight": W, "density": [0.3, 0.6]}, lambda a, b, v: elect([trim(a, 0.3), trim(b, 0.6)], W)),
    "ties, voter": (
        {"vlm_role": "voter", "normalize": False},
        lambda a, b, v: elect([trim(a, 0.5), trim(b, 0.5)], [1, 1], False, voter=trim(v, 0.5)),
    ),
    "ties, member": (
        {"vlm_role": "member"},
        lambda a, b, v: elect([trim(x, 0.5) for x in (a, b, v)], [1] * 3) - v / 0.7,
    ),
    "breadcrumbs": ({"gamma": 0.05}, lambda a, b, v: trim(a, 0.5, 0.05) + trim(b, 0.5, 0.05)),
    "breadcrumbs_ties": ({}, lambda a, b, v: elect([trim(a, 0.5, 0.01), trim(b, 0.5, 0.01)], [1, 1], False)),
    "model_stock": ({}, lambda a, b, v: reference.model_stock([a, b, v]) - v / 0.7),
    "spectral_band": (
        {"band": [2, 5], "weight": W},
        lambda a, b, v: 0.5 * reference.band(a, 2, 5) + 0.25 * reference.band(b, 2, 5),
    ),
    "spectral_band, to the end": (
        {"band": "20-"},
        lambda a, b, v: reference.band(a, 20, 99) + reference.band(b, 20, 99),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_deterministic_methods(run, deltas, case):
    keys, formula = CASES[case]
    method = case.split(",")[0]
    # Trimming compiles slowly for each shape, and plain `ties` covers them all.
    modules = ["gate_proj", "up_proj"] if re.match("ties,|breadcrumbs", case) else ["projections"]
    updates, _ = run(method=method, scale=0.7, modules=modules, **keys)
    for name, entries in deltas.items():
        is_merged = modules == ["projections"] or name.split(".")[-2] in modules
        np.testing.assert_allclose(updates[name], 0.7 * formula(*entries) if is_merged else 0, atol=5e-6)


@pytest.mark.parametrize(
    ("method", "formula"), [("linear", lambda a, b, t: (1 - t) * a + t * b), ("slerp", reference.slerp)]
)
def test_methods_on_weights_need_no_base(run, models, method, formula):
    updates, _ = run(method=method, donor=models.donor, base=[], scale=0.1)
    vlm, donor = arrays(models.vlm), arrays(models.donor)
    for name, update in updates.items():
        np.testing.assert_allclose(vlm[name] + update, formula(vlm[name], donor[name], 0.1), atol=1e-6)


@pytest.mark.parametrize("method", ["dare", "dare_ties", "della", "della_linear"])
def test_random_methods_keep_density_and_norm_and_repeat_for_a_seed(run, models, deltas, method):
    keys = {"method": method, "donor": models.donor, "base": models.base, "density": 0.3}
    first, again, other = (run(**keys, seed=seed)[0] for seed in (1, 1, 2))
    for name, (delta, *_) in deltas.items():
        np.testing.assert_array_equal(first[name], again[name])
        assert not np.array_equal(first[name], other[name])
        assert np.abs(first[name]).sum() == pytest.approx(np.abs(delta).sum(), rel=1e-4)
        assert np.all(first[name] * delta >= 0)
    moved, sizes = (np.concatenate([x.ravel() for x in xs]) for xs in (first.values(), (deltas[n][0] for n in first)))
    large = np.abs(sizes) > np.median(np.abs(sizes))
    lean = 0.075 if "della" in method else 0
    assert np.mean(moved[large] != 0) == pytest.approx(0.3 + lean, abs=0.02)
    assert np.mean(moved[~large & (sizes != 0)] != 0) == pytest.approx(0.3 - lean, abs=0.02)


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"ip_rank": 1024, "ip_max_ratio": None}, {"rank": 1024, "max_ratio": None}),
        ({"ip_top": 0.3, "ip_temperature": 5, "ip_power": 1}, {"rank": 8, "temperature": 5, "power": 1}),
    ],
)
def test_ip_merging(run, deltas, keys, settings):
    updates, result = run(method="ip_merging", weight=W, **keys)
    expected = dict.fromkeys(deltas, 0)
    for donor, findings in enumerate(result["ip_merging"]):
        by_name = {
            name: reference.ip_merging(entries[2], entries[donor], **settings) for name, entries in deltas.items()
        }
        least = sorted(score for _, score in by_name.values())[-6] if "ip_top" in keys else 0.4
        chosen = {name for name, (_, score) in by_name.items() if score >= least}
        assert 0 < len(chosen) < len(deltas)
        assert {name.replace("text_model.", "") for name in findings["chosen"]} == chosen
        expected |= {name: expected[name] + W[donor] * by_name[name][0] for name in chosen}
    assert max(np.abs(update).max() for update in updates.values()) > 1e-3
    for name, update in updates.items():
        np.testing.assert_allclose(update, expected[name], atol=2e-5)


def test_ip_merging_warns_when_next_to_nothing_goes_in(run):
    with pytest.raises(frism_jax.InputError, match="adds nothing"):
        run(method="ip_merging", ip_threshold=0.99)
    _, result = run(method="ip_merging", ip_threshold=0, scale=0.01)
    assert result["energy"] > 0 and any("next to none" in warning for warning in result["warnings"])


def expected_frank(models, more, deltas, k):
    vlm_deltas, summed = {name: d[2] for name, d in deltas.items()}, {name: d[0] + d[1] for name, d in deltas.items()}
    merged, vlm = reference.frank(arrays(more.vlm_base), vlm_deltas, summed, k, 3), arrays(models.vlm)
    return {name: value - vlm[name] for name, value in merged.items()}


def test_frank_with_a_given_decay(run, models, more, deltas):
    updates, _ = run(method="frank", frank_k=0.8)
    for name, expected in expected_frank(models, more, deltas, 0.8).items():
        np.testing.assert_allclose(updates[name], expected, atol=1e-6)


@torch.no_grad()
@pytest.mark.slow
def test_frank_fits_its_decay_to_the_attention_that_transformers_pays_to_images(run, models, more, deltas):
    keys = {"method": "frank", "data": "builtin:scenes", "examples": 9, "max_new_tokens": 4, "split_images": False}
    updates, result = run(**keys, force=True)
    theirs, processor = oracle.load_vlm(models.vlm), frism_jax.load(models.vlm).processor
    theirs.set_attn_implementation("eager")
    shares = []
    for example in gather_examples(parse_merge_recipe(keys)).splits.train:
        inputs = oracle.process(processor, [(example.question, [example.images[0].open()])], do_image_splitting=False)
        (answer,) = oracle.their_tokens(theirs, inputs, 4)
        inputs |= {"input_ids": np.append(inputs["input_ids"], [answer], axis=1)}
        del inputs["attention_mask"]
        attention = torch.cat(theirs(**oracle.as_torch(inputs), output_attentions=True).attentions)
        is_image = inputs["input_ids"][0] == theirs.config.image_token_id
        shares.append(attention[:, :, -len(answer) - 1 : -1][..., is_image].sum(-1).mean(1))
    expected = torch.cat(shares, dim=1).mean(1).numpy()
    np.testing.assert_allclose(result["frank"]["image_attention"], expected, rtol=1e-4)
    k = np.log(expected[0] / expected[2]) / 2  # The least-squares slope through three evenly spaced points.
    for name, update in expected_frank(models, more, deltas, k).items():
        np.testing.assert_allclose(updates[name], update, atol=1e-5)
    assert fit_decay(0.3 * np.exp(-0.2 * np.arange(9))) == pytest.approx(0.2)


def test_a_custom_method(run, deltas):
    def method(tensor):
        assert tensor.name.endswith(f"{tensor.module}.weight") and f".{tensor.layer}." in tensor.name
        return jnp.where(tensor.vlm_delta * tensor.deltas[1] > 0, tensor.deltas[1], 0)

    updates, result = run(method=method, scale=0.5, weight=W)
    assert result["method"] == "custom"
    for name, (_, b, v) in deltas.items():
        np.testing.assert_allclose(updates[name], 0.125 * b * (b * v > 0), atol=1e-6)


ON_THE_VLMS_DELTA = ("model_stock", "frank", "nuslerp", "multislerp", "karcher", "selective_rl")
WITHOUT_DATA = sorted(MERGE_METHODS.keys() - {"frism", "distill", "custom", "regmean", "passthrough"})
SLOW_TO_COMPILE = {"nuslerp", "multislerp", "karcher", "sce", "ramplus_tl", "arcee_fusion"}


@pytest.mark.parametrize("method", tiny.mostly_slow(WITHOUT_DATA, *set(WITHOUT_DATA) - SLOW_TO_COMPILE))
def test_a_zero_delta_gives_no_nan(run, models, tmp_path, method):
    name = "model.layers.1.mlp.up_proj.weight"
    donor = tiny.edited(models.donor, tmp_path / "d", lambda t: t.update({name: tiny.tensors_of(models.base)[name]}))
    keys = {"ip_threshold": 0, "frank_k": 0.1, "band": "0-3", "layers": 1, "modules": "gate_proj,up_proj", "scale": 1}
    updates, _ = run(method=method, donor=donor, base=models.base, nearswap_t=0.01, force=True, **keys)
    assert all(np.isfinite(update).all() for update in updates.values())
    assert updates[name].any() == (method in ("linear", "slerp", *ON_THE_VLMS_DELTA))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "slerp", "scale": 0.5}, "joins two models"),
        ({"method": "dare", "vlm_role": "voter"}, "holds no vote"),
        ({"method": "model_stock", "kl_budget": 0.1}, "vlm_role=anchor"),
        ({"method": "della", "density": 0.9}, "Lower epsilon"),
        ({"method": "ties", "density": [0.1, 0.2, 0.3]}, "3 entries, but the number of donors is 2"),
        ({"method": "ties", "base": []}, "No base is named"),
        ({"method": "linear", "weight": [1, -1], "scale": 0.5}, "add up to zero"),
        ({"method": "spectral_band"}, "needs the directions"),
        ({"method": "spectral_band", "band": "32-"}, "no merged matrix has directions past 31"),
        ({"method": "ip_merging", "modules": "all"}, "only the blocks' matrices"),
        ({"method": "frank", "frank_k": 1, "modules": "embedding"}, "only tensors inside the blocks"),
        ({"method": "custom"}, "Pass it from Python"),
        ({"method": lambda tensor: None}, "returned NoneType"),
        ({"method": lambda tensor: tensor.weight * jnp.nan}, "gives NaN"),
    ],
)
def test_faults_are_named_and_leave_nothing(run, tmp_path, keys, message):
    with pytest.raises(frism_jax.InputError, match=message):
        run(**keys)
    assert not list(tmp_path.iterdir())


def test_a_model_that_is_the_base_is_no_member_of_the_stock(models, more, tmp_path):
    keys = {"vlm": models.base, "donor": [models.donor, more.sibling], "base": [f"{models.base}/"] * 2}
    frism_jax.merge(out=tmp_path / "out", **keys, method="model_stock", out_dtype="float32")
    first, second = (reference.deltas(donor, models.base) for donor in keys["donor"])
    for name, update in reference.deltas(tmp_path / "out", models.base).items():
        np.testing.assert_allclose(update, reference.model_stock([first[name], second[name]]), atol=1e-6)


def test_keys_of_other_methods_are_warned_of(run):
    _, result = run(method="task_arithmetic", density=0.2, steps=3)
    assert any(warning.endswith("density, steps, vlm_base.") for warning in result["warnings"])
