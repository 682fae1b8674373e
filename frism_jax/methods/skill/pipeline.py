"""Runs the skill pipeline: probe, collect, fit the parts, and attach the judge that gives the verdict."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from conversion.errors import BadMerge, InputError
from frism_jax import progress
from frism_jax.data.problems.problem import MIN_TEST_CLUSTERS, Problem, Task
from frism_jax.methods.base import FittedMerge, MergeContext
from frism_jax.methods.skill.correction import CorrectedMerge
from frism_jax.methods.skill.findings import Finding, choose, divide_among_tasks
from frism_jax.methods.skill.judging import Judge
from frism_jax.methods.skill.material import (
    MIN_TEST_PROBLEMS,
    LearnedTask,
    gather_rows,
    held_out_problems,
    taught_by_donor,
    teacher_by_task,
    without_donor,
)
from frism_jax.methods.skill.options import SkillOptions
from frism_jax.methods.skill.probe import probe
from frism_jax.methods.skill.selection import Validation, should_replace, solves_more
from frism_jax.methods.skill.teachers import Teachers
from frism_jax.methods.skill.training import train_correction
from frism_jax.processing.batching import AnsweredPrompt

Parts = Literal["auto", "gates", "correction", "control"]

_NOTHING_TO_GAIN = (
    "The probe found no task that a model solves as text and that the VLM fails in images. Pass problems that suit "
    "these models with --problems, or raise max_answer_tokens if their answers are cut short."
)
_UNKNOWN_ANSWERS = (
    "A problem without an answer counts only if several tries agree on a number, a formula or an option. Give the "
    "answers of other problems, or raise samples."
)
_NO_CONTROL = "The control would be the VLM itself, which has no right answer as text to learn. Leave out parts."


class GateTraining(NamedTuple):
    """How a method with a delta trains its gates."""

    train: Callable[[Sequence[AnsweredPrompt]], FittedMerge]
    """Returns the gated deltas, with the gates trained on these rows."""
    answer_weight: float
    """The weight of the answers in the gates' loss."""


def fit_skill(
    options: SkillOptions,
    context: MergeContext,
    parts: Parts = "correction",
    gates: GateTraining | None = None,
    fallback: Callable[[], FittedMerge] | None = None,
) -> FittedMerge:
    """Finds what there is to gain, and returns the merge that learns it.

    Args:
        parts: What to train. With "auto", validation chooses among the gates, the correction and the control.
        gates: Trains the gates. A method without a delta has none.
        fallback: Returns the merge to make if the probe finds nothing. Without it, that is an error.
    """
    teachers = Teachers(options, context)
    findings = probe(context.calibration.tasks, teachers, options)
    chosen = choose(findings, options.max_tasks)
    for finding in chosen:
        _log_choice(finding)
    learned = gather_rows(chosen, teachers, context.calibration, options)
    if not learned and fallback is None:
        raise BadMerge(_nothing_to_gain(context.calibration.tasks, options))

    most_solved = sorted(findings, key=lambda finding: finding.best_accuracy, reverse=True)[: options.max_tasks]
    judged_tasks = [entry.task for entry in learned or most_solved]
    judge = _make_judge(judged_tasks, learned, teachers, options, context)
    donor_tasks = taught_by_donor(learned)
    validation = None
    if parts == "auto" and donor_tasks:
        validation = Validation(learned, options.test_problems // 2, teachers, context)
    teachers.unload()

    control_tasks = without_donor(learned, teachers.vlm, context.calibration, options)
    control = _fit_control(control_tasks, options, context) if donor_tasks or parts == "control" else None
    if fallback and not learned:
        cause = _nothing_to_gain(context.calibration.tasks, options)
        progress.warn(f"{cause} The gates are trained as the FRISM paper does, which may gain nothing.")
        fitted = fallback()
    elif parts == "control":
        if control is None:
            raise BadMerge(_NO_CONTROL)
        fitted = control
    elif gates and validation:
        fitted = _fit_best(learned, gates, control, validation, options, context)
    elif gates and parts == "gates":
        fitted = gates.train(_rows(donor_tasks or learned))
    else:
        fitted = train_correction(None, _rows(learned), options, context)

    kept_parts = _describe_parts(fitted)
    if fitted is control:
        learned = control_tasks
    elif donor_tasks:
        judge = judge.with_control(control)
        if not kept_parts["correction"]:
            learned = donor_tasks
    # A task that this merge has not learned stays in the verdict, which shows any harm to it.
    judge = dataclasses.replace(judge, teachers=teacher_by_task(judge.teachers, learned), has_delta=kept_parts["gates"])
    if gates and not kept_parts["gates"] and context.options.scale != 1:
        progress.warn("scale has no effect, since the merge holds none of the delta. kl_budget limits the correction.")
    scores = validation.scores if validation else []
    entries = {"probe": _probe_entries(findings, learned), "parts": kept_parts | {"validation": scores}}
    return dataclasses.replace(fitted, judge=judge, findings=lambda: entries)


def _fit_best(
    learned: Sequence[LearnedTask],
    gates: GateTraining,
    control: FittedMerge | None,
    validation: Validation,
    options: SkillOptions,
    context: MergeContext,
) -> FittedMerge:
    """Trains the gates on the donor's tasks and the correction on all, and returns the best of them and the control."""
    is_donor_task = validation.is_donor_task
    gated = gates.train(_rows(taught_by_donor(learned)))
    best = context.within_budget(gated)
    vlm_right = validation.score("vlm", None)
    best_right = validation.score("gates", best)
    gates_help = solves_more(best_right, vlm_right, is_donor_task)

    if gates_help:
        # With a lower weight than the gates had, the correction would lower the KL by undoing them.
        same_loss = dataclasses.replace(options, answer_weight=gates.answer_weight)
        trained = train_correction(gated, _rows(learned), same_loss, context)
    else:
        trained = train_correction(None, _rows(learned), options, context)
    corrected = context.within_budget(trained)
    corrected_right = validation.score("gates and correction" if gates_help else "correction", corrected)
    if not gates_help or should_replace(corrected_right, best_right, is_donor_task):
        best = corrected
        best_right = corrected_right

    if control and should_replace(validation.score("control", control), best_right, is_donor_task):
        return control
    return best


def _make_judge(
    tasks: Sequence[Task],
    learned: Sequence[LearnedTask],
    teachers: Teachers,
    options: SkillOptions,
    context: MergeContext,
) -> Judge:
    teacher_names = teacher_by_task([task.name for task in tasks], learned)
    counts = divide_among_tasks(options.test_problems, list(teacher_names.values()))
    held_out = {
        task.name: held_out_problems(task, "test", count, teachers) for task, count in zip(tasks, counts, strict=True)
    }
    problems = {name: task_problems for name, (task_problems, _) in held_out.items() if task_problems}
    if not problems:
        raise InputError(
            "No held-out problem has both an answer and an image, so there could be no verdict. Pass problems with "
            "answers, and short enough to be drawn."
        )
    _check_enough_to_judge(list(itertools.chain(*problems.values())), options.test_problems)
    return Judge(
        context=context,
        vlm=teachers.vlm,
        problems=problems,
        teachers=teacher_by_task(problems, learned),
        has_labels=all(held_out[name][1] for name in problems),
        perception_count=options.perception_questions,
    )


def _check_enough_to_judge(problems: Sequence[Problem], wanted: int) -> None:
    """Refuses test problems on which a ruined model would not be significantly worse, unless so few were wanted."""
    clusters = len({problem.cluster for problem in problems})
    shortage = f"The verdict would have only {clusters} independent test problems"
    fix = 'Give more problems with answers, that share no image, table or "group", or raise test_problems.'
    if clusters < MIN_TEST_CLUSTERS <= wanted:
        raise InputError(f"{shortage}, on which no gain and no loss could be significant. {fix}")
    if clusters < MIN_TEST_PROBLEMS:
        progress.warn(f"{shortage}, and can hardly show a gain or a loss. {fix}")


def _nothing_to_gain(tasks: Sequence[Task], options: SkillOptions) -> str:
    """Returns the message for a probe that found nothing, with what it takes to learn from unknown answers."""
    probed = (problem for task in tasks for problem in task.problems("train", options.probe_problems))
    if any(problem.answer is None for problem in probed):
        return f"{_NOTHING_TO_GAIN} {_UNKNOWN_ANSWERS}"
    return _NOTHING_TO_GAIN


def _fit_control(tasks: Sequence[LearnedTask], options: SkillOptions, context: MergeContext) -> FittedMerge | None:
    """Returns the correction that is learned without the donor, or None if there is nothing to learn."""
    if not tasks:
        return None
    # The user's `on_step` follows the training of the merge's parts.
    unwatched = dataclasses.replace(context, hooks=dataclasses.replace(context.hooks, on_step=None))
    return context.within_budget(train_correction(None, _rows(tasks), options, unwatched, "control"))


def _rows(learned: Sequence[LearnedTask]) -> list[AnsweredPrompt]:
    return [row for entry in learned for row in entry.rows]


def _log_choice(finding: Finding) -> None:
    teacher = "the VLM" if finding.teacher == "vlm" else "the donor"
    progress.log.info(
        "Learning %s from %s, which solves %.0f%% as text. The VLM solves %d of %d in images.",
        finding.task.name,
        teacher,
        100 * finding.teacher_accuracy,
        sum(finding.vlm_image),
        len(finding.vlm_image),
    )


def _probe_entries(findings: Sequence[Finding], learned: Sequence[LearnedTask]) -> list[dict[str, Any]]:
    outcomes = {entry.task.name: {"teacher": entry.teacher, "answers_kept": len(entry.rows)} for entry in learned}
    not_learned = {"teacher": None, "answers_kept": None}
    return [finding.as_dict() | outcomes.get(finding.task.name, not_learned) for finding in findings]


def _describe_parts(fitted: FittedMerge) -> dict[str, Any]:
    if isinstance(fitted, CorrectedMerge):
        return {"gates": fitted.gated is not None, "correction": True}
    return {"gates": True, "correction": False}
