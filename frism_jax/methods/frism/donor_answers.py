"""The data of the donor objective: the donors' answers to text prompts, written again for the VLM."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from frism_jax import progress
from frism_jax.data.example import Example
from frism_jax.data.synthetic.text_images import can_render, render_as_image
from frism_jax.inference.prompts import encode_prompts
from frism_jax.merging.refusal import refuse
from frism_jax.methods.base import MergeContext
from frism_jax.methods.frism.options import FrismOptions
from frism_jax.methods.loading import load_model
from frism_jax.processing.batching import AnsweredPrompt
from frism_jax.training.teacher import greedy_answers


class _Answer(NamedTuple):
    text: str
    has_ended: bool
    """Whether the donor stopped before `donor_max_new_tokens`."""


def answered_donor_prompts(frism: FrismOptions, context: MergeContext) -> list[AnsweredPrompt]:
    """Returns the donor prompts with the donors' answers, in the VLM's template. Several donors take them in turn."""
    calibration = context.calibration
    vlm, chat = calibration.vlm, calibration.chat
    first_images = [example.images[:1] for example in calibration.train.examples if example.images]
    unrelated_images = itertools.cycle(first_images or [()])
    donor_count = len(calibration.donor_chats)

    rows = []
    for donor in range(min(donor_count, len(calibration.donor_prompts))):
        examples = calibration.donor_prompts[donor::donor_count]
        answers = _ask_donor(donor, examples, frism.donor_max_new_tokens, context)
        with_images = _with_images(examples, unrelated_images, frism.donor_pictured, context.options.seed)
        prompts = encode_prompts(vlm, chat, with_images, calibration.image_options, context.cache)
        for example, prompt, answer in zip(examples, prompts, answers, strict=True):
            rows.append(AnsweredPrompt(prompt, chat.answer_ids(example.question, answer.text, answer.has_ended)))
    return _learnable(rows, calibration.options.max_length, context.options.force)


def _ask_donor(donor: int, examples: Sequence[Example], max_new_tokens: int, context: MergeContext) -> list[_Answer]:
    """Loads the donor at index `donor`, and returns its greedy answers, for which it is asked in its chat template."""
    calibration = context.calibration
    chat = calibration.donor_chats[donor]
    aligned_donor, _ = context.alignment.pairs[donor]
    model = load_model(aligned_donor.checkpoint, *calibration.placement)
    prompts = encode_prompts(model, chat, examples, calibration.image_options, context.cache)
    token_ids = greedy_answers(model, prompts, max_new_tokens, chat.stop_tokens, context.cache, "The donor's answers")
    answers = [_Answer(chat.decode(tokens).strip(), tokens[-1] in chat.stop_tokens) for tokens in token_ids]
    ended_count = sum(answer.has_ended for answer in answers)
    if ended_count < len(answers) / 2:
        progress.warn(f"Only {ended_count} of the donor's {len(answers)} answers ended. Raise donor_max_new_tokens.")
    return answers


def _with_images(
    examples: Sequence[Example], unrelated_images: Iterator[Any], rendered_fraction: float, seed: int
) -> list[Example]:
    """Gives every prompt an image. Without one, the gates could learn to reason only when there is no image.

    `rendered_fraction` of the prompts are written into their image. The others follow an unrelated image.
    """
    wanted_count = round(rendered_fraction * len(examples))
    to_render = set(itertools.islice(filter(can_render, examples), wanted_count))
    if len(to_render) < wanted_count:
        progress.warn(f"Only {len(to_render)} donor prompts can be pictured. The others are too long, or not ASCII.")
    with_images = []
    for example in examples:
        if example in to_render:
            with_images.append(render_as_image(example, seed))
        else:
            with_images.append(dataclasses.replace(example, images=next(unrelated_images)))
    return with_images


def _learnable(rows: list[AnsweredPrompt], max_length: int | None, force: bool) -> list[AnsweredPrompt]:
    """Returns the rows that have an answer and fit in `max_length`. Refuses the merge if that leaves none."""
    short_rows = [row for row in rows if max_length is None or len(row) < max_length]
    learnable = [row for row in short_rows if row.answer]
    if rows and not learnable:
        needed_length = min(len(row) for row in rows) + 1
        fault = (
            f"None of the donor's {len(rows)} answers can be learned: each is empty or exceeds max_length. "
            f"Raise max_length to {needed_length} or more, or lower donor_max_new_tokens."
        )
        refuse([fault], force)
    elif len(short_rows) < len(rows):
        long_count = len(rows) - len(short_rows)
        progress.warn(f"{long_count} of the donor's {len(rows)} answers exceed max_length and are left out.")
    return learnable
