"""The Gram decomposition and the gated delta, against a float64 SVD."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frism_jax import decompose
from frism_jax.merging import exact, injection, spectra
from frism_jax.merging.injection import inject
from frism_jax.methods.frism import objective

SHAPES = [(12, 30), (30, 12), (16, 16)]


def separated(shape, seed=0):
    """A matrix whose singular values each stand 20% below the last."""
    rng, rank = np.random.default_rng(seed), min(shape)
    u, v = (np.linalg.qr(rng.normal(size=(side, rank)))[0] for side in shape)
    return ((u * 0.8 ** np.arange(rank)) @ v.T).astype(np.float32)


def svd(matrix):
    return np.linalg.svd(matrix.astype(np.float64), full_matrices=False)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("shape", SHAPES)
def test_gated_delta_and_gradient(shape):
    rng = np.random.default_rng(1)
    delta, (weight, probe), logits = separated(shape), rng.normal(size=(2, *shape)), rng.normal(size=min(shape))
    u, s, vt = svd(delta)
    z = sigmoid(logits)
    basis = decompose(delta)

    def merged(logits):
        return inject(jnp.asarray(weight), basis, jax.nn.sigmoid(logits), scale=0.7)

    np.testing.assert_allclose(basis.values, s, rtol=1e-4)
    np.testing.assert_allclose(merged(logits), weight + 0.7 * (u * (z * s)) @ vt, atol=1e-5)
    gradient = jax.grad(lambda logits: jnp.sum(merged(logits) * probe))(logits)
    np.testing.assert_allclose(gradient, 0.7 * np.diag(u.T @ probe @ vt.T) * s * z * (1 - z), atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_rank_keeps_the_largest_directions(shape):
    delta = separated(shape)
    u, s, vt = svd(delta)
    basis = decompose(delta, rank=3)
    np.testing.assert_allclose(inject(np.zeros_like(delta), basis, 1.0), (u[:, :3] * s[:3]) @ vt[:3], atol=1e-5)
    assert objective.energy_share(jnp.ones(3), basis) == pytest.approx(np.sum(s[:3] ** 2) / np.sum(s**2), rel=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_open_gates_return_any_delta_and_closed_ones_nothing(seed):
    """Low rank, repeated values, zero and very small deltas included."""
    rng = np.random.default_rng(seed)
    rows, columns = [(7, 11), (11, 7), (1, 7)][seed % 3]
    rank, size = rng.integers(0, 8), 10.0 ** rng.integers(-15, 4)
    delta = (size * rng.integers(-1, 2, (rows, rank)) @ rng.integers(-1, 2, (rank, columns))).astype(np.float32)
    weight = rng.normal(size=delta.shape).astype(np.float32)
    basis = decompose(delta)
    assert np.all(np.diff(basis.values) <= 0)
    np.testing.assert_allclose(inject(np.zeros_like(delta), basis, 1.0), delta, atol=2e-5 * size)
    np.testing.assert_array_equal(inject(weight, basis, 0.0), weight)


def test_a_zero_delta_changes_nothing():
    np.testing.assert_array_equal(inject(jnp.ones((3, 4)), decompose(jnp.zeros((3, 4))), 0.5), 1)


def test_trees_stacks_jit_and_vmap():
    stack = np.stack([separated((6, 9), seed) * (seed + 1) for seed in range(3)])
    params = {"block": {"w": jnp.zeros((3, 6, 9), jnp.bfloat16), "norm": jnp.ones(4)}, "head": jnp.ones((2, 2))}
    basis = jax.jit(decompose)({"block": {"w": stack}})
    np.testing.assert_allclose(basis["block"]["w"].values, svd(stack)[1], rtol=1e-4)
    np.testing.assert_allclose(jax.vmap(decompose)(stack).values, svd(stack)[1], rtol=1e-4)
    assert inject(params, basis, 1.0)["head"] is params["head"]
    merged = jax.jit(inject)(params, basis, {"block": {"w": jnp.array([[1.0], [0.0], [0.5]])}}, 2.0)["block"]["w"]
    assert merged.dtype == jnp.bfloat16
    np.testing.assert_allclose(merged.astype(np.float32), stack * [[[2]], [[0]], [[1]]], rtol=2**-8, atol=1e-5)


def test_gates_of_arbitrary_directions_get_no_gradient():
    values = jnp.array([[1.0, 2e-3, 5e-4], [1e-4, 1e-5, 0.0]])
    gradient = jax.grad(lambda logits: objective.GATINGS["spectral"].apply(logits, values).sum())(jnp.zeros((2, 3)))
    np.testing.assert_array_equal(gradient, [[0.25, 0.25, 0], [0.25, 0.25, 0]])


@pytest.mark.parametrize(("gating", "count"), [("spectral", 530_432), ("matrix", 28 * 7)])
def test_the_papers_7b_model_has_its_number_of_gates(gating, count):
    sides = [(3584, 3584), (3584, 512), (3584, 512), (3584, 3584), (3584, 18944), (3584, 18944), (18944, 3584)]
    delta = [jax.ShapeDtypeStruct((28, *shape), jnp.float32) for shape in sides]
    gates = jax.eval_shape(lambda delta: objective.init_gates(objective.GATINGS[gating], decompose(delta)), delta)
    assert sum(leaf.size for leaf in gates) == count


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("layers", "rank"), [(None, None), (3, 4)])
def test_u_s_vt_are_numpys_up_to_the_signs(shape, layers, rank):
    delta = np.stack([separated(shape, seed) for seed in range(layers)]) if layers else separated(shape)
    u, s, vt = svd(delta)
    basis = jax.jit(decompose, static_argnums=1)(delta, rank)
    signs = np.sign(np.sum(basis.u * u[..., :rank], axis=-2))
    np.testing.assert_allclose(basis.s, s[..., :rank], rtol=1e-4)
    np.testing.assert_allclose(basis.u * signs[..., None, :], u[..., :rank], atol=1e-3)
    np.testing.assert_allclose(basis.vt * signs[..., None], vt[..., :rank, :], atol=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("true_rank", "size"), [(0, 1), (2, 1), (2, 1e-15)])
def test_u_and_vt_are_orthonormal_past_the_matrixs_rank(shape, true_rank, size):
    rng = np.random.default_rng(0)
    unit = rng.normal(size=(shape[0], true_rank)) @ rng.normal(size=(true_rank, shape[1]))
    basis = decompose((size * unit).astype(np.float32))
    np.testing.assert_allclose(basis.u.T @ basis.u, np.eye(min(shape)), atol=1e-5)
    np.testing.assert_allclose(basis.vt @ basis.vt.T, np.eye(min(shape)), atol=1e-5)
    np.testing.assert_allclose((basis.u * basis.s) @ basis.vt, size * unit, atol=1e-4 * size)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("shape", [(12, 7), (7, 12)])
def test_the_host_finds_the_same_basis(monkeypatch, platform, shape):
    monkeypatch.setattr(spectra, "platform_of", lambda *_: platform)
    monkeypatch.setattr(spectra, "_LARGE_SIDE", 1)
    monkeypatch.delattr(spectra, "_decompose_on_device")
    delta = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    u, s, vt = svd(delta)
    for size in (1, 1e-15, 0):
        basis = spectra.decompose_compiled(size * delta, 3)
        np.testing.assert_allclose(basis.left @ basis.right, size * (u[:, :3] * s[:3]) @ vt[:3], atol=1e-5 * size)
    for bad in (np.nan, np.inf):
        delta[0, 0] = bad
        assert not np.isfinite(spectra.fold(spectra.decompose_compiled(delta, 3), np.ones(3))).all()


def test_the_platform_is_that_of_the_arguments_or_of_the_default_device(monkeypatch):
    committed = jax.device_put(np.ones(2), jax.devices("cpu")[0])
    uncommitted = jnp.ones(2)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with jax.default_device(jax.devices("cpu")[0]):
        assert exact.jit_per_platform(jnp.sum)(np.ones(2)) == 2  # A CPU would refuse the TPU's compiler options.
    with jax.default_device("tpu"):
        assert exact.platform_of(np.ones(2), uncommitted) == "tpu"
        assert exact.platform_of(np.ones(2), {"nested": committed}) == "cpu"


@pytest.mark.parametrize("module", [spectra, injection])
def test_the_examples_in_the_docstrings(module):
    outcome = doctest.testmod(module)
    assert outcome.attempted and not outcome.failed
