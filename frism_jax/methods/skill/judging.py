"""Scores a finished merge on held-out problems in images, and on perception, beside the VLM and the control."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from frism_jax.data.builtin import perception_questions
from frism_jax.data.problems.problem import Problem
from frism_jax.data.problems.rendering import as_image
from frism_jax.data.question import Question
from frism_jax.evaluate.drift import drift_examples
from frism_jax.evaluate.metrics import Prediction
from frism_jax.evaluate.verdict import Comparison, ScoredReplies, make_verdict
from frism_jax.inference.prompts import encode_prompts
from frism_jax.methods.base import FittedMerge, MergeContext
from frism_jax.methods.calibration import AnsweredSplit
from frism_jax.methods.skill.solver import Solver, has_answer
from frism_jax.models.model import Model
from frism_jax.stats import Estimate
from frism_jax.training.teacher import run_teacher


@dataclasses.dataclass(frozen=True, kw_only=True)
class Judge:
    """Gives the verdict on a merge. It is the only part of the pipeline that is given test problems."""

    context: MergeContext
    vlm: Solver
    problems: Mapping[str, Sequence[Problem]]
    """The test problems of each task, by its name."""
    teachers: Mapping[str, str]
    """The teacher of each task, by its name."""
    has_labels: bool
    """Whether the answers were known, and not only agreed on."""
    perception_count: int
    has_delta: bool = False
    """Whether the merge holds any of the donor's weights."""
    control: ScoredReplies | None = None
    """The control's replies to the test problems. Without a task from a donor, the merge is its control."""

    @property
    def questions(self) -> list[Question]:
        """The test problems of all tasks, in images."""
        return in_images(list(itertools.chain(*self.problems.values())))

    def with_control(self, control: FittedMerge | None) -> "Judge":
        """Returns a judge that holds the replies of the control, which is the VLM itself if None.

        They are generated now, so that the control and the final merge are never on the devices together.
        """
        replies = merged_replies(control, self.questions, "the control's problems", self.vlm, self.context)
        return dataclasses.replace(self, control=_scored(replies))

    def __call__(self, fitted: FittedMerge, model: Model) -> dict[str, Any]:
        """Returns the result's `verdict` and `other_source_kl` for a merge, whose loaded `model` is given."""
        merged = (self.context.merge_key(fitted), lambda: model)

        def compare(questions: Sequence[Question], groups: Sequence[str], activity: str) -> Comparison:
            return Comparison(
                groups=groups,
                vlm=_scored(self.vlm.reply(questions, activity)),
                merged=_scored(self.vlm.reply(questions, activity, merged=merged)),
            )

        # Problems that share an image, a story or a calculation are not independent.
        problem_groups = [problem.cluster for problem in itertools.chain(*self.problems.values())]
        skill = dataclasses.replace(compare(self.questions, problem_groups, "held-out problems"), control=self.control)
        perception_set = perception_questions(self.perception_count)
        perception = compare(perception_set, [question.example.group for question in perception_set], "perception")
        drift = self._drift(perception_set, model)

        task_names = [name for name, problems in self.problems.items() for _ in problems]
        verdict = make_verdict(
            skill, task_names, self.teachers, perception, has_labels=self.has_labels, has_delta=self.has_delta
        )
        return {"verdict": verdict, "other_source_kl": dataclasses.asdict(drift)}

    def _drift(self, questions: Sequence[Question], model: Model) -> Estimate:
        """Returns the KL from the VLM on one question and one description of each perception image."""
        calibration = self.context.calibration
        examples = drift_examples(questions)
        vlm, chat, cache = calibration.vlm, calibration.chat, self.context.cache
        prompts = encode_prompts(vlm, chat, examples, calibration.image_options, cache)
        answered = run_teacher(vlm, prompts, calibration.options.max_new_tokens, chat.stop_tokens, cache)
        return AnsweredSplit(examples, answered).kl(vlm, model, "KL on other images")


def in_images(problems: Sequence[Problem]) -> list[Question]:
    """Returns the questions that show these problems in images."""
    return [problem.as_question(as_image(problem)) for problem in problems]


def merged_replies(
    fitted: FittedMerge | None, questions: Sequence[Question], activity: str, vlm: Solver, context: MergeContext
) -> list[Prediction]:
    """Returns a merge's scored replies, or for None the VLM's. The merge is built only if the cache lacks a reply."""
    merged = (context.merge_key(fitted), functools.partial(context.merged_model, fitted)) if fitted else None
    return vlm.reply(questions, activity, merged=merged)


def _scored(predictions: Sequence[Prediction]) -> ScoredReplies:
    return ScoredReplies(
        right=[has_answer(prediction) for prediction in predictions],
        lengths=[len(prediction.token_ids or ()) for prediction in predictions],
        ended=[prediction.stopped for prediction in predictions],
    )
