"""The recipe keys of the skill pipeline. The docstring under a key is its description in docs/recipes.md."""

import dataclasses
import math
from typing import Literal

from conversion.errors import InputError
from frism_jax.recipes.values import Fraction, NonNegativeInt, PositiveFloat, PositiveInt, SmallFractionOrZero

DEFAULT_KL_BUDGET = 0.05
"""The budget, in nats per token, of a recipe that does not say how far the merge may drift."""
SKILL_DEFAULTS = {"kl_budget": DEFAULT_KL_BUDGET, "steps": 72}
"""The defaults that differ from those of FRISM as published."""
ANSWER_TOKENS = 256
"""The default limit on an answer to a problem."""
THINKING_ANSWER_TOKENS = 4096
"""The default limit if the VLM or a donor has thinking tags."""


@dataclasses.dataclass(frozen=True)
class TrainingOptions:
    """The keys of the training loop."""

    steps: NonNegativeInt = 60
    """The number of training steps. The skill objective and `distill` take 72, for each part that they train."""
    batch_size: PositiveInt = 4
    """Examples per step. With the skill objective and `distill`, half are calibration examples and half are answers.
    `donor_prompts` add as many again."""
    accumulate: PositiveInt = 1
    """The number of [microbatches](scaling.md#precision-and-memory) that each batch is split into."""
    batch_by_image: bool = True
    """Draw the examples on one image together, so that they [share its tokens](scaling.md#packed-rows)."""
    profile: bool = False
    """[Trace](scaling.md#metrics-and-profiles) three steps."""

    def check_microbatches(self) -> None:
        """Refuses a batch that cannot be split into equal microbatches."""
        if self.batch_size % self.accumulate == 0:
            return
        divisors = ", ".join(str(count) for count in range(1, self.batch_size + 1) if self.batch_size % count == 0)
        next_multiple = math.ceil(self.batch_size / self.accumulate) * self.accumulate
        raise InputError(
            f"batch_size {self.batch_size} cannot be taken in {self.accumulate} equal parts. Set accumulate to one of "
            f"{divisors}, or batch_size to {next_multiple}."
        )


@dataclasses.dataclass(frozen=True)
class SkillOptions(TrainingOptions):
    """Which problems are probed, which answers are learned, and on how much the merge is judged."""

    problems: str | None = None
    """[Your problems](skill.md#your-problems), with answers or without. If unset, the built-in pool."""
    problems_config: str | None = None
    """The configuration of a Hub data set of problems."""
    problems_split: str | None = None
    """The split of a data set of problems. If unset, `train` or the only one."""
    kinds: tuple[str, ...] = ()
    """The kinds of [the built-in pool](skill.md#the-built-in-pool) to probe. If unset, all."""
    max_tasks: PositiveInt = 4
    """The most tasks to learn. A task is one kind of problem at one level."""
    probe_problems: PositiveInt = 16
    """The problems on which each promising task is probed. A first pass over all tasks takes a quarter as many."""
    answers: PositiveInt = 56
    """The right answers to learn for each task, on average. A donor's task gets four times as many as another."""
    samples: PositiveInt | None = None
    """The tries at each problem, of which the shortest right one is learned. If unset, 1. An answer that is not
    known is first agreed on in as many tries by each model, or in 5 if this is unset."""
    max_answer_tokens: PositiveInt | None = None
    """The longest answer to a problem. If unset, 256, or 4096 if the VLM or a donor has thinking tags."""
    length_filter: SmallFractionOrZero = 0.2
    """This fraction of each task's right answers, the longest, is not learned. It is at most 0.4, and 0 keeps all."""
    thinking: Literal["keep", "drop"] = "keep"
    """`keep` learns a donor's thinking too, where it fits `max_length`. `drop` learns only what follows it."""
    pictured: Fraction = 0.75
    """The fraction of the learned problems that are shown in an image. The others are asked as text, half of them
    beside an unrelated image."""
    answer_weight: PositiveFloat = 0.3
    """The weight of the answers' cross-entropy in the loss of a correction without gates, beside the KL on the
    calibration data."""
    correction_rank: PositiveInt = 8
    """The rank of the correction, which is a LoRA update of the selected projections."""
    correction_learning_rate: PositiveFloat = 0.001
    """Adam's peak learning rate on the correction."""
    test_problems: PositiveInt = 96
    """The held-out problems of the verdict, divided among the tasks as `answers` are. Half as many others choose the
    parts of the merge."""
    perception_questions: PositiveInt = 150
    """The built-in questions on which the verdict measures perception. About six share an image, and a loss can be
    significant only on six images or more."""

    @property
    def half_batch(self) -> int:
        """The number of answers in a training step, and also of calibration examples."""
        return math.ceil(self.batch_size / 2)
