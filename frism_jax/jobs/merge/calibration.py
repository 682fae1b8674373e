"""The unmerged VLM as a teacher, and the measurements of a candidate merge against it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from conversion.errors import InputError
from frism_jax import progress, stats
from frism_jax.cache import Cache
from frism_jax.data.example import Example
from frism_jax.evaluate import free_running
from frism_jax.evaluate.attention import image_attention
from frism_jax.evaluate.drift import measure_kl
from frism_jax.inference.generation import generate_all
from frism_jax.inference.prompts import encode_prompts
from frism_jax.jobs.merge.faults import kl_faults, size_faults
from frism_jax.jobs.merge.inputs import MergeInputs
from frism_jax.merging.export import Export
from frism_jax.merging.refusal import refuse
from frism_jax.methods.loading import load_model
from frism_jax.models.model import Model
from frism_jax.processing.batching import AnsweredPrompt, Prompt
from frism_jax.processing.chat import Chat
from frism_jax.recipes import MergeRecipe
from frism_jax.recipes.schedules import Schedule
from frism_jax.report.calibration import Sample
from frism_jax.training.teacher import run_teacher


@dataclasses.dataclass(frozen=True)
class Part:
    """One split, with the VLM's answers and states."""

    examples: Sequence[Example]
    items: Sequence[AnsweredPrompt]

    def drift(self, teacher: Model, model: Model, label: str) -> stats.Estimate:
        return measure_kl(teacher, model, self.items, [example.group for example in self.examples], label)


@dataclasses.dataclass
class Calibration:
    vlm: Model
    chat: Chat
    max_new_tokens: int
    train: Part
    validation: Part
    test: Part
    samples: list[Sample] = dataclasses.field(default_factory=list)
    """Held-out answers before and after, once `check` has run."""

    def validation_kl(self, merged: Export) -> float:
        return self.validation.drift(self.vlm, self.vlm.with_tensors(merged, merged.changed), "Probing the KL").value

    def image_attention(self) -> Float[np.ndarray, " layers"]:
        return image_attention(self.vlm, self.train.items)

    def check(self, merged: Export, settings: MergeRecipe, scale: Schedule) -> dict[str, Any]:
        """Measures KL and free-running behaviour on the test split, with the weights as rounded for export.

        A merge that fails one of the checks is refused, before the next is made.
        """
        model, stop = self.vlm.with_tensors(merged, merged.changed), self.chat.stop_tokens
        merged.share_totals()
        refuse(size_faults(merged.total, scale), settings.force)
        kl = self.test.drift(self.vlm, model, "Held-out KL")
        refuse(kl_faults(kl, settings.kl_budget), settings.force)
        before = [item.answer for item in self.test.items]
        prompts = [item.prompt for item in self.test.items]
        after = generate_all(model, prompts, self.max_new_tokens, stop, "Free-running check")
        regressions = free_running.regressions(before, after, stop, [example.group for example in self.test.examples])
        refuse([found.sentence for found in regressions if found.is_significant], settings.force)
        for found in regressions:
            if not found.is_significant:
                progress.warn(f"{found.sentence} With {len(after)} answers this may be chance. Use more examples.")
        vlm, ours = free_running.behaviour(before, stop), free_running.behaviour(after, stop)
        self.samples = [
            Sample(example, self.chat.decode(old), self.chat.decode(new))
            for example, old, new in zip(self.test.examples, before, after, strict=True)
        ]
        return {
            "held_out_kl": dataclasses.asdict(kl),
            "free_running": {"vlm": dataclasses.asdict(vlm), "merged": dataclasses.asdict(ours)},
            "examples": {name: len(getattr(self, name).items) for name in ("train", "validation", "test")},
        }


Asked = list[tuple[Example, Prompt]]


def _short_enough(splits: list[Asked], settings: MergeRecipe) -> list[Asked]:
    """Leaves out the prompts that have no room for an answer within `max_length`. Nothing is cut."""
    if not settings.max_length:
        return splits
    room = settings.max_length - settings.max_new_tokens
    kept = [[pair for pair in split if len(pair[1]) <= room] for split in splits]
    if long := [(example, len(prompt)) for split in splits for example, prompt in split if len(prompt) > room]:
        fault = (
            f"{len(long)} of {sum(map(len, splits))} prompts have over {room} tokens, such as {long[0][0].origin}. "
            f"Lower max_pixels, or raise max_length to {max(n for _, n in long) + settings.max_new_tokens}."
        )
        if any(split and not left for split, left in zip(splits, kept, strict=True)):
            raise InputError(fault)
        progress.warn(f"{fault} They are left out.")
    return kept


def calibrate(inputs: MergeInputs, settings: MergeRecipe, cache: Cache, vlm: Model | None = None) -> Calibration:
    assert inputs.examples and inputs.chat and inputs.placement
    vlm, splits = vlm or load_model(inputs.alignment.vlm.checkpoint, *inputs.placement), inputs.examples.splits
    examples, drops_long = (
        [e for split in splits for e in split],
        (settings.max_length or math.inf) <= vlm.config.decoder.max_length,
    )
    encoded = iter(encode_prompts(vlm, inputs.chat, examples, settings, cache, any_length=drops_long))
    kept = _short_enough([[(example, next(encoded)) for example in split] for split in splits], settings)
    prompts = [prompt for split in kept for _, prompt in split]
    items = iter(run_teacher(vlm, prompts, settings.max_new_tokens, inputs.chat.stop_tokens, cache))
    train, validation, test = (Part([e for e, _ in split], [next(items) for _ in split]) for split in kept)
    return Calibration(vlm, inputs.chat, settings.max_new_tokens, train, validation, test)
