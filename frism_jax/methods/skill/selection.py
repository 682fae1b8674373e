"""Compares candidate merges on validation problems. The test problems play no part in it."""

import itertools
from collections.abc import Sequence
from typing import Any

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.methods.base import FittedMerge, MergeContext
from frism_jax.methods.skill.findings import Right, divide_among_tasks
from frism_jax.methods.skill.judging import in_images, merged_replies
from frism_jax.methods.skill.material import LearnedTask, held_out_problems
from frism_jax.methods.skill.solver import has_answer
from frism_jax.methods.skill.teachers import Teachers


class Validation:
    """The validation problems of the learned tasks, in images.

    Attributes:
        is_donor_task: For each problem, whether the donor teaches its task.
        scores: The number of right answers of each candidate that was scored, for the job's result.
    """

    def __init__(self, learned: Sequence[LearnedTask], count: int, teachers: Teachers, context: MergeContext) -> None:
        self._vlm = teachers.vlm
        self._context = context
        problems = []
        self.is_donor_task: list[bool] = []
        counts = divide_among_tasks(count, [entry.teacher for entry in learned])
        for entry, task_count in zip(learned, counts, strict=True):
            task_problems, _ = held_out_problems(entry.task, "validation", task_count, teachers)
            problems += task_problems
            self.is_donor_task += [entry.teacher == "donor"] * len(task_problems)
        if not any(self.is_donor_task):
            raise InputError(
                "No validation problem of the donor's tasks has both an answer and an image, so nothing could show "
                "whether the gates help. Pass more problems with answers, and short enough to be drawn, or choose "
                "what to train with --set parts=gates or --set parts=correction."
            )
        self._questions = in_images(problems)
        self.scores: list[dict[str, Any]] = []

    def score(self, name: str, candidate: FittedMerge | None) -> Right:
        """Returns which problems a merge solves, or for None the VLM, and records their number under `name`."""
        replies = merged_replies(candidate, self._questions, "validation", self._vlm, self._context)
        right = [has_answer(reply) for reply in replies]
        progress.log.info("Validation, %s: %d of %d right.", name, sum(right), len(right))
        self.scores.append({"candidate": name, "right": sum(right), "of": len(right)})
        return right


def solves_more(first: Right, second: Right, counts: Sequence[bool]) -> bool:
    """Returns whether the first model is right more often than the second, on the problems that `counts` selects."""
    return sum(itertools.compress(first, counts)) > sum(itertools.compress(second, counts))


def should_replace(candidate: Right, best: Right, is_donor_task: Sequence[bool]) -> bool:
    """Returns whether a candidate solves more problems than the best so far, and no fewer of the donor's.

    A small VLM that also learns its terse answers to other tasks may drop the donor's working, and with it the skill.
    """
    return sum(candidate) > sum(best) and not solves_more(best, candidate, is_donor_task)
