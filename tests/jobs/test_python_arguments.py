"""What Python users pass to jobs: unusual optimizers, changed models, and arguments of the wrong kind."""

import jax
import numpy as np
import optax
import pytest

import frism_jax


def test_an_optimizer_is_given_the_loss(keys, tmp_path):
    """With a patience of one step and a threshold that no step meets, the rate falls to nothing at the second."""
    plateau = optax.contrib.reduce_on_plateau(factor=1e-9, patience=1, rtol=0, atol=1e3)
    energies = []
    frism_jax.merge(
        out=tmp_path / "out",
        optimizer=optax.chain(optax.adam(0.5, eps=1e-12), plateau),
        on_step=lambda step, metrics: energies.append(metrics["energy"]),
        **keys | {"steps": 4, "scale": 0.3},
    )
    assert energies[1] != pytest.approx(energies[0], rel=1e-2) and energies[3] == pytest.approx(energies[2], rel=1e-5)


def test_a_changed_model_is_not_rounded_for_a_float32_merge(models, tmp_path):
    vlm, donor, base = map(frism_jax.load, models)
    changed = vlm.replace(params=jax.tree.map(lambda array: 1.1 * array, vlm.params))
    keys = {"donor": models.donor, "base": models.base, "method": "task_arithmetic", "out_dtype": "float32"}
    frism_jax.merge(out=tmp_path / "out", vlm=changed, force=True, **keys)
    expected = frism_jax.algebra.add(changed.params, frism_jax.delta(donor.params, base.params))
    for ours, exact in zip(*map(jax.tree.leaves, (frism_jax.load(tmp_path / "out").params, expected)), strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-6)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [({"on_step": lambda metrics: None}, "two arguments"), ({"loss": lambda terms: terms.token_kl}, "Return a scalar")],
)
def test_a_hook_of_the_wrong_form_is_refused(keys, tmp_path, hooks, message):
    with pytest.raises(frism_jax.InputError, match=message):
        frism_jax.merge(out=tmp_path / "out", **keys, **hooks)


def test_a_model_or_data_of_the_wrong_type_is_refused(models):
    with pytest.raises(frism_jax.InputError, match="cannot be a dict"):
        frism_jax.generate({"decoder": {}}, "Why?")
    with pytest.raises(frism_jax.InputError, match="list of rows"):
        frism_jax.generate(models.vlm, data=np.zeros((2, 2)))
