"""What the donor objective imitates: the donors' own answers, as rows for the VLM."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.example import Example
from frism_jax.data.text_images import can_render, render_as_image
from frism_jax.inference.prompts import encode_prompts
from frism_jax.jobs.merge.calibration import Calibration
from frism_jax.jobs.merge.inputs import MergeInputs
from frism_jax.merging.refusal import refuse
from frism_jax.methods.loading import load_model
from frism_jax.models.model import Model
from frism_jax.processing.batching import AnsweredPrompt
from frism_jax.processing.chat import Chat
from frism_jax.recipes import MergeRecipe
from frism_jax.training.teacher import greedy_answers


def donor_rows(
    inputs: MergeInputs, settings: MergeRecipe, calibration: Calibration, cache: Cache
) -> list[AnsweredPrompt]:
    """The donors' own answers, in the VLM's template. Several donors take the prompts in turn.

    Each prompt follows an unrelated calibration image. Without one, the gates can learn to reason only
    when there is no image. The share `donor_pictured` stands in the image instead.
    """
    prompts, count = inputs.examples.donor if inputs.examples else [], len(inputs.donor_chats)
    pictures = itertools.cycle([example.images[:1] for example in calibration.train.examples if example.images] or [()])
    assert inputs.placement
    rows = []
    for index, donor_chat in enumerate(inputs.donor_chats[: len(prompts)]):
        examples, checkpoint = prompts[index::count], inputs.alignment.pairs[index][0].checkpoint
        answers = _answers(load_model(checkpoint, *inputs.placement), donor_chat, examples, settings, cache)
        wanted = round(settings.donor_pictured * len(examples))
        shown = set(itertools.islice(filter(can_render, examples), wanted))
        if len(shown) < wanted:
            progress.warn(f"Only {len(shown)} donor prompts can be pictured. The others are too long, or not ASCII.")
        pictured = [
            render_as_image(example, settings.seed)
            if example in shown
            else dataclasses.replace(example, images=next(pictures))
            for example in examples
        ]
        asked = encode_prompts(calibration.vlm, calibration.chat, pictured, settings, cache)
        rows += [
            AnsweredPrompt(prompt, calibration.chat.answer_ids(example.question, *answer))
            for example, prompt, answer in zip(examples, asked, answers, strict=True)
        ]
    short = [row for row in rows if len(row) < (settings.max_length or math.inf)]
    usable = [row for row in short if row.answer]
    if rows and not usable:
        needed = min(map(len, rows)) + 1
        fault = (
            f"None of the donor's {len(rows)} answers can be learned: each is empty or exceeds max_length. "
            f"Raise max_length to {needed} or more, or lower donor_max_new_tokens."
        )
        refuse([fault], settings.force)
    elif len(short) < len(rows):
        progress.warn(
            f"{len(rows) - len(short)} of the donor's {len(rows)} answers exceed max_length and are left out."
        )
    return usable


def _answers(
    donor: Model, chat: Chat, examples: Sequence[Example], settings: MergeRecipe, cache: Cache
) -> list[tuple[str, bool]]:
    """Each answer's text, and whether it ended."""
    asked = encode_prompts(donor, chat, examples, settings, cache)
    answers = greedy_answers(
        donor, asked, settings.donor_max_new_tokens, chat.stop_tokens, cache, "The donor's answers"
    )
    finished = [answer[-1] in chat.stop_tokens for answer in answers]
    if sum(finished) < len(finished) / 2:
        progress.warn(f"Only {sum(finished)} of the donor's {len(finished)} answers ended. Raise donor_max_new_tokens.")
    return [(chat.decode(answer).strip(), ended) for answer, ended in zip(answers, finished, strict=True)]
