"""`inject` on parts of a tree and with several scales, against a float64 SVD."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frism_jax import InputError, decompose
from frism_jax.merging.injection import inject

# As many layers as directions and as columns, so that a scale along the wrong axis would broadcast too.
SHAPES = {"q_proj": (3, 3, 3), "up_proj": (3, 3, 5), "down_proj": (3, 5, 3)}
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
DELTAS = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
GATES = {name: RNG.uniform(size=(3, 3)).astype(np.float32) for name in SHAPES}
PARAMS = {"layers": WEIGHTS, "norm": np.ones(3, np.float32)}
BY_LAYER = np.array([0.5, 0.0, -2.0])


@pytest.fixture(scope="module")
def basis():
    return jax.jit(decompose)({"layers": DELTAS})


def gated_delta(name):
    u, s, vt = np.linalg.svd(DELTAS[name].astype(np.float64), full_matrices=False)
    return (u * (GATES[name] * s)[:, None, :]) @ vt


def only(tree, names):
    return {"layers": {name: tree[name] for name in names}}


@pytest.mark.parametrize(
    ("in_basis", "in_gates"),
    [(SHAPES, ["up_proj"]), (["up_proj"], SHAPES), (["q_proj", "up_proj"], ["up_proj", "down_proj"])],
)
def test_what_is_left_out_gets_nothing_added(basis, in_basis, in_gates):
    merged = inject(PARAMS, only(basis["layers"], in_basis), only(GATES, in_gates), 0.7)
    np.testing.assert_allclose(
        merged["layers"]["up_proj"], WEIGHTS["up_proj"] + 0.7 * gated_delta("up_proj"), atol=1e-4
    )
    assert merged["layers"]["q_proj"] is WEIGHTS["q_proj"] and merged["layers"]["down_proj"] is WEIGHTS["down_proj"]
    assert merged["norm"] is PARAMS["norm"]


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (BY_LAYER, dict.fromkeys(SHAPES, BY_LAYER)),
        (BY_LAYER.tolist(), dict.fromkeys(SHAPES, BY_LAYER)),
        ({"layers": BY_LAYER[:, None, None]}, dict.fromkeys(SHAPES, BY_LAYER)),
        ({"layers": {"q_proj": BY_LAYER, "up_proj": 0.3}}, {"q_proj": BY_LAYER, "up_proj": 0.3, "down_proj": 0}),
    ],
)
def test_scales_by_layer_and_by_projection(basis, scale, expected):
    merged = jax.jit(inject)(PARAMS, basis, {"layers": GATES}, scale)["layers"]
    for name in SHAPES:
        update = np.reshape(expected[name], (-1, 1, 1)) * gated_delta(name)
        np.testing.assert_allclose(merged[name], WEIGHTS[name] + update, atol=1e-4)


def test_gradients_and_vmap_over_scales_by_layer(basis):
    def total(gates, scale):
        return sum(leaf.sum() for leaf in inject(PARAMS, basis, gates, scale)["layers"].values())

    gradients = jax.jit(jax.vmap(jax.grad(total, argnums=(0, 1)), in_axes=(None, 0)))
    scales = np.stack([BY_LAYER, 1 + BY_LAYER])
    by_gate, by_scale = gradients(only(GATES, ["down_proj"]), scales)
    u, s, vt = np.linalg.svd(DELTAS["down_proj"].astype(np.float64), full_matrices=False)
    per_direction = u.sum(axis=1) * s * vt.sum(axis=2)
    np.testing.assert_allclose(by_gate["layers"]["down_proj"], scales[..., None] * per_direction, atol=2e-4)
    np.testing.assert_allclose(by_scale, [gated_delta("down_proj").sum(axis=(1, 2))] * 2, atol=2e-4)


def test_lists_are_trees_too(basis):
    merged = inject([WEIGHTS["q_proj"]] * 3, [basis["layers"]["q_proj"]] * 2, [None, GATES["q_proj"]], [1.0, 2.0])
    assert merged[0] is merged[2] is WEIGHTS["q_proj"]
    np.testing.assert_allclose(merged[1], WEIGHTS["q_proj"] + 2 * gated_delta("q_proj"), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gates": {"layers": {"qproj": 1.0}}}, "gates['layers'] has the key 'qproj', which params lacks there. Did"),
        ({"scale": {"layer": 1.0}}, "Did you mean 'layers'"),
        ({"basis": {"head": None}}, "basis has the key 'head'"),
        ({"basis": {"layers": DELTAS}}, "basis['layers']['q_proj'] is a ndarray, not a Basis"),
        ({"basis": jnp.ones(3)}, "params is a dict, but basis is a"),
        ({"params": {"layers": WEIGHTS | {"up_proj": WEIGHTS["down_proj"]}}}, "of shape (3, 3, 5), but params"),
        ({"params": "model"}, "such as model.params"),
        ({"gates": np.ones(4)}, "have shape (4,), which does not broadcast to its singular values, (3, 3)"),
        ({"gates": np.ones((2, 3, 3))}, "have shape (2, 3, 3)"),
        ({"gates": {"layers": {"q_proj": {"kernel": 1.0}}}}, "gates must be a number or an array, not a dict"),
        ({"gates": None}, "gates is None"),
        ({"scale": np.ones(4)}, "has shape (4,). Pass one number, or one for each of its 3 layers"),
        ({"scale": np.ones((3, 3))}, "has shape (3, 3)"),
    ],
)
def test_unknown_keys_and_wrong_shapes_are_named(basis, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        inject(**{"params": PARAMS, "basis": basis, "gates": 1.0} | changes)
