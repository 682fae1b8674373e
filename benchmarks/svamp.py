"""Pilots of distilling SmolLM2-1.7B into SmolVLM on SVAMP, which score the validation problems and never the test's.

Each model is scored in images and as text, which separates a failure to read a problem from a failure to solve it.
The arms are:

- `vlm`: the VLM as it is.
- `control`: the correction on the VLM's right answers.
- `donor`: the correction on the donor's right answers, which is what `frism merge --method distill` writes.
- `equations`: the correction on SVAMP's equations for all the problems that the donor was asked. It stands for a donor
  that is always right and brief, and so shows what a better donor could add.

The replies and the trainings are cached under the keys that `frism merge` gives them.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from benchmarks.tables import print_header, print_row
from frism_jax import stats
from frism_jax.cli.running import running
from frism_jax.data.problems.problem import Problem
from frism_jax.evaluate.metrics import Prediction
from frism_jax.jobs.merge.context import prepare_context
from frism_jax.jobs.merge.inputs import open_inputs
from frism_jax.jobs.merge.settings import resolve_keys
from frism_jax.jobs.preamble import start_job
from frism_jax.methods.base import MergeContext
from frism_jax.methods.hooks import UserHooks
from frism_jax.methods.skill.answers import Answer, training_rows
from frism_jax.methods.skill.findings import accuracy, choose
from frism_jax.methods.skill.judging import in_images, merged_replies
from frism_jax.methods.skill.material import gather_rows, held_out_problems, without_donor
from frism_jax.methods.skill.options import SkillOptions
from frism_jax.methods.skill.probe import probe
from frism_jax.methods.skill.solver import has_answer
from frism_jax.methods.skill.teachers import Teachers
from frism_jax.methods.skill.training import train_correction
from frism_jax.recipes import parse_setting

_KEYS: dict[str, Any] = {
    "method": "distill",
    "vlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "donor": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "split_images": False,
    "answers": 230,
    "length_filter": 0,
    "steps": 240,
    "max_answer_tokens": 160,
}
_ARMS = ("control", "vlm", "donor", "equations")
_COLUMNS = (
    *("Model", "Answers learned", "Scale"),
    *("In images, %", "p against the control", "Has the numbers, %"),
    *("As text, %", "p against the control", "Has the numbers, %"),
)


def _letters_and_digits(text: str) -> str:
    """Returns the letters and digits of a text, since the reader of problems may add punctuation."""
    return re.sub(r"\W", "", text)


def _read_equations(svamp: Path) -> dict[str, str]:
    """Returns each problem's equation, such as "76 - 25", by the letters and digits of its text."""
    equations = {}
    for row in json.loads(svamp.read_text(encoding="utf-8")):
        equation = re.sub(r"\.0\b", "", row["Equation"])
        equation = equation.removeprefix("( ").removesuffix(" )")
        equations[_letters_and_digits(row["Body"] + row["Question"])] = equation
    return equations


def _worked_answer(problem: Problem, equation: str) -> Answer:
    result = str(problem.answer).removesuffix(".0")
    return Answer(problem, thinking="", solution=f"{equation} = {result}. The answer is {result}.", tokens=0)


def _has_numbers(reply: str, equation: str) -> bool:
    """Returns whether a reply holds every number that the solution needs, which shows that they were read."""
    return set(re.findall(r"\d+", equation)) <= set(re.findall(r"\d+", reply))


def _cells(
    replies: Sequence[Prediction],
    control: Sequence[Prediction] | None,
    problems: Sequence[Problem],
    equations: Sequence[str],
) -> list[str]:
    """Returns the accuracy, its paired test against any control, and how often a reply has the needed numbers."""
    right = [has_answer(reply) for reply in replies]
    p_value = ""
    if control:
        groups = [problem.cluster for problem in problems]
        difference = stats.difference(right, [has_answer(reply) for reply in control], groups)
        p_value = f"{difference.p_value:.2g}"
    read = [_has_numbers(reply.reply, equation) for reply, equation in zip(replies, equations, strict=True)]
    return [f"{100 * accuracy(right):.1f}", p_value, f"{100 * accuracy(read):.1f}"]


def _run_arms(
    arms: Sequence[str], count: int, equations: Mapping[str, str], options: SkillOptions, context: MergeContext
) -> None:
    calibration = context.calibration
    teachers = Teachers(options, context)
    chosen = choose(probe(calibration.tasks, teachers, options), options.max_tasks)
    (learned,) = gather_rows(chosen, teachers, calibration, options)
    problems, _ = held_out_problems(learned.task, "validation", count, teachers)
    teachers.unload()

    rows = {"vlm": [], "donor": learned.rows}
    if "control" in arms:
        (self_taught,) = without_donor([learned], teachers.vlm, calibration, options)
        rows["control"] = self_taught.rows
    if "equations" in arms:
        answers = [_worked_answer(problem, equations[_letters_and_digits(problem.text)]) for problem in learned.asked]
        (rows["equations"],) = training_rows([answers], teachers.vlm, calibration, options)

    needed = [equations[_letters_and_digits(problem.text)] for problem in problems]
    forms = {"images": in_images(problems), "text": [problem.as_question(problem.as_text()) for problem in problems]}
    control_replies: dict[str, list[Prediction]] = {}
    print(f"{len(problems)} validation problems.\n")
    print_header(_COLUMNS)
    for arm in arms:
        fitted = context.within_budget(train_correction(None, rows[arm], options, context, arm)) if rows[arm] else None
        cells = [arm, str(len(rows[arm])), f"{fitted.scale:.2f}" if fitted else ""]
        for form, questions in forms.items():
            replies = merged_replies(fitted, questions, f"validation, {form}", teachers.vlm, context)
            cells += _cells(replies, control_replies.get(form), problems, needed)
            if arm == "control":
                control_replies[form] = replies
        print_row(cells)


def main(svamp: Path, work: Path, arms: str = ",".join(_ARMS), items: int = 150, key: list[str] | None = None) -> None:
    """Scores each arm on ITEMS validation problems of the file SVAMP.json. Each KEY is a recipe's name=value.

    The arms that follow `control` are compared with it.
    """
    chosen_arms = arms.split(",")
    if not set(chosen_arms) <= set(_ARMS):
        raise typer.BadParameter(f"--arms takes any of {', '.join(_ARMS)}, separated by commas.")
    keys = _KEYS | {"problems": str(svamp)} | dict(parse_setting(setting) for setting in key or [])
    with running(None) as stdout, contextlib.redirect_stdout(stdout), start_job() as job:
        recipe = resolve_keys({}, keys, ())
        assert isinstance(recipe.merge_method, SkillOptions)
        cache = job.open_cache(None)
        inputs = open_inputs(recipe, job.open_output(work / "unwritten", overwrite=False))
        context, _ = prepare_context(inputs, recipe, UserHooks(), cache, work)
        _run_arms(chosen_arms, items, _read_equations(svamp), recipe.merge_method, context)


if __name__ == "__main__":
    typer.run(main)
