"""transformers as the reference, and comparisons that the tiny and the real tests share."""

import numpy as np
import torch
import transformers

from frism_jax.cache import Cache
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.models.chat import Chat
from frism_jax.models.generation import generate_all
from frism_jax.models.prompts import encode_prompts
from frism_jax.recipes import ImageOptions
from tests.tiny import tensors_of


def load_vlm(folder):
    """Fails unless every tensor is used and none is missing."""
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


def process(processor, cases, side="left", **options):
    """The processor's own batch for a list of (question, images)."""
    texts = [
        processor.apply_chat_template(
            [{"role": "user", "content": [*[{"type": "image"}] * len(images), {"type": "text", "text": question}]}],
            add_generation_prompt=True,
        )
        for question, images in cases
    ]
    pictures = [images for _, images in cases]
    pictures = pictures if any(pictures) else None
    return dict(processor(text=texts, images=pictures, padding=True, padding_side=side, return_tensors="np", **options))


def as_torch(inputs):
    return {name: torch.tensor(value) for name, value in inputs.items()}


@torch.no_grad()
def logit_error(ours, theirs, inputs):
    """The largest difference at a position that is not padding."""
    difference = np.asarray(ours.logits(**inputs)) - theirs(**as_torch(inputs)).logits.numpy()
    return np.abs(difference[inputs["attention_mask"] == 1]).max()


@torch.no_grad()
def their_tokens(theirs, inputs, limit):
    rows = theirs.generate(**as_torch(inputs), max_new_tokens=limit, do_sample=False)
    stop = theirs.generation_config.eos_token_id
    answers = rows[:, inputs["input_ids"].shape[1] :].tolist()
    return [row[: row.index(stop) + 1] if stop in row else row for row in answers]


def our_tokens(ours, cases, limit, **options):
    chat = Chat(ours.checkpoint.source, sees_images=True)
    examples = [Example(question, tuple(map(Picture.of, images))) for question, images in cases]
    prompts = encode_prompts(ours, chat, examples, ImageOptions(**options), Cache())
    return generate_all(ours, prompts, limit, chat.stop_tokens)


def is_merged(name):
    return "text_model" in name and name.endswith("_proj.weight")


def same_bits(first, second):
    return first.dtype == second.dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def changed_tensors(folder, original):
    ours, theirs = tensors_of(folder), tensors_of(original)
    assert {name: value.shape for name, value in ours.items()} == {name: value.shape for name, value in theirs.items()}
    return {name for name in theirs if not same_bits(ours[name], theirs[name])}


def deltas(donor, base):
    """`donor - base` in float32, under the VLM's names."""
    new, old = tensors_of(donor), tensors_of(base)
    renamed = {name.replace("model.", "model.text_model.", 1): new[name].float() - old[name].float() for name in old}
    return {name: value for name, value in renamed.items() if is_merged(name)}
