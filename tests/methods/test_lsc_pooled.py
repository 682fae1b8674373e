"""Training and diagnosis on pooled images and bare prompts, and episodes that share their examples."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import torch
from PIL import Image

import frism_jax
from frism_jax.cache import Cache
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.episodes import Side, parse_bare_label
from frism_jax.methods.lsc.training import LSCTraining
from frism_jax.methods.training_methods import train_recipe_class
from frism_jax.training import tuning
from frism_jax.training.pooled_image_loader import PooledImagePipeline
from frism_jax.training.stage_loader import StageLoader
from tests.helpers import oracle
from tests.helpers.cli import flags
from tests.helpers.colours import COLOURS
from tests.helpers.processes import launch
from tests.helpers.records import losses

METHOD, TrainRecipe = LSCTraining(), train_recipe_class()
SHOWN = {"pool_images": True, "bare_prompt": True, "shots": 2}
LORA = {"method": "lsc", "llm_tuning": "lora", "queries": 4, "batch_size": 8, "episodes": 8, **SHOWN}


def write_colours(root, seed):
    """Writes a class folder of squares for each colour, each in another shade."""
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (root / name).mkdir(parents=True)
        for index in range(4):
            pixels = np.clip(colour + rng.integers(-8, 9, (8, 8, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return str(root)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), seed=0)


def test_lora_learns_to_compare_images_and_with_shuffled_labels_it_does_not(models, colours, tmp_path):
    """Each colour is as often positive as negative, so no answer can be right without the examples."""
    keys = LORA | {"vlm": models.vlm, "data": colours, "shots": 1, "split_images": False, "counterbalance": True}
    keys |= {"episodes": 320, "batch_size": 32, "steps": 200, "learning_rate": 4e-3, "hold": 0.6, "as_adapter": True}
    test = {"data": write_colours(tmp_path / "new", seed=1), "shots": 1, "episodes": 100, "split_images": False}
    results = {}
    for shuffled in (False, True):
        frism_jax.train(out=tmp_path / str(shuffled), shuffle_labels=shuffled, **keys)
        # The diagnosis must find out by itself that this model reads pooled images in a bare prompt.
        results[shuffled] = frism_jax.diagnose(tmp_path / str(shuffled), max_new_tokens=2, **test)
    assert results[False]["generative"] > 0.85
    assert results[True]["generative"] < 0.65 and results[True]["answers"]["none"] == 0
    assert results[True]["verdict"] == "alignment_gap"


@torch.no_grad()
def their_states_and_loss(theirs, processor, episode):
    """Runs transformers on a bare prompt that is written out by hand, with each image's mean feature as its token."""
    table = theirs.get_input_embeddings().weight

    def image(picture):
        inputs = oracle.as_torch(oracle.process(processor, [("Why?", [picture.open()])]))
        embeddings = theirs(**inputs, output_hidden_states=True).hidden_states[0]
        return embeddings[inputs["input_ids"] == theirs.config.image_token_id].mean(0)

    start, two, one, mark, stop = processor.tokenizer.convert_tokens_to_ids(
        ["<|im_start|>", "2", "1", "?", "<end_of_utterance>"]
    )
    label = two if episode.is_positive else one
    row = [table[start], table[two], *map(image, episode.positives), table[one], *map(image, episode.negatives)]
    row += [table[mark], image(episode.query), table[label]]
    output = theirs(inputs_embeds=torch.stack(row)[None], output_hidden_states=True)
    loss = torch.nn.functional.cross_entropy(output.logits[0, -2:], torch.tensor([label, stop]))
    return output.hidden_states[-1][0, [2, 3, 5, 6, 8]].numpy(), loss.item()


def test_training_and_diagnosis_are_transformers_on_mean_features(models, colours, tmp_path):
    """The images have several tiles, and the training's rows are packed."""
    theirs, processor = oracle.load_vlm(models.vlm), frism_jax.load(models.vlm).processor
    episodes = read_episodes(TrainRecipe(data=colours, **LORA), 0, queries=4)
    expected = np.mean([their_states_and_loss(theirs, processor, episode)[1] for episode in episodes])
    frism_jax.train(out=tmp_path / "out", vlm=models.vlm, data=colours, **LORA)
    assert losses(tmp_path / "out")[0] == pytest.approx(expected, abs=2e-4)

    (outcome,) = oracle.probed(models.vlm, data=colours, episodes=1, max_new_tokens=1, **SHOWN)
    states, _ = their_states_and_loss(theirs, processor, outcome.episode)
    np.testing.assert_allclose(outcome.states()[-1], states, atol=2e-4)


def test_each_of_two_models_gets_the_prompt_that_it_knows_and_both_the_same_pixels(models, colours, tmp_path):
    frism_jax.train(out=tmp_path / "lora", vlm=models.vlm, data=colours, split_images=False, **LORA)
    keys = {"data": colours, "shots": 2, "episodes": 1, "max_new_tokens": 1}
    result = frism_jax.diagnose(tmp_path / "lora", against=models.vlm, out=tmp_path / "out", **keys)
    assert result["shown_with"] == ["pool_images", "bare_prompt"] and not result["against"]["shown_with"]
    assert (tmp_path / "out/report.html").read_text().count("episodes with pool_images and bare_prompt") == 1
    for name, model, shown in (("episodes", tmp_path / "lora", SHOWN), ("against-episodes", models.vlm, {})):
        (expected,) = oracle.probed(model, split_images=False, **keys | shown)
        found = json.loads((tmp_path / "out" / f"{name}.jsonl").read_text())
        assert found["margins"] == pytest.approx(expected.margins, abs=1e-6)


def combined_metrics(model, stage, may_pack):
    pipeline = PooledImagePipeline()
    batching = METHOD.batching(stage)._replace(may_pack=may_pack)
    loader = StageLoader(model, model.chat_format, METHOD.read_examples(stage), stage, batching, pipeline)
    loader.cache_frozen_encoders(model, Cache())
    batch = loader.batch_at(0)
    objective = jax.jit(tuning.make_objective(model.module, stage, pipeline, METHOD.loss(stage)))
    return batch, objective({tuning.WEIGHTS: {}}, (model.params, None), batch)[1]


def test_episodes_that_share_their_examples_have_the_same_combined_loss_in_fewer_tokens(models, colours):
    model = frism_jax.load(models.vlm)
    stage = TrainRecipe(data=colours, contrastive=0.4, counterbalance=True, **LORA | {"batch_size": 16})
    packed, found = combined_metrics(model, stage, may_pack=True)
    separate, expected = combined_metrics(model, stage, may_pack=False)
    assert packed.inputs.visible.sum() < separate.inputs.visible.sum() / 2
    assert jax.tree.map(float, found) == pytest.approx(jax.tree.map(float, expected), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava_onevision"])
def test_other_families_train_on_what_they_are_diagnosed_on(vlms, colours, tmp_path, family):
    """These have grid positions and deep features, images that attend both ways, and interpolated tokens."""
    keys = LORA | {"vlm": vlms(family), "data": colours, "queries": 1, "contrastive": 0.4, "episodes": 2}
    seen = []
    frism_jax.train(out=tmp_path / "out", on_step=lambda _, metrics: seen.append(metrics), **keys | {"batch_size": 2})
    outcomes = oracle.probed(vlms(family), data=colours, episodes=2, max_new_tokens=1, **SHOWN)
    expected = np.mean([np.logaddexp(0, -outcome.margins[-1] / 0.07) for outcome in outcomes])
    assert seen[0]["contrastive"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_sharded_training_on_pooled_images_equals_one_devices(models, colours, tmp_path):
    keys = LORA | {"vlm": models.vlm, "data": colours, "contrastive": 0.4, "episodes": 24, "batch_size": 12}
    frism_jax.train(out=tmp_path / "one", **keys)
    assert launch([["train", *flags(keys), "--mesh", "1x2x2", "--out", tmp_path / "four"]], devices=4)[0].results()
    np.testing.assert_allclose(losses(tmp_path / "four"), losses(tmp_path / "one"), rtol=1e-3, atol=1e-6)


def test_a_pooled_training_is_planned(models, colours):
    assert frism_jax.plan(vlm=models.vlm, data=colours, topology="80gb", estimate=True, **LORA)["fits"]


def test_a_group_has_one_set_of_examples_and_new_queries_of_both_sides(colours):
    examples = METHOD.read_examples(TrainRecipe(data=colours, counterbalance=True, **LORA | {"episodes": 12}))
    assert len(examples) == 24
    for start in range(0, 24, 8):
        group = examples[start : start + 8]
        shown = {image.key for example in group for image in example.images[:-1]}
        asked = {(example.images[-1].key, example.answer) for example in group}
        assert len(shown) == 4 and len(asked) == 8 and shown.isdisjoint(key for key, _ in asked)
        for example in group:
            *pictures, query = example.images
            same_class = [picture.content.parent == query.content.parent for picture in pictures]
            assert same_class == [side == Side.SAME for side in example.sides[:-1]]
            assert example.answer == ("2" if same_class[0] else "1")


def test_queries_that_a_files_episodes_cannot_share_get_a_warning(colours, tmp_path, caplog):
    METHOD.read_examples(TrainRecipe(data=colours, **LORA))
    assert not caplog.text
    first, second = ([f"{colours}/{name}/{index}.png" for index in range(4)] for name in list(COLOURS)[:2])
    rows = [{"positives": first[:2], "negatives": second[:2], "query": path, "label": "positive"} for path in first[2:]]
    (tmp_path / "episodes.json").write_text(json.dumps(rows))
    METHOD.read_examples(TrainRecipe(data=str(tmp_path / "episodes.json"), **LORA))
    assert "queries is 4, but at most 2 of the episodes" in caplog.text


def test_shuffling_changes_only_the_labels(colours):
    stage = TrainRecipe(data=colours, **LORA | {"episodes": 200})
    plain, shuffled = map(METHOD.read_examples, (stage, dataclasses.replace(stage, shuffle_labels=True)))
    assert [example.images for example in plain] == [example.images for example in shuffled]
    assert 0.4 < np.mean([first.answer == second.answer for first, second in zip(plain, shuffled, strict=True)]) < 0.6


def test_only_a_label_answers_a_bare_prompt():
    assert list(map(parse_bare_label, [" 2", "1\n", "12", "2 or 1", ""])) == [True, False, None, None, None]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"queries": 3}, "Make queries even"),
        ({"queries": 8, "counterbalance": True}, "groups of 16"),
        ({"queries": 8}, "has 4 images, and needs 6. Add images, or lower shots or queries"),
        ({"train_projector": True}, "cannot be tuned"),
        ({"method": "finetune", "queries": 1}, "pool_images needs episodes"),
    ],
)
def test_a_training_that_cannot_work_is_refused(models, colours, tmp_path, keys, message):
    with pytest.raises(frism_jax.InputError, match=message):
        frism_jax.train(out=tmp_path / "out", vlm=models.vlm, data=colours, **LORA | keys)


@pytest.mark.parametrize(("keys", "message"), [({"step_by_step": True}, "reasons"), ({"system": "Hi"}, "no system")])
def test_a_bare_prompt_takes_no_words(models, colours, keys, message):
    with pytest.raises(frism_jax.InputError, match=message):
        frism_jax.diagnose(models.vlm, data=colours, **SHOWN, **keys)
