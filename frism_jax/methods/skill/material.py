"""Gathers, for each task that the probe chose, the rows to train on and the problems to validate and test on."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Sequence

from frism_jax import progress
from frism_jax.data.problems.problem import Problem, Split, Task
from frism_jax.data.problems.rendering import can_show
from frism_jax.methods.calibration import Calibration
from frism_jax.methods.skill.answers import Answer, collect_answers, problems_to_ask, training_rows
from frism_jax.methods.skill.findings import Finding, Teacher, divide_among_tasks
from frism_jax.methods.skill.options import SkillOptions
from frism_jax.methods.skill.solver import Solver
from frism_jax.methods.skill.teachers import Teachers
from frism_jax.processing.batching import AnsweredPrompt

MIN_TEST_PROBLEMS = 12
"""With fewer, only a gain of over 50 points could be significant."""
_SEARCH_FACTOR = 4
"""Held-out problems that can be shown and have an answer are looked for among this many times as many."""


@dataclasses.dataclass(frozen=True)
class LearnedTask:
    """A task with the rows that teach it."""

    task: Task
    teacher: Teacher
    asked: Sequence[Problem]
    """The training problems that the teacher was asked."""
    rows: Sequence[AnsweredPrompt]


def gather_rows(
    chosen: Sequence[Finding], teachers: Teachers, calibration: Calibration, options: SkillOptions
) -> list[LearnedTask]:
    """Has each task's teacher answer training problems. A task for which no answer can be learned is left out."""
    wanted = divide_among_tasks(options.answers * len(chosen), [finding.teacher for finding in chosen])
    asked = []
    for finding, count in zip(chosen, wanted, strict=True):
        problems = finding.task.problems("train", problems_to_ask(count, options, finding.teacher_accuracy))
        asked.append(teachers.with_answers(problems))
    solvers = [teachers.vlm if finding.teacher == "vlm" else teachers.donors[finding.donor] for finding in chosen]
    answers: dict[int, list[Answer]] = {}
    for solver in dict.fromkeys(solvers):
        indices = [index for index, task_solver in enumerate(solvers) if task_solver is solver]
        collected = collect_answers(solver, [asked[index] for index in indices], options)
        for index, task_answers in zip(indices, collected, strict=True):
            answers[index] = task_answers[: wanted[index]]
    rows = training_rows([answers[index] for index in range(len(chosen))], teachers.vlm, calibration, options)

    learned = []
    for index, finding in enumerate(chosen):
        left_out = len(answers[index]) - len(rows[index])
        if left_out:
            progress.warn(
                f"{left_out} of {len(answers[index])} answers on {finding.task.name} exceed max_length, "
                "or hold one of the VLM's control tokens."
            )
        if finding.teacher and rows[index]:
            learned.append(LearnedTask(finding.task, finding.teacher, asked[index], rows[index]))
    return learned


def taught_by_donor(learned: Sequence[LearnedTask]) -> list[LearnedTask]:
    """Returns the tasks on which the donor beats both the VLM and its base."""
    return [entry for entry in learned if entry.teacher == "donor"]


def teacher_by_task(names: Iterable[str], learned: Sequence[LearnedTask]) -> dict[str, str]:
    """Returns the teacher of each named task, or "none" for a task that is not among those learned."""
    teachers = {entry.task.name: entry.teacher for entry in learned}
    return {name: teachers.get(name, "none") for name in names}


def without_donor(
    learned: Sequence[LearnedTask], vlm: Solver, calibration: Calibration, options: SkillOptions
) -> list[LearnedTask]:
    """Returns what the control learns: on the donor's tasks, the VLM's right answers as text replace the donor's.

    A task of which the VLM has no problem right is left out.
    """
    donor_tasks = taught_by_donor(learned)
    collected = collect_answers(vlm, [entry.asked for entry in donor_tasks], options)
    answers = [task_answers[: len(entry.rows)] for entry, task_answers in zip(donor_tasks, collected, strict=True)]
    self_taught = [
        dataclasses.replace(entry, teacher="vlm", rows=rows)
        for entry, rows in zip(donor_tasks, training_rows(answers, vlm, calibration, options), strict=True)
        if rows
    ]
    return [entry for entry in learned if entry.teacher != "donor"] + self_taught


def held_out_problems(task: Task, split: Split, count: int, teachers: Teachers) -> tuple[list[Problem], bool]:
    """Returns up to `count` problems that can be shown in images, and whether their answers were known.

    Agreed answers are used only if the split has too few known ones to show a gain.
    """
    showable = list(filter(can_show, task.problems(split, _SEARCH_FACTOR * count)))
    labelled = [problem for problem in showable if problem.answer is not None]
    if len(labelled) < len(showable):  # Only a user's problems lack answers, and they are all in memory.
        answered = (problem for problem in task.problems(split, sys.maxsize) if problem.answer is not None)
        labelled = list(itertools.islice(filter(can_show, answered), count))
    if len(labelled) >= min(count, len(showable), MIN_TEST_PROBLEMS):
        return labelled[:count], True
    return teachers.with_answers(showable[:count]), False
