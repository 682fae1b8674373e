"""Training on episodes: soft prompts, LoRA and the contrastive loss."""

import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch

import frism_jax
from frism_jax.data.batching import Batch, Marks
from frism_jax.methods import lsc
from frism_jax.recipes import TrainRecipe
from tests import oracle, tiny
from tests.processes import launch
from tests.test_cli import flags
from tests.test_train import losses

EPISODES = {"data": "bongard:train:14", "shots": 1, "episodes": 8, "split_images": False}
QUICK = {"method": "lsc", "steps": 4, "batch_size": 2, "learning_rate": 0.01, **EPISODES}
LORA = {"llm_tuning": "lora", "tower_tuning": "lora", "lora_rank": 4, "contrastive": 0.4}


def inputs_of(model):
    return oracle.process(model.processor, [("Why?", [tiny.noise_image(0)])], do_image_splitting=False)


def states(model):
    return np.stack([own.states() for own in oracle.probed(model, max_new_tokens=2, **EPISODES)])


@pytest.fixture(scope="module")
def postfix(models, tmp_path_factory):
    out = tmp_path_factory.mktemp("postfix") / "out"
    return out, frism_jax.train(out=out, vlm=models.vlm, postfix=5, cache_tower=True, **QUICK | {"episodes": 2})


def test_a_postfix_learns_and_leaves_the_images_states_as_they_were(models, postfix):
    out, result = postfix
    assert result["stages"][0]["trained_parameters"] == 5 * 32 and losses(out)[-1] < losses(out)[0]
    assert not oracle.changed_tensors(out, models.vlm)
    np.testing.assert_allclose(states(out), states(models.vlm), atol=1e-5)


@torch.no_grad()
def test_a_soft_prompt_is_transformers_with_more_embeddings(models, tmp_path):
    frism_jax.train(out=tmp_path / "out", vlm=models.vlm, prefix=3, postfix=2, **QUICK | {"steps": 0})
    ours = frism_jax.load(frism_jax.save(frism_jax.load(tmp_path / "out"), tmp_path / "saved"))
    theirs, inputs = oracle.load_vlm(models.vlm), inputs_of(ours)
    (plain,) = theirs(**oracle.as_torch(inputs), output_hidden_states=True).hidden_states[0]
    whole = torch.cat([torch.tensor(ours.soft.prefix), plain, torch.tensor(ours.soft.postfix)])
    expected = theirs(inputs_embeds=whole[None]).logits.numpy()
    np.testing.assert_allclose(ours.logits(**inputs), expected, atol=2e-4)
    (answer,) = oracle.our_tokens(ours, [("Why?", [tiny.noise_image(0)])], 1, split_images=False)
    assert answer == [expected[0, -1].argmax()]


@torch.no_grad()
@pytest.mark.filterwarnings("error:.*adapter keys")
def test_peft_reproduces_the_lora_and_so_do_the_folded_weights(models, tmp_path):
    frism_jax.train(out=tmp_path / "lora", vlm=models.vlm, as_adapter=True, **QUICK, **LORA)
    frism_jax.train(out=tmp_path / "folded", vlm=models.vlm, out_dtype="float32", **QUICK, **LORA)
    ours = frism_jax.load(tmp_path / "lora")
    assert oracle.logit_error(ours, oracle.load_vlm(models.vlm), inputs := inputs_of(ours)) > 0.1
    adapted = peft.PeftModel.from_pretrained(oracle.load_vlm(models.vlm), tmp_path / "lora")
    assert oracle.logit_error(ours, adapted, inputs) < 2e-4
    assert oracle.logit_error(frism_jax.load(tmp_path / "folded"), adapted, inputs) < 2e-4
    changed = oracle.changed_tensors(frism_jax.save(ours, tmp_path / "saved"), models.vlm)
    assert {name.split(".")[1] for name in changed} == {"vision_model", "text_model"}
    np.testing.assert_allclose(states(tmp_path / "lora"), states(tmp_path / "folded"), atol=2e-4)
    asked = {"prompt": "Why?", "images": [tiny.noise_image(0)], "max_new_tokens": 3, "split_images": False}
    assert len({frism_jax.generate(tmp_path / name, **asked)["text"] for name in ("lora", "folded")}) == 1


def test_the_combined_loss_is_the_papers():
    hidden = np.random.default_rng(0).normal(size=(1, 12, 8)).astype(np.float32)
    owners, sides = np.array([[-1, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, -1]]), np.array([[2, 2, 1, 1, 3]])
    pooled = torch.nn.functional.normalize(torch.tensor(hidden[0, 1:11]).reshape(5, 2, 8).mean(1))
    cosines = torch.cosine_similarity(pooled[:4].reshape(2, 2, 8).mean(1), pooled[4:])
    contrast = float(torch.nn.functional.cross_entropy(cosines / 0.07, torch.tensor(1)))
    loss = lsc.combined_loss(TrainRecipe(contrastive=0.4, batch_size=1))
    for progress, weights in [(0, (0, 0)), (1 / 3, (0.134, 0.2309)), (2 / 3, (0.5, 0.2)), (1, (1, 0))]:
        batch = Batch(*[None] * 6, marks=Marks(owners, sides, np.array([progress])))
        value, _ = loss(jnp.array(3.0), jnp.array(hidden), batch)
        assert value == pytest.approx(np.dot(weights, [3, contrast]), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "would train nothing"),
        ({"postfix": 2, "contrastive": 0.4}, "postfix cannot change"),
        ({"postfix": 2, "llm_tuning": "lora", "as_adapter": True}, "holds only LoRA"),
        ({"steps": 0, "llm_tuning": "lora", "as_adapter": True}, "no LoRA to write"),
    ],
)
def test_a_training_that_cannot_work_is_refused(models, tmp_path, keys, message):
    with pytest.raises(frism_jax.InputError, match=message):
        frism_jax.train(out=tmp_path / "out", vlm=models.vlm, **QUICK | keys)


@pytest.mark.slow
def test_a_soft_prompt_trains_on_captions(models, tmp_path):
    for name in "ab":
        tiny.noise_image(ord(name)).save(tmp_path / f"{name}.png")
    (tmp_path / "examples.jsonl").write_text('{"image_0": "a", "image_1": "b", "caption_0": "x y", "caption_1": "y x"}')
    frism_jax.train(
        out=tmp_path / "out",
        vlm=models.vlm,
        postfix=2,
        **QUICK | {"data": tmp_path / "examples.jsonl", "batch_size": 4},
    )
    assert losses(tmp_path / "out")[-1] < losses(tmp_path / "out")[0]


@pytest.mark.slow
def test_sharded_training_on_episodes_equals_one_devices(models, tmp_path):
    keys = {"vlm": models.vlm, "prefix": 2, "postfix": 2, **QUICK, **LORA, "batch_size": 4}
    frism_jax.train(out=tmp_path / "one", **keys)
    command = ["train", *flags(keys | {"accumulate": 2}), "--mesh", "1x2x2", "--out", tmp_path / "four"]
    assert launch([command], devices=4)[0].results()
    np.testing.assert_allclose(losses(tmp_path / "four"), losses(tmp_path / "one"), rtol=1e-3, atol=1e-6)
