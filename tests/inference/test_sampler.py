"""`Sampler`, against transformers' greedy tokens and log-probabilities."""

import numpy as np
import pytest
import torch

import frism_jax
from frism_jax import Sampler
from tests.helpers import oracle, tiny

RED, BLUE = tiny.noise_image(0), tiny.noise_image(1)
NEW_TOKENS = 5


@pytest.fixture(scope="module")
def ours(models):
    return frism_jax.load(models.vlm)


@pytest.fixture(scope="module")
def theirs(models):
    return oracle.load_vlm(models.vlm)


@pytest.fixture
def sampler(ours):
    return Sampler(ours, max_new_tokens=NEW_TOKENS, split_images=False)


def processed(processor, turns):
    """transformers' inputs for a conversation, whose turns are (role, text, images)."""
    messages = [
        {"role": role, "content": [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]}
        for role, text, images in turns
    ]
    images = [image for _, _, images in turns for image in images]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return dict(
        processor(text=[text], images=[images] if images else None, return_tensors="np", do_image_splitting=False)
    )


def greedy(ours, theirs, *turns):
    return oracle.their_tokens(theirs, processed(ours.processor, turns), NEW_TOKENS)[0]


def test_one_prompt_and_a_batch_get_transformers_tokens(sampler, ours, theirs):
    cases = [("Why?", [RED]), ("How so?", []), ("Which?", [RED, BLUE])]
    expected = [greedy(ours, theirs, ("user", *case)) for case in cases]
    replies = sampler.generate([question for question, _ in cases], images=[RED, [], [RED, BLUE]])
    assert [reply.token_ids for reply in replies] == expected

    pieces = []
    reply = sampler.generate("Why?", images=RED, max_new_tokens=3, on_text=pieces.append)
    assert reply.token_ids == expected[0][:3] and not reply.stopped
    assert "".join(pieces) == str(reply) == ours.processor.tokenizer.decode(expected[0][:3], skip_special_tokens=True)


def test_a_chat_remembers_its_turns_and_their_images_until_it_is_reset(sampler, ours, theirs):
    first = sampler.chat("Why?", images=RED)
    with pytest.raises(frism_jax.InputError, match="control token"):
        sampler.chat("<image>", images=BLUE)
    second = sampler.chat("And this?", images=[BLUE])
    turns = ("user", "Why?", [RED]), ("assistant", first.text.strip(), []), ("user", "And this?", [BLUE])
    assert second.token_ids == greedy(ours, theirs, *turns)
    assert sampler.history == [("Why?", first.text.strip()), ("And this?", second.text.strip())]

    sampler.reset()
    assert sampler.chat("Why?", images=RED) == first


@torch.no_grad()
@pytest.mark.parametrize("with_stop_token", [False, True])
def test_log_likelihoods_are_transformers(sampler, ours, theirs, with_stop_token):
    answers, expected = ["Yes", "No, not at all."], []
    for answer in answers:
        written = f" {answer}<end_of_utterance>" if with_stop_token else f" {answer}"
        ids = ours.processor.tokenizer.encode(written, add_special_tokens=False)
        inputs = processed(ours.processor, [("user", "Why?", [RED])])
        del inputs["attention_mask"]
        inputs["input_ids"] = np.append(inputs["input_ids"], [ids], axis=1)
        log_probabilities = theirs(**oracle.as_torch(inputs)).logits[0, -len(ids) - 1 : -1].log_softmax(-1)
        expected.append(float(log_probabilities[range(len(ids)), ids].sum()))
    found = sampler.loglikelihood("Why?", answers, images=RED, with_stop_token=with_stop_token)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sampler: Sampler("a/path"), "frism_jax.load"),
        (lambda sampler: Sampler(sampler.model, temprature=1), "Did you mean 'temperature'"),
        (lambda sampler: sampler.generate("Why?", compute_dtype="bfloat16"), "loaded already"),
        (lambda sampler: sampler.generate(["Why?", "How?"], images=[RED]), "each of the 2 prompts"),
        (lambda sampler: sampler.generate(["Why?", ""]), "Prompt 2 is empty"),
        (lambda sampler: sampler.loglikelihood("Why?", "Yes"), "list of texts"),
        (lambda sampler: sampler.loglikelihood("Why?", ["Yes", "o" * 1024]), "Answer 2 and the prompt have"),
    ],
)
def test_bad_input_is_refused(sampler, call, message):
    with pytest.raises(frism_jax.InputError, match=message):
        call(sampler)
