"""A batch with images as a pytree, and fingerprints that follow a model's parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import frism_jax
from frism_jax.models.soft_prompt import SoftPrompt
from tests.helpers import igvlm_reference, oracle, tiny

CASES = [("Why?", [tiny.noise_image(1, (90, 40))]), ("Which is it?", [tiny.noise_image(2, (30, 30))])]
jitted_logits = jax.jit(lambda model, batch: model.logits(**batch))


def assert_equal_where_visible(ours, expected, mask):
    np.testing.assert_allclose(np.asarray(ours)[mask == 1], np.asarray(expected)[mask == 1], atol=2e-4)


@pytest.mark.parametrize("family", ["llava_next", "qwen2_5_vl"])
def test_a_prepared_batch_passes_through_jit_and_the_raw_one_is_refused(vlms, family):
    model = frism_jax.load(vlms(family))
    inputs = oracle.process(model.processor, CASES, "right")
    with torch.no_grad():
        expected = oracle.load_vlm(vlms(family))(**oracle.as_torch(inputs)).logits
    assert_equal_where_visible(jitted_logits(model, model.batch(**inputs)), expected, inputs["attention_mask"])
    with pytest.raises(frism_jax.InputError, match=r"model\.batch"):
        jitted_logits(model, inputs)


def test_the_gradient_through_raw_tiles_with_padding_is_that_of_torch(models):
    model = frism_jax.load(models.vlm)
    inputs = oracle.process(model.processor, CASES[::-1], "right", size={"longest_edge": 96})
    assert not inputs["pixel_values"].any(axis=(2, 3, 4)).all()

    def loss(model, inputs):
        return jnp.sum(model.logits(**inputs)[..., 7] * inputs["attention_mask"])

    gradient = jax.jit(jax.grad(loss))(model, inputs).params["projector"]["kernel"]
    theirs, tensors = oracle.load_vlm(models.vlm), oracle.as_torch(inputs)
    (theirs(**tensors).logits[..., 7] * tensors["attention_mask"]).sum().backward()
    expected = theirs.model.connector.modality_projection.proj.weight.grad.T
    np.testing.assert_allclose(gradient, expected, atol=1e-3 * float(expected.abs().max()))


def test_batches_of_an_igvlm_model_pass_through_vmap(vlms, encoders):
    model = igvlm_reference.wrapped(frism_jax.load(vlms("llava")), encoders("clip"), 0.1, fusion="interleave")
    each = [oracle.process(model.processor, [("Why?", [tiny.noise_image(seed)])]) for seed in (1, 2)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(model.batch(**inputs) for inputs in each))
    mapped = jax.jit(jax.vmap(lambda batch: model.logits(**batch)))(stacked)
    np.testing.assert_allclose(mapped, [model.logits(**inputs) for inputs in each], atol=1e-4)


def test_a_jitted_function_can_close_over_a_batch_that_is_on_the_device(vlms):
    model = frism_jax.load(vlms("llava"))
    batch = jax.device_put(model.batch(**oracle.process(model.processor, CASES[:1])))
    np.testing.assert_allclose(jax.jit(lambda model: model.logits(**batch))(model), model.logits(**batch), atol=1e-4)


def test_a_batch_of_another_image_encoder_is_refused_and_so_are_transformers_capture_flags(vlms, encoders):
    plain = frism_jax.load(vlms("llava"))
    batch = plain.batch(**oracle.process(plain.processor, CASES))
    with pytest.raises(frism_jax.InputError, match="this model's batch"):
        igvlm_reference.wrapped(plain, encoders("clip")).logits(**batch)
    with pytest.raises(frism_jax.InputError, match="capture="):
        plain.forward(**batch, output_hidden_states=True)


def test_a_batch_whose_images_do_not_match_its_text_is_refused(vlms):
    model = frism_jax.load(vlms("llava"))
    inputs = oracle.process(model.processor, CASES)
    with pytest.raises(frism_jax.InputError, match="image tokens, but the images give"):
        model.batch(**inputs | {"pixel_values": inputs["pixel_values"][:1]})


def test_fingerprints_follow_the_parameters(models):
    model = frism_jax.load(models.vlm)

    def scaled(part, factor):
        return model.replace(params=model.params | {part: jax.tree.map(lambda x: factor * x, model.params[part])})

    assert model.replace(params=dict(model.params)).fingerprint == model.checkpoint.fingerprint
    assert scaled("decoder", 2).fingerprint == scaled("decoder", 2).fingerprint
    assert len({model.fingerprint, *(scaled("decoder", factor).fingerprint for factor in (2, 3))}) == 3
    assert scaled("decoder", 2).tower_fingerprint == model.tower_fingerprint != scaled("projector", 2).tower_fingerprint


def test_fingerprints_follow_edits_in_place(models):
    model = frism_jax.load(models.vlm)
    model = model.replace(soft=SoftPrompt.from_vectors(np.ones((2, model.config.decoder.width)), 1)).marked_as_loaded()
    fingerprints = [(model.fingerprint, model.tower_fingerprint)]
    model.params["projector"]["kernel"] = np.array(2 * model.params["projector"]["kernel"])
    fingerprints.append((model.fingerprint, model.tower_fingerprint))
    model.params["projector"]["kernel"][0] = 0
    fingerprints.append((model.fingerprint, model.tower_fingerprint))
    assert [len(set(keys)) for keys in zip(*fingerprints, strict=True)] == [3, 3]

    assert model.addons_match_checkpoint()
    model.soft.prefix[:] = 0
    assert not model.addons_match_checkpoint() and model.fingerprint != fingerprints[-1][0]


def test_a_model_does_not_take_the_fingerprints_of_one_that_replaced_its_folder(models, tmp_path):
    model = frism_jax.load(models.vlm)
    folder = frism_jax.save(model, tmp_path / "model")
    first = frism_jax.load(folder)
    frism_jax.save(model.replace(params=jax.tree.map(lambda x: 2 * x, model.params)), folder, overwrite=True)
    second = frism_jax.load(folder)
    assert first.fingerprint != second.fingerprint == second.checkpoint.fingerprint
    assert first.tower_fingerprint != second.tower_fingerprint


def test_cached_features_follow_an_igvlm_adapter(vlms, encoders):
    plain = frism_jax.load(vlms("llava"))
    models = [igvlm_reference.wrapped(plain, encoders("clip"), noise) for noise in (0.1, 0.2)]
    first, second = (oracle.our_prompts(model, CASES[:1])[0].images[0]() for model in models)
    assert np.abs(first - second).max() > 1e-2
