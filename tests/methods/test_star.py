"""STAR against a float64 SVD."""

import jax.numpy as jnp
import numpy as np
import pytest

import frism_jax
from frism_jax.methods.star import direction_gains
from tests.helpers import reference


def star(delta, eta):
    u, s, vt = np.linalg.svd(delta, full_matrices=False)
    rank = next(rank for rank in range(1, len(s) + 1) if s[:rank].sum() >= eta * s.sum())
    return s.sum() / s[:rank].sum() * (u[:, :rank] * s[:rank]) @ vt[:rank]


@pytest.mark.parametrize(("keys", "eta"), [({}, 0.4), ({"star_eta": 0.8}, 0.8)])
def test_two_donors_match_the_reference(models, more, tmp_path, keys, eta):
    pairs = {"donor": [models.donor, more.donor], "base": [models.base, more.base], "weight": [0.5, 0.25]}
    out = tmp_path / "out"
    frism_jax.merge(out=out, vlm=models.vlm, method="star", scale=0.7, out_dtype="float32", **pairs, **keys)
    first, second = map(reference.deltas, pairs["donor"], pairs["base"])
    updates = reference.deltas(out, models.vlm)
    for name in first:
        expected = 0.7 * (0.5 * star(first[name], eta) + 0.25 * star(second[name], eta))
        np.testing.assert_allclose(updates[name], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("eta", "expected"), [(0, [2, 0, 0, 0]), (0.5, [2, 0, 0, 0]), (0.51, [8 / 7, 8 / 7, 0, 0]), (1, [1, 1, 1, 0])]
)
def test_the_fewest_directions_that_reach_eta_are_kept(eta, expected):
    np.testing.assert_allclose(direction_gains(jnp.array([4.0, 3.0, 1.0, 0.0]), eta), expected, rtol=1e-6)
