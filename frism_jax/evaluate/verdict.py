"""Decides from held-out replies whether a merge made the VLM better, and how much of that is owed to the donor.

The verdict is plain JSON. Scores and their differences are fractions, with the intervals and tests of `stats`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from frism_jax import stats

SIGNIFICANCE_LEVEL = 0.05
"""The level of every test, each of which is two-sided."""


@dataclasses.dataclass(frozen=True)
class ScoredReplies:
    """One model's replies to a list of questions."""

    right: Sequence[bool]
    lengths: Sequence[int]
    """The number of tokens in each reply."""
    ended: Sequence[bool]
    """Whether each reply ended before the limit on its length."""

    def select(self, indices: Sequence[int]) -> "ScoredReplies":
        """Returns the replies to the questions at `indices`."""
        return ScoredReplies(
            right=[self.right[index] for index in indices],
            lengths=[self.lengths[index] for index in indices],
            ended=[self.ended[index] for index in indices],
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The same questions, answered by each model."""

    groups: Sequence[str]
    """Questions with the same group share an image, and count as one cluster."""
    vlm: ScoredReplies
    merged: ScoredReplies
    control: ScoredReplies | None = None
    """The VLM with the same correction, trained without the delta, and on the VLM's answers to the donor's tasks."""

    def __post_init__(self) -> None:
        for replies in (self.vlm, self.merged, self.control):
            if replies and {len(replies.right), len(replies.lengths), len(replies.ended)} != {len(self.groups)}:
                raise ValueError(f"Each model must have one reply to each of the {len(self.groups)} questions.")

    def select(self, indices: Sequence[int]) -> "Comparison":
        """Returns the comparison on the questions at `indices`."""
        return Comparison(
            groups=[self.groups[index] for index in indices],
            vlm=self.vlm.select(indices),
            merged=self.merged.select(indices),
            control=self.control.select(indices) if self.control else None,
        )


def make_verdict(
    skill: Comparison,
    task_names: Sequence[str],
    teachers: Mapping[str, str],
    perception: Comparison,
    *,
    has_labels: bool,
    has_delta: bool = False,
) -> dict[str, Any]:
    """Returns the verdict on a merge.

    Args:
        skill: The replies to held-out problems in images.
        task_names: The task of each of those problems.
        teachers: Whose answers each task was trained on. "donor" and "vlm" name the model. "base" is the donor, on a
            task where it showed no lead over its base. "none" means that it was not trained on.
        perception: The replies to questions that only need seeing. There may be none.
        has_labels: False if the problems' reference answers are the majority of a model's samples. Their scores then
            measure agreement with that model, and not accuracy.
        has_delta: Whether the merged model holds any of the donor's weights.

    Returns:
        A dictionary. Its "outcome" is "worse" if the pooled problems, any one task or perception is significantly
        worse, "gain" if the pooled problems are significantly better, and otherwise "no_gain_shown". "skill",
        "perception" and each of "tasks" have the scores "before" and "after" and their "difference". "donor" says
        whether the donor is "credited".
    """
    if not task_names or len(task_names) != len(skill.groups):
        raise ValueError("A verdict needs at least one problem, and one task name for each problem.")
    pooled = _scores(skill) | _reply_lengths(skill)
    tasks = _task_scores(skill, task_names, teachers)
    perception_scores = _scores(perception) | _reply_lengths(perception) if len(perception.groups) else None

    if any(scores["worse"] for scores in (pooled, *tasks, perception_scores) if scores):
        outcome = "worse"
    elif pooled["better"]:
        outcome = "gain"
    else:
        outcome = "no_gain_shown"
    question_teachers = [teachers[name] for name in task_names]
    # The donor votes on unknown answers, so agreeing with them more than the control does would prove nothing.
    donor = _donor_part(skill, question_teachers, gain_shown=outcome == "gain" and has_labels)
    return {
        "outcome": outcome,
        "has_labels": has_labels,
        "skill": pooled,
        "tasks": tasks,
        "perception": perception_scores,
        "donor": donor | {"has_delta": has_delta},
    }


def verdict_faults(verdict: Mapping[str, Any]) -> list[str]:
    """Returns a fault for each way in which the merge is significantly worse than the VLM."""
    measure = "Accuracy" if verdict["has_labels"] else "Agreement with the reference answers"
    skill = verdict["skill"]
    worse_tasks = [task for task in verdict["tasks"] if task["worse"]]
    was_taught = any(task["teacher"] != "none" for task in verdict["tasks"])
    faults = []
    if skill["worse"]:
        if was_taught:
            fix = "Collect more answers to learn from (the key answers), or lower kl_budget."
        else:
            fix = "The donor had nothing to teach on these problems. Give problems that it solves, or lower kl_budget."
        faults.append(f"{measure} on held-out problems in images {_fall(skill)}. {fix}")
    elif worse_tasks:
        falls = "; ".join(f'on "{task["task"]}" it {_fall(task)}' for task in worse_tasks)
        fix = "Lower kl_budget, or leave those out of kinds or of your problems." if was_taught else "Lower kl_budget."
        faults.append(f"{measure} in images is significantly worse on some problems: {falls}. {fix}")
    if verdict["perception"] and verdict["perception"]["worse"]:
        faults.append(
            f"The merged model sees worse: perception {_fall(verdict['perception'])}. "
            "Lower kl_budget, or calibrate on more varied images with --data."
        )
    return faults


def holm_p_values(p_values: Sequence[float]) -> list[float]:
    """Returns the p-values after Holm's correction for testing all of them, in the order given."""
    ascending = np.argsort(p_values)
    scaled = np.asarray(p_values)[ascending] * np.arange(len(p_values), 0, -1)
    corrected = np.empty(len(p_values))
    corrected[ascending] = np.minimum(np.maximum.accumulate(scaled), 1)
    return corrected.tolist()


def _scores(comparison: Comparison) -> dict[str, Any]:
    """Returns each model's score, and the paired test of the merged model against the VLM."""
    groups = comparison.groups
    difference = stats.difference(comparison.merged.right, comparison.vlm.right, groups)
    control = comparison.control
    return {
        "questions": len(groups),
        "before": dataclasses.asdict(stats.score(comparison.vlm.right, groups)),
        "after": dataclasses.asdict(stats.score(comparison.merged.right, groups)),
        "control": dataclasses.asdict(stats.score(control.right, groups)) if control else None,
        "difference": dataclasses.asdict(difference),
        **_direction(difference.value, difference.p_value),
    }


def _direction(difference: float, p_value: float) -> dict[str, bool]:
    """Returns whether a difference is significantly above zero, and whether it is significantly below."""
    is_significant = p_value < SIGNIFICANCE_LEVEL
    return {"better": is_significant and difference > 0, "worse": is_significant and difference < 0}


def _task_scores(skill: Comparison, task_names: Sequence[str], teachers: Mapping[str, str]) -> list[dict[str, Any]]:
    """Returns the scores on each task. A task is "better" or "worse" by its p-value after Holm's correction."""
    tasks: list[dict[str, Any]] = []
    for name in dict.fromkeys(task_names):
        scores = _scores(skill.select(_indices_of(name, task_names)))
        tasks.append({"task": name, "teacher": teachers[name], **scores})
    corrected = holm_p_values([task["difference"]["p_value"] for task in tasks])
    return [
        task | {"holm_p_value": p_value} | _direction(task["difference"]["value"], p_value)
        for task, p_value in zip(tasks, corrected, strict=True)
    ]


def _reply_lengths(comparison: Comparison) -> dict[str, Any]:
    """Returns the mean number of tokens in a reply, and the number of replies that were cut, before and after."""
    ones = np.ones(len(comparison.groups))
    models = {"before": comparison.vlm, "after": comparison.merged}
    tokens = {when: stats.ratio(replies.lengths, ones, comparison.groups) for when, replies in models.items()}
    return {
        "reply_tokens": {when: dataclasses.asdict(estimate) for when, estimate in tokens.items()},
        "replies_cut": {when: sum(not ended for ended in replies.ended) for when, replies in models.items()},
    }


def _donor_part(skill: Comparison, question_teachers: Sequence[str], gain_shown: bool) -> dict[str, Any]:
    """Returns what the donor adds: the merged model against the control, on the problems that the donor taught.

    The merged model must beat the VLM there too, since training may have made the control worse than the VLM.
    What it loses to the control on the other tasks counts against the donor. So "fraction_of_gain" is the smallest of
    three net leads, divided by the net lead over the VLM in all problems. It is None if no gain is shown.
    """
    taught = skill.select(_indices_of("donor", question_teachers))
    over_control = None
    beats_both = False
    donor_wins = 0
    if taught.groups and taught.control and skill.control:
        over_control = stats.difference(taught.merged.right, taught.control.right, taught.groups)
        leads = [over_control, stats.difference(taught.merged.right, taught.vlm.right, taught.groups)]
        beats_both = all(_direction(lead.value, lead.p_value)["better"] for lead in leads)
        lead_in_all_tasks = sum(skill.merged.right) - sum(skill.control.right)
        donor_wins = min(lead_in_all_tasks, *(lead.won - lead.lost for lead in leads))

    fraction = None
    if gain_shown:
        all_wins = sum(skill.merged.right) - sum(skill.vlm.right)
        fraction = float(np.clip(donor_wins / all_wins, 0, 1))
    return {
        "credited": bool(gain_shown and beats_both and donor_wins > 0),
        "questions": len(taught.groups),
        "over_control": dataclasses.asdict(over_control) if over_control else None,
        "fraction_of_gain": fraction,
    }


def _indices_of(wanted: str, labels: Sequence[str]) -> list[int]:
    return [index for index, label in enumerate(labels) if label == wanted]


def _fall(scores: Mapping[str, Any]) -> str:
    """Words a significant loss, with the p-value that made it one."""
    p_value = scores.get("holm_p_value", scores["difference"]["p_value"])
    return (
        f"fell from {scores['before']['value']:.1%} to {scores['after']['value']:.1%} "
        f"({scores['questions']} questions, p = {p_value:.2g})"
    )
