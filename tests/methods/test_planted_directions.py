"""FRISM as published and IP-Merging select the directions that were planted for them, and their controls do not."""

import copy

import numpy as np
import pytest
import torch
import yaml

import frism_jax
from frism_jax.merging.deltas import projections
from frism_jax.methods.ip_merging import IPMerging
from tests.helpers import oracle, tiny
from tests.helpers.reference import arrays

UNUSED_CHANNELS = [0, 2]
IMAGE_CHANNEL = 1
SIZES = np.array([6.0, 4.0, 3.0])
"""The singular values along the channels 0, 1 and 2. The harmful direction is neither the largest nor the smallest."""
KL_BUDGET = 0.0002


def moved(source, folder, deltas):
    """A copy of a one-file model, with `deltas` added to the tensors of their names in float32."""

    def add(tensors):
        tensors |= {name: tensors[name].float() + torch.tensor(delta).float() for name, delta in deltas.items()}

    return tiny.edited(source, folder, add)


@pytest.fixture(scope="module")
def merge_planted(keys, models, tmp_path_factory):
    """Merges three directions of the first layer's values, and returns the fraction of each that went in, and the KL.

    Each direction reads one channel of the layer's input. Only images use `IMAGE_CHANNEL`, and nothing uses the others.
    """
    root = tmp_path_factory.mktemp("planted")
    vlm = frism_jax.load(models.vlm)
    params = copy.deepcopy(vlm.params)
    embedding = params["decoder"]["embed"]
    embedding["embedding"] = embedding["embedding"].at[:, :3].set(0)
    first_norm = params["decoder"]["layers"]["attention_norm"]
    first_norm["scale"] = first_norm["scale"].at[0, np.array(UNUSED_CHANNELS)].set(0)
    vlm_folder = frism_jax.save(vlm.replace(params=params), root / "vlm")

    delta = np.zeros((16, 32))
    delta[range(3), range(3)] = SIZES
    donor = moved(models.base, root / "donor", {"model.layers.0.self_attn.v_proj.weight": delta})
    shared = {key: keys[key] for key in ("base", "data", "examples", "max_new_tokens", "split_images")}
    shared |= {"vlm": vlm_folder, "donor": donor, "layers": 0, "modules": "v_proj", "kl_budget": KL_BUDGET}

    def merge(name, **method_keys):
        result = frism_jax.merge(out=root / name, out_dtype="float32", force=True, **shared, **method_keys)
        update = projections(frism_jax.load(root / name).params)["v_proj"][0] - projections(params)["v_proj"][0]
        return np.diagonal(update)[:3] / SIZES, result["held_out_kl"]["value"]

    return merge


def test_frism_closes_the_gate_of_a_direction_that_harms_vision_and_a_plain_scale_cannot(merge_planted):
    gated, gated_kl = merge_planted("frism", objective="paper", steps=30)
    plain, plain_kl = merge_planted("plain", method="task_arithmetic")
    assert gated_kl == pytest.approx(plain_kl, rel=0.25)
    np.testing.assert_allclose(plain, plain[IMAGE_CHANNEL], rtol=1e-3)
    assert gated[IMAGE_CHANNEL] < 0.4 * gated[UNUSED_CHANNELS].min()
    assert gated[UNUSED_CHANNELS].min() > 3 * plain.max()


WIDTH = tiny.DECODER["hidden_size"]
SPECTRUM = 0.02 * np.linspace(1, 0.2, WIDTH)
SHARED_DIRECTIONS = {"model.layers.0.self_attn.q_proj.weight": 1, "model.layers.1.self_attn.q_proj.weight": WIDTH - 1}
"""The one input direction that the two deltas share: a strong one in the first layer, and the weakest in the second."""
STRONG, WEAKEST = SHARED_DIRECTIONS
UNRELATED = "model.layers.2.self_attn.q_proj.weight"
RATIO = 30


@pytest.fixture(scope="module")
def ip_pair(models, tmp_path_factory):
    """Recipe keys for a VLM that has moved `RATIO` times as far as its donor, and the donor's shared components."""
    rng = np.random.default_rng(0)
    vlm_deltas, donor_deltas, components = {}, {}, {}
    for name in (STRONG, WEAKEST, UNRELATED):
        vlm_outputs, donor_outputs, inputs = (np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0] for _ in range(3))
        shared = SHARED_DIRECTIONS.get(name)
        others = [index for index in range(WIDTH) if index != shared]
        donor_inputs = inputs.copy()
        donor_inputs[others] = inputs[np.roll(others, 1)]
        vlm_deltas[name] = RATIO * (vlm_outputs * SPECTRUM) @ inputs
        donor_deltas[name] = (donor_outputs * SPECTRUM) @ donor_inputs
        if shared is not None:
            components[name] = SPECTRUM[shared] * np.outer(donor_outputs[:, shared], inputs[shared])

    root = tmp_path_factory.mktemp("ip")
    keys = {
        "vlm": moved(models.base, root / "vlm", vlm_deltas),
        "donor": moved(models.base, root / "donor", donor_deltas),
    }
    return keys | {"base": models.base, "method": "ip_merging", "modules": "q_proj"}, components


def assert_adds_only(expected, out, vlm):
    merged, original = arrays(out), arrays(vlm)
    for name in (STRONG, WEAKEST, UNRELATED):
        np.testing.assert_allclose(merged[name] - original[name], expected.get(name, 0), atol=1e-4)


def test_ip_merging_adds_the_strong_shared_direction_at_the_donors_size(ip_pair, tmp_path):
    keys, components = ip_pair
    result = frism_jax.merge(out=tmp_path / "out", **keys)
    assert_adds_only({STRONG: components[STRONG]}, tmp_path / "out", keys["vlm"])
    assert result["ip_merging"][0]["rank"] == WIDTH // 4
    assert "limited that factor to 1" in IPMerging.summary(result)[-1]


def test_ip_merging_as_published_also_takes_the_weakest_direction_and_enlarges_both(ip_pair, tmp_path):
    """A recipe that was saved before there was a limit on the ratio repeats that merge."""
    keys, components = ip_pair
    frism_jax.merge(out=tmp_path / "out", **keys, ip_rank=1024, ip_max_ratio=None, scale=0.1)
    expected = {name: 0.1 * RATIO * component for name, component in components.items()}
    assert_adds_only(expected, tmp_path / "out", keys["vlm"])

    recipe = tmp_path / "out.private/frism/recipe.yaml"
    earlier_keys = yaml.safe_load(recipe.read_text())
    assert earlier_keys.pop("ip_max_ratio") is None
    (tmp_path / "earlier.yaml").write_text(yaml.safe_dump(earlier_keys))
    frism_jax.merge(tmp_path / "earlier.yaml", out=tmp_path / "again")
    assert not oracle.changed_tensors(tmp_path / "again", tmp_path / "out")
