"""Training on episodes: soft prompts, LoRA and the contrastive loss."""

import dataclasses
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch

import frism_jax
from conversion import card
from conversion.source import locate
from frism_jax.data import episode_augmentation
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.episodes import LABELS, Side
from frism_jax.jobs.train.settings import as_recipe, read_stages
from frism_jax.methods.lsc import contrastive
from frism_jax.methods.lsc.training import LSCTraining
from frism_jax.methods.training_methods import train_recipe_class
from frism_jax.models.soft_prompt import SoftPrompt
from frism_jax.processing.batching import Batch, EpisodeLabels
from frism_jax.progress import collect_warnings
from frism_jax.training import tuning
from frism_jax.training.flops import count_flops
from frism_jax.training.image_pipeline import ImagePipeline
from frism_jax.training.stage_loader import StageLoader
from tests.helpers import oracle, tiny
from tests.helpers.cli import flags
from tests.helpers.processes import launch
from tests.helpers.records import losses

EPISODES = {"data": "bongard:train:14", "shots": 1, "episodes": 8, "split_images": False}
QUICK = {"method": "lsc", "steps": 4, "batch_size": 2, "learning_rate": 0.01, **EPISODES}
LORA = {"llm_tuning": "lora", "tower_tuning": "lora", "lora_rank": 4, "contrastive": 0.4}
METHOD, TrainRecipe = LSCTraining(), train_recipe_class()


def loader_of(model, examples, stage):
    return StageLoader(model, model.chat_format, examples, stage, METHOD.batching(stage)._replace(may_pack=False))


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
@pytest.mark.slow
def test_peft_reproduces_the_lora_and_so_do_the_folded_weights(models, tmp_path):
    keys = {"vlm": models.vlm, "stages": [{"copy_query": True}, {}], **QUICK, **LORA}
    frism_jax.train(out=tmp_path / "lora", as_adapter=True, **keys)
    frism_jax.train(out=tmp_path / "folded", out_dtype="float32", **keys)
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
    loss = contrastive.combined_loss(0.4, batch_size=1)
    for progress, weights in [(0, (0, 0)), (1 / 3, (0.134, 0.2309)), (2 / 3, (0.5, 0.2)), (1, (1, 0))]:
        batch = Batch(*[None] * 6, episodes=EpisodeLabels(owners, sides, np.array([progress], float)))
        value, _ = loss(jnp.array(3.0), jnp.array(hidden), batch)
        assert value == pytest.approx(np.dot(weights, [3, contrast]), rel=1e-3, abs=1e-6)
    tokens = torch.tensor(hidden[0, 1:11])
    cosines = torch.cosine_similarity(tokens[:8].reshape(2, 4, 8).mean(1), tokens[8:].mean(0, keepdim=True))
    _, metrics = contrastive.combined_loss(0.4, 1, centroid="tokens")(jnp.array(3.0), jnp.array(hidden), batch)
    expected = float(torch.nn.functional.cross_entropy(cosines / 0.07, torch.tensor(1)))
    assert metrics["contrastive"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "would train nothing"),
        ({"postfix": 2, "contrastive": 0.4}, "postfix cannot change"),
        ({"postfix": 2, "llm_tuning": "lora", "as_adapter": True}, "holds only LoRA"),
        ({"steps": 0, "llm_tuning": "lora", "as_adapter": True}, "no LoRA to write"),
        ({"postfix": 2, "counterbalance": True}, "multiple of 4"),
        ({"postfix": 2, "copy_query": True, "method": "finetune"}, "copy_query needs episodes"),
    ],
)
def test_a_training_that_cannot_work_is_refused(models, tmp_path, keys, message):
    with pytest.raises(frism_jax.InputError, match=message):
        frism_jax.train(out=tmp_path / "out", vlm=models.vlm, **QUICK | keys)


@pytest.mark.parametrize("family", tiny.mostly_slow(["qwen3_vl", "llava_next"], "qwen3_vl"))
def test_a_postfix_has_the_same_gradient_for_less_work_without_the_prompts_backward_pass(vlms, family):
    """One family has M-RoPE and deep features, and the other a sliding window."""
    model, stage = frism_jax.load(vlms(family)), TrainRecipe(postfix=5, **QUICK | {"batch_size": 3})
    vectors = np.random.default_rng(0).normal(size=(5, model.config.decoder.width)).astype(np.float32)
    model = model.replace(soft=SoftPrompt.from_vectors(vectors, 0))
    examples = METHOD.read_examples(stage)[:3]
    examples[0] = dataclasses.replace(examples[0], question="Why? " * 30)
    examples[1] = dataclasses.replace(examples[1], answer="It is the first of the two.")
    trained = tuning.init_trainable(model.params, None, model.soft, stage, jax.random.key(0))
    given = trained, (model.params, None), loader_of(model, examples, stage).batch_at(0)
    short, whole = (
        jax.jit(jax.value_and_grad(tuning.make_objective(model.module, stage, ImagePipeline(), loss), has_aux=True))
        for loss in (None, lambda plain, hidden, batch: (plain, {}))
    )
    for ours, theirs in zip(jax.tree.leaves(short(*given)), jax.tree.leaves(whole(*given)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())
    assert count_flops(short.trace(*given).jaxpr) < 0.8 * count_flops(whole.trace(*given).jaxpr)


def test_a_copied_query_is_an_example_of_the_side_that_is_taught():
    keys = QUICK | {"data": "bongard:train:40", "shots": 2, "episodes": 20}
    for example in METHOD.read_examples(TrainRecipe(copy_query=True, counterbalance=True, **keys)):
        *shown, query = example.images
        place = shown.index(query)
        assert example.answer == LABELS[place < 2] and example.sides[place] == Side.SAME


def test_in_a_counterbalanced_batch_neither_the_query_nor_the_examples_tell_the_label(models):
    stage, model = TrainRecipe(counterbalance=True, **QUICK | {"batch_size": 4}), frism_jax.load(models.vlm)
    loader, seen = loader_of(model, METHOD.read_examples(stage), stage), set()
    for step in range(4):
        batch = loader.batch_at(step)
        views, labels = np.asarray(batch.images.pixels), [row.tobytes() for row in np.asarray(batch.labels)]
        for part in (views[:, :2], views[:, 2]):
            shown = [row.tobytes() for row in part]
            assert len(set(shown)) == len(set(labels)) == 2 and len(set(zip(shown, labels, strict=True))) == 4
        seen.add(views.tobytes())
    assert len(seen) == 4


def test_fours_are_found_in_any_order_and_the_unpaired_come_last():
    episodes = read_episodes(TrainRecipe(**QUICK | {"episodes": 9}), 0, queries=2)
    examples, alone = episode_augmentation.counterbalanced(
        sorted(episodes, key=lambda own: own.is_positive), random.Random(0)
    )
    assert len(alone) == 1 and len(examples) == 18 and examples[16] == alone[0]
    for start in range(0, 16, 4):
        four = examples[start : start + 4]
        assert (
            len({(own.positives, own.is_positive) for own in four}) == 4 and len({own.positives for own in four}) == 2
        )


def test_an_episode_without_a_partner_is_named(tmp_path):
    for seed, name in enumerate("abc"):
        tiny.noise_image(seed).save(tmp_path / f"{name}.png")
    row = {"positives": ["a.png"], "negatives": ["b.png"], "query": "c.png", "label": "positive"}
    (data := tmp_path / "episodes.jsonl").write_text(json.dumps(row))
    with collect_warnings() as warnings:
        examples = METHOD.read_examples(TrainRecipe(method="lsc", data=str(data), counterbalance=True, batch_size=4))
    assert [example.answer for example in examples] == ["cat_2", "cat_1"]
    assert any("episodes.jsonl" in warning and "not fully balanced" in warning for warning in warnings)


def test_an_example_that_is_too_long_takes_its_four_with_it(models):
    stage = TrainRecipe(counterbalance=True, **QUICK | {"batch_size": 4, "max_length": 400})
    model, examples = frism_jax.load(models.vlm), METHOD.read_examples(stage)
    examples[5] = dataclasses.replace(examples[5], question="Why? " * 400)
    assert [example for example, _ in loader_of(model, examples, stage).rows] == examples[:4] + examples[8:]


@pytest.mark.parametrize(("hold", "turn"), [(0, 2), (0.5, 7), (1, 9)])
def test_the_rate_rises_is_held_and_falls(hold, turn):
    optimizer = tuning.make_optimizer(TrainRecipe(learning_rate=3, warmup=0.2, hold=hold), 10)
    state, rates = optimizer.init(one := jnp.ones(())), []
    for _ in range(10):  # Under a constant gradient, Adam moves by its rate.
        update, state = optimizer.update(one, state, one)
        rates.append(-update)
    falling = 1.5 * (1 + np.cos(np.pi * np.arange(10 - turn) / (10 - turn)))
    np.testing.assert_allclose(rates, [1, 2, *[3] * (turn - 2), *falling], rtol=1e-4)


def test_stages_are_written_as_they_were_read_and_the_card_names_no_data(models, tmp_path):
    stages = read_stages(QUICK | LORA | {"vlm": "vlm", "stages": [{"copy_query": True}, {"data": "private"}]}, {})
    assert read_stages(as_recipe(stages), {}) == stages
    (tmp_path / "adapter_config.json").write_text("{}")
    card.write_card(tmp_path, "", [("vlm", locate(models.vlm))], "adapter", as_recipe(stages))
    text = (tmp_path / card.CARD_FILE).read_text()
    assert "copy_query: true" in text and "copy_query: false" in text and "private" not in text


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
@pytest.mark.parametrize("more", [{"prefix": 2, **LORA}, {}])
def test_sharded_training_on_episodes_equals_one_devices(models, tmp_path, more):
    keys = {"vlm": models.vlm, "postfix": 2, **QUICK, **more, "batch_size": 4}
    frism_jax.train(out=tmp_path / "one", **keys)
    command = ["train", *flags(keys | {"accumulate": 2}), "--mesh", "1x2x2", "--out", tmp_path / "four"]
    assert launch([command], devices=4)[0].results()
    np.testing.assert_allclose(losses(tmp_path / "four"), losses(tmp_path / "one"), rtol=1e-3, atol=1e-6)
