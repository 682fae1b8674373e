"""iGVLM's branch on tiny models of each family, its cost, and MM4's score."""

import collections
import json

import jax
import numpy as np
import pytest
import scipy.stats

import frism_jax
from benchmarks.igvlm import letters, small_vlm
from conversion.private import full_record
from conversion.source import locate
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.data.question_readers import read_questions
from frism_jax.evaluate import groups
from frism_jax.jobs.plan.tuning import plan_training, training_workload
from frism_jax.jobs.train.settings import read_stages
from frism_jax.methods.igvlm import adapter
from frism_jax.methods.igvlm.text_encoder import TextModel
from frism_jax.methods.igvlm.training import IGVLMPipeline
from frism_jax.models import model
from frism_jax.parallel.mesh import make_mesh
from frism_jax.processing.batching import stack_prompts
from frism_jax.recipes import Benchmark, TrainRecipe, read_recipe
from frism_jax.training.flops import count_flops
from frism_jax.training.image_loader import view_shapes
from frism_jax.training.stage_loader import StageLoader
from tests.helpers import families, igvlm_reference, oracle, tiny
from tests.helpers.predictions import marked

CASES = families.conversations()["a padded batch"]


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_text_encoders_match_transformers(encoders, kind):
    assert igvlm_reference.text_encoder_error(encoders(kind), ["Where is it?", "", "Too long, " * 9]) < 1e-5


@pytest.mark.parametrize("blocks", [None, 1])
def test_the_branch_is_the_formula_around_transformers_modules(vlms, encoders, blocks):
    plain, theirs = frism_jax.load(vlms("llava")), oracle.load_vlm(vlms("llava"))
    ours = igvlm_reference.wrapped(plain, encoders("clip"), 0.1, blocks=blocks)
    inputs = oracle.process(plain.processor, [("What is this?", [tiny.noise_image(0)])])
    expected = igvlm_reference.their_llava_logits(theirs, encoders("clip"), ours.guide.params, inputs, "What is this?")
    np.testing.assert_allclose(ours.logits(**inputs), expected, atol=1e-4)
    assert np.abs(ours.logits(**inputs, instructions=["Where?"]) - expected).max() > 0.01
    np.testing.assert_array_equal(
        igvlm_reference.wrapped(plain, encoders("clip"), blocks=blocks).logits(**inputs), plain.logits(**inputs)
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_5_vl", {"blocks": 3, "fusion": "interleave"}),
        pytest.param("qwen3_vl", {"blocks": 2}, marks=pytest.mark.slow),
        pytest.param("internvl", {"conditioning": "cross_attention", "fusion": "dynamic_only"}, marks=pytest.mark.slow),
        ("internvl", {"pool_tokens": True, "fusion": "interleave"}),
        pytest.param("gemma3", {"pool_tokens": True}, marks=pytest.mark.slow),
        ("llava_next", {"conditioning": "none", "zero_start": False}),
    ],
)
def test_training_generation_and_logits_see_the_same_features(vlms, encoders, family, options):
    """Rows with several images of unlike shapes are padded in training, and taken one by one otherwise."""
    ours = igvlm_reference.wrapped(frism_jax.load(vlms(family)), encoders("siglip"), 0.1, **options)
    examples = [Example(question, tuple(map(Picture.of, images)), "Yes") for question, images in CASES]
    pipeline = IGVLMPipeline(ours.guide)
    batch = StageLoader(ours, oracle.chat_of(ours), examples, TrainRecipe(batch_size=3), pipeline=pipeline).batch_at(0)
    trained = jax.jit(pipeline.features, static_argnums=0)(ours.module, ours.params, batch.images, ours.guide)
    direct = ours.embed_inputs(**oracle.process(ours.processor, CASES, "right"))
    for row, prompt in enumerate(oracle.our_prompts(ours, CASES)):
        (own,) = np.flatnonzero((batch.inputs.token_ids[:, : len(prompt)] == prompt.token_ids).all(axis=1))
        np.testing.assert_array_equal(direct.token_ids[row, : len(prompt)], prompt.token_ids)
        np.testing.assert_array_equal(direct.positions[row, : len(prompt)], batch.inputs.positions[own, : len(prompt)])
        if prompt.images:
            expected = np.concatenate([read() for read in prompt.images])
            np.testing.assert_allclose(trained[own][batch.inputs.is_image[own]], expected, atol=1e-4)
            np.testing.assert_allclose(direct.image_features[row][direct.is_image[row]], expected, atol=1e-4)


def test_pooling_replaces_a_tiles_tokens_by_their_mean(vlms, encoders):
    plain, theirs = frism_jax.load(vlms("llava")), oracle.load_vlm(vlms("llava"))
    ours = igvlm_reference.wrapped(plain, encoders("clip"), 0.1, pool_tokens=True)
    inputs = oracle.process(plain.processor, [("What is this?", [tiny.noise_image(0)])])
    expected = igvlm_reference.their_llava_logits(
        theirs, encoders("clip"), ours.guide.params, inputs, "What is this?", pooled=True
    )
    np.testing.assert_allclose(ours.logits(**inputs), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava_next"])
def test_pooling_is_refused_without_plain_tiles(vlms, encoders, family, tmp_path):
    keys = {"vlm": vlms(family), "text_encoder": encoders("clip"), "data": "quadrants:train:1"}
    with pytest.raises(frism_jax.InputError, match="pool_tokens averages each square tile"):
        frism_jax.train(out=tmp_path / "out", pool_tokens=True, **keys)


def test_a_pooled_training_moves_the_modulation_at_its_rate(models, encoders, tmp_path):
    """Adam's first step moves each parameter by its learning rate. Both of these parameters start at zero."""
    keys = {"vlm": models.vlm, "text_encoder": encoders("siglip"), "data": "quadrants:train:1", "hide_choices": True}
    rates = {"learning_rate": 0.01, "modulation_learning_rate": 0.0003}
    options = {"pool_tokens": True, "zero_start": False, "split_images": False, "cache_tower": True}
    frism_jax.train(out=tmp_path / "out", steps=1, batch_size=4, **keys, **rates, **options)
    trained = frism_jax.load(tmp_path / "out")
    assert np.abs(trained.guide.params["adaln_kernel"]).max() == pytest.approx(0.0003, rel=1e-3)
    assert np.abs(trained.guide.params["fusion_0"]["bias"]).max() == pytest.approx(0.01, rel=1e-3)
    (prompt,) = oracle.our_prompts(trained, [("Who?", [tiny.noise_image(0)])])
    tiles = oracle.process(trained.processor, [("Who?", [tiny.noise_image(0)])])["pixel_values"].shape[1]
    assert prompt.is_image.sum() == tiles == 1


@pytest.mark.parametrize(("key", "value"), [("method", "finetune"), ("conditioning", "none"), ("method", "igvlm")])
def test_a_rate_for_a_modulation_that_is_not_trained_gets_one_warning(caplog, key, value):
    read_stages({"vlm": "v", "llm_tuning": "lora", "stages": [{"modulation_learning_rate": 1e-5}] * 2}, {key: value})
    warning = f"modulation_learning_rate has no effect, since no modulation is trained with {key}: {value}."
    assert caplog.messages == ([] if value == "igvlm" else [warning])


def test_a_training_from_a_stored_adapter_records_its_options_and_can_be_repeated(models, encoders, tmp_path):
    keys = {"vlm": models.vlm, "steps": 0}
    frism_jax.train(out=tmp_path / "first", text_encoder=encoders("clip"), pool_tokens=True, **keys)
    frism_jax.train(out=tmp_path / "second", adapter=tmp_path / "first", **keys)
    (recorded,) = full_record(tmp_path / "second")["stages"]
    assert recorded["pool_tokens"]
    frism_jax.train(out=tmp_path / "again", **recorded)


def test_through_one_token_only_the_right_question_finds_a_letters_colour(tmp_path):
    """Naming a scene's commonest colour is right for 30% of its letters, and guessing for 14%."""
    # A random text encoder tells 16 questions apart only if it is wide, and if they differ in many tokens.
    text = TextModel.open(locate(igvlm_reference.build_encoders(tmp_path, "clip", text_width=192)))
    instructions = [letter * 30 for letter in letters.LETTERS]
    tower, _ = letters.pretrain_tower(steps=200)
    frozen = small_vlm.Frozen(tower, text, text.load(make_mesh(), "float32"), instructions)
    rng = np.random.default_rng(0)
    scenes, new_scenes = letters.draw_scenes(2000, rng), letters.draw_scenes(500, rng)
    questions = small_vlm.Questions.about(new_scenes, np.arange(500), rng.integers(16, size=500))
    keys = {"pool_tokens": True, "steps": 700, "batch_size": 32, "learning_rate": 3e-3, "hold": 0.6}
    accuracies = {}
    for guided_by in ("question", "nothing"):
        vlm = small_vlm.SmallVLM(frozen, keys | {"guided_by": guided_by, "modulation_learning_rate": 3e-4})
        trained = vlm.train(scenes, vlm.run_tower(scenes), seed=0)
        states = vlm.run_tower(new_scenes)
        accuracies[guided_by] = vlm.score(trained, states, questions).mean()
        mismatched = questions._replace(instructed=(questions.asked + 1) % 16)
        accuracies[f"wrong {guided_by}"] = vlm.score(trained, states, mismatched).mean()
    assert accuracies["question"] > 0.6 and max(accuracies["nothing"], accuracies["wrong question"]) < 0.4


def test_qwens_packed_images_start_as_the_plain_models(vlms, encoders):
    plain = frism_jax.load(vlms("qwen3_vl"))
    inputs = oracle.process(plain.processor, CASES[:1])
    np.testing.assert_array_equal(
        igvlm_reference.wrapped(plain, encoders("siglip"), blocks=2).logits(**inputs), plain.logits(**inputs)
    )


def test_the_instruction_is_the_question_alone(vlms, encoders):
    ours = igvlm_reference.wrapped(frism_jax.load(vlms("qwen3_vl")), encoders("clip"), guided_by="first_line")
    chat, question = oracle.chat_of(ours), "What does the assistant hold?"

    def after_the_image(**turns):
        ids = chat.prompt_ids(question, 1, **turns)
        return ids[ids.index(ours.config.image_token_id) + 1 :]

    assert chat.question_in(after_the_image() + chat.answer_ids(question, "A cup")) == question
    with pytest.raises(frism_jax.InputError, match="Pass instructions"):
        chat.question_in(after_the_image(history=[("Who?", "Bob")]))
    assert ours.guide.instruction("Hint: Count.\nQuestion: How many?\nA. 1") == "How many?"


def test_several_questions_share_the_plain_branch(vlms, encoders, monkeypatch):
    ours, calls = igvlm_reference.wrapped(frism_jax.load(vlms("llava")), encoders("clip"), 0.1), collections.Counter()
    for name in ("run_static_branch", "project_branches"):
        real = getattr(adapter, name)
        monkeypatch.setattr(adapter, name, lambda *given, name=name, real=real: calls.update([name]) or real(*given))
    prompts = oracle.our_prompts(ours, [(question, [tiny.noise_image(77)]) for question in ("A?", "B?", "C?")])
    assert calls == {"run_static_branch": 1, "project_branches": 3}
    assert len({prompt.images[0]().tobytes() for prompt in prompts}) == 3


def test_at_llava_7bs_size_the_branch_adds_under_7_percent():
    work = training_workload(read_stages(read_recipe("igvlm-vicuna-7b"), {}), measure=False)
    planned = plan_training(work, make_mesh(), memory=2**40).model
    module, params, pixels = planned.module, planned.params, view_shapes(planned.module, 0)
    own, _ = work.pipeline.adapter_shapes(module, planned.dtype)
    prompt = stack_prompts([], 1, 576 + 40, 4096)

    def steered(params, own, pixels, questions):
        seen = adapter.run_static_branch(module, own.options, params, pixels)
        meanings = [adapter.encode_instructions(own, own.text.module.dummy_input()) for _ in range(questions)]
        return [adapter.project_branches(module, params, seen, own, meaning) for meaning in meanings]

    one, four = (count_flops(jax.jit(steered, static_argnums=3).trace(params, own, pixels, k).jaxpr) for k in (1, 4))
    tower, decoder = (
        count_flops(model.apply_module.trace(module, method, params, x).jaxpr)
        for method, x in (("embed_images", pixels), ("__call__", prompt))
    )
    assert 1.03 < (one + decoder) / (tower + decoder) <= 1.07
    assert four / tower == pytest.approx(4 + 1, rel=0.03)


def test_generated_scenes_are_balanced_and_one_question_is_reordered():
    questions = read_questions(Benchmark("quadrants:test:20"))
    for first, second, third, again in zip(*[iter(questions)] * 4, strict=True):
        assert sorted(q.answers[0] for q in (first, second, third, again)) == list("ABCD")
        stems = [q.example.question.partition("\n")[0] for q in (first, second, third, again)]
        assert len(set(stems)) == 3 and stems[0] == stems[3] and sorted(first.choices) == sorted(again.choices)
        assert first.example.group == again.example.group
    others = read_questions(Benchmark("quadrants:train:20"))
    assert not {q.example.group for q in questions} & {q.example.group for q in others}


def test_the_score_of_groups():
    questions = read_questions(Benchmark("quadrants:test:5"))

    def replies(counts):
        right = [place < count for count in counts for place in range(4)]
        return marked(questions, [q.answers[0] if own else "none" for q, own in zip(questions, right, strict=True)])

    scores = groups.group_scores(replies([4, 3, 3, 1, 0]))
    assert [score["count"] for score in scores] == [4, 3, 3, 1]
    assert [score["chance"] for score in scores] == pytest.approx(scipy.stats.binom.sf(range(4), 4, 0.25))
    assert scores[2]["share"]["low"] == pytest.approx(scipy.stats.binomtest(3, 5).proportion_ci(method="wilson").low)
    third = groups.group_differences(replies([4, 3, 3, 1, 0]), replies([2, 2, 2, 0, 0]))[2]
    assert (third["won"], third["lost"], third["p_value"]) == (3, 0, 0.25)
    assert len(read_questions(Benchmark("quadrants:test:5", limit=7))) == 8


def test_an_incomplete_group_is_named(tmp_path, caplog):
    rows = [{"question": "?", "answer": n, "group": group} for n, group in enumerate("aabbc")]
    (data := tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(frism_jax.InputError, match="line 5: its group has 1 questions, not 2"):
        read_questions(Benchmark(str(data), group_size=2))
    assert not groups.group_scores(marked(read_questions(Benchmark(str(data))), "01234"))
    assert "no scores by group" in caplog.text
